//! The kernel for each operation of the IR. Integers are `i64` lanes and conditions `u8` lanes.

use std::hint::select_unpredictable as pick;

use opforge_codegen::DType;
use opforge_codegen::ir::{Comparison, IntOp, Interval, RealOp, ReduceOp, Unary};

use super::float;
use super::lanes::{
    Kernel, binary, combine, fold, fold_together, interleaved, scalar, unary, update,
};

/// Evaluates `$kernel` with `$real` naming the type of the reals.
macro_rules! with_real {
    ($precision:expr, $real:ident => $kernel:expr) => {
        if $precision == DType::F32 {
            type $real = f32;
            $kernel
        } else {
            type $real = f64;
            $kernel
        }
    };
}

/// A kernel of a function that is too large for the compiler to inline unasked.
macro_rules! inlined {
    ($function:path) => {
        unary(
            #[inline(always)]
            |x| $function(x),
        )
    };
}

/// As [`RealOp::Max`]: the left of equals wins, and NaN propagates.
#[inline(always)]
fn larger<F: PartialOrd + Copy>(a: F, b: F) -> F {
    pick((a >= b) | is_nan(a), a, b)
}

#[inline(always)]
fn smaller<F: PartialOrd + Copy>(a: F, b: F) -> F {
    pick((a <= b) | is_nan(a), a, b)
}

#[inline(always)]
fn is_nan<F: PartialEq + Copy>(x: F) -> bool {
    let same = x;
    x != same
}

/// Unless `exact`, the result may be a few units in the last place from what the IR defines.
pub fn real_unary(precision: DType, op: Unary, exact: bool) -> Kernel {
    let approximate = precision == DType::F32 && !exact;
    match op {
        Unary::Exp if approximate => inlined!(float::exp),
        Unary::Sigmoid if approximate => inlined!(float::sigmoid),
        Unary::Tanh if approximate => inlined!(float::tanh),
        Unary::Exp if precision == DType::F32 => inlined!(float::rounded_exp),
        Unary::Ln if approximate => inlined!(float::ln),
        Unary::Erf if approximate => inlined!(float::erf),
        Unary::Neg => with_real!(precision, F => unary(|x: F| -x)),
        Unary::Abs => with_real!(precision, F => unary(F::abs)),
        Unary::Floor => with_real!(precision, F => unary(F::floor)),
        Unary::Ceil => with_real!(precision, F => unary(F::ceil)),
        Unary::RoundTiesEven => with_real!(precision, F => unary(F::round_ties_even)),
        Unary::Sqrt => with_real!(precision, F => unary(F::sqrt)),
        _ if precision == DType::F32 => scalar(move |[x, ..]: [f32; 3]| op.apply(x.into()) as f32),
        _ => scalar(move |[x, ..]: [f64; 3]| op.apply(x)),
    }
}

pub fn real_binary(precision: DType, op: RealOp) -> Kernel {
    match op {
        RealOp::Add => with_real!(precision, F => binary(|a: F, b| a + b)),
        RealOp::Sub => with_real!(precision, F => binary(|a: F, b| a - b)),
        RealOp::Mul => with_real!(precision, F => binary(|a: F, b| a * b)),
        RealOp::Div => with_real!(precision, F => binary(|a: F, b| a / b)),
        RealOp::Min => with_real!(precision, F => binary(smaller::<F>)),
        RealOp::Max => with_real!(precision, F => binary(larger::<F>)),
        _ if precision == DType::F32 => {
            scalar(move |[a, b, _]: [f32; 3]| op.apply(a.into(), b.into()) as f32)
        }
        _ => scalar(move |[a, b, _]: [f64; 3]| op.apply(a, b)),
    }
}

pub fn mul_add(precision: DType) -> Kernel {
    with_real!(precision, F => scalar(|[a, b, c]: [F; 3]| a.mul_add(b, c)))
}

pub fn compare_reals(precision: DType, comparison: Comparison) -> Kernel {
    with_real!(precision, F => match comparison {
        Comparison::Less => binary(|a: F, b| u8::from(a < b)),
        Comparison::LessOrEqual => binary(|a: F, b| u8::from(a <= b)),
        Comparison::Equal => binary(|a: F, b| u8::from(a == b)),
    })
}

pub fn compare_ints(comparison: Comparison) -> Kernel {
    match comparison {
        Comparison::Less => binary(|a: i64, b| u8::from(a < b)),
        Comparison::LessOrEqual => binary(|a: i64, b| u8::from(a <= b)),
        Comparison::Equal => binary(|a: i64, b| u8::from(a == b)),
    }
}

pub fn int_binary(op: IntOp) -> Kernel {
    match op {
        IntOp::Add => binary(i64::wrapping_add),
        IntOp::Mul => binary(i64::wrapping_mul),
        IntOp::Min => binary(i64::min),
        IntOp::Max => binary(i64::max),
        IntOp::BitXor => binary(|a: i64, b| a ^ b),
        IntOp::Shr => binary(|a: i64, b| a >> (b & 63)),
        _ => scalar(move |[a, b, _]: [i64; 3]| op.apply(a, b)),
    }
}

/// A division or remainder by a positive constant that needs no divide instruction, if there is one.
pub fn int_by_constant(op: IntOp, divisor: i64, dividend: Interval) -> Option<Kernel> {
    let small = Interval::new(0, i32::MAX.into());
    let bits = divisor.cast_unsigned().next_power_of_two().trailing_zeros();
    if divisor.count_ones() == 1 {
        return Some(match op {
            IntOp::Div => unary(move |x: i64| x >> bits),
            _ => unary(move |x: i64| x & (divisor - 1)),
        });
    }
    if !(dividend.within(small) && small.contains(divisor)) {
        return None;
    }
    // x / d = x ⌈2^s / d⌉ / 2^s, for x < 2^31 and 2^s >= 2^31 d
    let shift = 31 + bits;
    let factor = (1_u64 << shift).div_ceil(divisor as u64) as u32;
    let quotient = move |x: i64| ((u64::from(x as u32) * u64::from(factor)) >> shift) as i64;
    Some(match op {
        IntOp::Div => unary(quotient),
        _ => unary(move |x: i64| x.wrapping_sub(quotient(x).wrapping_mul(divisor))),
    })
}

/// `a + coefficient × b`.
pub fn add_multiple(coefficient: i64) -> Kernel {
    match coefficient {
        1 => int_binary(IntOp::Add),
        _ => binary(move |a: i64, b| a.wrapping_add(b.wrapping_mul(coefficient))),
    }
}

pub fn overflows(op: IntOp) -> Kernel {
    scalar(move |[a, b, _]: [i64; 3]| u8::from(op.overflows(a, b)))
}

pub fn not() -> Kernel {
    unary(|holds: u8| holds ^ 1)
}

pub fn and() -> Kernel {
    binary(|a: u8, b| a & b)
}

pub fn to_int(precision: DType) -> Kernel {
    with_real!(precision, F => unary(|x: F| x as i64))
}

pub fn to_bits(precision: DType) -> Kernel {
    match precision {
        DType::F32 => unary(|x: i32| i64::from(x)),
        _ => unary(|x: i64| x),
    }
}

pub fn to_real(precision: DType) -> Kernel {
    with_real!(precision, F => unary(|x: i64| x as F))
}

/// The low `size` bytes of an integer, unless that is all of it.
pub fn truncate(size: usize) -> Option<Kernel> {
    match size {
        1 => Some(unary(|x: i64| x as u8)),
        2 => Some(unary(|x: i64| x as u16)),
        4 => Some(unary(|x: i64| x as u32)),
        _ => None,
    }
}

/// From elements of `dtype` to the lanes that they read as, unless those are the same.
pub fn decode(precision: DType, dtype: DType) -> Option<Kernel> {
    Some(match (dtype, precision) {
        (DType::I64, _) | (DType::F32, DType::F32) | (DType::F64, DType::F64) => return None,
        (DType::I8, _) => unary(|x: i8| i64::from(x)),
        (DType::U8 | DType::Bool, _) => unary(|x: u8| i64::from(x)),
        (DType::I16, _) => unary(|x: i16| i64::from(x)),
        (DType::U16, _) => unary(|x: u16| i64::from(x)),
        (DType::F8E4M3 | DType::F8E5M2, _) => {
            let all = Vec::from_iter((0..=u8::MAX).map(|bits| dtype.decode_f8(bits)));
            with_real!(precision, F => scalar(move |[x, ..]: [u8; 3]| all[usize::from(x)] as F))
        }
        (DType::I32, _) => unary(|x: i32| i64::from(x)),
        (DType::U32, _) => unary(|x: u32| i64::from(x)),
        (DType::F16, DType::F32) => inlined!(float::decode_f16),
        (DType::BF16, DType::F32) => inlined!(float::decode_bf16),
        (DType::F16, _) => scalar(|[x, ..]: [u16; 3]| float::widen(float::decode_f16(x))),
        (DType::BF16, _) => scalar(|[x, ..]: [u16; 3]| float::widen(float::decode_bf16(x))),
        (DType::F32, _) => inlined!(float::widen),
        (DType::F64, _) => inlined!(float::narrow),
    })
}

/// From lanes to elements of `dtype`, unless those are the same.
pub fn encode(precision: DType, dtype: DType) -> Option<Kernel> {
    Some(match (dtype, precision) {
        _ if !dtype.is_float() => return truncate(dtype.size()),
        _ if dtype == precision => return None,
        (DType::F8E4M3 | DType::F8E5M2, DType::F32) => {
            scalar(move |[x, ..]: [f32; 3]| dtype.encode_f8(x.into()))
        }
        (DType::F8E4M3 | DType::F8E5M2, _) => scalar(move |[x, ..]: [f64; 3]| dtype.encode_f8(x)),
        (DType::F16, DType::F32) => inlined!(float::encode_f16),
        (DType::BF16, DType::F32) => inlined!(float::encode_bf16),
        (DType::F16, _) => scalar(|[x, ..]: [f64; 3]| float::encode_f16(shortened(DType::F16, x))),
        (DType::BF16, _) => {
            scalar(|[x, ..]: [f64; 3]| float::encode_bf16(shortened(DType::BF16, x)))
        }
        (DType::F32, _) => inlined!(float::narrow),
        _ => inlined!(float::widen),
    })
}

/// `x` rounded once, to a type that `f32` holds. A NaN keeps its bits.
fn shortened(dtype: DType, x: f64) -> f32 {
    float::narrow(if x.is_nan() { x } else { dtype.round(x) })
}

/// One step of a reduction in each lane, whose type is `lane`.
pub fn accumulate(lane: DType, op: ReduceOp) -> Kernel {
    match (lane, op) {
        (DType::I64, ReduceOp::Sum) => update(i64::wrapping_add),
        (DType::I64, ReduceOp::Max) => update(i64::max),
        (DType::I64, ReduceOp::Min) => update(i64::min),
        (_, ReduceOp::Sum) => with_real!(lane, F => update(|sum: F, x: F| sum + x)),
        (_, ReduceOp::Max) => with_real!(lane, F => update(larger::<F>)),
        (_, ReduceOp::Min) => with_real!(lane, F => update(smaller::<F>)),
    }
}

/// How a value stands against a rival for a maximum or minimum: 0 if it loses, 1 if they tie, and 2
/// if it wins. A NaN beats any number.
pub fn standing(lane: DType, op: ReduceOp) -> Kernel {
    #[inline(always)]
    fn of<T: PartialOrd + Copy>(a: T, b: T, reaches: impl Fn(T, T) -> bool) -> u8 {
        u8::from(reaches(a, b) | is_nan(a)) + u8::from(!(reaches(b, a) | is_nan(b)))
    }
    match (lane, op) {
        (DType::I64, ReduceOp::Max) => binary(|a: i64, b| of(a, b, |a, b| a >= b)),
        (DType::I64, _) => binary(|a: i64, b| of(a, b, |a, b| a <= b)),
        (_, ReduceOp::Max) => with_real!(lane, F => binary(|a: F, b| of(a, b, |a, b| a >= b))),
        _ => with_real!(lane, F => binary(|a: F, b| of(a, b, |a, b| a <= b))),
    }
}

/// Whether a term wins, given its [`standing`] and whether its place is the earlier.
pub fn wins() -> Kernel {
    binary(|standing: u8, is_before| u8::from(standing + is_before > 1))
}

/// `out += a × b`.
pub fn accumulate_product(precision: DType) -> Kernel {
    with_real!(precision, F => combine(|sum: F, a: F, b| a.mul_add(b, sum)))
}

/// Adds reals to `f64` totals.
pub fn carry(precision: DType) -> Kernel {
    match precision {
        DType::F32 => update(|total: f64, x: f32| total + f64::from(x)),
        _ => accumulate(precision, ReduceOp::Sum),
    }
}

fn add_to_total<F: Into<f64>>(total: f64, sum: F) -> f64 {
    total + sum.into()
}

/// Adds the dot product of each pair of rows to an `f64` total.
pub fn dot_rows(precision: DType) -> Kernel {
    with_real!(precision, F => fold_together(0.0, |sum, a: F, b| a.mul_add(b, sum), |a, b| a + b, add_to_total))
}

/// Reduces each row into one lane. Sums of reals go into `f64` totals.
pub fn fold_rows(lane: DType, op: ReduceOp) -> Kernel {
    /// Out of order is as good, except for telling zeros or NaNs apart.
    macro_rules! extremum {
        ($better:ident) => {
            with_real!(lane, F => fold(#[inline(always)] |best: F, row: &[F]| {
                let [found] = interleaved([[row; 2]], best, |best, x, _| $better(best, x), $better);
                if found.abs() > 0.0 {
                    found
                } else {
                    row.iter().copied().fold(best, $better)
                }
            }))
        };
    }
    match (lane, op) {
        (DType::I64, ReduceOp::Sum) => {
            fold(|sum: i64, row: &[i64]| row.iter().copied().fold(sum, i64::wrapping_add))
        }
        (DType::I64, ReduceOp::Max) => fold(|best, row| row.iter().copied().fold(best, i64::max)),
        (DType::I64, ReduceOp::Min) => fold(|best, row| row.iter().copied().fold(best, i64::min)),
        (_, ReduceOp::Sum) => {
            with_real!(lane, F => fold_together(0.0, |sum, x: F, _| sum + x, |a, b| a + b, add_to_total))
        }
        (_, ReduceOp::Max) => extremum!(larger),
        (_, ReduceOp::Min) => extremum!(smaller),
    }
}
