//! Turns scatters into gathers.
//!
//! An element of a scatter is the sum over all sources whose index equals its own. That is a
//! [`Problem`]: a sum over unknowns, under equations. Each step removes equations by the cheapest
//! means that applies: in closed form ([`affine`], [`pieces`]), by enumerating on the host
//! ([`window`]), or by sorting on the device ([`sorted`], [`ranges`]). What is left is a [`sum`].

mod affine;
mod kept;
mod lengths;
mod limits;
mod members;
mod pieces;
mod problem;
mod ranges;
mod sorted;
mod sum;
mod window;

pub use kept::counted_by_data;
pub(super) use sorted::partition_point;

use super::PrepareError;
use super::build::{as_index, new_vars, rewrite_program};
use super::lengths::{assuming, domain};
use crate::ir::{Graph, Id, IntOp, Node, Program, ReduceOp, Source, TensorId, Var, work};
use problem::{Equation, Problem};

type Solution = Result<Id, PrepareError>;

/// A declared sum up to this length may be walked in full, whatever its guard.
const LONGEST_WALK: i64 = 1 << 12;

/// With `keeps_some`, leaves those that are [`kept`] for a CPU.
pub(super) fn invert(program: &mut Program, keeps_some: bool) -> Result<(), PrepareError> {
    rewrite_program(program, solve_strides);
    for tensor in work::while_allowed(program.live_tensors()) {
        invert_scatter(&mut program.graph, tensor, keeps_some)?;
    }
    Ok(())
}

fn invert_scatter(graph: &mut Graph, tensor: TensorId, may_keep: bool) -> Result<(), PrepareError> {
    let Source::Scatter {
        over,
        guard,
        index,
        value,
    } = graph.tensor(tensor).source.clone()
    else {
        return Ok(());
    };
    let is_empty = graph.points(&over) == 0;
    let guard = if is_empty { graph.bool(false) } else { guard };
    let mut problem = Problem::new(graph, over, guard, value);
    for (left, size) in index.into_iter().zip(graph.tensor(tensor).shape.clone()) {
        let right = left;
        problem.equations.push(Equation { left, right, size });
    }
    while split_a_variable(graph, &mut problem) {}
    if may_keep && kept::keep(graph, tensor, problem.clone()) {
        return Ok(());
    }

    let mut axes = Vec::new();
    for Equation { left, size, .. } in std::mem::take(&mut problem.equations) {
        let digits = as_digits(graph, left, size).unwrap_or_else(|| vec![(left, size)]);
        let sizes: Vec<i64> = digits.iter().map(|&(_, size)| size).collect();
        let axis = new_vars(graph, &sizes);
        for ((left, size), right) in digits.into_iter().zip(as_index(graph, &axis)) {
            problem.equations.push(Equation { left, right, size });
        }
        axes.push(axis);
    }
    let value = solve(graph, problem)?;
    let inside = domain(graph, tensor, &axes);
    let value = assuming(graph, value, inside);
    graph.redefine(tensor, Source::Map { axes, value });
    Ok(())
}

/// Replaces an unknown that an index divides evenly by its quotient and its remainder.
fn split_a_variable(graph: &mut Graph, problem: &mut Problem) -> bool {
    let divided = graph
        .reachable(&problem.lefts())
        .into_iter()
        .find_map(|id| {
            let (x, divisor) = (graph.as_by_constant(IntOp::Div, id))
                .or_else(|| graph.as_by_constant(IntOp::Mod, id))?;
            let Node::Var(var) = *graph.node(x) else {
                return None;
            };
            (problem.over.contains(&var) && graph.extent(var) % divisor == 0)
                .then_some((var, divisor))
        });
    let Some((var, divisor)) = divided else {
        return false;
    };
    let parts = new_vars(graph, &[graph.extent(var) / divisor, divisor]);
    let whole = graph.flatten_vars(&parts);
    problem.replace_unknown(var, &parts);
    problem.substitute(graph, &[(var, whole)]);
    true
}

/// The variables and their extents, if `index` is their row-major position in an axis of `size`.
fn as_digits(graph: &Graph, index: Id, size: i64) -> Option<Vec<(Id, i64)>> {
    let mut sum = graph.as_linear(index);
    sum.terms.sort_by_key(|&(_, coefficient)| coefficient);
    let (mut digits, mut stride) = (Vec::new(), 1_i64);
    for (term, coefficient) in sum.terms {
        match *graph.node(term) {
            Node::Var(var) if coefficient == stride => {
                digits.insert(0, (term, graph.extent(var)));
                stride = stride.checked_mul(graph.extent(var))?;
            }
            _ => return None,
        }
    }
    (sum.constant == 0 && stride == size && digits.len() > 1).then_some(digits)
}

/// A sum that skips terms by a `%` test, as a transposed convolution does, is such a problem too. So
/// is one of which data picks a small part.
fn solve_strides(graph: &mut Graph, id: Id) -> Id {
    let Some(reduce) = graph.as_reduce(id) else {
        return id;
    };
    let is_whole = |&(var, count): &(Var, Id)| graph.as_int(count) == Some(graph.extent(var));
    if reduce.op != ReduceOp::Sum || !reduce.over.iter().all(is_whole) {
        return id;
    }
    let (guard, term) = graph.as_guarded(reduce.body);
    let problem = Problem::new(graph, reduce.vars(), guard, term);
    let is_sparse = |graph: &mut Graph, var: Var| {
        graph.extent(var) > LONGEST_WALK && limits::is_cut_by_data(graph, &problem, var)
    };
    if affine::stride_test(graph, &problem).is_some()
        || problem.over.iter().any(|&var| is_sparse(graph, var))
    {
        return solve(graph, problem).unwrap_or(id);
    }
    id
}

fn solve(graph: &mut Graph, mut problem: Problem) -> Solution {
    loop {
        problem.tidy(graph);
        if graph.as_bool(problem.guard) == Some(false) || work::is_exhausted() {
            return Ok(graph.zero(graph.ty(problem.value)));
        }
        if affine::step(graph, &mut problem) || lengths::step(graph, &mut problem) {
            continue;
        }
        if let Some(window) = window::find(graph, &problem, pieces::is_worth_a_table) {
            return window.gather(graph, problem);
        }
        match pieces::next_step(graph, &problem) {
            Some(pieces::Step::Divide(..)) if pieces::is_worth_sorting(graph, &problem) => break,
            Some(pieces::Step::Divide(x, by)) => affine::name_division(graph, &mut problem, x, by),
            Some(pieces::Step::Branch(branch)) => return branch.split(graph, problem),
            None if problem.equations.is_empty() => match affine::stride_test(graph, &problem) {
                Some((x, by)) => affine::name_division(graph, &mut problem, x, by),
                None => return Ok(sum::plain(graph, problem)),
            },
            None => break,
        }
    }
    if let Some(window) = window::find(graph, &problem, |_, _, _| true) {
        return window.gather(graph, problem);
    }
    match ranges::find(graph, &problem) {
        Some(ranges) => ranges.gather(graph, problem),
        None => sorted::gather(graph, problem),
    }
}
