//! Replaces indices that come from real arithmetic on one variable by what they turn out to be.

use super::build::{is_known_exactly, rewrite_program};
use crate::ir::{Graph, Id, Node, Program, Var, floor_div};

const LONGEST_AXIS: i64 = 1 << 16;
/// Larger divisors do not fold away when a schedule unrolls the axis.
const LARGEST_DIVISOR: i64 = 16;

pub(super) fn tabulate(program: &mut Program) {
    rewrite_program(program, |graph, id| {
        match (graph.node(id), graph.free_vars(id)) {
            (Node::ToInt(_), &[var])
                if graph.extent(var) <= LONGEST_AXIS && is_known_exactly(graph, id) =>
            {
                exact_form(graph, id, var).unwrap_or(id)
            }
            _ => id,
        }
    });
}

/// `clamp((a·var + b) / d)` if that equals `id` everywhere; else `id` clamped to its true range,
/// which tells range analysis what it cannot derive.
fn exact_form(graph: &mut Graph, id: Id, var: Var) -> Option<Id> {
    let values = graph.tabulate(&[var], id)?;
    let values: Vec<i64> = values.into_iter().map(|value| value.int()).collect();
    let low = values.iter().copied().fold(i64::MAX, i64::min);
    let high = values.iter().copied().fold(i64::MIN, i64::max);
    let is_small = i32::try_from(low).is_ok() && i32::try_from(high).is_ok();
    let line = is_small.then(|| fit_line(&values, low, high)).flatten();
    let unclamped = line.map_or(id, |[a, b, d]| {
        let at = graph.var(var);
        let numerator = graph.linear(&[(at, a)], b);
        graph.div_by(numerator, d)
    });
    Some(graph.clamp(unclamped, low, high))
}

/// `[a, b, d]` such that `values[v]` is `(a·v + b) / d`, clamped to `low..=high`.
fn fit_line(values: &[i64], low: i64, high: i64) -> Option<[i64; 3]> {
    // The slope is taken between the first step and the last, where no clamp bends it.
    let changes = |&v: &usize| values[v] != values[v - 1];
    let first = (1..values.len()).find(changes)?;
    let last = (1..values.len()).rfind(changes)?;
    let slope = match (last - first) as f64 {
        0.0 => (values[last] - values[0]) as f64,
        run => (values[last] - values[first]) as f64 / run,
    };
    (1..=LARGEST_DIVISOR).find_map(|d| {
        let a = (slope * d as f64).round() as i64;
        let points = || (0..).zip(values.iter().copied());
        let unclamped = points().filter(|&(_, value)| value > low);
        let b = unclamped.map(|(v, value)| d * value - a * v).max()?;
        let fits = |(v, value)| floor_div(a * v + b, d).clamp(low, high) == value;
        points().all(fits).then_some([a, b, d])
    })
}
