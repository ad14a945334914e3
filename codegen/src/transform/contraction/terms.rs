//! Reading the term of a sum as a scale and two factors, however its declaration groups them.

use crate::ir::{Graph, Id, IntOp, Node, RealOp, Type, Var};
use crate::transform::product::{Factor, stays_in_range_without};

/// Factors are shared nodes, so a chain of squarings would give 2^n of them; and all their
/// groupings are tried.
const MOST_FACTORS: usize = 6;

pub(super) struct Term {
    /// The part that mentions no summed variable.
    pub scale: Id,
    pub factors: [Id; 2],
}

/// The grouping that makes the broadest matrix product; of equals, the one declared.
pub(super) fn read(graph: &mut Graph, term: Id, outputs: &[Var], summed: &[Var]) -> Option<Term> {
    if graph.ty(term) == Type::Int {
        return of_integers(graph, term);
    }
    // The extent of the shorter side of the product.
    let breadth = |graph: &Graph, [a, b]: [Id; 2]| {
        let alone = |own: Id, other: Id| {
            let mut vars = outputs.to_vec();
            vars.retain(|&var| graph.mentions(own, var) && !graph.mentions(other, var));
            graph.points(&vars)
        };
        alone(a, b).min(alone(b, a))
    };
    let varies = |graph: &Graph, id: Id| summed.iter().any(|&var| graph.mentions(id, var));
    let mut best = None;
    if let Node::RealOp(RealOp::Mul, a, b) = *graph.node(term) {
        let (scale, factors) = (graph.real(1.0), [a, b]);
        best = Some(Term { scale, factors });
    }
    let mut widest = best.as_ref().map_or(1, |term| breadth(graph, term.factors));
    let all = flatten(graph, term, &mut MOST_FACTORS.clone()).into_iter();
    let (inside, outside): (Vec<Id>, Vec<Id>) = all.partition(|&id| varies(graph, id));
    let scale = multiply(graph, &outside);
    if !outside.is_empty() && widest > 1 {
        // Without its scale, a factor may be a plain read.
        let taken: Vec<Factor> = outside.iter().copied().map(Factor::times).collect();
        let rest = multiply(graph, &inside);
        widest -= i64::from(stays_in_range_without(graph, rest, &taken));
    }
    for mask in 1..(1_usize << inside.len()) / 2 {
        let factors = [0, 1].map(|side| {
            let chosen = (0..inside.len()).filter(|at| mask >> at & 1 == side);
            multiply(graph, &chosen.map(|at| inside[at]).collect::<Vec<_>>())
        });
        if breadth(graph, factors) > widest {
            widest = breadth(graph, factors);
            best = Some(Term { scale, factors });
        }
    }
    best
}

fn of_integers(graph: &mut Graph, term: Id) -> Option<Term> {
    let sum = graph.as_linear(term);
    match sum.terms[..] {
        [(product, scale)] if sum.constant == 0 => match *graph.node(product) {
            Node::IntOp(IntOp::Mul, a, b) => Some(Term {
                scale: graph.int(scale),
                factors: [a, b],
            }),
            _ => None,
        },
        _ => None,
    }
}

/// The factors of `id`, with those that both sides of a choice share taken out of it.
fn flatten(graph: &mut Graph, id: Id, budget: &mut usize) -> Vec<Id> {
    match *graph.node(id) {
        Node::RealOp(RealOp::Mul, a, b) if *budget > 0 => {
            *budget -= 1;
            [a, b].map(|id| flatten(graph, id, budget)).concat()
        }
        Node::Select(condition, a, b) if *budget > 0 => {
            *budget -= 1;
            let [then, mut otherwise] = [a, b].map(|id| flatten(graph, id, budget));
            let (mut shared, own): (Vec<Id>, Vec<Id>) = then.into_iter().partition(|id| {
                let at = otherwise.iter().position(|other| other == id);
                at.map(|at| otherwise.remove(at)).is_some()
            });
            if shared.is_empty() {
                return vec![id];
            }
            let [a, b] = [own, otherwise].map(|factors| multiply(graph, &factors));
            shared.push(graph.select(condition, a, b));
            shared
        }
        _ => vec![id],
    }
}

fn multiply(graph: &mut Graph, factors: &[Id]) -> Id {
    let one = graph.real(1.0);
    (factors.iter()).fold(one, |all, &id| graph.real_op(RealOp::Mul, all, id))
}
