//! Takes costly work out of a row where data picks the one place that needs it.
//!
//! Both sides of a `Select` are evaluated. But `v == label ? f(v) : b` is `v == label ? f(label) : b`,
//! in which `f` no longer varies along the row.

use super::build::rewrite_program;
use super::cost::instructions;
use crate::ir::{Comparison, Graph, Id, Node, Program, Type, Var};

/// Less work, or a shorter row, does not pay for a read that must wait for the label.
const COSTLY: f64 = 30.0;
const SHORTEST_ROW: i64 = 32;

pub(super) fn pin_chosen_places(program: &mut Program) {
    rewrite_program(program, |graph, id| pinned(graph, id).unwrap_or(id));
}

fn pinned(graph: &mut Graph, id: Id) -> Option<Id> {
    let Node::Select(mut condition, mut then, mut otherwise) = *graph.node(id) else {
        return None;
    };
    if let Node::Not(inner) = *graph.node(condition) {
        (condition, then, otherwise) = (inner, otherwise, then);
    }
    let mut conditions = graph.conjuncts(condition).into_iter();
    let (var, place) = conditions.find_map(|each| chosen(graph, each))?;
    let mut work = graph.reachable(&[then]);
    work.retain(|&part| graph.mentions(part, var));
    let has_folds = work.iter().any(|&part| graph.as_fold(part).is_some());
    (!has_folds && instructions(graph, &work) >= COSTLY).then_some(())?;
    let place = graph.clamp(place, 0, graph.extent(var) - 1);
    let then = graph.substitute(then, &[(var, place)]);
    Some(graph.select(condition, then, otherwise))
}

/// A long variable, and the element of a tensor that the condition says it is.
fn chosen(graph: &Graph, condition: Id) -> Option<(Var, Id)> {
    let (a, b) = match *graph.node(condition) {
        Node::Compare(Comparison::Equal, a, b) if graph.ty(a) == Type::Int => (a, b),
        Node::Equals(difference, 0) => match graph.as_linear(difference).terms[..] {
            [(a, 1), (b, -1)] => (a, b),
            _ => return None,
        },
        _ => return None,
    };
    [(a, b), (b, a)].into_iter().find_map(|(index, place)| {
        match (graph.node(index), graph.node(place)) {
            (&Node::Var(var), Node::Load(..)) => (graph.extent(var) >= SHORTEST_ROW
                && !graph.mentions(place, var))
            .then_some((var, place)),
            _ => None,
        }
    })
}
