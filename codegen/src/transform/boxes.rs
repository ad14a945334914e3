//! Gives the rows of a wide window a stage, where neighbouring windows have most of theirs in common.
//!
//! `max_i max_j f(s y + i, x + j) = max_i rows(s y + i, x)`, and likewise for a sum. The gradient then
//! takes one axis at a time too.

use super::build::{mentioned, mentions_only, store};
use super::scope::scopes;
use crate::ir::{Graph, Id, Node, ReduceOp, Type, Var};

/// How many times fewer terms two stages must have. Below that, a thread's tile shares the rows.
const LEAST_SAVING: i64 = 3;
/// How many times larger than what it reads the stage may be.
const MOST_GROWTH: i64 = 2;

/// The `value` of a map over `vars`, with such stages.
pub fn separate_windows(graph: &mut Graph, vars: &[Var], value: Id) -> Id {
    let mut windows = Vec::new();
    // In a branch, the stage's gradient could be NaN though no element takes that branch.
    for (id, scope) in scopes(graph, &[value]) {
        if scope.unconditional
            && let Some(by_rows) = by_rows(graph, vars, id)
        {
            windows.push((id, by_rows));
        }
    }
    match windows.is_empty() {
        true => value,
        false => super::replaced(graph, &[value], &windows.into_iter().collect())[0],
    }
}

fn by_rows(graph: &mut Graph, vars: &[Var], id: Id) -> Option<Id> {
    let window = graph.as_reduce(id).filter(|_| graph.ty(id) == Type::Real)?;
    let (&(tap, count), rest) = window.over.split_first()?;
    let (taps, width) = (graph.extent(tap), graph.points(&window.vars()[1..]));
    (width > LEAST_SAVING).then_some(())?;
    let parts = graph.reachable(&[window.body]);
    let suits = window.over == graph.whole_extents(&window.vars())
        && mentions_only(graph, id, vars)
        && parts.iter().all(|&part| graph.as_fold(part).is_none());
    // A row's winner may win no window, and its cotangent of zero must then meet no infinite slope.
    let has_slopes = |&part: &Id| {
        matches!(
            graph.node(part),
            Node::RealOp(..) | Node::Unary(..) | Node::MulAdd(..)
        )
    };
    (suits && (window.op == ReduceOp::Sum || !parts.iter().any(has_slopes))).then_some(())?;
    let (slow, stride) = parts
        .iter()
        .find_map(|&part| slides(graph, part, tap, vars))?;
    let rows = stride
        .checked_mul(graph.extent(slow) - 1)?
        .checked_add(taps)?;
    let apart = rows.checked_mul(width)? / graph.extent(slow) + taps;
    (taps.saturating_mul(width) / LEAST_SAVING >= apart).then_some(())?;

    let row = graph.new_var(rows);
    let [at, own, offset] = [row, slow, tap].map(|var| graph.var(var));
    let within = graph.linear(&[(at, 1), (own, -stride)], 0);
    let term = graph.substitute(window.body, &[(tap, within)]);
    (!graph.mentions(term, slow)).then_some(())?;
    let of_row = graph.reduce(window.op, rest, term);
    let axes = Vec::from_iter(vars.iter().map(|&var| if var == slow { row } else { var }));
    let axes = mentioned(graph, &axes, &[of_row]);
    let largest = graph
        .tensors_read(&[id])
        .into_iter()
        .map(|read| graph.tensor(read).elements())
        .max()?;
    (graph.points(&axes) / MOST_GROWTH <= largest).then_some(())?;
    let of_row = separate_windows(graph, &axes, of_row);
    let stage = store(graph, "rows", &axes, of_row);
    let place = graph.linear(&[(own, stride), (offset, 1)], 0);
    let index = Vec::from_iter(
        axes.iter()
            .map(|&var| if var == row { place } else { graph.var(var) }),
    );
    let read = graph.load(stage, &index);
    Some(graph.reduce(window.op, &[(tap, count)], read))
}

/// If `id` reads at `stride · var + tap` along some axis: that one of `vars`, and the stride.
fn slides(graph: &mut Graph, id: Id, tap: Var, vars: &[Var]) -> Option<(Var, i64)> {
    let Node::Load(_, index) = graph.node(id).clone() else {
        return None;
    };
    index.iter().find_map(|&at| {
        let (sum, &[a, b]) = (graph.as_linear(at), graph.free_vars(at)) else {
            return None;
        };
        let var = if a == tap { b } else { a };
        let [step, stride] = [tap, var].map(|each| sum.coefficient(graph.var(each)));
        (step == 1 && stride > 0 && vars.contains(&var)).then_some((var, stride))
    })
}
