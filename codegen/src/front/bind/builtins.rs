//! Operators, methods and casts, in terms of the graph's operations and their faults.

use super::state::{Binder, Result};
use crate::DType;
use crate::front::decl::tree::{Builtin, ExprId};
use crate::ir::{Comparison, Graph, Id, IntOp, RealOp, Type, Unary};

impl Binder<'_> {
    /// `exprs` are what the arguments came from, for messages.
    pub fn builtin(&mut self, builtin: Builtin, args: &[Id], exprs: &[ExprId]) -> Result<Id> {
        let (a, b) = (args[0], args[args.len() - 1]);
        let ty = self.graph.ty(a);
        for &other in &args[1..] {
            self.of_type(
                other,
                if builtin == Builtin::Powi {
                    Type::Int
                } else {
                    ty
                },
            )?;
        }
        let graph = &mut self.graph;
        let result = match builtin {
            Builtin::Clamp => {
                let raised = self.builtin(Builtin::Max, &args[..2], exprs)?;
                return self.builtin(Builtin::Min, &[raised, b], exprs);
            }
            Builtin::Through(elem) => {
                // Only a tensor of `f64` widens a call.
                let dtype = match self.known_dtype(elem) {
                    Some(DType::F64) => self.graph.precision(),
                    _ => self.dtype(elem)?,
                };
                if !dtype.is_float() {
                    return self.builtin(Builtin::ToInt(dtype), args, exprs);
                }
                let real = self.builtin(Builtin::ToReal, args, exprs)?;
                Some(self.graph.round(dtype, real))
            }
            Builtin::Ne => {
                let equal = self.builtin(Builtin::Eq, args, exprs)?;
                Some(self.graph.not(equal))
            }
            _ if ty == Type::Bool => self.on_bools(builtin, a, b),
            Builtin::Eq => Some(graph.compare(Comparison::Equal, a, b)),
            Builtin::Lt => Some(graph.compare(Comparison::Less, a, b)),
            Builtin::Le => Some(graph.compare(Comparison::LessOrEqual, a, b)),
            Builtin::Gt => Some(graph.compare(Comparison::Less, b, a)),
            Builtin::Ge => Some(graph.compare(Comparison::LessOrEqual, b, a)),
            _ if ty == Type::Int => self.on_ints(builtin, a, b, exprs),
            _ => self.on_reals(builtin, a, b),
        };
        result.map_or_else(|| self.mistyped(&format!("fit for `{builtin:?}`")), Ok)
    }

    fn on_bools(&mut self, builtin: Builtin, a: Id, b: Id) -> Option<Id> {
        let graph = &mut self.graph;
        let not_b = graph.not(b);
        Some(match builtin {
            Builtin::Not => not_b,
            Builtin::BitAnd => graph.and(a, b),
            Builtin::BitOr => graph.or(a, b),
            Builtin::BitXor => graph.select(a, not_b, b),
            Builtin::Eq => graph.select(a, b, not_b),
            Builtin::ToInt(_) | Builtin::ToReal => {
                let one = if builtin == Builtin::ToReal {
                    graph.real(1.0)
                } else {
                    graph.int(1)
                };
                graph.guarded(a, one)
            }
            _ => return None,
        })
    }

    /// `a op b`, with the faults that it can raise.
    fn checked(&mut self, op: IntOp, a: Id, b: Id, exprs: &[ExprId]) -> Id {
        let graph = &mut self.graph;
        let domain = match op {
            IntOp::Div | IntOp::Mod => Some((graph.equals(b, 0), "division by zero")),
            IntOp::Pow => Some((graph.below(b, 0), "`pow` has a negative exponent")),
            IntOp::Shl | IntOp::Shr => {
                let inside = graph.in_range(b, 64);
                Some((graph.not(inside), "a shift is outside 0..64"))
            }
            _ => None,
        };
        let overflow = (graph.overflows(op, a, b), "integer arithmetic overflows");
        for (bad, what) in domain.into_iter().chain([overflow]) {
            self.fault(bad, |binder| format!("{what}{}", binder.numbers(exprs)));
        }
        self.graph.int_op(op, a, b)
    }

    fn on_ints(&mut self, builtin: Builtin, a: Id, b: Id, exprs: &[ExprId]) -> Option<Id> {
        let op = match builtin {
            Builtin::Add => IntOp::Add,
            Builtin::Sub => IntOp::Sub,
            Builtin::Mul => IntOp::Mul,
            Builtin::Div => IntOp::Div,
            Builtin::Rem => IntOp::Mod,
            Builtin::BitAnd => IntOp::BitAnd,
            Builtin::BitOr => IntOp::BitOr,
            Builtin::BitXor => IntOp::BitXor,
            Builtin::Shl => IntOp::Shl,
            Builtin::Shr => IntOp::Shr,
            Builtin::Min => IntOp::Min,
            Builtin::Max => IntOp::Max,
            Builtin::Pow => IntOp::Pow,
            Builtin::Neg | Builtin::Abs => {
                let zero = self.graph.int(0);
                let negated = self.checked(IntOp::Sub, zero, a, exprs);
                return Some(match builtin {
                    Builtin::Neg => negated,
                    _ => self.graph.int_op(IntOp::Max, a, negated),
                });
            }
            Builtin::DivCeil => return Some(self.div_ceil(a, b, exprs)),
            Builtin::Not => return Some(self.graph.linear(&[(a, -1)], -1)),
            Builtin::WrappingAdd => return Some(self.graph.add(a, b)),
            Builtin::WrappingMul => return Some(self.graph.mul(a, b)),
            Builtin::Detach => return Some(a),
            Builtin::ToReal => return Some(self.graph.to_real(a)),
            Builtin::ToInt(dtype) => return Some(self.graph.wrap(dtype, a)),
            Builtin::FromBits(dtype) => return Some(self.graph.decode(dtype, a)),
            _ => return None,
        };
        Some(self.checked(op, a, b, exprs))
    }

    fn div_ceil(&mut self, a: Id, b: Id, exprs: &[ExprId]) -> Id {
        let graph = &mut self.graph;
        // (a + b - 1) / b is the form that the simplifier knows, but it can overflow.
        if let Some(divisor @ 1..) = graph.as_int(b)
            && graph.range(a).high.checked_add(divisor).is_some()
        {
            let raised = graph.offset(a, divisor - 1);
            return graph.div_by(raised, divisor);
        }
        let (rest, one) = (graph.int_op(IntOp::Mod, a, b), graph.int(1));
        let exact = graph.equals(rest, 0);
        let inexact = graph.not(exact);
        let carry = graph.guarded(inexact, one);
        let floor = self.checked(IntOp::Div, a, b, exprs);
        self.graph.add(floor, carry)
    }

    fn on_reals(&mut self, builtin: Builtin, a: Id, b: Id) -> Option<Id> {
        let graph = &mut self.graph;
        Some(match builtin {
            Builtin::Unary(op) => graph.unary(op, a),
            Builtin::Binary(op) => graph.real_op(op, a, b),
            Builtin::Neg => graph.unary(Unary::Neg, a),
            Builtin::Abs => graph.unary(Unary::Abs, a),
            Builtin::Detach => graph.unary(Unary::Detach, a),
            Builtin::Add => graph.real_op(RealOp::Add, a, b),
            Builtin::Sub => graph.real_op(RealOp::Sub, a, b),
            Builtin::Mul => graph.real_op(RealOp::Mul, a, b),
            Builtin::Div => graph.real_op(RealOp::Div, a, b),
            Builtin::Min => graph.real_op(RealOp::Min, a, b),
            Builtin::Max => graph.real_op(RealOp::Max, a, b),
            Builtin::Rem => floor_rem(graph, a, b),
            Builtin::Exp2 => with_left(graph, 2.0, RealOp::Pow, a),
            Builtin::Recip => with_left(graph, 1.0, RealOp::Div, a),
            Builtin::Trunc => {
                let [up, down] = [Unary::Ceil, Unary::Floor].map(|op| graph.unary(op, a));
                let negative = is_negative(graph, a);
                graph.select(negative, up, down)
            }
            Builtin::Signum => signum(graph, a),
            Builtin::Powi => self.powi(a, b),
            Builtin::IsNan => graph.is_nan(a),
            Builtin::IsFinite => against_infinity(graph, Comparison::Less, a),
            Builtin::IsInfinite => against_infinity(graph, Comparison::Equal, a),
            Builtin::ToReal => a,
            Builtin::ToInt(DType::I64) => graph.to_int(a),
            _ => return None,
        })
    }

    /// Small constant powers are products, which are quicker and exact in their gradients.
    fn powi(&mut self, base: Id, exponent: Id) -> Id {
        let graph = &mut self.graph;
        if let Some(power @ 0..=16) = graph.as_int(exponent) {
            return graph.whole_power(base, power as u32);
        }
        let exponent = graph.to_real(exponent);
        graph.real_op(RealOp::Pow, base, exponent)
    }
}

fn with_left(graph: &mut Graph, left: f64, op: RealOp, right: Id) -> Id {
    let left = graph.real(left);
    graph.real_op(op, left, right)
}

fn is_negative(graph: &mut Graph, x: Id) -> Id {
    let zero = graph.real(0.0);
    graph.compare(Comparison::Less, x, zero)
}

fn against_infinity(graph: &mut Graph, comparison: Comparison, x: Id) -> Id {
    let (size, infinity) = (graph.unary(Unary::Abs, x), graph.real(f64::INFINITY));
    graph.compare(comparison, size, infinity)
}

/// The remainder with the divisor's sign.
fn floor_rem(graph: &mut Graph, a: Id, b: Id) -> Id {
    let (rest, zero) = (graph.real_op(RealOp::Rem, a, b), graph.real(0.0));
    let (below, above) = (
        is_negative(graph, rest),
        graph.compare(Comparison::Less, zero, rest),
    );
    let is_falling = is_negative(graph, b);
    let opposes = graph.select(is_falling, above, below);
    let moved = graph.real_op(RealOp::Add, rest, b);
    graph.select(opposes, moved, rest)
}

/// As Rust's: a zero counts by its sign, which its reciprocal shows.
fn signum(graph: &mut Graph, x: Id) -> Id {
    let reciprocal = with_left(graph, 1.0, RealOp::Div, x);
    let signs = [x, reciprocal].map(|value| is_negative(graph, value));
    let (negative, is_nan) = (graph.any(signs), graph.is_nan(x));
    let [nan, minus, plus] = [f64::NAN, -1.0, 1.0].map(|value| graph.real(value));
    let sign = graph.select(negative, minus, plus);
    graph.select(is_nan, nan, sign)
}
