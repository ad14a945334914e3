//! Sums a scatter along diagonals over its batch first, in the order of memory.
//!
//! The walk along each diagonal reads single elements, and is then left with one plane.

use super::build::{mentions_any, stored_over};
use crate::ir::{Graph, Id, Node, Program, ReduceOp, Source, Type, Var, work};

/// A shorter variable is a tap, whose neighbours along any one axis a tile reads too.
pub const SHORTEST_DIAGONAL: i64 = 32;
/// A smaller batch would not pay for the trip of its sums through memory.
const SMALLEST_BATCH: i64 = 4;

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
            index
                .iter()
                .chain([&guard])
                .any(|&id| graph.mentions(id, var))
        };
        let (kept, batch): (Vec<Var>, Vec<Var>) = over.into_iter().partition(is_kept);
        let reads = graph.reachable(&[value]);
        let is_whole = |&id: &Id| match *graph.node(id) {
            Node::Load(read, _) => {
                graph.tensor(read).elements() / SMALLEST_BATCH >= graph.points(&kept)
                    && mentions_any(graph, id, &batch)
            }
            _ => false,
        };
        if graph.points(&batch) >= SMALLEST_BATCH
            && graph.ty(value) == Type::Real
            && program.dynamic.lengths.is_empty()
            && index.iter().any(|&at| is_diagonal(graph, at))
            && reads.iter().any(is_whole)
        {
            let sum = graph.reduce_all(ReduceOp::Sum, &batch, value);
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
