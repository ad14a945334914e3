//! Real values.

use std::f64::consts::PI;

use opforge_codegen::DType;

use super::integers::{compare, position};
use super::{MOST_POINTS, Place, Tensor, Writer, list};
use crate::random::reference::{Elements, Function, Id, Int, Interval, Real, Tape, Term};

/// Functions of any real.
const TOTAL: [(&str, Function); 8] = [
    ("exp", Function::Exp),
    ("exp_m1", Function::ExpM1),
    ("sin", Function::Sin),
    ("cos", Function::Cos),
    ("tanh", Function::Tanh),
    ("erf", Function::Erf),
    ("sigmoid", Function::Sigmoid),
    ("atan", Function::Atan),
];

const OF_POSITIVES: [(&str, Function); 5] = [
    ("sqrt", Function::Sqrt),
    ("ln", Function::Ln),
    ("ln_1p", Function::Ln1p),
    ("log2", Function::Log2),
    ("log10", Function::Log10),
];

/// Functions that have poles, ends or overflows, but none within 1 of zero.
const OF_FRACTIONS: [(&str, Function); 5] = [
    ("sinh", Function::Sinh),
    ("cosh", Function::Cosh),
    ("tan", Function::Tan),
    ("asin", Function::Asin),
    ("acos", Function::Acos),
];

type Rounding = fn(f64) -> f64;

const ROUNDINGS: [(&str, Rounding); 5] = [
    ("trunc", f64::trunc),
    ("floor", f64::floor),
    ("ceil", f64::ceil),
    ("round", f64::round),
    ("round_ties_even", f64::round_ties_even),
];

pub fn literal(value: f64) -> Real {
    let text = match value {
        PI => "PI".into(),
        f64::INFINITY => "INFINITY".into(),
        f64::NEG_INFINITY => "NEG_INFINITY".into(),
        _ if value.is_nan() => "NAN".into(),
        _ => format!("({value:?})"),
    };
    Term::new(text, move |state| state.tape.literal(value))
}

pub fn to_real(value: Int) -> Real {
    Term::new(format!("({value} as real)"), move |state| {
        let value = value.at(state);
        state.tape.literal(match state.tape.arithmetic.dtype {
            DType::F32 => (value as f32).into(),
            _ => value as f64,
        })
    })
}

pub fn read(tensor: &Tensor, index: Vec<Int>, outside: Option<Real>) -> Real {
    let (name, indices, tensor) = (&tensor.name, list(&index), tensor.clone());
    let text = match &outside {
        None => format!("{name}[[{indices}]]"),
        Some(outside) => format!("{name}.get([{indices}]).unwrap_or({outside})"),
    };
    Term::new(text, move |state| {
        match (
            position(state, &tensor.shape, &index),
            &state.tensors[tensor.slot],
        ) {
            (Some(place), Elements::Reals(reals)) => reals[place],
            _ => outside.as_ref().expect("an index in range").at(state),
        }
    })
}

impl Real {
    pub fn map(self, text: String, op: impl Fn(&mut Tape, Id) -> Id + 'static) -> Real {
        Term::new(text, move |state| {
            let x = self.at(state);
            op(&mut state.tape, x)
        })
    }

    fn with(self, text: String, b: Real, op: fn(&mut Tape, Id, Id) -> Id) -> Real {
        Term::new(text, move |state| {
            let (a, b) = (self.at(state), b.at(state));
            op(&mut state.tape, a, b)
        })
    }

    fn infix(self, sign: &str, b: Real, op: fn(&mut Tape, Id, Id) -> Id) -> Real {
        let text = format!("({self} {sign} {b})");
        self.with(text, b, op)
    }

    fn method(self, name: &str, b: Real, op: fn(&mut Tape, Id, Id) -> Id) -> Real {
        let text = format!("{self}.{name}({b})");
        self.with(text, b, op)
    }

    pub fn plus(self, b: Real) -> Real {
        self.infix("+", b, Tape::add)
    }

    pub fn minus(self, b: Real) -> Real {
        self.infix("-", b, Tape::subtract)
    }

    pub fn times(self, b: Real) -> Real {
        self.infix("*", b, Tape::multiply)
    }

    pub fn over(self, b: Real) -> Real {
        self.infix("/", b, Tape::divide)
    }

    pub fn max(self, b: Real) -> Real {
        self.method("max", b, Tape::max)
    }

    pub fn min(self, b: Real) -> Real {
        self.method("min", b, Tape::min)
    }

    pub fn negated(self) -> Real {
        let text = format!("(-{self})");
        self.map(text, Tape::negate)
    }

    pub fn abs(self) -> Real {
        let text = format!("{self}.abs()");
        self.map(text, Tape::abs)
    }

    pub fn apply(self, (name, function): (&str, Function)) -> Real {
        let text = format!("{self}.{name}()");
        self.map(text, move |tape, x| tape.apply(function, x))
    }

    pub fn detached(self) -> Real {
        let text = format!("detach({self})");
        self.map(text, |tape, x| tape.constant(tape.value(x)))
    }

    pub fn powi(self, exponent: Int) -> Real {
        let text = format!("{self}.powi({exponent})");
        self.with(text, to_real(exponent), Tape::power)
    }
}

impl Writer<'_> {
    /// A tensor of floats that nothing has read, or else any.
    pub fn float_tensor(&mut self) -> Tensor {
        self.unread.pop().unwrap_or_else(|| {
            let floats = self.tensors.iter().filter(|tensor| tensor.dtype.is_float());
            self.rng.pick(&Vec::from_iter(
                floats.filter(|tensor| tensor.name != "bias").cloned(),
            ))
        })
    }

    /// A read for a condition or an integer, which passes no gradient.
    pub fn read(&mut self, place: &Place) -> Real {
        let tensor = self.tensors[self.rng.int(0, 1) as usize].clone();
        self.read_of(&tensor, place)
    }

    pub fn read_of(&mut self, tensor: &Tensor, place: &Place) -> Real {
        let index = self.indices(place, &tensor.shape);
        let is_inside = (index.iter().zip(&tensor.shape)).all(|(at, size)| at.is_within(size.low));
        let outside = literal(self.rng.pick(&[0.0, 0.0, 0.0, -0.5]));
        if is_inside || !self.rng.one_in(4) {
            return read(tensor, index, (!is_inside).then_some(outside));
        }
        // The same by hand: the read's check must heed the `if` around it.
        let inside = self.in_range(&index, &tensor.shape);
        Term::choose(inside, read(tensor, index, None), outside)
    }

    /// An element, and never the zero of padding.
    pub fn element_of(&mut self, tensor: &Tensor, place: &Place) -> Real {
        let index = self
            .indices(place, &tensor.shape)
            .into_iter()
            .zip(&tensor.shape);
        let index = index.map(|(at, size)| self.within(at, size)).collect();
        read(tensor, index, None)
    }

    fn divisor(&mut self, place: &Place) -> Real {
        let tensor = self.float_tensor();
        self.element_of(&tensor, place)
    }

    /// A literal, or an argument.
    fn factor(&mut self) -> Real {
        let value = self.rng.pick(&[0.75, -1.5, 0.1, 3.0, PI]);
        match self.rng.int(0, 5) {
            0 => literal(value).spelt(self.parameter("f64", Some(value))),
            1 => literal((value as f32).into()).spelt(self.parameter("f32", Some(value))),
            _ => literal(value),
        }
    }

    pub fn value(&mut self, place: &Place, depth: i64) -> Real {
        if depth == 0 {
            let tensor = self.float_tensor();
            return self.read_of(&tensor, place);
        }
        if self.rng.one_in(4) && 2 * place.points() <= MOST_POINTS {
            return self.reduction(place, depth);
        }
        if self.rng.one_in(12) && !place.vars.is_empty() {
            return self.normalised(place, depth);
        }
        let a = self.value(place, depth - 1);
        match self.rng.int(0, 9) {
            0..=2 => self.function(place, a),
            3 | 4 => self.weighted(place, a),
            kind => {
                let shallower = self.rng.int(0, depth - 1);
                let b = self.value(place, shallower);
                match kind {
                    5 | 6 => self.choice(place, a, b),
                    _ => self.arithmetic(place, a, b),
                }
            }
        }
    }

    fn arithmetic(&mut self, place: &Place, a: Real, b: Real) -> Real {
        match self.rng.int(0, 11) {
            0..=2 => a.times(b),
            3 => a.plus(b),
            4 => a.minus(self.factor().times(b)),
            5 => a.over(literal(2.0).plus(b.apply(TOTAL[2]))),
            6 => a.over(self.divisor(place)).minus(b),
            7 => a.max(b),
            8 => a.min(b),
            9 => a.abs().plus(literal(0.5)).method("powf", b, Tape::power),
            10 => a.times(b.detached()),
            _ => {
                let (name, rounding) = self.rng.pick(&ROUNDINGS);
                let scaled = self.read(place).times(literal(2.0));
                let text = format!("{scaled}.{name}()");
                let whole = scaled.map(text, move |tape, x| {
                    tape.constant(tape.value(x).through(rounding))
                });
                a.times(whole).plus(b)
            }
        }
    }

    fn function(&mut self, place: &Place, a: Real) -> Real {
        match self.rng.int(0, 20) {
            0..=6 => a.apply(self.rng.pick(&TOTAL)),
            7 | 8 => a
                .abs()
                .plus(literal(0.5))
                .apply(self.rng.pick(&OF_POSITIVES)),
            9 | 10 => {
                // The branch not taken has a NaN for its derivative.
                let (x, zero) = (self.divisor(place), literal(0.0));
                let defined = x.clone().apply(self.rng.pick(&OF_POSITIVES));
                Term::choose(compare(x, ">", zero), defined, a)
            }
            11 => a.powi(self.rng.pick(&[2, 2, 3, 5, 17]).into()),
            12 => a.plus(
                self.divisor(place)
                    .powi(self.rng.pick(&[-1, -2, -3]).into()),
            ),
            13 => a.powi(self.affine(place).modulo(5)),
            14 => {
                let (low, high) = (
                    literal(-0.5),
                    literal(self.rng.pick(&[0.75, f64::INFINITY])),
                );
                let text = format!("{a}.clamp({low}, {high})");
                a.max(low).min(high).spelt(text)
            }
            15..=17 => a
                .apply(TOTAL[2])
                .times(literal(0.75))
                .apply(self.rng.pick(&OF_FRACTIONS)),
            18 => {
                let text = format!("{a}.exp2()");
                literal(2.0).with(text, a, Tape::power)
            }
            19 => {
                let divisor = self.divisor(place);
                let text = format!("{divisor}.recip()");
                a.plus(literal(1.0).over(divisor).spelt(text))
            }
            _ => a.abs().negated(),
        }
    }

    /// Combines `a` with a real that passes no gradient, or with the optional tensor.
    fn weighted(&mut self, place: &Place, a: Real) -> Real {
        match self.rng.int(0, 8) {
            0 => to_real(self.affine(place))
                .times(literal(0.125))
                .minus(literal(0.3))
                .times(a),
            1 => a.over(self.factor()),
            2 => self.factor().times(a),
            3 | 4 => {
                let integer = self.integer(place, 2);
                let scale = 1.0 / (integer.high as f64).max(-(integer.low as f64)).max(1.0);
                match self.rng.one_in(2) {
                    true => a.plus(to_real(integer).times(literal(scale))),
                    false => a.times(to_real(integer.modulo(7).plus(1))),
                }
            }
            5 => {
                let holds = self.condition(place, 1);
                let text = format!("({holds} as real)");
                a.plus(Term::choose(holds, literal(1.0), literal(0.0)).spelt(text))
            }
            6 | 7 => {
                // The encoding of 1, with some of the mantissa's last seven bits set.
                let formats = [
                    ("f16", 0x3c00, 10),
                    ("bf16", 0x3f80, 7),
                    ("f32", 0x3f80_0000, 23),
                ];
                let (name, one, digits) = self.rng.pick(&formats);
                let bits = self.integer(place, 1).modulo(128);
                a.times(Term::new(
                    format!("{name}::from_bits({one} + {bits})"),
                    move |state| {
                        let value = 1.0 + bits.at(state) as f64 / f64::from(1 << digits);
                        state.tape.constant(Interval::exactly(value))
                    },
                ))
            }
            _ => {
                let given = self
                    .tensors
                    .iter()
                    .find(|tensor| tensor.name == "bias")
                    .cloned();
                let term = match given {
                    Some(bias) => self.read_of(&bias, place),
                    None => literal(0.25).spelt("bias[[0]]"),
                };
                a.plus(term.spelt(format!(
                    "(if let Some(bias) = bias {{ {term} }} else {{ 0.25 }})"
                )))
            }
        }
    }

    fn choice(&mut self, place: &Place, a: Real, b: Real) -> Real {
        let (holds, way) = (self.condition(place, 1), self.affine(place).modulo(3));
        match self.rng.int(0, 8) {
            0 | 1 => Term::choose(holds, a, b),
            2 => Term::choose(holds, a, literal(0.0)).plus(b),
            3 => {
                let text = format!("(match {way} {{ 0 | 2 => {a}, _ => {b} }})");
                Term::choose(way.is("!=", 1), a, b).spelt(text)
            }
            4 => {
                let text = format!("[{a}, {b}, 0.5][{way}]");
                let later = Term::choose(way.clone().is("==", 1), b, literal(0.5));
                Term::choose(way.is("==", 0), a, later).spelt(text)
            }
            5 => {
                let text = format!(
                    "({{ let [a, b] = [{a}, {b}]; \
                     let (p, q) = if {holds} {{ (a, b) }} else {{ (b, a) }}; p - 2.0 * q }})"
                );
                let gap = |p: &Real, q: &Real| p.clone().minus(literal(2.0).times(q.clone()));
                Term::choose(holds, gap(&a, &b), gap(&b, &a)).spelt(text)
            }
            6 => {
                let spoilt = Term::choose(holds, literal(f64::NAN), a);
                let text =
                    format!("({{ let v = {spoilt}; if v.is_nan() {{ {b} }} else {{ v }} }})");
                Term::new(text, move |state| {
                    let id = spoilt.at(state);
                    let value = state.tape.value(id);
                    match state.decided((!value.is_unknown()).then_some(value.is_nan())) {
                        true => b.at(state),
                        false => id,
                    }
                })
            }
            7 => Term::choose(holds, a, literal(f64::NEG_INFINITY)).max(b),
            _ => {
                let checked = a.spelt(format!("assert!({holds}, \"the branch is wrong\"); {a}"));
                Term::choose(holds, checked, b)
            }
        }
    }
}
