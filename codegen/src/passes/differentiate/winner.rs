//! Finds the term of a maximum or minimum to which its gradient goes.

use crate::ir::{Comparison, Graph, Id, Node, RealOp, Reduce, ReduceOp, Source, Type, Unary, Var};
use crate::passes::build::{mentions_any, reduced_vars, renamed};

/// Every executor adds a sum of fewer terms than this in order.
const FEWEST_REORDERED: i64 = 8;
/// Distances are ranked by their logarithm, in this many steps to a factor of e.
const STEPS: f64 = 256.0;
/// Beyond the step of any finite distance.
const LAST_STEP: i64 = 1 << 18;
/// A rank and one of this many positions fit in an integer together.
const MOST_POSITIONS: i64 = 1 << 42;

/// The position of the first term that equals the extremum `id`, or of the first NaN.
pub(super) fn winner(graph: &mut Graph, id: Id, reduce: &Reduce) -> Id {
    let search = renamed(graph, reduce);
    let vars = reduced_vars(&search);
    let equal = graph.compare(Comparison::Equal, search.body, id);
    let is_nan = graph.is_nan(search.body);
    let wins = graph.or(equal, is_nan);
    let (position, positions) = (graph.flatten_vars(&vars), graph.points(&vars));
    if positions > MOST_POSITIONS || is_repeatable(graph, search.body, &vars) {
        // Some term wins, so the last position can stand for every loser.
        let last = graph.int(positions - 1);
        let candidate = graph.select(wins, position, last);
        return graph.reduce(ReduceOp::Min, &search.over, candidate);
    }
    // Summed in another order, perhaps no term equals the extremum, and then the nearest wins.
    let (best, rank) = (graph.int(0), rank_of_distance(graph, search.body, id));
    let rank = graph.select(wins, best, rank);
    let candidate = graph.linear(&[(rank, positions), (position, 1)], 0);
    let least = graph.reduce(ReduceOp::Min, &search.over, candidate);
    graph.mod_by(least, positions.max(1))
}

/// Whether a term has the same bits wherever it is computed. Each kernel orders a long sum in its
/// own way, and may work out a row's statistics again.
fn is_repeatable(graph: &Graph, term: Id, vars: &[Var]) -> bool {
    let varies = |id: Id| match graph.node(id) {
        _ if graph.ty(id) != Type::Real => false,
        Node::Reduce(inner) => {
            inner.op == ReduceOp::Sum && graph.points(&reduced_vars(inner)) >= FEWEST_REORDERED
        }
        Node::Load(tensor, _) => {
            let is_input = matches!(graph.tensor(*tensor).source, Source::Input(_));
            !is_input && !mentions_any(graph, id, vars)
        }
        _ => false,
    };
    !graph.reachable(&[term]).into_iter().any(varies)
}

/// A positive integer that grows with `|a - b|`.
fn rank_of_distance(graph: &mut Graph, a: Id, b: Id) -> Id {
    let gap = graph.real_op(RealOp::Sub, a, b);
    let distance = graph.unary(Unary::Abs, gap);
    let (logarithm, steps) = (graph.unary(Unary::Ln, distance), graph.real(STEPS));
    let step = graph.real_op(RealOp::Mul, logarithm, steps);
    let step = graph.to_int(step);
    let step = graph.clamp(step, -LAST_STEP, LAST_STEP);
    graph.offset(step, LAST_STEP + 1)
}
