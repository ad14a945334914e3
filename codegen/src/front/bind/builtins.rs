//! Operators, methods and casts, in terms of the graph's operations and their faults.

use super::state::{Binder, Result};
use crate::DType;
use crate::front::decl::tree::{Builtin, ExprId};
use crate::ir::{Comparison, Id, IntOp, RealOp, Type, Unary};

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
        let unary = match builtin {
            Builtin::Neg => Unary::Neg,
            Builtin::Abs => Unary::Abs,
            Builtin::Floor => Unary::Floor,
            Builtin::Ceil => Unary::Ceil,
            Builtin::Round => Unary::Round,
            Builtin::RoundTiesEven => Unary::RoundTiesEven,
            Builtin::Sqrt => Unary::Sqrt,
            Builtin::Exp => Unary::Exp,
            Builtin::ExpM1 => Unary::ExpM1,
            Builtin::Ln => Unary::Ln,
            Builtin::Ln1p => Unary::Ln1p,
            Builtin::Sin => Unary::Sin,
            Builtin::Cos => Unary::Cos,
            Builtin::Tanh => Unary::Tanh,
            Builtin::Erf => Unary::Erf,
            Builtin::Sigmoid => Unary::Sigmoid,
            Builtin::Detach => Unary::Detach,
            Builtin::Add => return Some(graph.real_op(RealOp::Add, a, b)),
            Builtin::Sub => return Some(graph.real_op(RealOp::Sub, a, b)),
            Builtin::Mul => return Some(graph.real_op(RealOp::Mul, a, b)),
            Builtin::Div => return Some(graph.real_op(RealOp::Div, a, b)),
            Builtin::Min => return Some(graph.real_op(RealOp::Min, a, b)),
            Builtin::Max => return Some(graph.real_op(RealOp::Max, a, b)),
            Builtin::Powf => return Some(graph.real_op(RealOp::Pow, a, b)),
            Builtin::Powi => return Some(self.powi(a, b)),
            Builtin::IsNan => return Some(graph.is_nan(a)),
            Builtin::ToReal => return Some(a),
            Builtin::ToInt(DType::I64) => return Some(graph.to_int(a)),
            _ => return None,
        };
        Some(graph.unary(unary, a))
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
