//! Takes apart indices that are affine piece by piece: reflections, clamps, quotients, remainders.

use super::affine::{as_affine, as_division};
use super::problem::{Equation, Problem};
use super::{Solution, solve};
use crate::ir::{Comparison, Graph, Id, IntOp, Node};
use crate::transform::build::plus;

/// Pieces multiply from axis to axis. Reflecting three axes takes up to nine splits in a row.
const MOST_SPLITS: usize = 9;
const MOST_BRANCHES_PER_INDEX: usize = 3;
/// Solving for a quotient can bring the same division back, so there has to be an end.
const MOST_DIVISIONS: usize = 16;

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
/// a clamp or a window of taps.
pub(super) fn is_worth_a_table(graph: &Graph, problem: &Problem, equation: &Equation) -> bool {
    bends(graph, problem, equation.left).is_some_and(|bends| {
        let divides = |&id: &Id| graph.as_by_constant(IntOp::Div, id).is_some();
        let has_taps = problem.unknowns_in(graph, &[equation.left]).len() > 1;
        bends.iter().any(divides) && (bends.len() > 1 || has_taps)
    })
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
