//! Splits a long reduction into few results, so that all threads get a share of it.

use opforge_codegen::DType;
use opforge_codegen::ir::{Graph, Id, IntOp, Node, TensorId, Type, Var};

use super::{columns, flatten};

/// Partial results enough to fill many tiles.
const ENOUGH_RESULTS: i64 = 1 << 15;
/// The fewest terms that a partial result is to have.
const SHORTEST_PART: f64 = 2048.0;

/// `value`, with such reductions taken over new maps of partial results, and those maps.
pub fn long_reductions(graph: &mut Graph, vars: &[Var], value: Id) -> (Id, Vec<TensorId>) {
    let mut partials = Vec::new();
    let value = graph.rewrite(&[value], |graph, id| match split(graph, vars, id) {
        Some((combined, partial)) => {
            partials.push(partial);
            combined
        }
        None => id,
    });
    (value[0], partials)
}

fn split(graph: &mut Graph, vars: &[Var], id: Id) -> Option<(Id, TensorId)> {
    let Node::Reduce(reduce) = graph.node(id).clone() else {
        return None;
    };
    let mut results = vars.to_vec();
    results.retain(|&var| graph.mentions(id, var));
    let counted_by_data = reduce.over.iter().any(|over| graph.reads_data(over.1));
    if counted_by_data || results.len() != graph.free_vars(id).len() {
        return None;
    }
    // Only the slowest variable is split, which keeps the order of the terms.
    let (slowest, count) = reduce.over[0];
    let extent = graph.extent(slowest);
    let most = (columns::steps(graph, &reduce) / SHORTEST_PART) as i64;
    let wanted = (ENOUGH_RESULTS / graph.points(&results))
        .min(most)
        .min(extent);
    if wanted < 2 || graph.points(&results) > ENOUGH_RESULTS / 32 {
        return None;
    }
    let length = (extent - 1) / wanted + 1;
    let (part, within) = (
        graph.new_var((extent - 1) / length + 1),
        graph.new_var(length),
    );
    let (part_id, within_id) = (graph.var(part), graph.var(within));
    let mut body = [reduce.body];
    let position = graph.linear(&[(part_id, length), (within_id, 1)], 0);
    flatten::substitute(graph, &mut body, &[(slowest, position)]);
    let count = graph.clamp(count, 0, extent);
    let left = graph.linear(&[(count, 1), (part_id, -length)], 0);
    let mut over = reduce.over.to_vec();
    over[0] = (within, graph.with_constant(IntOp::Min, left, length));
    let partial = graph.reduce(reduce.op, &over, body[0]);

    let dtype = match graph.ty(id) {
        Type::Real => graph.precision(),
        _ => DType::I64,
    };
    results.insert(0, part);
    let axes = results.iter().map(|&var| vec![var]).collect();
    let partials = graph.new_map("partial results", dtype, axes, partial);
    let index: Vec<Id> = results.iter().map(|&var| graph.var(var)).collect();
    let term = graph.load(partials, &index);
    Some((graph.reduce_all(reduce.op, &[part], term), partials))
}
