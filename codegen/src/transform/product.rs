//! A real expression as a list of factors, so that they can be regrouped.

use super::build::mentions_only;
use crate::ir::{Graph, Id, Node, RealOp, Type, Unary};

/// Factors are shared nodes, so without a limit a chain of squarings would give 2^n of them.
const MOST_FACTORS: usize = 16;

#[derive(Clone, Copy, Debug)]
pub(super) struct Factor {
    pub id: Id,
    pub divides: bool,
}

/// The factors of a real; an integer is its own only factor.
pub(super) fn factors(graph: &mut Graph, value: Id) -> Vec<Factor> {
    let mut found = Vec::new();
    let mut pending = vec![(value, false)];
    while let Some((id, divides)) = pending.pop() {
        let has_room = found.len() + pending.len() < MOST_FACTORS;
        match *graph.node(id) {
            Node::RealOp(RealOp::Mul, a, b) if has_room => {
                pending.extend([(b, divides), (a, divides)]);
            }
            Node::RealOp(RealOp::Div, a, b) if has_room && !divides => {
                pending.extend([(b, true), (a, false)]);
            }
            Node::Unary(Unary::Neg, a) if has_room => {
                pending.extend([(a, divides), (graph.real(-1.0), false)]);
            }
            _ => found.push(Factor { id, divides }),
        }
    }
    found
}

/// The product of the factors, grouped so that those with the fewest variables combine first.
pub(super) fn multiply(graph: &mut Graph, ty: Type, factors: &[Factor]) -> Id {
    if ty == Type::Int {
        return factors.first().map_or(graph.int(1), |only| only.id);
    }
    let mut factors = factors.to_vec();
    factors.sort_by_key(|factor| {
        let is_constant = graph.as_real(factor.id).is_some();
        (
            graph.free_vars(factor.id).len(),
            !is_constant,
            factor.divides,
        )
    });
    let one = graph.real(1.0);
    let divides_often = factors.iter().filter(|factor| factor.divides).count() > 1;
    factors.iter().fold(one, |product, factor| {
        if factor.divides && divides_often {
            let reciprocal = graph.real_op(RealOp::Div, one, factor.id);
            graph.real_op(RealOp::Mul, product, reciprocal)
        } else if factor.divides {
            graph.real_op(RealOp::Div, product, factor.id)
        } else if graph.as_real(product) == Some(-1.0) {
            graph.unary(Unary::Neg, factor.id)
        } else {
            graph.real_op(RealOp::Mul, product, factor.id)
        }
    })
}

/// `a / b`, through the reciprocal where many values of `a` share one `b`.
pub(super) fn quotient(graph: &mut Graph, a: Id, b: Id) -> Id {
    let overflows = graph.as_real(b).is_some_and(|b| b.abs() < 1e-30);
    if overflows || mentions_only(graph, a, graph.free_vars(b)) {
        return graph.real_op(RealOp::Div, a, b);
    }
    let one = graph.real(1.0);
    let reciprocal = graph.real_op(RealOp::Div, one, b);
    graph.real_op(RealOp::Mul, a, reciprocal)
}

impl Factor {
    /// Whether a zero stays zero when it meets this factor, as far as the declaration shows.
    pub fn is_weight(self, graph: &Graph) -> bool {
        match graph.as_real(self.id) {
            Some(value) => value.is_finite() && !(self.divides && value == 0.0),
            None => !graph.reads_data(self.id) && !self.divides,
        }
    }

    /// Whether this is an element or an argument, multiplied as it is.
    pub fn is_read(self, graph: &Graph) -> bool {
        !self.divides && matches!(graph.node(self.id), Node::Load(..) | Node::RealArg(_))
    }
}
