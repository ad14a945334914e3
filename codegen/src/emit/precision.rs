//! Where quicker instructions cannot be seen.
//!
//! What a value's users need of it flows upstream, through a kernel and from one kernel to those
//! before it. A result that is rounded to 16 bits hides an error of a few units of `f32`, but only
//! if every step on the way keeps that error relative: products do, and differences do not.

use rustc_hash::{FxHashMap, FxHashSet};

use super::flow::Flow;
use super::users::Users;
use crate::DType;
use crate::ir::{Graph, Id, Node, Program, RealOp, Source, TensorId, Unary};
use crate::kernel::{Bulk, Factor, Kernel, Place, Space, Statement, flattened};

/// From this many uses, the work on a divisor is worth doing once.
const FEWEST_SHARING: usize = 3;

/// How closely a value must follow the formula.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Need {
    /// Within a few units of its own last place.
    Rough,
    /// It is kept at full width, or a later step may magnify its error: within the half unit of a
    /// rounding, give or take a millionth, and so exact where the type holds the result.
    Close,
    /// It decides something, so every kernel that computes it must give the same bits.
    Identical,
}

/// A quicker way to compute a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shortcut {
    /// An approximate instruction; or a maximum or minimum that may give either of two zeros.
    Quick,
    /// Likewise, where an error of 2^-16 is not seen, nor a result below 2^-126.
    Coarse,
    /// A division by way of a reciprocal in two parts, which meets [`Need::Close`].
    SharedDivision,
    /// Likewise by a square root, which is far from the ends of the range.
    RootDivision,
    /// Likewise, but exact for all but tiny quotients, which the rounding to an integer then hides.
    RoundedDivision,
    /// A form whose error is small beside 1, though not beside a small result.
    BesideOne,
}

/// What each stored tensor's readers need of it. `accumulate` says that outputs are added to.
pub fn needs_of_tensors(program: &Program, accumulate: bool) -> FxHashMap<TensorId, Need> {
    let graph = &program.graph;
    let tensors = program.live_tensors();
    let mut roots: Vec<Id> = program.checks.iter().map(|check| check.bad).collect();
    let mut wanted = Vec::new();
    for &tensor in &tensors {
        let source = &graph.tensor(tensor).source;
        roots.extend(source.roots());
        // A scatter is a sum of its values.
        if let Source::Scatter { value, .. } = *source {
            wanted.push((value, Need::Close));
        }
    }
    let value_of = |tensor: TensorId| match graph.tensor(tensor).source {
        Source::Map { value, .. } | Source::Scatter { value, .. } => Some(value),
        _ => None,
    };
    let mut needs = FxHashMap::default();
    for &output in &program.outputs {
        let need = match graph.tensor(output).dtype.size() {
            2 if !accumulate => Need::Rough,
            _ => Need::Close,
        };
        needs.insert(output, need);
        wanted.extend(value_of(output).map(|value| (value, need)));
    }
    for write in &program.writes {
        needs.insert(write.target, Need::Close);
        wanted.push((write.value, Need::Close));
        roots.extend(write.roots());
    }
    let nodes = graph.reachable(&roots);
    let rounded = rounded_factors(graph, &tensors);
    let read_by = |id: Id| match *graph.node(id) {
        Node::Load(tensor, _) if rounded.contains(&id) => {
            needs.entry(tensor).or_insert(Need::Rough);
            None
        }
        Node::Load(tensor, _) => Some((id, tensor)),
        _ => None,
    };
    let reads: Vec<(Id, TensorId)> = nodes.iter().copied().filter_map(read_by).collect();
    let copied = |&(id, tensor): &(Id, TensorId)| Some((id, vec![value_of(tensor)?]));
    let copies = reads.iter().filter_map(copied).collect();
    let of_nodes = Flow { graph, copies }.needs(&nodes, wanted);
    for (id, tensor) in reads {
        let need = needs.entry(tensor).or_insert(Need::Rough);
        *need = of_nodes.get(&id).map_or(*need, |&more| more.max(*need));
    }
    needs
}

/// The reads of 16-bit factors by matrix products, which are scatters once scheduled. Their sums
/// magnify the factors' rounding as much as they would a far smaller error before it.
fn rounded_factors(graph: &Graph, tensors: &[TensorId]) -> FxHashSet<Id> {
    let unguarded = |id: Id| match *graph.node(id) {
        Node::Select(_, then, otherwise) if graph.is_zero(otherwise) => then,
        _ => id,
    };
    let sources = tensors.iter().map(|&tensor| &graph.tensor(tensor).source);
    let products = sources.filter(|source| matches!(source, Source::Scatter { .. }));
    let nodes = graph.reachable(&Vec::from_iter(products.flat_map(Source::roots)));
    let terms = nodes.into_iter().filter_map(|id| graph.as_reduce(id));
    let factors = terms.flat_map(|sum| match *graph.node(unguarded(sum.body)) {
        Node::RealOp(RealOp::Mul, a, b) => vec![unguarded(a), unguarded(b)],
        _ => Vec::new(),
    });
    let is_narrow = |&id: &Id| matches!(*graph.node(id), Node::Load(read, _) if graph.tensor(read).dtype.size() == 2);
    factors.filter(is_narrow).collect()
}

/// The nodes of a kernel that have a shortcut, given what is needed of the tensors that it writes.
/// The `unordered` ones are extrema that a team finds, so either of two zeros may win there already.
pub fn shortcuts(
    kernel: &Kernel,
    stored: &FxHashMap<TensorId, Need>,
    unordered: &[TensorId],
) -> FxHashMap<Id, Shortcut> {
    let graph = &kernel.graph;
    let statements = flattened(&kernel.body);
    let can_be_quick = |statement: &&Statement| {
        use RealOp::{Add, Mul, Sub};
        let Statement::Let(id) = **statement else {
            return false;
        };
        let node = graph.node(id);
        matches!(node, Node::Unary(..) | Node::RealOp(..))
            && !matches!(node, Node::RealOp(Add | Sub | Mul, ..))
    };
    if !statements.iter().any(can_be_quick) {
        return FxHashMap::default();
    }
    let (flow, users) = (
        Flow::of_kernel(graph, &statements),
        Users::of(graph, &statements),
    );
    let need_of = |tensor| stored.get(&tensor).copied().unwrap_or(Need::Identical);
    // The arrays that instructions read in bulk, and what those need of them.
    let mut handed_on = Vec::new();
    for statement in &statements {
        match statement {
            Statement::ReadMatrices { row, .. } => handed_on.push((row.space, Need::Identical)),
            Statement::Bulk(Bulk::Store { from, to }) => {
                handed_on.push((from.space, need_of(to.window.tensor)));
            }
            Statement::Multiply(_, products) => {
                for factor in products.iter().flat_map(|each| &each.factors) {
                    if let Factor::Shared { start, .. } = factor {
                        handed_on.push((start.space, Need::Identical));
                    }
                }
            }
            _ => {}
        }
    }
    let (mut computed, mut wanted, mut signed) = (Vec::new(), Vec::new(), Vec::new());
    let (mut loops, mut uses) = (Vec::new(), FxHashMap::<Id, usize>::default());
    let is_root = |id: Id| matches!(graph.node(id), Node::Unary(Unary::Sqrt, _));
    let mut stored_roots = FxHashSet::<Id>::default();
    for statement in statements {
        match statement {
            &Statement::Let(id) => {
                computed.push(id);
                if let Node::RealOp(op @ (RealOp::Div | RealOp::Pow | RealOp::Atan2), a, b) =
                    *graph.node(id)
                {
                    signed.extend([a, b]);
                    let repeats = |&var: &_| graph.mentions(a, var) && !graph.mentions(b, var);
                    *uses.entry(b).or_default() += match op {
                        RealOp::Div if loops.iter().any(repeats) => FEWEST_SHARING,
                        _ => usize::from(op == RealOp::Div),
                    };
                }
            }
            Statement::Write(place, values) => {
                let of_array = handed_on.iter().filter(|each| each.0 == place.space);
                let need = match place.space {
                    Space::Global(tensor) => Some(need_of(tensor)),
                    Space::Shared(_) => of_array.map(|each| each.1).max(),
                };
                if let Some(need) = need {
                    wanted.extend(values.iter().map(|&id| (id, need)));
                    if !unordered
                        .iter()
                        .any(|&tensor| place.space == Space::Global(tensor))
                    {
                        signed.extend(values);
                    }
                }
            }
            Statement::Multiply(_, products) => {
                let factors = products.iter().flat_map(|each| &each.factors);
                wanted.extend(
                    factors
                        .flat_map(Factor::uses)
                        .map(|id| (id, Need::Identical)),
                );
            }
            &Statement::Post(_, value) => {
                wanted.push((value, Need::Close));
                signed.push(value);
            }
            Statement::Read(
                Place {
                    space: Space::Global(tensor),
                    ..
                },
                elements,
            ) if matches!(graph.tensor(*tensor).source, Source::Map { value, .. } if is_root(value))
                && graph.tensor(*tensor).dtype == DType::F32 =>
            {
                stored_roots.extend(elements.iter().flatten());
            }
            Statement::Loop { var, .. } => loops.push(*var),
            _ => {}
        }
    }
    let (needs, signed) = (
        flow.needs(&computed, wanted),
        flow.with_visible_signs(signed),
    );
    let softmax_terms = flow.softmax_terms(&computed);
    let shortcut = |id: Id| match (graph.node(id), needs.get(&id).unwrap_or(&Need::Rough)) {
        (&Node::RealOp(RealOp::Min | RealOp::Max, a, b), _) => {
            let is_bound = |side: Id| graph.as_real(side).is_some_and(|bound| bound != 0.0);
            (!signed.contains(&id) || is_bound(a) || is_bound(b)).then_some(Shortcut::Quick)
        }
        _ if graph.precision() != DType::F32 => None,
        (Node::Unary(Unary::Erf | Unary::Tanh, _), Need::Rough | Need::Close)
            if users.only_offset(id) =>
        {
            Some(Shortcut::BesideOne)
        }
        (_, Need::Close) if softmax_terms.contains(&id) && users.only_total(id) => {
            Some(Shortcut::Quick)
        }
        (Node::RealOp(RealOp::Div, _, b), Need::Rough | Need::Close)
            if (is_root(*b) || stored_roots.contains(b))
                && (uses[b] > 1 || needs.contains_key(&id)) =>
        {
            Some(Shortcut::RootDivision)
        }
        (_, Need::Rough) => Some(Shortcut::Quick),
        (Node::RealOp(RealOp::Div, _, b), Need::Close) if uses[b] >= FEWEST_SHARING => {
            Some(Shortcut::SharedDivision)
        }
        (Node::RealOp(RealOp::Div, _, b), _)
            if uses[b] >= FEWEST_SHARING && users.only_round(id) =>
        {
            Some(Shortcut::RoundedDivision)
        }
        _ => None,
    };
    let found = computed.into_iter().map(|id| Some((id, shortcut(id)?)));
    found.flatten().collect()
}

/// For the terms of a tolerant chain, which are what its loops compute.
pub fn coarse(kernel: &Kernel) -> Vec<(Id, Shortcut)> {
    let loops = kernel
        .body
        .iter()
        .filter(|statement| matches!(statement, Statement::Loop { .. }));
    let within = loops.flat_map(|each| flattened(std::slice::from_ref(each)));
    let computed = within.filter_map(|statement| match *statement {
        Statement::Let(id) => Some((id, Shortcut::Coarse)),
        _ => None,
    });
    computed.collect()
}
