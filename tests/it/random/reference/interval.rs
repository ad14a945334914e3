//! A running error analysis: each real is the interval of all that its rounding errors allow.

use opforge_codegen::DType;

/// Finite, or one infinity, or NaN at both ends, or [`Interval::UNKNOWN`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Interval {
    pub low: f64,
    pub high: f64,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Relation {
    Less,
    Equal,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Function {
    Sqrt,
    Exp,
    ExpM1,
    Ln,
    Ln1p,
    Sin,
    Cos,
    Log2,
    Log10,
    Tan,
    Asin,
    Acos,
    Atan,
    Sinh,
    Cosh,
    Tanh,
    Erf,
    Sigmoid,
}

/// The bits of a float type's significand, and the exponents of its least and greatest normals.
fn format(dtype: DType) -> (i32, i32, i32) {
    match dtype {
        DType::F16 => (11, -14, 15),
        DType::BF16 => (8, -126, 127),
        DType::F32 => (24, -126, 127),
        _ => (53, -1022, 1023),
    }
}

/// To the nearest value of a float type, with ties to even.
pub fn round(dtype: DType, value: f64) -> f64 {
    if dtype == DType::F64 || !value.is_finite() {
        return value;
    }
    let (digits, least, greatest) = format(dtype);
    let exponent = (value.to_bits() >> 52 & 0x7ff) as i32 - 1023;
    let step = 2_f64.powi(exponent.max(least) + 1 - digits);
    match (value / step).round_ties_even() * step {
        rounded if rounded.abs() < 2_f64.powi(greatest + 1) => rounded,
        _ => value * f64::INFINITY,
    }
}

impl Interval {
    /// Any value, NaN included: the formula overflows, or its errors decide a branch.
    pub const UNKNOWN: Interval = Interval {
        low: f64::NEG_INFINITY,
        high: f64::INFINITY,
    };

    pub const fn new(low: f64, high: f64) -> Interval {
        Interval { low, high }
    }

    pub const fn exactly(value: f64) -> Interval {
        Interval::new(value, value)
    }

    pub fn is_exact(self) -> bool {
        self.low == self.high
    }

    pub fn is_zero(self) -> bool {
        self.low == 0.0 && self.high == 0.0
    }

    pub fn is_nan(self) -> bool {
        self.low.is_nan()
    }

    pub fn is_finite(self) -> bool {
        self.low > f64::NEG_INFINITY && self.high < f64::INFINITY
    }

    pub fn is_unknown(self) -> bool {
        self.low == f64::NEG_INFINITY && self.high == f64::INFINITY
    }

    pub fn holds_zero(self) -> bool {
        self.low <= 0.0 && 0.0 <= self.high
    }

    pub fn allows(self, value: f64) -> bool {
        let is_inside = self.low <= value && value <= self.high;
        is_inside || self.is_unknown() || (self.is_nan() && value.is_nan())
    }

    pub fn magnitude(self) -> f64 {
        self.high.max(-self.low)
    }

    pub fn negated(self) -> Interval {
        Interval::new(-self.high, -self.low)
    }

    pub fn hull(self, other: Interval) -> Interval {
        match self.is_nan() {
            true => self,
            false => Interval::new(self.low.min(other.low), self.high.max(other.high)),
        }
    }

    /// Through a rising function that makes no error of its own, such as a rounding.
    pub fn through(self, function: impl Fn(f64) -> f64) -> Interval {
        match Interval::new(function(self.low), function(self.high)) {
            _ if self.is_unknown() => self,
            ends if ends.is_finite() || ends.is_exact() || ends.is_nan() => ends,
            _ => Interval::UNKNOWN,
        }
    }

    pub fn stored(self, dtype: DType) -> Interval {
        self.through(|end| round(dtype, end))
    }

    pub fn max(self, other: Interval) -> Interval {
        match (self, other) {
            (either, _) | (_, either) if either.is_nan() => either,
            (either, _) | (_, either) if either.is_unknown() => either,
            _ => Interval::new(self.low.max(other.low), self.high.max(other.high)),
        }
    }

    /// `None` if the errors decide.
    pub fn is(self, relation: Relation, other: Interval) -> Option<bool> {
        let are_apart = self.high < other.low || other.high < self.low;
        match relation {
            _ if self.is_nan() || other.is_nan() => Some(false),
            _ if self.is_unknown() || other.is_unknown() => None,
            Relation::Less if self.high < other.low => Some(true),
            Relation::Less => (other.high <= self.low).then_some(false),
            Relation::Equal if are_apart => Some(false),
            Relation::Equal => (self.is_exact() && other.is_exact()).then_some(true),
        }
    }
}

/// The working type of a call.
#[derive(Clone, Copy)]
pub struct Arithmetic {
    pub dtype: DType,
    /// Twice the relative error of one rounding. In `f64`, the second half is the reference's own.
    pub epsilon: f64,
    pub least: f64,
    pub least_normal: f64,
    pub greatest: f64,
    /// Whether the results have 16 bits, and so may come from the quick exponential.
    pub is_quick: bool,
}

/// The error of a library function, in units of `epsilon`. CUDA documents at most 4.
const LIBRARY_ERROR: f64 = 4.0;

impl Arithmetic {
    pub fn of(dtype: DType) -> Arithmetic {
        let (digits, least, greatest) = format(dtype);
        let (epsilon, least_normal) = (2_f64.powi(1 - digits), 2_f64.powi(least));
        Arithmetic {
            dtype,
            epsilon,
            least: least_normal * epsilon,
            least_normal,
            greatest: 2_f64.powi(greatest) * (2.0 - epsilon),
            is_quick: false,
        }
    }

    /// With `factor` less range at either end.
    pub fn narrowed(self, factor: f64) -> Arithmetic {
        Arithmetic {
            least: self.least * factor,
            greatest: self.greatest / factor,
            ..self
        }
    }

    /// The result of an operation whose exact extremes are among `corners`, and that errs by
    /// `error` last places. No rounding changes a sign.
    fn rounded(&self, operands: [Interval; 2], corners: &[f64], error: f64) -> Interval {
        let (mut low, mut high, mut nans) = (corners[0], corners[0], 0);
        for &corner in corners {
            nans += usize::from(corner.is_nan());
            low = if corner.total_cmp(&low).is_lt() {
                corner
            } else {
                low
            };
            high = if corner.total_cmp(&high).is_gt() {
                corner
            } else {
                high
            };
        }
        let [a, b] = operands;
        if a.is_unknown() || b.is_unknown() || (0 < nans && nans < corners.len()) {
            return Interval::UNKNOWN;
        }
        if nans > 0 || (low == high && low.is_infinite() && !(a.is_finite() && b.is_finite())) {
            return Interval::exactly(low);
        }
        let slack = |end: f64| (end.abs() * self.epsilon + self.least) * error;
        let (below, above) = (low - slack(low), high + slack(high));
        match Interval::new(below, above).magnitude() <= self.greatest {
            true if low.is_finite() && high.is_finite() => Interval::new(
                if low.is_sign_positive() {
                    below.max(0.0)
                } else {
                    below
                },
                if high.is_sign_negative() {
                    above.min(-0.0)
                } else {
                    above
                },
            ),
            _ => Interval::UNKNOWN,
        }
    }

    fn corners(a: Interval, b: Interval, op: fn(f64, f64) -> f64) -> [f64; 4] {
        [
            op(a.low, b.low),
            op(a.low, b.high),
            op(a.high, b.low),
            op(a.high, b.high),
        ]
    }

    fn holds(&self, value: f64) -> bool {
        value.abs() <= self.greatest && round(self.dtype, value) == value
    }

    pub fn add(&self, a: Interval, b: Interval) -> Interval {
        let sum = a.low + b.low;
        if a.is_exact()
            && b.is_exact()
            && sum - a.low == b.low
            && sum - b.low == a.low
            && self.holds(sum)
        {
            return Interval::exactly(sum);
        }
        match (a, b) {
            (zero, other) | (other, zero) if zero.is_zero() => other,
            _ => self.rounded([a, b], &[sum, a.high + b.high], 1.0),
        }
    }

    pub fn multiply(&self, a: Interval, b: Interval) -> Interval {
        let product = a.low * b.low;
        let is_exact = a.is_exact()
            && b.is_exact()
            && product.abs() * self.epsilon > self.least_normal
            && a.low.mul_add(b.low, -product) == 0.0;
        match (a, b) {
            (zero, other) | (other, zero) if zero.is_zero() && other.is_finite() => zero,
            _ if is_exact && self.holds(product) => Interval::exactly(product),
            _ => self.rounded([a, b], &Self::corners(a, b, |a, b| a * b), 1.0),
        }
    }

    /// It may go through the reciprocal. The sign of a zero divisor is not followed.
    pub fn divide(&self, a: Interval, b: Interval) -> Interval {
        match () {
            _ if b.holds_zero() => Interval::UNKNOWN,
            _ if a.is_zero() && b.is_finite() => a,
            _ => self.rounded([a, b], &Self::corners(a, b, |a, b| a / b), 2.0),
        }
    }

    /// A whole power may be a chain of products, and a negative one its reciprocal.
    pub fn power(&self, base: Interval, exponent: Interval) -> Interval {
        let is_whole = exponent.is_exact() && exponent.low.fract() == 0.0;
        if exponent.is_zero() {
            return Interval::exactly(1.0);
        }
        if (base.holds_zero() && exponent.low <= 0.0) || (base.low < 0.0 && !is_whole) {
            return Interval::UNKNOWN;
        }
        let mut corners = Self::corners(base, exponent, f64::powf).to_vec();
        corners.extend(base.holds_zero().then_some(0.0));
        let error = LIBRARY_ERROR + if is_whole { exponent.magnitude() } else { 0.0 };
        let power = self.rounded([base, exponent], &corners, error);
        self.flushed(power, exponent.low < 0.0)
    }

    /// One over a value that overflowed is zero, where a subnormal would be right.
    fn flushed(&self, value: Interval, is_reciprocal: bool) -> Interval {
        match is_reciprocal && value.low.abs().min(value.high.abs()) < self.least_normal {
            true => value.hull(Interval::exactly(0.0)),
            false => value,
        }
    }

    /// In any order.
    pub fn sum(&self, terms: impl Iterator<Item = Interval>) -> Interval {
        let (mut low, mut high, mut size, mut roundings) = (0.0, 0.0, 0.0, -1.0_f64);
        let mut infinite = 0.0;
        for term in terms {
            if term.is_unknown() {
                return term;
            } else if !term.is_finite() {
                infinite += term.low;
            } else if !term.is_zero() {
                (low, high) = (low + term.low, high + term.high);
                (size, roundings) = (size + term.magnitude(), roundings + 1.0);
            }
        }
        let slack = roundings.max(0.0) * self.epsilon * size;
        match size + slack <= self.greatest {
            true if infinite == 0.0 => Interval::new(low - slack, high + slack),
            true => Interval::exactly(infinite),
            false => Interval::UNKNOWN,
        }
    }

    pub fn apply(&self, function: Function, x: Interval) -> Interval {
        let exact: fn(f64) -> f64 = match function {
            Function::Sqrt => f64::sqrt,
            Function::Exp => f64::exp,
            Function::ExpM1 => f64::exp_m1,
            Function::Ln => f64::ln,
            Function::Ln1p => f64::ln_1p,
            Function::Sin => f64::sin,
            Function::Cos => f64::cos,
            Function::Log2 => f64::log2,
            Function::Log10 => f64::log10,
            Function::Tan => f64::tan,
            Function::Asin => f64::asin,
            Function::Acos => f64::acos,
            Function::Atan => f64::atan,
            Function::Sinh => f64::sinh,
            Function::Cosh => f64::cosh,
            Function::Tanh => f64::tanh,
            Function::Erf => libm::erf,
            Function::Sigmoid => |x| x.min(0.0).exp() / (1.0 + (-x.abs()).exp()),
        };
        let mut ends = [exact(x.low), exact(x.high)];
        if x.is_zero() && ends[0] == 0.0 {
            return x;
        }
        let mut error = LIBRARY_ERROR;
        match function {
            // A curve leaves its chord by at most width² / 8 times its second derivative.
            Function::Sin | Function::Cos if x.is_finite() && !x.is_exact() => {
                let bulge = (x.high - x.low).powi(2) / 8.0;
                let (low, high) = (ends[0].min(ends[1]), ends[0].max(ends[1]));
                ends = [(low - bulge).max(-1.0), (high + bulge).min(1.0)];
            }
            Function::Cosh if x.low < 0.0 && x.high > 0.0 => ends = [1.0, ends[0].max(ends[1])],
            // It is known to rise only between the poles next to zero.
            Function::Tan if x.magnitude() > 1.5 && !x.is_exact() => return Interval::UNKNOWN,
            // The quick exponential is 2^(x log₂ e), and the product is rounded.
            Function::Exp | Function::Sigmoid if self.is_quick => {
                error += 1.2 * x.magnitude().min(104.0);
            }
            _ => {}
        }
        let value = self.rounded([x, x], &ends, error);
        self.flushed(value, function == Function::Sigmoid)
    }
}
