//! The elements of a random op's inputs.

use opforge_codegen::DType;
use opforge_codegen::ir::Value;

use super::generate::IDS;
use super::reference::{Arithmetic, limits, round, wrap};
use super::rng::Rng;

/// Where the elements of a float tensor lie.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Spread {
    /// Between -1 and 1.
    Ordinary,
    /// Multiples of a quarter, for ties, kinks and halves.
    Coarse,
    /// Near the type's greatest value to this power. At ±½, a square is at an end of the range.
    Near(f64),
    /// Around the least normal value.
    Least,
    /// Near the logarithm of the greatest real times this, for an exponential at an end.
    Logarithmic(f64),
    /// Ordinary, with a few of the type's ends, infinities and NaNs.
    Sprinkled,
}

impl Spread {
    pub const EXTREME: [Spread; 8] = [
        Spread::Near(0.97),
        Spread::Near(0.57),
        Spread::Near(-0.57),
        Spread::Near(-0.28),
        Spread::Least,
        Spread::Logarithmic(0.62),
        Spread::Logarithmic(-0.9),
        Spread::Sprinkled,
    ];

    /// That of `x`, and that of `w`.
    pub fn random(rng: &mut Rng) -> [Spread; 2] {
        let extreme = rng.pick(&Self::EXTREME);
        match rng.int(0, 9) {
            0..=3 => [Spread::Ordinary; 2],
            4 => [Spread::Coarse; 2],
            5 => [extreme; 2],
            6 | 7 => [extreme, Spread::Ordinary],
            _ => [Spread::Ordinary, extreme],
        }
    }

    pub fn reals(self, rng: &mut Rng, dtype: DType, count: usize) -> Vec<Value> {
        let ends = Arithmetic::of(dtype);
        let greatest_real = ends.greatest.max(f32::MAX.into());
        let special = [0.0, ends.least, ends.greatest, f64::INFINITY, f64::NAN];
        let element = |_| {
            let unit = rng.real();
            let value = match self {
                Spread::Coarse => (unit * 6.0).round() / 4.0,
                Spread::Near(power) => unit * ends.greatest.powf(power),
                Spread::Least => unit * 4.0 * ends.least_normal,
                Spread::Logarithmic(share) => share * greatest_real.ln() + 2.0 * unit,
                Spread::Sprinkled if rng.one_in(16) => rng.pick(&special).copysign(unit),
                Spread::Ordinary | Spread::Sprinkled => unit,
            };
            Value::Real(round(dtype, value))
        };
        (0..count).map(element).collect()
    }
}

/// Uniform ids, ids that are mostly equal, or rising offsets.
pub fn ids(rng: &mut Rng, dtype: DType, count: usize) -> Vec<Value> {
    let (style, common) = (rng.int(0, 2), rng.int(0, 2));
    let least = IDS[0].max(limits(dtype)[0]);
    let mut ids: Vec<i64> = (0..count).map(|_| rng.int(least, IDS[1])).collect();
    match style {
        0 => ids.sort_unstable(),
        1 => ids
            .iter_mut()
            .filter(|id| **id < 7)
            .for_each(|id| *id = common),
        _ => {}
    }
    ids.into_iter().map(Value::Int).collect()
}

/// Any bits, or a value next to zero, to an end of the type or to the end of a narrower one.
pub fn integers(rng: &mut Rng, dtype: DType, count: usize) -> Vec<Value> {
    let element = |_| {
        let landmarks = [0, limits(dtype)[1], 1 << 31, -1 << 31, 1 << 32];
        let value = match rng.one_in(3) {
            true => rng.bits() as i64,
            false => rng.pick(&landmarks).wrapping_add(rng.int(-2, 2)),
        };
        Value::Int(wrap(dtype, value))
    };
    (0..count).map(element).collect()
}
