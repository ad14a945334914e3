//! Finds maxima that are subtracted only for range and cancel out, as in `exp(x - m) / Σ exp(x - m)`.
//!
//! The gradient that reaches one is a sum of rounding errors, and would cost a search for its place.

use std::collections::BTreeSet;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::ir::{Graph, Id, Node, Program, RealOp, ReduceOp, Source, TensorId, Type, Unary, work};
use crate::transform::build::{as_index, set_roots};

/// How an expression depends on a value `m`.
#[derive(Clone, Copy, PartialEq)]
enum Dependence {
    None,
    /// `c + k·m`
    Shifted(i64),
    /// `c · exp(k·m)`
    Scaled(i64),
    Other,
}

/// Marks them as having no gradient, so that it is still known once their expressions are cut apart.
pub(in crate::transform) fn detach_cancelling_extrema(program: &mut Program) {
    let cancelling = cancelling_extrema(&program.graph, &program.live_tensors());
    if cancelling.is_empty() {
        return;
    }
    for tensor in work::while_allowed(program.live_tensors()) {
        let graph = &mut program.graph;
        let (roots, mut done) = (graph.tensor(tensor).source.roots(), FxHashMap::default());
        for id in graph.reachable(&roots) {
            let new = graph.rebuild(id, |_, operand| done[&operand]);
            let is_real = cancelling.contains(&id) && graph.ty(id) == Type::Real;
            done.insert(
                id,
                if is_real {
                    graph.unary(Unary::Detach, new)
                } else {
                    new
                },
            );
        }
        let roots: Vec<Id> = roots.iter().map(|root| done[root]).collect();
        set_roots(graph, tensor, &roots);
    }
}

/// The `max` and `min` reductions on whose value no tensor depends.
pub(super) fn cancelling_extrema(graph: &Graph, tensors: &[TensorId]) -> FxHashSet<Id> {
    let (mut cancelling, mut needed) = (FxHashSet::default(), FxHashSet::default());
    for &tensor in work::while_allowed(tensors) {
        let roots = graph.tensor(tensor).source.roots();
        let order = graph.reachable(&roots);
        for &id in work::while_allowed(&order) {
            if (graph.as_reduce(id)).is_some_and(|reduce| reduce.op != ReduceOp::Sum) {
                let found = dependences(graph, &order, id, &[(id, Dependence::Shifted(1))]);
                match roots.iter().all(|root| found[root] == Dependence::None) {
                    true => cancelling.insert(id),
                    false => needed.insert(id),
                };
            }
        }
    }
    &cancelling - &needed
}

/// Likewise those that are a whole stage, and on whose value no output depends.
pub(super) fn cancelling_stages(
    graph: &mut Graph,
    tensors: &[TensorId],
    outputs: &[TensorId],
) -> Vec<Id> {
    let mut readers: FxHashMap<TensorId, Vec<usize>> = FxHashMap::default();
    let mut holders: FxHashMap<Id, usize> = FxHashMap::default();
    for (rank, &tensor) in work::while_allowed(tensors).enumerate() {
        for read in graph.producers(tensor) {
            readers.entry(read).or_default().push(rank);
        }
        for id in graph.reachable(&graph.tensor(tensor).source.roots()) {
            *holders.entry(id).or_default() += 1;
        }
    }
    let mut cancelling = |stage: TensorId| {
        let Source::Map { axes, value } = graph.tensor(stage).source.clone() else {
            return None;
        };
        let reduce = graph.as_reduce(value)?;
        (reduce.op != ReduceOp::Sum && holders.get(&value) == Some(&1)).then_some(())?;
        let own = as_index(graph, &axes.concat());
        let m = (own.len() == axes.len()).then(|| graph.load(stage, &own))?;
        // How each tensor's element depends on the stage, and on which of its elements.
        let mut known = FxHashMap::from_iter([(stage, (Dependence::Shifted(1), m))]);
        let mut pending = BTreeSet::from_iter(readers.get(&stage)?.iter().copied());
        while let Some(tensor) = pending.pop_first().map(|rank| tensors[rank]) {
            let found = through_map(graph, &known, tensor).filter(|_| !work::is_exhausted())?;
            if found.0 != Dependence::None {
                known.insert(tensor, found);
                pending.extend(readers.get(&tensor)?);
            }
        }
        (!outputs.iter().any(|id| known.contains_key(id))).then_some(value)
    };
    tensors.iter().filter_map(|&id| cancelling(id)).collect()
}

/// `None` unless each of the map's elements depends on one element of the stage, in a known way.
fn through_map(
    graph: &mut Graph,
    known: &FxHashMap<TensorId, (Dependence, Id)>,
    tensor: TensorId,
) -> Option<(Dependence, Id)> {
    let Source::Map { axes, value } = graph.tensor(tensor).source.clone() else {
        return None;
    };
    let (order, mut given, mut element) = (graph.reachable(&[value]), Vec::new(), None);
    for &id in &order {
        if let Node::Load(read, index) = graph.node(id).clone()
            && let Some(&(dependence, m)) = known.get(&read)
            && let Source::Map { axes, .. } = &graph.tensor(read).source
        {
            let pairs = Vec::from_iter(axes.concat().into_iter().zip(index.iter().copied()));
            let (m, inside) = (graph.substitute(m, &pairs), graph.in_bounds(read, &index));
            (*element.get_or_insert(m) == m && graph.as_bool(inside) == Some(true)).then_some(())?;
            given.push((id, dependence));
        }
    }
    let found = dependences(graph, &order, element?, &given)[&value];
    let is_plain = axes.iter().all(|axis| axis.len() == 1) && graph.ty(value) == Type::Real;
    (found != Dependence::Other && is_plain).then_some((found, element?))
}

/// Of each node in `order` on `m`, `given` that of some.
fn dependences(
    graph: &Graph,
    order: &[Id],
    m: Id,
    given: &[(Id, Dependence)],
) -> FxHashMap<Id, Dependence> {
    use Dependence::{None, Other, Scaled, Shifted};
    work::spend(2 * order.len());
    let mut found: FxHashMap<Id, Dependence> = FxHashMap::default();
    for &id in order {
        let node = graph.node(id);
        let operands: Vec<Dependence> = node.operands().iter().map(|id| found[id]).collect();
        let combine = |kind: fn(i64) -> Dependence, sign: i64| {
            let rate = |dependence: Dependence| match dependence {
                None => Some(0),
                Shifted(k) | Scaled(k) if kind(k) == dependence => Some(k),
                _ => Option::None,
            };
            match rate(operands[0]).zip(rate(operands[1])) {
                Some((a, b)) if a + sign * b == 0 => None,
                Some((a, b)) if a.abs().max(b.abs()) < 1 << 32 => kind(a + sign * b),
                _ => Other,
            }
        };
        let dependence = match (node, &operands[..]) {
            _ if let Some(known) = given.iter().find(|known| known.0 == id) => known.1,
            _ if operands.iter().all(|&operand| operand == None) => None,
            (Node::Unary(Unary::Exp, _), &[Shifted(k)]) => Scaled(k),
            (Node::Unary(Unary::Ln, _), &[Scaled(k)]) => Shifted(k),
            (Node::RealOp(RealOp::Add, ..), _) => combine(Shifted, 1),
            (Node::RealOp(RealOp::Sub, ..), _) => combine(Shifted, -1),
            (Node::RealOp(RealOp::Mul, ..), _) => combine(Scaled, 1),
            (Node::RealOp(RealOp::Div, ..), _) => combine(Scaled, -1),
            (&Node::Select(_, _, zero), &[None, Scaled(k), None]) if graph.is_zero(zero) => {
                Scaled(k)
            }
            // The factor is common to all terms only if `m` is the same for all.
            (Node::Fold(sum, _), [counts @ .., Scaled(k)])
                if sum.op() == Some(ReduceOp::Sum)
                    && counts.iter().all(|&count| count == None)
                    && sum.over.iter().all(|&(var, _)| !graph.mentions(m, var)) =>
            {
                Scaled(*k)
            }
            _ => Other,
        };
        found.insert(id, dependence);
    }
    found
}
