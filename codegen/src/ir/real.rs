//! Real arithmetic and conversions. Only rules that keep every bit of the result belong here.

use super::{Graph, Id, Interval, Node, RealOp, Type, Unary, scalar};
use crate::DType;

/// Whether `x` is a power of two of either sign, a zero or an infinity.
fn has_no_fraction_bits(x: f64) -> bool {
    x.to_bits() << 12 == 0
}

impl Graph {
    /// The operands of a node for which a last-place error in them could become a whole step.
    pub fn jumps_on(&self, id: Id) -> Vec<Id> {
        use Unary::{Ceil, Cos, Floor, Round, RoundTiesEven, Sin, Tan};
        match self.node(id) {
            node @ (Node::ToInt(_)
            | Node::ToBits(_)
            | Node::Compare(..)
            | Node::RealOp(RealOp::Rem, ..)) => node.operands(),
            // A winner compares its terms, and what any other step does with its state is not followed.
            Node::Fold(fold, _) if fold.op().is_none() => fold.body.to_vec(),
            &Node::Unary(Floor | Ceil | Round | RoundTiesEven | Sin | Cos | Tan, x) => vec![x],
            _ => Vec::new(),
        }
    }

    /// Whether `id` is `exp(-|x|)`, and so between 0 and 1.
    pub fn is_fraction(&self, id: Id) -> bool {
        let operand = |id: Id, op: Unary| match *self.node(id) {
            Node::Unary(own, x) if own == op => Some(x),
            _ => None,
        };
        let ops = [Unary::Exp, Unary::Neg, Unary::Abs];
        ops.into_iter().try_fold(id, operand).is_some()
    }

    /// The factors of a product with a power of two, which rounds nothing.
    pub fn as_exact_product(&self, id: Id) -> Option<[Id; 2]> {
        let is_power = |id: Id| self.as_real(id).is_some_and(has_no_fraction_bits);
        match *self.node(id) {
            Node::RealOp(RealOp::Mul, a, b) if is_power(a) || is_power(b) => Some([a, b]),
            _ => None,
        }
    }

    pub fn unary(&mut self, op: Unary, x: Id) -> Id {
        match (op, self.node(x)) {
            (_, &Node::Real(bits)) => self.real(op.apply(f64::from_bits(bits))),
            (Unary::Neg, &Node::Unary(Unary::Neg, inner)) => inner,
            _ => self.intern_real(Node::Unary(op, x)),
        }
    }

    pub fn real_op(&mut self, op: RealOp, a: Id, b: Id) -> Id {
        match (op, self.as_real(a), self.as_real(b)) {
            (_, Some(a), Some(b)) => self.real(op.apply(a, b)),
            (RealOp::Mul | RealOp::Div, _, Some(1.0)) => a,
            (RealOp::Mul, Some(1.0), _) => b,
            (RealOp::Sub, ..) if self.is_zero(b) => a,
            // -0 + b = b, which does not hold of +0.
            (RealOp::Add, Some(0.0), _) if !self.is_zero(a) => b,
            // Dividing by a power of two is multiplying by its exact reciprocal.
            (RealOp::Div, _, Some(divisor))
                if has_no_fraction_bits(divisor) && (1e-30..1e30).contains(&divisor.abs()) =>
            {
                let reciprocal = self.real(1.0 / divisor);
                self.real_op(RealOp::Mul, a, reciprocal)
            }
            (RealOp::Add | RealOp::Mul, ..) if b < a => self.intern_real(Node::RealOp(op, b, a)),
            _ => self.intern_real(Node::RealOp(op, a, b)),
        }
    }

    /// `base` to a power, as a product of its repeated squares.
    pub fn whole_power(&mut self, base: Id, power: u32) -> Id {
        let (mut result, mut square) = (self.real(1.0), base);
        for bit in 0..u32::BITS - power.leading_zeros() {
            if bit > 0 {
                square = self.real_op(RealOp::Mul, square, square);
            }
            if power >> bit & 1 == 1 {
                result = self.real_op(RealOp::Mul, result, square);
            }
        }
        result
    }

    /// `a * b + c`, rounded once.
    pub fn mul_add(&mut self, a: Id, b: Id, c: Id) -> Id {
        match [a, b, c].map(|id| self.as_real(id)) {
            [Some(a), Some(b), Some(c)] => self.real(scalar::mul_add(self.precision(), a, b, c)),
            _ => self.intern_real(Node::MulAdd(a, b, c)),
        }
    }

    /// The real as it reads after being stored in `dtype`.
    pub fn round(&mut self, dtype: DType, x: Id) -> Id {
        if let Some(value) = self.as_real(x) {
            return self.real(dtype.round(value));
        }
        let holds = match *self.node(x) {
            Node::Load(tensor, _) => self.tensor(tensor).dtype,
            Node::Round(holds, _) | Node::FromBits(holds, _) => holds,
            _ => self.precision(),
        };
        if holds == dtype || holds.size() < dtype.size() || dtype == self.precision() {
            return x;
        }
        self.intern_real(Node::Round(dtype, x))
    }

    /// An integer or a real as it reads after being stored in `dtype`.
    pub fn stored(&mut self, dtype: DType, x: Id) -> Id {
        if dtype.is_float() {
            self.round(dtype, x)
        } else {
            self.wrap(dtype, x)
        }
    }

    pub fn to_real(&mut self, x: Id) -> Id {
        match self.as_int(x) {
            Some(value) => self.real(scalar::to_real(self.precision(), value)),
            None => self.intern_real(Node::ToReal(x)),
        }
    }

    pub fn to_int(&mut self, x: Id) -> Id {
        match self.as_real(x) {
            Some(value) => self.int(value as i64),
            None => self.intern(Node::ToInt(x), Type::Int, Interval::FULL),
        }
    }

    pub fn to_bits(&mut self, x: Id) -> Id {
        let holds = if self.precision() == DType::F32 {
            DType::I32
        } else {
            DType::I64
        };
        match self.as_real(x) {
            Some(value) => self.int(scalar::to_bits(self.precision(), value)),
            None => self.intern(Node::ToBits(x), Type::Int, Interval::of(holds)),
        }
    }

    /// The float of type `dtype` whose encoding is the low bits of an integer.
    pub fn decode(&mut self, dtype: DType, bits: Id) -> Id {
        match self.as_int(bits) {
            Some(bits) => self.real(scalar::from_bits(dtype, bits)),
            None => self.intern_real(Node::FromBits(dtype, bits)),
        }
    }
}
