//! What each operation means on plain numbers.

use super::node::{Comparison, IntOp, RealOp, ReduceOp, Unary};
use crate::DType;

/// Rounds toward minus infinity; a zero divisor gives 0.
#[inline]
pub fn floor_div(a: i64, b: i64) -> i64 {
    if b == 0 {
        return 0;
    }
    let inexact_and_negative = a.wrapping_rem(b) != 0 && (a < 0) != (b < 0);
    a.wrapping_div(b) - i64::from(inexact_and_negative)
}

/// For a non-negative dividend and a positive divisor.
pub fn ceil_div(dividend: i64, divisor: i64) -> i64 {
    dividend / divisor + i64::from(dividend % divisor != 0)
}

/// Takes the divisor's sign; a zero divisor gives 0.
#[inline]
pub fn floor_mod(a: i64, b: i64) -> i64 {
    if b == 0 {
        return 0;
    }
    a.wrapping_sub(floor_div(a, b).wrapping_mul(b))
}

/// The greatest common divisor; 0 for two zeros, and 2^62 where it would be 2^63.
pub fn gcd(a: i64, b: i64) -> i64 {
    let (mut a, mut b) = (a.unsigned_abs(), b.unsigned_abs());
    while b != 0 {
        (a, b) = (b, a % b);
    }
    i64::try_from(a).unwrap_or(1 << 62)
}

/// The power modulo 2^64, and whether the exact one overflows.
fn power(base: i64, exponent: i64) -> (i64, bool) {
    if exponent < 0 {
        return (0, false);
    }
    let (mut result, mut overflowed) = (1_i64, false);
    for bit in (0..64 - exponent.leading_zeros()).rev() {
        let (square, first) = result.overflowing_mul(result);
        let factor = if exponent >> bit & 1 == 1 { base } else { 1 };
        let (next, second) = square.overflowing_mul(factor);
        (result, overflowed) = (next, overflowed || first || second);
    }
    (result, overflowed)
}

impl IntOp {
    #[inline]
    pub fn apply(self, a: i64, b: i64) -> i64 {
        match self {
            IntOp::Add => a.wrapping_add(b),
            IntOp::Sub => a.wrapping_sub(b),
            IntOp::Mul => a.wrapping_mul(b),
            IntOp::Div => floor_div(a, b),
            IntOp::Mod => floor_mod(a, b),
            IntOp::Min => a.min(b),
            IntOp::Max => a.max(b),
            IntOp::BitAnd => a & b,
            IntOp::BitOr => a | b,
            IntOp::BitXor => a ^ b,
            IntOp::Shl => a << (b & 63),
            IntOp::Shr => a >> (b & 63),
            IntOp::Pow => power(a, b).0,
        }
    }

    /// Whether the exact result lies outside `i64`. As in Rust, shifting bits out is no overflow.
    #[inline]
    pub fn overflows(self, a: i64, b: i64) -> bool {
        match self {
            IntOp::Add => a.checked_add(b).is_none(),
            IntOp::Sub => a.checked_sub(b).is_none(),
            IntOp::Mul => a.checked_mul(b).is_none(),
            IntOp::Div => a == i64::MIN && b == -1,
            IntOp::Pow => power(a, b).1,
            _ => false,
        }
    }
}

impl Unary {
    /// The result in `f64`; the caller rounds it to the precision in use.
    #[inline]
    pub fn apply(self, x: f64) -> f64 {
        match self {
            Unary::Neg => -x,
            Unary::Abs => x.abs(),
            Unary::Floor => x.floor(),
            Unary::Ceil => x.ceil(),
            Unary::Round => x.round(),
            Unary::RoundTiesEven => x.round_ties_even(),
            Unary::Sqrt => x.sqrt(),
            Unary::Exp => x.exp(),
            Unary::ExpM1 => x.exp_m1(),
            Unary::Ln => x.ln(),
            Unary::Ln1p => x.ln_1p(),
            Unary::Sin => x.sin(),
            Unary::Cos => x.cos(),
            Unary::Log2 => x.log2(),
            Unary::Log10 => x.log10(),
            Unary::Tan => x.tan(),
            Unary::Asin => x.asin(),
            Unary::Acos => x.acos(),
            Unary::Atan => x.atan(),
            Unary::Sinh => x.sinh(),
            Unary::Cosh => x.cosh(),
            Unary::Tanh => x.tanh(),
            Unary::Erf => libm::erf(x),
            Unary::Sigmoid => 1.0 / (1.0 + (-x).exp()),
            Unary::Detach => x,
        }
    }
}

impl RealOp {
    /// The result in `f64`; the caller rounds it to the precision in use.
    #[inline]
    pub fn apply(self, a: f64, b: f64) -> f64 {
        match self {
            RealOp::Add => a + b,
            RealOp::Sub => a - b,
            RealOp::Mul => a * b,
            RealOp::Div => a / b,
            RealOp::Min if a <= b || a.is_nan() => a,
            RealOp::Max if a >= b || a.is_nan() => a,
            RealOp::Min | RealOp::Max => b,
            RealOp::Pow => a.powf(b),
            RealOp::Rem => a % b,
            RealOp::Atan2 => a.atan2(b),
            RealOp::Hypot => a.hypot(b),
        }
    }
}

impl Comparison {
    #[inline]
    pub fn apply<T: PartialOrd>(self, a: T, b: T) -> bool {
        match self {
            Comparison::Less => a < b,
            Comparison::LessOrEqual => a <= b,
            Comparison::Equal => a == b,
        }
    }
}

impl ReduceOp {
    pub fn on_ints(self) -> IntOp {
        match self {
            ReduceOp::Sum => IntOp::Add,
            ReduceOp::Max => IntOp::Max,
            ReduceOp::Min => IntOp::Min,
        }
    }

    pub fn on_reals(self) -> RealOp {
        match self {
            ReduceOp::Sum => RealOp::Add,
            ReduceOp::Max => RealOp::Max,
            ReduceOp::Min => RealOp::Min,
        }
    }

    /// The result over no reals. Over no integers, see [`Graph::identity`](super::Graph::identity).
    pub fn real_identity(self) -> f64 {
        match self {
            ReduceOp::Sum => 0.0,
            ReduceOp::Max => f64::NEG_INFINITY,
            ReduceOp::Min => f64::INFINITY,
        }
    }
}

/// The float of type `dtype` whose encoding is the low bits of `bits`.
pub(super) fn from_bits(dtype: DType, bits: i64) -> f64 {
    match dtype {
        DType::F16 => half::f16::from_bits(bits as u16).to_f64(),
        DType::BF16 => half::bf16::from_bits(bits as u16).to_f64(),
        DType::F8E4M3 | DType::F8E5M2 => dtype.decode_f8(bits as u8).into(),
        DType::F32 => f32::from_bits(bits as u32).into(),
        _ => f64::from_bits(bits as u64),
    }
}

/// Converts with one rounding, which going through `f64` would not.
pub(super) fn to_real(precision: DType, value: i64) -> f64 {
    match precision {
        DType::F32 => (value as f32).into(),
        _ => value as f64,
    }
}

pub(super) fn mul_add(precision: DType, a: f64, b: f64, c: f64) -> f64 {
    match precision {
        DType::F32 => (a as f32).mul_add(b as f32, c as f32).into(),
        _ => a.mul_add(b, c),
    }
}

pub fn to_bits(precision: DType, value: f64) -> i64 {
    match precision {
        DType::F32 => (value as f32).to_bits().cast_signed().into(),
        _ => value.to_bits().cast_signed(),
    }
}
