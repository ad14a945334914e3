//! Conversions and elementary functions, written without branches so that they vectorise.
//!
//! The conversions keep the bits of a NaN, so an element that is only moved comes out unchanged.

use std::hint::select_unpredictable as pick;

const SIGN: u32 = 1 << 31;
const INFINITY: u32 = 0x7f80_0000;

/// 2^exponent, for an exponent in the normal range.
#[inline(always)]
fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits((exponent.wrapping_add(127) as u32) << 23)
}

#[inline(always)]
pub fn decode_f16(bits: u16) -> f32 {
    let (sign, magnitude) = (u32::from(bits & 0x8000) << 16, u32::from(bits & 0x7fff));
    let bias = pick(magnitude >= 0x7c00, 255 - 31, 127 - 15);
    let normal = (magnitude << 13) + (bias << 23);
    let subnormal = (magnitude as i32 as f32 * power_of_two(-24)).to_bits();
    f32::from_bits(sign | pick(magnitude < 0x400, subnormal, normal))
}

#[inline(always)]
pub fn encode_f16(x: f32) -> u16 {
    let (sign, magnitude) = (x.to_bits() & SIGN, x.to_bits() & !SIGN);
    let rebiased = magnitude.wrapping_sub((127 - 15) << 23);
    let normal = drop_low_bits(rebiased, 13).min(0x7c00);
    // One step of a float near 0.5 is one step of a subnormal f16, so the addition rounds.
    let subnormal = (x.abs() + 0.5).to_bits().wrapping_sub(0.5_f32.to_bits());
    let number = pick(magnitude < (127 - 14) << 23, subnormal, normal);
    let nan = 0x7c00 | payload(magnitude >> 13 & 0x3ff, 0x200);
    (sign >> 16 | pick(magnitude > INFINITY, nan, number)) as u16
}

#[inline(always)]
pub fn decode_bf16(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

#[inline(always)]
pub fn encode_bf16(x: f32) -> u16 {
    let bits = x.to_bits();
    let nan = bits >> 16 | payload(bits >> 16 & 0x7f, 0x40);
    pick(x.is_nan(), nan, drop_low_bits(bits, 16)) as u16
}

/// Shifts right, rounding to nearest with ties to even.
#[inline(always)]
fn drop_low_bits(bits: u32, count: u32) -> u32 {
    bits.wrapping_add((1 << (count - 1)) - 1 + (bits >> count & 1)) >> count
}

/// The mantissa of a shortened NaN, which must not become that of an infinity.
#[inline(always)]
fn payload(kept: u32, quiet: u32) -> u32 {
    pick(kept == 0, quiet, kept)
}

#[inline(always)]
pub fn widen(x: f32) -> f64 {
    let bits = u64::from(x.to_bits());
    let nan = (bits >> 31) << 63 | 0x7ff << 52 | (bits & 0x7f_ffff) << 29;
    pick(x.is_nan(), f64::from_bits(nan), x.into())
}

#[inline(always)]
pub fn narrow(x: f64) -> f32 {
    let bits = x.to_bits();
    let mantissa = payload((bits >> 29) as u32 & 0x7f_ffff, 0x40_0000);
    let nan = (bits >> 32) as u32 & SIGN | INFINITY | mantissa;
    pick(x.is_nan(), f32::from_bits(nan), x as f32)
}

/// The coefficients begin with the constant.
#[inline(always)]
fn polynomial<const N: usize>(x: f32, coefficients: [f32; N]) -> f32 {
    let (mut value, mut at) = (coefficients[N - 1], N - 1);
    while at > 0 {
        at -= 1;
        value = value.mul_add(x, coefficients[at]);
    }
    value
}

/// `n` and `e^r - 1`, where `x = n ln 2 + r` and `|r| <= ln 2 / 2`.
#[inline(always)]
fn reduce_exponent(x: f32) -> (i32, f32) {
    // Adding this leaves the nearest integer in the low bits.
    const ROUNDER: f32 = (3 << 22) as f32;
    // The first part is short, so that its product with `n` is exact.
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
    let shifted = x.mul_add(std::f32::consts::LOG2_E, ROUNDER);
    let n = shifted - ROUNDER;
    let r = n.mul_add(-LN_2_LOW, n.mul_add(-LN_2_HIGH, x));
    let high = polynomial(
        r,
        [
            0.5,
            1.0 / 6.0,
            1.0 / 24.0,
            1.0 / 120.0,
            1.0 / 720.0,
            1.0 / 5040.0,
        ],
    );
    let series = (r * r).mul_add(high, r);
    let exponent = shifted.to_bits().wrapping_sub(ROUNDER.to_bits());
    (exponent as i32, series)
}

/// Within two units in the last place.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    // Computing a result that underflows is slow, and masked rows are full of them.
    let vanishes = x < -104.0;
    let (n, series) = reduce_exponent(pick(vanishes, 0.0, pick(x > 89.0, 89.0, x)));
    let half = n >> 1;
    let value = (1.0 + series) * power_of_two(half) * power_of_two(n - half);
    pick(vanishes, 0.0, value)
}

/// Worked out to the last bits of an `f64`, and then rounded.
#[inline(always)]
pub fn rounded_exp(x: f32) -> f32 {
    const ROUNDER: f64 = (3_u64 << 51) as f64;
    /// What the `f64` nearest to ln 2 lacks of it.
    const LN_2_LOW: f64 = 2.3190468138462996e-17;
    let vanishes = x < -104.0;
    let x = f64::from(pick(vanishes, 0.0, pick(x > 89.0, 89.0, x)));
    let shifted = x.mul_add(std::f64::consts::LOG2_E, ROUNDER);
    let n = shifted - ROUNDER;
    let r = n.mul_add(-LN_2_LOW, n.mul_add(-std::f64::consts::LN_2, x));
    // The series to r^13 / 13!.
    let (mut factorial, mut power) = (6_227_020_800.0_f64, 13);
    let mut series = factorial.recip();
    while power > 0 {
        factorial /= f64::from(power);
        (series, power) = (series.mul_add(r, factorial.recip()), power - 1);
    }
    let scale = f64::from_bits(shifted.to_bits().wrapping_add(1023) << 52);
    pick(vanishes, 0.0, (series * scale) as f32)
}

/// ln(2^n m) = n ln 2 + 2 atanh s, where s = (m - 1) / (m + 1)
#[inline(always)]
pub fn ln(x: f32) -> f32 {
    let is_subnormal = x < f32::MIN_POSITIVE;
    let bits = pick(is_subnormal, x * power_of_two(24), x).to_bits();
    let n = bits.wrapping_sub(std::f32::consts::FRAC_1_SQRT_2.to_bits()) as i32 >> 23;
    let excess = f32::from_bits(bits.wrapping_sub((n as u32) << 23)) - 1.0;
    let s = excess / (excess + 2.0);
    let rest = s * s * polynomial(s * s, [2.0 / 3.0, 2.0 / 5.0, 2.0 / 7.0, 2.0 / 9.0]);
    // 2 s = excess - s × excess, which keeps the error of s out of the leading term.
    let of_mantissa = s.mul_add(rest - excess, excess);
    let n = (n - pick(is_subnormal, 24, 0)) as f32;
    let value = n.mul_add(std::f32::consts::LN_2, of_mantissa);
    let otherwise = pick(x == 0.0, f32::NEG_INFINITY, pick(x > 0.0, x, f32::NAN));
    pick((x > 0.0) & (x < f32::INFINITY), value, otherwise)
}

/// The polynomials are least-squares fits: of erf x / x - 1 in x², and of ln(1 - erf x) in x - 1.
#[inline(always)]
pub fn erf(x: f32) -> f32 {
    const NEAR: [f32; 7] = [
        0.12837917,
        -0.37612626,
        0.11283597,
        -0.026854329,
        0.005189312,
        -0.0008018855,
        7.8824974e-05,
    ];
    const FAR: [f32; 8] = [
        -1.8496056,
        -2.6389675,
        -0.8431084,
        -0.04155609,
        0.010028538,
        -0.001991371,
        0.00027863454,
        -1.9585674e-05,
    ];
    let near = x.mul_add(polynomial(x * x, NEAR), x);
    let beyond = pick(x.abs() > 4.0, 4.0, x.abs()) - 1.0;
    let far = 1.0 - exp(polynomial(beyond, FAR));
    pick(x.abs() < 1.0, near, far.copysign(x))
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    let small = exp(-x.abs());
    pick(x < 0.0, small, 1.0) / (1.0 + small)
}

/// tanh x = (e^2x - 1) / (e^2x + 1)
#[inline(always)]
pub fn tanh(x: f32) -> f32 {
    let (n, series) = reduce_exponent(2.0 * pick(x.abs() > 10.0, 10.0, x.abs()));
    let scale = power_of_two(n);
    let exp_m1 = scale * series + (scale - 1.0);
    (exp_m1 / (exp_m1 + 2.0)).copysign(x)
}

#[cfg(test)]
mod tests {
    use half::{bf16, f16};
    use opforge_codegen::ir::Unary;

    use super::*;

    /// Floats of every sign and exponent.
    fn samples() -> impl Iterator<Item = f32> {
        (0..=u32::MAX).step_by(20_011).map(f32::from_bits)
    }

    #[test]
    fn every_short_float_survives_a_round_trip() {
        for bits in 0..=u16::MAX {
            assert_eq!(encode_f16(narrow(widen(decode_f16(bits)))), bits);
            assert_eq!(encode_bf16(narrow(widen(decode_bf16(bits)))), bits);
            let expected = f16::from_bits(bits).to_f32();
            assert!(expected.is_nan() || decode_f16(bits).to_bits() == expected.to_bits());
        }
    }

    #[test]
    fn encoding_rounds_to_nearest_even() {
        let ties = (0..0x7bff).map(|bits| (decode_f16(bits) + decode_f16(bits + 1)) / 2.0);
        let edges = [65519.0, 65520.0, f32::MAX, f32::INFINITY, 1.0 + 1.0 / 256.0];
        for x in samples().chain(ties).chain(edges) {
            if x.is_nan() {
                assert!(decode_f16(encode_f16(x)).is_nan() && decode_bf16(encode_bf16(x)).is_nan());
            } else {
                assert_eq!(encode_f16(x), f16::from_f32(x).to_bits(), "{x}");
                assert_eq!(encode_bf16(x), bf16::from_f32(x).to_bits(), "{x}");
            }
        }
    }

    #[test]
    fn functions_are_within_a_few_units_in_the_last_place() {
        let functions = [
            (Unary::Exp, exp as fn(f32) -> f32, 2),
            (Unary::Exp, rounded_exp, 0),
            (Unary::Ln, ln, 2),
            (Unary::Erf, erf, 2),
            (Unary::Sigmoid, sigmoid, 3),
            (Unary::Tanh, tanh, 4),
        ];
        for (op, function, units) in functions {
            for x in samples().chain([f32::INFINITY, f32::NEG_INFINITY, -0.0, 88.72, -103.9]) {
                let (found, expected) = (function(x), op.apply(x.into()) as f32);
                let close = found.to_bits().abs_diff(expected.to_bits()) <= units;
                let agrees = if expected.is_nan() {
                    found.is_nan()
                } else {
                    close
                };
                assert!(agrees, "{op:?} of {x} gave {found}, not {expected}");
            }
        }
    }
}
