//! Shortens a search, by listing once the candidates that pass the tests which many targets share.
//!
//! Of all boxes, those that cross one row of an image are the same for each column and channel.

use super::problem::Problem;
use crate::DType;
use crate::ir::{Graph, Id, ReduceOp, Source, Var};
use crate::transform::build::stored_over;

/// A list is made if each of its places serves at least this many targets.
const FEWEST_USES: i64 = 16;
/// A shorter search takes less time than the launches that make a list.
const SHORTEST_SEARCH: i64 = 64;

/// The values of an unknown that pass its tests, in rising order.
pub(super) struct Members {
    /// The member whose rank is the unknown's value.
    pub member: Id,
    pub count: Id,
}

/// How many places the lists for a search may have.
pub(super) fn room(graph: &Graph, problem: &Problem) -> i64 {
    let mut known = [problem.guard, problem.value]
        .map(|id| graph.free_vars(id))
        .concat();
    known.retain(|var| !problem.over.contains(var));
    known.sort_unstable();
    known.dedup();
    match graph.points(&problem.over) {
        ..SHORTEST_SEARCH => 0,
        _ => (graph.points(&known) / FEWEST_USES).min(i32::MAX.into()),
    }
}

/// Takes from the problem as many of the tests of `var` by data as a list has `room` for.
pub(super) fn list(
    graph: &mut Graph,
    problem: &mut Problem,
    var: Var,
    room: i64,
) -> Option<Members> {
    let mut tests = graph.conjuncts(problem.guard);
    tests.retain(|&id| graph.mentions(id, var) && graph.reads_data(id) && !graph.has_lengths(id));
    tests.sort_by_key(|&id| graph.points(graph.free_vars(id)));
    let mut vars = vec![var];
    tests.retain(|&test| {
        let mut more = [&vars[..], graph.free_vars(test)].concat();
        more.sort_unstable();
        more.dedup();
        let fits = graph.points(&more) <= room;
        if fits {
            vars = more;
        }
        fits
    });
    if tests.is_empty() {
        return None;
    }
    let passes = problem.take_conditions(graph, |_, id| tests.contains(&id));
    vars.retain(|&other| other != var);
    let places = [&vars[..], &[var]].concat();

    let [zero, one] = [0, 1].map(|value| graph.int(value));
    let key = graph.select(passes, zero, one);
    let keys = graph.new_map("keys", DType::I32, vec![places.clone()], key);
    let (length, shape) = (graph.extent(var), vec![graph.points(&places)]);
    let order = graph.new_tensor(
        "members",
        DType::I32,
        shape,
        Source::SortOrder { keys, length },
    );
    let (place, term) = (graph.flatten_vars(&places), graph.guarded(passes, one));
    let count = graph.reduce_all(ReduceOp::Sum, &[var], term);
    let count = stored_over(graph, "counts of members", &vars, count);
    Some(Members {
        member: graph.load(order, &[place]),
        count: graph.clamp(count, 0, length),
    })
}
