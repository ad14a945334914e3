//! The derivative of each kind of node.
//!
//! A rule works out the slope first and multiplies the adjoint by it last, as PyTorch's do, so that
//! no step leaves the range where theirs keep it. Nothing is divided by way of a reciprocal.

use std::f64::consts::{FRAC_2_SQRT_PI, LN_2, LN_10};

use crate::ir::{Comparison, Graph, Id, Node, RealOp, Unary};
use crate::transform::build::{plus, times};

/// `value` where `when` holds, and exactly zero elsewhere, whatever `value` is there.
#[derive(Clone, Copy, Debug)]
pub(super) struct Adjoint {
    pub when: Id,
    pub value: Id,
}

impl Adjoint {
    fn only_if(self, graph: &mut Graph, condition: Id) -> Adjoint {
        let when = graph.and(self.when, condition);
        Adjoint { when, ..self }
    }

    fn unless(self, graph: &mut Graph, condition: Id) -> Adjoint {
        let opposite = graph.not(condition);
        self.only_if(graph, opposite)
    }

    fn times(self, graph: &mut Graph, slope: Id) -> Adjoint {
        let value = times(graph, self.value, slope);
        Adjoint { value, ..self }
    }

    fn scaled(self, graph: &mut Graph, factor: f64) -> Adjoint {
        let factor = graph.real(factor);
        self.times(graph, factor)
    }

    fn over(self, graph: &mut Graph, divisor: Id) -> Adjoint {
        let value = graph.real_op(RealOp::Div, self.value, divisor);
        Adjoint { value, ..self }
    }

    fn negated(self, graph: &mut Graph) -> Adjoint {
        let value = graph.unary(Unary::Neg, self.value);
        Adjoint { value, ..self }
    }
}

pub(super) fn stops_gradient(node: &Node) -> bool {
    use Unary::{Ceil, Detach, Floor, Round, RoundTiesEven};
    matches!(
        node,
        Node::Unary(Floor | Ceil | Round | RoundTiesEven | Detach, _)
    )
}

/// What each active operand of `id` receives of its adjoint.
pub(super) fn shares(
    graph: &mut Graph,
    id: Id,
    adjoint: Adjoint,
    is_active: impl Fn(Id) -> bool,
) -> Vec<(Id, Adjoint)> {
    let mut shares = match *graph.node(id) {
        Node::Round(_, x) => vec![(x, adjoint)],
        Node::Unary(op, x) => vec![(x, unary(graph, op, x, id, adjoint))],
        Node::RealOp(RealOp::Mul, a, b) if a == b => {
            vec![(a, adjoint.times(graph, a).scaled(graph, 2.0))]
        }
        Node::RealOp(op, a, b) => {
            let sides = [(a, b, true), (b, a, false)].into_iter();
            let share = |(x, other, is_left): (Id, Id, bool)| {
                (x, binary(graph, op, [x, other, id], is_left, adjoint))
            };
            sides.filter(|side| is_active(side.0)).map(share).collect()
        }
        Node::MulAdd(a, b, c) => vec![
            (a, adjoint.times(graph, b)),
            (b, adjoint.times(graph, a)),
            (c, adjoint),
        ],
        Node::Select(condition, then, otherwise) => vec![
            (then, adjoint.only_if(graph, condition)),
            (otherwise, adjoint.unless(graph, condition)),
        ],
        _ => Vec::new(),
    };
    shares.retain(|&(operand, _)| is_active(operand));
    shares
}

/// The adjoint of `x`, where `y = op(x)`.
fn unary(graph: &mut Graph, op: Unary, x: Id, y: Id, adjoint: Adjoint) -> Adjoint {
    let (zero, one) = (graph.real(0.0), graph.real(1.0));
    let slope = match op {
        Unary::Neg => return adjoint.negated(graph),
        Unary::Abs => {
            let negative = graph.compare(Comparison::Less, x, zero);
            let flipped = adjoint.negated(graph).value;
            let value = graph.select(negative, flipped, adjoint.value);
            let off_the_kink = graph.compare(Comparison::Less, zero, y);
            return Adjoint { value, ..adjoint }.only_if(graph, off_the_kink);
        }
        Unary::Sqrt => {
            let twice = plus(graph, y, y);
            return adjoint.over(graph, twice);
        }
        Unary::Ln => return adjoint.over(graph, x),
        Unary::Ln1p => {
            let argument = plus(graph, one, x);
            return adjoint.over(graph, argument);
        }
        Unary::Log2 | Unary::Log10 => {
            let of_base = graph.real(if op == Unary::Log2 { LN_2 } else { LN_10 });
            let scaled = times(graph, x, of_base);
            return adjoint.over(graph, scaled);
        }
        Unary::Asin | Unary::Acos => {
            // As a product 1 - x² keeps its digits next to ±1, but its own slope cancels next to 0.
            let (below, above) = (graph.real_op(RealOp::Sub, one, x), plus(graph, one, x));
            let (square, quarter) = (times(graph, x, x), graph.real(0.25));
            let is_small = graph.compare(Comparison::Less, square, quarter);
            let (near, far) = (
                graph.real_op(RealOp::Sub, one, square),
                times(graph, below, above),
            );
            let rest = graph.select(is_small, near, far);
            let root = graph.unary(Unary::Sqrt, rest);
            let rising = adjoint.over(graph, root);
            return if op == Unary::Asin {
                rising
            } else {
                rising.negated(graph)
            };
        }
        Unary::Atan => {
            let square = times(graph, x, x);
            let divisor = plus(graph, one, square);
            return adjoint.over(graph, divisor);
        }
        Unary::Tan => {
            let square = times(graph, y, y);
            plus(graph, one, square)
        }
        Unary::Sinh => graph.unary(Unary::Cosh, x),
        Unary::Cosh => graph.unary(Unary::Sinh, x),
        Unary::Exp => y,
        Unary::ExpM1 => graph.unary(Unary::Exp, x),
        Unary::Sin => graph.unary(Unary::Cos, x),
        Unary::Cos => {
            let sine = graph.unary(Unary::Sin, x);
            graph.unary(Unary::Neg, sine)
        }
        Unary::Tanh => {
            let square = times(graph, y, y);
            graph.real_op(RealOp::Sub, one, square)
        }
        Unary::Sigmoid => {
            let complement = graph.real_op(RealOp::Sub, one, y);
            times(graph, y, complement)
        }
        Unary::Erf => {
            let square = times(graph, x, x);
            let exponent = graph.unary(Unary::Neg, square);
            let bell = graph.unary(Unary::Exp, exponent);
            let height = graph.real(FRAC_2_SQRT_PI);
            times(graph, height, bell)
        }
        Unary::Floor | Unary::Ceil | Unary::Round | Unary::RoundTiesEven | Unary::Detach => {
            unreachable!("a node that stops the gradient is never active")
        }
    };
    adjoint.times(graph, slope)
}

/// The adjoint of `x`, where `y` is `x op other` if `is_left`, and else `other op x`.
fn binary(
    graph: &mut Graph,
    op: RealOp,
    [x, other, y]: [Id; 3],
    is_left: bool,
    adjoint: Adjoint,
) -> Adjoint {
    let zero = graph.real(0.0);
    match (op, is_left) {
        (RealOp::Add, _) | (RealOp::Sub | RealOp::Rem, true) => adjoint,
        (RealOp::Sub, false) => adjoint.negated(graph),
        (RealOp::Mul, _) => adjoint.times(graph, other),
        (RealOp::Div, true) => adjoint.over(graph, other),
        (RealOp::Div, false) => {
            let slope = match graph.as_real(other) {
                Some(1.0) => times(graph, y, y),
                _ => graph.real_op(RealOp::Div, y, x),
            };
            adjoint.times(graph, slope).negated(graph)
        }
        (RealOp::Min | RealOp::Max, _) => {
            let (low, high) = if op == RealOp::Max {
                (x, other)
            } else {
                (other, x)
            };
            let loses = graph.compare(Comparison::Less, low, high);
            let tied = graph.compare(Comparison::Equal, x.min(other), x.max(other));
            let half = adjoint.scaled(graph, 0.5).value;
            let value = graph.select(tied, half, adjoint.value);
            Adjoint { value, ..adjoint }.unless(graph, loses)
        }
        // The quotient comes from the remainder, as `other / x` could round up to the next.
        (RealOp::Rem, false) => {
            let multiple = graph.real_op(RealOp::Sub, y, other);
            let quotient = graph.real_op(RealOp::Div, multiple, x);
            let slope = graph.unary(Unary::RoundTiesEven, quotient);
            adjoint.times(graph, slope)
        }
        // Like `abs`, these two pass nothing at the origin.
        (RealOp::Hypot, _) => {
            let slope = graph.real_op(RealOp::Div, x, y);
            let at_origin = graph.compare(Comparison::Equal, y, zero);
            adjoint.times(graph, slope).unless(graph, at_origin)
        }
        (RealOp::Atan2, _) => {
            let radius = graph.real_op(RealOp::Hypot, x.min(other), x.max(other));
            let share = graph.real_op(RealOp::Div, other, radius);
            let slope = graph.real_op(RealOp::Div, share, radius);
            let at_origin = graph.compare(Comparison::Equal, radius, zero);
            let turning = adjoint.times(graph, slope).unless(graph, at_origin);
            if is_left {
                turning
            } else {
                turning.negated(graph)
            }
        }
        // x^0 is constant, even at x = 0.
        (RealOp::Pow, true) => {
            let one = graph.real(1.0);
            let lowered = graph.real_op(RealOp::Sub, other, one);
            let power = match graph.as_real(lowered) {
                Some(1.0) => x,
                _ => graph.real_op(RealOp::Pow, x, lowered),
            };
            let is_constant = graph.compare(Comparison::Equal, other, zero);
            let slope = times(graph, other, power);
            adjoint.times(graph, slope).unless(graph, is_constant)
        }
        // 0^x is constant for x >= 0, though ln 0 is infinite.
        (RealOp::Pow, false) => {
            let logarithm = graph.unary(Unary::Ln, other);
            let at_zero = graph.compare(Comparison::Equal, other, zero);
            let vanishes = graph.compare(Comparison::LessOrEqual, zero, x);
            let is_constant = graph.and(at_zero, vanishes);
            let slope = times(graph, y, logarithm);
            adjoint.times(graph, slope).unless(graph, is_constant)
        }
    }
}
