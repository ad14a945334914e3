//! Takes apart indices that are affine piece by piece: reflections, clamps, quotients, remainders.

use super::affine::{self, as_affine, as_division};
use super::problem::{Equation, Problem};
use super::{Solution, solve};
use crate::ir::{Comparison, Graph, Id, IntOp, Node, work};
use crate::transform::build::plus;

/// Pieces multiply from axis to axis. Reflecting three axes takes up to nine splits in a row.
const MOST_SPLITS: usize = 9;
const MOST_BRANCHES_PER_INDEX: usize = 3;
/// Solving for a quotient can bring the same division back, so there has to be an end.
const MOST_DIVISIONS: usize = 16;
/// Beyond this many sources, an index that has a closed form gets no table.
const LARGEST_CHOSEN_TABLE: i64 = 1 << 16;
/// How many terms a closed form may test for each source and target, before a table is better, and
/// before sorting is.
const WASTE_OF_A_TABLE: f64 = 2.0;
const WASTE_OF_A_SORT: f64 = 32.0;

pub(super) enum Step {
    Divide(Id, i64),
    Branch(Branch),
}

/// A node that is `then` where the condition holds, and `otherwise` elsewhere.
pub(super) struct Branch {
    node: Id,
    condition: Id,
    then: Id,
    otherwise: Id,
}

fn is_branch(node: &Node) -> bool {
    matches!(
        node,
        Node::Select(..) | Node::IntOp(IntOp::Min | IntOp::Max, ..)
    )
}

/// The nodes of an index that bend it, innermost first, if all are of the kinds handled here.
fn bends(graph: &Graph, problem: &Problem, index: Id) -> Option<Vec<Id>> {
    let mut bends = Vec::new();
    for id in graph.reachable(&[index]) {
        match graph.node(id) {
            _ if !problem.is_open(graph, id) => {}
            Node::Var(_) | Node::Linear(_) | Node::IntOp(IntOp::Add | IntOp::Sub, ..) => {}
            Node::AtLeast(..) | Node::Equals(..) | Node::Not(_) | Node::All(_) => {}
            node if is_branch(node) || as_division(graph, id).is_some() => bends.push(id),
            _ => return None,
        }
    }
    Some(bends)
}

/// Whether an equation's closed form would be clumsier than a table: it has a division, along with
/// a clamp, a window of taps, or other divisions that leave terms to be tested.
pub(super) fn is_worth_a_table(graph: &mut Graph, problem: &Problem, equation: &Equation) -> bool {
    let unknowns = problem.unknowns_in(graph, &[equation.left]);
    let Some(bends) = bends(graph, problem, equation.left) else {
        return false;
    };
    let divides = |&id: &Id| graph.as_by_constant(IntOp::Div, id).is_some();
    // Once a division has been named, the closed form has been chosen.
    if problem.divisions > 0
        || !bends.iter().any(divides)
        || graph.points(&unknowns) > LARGEST_CHOSEN_TABLE
    {
        return false;
    }
    unknowns.len() > 1
        || bends.len() > 1
            && waste(graph, problem, &[*equation]).is_none_or(|waste| waste > WASTE_OF_A_TABLE)
}

/// Whether solving the divisions would leave each target to search among far more sources than it has.
pub(super) fn is_worth_sorting(graph: &mut Graph, problem: &Problem) -> bool {
    let mut vars: Vec<_> = (problem.lefts().iter())
        .flat_map(|&left| graph.free_vars(left).to_vec())
        .collect();
    vars.sort_unstable();
    vars.dedup();
    let can_sort = (graph.points(&vars) as f64).max(targets(&problem.equations)) < i32::MAX.into();
    // Later divisions are the solver's own, and were part of the trial.
    can_sort
        && problem.divisions == 0
        && waste(graph, problem, &problem.equations).is_some_and(|waste| waste > WASTE_OF_A_SORT)
}

fn targets(equations: &[Equation]) -> f64 {
    equations.iter().map(|each| each.size as f64).product()
}

/// How many terms the closed form of the equations tests for each of their sources and targets,
/// found by trial. `None` if naming divisions does not solve them.
fn waste(graph: &mut Graph, problem: &Problem, equations: &[Equation]) -> Option<f64> {
    let lefts: Vec<Id> = equations.iter().map(|equation| equation.left).collect();
    let unknowns = problem.unknowns_in(graph, &lefts);
    let (sources, targets) = (graph.points(&unknowns) as f64, targets(equations));
    let (always, one) = (graph.bool(true), graph.int(1));
    let mut trial = Problem::new(graph, unknowns, always, one);
    trial.equations = equations.to_vec();
    while !work::is_exhausted() {
        trial.tidy(graph);
        if affine::step(graph, &mut trial) {
            continue;
        }
        let (x, divisor) = match next_step(graph, &trial) {
            Some(Step::Divide(x, divisor)) => (x, divisor),
            None if trial.equations.is_empty() => match affine::stride_test(graph, &trial) {
                Some(division) => division,
                None => break,
            },
            _ => return None,
        };
        affine::name_division(graph, &mut trial, x, divisor);
    }
    Some(graph.points(&trial.over) as f64 * targets / (sources + targets))
}

/// What to do about the innermost bend of the first index that is affine piece by piece.
pub(super) fn next_step(graph: &mut Graph, problem: &Problem) -> Option<Step> {
    problem.equations.iter().find_map(|equation| {
        let bends = bends(graph, problem, equation.left)?;
        let branches = bends
            .iter()
            .filter(|&&id| is_branch(graph.node(id)))
            .count();
        if branches > MOST_BRANCHES_PER_INDEX || problem.splits + branches > MOST_SPLITS {
            return None;
        }
        let node = *bends.first()?;
        if let Some((x, divisor)) = as_division(graph, node) {
            as_affine(graph, x, &problem.over)?;
            return (problem.divisions < MOST_DIVISIONS).then_some(Step::Divide(x, divisor));
        }
        let (condition, then, otherwise) = match *graph.node(node) {
            Node::Select(condition, then, otherwise) => (condition, then, otherwise),
            Node::IntOp(op, a, b) => {
                let (low, high) = if op == IntOp::Min { (a, b) } else { (b, a) };
                // The tie goes to the wider piece, which then tends to need no guard.
                let gap = graph.sub(high, low);
                let range = graph.range(gap);
                let takes_tie = range.high.saturating_add(range.low) >= 0;
                let comparison = match takes_tie || graph.as_int(b).is_some() {
                    true => Comparison::LessOrEqual,
                    false => Comparison::Less,
                };
                (graph.compare(comparison, low, high), a, b)
            }
            _ => return None,
        };
        Some(Step::Branch(Branch {
            node,
            condition,
            then,
            otherwise,
        }))
    })
}

impl Branch {
    /// The sum of the two pieces.
    pub fn split(self, graph: &mut Graph, problem: Problem) -> Solution {
        problem.under_known_conditions(graph, |graph, problem| {
            let opposite = graph.not(self.condition);
            let mut total = graph.zero(graph.ty(problem.value));
            for (condition, taken) in [(self.condition, self.then), (opposite, self.otherwise)] {
                let mut piece = problem.clone();
                piece.splits += 1;
                piece.replace_nodes(graph, &[(self.node, taken)]);
                piece.require(graph, condition);
                let part = solve(graph, piece)?;
                total = plus(graph, total, part);
            }
            Ok(total)
        })
    }
}
