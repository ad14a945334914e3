//! Chooses what runs along the columns of a tile: the output's last axes, or a reduced one.

use opforge_codegen::ir::{Fold, Graph, Id, Node, ReduceOp, Rule, Type, Var};

/// Lanes whose loops may differ in length by more than this are rows, which can be run apart.
pub const EVEN_COUNTS: i64 = 64;
/// Shorter rows than this spend more on getting to the next row than on their elements.
const SHORTEST_ROW: i64 = 8;
/// What starting a row costs, in copied elements.
const ROW_COST: f64 = 24.0;
/// What an element costs that is read through a list of positions.
const GATHER_COST: f64 = 4.0;
/// What an element costs that has a cache line to itself.
const DISTANT_COST: f64 = 6.0;

/// How many of the last of `vars` are to be the columns. With none, reductions may take them.
pub fn of_stage(graph: &Graph, value: Id, vars: &[Var]) -> usize {
    let mut count = 0;
    while count < vars.len() && graph.points(&vars[vars.len() - count..]) < SHORTEST_ROW {
        count += 1;
    }
    let columns = &vars[vars.len() - count..];
    let varies = |id: Id| columns.iter().any(|&var| graph.mentions(id, var));
    let (mut along_output, mut along_reduced) = (0.0, 0.0);
    for id in graph.reachable(&[value]) {
        let Node::Fold(fold, _) = graph.node(id) else {
            continue;
        };
        let ragged = |&(var, count): &(Var, Id)| {
            graph.extent(var) > EVEN_COUNTS && !graph.is_known_at_launch(count) && varies(count)
        };
        if fold.over.iter().any(ragged) {
            return 0;
        }
        if varies(id) {
            let steps = steps(graph, fold);
            let along_rows = cost(graph, fold, &[]);
            along_output += steps * cost(graph, fold, columns);
            along_reduced += steps * best(graph, fold).map_or(along_rows, |(_, cost)| cost);
        }
    }
    if along_reduced < along_output {
        0
    } else {
        count
    }
}

/// The position of the variable that a reduction does best to take as its columns, if any.
pub fn of_reduction(graph: &Graph, fold: &Fold) -> Option<usize> {
    best(graph, fold).map(|(position, _)| position)
}

fn best(graph: &Graph, fold: &Fold) -> Option<(usize, f64)> {
    // The first of equal reals wins, so their order is kept.
    let ordered = match fold.rule {
        Rule::Plain(op) => op != ReduceOp::Sum && graph.ty(fold.body[0]) == Type::Real,
        Rule::Winner(_) => true,
        // No kernel takes a written step along a row. Parts of the terms can be lanes instead.
        Rule::Written(_) => return None,
    };
    let first = if ordered { fold.over.len() - 1 } else { 0 };
    let mut best = None;
    for (position, &(var, count)) in fold.over.iter().enumerate().skip(first) {
        let from_data = !graph.is_known_at_launch(count) && !graph.free_vars(count).is_empty();
        let varies = fold.body.iter().all(|&id| graph.mentions(id, var));
        if graph.extent(var) >= SHORTEST_ROW && varies && !from_data {
            let cost = cost(graph, fold, &[var]) + ROW_COST / graph.extent(var) as f64;
            if best.is_none_or(|(_, least)| cost <= least) {
                best = Some((position, cost));
            }
        }
    }
    best
}

/// The most steps that a reduction takes.
pub fn steps(graph: &Graph, fold: &Fold) -> f64 {
    let extents = fold.over.iter().map(|over| graph.extent(over.0) as f64);
    extents.product()
}

/// A rough cost of one term of a reduction, given the variables that are the columns.
fn cost(graph: &Graph, fold: &Fold, columns: &[Var]) -> f64 {
    let per_row = ROW_COST / graph.points(columns) as f64;
    let cost_of = |position: Id| match columns {
        [] => 2.0 * GATHER_COST,
        _ if !columns.iter().any(|&var| graph.mentions(position, var)) => per_row / 4.0,
        &[var] => match stride_along(graph, position, var).map(i64::unsigned_abs) {
            Some(1) => per_row + 1.0,
            Some(2..=4) => per_row + 2.0,
            Some(_) => per_row + DISTANT_COST,
            None => per_row + GATHER_COST,
        },
        _ => per_row + GATHER_COST,
    };
    let mut positions = positions_read(graph, &fold.body);
    positions.retain(|&at| fold.over.iter().any(|over| graph.mentions(at, over.0)));
    per_row / 4.0 + positions.into_iter().map(cost_of).sum::<f64>()
}

/// The last index of each load under `roots`, which for a load from memory is its position.
pub fn positions_read(graph: &Graph, roots: &[Id]) -> Vec<Id> {
    let last_index = |id: Id| match graph.node(id) {
        Node::Load(_, index) => index.last().copied(),
        _ => None,
    };
    let nodes = graph.reachable(roots).into_iter();
    nodes.filter_map(last_index).collect()
}

/// How far `position` moves with each step of `var`, if that is constant.
pub fn stride_along(graph: &Graph, position: Id, var: Var) -> Option<i64> {
    let mut terms = graph.as_linear(position).terms;
    terms.retain(|&(term, _)| graph.mentions(term, var));
    match terms[..] {
        [] => Some(0),
        [(term, stride)] if *graph.node(term) == Node::Var(var) => Some(stride),
        _ => None,
    }
}
