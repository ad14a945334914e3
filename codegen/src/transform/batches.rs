//! Readies the gradient of a table that a whole batch reads, so that it takes one pass over that batch.

use super::build::{as_index, extents, mentioned, mentions_any, stored_over};
use super::scope::ragged_count;
use crate::ir::{
    Graph, Id, IntOp, Node, Program, RealOp, ReduceOp, Source, TensorId, Type, Var, work,
};

/// A shorter variable is a tap, whose neighbours along any one axis a tile reads too.
pub const SHORTEST_DIAGONAL: i64 = 32;
/// A smaller batch would not pay for the trip of its sums through memory.
const SMALLEST_BATCH: i64 = 4;
/// The thread of an entry that few sources choose would walk a batch this long alone.
const LONG_BATCH: i64 = 32;

/// `Σ a + Σ b = Σ (a + b)`, for the scatters of two reads of the same elements. Only in results: an
/// earlier sum may be needed before the other's terms are known.
pub(super) fn join_like_sums(program: &mut Program) {
    if !program.dynamic.lengths.is_empty() {
        return;
    }
    let (graph, mut pending) = (&mut program.graph, program.outputs.clone());
    while let Some(tensor) = pending.pop() {
        let Source::Map { axes, value } = graph.tensor(tensor).source.clone() else {
            continue;
        };
        match *graph.node(value) {
            Node::Load(copied, _) => pending.push(copied),
            Node::RealOp(RealOp::Add, ..) => {
                let value =
                    graph.rewrite(&[value], |graph, id| joined_read(graph, id).unwrap_or(id))[0];
                graph.redefine(tensor, Source::Map { axes, value });
            }
            _ => {}
        }
    }
}

fn joined_read(graph: &mut Graph, id: Id) -> Option<Id> {
    let Node::RealOp(RealOp::Add, left, right) = *graph.node(id) else {
        return None;
    };
    match [left, right].map(|side| graph.node(side).clone()) {
        [Node::Load(first, index), Node::Load(second, same)] if index == same => {
            joined(graph, [first, second]).map(|both| graph.load(both, &index))
        }
        _ => None,
    }
}

/// A scatter that is a pass over memory, and no matrix product: it sums over a batch with about a term
/// for each element of an input, or it moves rows to places from data.
struct Pass {
    over: Vec<Var>,
    /// The value, the guard and the index.
    parts: Vec<Id>,
}

fn as_pass(graph: &Graph, tensor: TensorId) -> Option<Pass> {
    let Source::Scatter {
        over,
        guard,
        index,
        value,
    } = &graph.tensor(tensor).source
    else {
        return None;
    };
    let is_whole = |&read: &TensorId| {
        matches!(graph.tensor(read).source, Source::Input(_))
            && graph.tensor(read).elements() == graph.points(over)
    };
    let has_batch =
        graph.points(over) / SMALLEST_BATCH >= graph.points(&mentioned(graph, over, index));
    let sums_a_batch = has_batch && graph.tensors_read(&[*value]).iter().any(is_whole);
    let is_full = |id: Id| mentioned(graph, over, &[id]).len() == over.len();
    let is_full_read = |&id: &Id| matches!(graph.node(id), Node::Load(..)) && is_full(id);
    let moves_rows = index.iter().any(|&at| graph.reads_data(at))
        && mentioned(graph, over, index).len() == over.len()
        && (!is_full(*value) || graph.reachable(&[*value]).iter().any(is_full_read));
    (sums_a_batch || moves_rows).then(|| Pass {
        over: over.clone(),
        parts: [&[*value, *guard], &index[..]].concat(),
    })
}

fn joined(graph: &mut Graph, tensors: [TensorId; 2]) -> Option<TensorId> {
    let [first, second] = [as_pass(graph, tensors[0])?, as_pass(graph, tensors[1])?];
    let [like, other] = tensors.map(|tensor| graph.tensor(tensor).clone());
    (extents(graph, &first.over) == extents(graph, &second.over)
        && (&like.shape, like.dtype) == (&other.shape, other.dtype)
        && like.dtype == graph.precision())
    .then_some(())?;
    let renaming = second.over.into_iter().zip(as_index(graph, &first.over));
    let renamed = graph.substitute_all(&second.parts, renaming.collect());
    (renamed[1..] == first.parts[1..]).then(|| {
        let source = Source::Scatter {
            value: graph.real_op(RealOp::Add, first.parts[0], renamed[0]),
            guard: first.parts[1],
            index: first.parts[2..].into(),
            over: first.over,
        };
        graph.new_tensor(&*like.name, like.dtype, like.shape, source)
    })
}

/// The walk along a diagonal, or through the sources that chose an entry, reads single elements.
/// Summed over the batch first, it has one plane left.
pub(super) fn sum_batches_first(program: &mut Program) {
    for tensor in work::while_allowed(program.live_tensors()) {
        let graph = &mut program.graph;
        let Source::Scatter {
            over,
            guard,
            index,
            value,
        } = graph.tensor(tensor).source.clone()
        else {
            continue;
        };
        let is_kept = |&var: &Var| {
            index.iter().any(|&at| graph.mentions(at, var))
                || ragged_count(graph, guard, var).is_some()
        };
        let (kept, batch): (Vec<Var>, Vec<Var>) = over.iter().copied().partition(is_kept);
        let conditions = graph.conjuncts(guard).into_iter();
        let (of_terms, of_sums): (Vec<Id>, Vec<Id>) =
            conditions.partition(|&id| mentions_any(graph, id, &batch));
        let reads = graph.reachable(&[value]);
        let is_whole = |&id: &Id| match *graph.node(id) {
            Node::Load(read, _) => {
                let elements = graph.tensor(read).elements();
                elements / SMALLEST_BATCH >= graph.points(&kept)
                    && (of_terms.is_empty() || elements >= graph.points(&over))
                    && mentions_any(graph, id, &batch)
            }
            _ => false,
        };
        let is_crowded = graph.points(&kept) / SMALLEST_BATCH >= graph.tensor(tensor).elements();
        let is_irregular = |&at: &Id| {
            let divides =
                |part: Id| matches!(graph.node(part), Node::IntOp(IntOp::Div | IntOp::Mod, ..));
            graph
                .reachable(&[at])
                .into_iter()
                .any(|part| is_diagonal(graph, part))
                || (is_crowded || graph.points(&batch) >= LONG_BATCH) && graph.reads_data(at)
                || is_crowded
                    && graph.free_vars(at).len() > 1
                    && graph.reachable(&[at]).into_iter().any(divides)
        };
        if graph.points(&batch) >= SMALLEST_BATCH
            && graph.ty(value) == Type::Real
            && program.dynamic.lengths.is_empty()
            && index.iter().any(is_irregular)
            && reads.iter().any(is_whole)
        {
            let [counts, guard] = [of_terms, of_sums].map(|conditions| graph.all(conditions));
            let term = graph.guarded(counts, value);
            let sum = graph.reduce_all(ReduceOp::Sum, &batch, term);
            let value = stored_over(graph, "sums of the batch", &kept, sum);
            graph.redefine(
                tensor,
                Source::Scatter {
                    over: kept,
                    guard,
                    index,
                    value,
                },
            );
        }
    }
}

/// Whether two long variables move an index alike.
fn is_diagonal(graph: &Graph, at: Id) -> bool {
    let is_long = |&&(term, k): &&(Id, i64)| {
        k.abs() == 1
            && matches!(*graph.node(term), Node::Var(var) if graph.extent(var) >= SHORTEST_DIAGONAL)
    };
    graph.as_linear(at).terms.iter().filter(is_long).count() > 1
}
