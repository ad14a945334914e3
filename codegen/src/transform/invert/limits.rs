//! Starts and ends a long loop where conditions on data say, so that its cost follows the data.
//!
//! The extent of a range from data is only a safety limit. Solving `t % 8 == c` for such a `t` leaves
//! `8·q + c < n`, which must become the count of `q`, and not a test at each of its values.

use super::problem::Problem;
use super::sum::{LONGEST_GUARDED_RANGE, bound_of};
use crate::ir::{Comparison, Graph, Id, IntOp, Interval, Node, Type, Var};
use crate::transform::build::mentions_any;

/// `slope × var + rest >= 0`, which `condition` implies.
#[derive(Clone, Copy)]
struct Limit {
    condition: Id,
    slope: i64,
    rest: Id,
}

/// Whether data bounds a long unknown that no tensor's size does.
pub(super) fn is_cut_by_data(graph: &mut Graph, problem: &Problem, var: Var) -> bool {
    let roots = [problem.lefts(), vec![problem.guard, problem.value]].concat();
    if graph.extent(var) <= LONGEST_GUARDED_RANGE {
        return false;
    }
    let limits = limits(graph, problem, var, &[]);
    if !limits
        .iter()
        .any(|limit| !graph.is_known_at_launch(limit.rest))
    {
        return false;
    }
    let term = graph.var(var);
    let holds_it = |(&at, &size): (&Id, &i64)| {
        size >= graph.extent(var) && graph.as_linear(at).coefficient(term) != 0
    };
    let is_read_along = |id: Id| match graph.node(id) {
        Node::Load(tensor, index) => index.iter().zip(&graph.tensor(*tensor).shape).any(holds_it),
        _ => false,
    };
    let lefts = problem.equations.iter();
    !graph.reachable(&roots).into_iter().any(is_read_along)
        && !lefts.map(|each| (&each.left, &each.size)).any(holds_it)
}

/// Gives each such unknown a first value and a count, the longest as the innermost loop.
pub(super) fn follow_data(graph: &mut Graph, problem: &mut Problem) {
    let mut by_extent = problem.over.clone();
    by_extent.sort_by_key(|&var| graph.extent(var));
    let mut inner: Vec<Var> = Vec::new();
    for var in by_extent.into_iter().rev() {
        if !is_cut_by_data(graph, problem, var) {
            continue;
        }
        let limits = limits(graph, problem, var, &inner);
        let by_data = limits
            .iter()
            .filter(|limit| !graph.is_known_at_launch(limit.rest));
        let by_data: Vec<Id> = by_data.map(|limit| limit.condition).collect();
        let is_counted = bound_of(graph, problem, var).is_some_and(|bound| by_data == [bound.0]);
        if by_data.is_empty() || is_counted {
            continue;
        }
        let step = confine(graph, problem, var, &limits);
        problem.replace_unknown(var, &[]);
        problem.over.insert(problem.over.len() - inner.len(), step);
        inner.push(step);
    }
}

/// Replaces `var` by the steps from its least value, under one condition that counts them.
fn confine(graph: &mut Graph, problem: &mut Problem, var: Var, limits: &[Limit]) -> Var {
    let extent = graph.extent(var);
    let (lower, upper): (Vec<Limit>, Vec<Limit>) = limits.iter().partition(|limit| limit.slope > 0);
    let (mut first, mut end) = (graph.int(0), graph.int(extent));
    for limit in &lower {
        let quotient = graph.div_by(limit.rest, limit.slope);
        let least = graph.scale(quotient, -1);
        first = graph.int_op(IntOp::Max, first, least);
    }
    for limit in &upper {
        let last = graph.div_by(limit.rest, -limit.slope);
        let beyond = graph.offset(last, 1);
        end = graph.int_op(IntOp::Min, end, beyond);
    }
    let [first, end] = [first, end].map(|id| graph.clamp(id, 0, extent));

    // That some value lies between two limits may in turn bound an outer unknown.
    let mut outer = problem.over.clone();
    outer.retain(|&other| other != var && graph.extent(other) > LONGEST_GUARDED_RANGE);
    let at_zero = Limit {
        condition: graph.bool(true),
        slope: 1,
        rest: graph.int(0),
    };
    let mut conditions = Vec::new();
    for (low, high) in
        (lower.iter().chain([&at_zero])).flat_map(|low| upper.iter().map(move |high| (low, high)))
    {
        let room = graph.linear(&[(low.rest, -high.slope), (high.rest, low.slope)], 0);
        if graph.range(room) != Interval::FULL && mentions_any(graph, room, &outer) {
            conditions.push(graph.at_least(room, 0));
        }
    }

    let step = graph.new_var(extent);
    let steps = graph.var(step);
    let (value, count) = (graph.add(first, steps), graph.sub(end, first));
    conditions.push(graph.compare(Comparison::Less, steps, count));
    problem.take_conditions(graph, |_, id| limits.iter().any(|l| l.condition == id));
    problem.substitute(graph, &[(var, value)]);
    let conditions = graph.all(conditions);
    problem.require(graph, conditions);
    step
}

/// The linear limits on `var` that mention no `inner` unknown. Those that come from one condition
/// say all that it does.
fn limits(graph: &mut Graph, problem: &Problem, var: Var, inner: &[Var]) -> Vec<Limit> {
    let mut conditions = graph.conjuncts(problem.guard);
    if let Node::Load(tensor, index) = graph.node(problem.value).clone() {
        let inside = graph.in_bounds(tensor, &index);
        conditions.extend(graph.conjuncts(inside));
    }
    conditions.retain(|&id| graph.mentions(id, var) && !mentions_any(graph, id, inner));
    let each = conditions.into_iter();
    each.flat_map(|id| limits_of(graph, id, var).unwrap_or_default())
        .collect()
}

fn limits_of(graph: &mut Graph, condition: Id, var: Var) -> Option<Vec<Limit>> {
    let linear = without_overflow(graph, condition, var);
    let (x, allowed) = graph.as_bound(linear)?;
    let (term, mut sum) = (graph.var(var), graph.as_linear(x));
    let slope = sum.coefficient(term);
    sum.terms.retain(|&(other, _)| other != term);
    if slope == i64::MIN || sum.terms.iter().any(|&(id, _)| graph.mentions(id, var)) {
        return None;
    }
    let rest = graph.linear(&sum.terms, sum.constant);
    let mut limits = Vec::new();
    for (sign, end, open) in [(1, allowed.low, i64::MIN), (-1, allowed.high, i64::MAX)] {
        if end != open {
            let rest = graph.linear(&[(rest, sign)], end.checked_mul(-sign)?);
            let range = graph.range(rest);
            // Away from the ends of `i64`, nothing has wrapped, and a step more cannot.
            if range.low == i64::MIN || range.high == i64::MAX {
                return None;
            }
            let slope = sign * slope;
            limits.push(Limit {
                condition,
                slope,
                rest,
            });
        }
    }
    Some(limits)
}

/// A comparison with an `i64` from data has no linear form, as the difference could overflow. It has
/// one once that side is clamped to just beyond the other's range.
fn without_overflow(graph: &mut Graph, condition: Id, var: Var) -> Id {
    match *graph.node(condition) {
        Node::Not(inner) => {
            let inner = without_overflow(graph, inner, var);
            graph.not(inner)
        }
        Node::Compare(comparison, a, b) if graph.ty(a) == Type::Int => {
            let [a, b] = [(a, b), (b, a)].map(|(side, other)| {
                let Interval { low, high } = graph.range(other);
                match graph.mentions(side, var) {
                    true => side,
                    false => graph.clamp(side, low.saturating_sub(1), high.saturating_add(1)),
                }
            });
            graph.compare(comparison, a, b)
        }
        _ => condition,
    }
}
