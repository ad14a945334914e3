//! The meaning of one node, given the values of its operands.

use std::hash::{Hash, Hasher};

use super::{Graph, Id, Node, ReduceOp, Type, scalar};
use crate::DType;

#[derive(Clone, Copy, Debug, PartialEq)]
// With a tag of a whole word it is copied as two words, which makes interpreting much quicker.
#[repr(u64)]
pub enum Value {
    Int(i64),
    Real(f64),
    Bool(bool),
}

impl Hash for Value {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        let bits = match *self {
            Value::Real(real) => real.to_bits(),
            _ => self.int() as u64,
        };
        (std::mem::discriminant(self), bits).hash(hasher);
    }
}

impl Value {
    pub fn zero(ty: Type) -> Value {
        match ty {
            Type::Int => Value::Int(0),
            Type::Real => Value::Real(0.0),
            Type::Bool => Value::Bool(false),
        }
    }

    /// As an integer, converting as `as` does.
    pub fn int(self) -> i64 {
        match self {
            Value::Int(value) => value,
            Value::Real(value) => value as i64,
            Value::Bool(value) => value.into(),
        }
    }

    /// As a real, converting as `as` does.
    pub fn real(self) -> f64 {
        match self {
            Value::Real(value) => value,
            _ => self.int() as f64,
        }
    }

    pub fn is_true(self) -> bool {
        self == Value::Bool(true)
    }

    /// What reading gives after this is stored in `dtype`.
    pub fn stored(self, dtype: DType) -> Value {
        if dtype.is_float() {
            Value::Real(dtype.round(self.real()))
        } else {
            Value::Int(dtype.wrap(self.int()))
        }
    }

    /// The element of `dtype` with this little-endian encoding.
    pub fn decode(dtype: DType, bytes: &[u8]) -> Value {
        let bits = (bytes.iter().rev()).fold(0, |bits, &byte| bits << 8 | i64::from(byte));
        match dtype.is_float() {
            true => Value::Real(scalar::from_bits(dtype, bits)),
            false => Value::Int(dtype.wrap(bits)),
        }
    }

    /// Appends the little-endian encoding of this value in `dtype`.
    pub fn encode(self, dtype: DType, bytes: &mut Vec<u8>) {
        let bits = match dtype {
            DType::F16 => half::f16::from_f64(dtype.round(self.real()))
                .to_bits()
                .into(),
            DType::BF16 => half::bf16::from_f64(dtype.round(self.real()))
                .to_bits()
                .into(),
            DType::F32 => (self.real() as f32).to_bits().into(),
            DType::F64 => self.real().to_bits(),
            DType::F8E4M3 | DType::F8E5M2 => dtype.encode_f8(self.real()).into(),
            _ => self.int() as u64,
        };
        bytes.extend(&bits.to_le_bytes()[..dtype.size()]);
    }
}

impl ReduceOp {
    /// One step of a reduction; reals are combined in `f64`.
    pub fn combine(self, so_far: Value, next: Value) -> Value {
        match so_far {
            Value::Real(so_far) => Value::Real(self.on_reals().apply(so_far, next.real())),
            _ => Value::Int(self.on_ints().apply(so_far.int(), next.int())),
        }
    }
}

impl Graph {
    /// Applies the operation of `id` to the values that `operand` gives. `None` for variables,
    /// arguments, externals, loads and folds, whose meaning the caller supplies.
    #[inline]
    pub fn apply(&self, id: Id, mut operand: impl FnMut(Id) -> Value) -> Option<Value> {
        let precision = self.precision();
        let real = |value: f64| Value::Real(precision.round(value));
        Some(match *self.node(id) {
            Node::Int(_) | Node::Real(_) | Node::Bool(_) => self.as_constant(id)?,
            Node::Var(_)
            | Node::State(_)
            | Node::IntArg(_)
            | Node::RealArg(_)
            | Node::External(_)
            | Node::Load(..)
            | Node::Fold(..) => return None,
            Node::Linear(ref sum) => {
                let terms = sum.terms.iter();
                let products = terms.map(|&(term, k)| operand(term).int().wrapping_mul(k));
                Value::Int(products.fold(sum.constant, i64::wrapping_add))
            }
            Node::IntOp(op, a, b) => Value::Int(op.apply(operand(a).int(), operand(b).int())),
            Node::Wrap(dtype, x) => operand(x).stored(dtype),
            Node::ToInt(x) => Value::Int(operand(x).int()),
            Node::ToBits(x) => Value::Int(scalar::to_bits(precision, operand(x).real())),
            Node::Unary(op, x) => real(op.apply(operand(x).real())),
            Node::RealOp(op, a, b) => real(op.apply(operand(a).real(), operand(b).real())),
            Node::MulAdd(a, b, c) => {
                let [a, b, c] = [a, b, c].map(|id| operand(id).real());
                real(scalar::mul_add(precision, a, b, c))
            }
            Node::Round(dtype, x) => operand(x).stored(dtype),
            Node::ToReal(x) => real(scalar::to_real(precision, operand(x).int())),
            Node::FromBits(dtype, x) => real(scalar::from_bits(dtype, operand(x).int())),
            Node::AtLeast(x, bound) => Value::Bool(operand(x).int() >= bound),
            Node::Equals(x, value) => Value::Bool(operand(x).int() == value),
            Node::Compare(comparison, a, b) => Value::Bool(match (operand(a), operand(b)) {
                (Value::Real(a), b) => comparison.apply(a, b.real()),
                (a, b) => comparison.apply(a.int(), b.int()),
            }),
            Node::Overflows(op, a, b) => {
                Value::Bool(op.overflows(operand(a).int(), operand(b).int()))
            }
            Node::Not(x) => Value::Bool(!operand(x).is_true()),
            Node::All(ref parts) => Value::Bool(parts.iter().all(|&part| operand(part).is_true())),
            Node::Select(condition, then, otherwise) => {
                let taken = operand(condition).is_true();
                operand(if taken { then } else { otherwise })
            }
        })
    }

    /// Evaluates expressions that have no reduction, taking from `leaf` the value of each
    /// variable, argument, external and load. `order` is [`Graph::reachable`] of the roots, and
    /// the result has one value for each of its entries.
    pub fn evaluate(&self, order: &[Id], mut leaf: impl FnMut(Id) -> Value) -> Vec<Value> {
        let mut values: Vec<Value> = Vec::with_capacity(order.len());
        for &id in order {
            let computed = self.apply(id, |operand| {
                values[order.partition_point(|&earlier| earlier < operand)]
            });
            values.push(computed.unwrap_or_else(|| leaf(id)));
        }
        values
    }
}
