//! The scatters that a CPU does best to run as they are: one thread can add entries in a fixed order.

use super::limits;
use super::problem::{Equation, Problem};
use crate::DType;
use crate::ir::{Graph, Id, Interval, Node, Source, TensorId, Type, Var};
use crate::transform::build::{mentions_any, new_axes};
use crate::transform::groups;
use crate::transform::scope::as_count;

/// With more entries than this that may meet at one element, reals are added in `f64`.
const LONGEST_SUM: f64 = 65536.0;
/// Where no data choose the places, a gather wins unless each element has only a few entries.
const FEW_ENTRIES: f64 = 4.0;
/// Ranges that data do not end are walked in full.
const MOST_ENTRIES: f64 = (1_u64 << 36) as f64;

/// Makes `tensor` a copy of a new scatter, if it is such a one. The axes of that which a variable has
/// to itself come first, unless they came last, and its type is that of a value or wider.
pub(super) fn keep(graph: &mut Graph, tensor: TensorId, mut problem: Problem) -> bool {
    let (mut summed, mut shared) = (problem.over.clone(), problem.equations.clone());
    summed.retain(|&var| !problem.lefts().contains(&graph.var(var)));
    shared.retain(|equation| !matches!(graph.node(equation.left), Node::Var(_)));
    if let [Equation { left, size, .. }] = shared[..]
        && groups::takes_scatter(graph, left, size, problem.value, &summed)
    {
        return false;
    }
    while follow_choice(graph, &mut problem) {}
    let is_needed = graph.within_lengths(tensor, &problem.lefts(), 1);
    problem.require(graph, is_needed);
    limits::follow_data(graph, &mut problem);
    problem.over.retain(|&var| graph.extent(var) != 1);
    let (index, shape) = (problem.lefts(), graph.tensor(tensor).shape.clone());
    let (counted, _) = counted_by_data(graph, &problem.over, problem.guard);
    let mut dense = problem.over.clone();
    dense.retain(|&var| counted.iter().all(|over| over.0 != var));
    let (entries, elements) = (
        graph.points(&dense) as f64,
        graph.tensor(tensor).elements() as f64,
    );
    let is_by_data = !graph.tensors_read(&index).is_empty();
    let is_irregular = index.iter().any(|&at| is_irregular(graph, at, &index))
        && entries <= FEW_ENTRIES * elements;
    if !(is_by_data || is_irregular && counted.is_empty())
        || entries.min(elements) == 0.0
        || entries > MOST_ENTRIES
    {
        return false;
    }

    let own_var = |axis: usize| match *graph.node(index[axis]) {
        Node::Var(var) if dense.contains(&var) => Some(var),
        _ => None,
    };
    let last_shared = (0..shape.len())
        .rfind(|&axis| own_var(axis).is_none() && shape[axis] > 1)
        .unwrap_or(0);
    let mut order = Vec::from_iter(0..shape.len());
    order[..last_shared].sort_by_key(|&axis| own_var(axis).is_none());
    let owned = Vec::from_iter((0..shape.len()).filter_map(own_var));
    dense.retain(|var| !owned.contains(var));
    // Ranges from data seldom overlap much.
    let longest = counted
        .iter()
        .map(|over| graph.extent(over.0))
        .fold(graph.points(&dense), i64::max);
    let dtype = match graph.ty(problem.value) {
        Type::Real if longest as f64 > LONGEST_SUM => DType::F64,
        Type::Real => graph.precision(),
        _ => DType::I64,
    };
    let source = Source::Scatter {
        over: problem.over,
        guard: problem.guard,
        index: order.iter().map(|&axis| index[axis]).collect(),
        value: problem.value,
    };
    let name = graph.tensor(tensor).name.clone();
    let sums = graph.new_tensor(
        name,
        dtype,
        order.iter().map(|&axis| shape[axis]).collect(),
        source,
    );
    let axes = new_axes(graph, tensor);
    let at = Vec::from_iter(order.iter().map(|&axis| graph.flatten_vars(&axes[axis])));
    let value = graph.load(sums, &at);
    graph.redefine(tensor, Source::Map { axes, value });
    true
}

/// Whether a gather would have to divide or search to find the entries of an element along this axis.
fn is_irregular(graph: &Graph, at: Id, index: &[Id]) -> bool {
    let is_given = |&var: &Var| index.iter().any(|&own| *graph.node(own) == Node::Var(var));
    let mut terms = graph.as_linear(at).terms;
    // What other axes of the element decide is only an offset.
    terms.retain(|term| !graph.free_vars(term.0).iter().all(is_given));
    terms.sort_by_key(|term| term.1.unsigned_abs());
    let mut reach = 1_i64;
    terms.iter().any(|&(term, step)| match *graph.node(term) {
        Node::Var(var) => {
            let overlaps = step.unsigned_abs() > 1 && step.unsigned_abs() < reach as u64;
            reach =
                reach.saturating_add(step.saturating_abs().saturating_mul(graph.extent(var) - 1));
            overlaps
        }
        _ => terms.len() > 1,
    })
}

/// Where data pick one value of some unknowns, as a maximum's place does, puts that in their stead.
fn follow_choice(graph: &mut Graph, problem: &mut Problem) -> bool {
    let mut conditions = graph.conjuncts(problem.guard).into_iter();
    let Some((choice, (vars, place))) =
        conditions.find_map(|id| Some((id, as_choice(graph, &problem.over, id)?)))
    else {
        return false;
    };
    let sizes = Vec::from_iter(vars.iter().map(|&var| graph.extent(var)));
    let (exists, place) = (
        graph.in_range(place, graph.points(&vars)),
        graph.clamp(place, 0, graph.points(&vars) - 1),
    );
    let pairs = Vec::from_iter(vars.iter().copied().zip(graph.unflatten(place, &sizes)));
    problem.take_conditions(graph, |_, id| id == choice);
    problem.substitute(graph, &pairs);
    problem.over.retain(|var| !vars.contains(var));
    problem.require(graph, exists);
    true
}

/// Unknowns, and their row-major position as data, if the condition says that the two are equal.
fn as_choice(graph: &mut Graph, over: &[Var], condition: Id) -> Option<(Vec<Var>, Id)> {
    let Node::Equals(x, value) = *graph.node(condition) else {
        return None;
    };
    let (difference, modest) = (
        graph.offset(x, value.checked_neg()?),
        Interval::of(DType::I32),
    );
    let sum = graph.as_linear(difference);
    let (mut digits, data): (Vec<_>, Vec<_>) = sum
        .terms
        .iter()
        .partition(|term| matches!(graph.node(term.0), Node::Var(_)));
    digits.sort_by_key(|term: &(Id, i64)| term.1.unsigned_abs());
    let (sign, mut vars) = (digits.first()?.1.signum(), Vec::new());
    for (term, step) in digits {
        (step == sign * graph.points(&vars)).then_some(())?;
        vars.insert(0, graph.free_vars(term)[0]);
    }
    let rest = graph.linear(&data, sum.constant);
    let is_choice = vars.iter().all(|var| over.contains(var))
        && !mentions_any(graph, rest, &vars)
        && graph.reads_data(rest);
    (is_choice && graph.range(difference).within(modest)).then(|| (vars, graph.scale(rest, -sign)))
}

/// The variables that `guard` ends at counts from data, each after those that its count mentions, and
/// what is left of the guard.
pub fn counted_by_data(graph: &mut Graph, over: &[Var], guard: Id) -> (Vec<(Var, Id)>, Id) {
    let (mut conditions, mut counted) = (graph.conjuncts(guard), Vec::new());
    for (place, &var) in over.iter().enumerate() {
        let found = conditions.iter().enumerate().find_map(|(at, &condition)| {
            let count = as_count(graph, condition, var)?;
            (!graph.is_known_at_launch(count) && !mentions_any(graph, count, &over[place..]))
                .then_some((at, count))
        });
        if let Some((at, count)) = found {
            conditions.remove(at);
            counted.push((var, graph.clamp(count, 0, graph.extent(var))));
        }
    }
    (counted, graph.all(conditions))
}
