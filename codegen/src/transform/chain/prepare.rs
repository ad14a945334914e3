//! Bringing a forward pass into the one form whose derivative is made of chains too.
//!
//! A range that moves with the row becomes a condition on a fixed range, so that rows share their
//! columns. Inner products and the weights of further products get maps of their own. That form is
//! quadratic wherever it is stored, so a program takes it only if [`stays_hidden`] says so.

use rustc_hash::{FxHashMap, FxHashSet};

use super::inner::{Inner, Matrices};
use super::link::as_product;
use crate::DType;
use crate::ir::{
    Comparison, Graph, Id, Interval, Node, Program, ReduceOp, Source, TensorId, Type, Var, work,
};
use crate::transform::build::{
    VarLengths, load_at, replaced, set_lengths, set_roots, store, times, with_program,
};
use crate::transform::contraction::fits;
use crate::transform::differentiate::detach_cancelling_extrema;
use crate::transform::hoist::move_reductions;
use crate::transform::{narrow, prepare, share};

/// A shorter range leaves most of a tile's columns unused, and is cheap to store as it is.
const SHORTEST_RANGE: i64 = 65;
/// Columns are numbered in 32 bits, with room for a tile.
const LONGEST_RANGE: i64 = 1 << 30;
/// A product is not worth storing if it is this many times larger than the op's own tensors.
pub const OVERSIZED: i64 = 4;

/// The range of a reduction, as declared.
pub struct Range {
    /// Counts the terms from 0.
    pub var: Var,
    pub count: Id,
    pub ends: [Id; 2],
    /// From 0 on, how many indices raise no fault.
    pub room: Option<i64>,
}

/// A reduction over a fixed range.
pub struct Widened {
    pub reduction: Id,
    /// Those of its inner product.
    pub elements: i64,
    /// The reports of faults in the terms, each of which is now raised only within the declared range.
    pub conditions: Vec<Id>,
}

/// `None` if the range does not move, or its terms have no inner product.
pub fn widen(
    graph: &mut Graph,
    op: ReduceOp,
    range: &Range,
    term: Id,
    conditions: &[Id],
) -> Option<Widened> {
    let Range { var, count, .. } = *range;
    let [start, end] = range.ends;
    let stays = |end: Id| graph.free_vars(end).is_empty() && graph.is_known_at_launch(end);
    // Windows of one length that data places have no columns in common.
    let is_gathered = graph.as_int(count).is_some() && !graph.is_known_at_launch(start);
    if stays(start) && stays(end) || is_gathered || graph.extent(var) < SHORTEST_RANGE {
        return None;
    }
    let matrices = Matrices::of(graph, &graph.tensors_read(&[term]), &|_, _| true);
    let mut elements = matrices.elements_in(graph, term).into_iter();
    let element = elements.find(|&id| graph.mentions(id, var) && graph.ty(term) == Type::Real)?;
    let Interval { mut low, .. } = graph.range(start);
    let Interval { mut high, .. } = graph.range(end);
    if let Some(room) = range.room {
        (low, high) = (low.max(0), high.min(room));
    }
    let extent = high.checked_sub(low)?;
    let column = (1..=LONGEST_RANGE)
        .contains(&extent)
        .then(|| graph.new_var(extent))?;
    let (offset, position) = (graph.var(var), graph.var(column));
    let (declared, index) = (graph.add(start, offset), graph.offset(position, low));
    let moved = replaced(
        graph,
        &[&[term, element], conditions].concat(),
        &FxHashMap::from_iter([(declared, index)]),
    );
    let offset = graph.sub(index, start);
    let moved = graph.substitute_all(&moved, vec![(var, offset)]);
    let inside = [
        graph.compare(Comparison::LessOrEqual, start, index),
        graph.compare(Comparison::Less, index, end),
    ];
    let (inside, idle) = (graph.all(inside), graph.real(op.real_identity()));
    let term = graph.select(inside, moved[0], idle);
    Some(Widened {
        reduction: graph.reduce_all(op, &[column], term),
        elements: graph.points(graph.free_vars(moved[1])),
        conditions: Vec::from_iter(moved[2..].iter().map(|&each| graph.report_if(inside, each))),
    })
}

/// The elements of the smallest inner product that is oversized, and that tensor cores do not take.
/// Those that they do take are staged in any case.
pub fn oversized(graph: &mut Graph, outputs: &[TensorId]) -> Option<i64> {
    let tensors = graph.dependency_order(outputs);
    let is_own = |id: &&TensorId| {
        outputs.contains(id) || matches!(graph.tensor(**id).source, Source::Input(_))
    };
    let own = tensors.iter().filter(is_own);
    let own = own.fold(0, |sum: i64, &id| {
        sum.saturating_add(graph.tensor(id).elements())
    });
    let roots = tensors
        .iter()
        .flat_map(|&id| graph.tensor(id).source.roots());
    let nodes = graph.reachable(&Vec::from_iter(roots));
    let elements = |id: Id| {
        Inner::of(graph, id).filter(|inner| !inner.is_narrow(graph) && !inner.is_long(graph))?;
        Some(graph.points(graph.free_vars(id))).filter(|&elements| elements / OVERSIZED > own)
    };
    nodes.into_iter().filter_map(elements).min()
}

/// Gives maps to the inner products of at least so many `elements`, to the weights made of them,
/// and to computed factors.
pub fn stage(graph: &mut Graph, outputs: &[TensorId], elements: i64) {
    let named = graph.tensor_count();
    narrow::stage_products(graph, outputs);
    with_program(graph, outputs, |program| {
        detach_cancelling_extrema(program);
        move_reductions(program, true, |graph, site| {
            !site.is_root
                && graph.points(graph.free_vars(site.id)) >= elements
                && Inner::of(graph, site.id).is_some()
        });
        let tensors = program.live_tensors();
        let graph = &mut program.graph;
        let is_large =
            |graph: &Graph, inner: Inner| graph.points(graph.free_vars(inner.sum)) >= elements;
        let matrices = Matrices::of(graph, outputs, &is_large);
        for tensor in work::while_allowed(tensors) {
            let (lengths, roots) = (
                VarLengths::of(graph, tensor),
                graph.tensor(tensor).source.roots(),
            );
            let roots = graph.rewrite(&roots, |graph, id| {
                with_stored_factors(graph, &matrices, &lengths, id).unwrap_or(id)
            });
            set_roots(graph, tensor, &roots);
        }
        share::share_from(program, named);
    });
}

/// An inner product or a weighted sum, as a product of two reads.
fn with_stored_factors(
    graph: &mut Graph,
    matrices: &Matrices,
    lengths: &VarLengths,
    id: Id,
) -> Option<Id> {
    let sum = graph.as_reduce(id).filter(|sum| sum.op == ReduceOp::Sum)?;
    let (guard, term) = graph.as_guarded(sum.body);
    let factors = if matrices.is_element(graph, id) {
        let inner = Inner::of(graph, id).filter(|inner| inner.is_product)?;
        inner.factors.map(|factor| factor.value)
    } else {
        let mut elements = matrices.elements_in(graph, term).into_iter();
        let element = elements.find(|&id| graph.mentions(id, sum.over[0].0))?;
        let mut across = graph.free_vars(term).to_vec();
        across.retain(|&var| !graph.mentions(element, var));
        as_product(graph, term, &across)?
    };
    let [a, b] = factors.map(|factor| {
        if matches!(graph.node(factor), Node::Load(..))
            || fits(graph, factor, DType::BF16)
            || fits(graph, factor, DType::F16)
        {
            return Some(factor);
        }
        let vars = graph.free_vars(factor).to_vec();
        let (axes, map) = (
            lengths.axes(graph, &vars)?,
            store(graph, "factor", &vars, factor),
        );
        set_lengths(graph, map, &axes);
        Some(load_at(graph, map, &vars))
    });
    let term = times(graph, a?, b?);
    let term = graph.guarded(guard, term);
    Some(graph.reduce(sum.op, &sum.over, term))
}

/// Whether chains compute every inner product of at least so many `elements` that `outputs` need.
pub fn stays_hidden(graph: Graph, outputs: Vec<TensorId>, elements: i64) -> bool {
    let Ok(mut program) = prepare(Program::new(graph, outputs)) else {
        return false;
    };
    crate::transform::lengths::guard_counts(&mut program);
    let found = super::find(&mut program);
    let members = found.chains.iter().flat_map(|chain| &chain.members);
    let taken = FxHashSet::from_iter(members.map(|member| member.tensor).chain(found.hidden));
    let mut rest = program.live_tensors();
    rest.retain(|tensor| !taken.contains(tensor));
    !taken.is_empty() && !super::has_large_product(&mut program.graph, &rest, elements)
}
