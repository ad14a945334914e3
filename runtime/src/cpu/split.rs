//! Splits a long reduction into few results, so that all threads get a share of it.

use opforge_codegen::DType;
use opforge_codegen::ir::{Fold, Graph, Id, IntOp, Node, TensorId, Type, Var};
use rustc_hash::FxHashMap;

use super::{columns, flatten};

/// Partial results enough to fill many tiles.
const ENOUGH_RESULTS: i64 = 1 << 15;
/// Results enough for all threads, where the terms of each fill its tile.
const ENOUGH_ROWS: i64 = 31;
/// The fewest terms that a partial result is to have: if they are a tile's lanes, and if the results are.
const SHORTEST_ROW: f64 = 2048.0;
const SHORTEST_COLUMN: f64 = 128.0;

/// `value`, with such reductions taken over new maps of partial results, and those maps.
pub fn long_reductions(graph: &mut Graph, vars: &[Var], value: Id) -> (Id, Vec<TensorId>) {
    let (mut partials, mut states) = (Vec::new(), FxHashMap::default());
    let value = graph.rewrite(&[value], |graph, id| {
        let Node::Fold(fold, component) = graph.node(id).clone() else {
            return id;
        };
        let state = states.entry(fold);
        let state = state.or_insert_with_key(|fold| split(graph, vars, id, fold, &mut partials));
        state.as_ref().map_or(id, |state| state[component])
    });
    (value[0], partials)
}

/// The last state of `fold`, of which `id` is a component, from a new map for each component.
fn split(
    graph: &mut Graph,
    vars: &[Var],
    id: Id,
    fold: &Fold,
    partials: &mut Vec<TensorId>,
) -> Option<Vec<Id>> {
    let mut results = vars.to_vec();
    results.retain(|&var| graph.mentions(id, var));
    let counted_by_data = fold
        .over
        .iter()
        .any(|over| !graph.is_known_at_launch(over.1));
    if !fold.combines() || counted_by_data || results.len() != graph.free_vars(id).len() {
        return None;
    }
    // Only the slowest variable is split, which keeps the order of the terms.
    let (slowest, count) = fold.over[0];
    let extent = graph.extent(slowest);
    let is_along_rows = fold.written().is_none() && is_along_rows(graph, fold);
    let (enough, shortest) = if is_along_rows {
        (ENOUGH_ROWS, SHORTEST_ROW)
    } else {
        (ENOUGH_RESULTS / 32, SHORTEST_COLUMN)
    };
    let most = (columns::steps(graph, fold) / shortest) as i64;
    let wanted = (ENOUGH_RESULTS / graph.points(&results))
        .min(most)
        .min(extent);
    if wanted < 2 || columns::steps(graph, fold) < SHORTEST_ROW || graph.points(&results) > enough {
        return None;
    }
    let length = (extent - 1) / wanted + 1;
    let (part, within) = (
        graph.new_var((extent - 1) / length + 1),
        graph.new_var(length),
    );
    let (part_id, within_id) = (graph.var(part), graph.var(within));
    let mut partial = fold.clone();
    let position = graph.linear(&[(part_id, length), (within_id, 1)], 0);
    flatten::substitute(graph, &mut partial.body, &[(slowest, position)]);
    let count = graph.clamp(count, 0, extent);
    let left = graph.linear(&[(count, 1), (part_id, -length)], 0);
    partial.over[0] = (within, graph.with_constant(IntOp::Min, left, length));

    results.insert(0, part);
    let mut state = graph.fold(partial);
    for component in &mut state {
        let dtype = match graph.ty(*component) {
            Type::Real => graph.precision(),
            _ => DType::I64,
        };
        let axes = results.iter().map(|&var| vec![var]).collect();
        let tensor = graph.new_map("partial results", dtype, axes, *component);
        let index: Vec<Id> = results.iter().map(|&var| graph.var(var)).collect();
        *component = graph.load(tensor, &index);
        partials.push(tensor);
    }
    Some(graph.fold_parts(fold, part, &state))
}

/// Whether the fold's last variable runs along the last axis of the largest tensor that it reads.
fn is_along_rows(graph: &Graph, fold: &Fold) -> bool {
    let reads = graph
        .reachable(&fold.body)
        .into_iter()
        .filter_map(|id| match graph.node(id) {
            Node::Load(tensor, index) => Some((graph.tensor(*tensor).elements(), *index.last()?)),
            _ => None,
        });
    let fastest = fold.over[fold.over.len() - 1].0;
    reads
        .max_by_key(|read| read.0)
        .is_some_and(|(_, at)| columns::stride_along(graph, at, fastest) == Some(1))
}
