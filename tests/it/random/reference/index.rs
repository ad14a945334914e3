//! Integer terms. Each knows its bounds, so that the generator can write ops that never fault.

use std::fmt;

use super::{Bool, State, Term};

#[derive(Clone)]
pub struct Int {
    pub term: Term<i64>,
    pub low: i64,
    pub high: i64,
}

fn floor_div(a: i128, b: i128) -> i128 {
    (a * b.signum()).div_euclid(b.abs())
}

impl Int {
    pub fn new(
        text: impl Into<String>,
        [low, high]: [i64; 2],
        meaning: impl Fn(&mut State) -> i64 + 'static,
    ) -> Int {
        let term = Term::new(text, meaning);
        Int { term, low, high }
    }

    pub fn at(&self, state: &mut State) -> i64 {
        self.term.at(state)
    }

    pub fn spelt(&self, text: impl Into<String>) -> Int {
        let term = self.term.spelt(text);
        Int { term, ..*self }
    }

    pub fn bounds(&self) -> [i64; 2] {
        [self.low, self.high]
    }

    pub fn is_within(&self, size: i64) -> bool {
        0 <= self.low && self.high < size
    }

    pub fn choose(condition: Bool, then: Int, otherwise: Int) -> Int {
        Int {
            low: then.low.min(otherwise.low),
            high: then.high.max(otherwise.high),
            term: Term::choose(condition, then.term, otherwise.term),
        }
    }

    /// `form` is the text, with `A` and `B` for the operands. The result wraps to 64 bits.
    pub fn with(self, form: &str, b: Int, bounds: [i64; 2], op: fn(i128, i128) -> i128) -> Int {
        let (before, after) = form.split_once('B').unwrap();
        let text = format!("{}{b}{after}", before.replace('A', &self.term.text));
        Int::new(text, bounds, move |state| {
            op(self.at(state).into(), b.at(state).into()) as i64
        })
    }

    /// For an operation that takes its extremes at those of its operands.
    fn monotone(self, form: &str, b: impl Into<Int>, op: fn(i128, i128) -> i128) -> Int {
        let b = b.into();
        let corners = self.bounds().map(|x| {
            b.bounds()
                .map(|y| i64::try_from(op(x.into(), y.into())).expect("no overflow"))
        });
        let corners = corners.as_flattened().iter().copied();
        let bounds = [corners.clone().min().unwrap(), corners.max().unwrap()];
        self.with(form, b, bounds, op)
    }

    pub fn plus(self, b: impl Into<Int>) -> Int {
        self.monotone("(A + B)", b, |a, b| a + b)
    }

    pub fn minus(self, b: impl Into<Int>) -> Int {
        self.monotone("(A - B)", b, |a, b| a - b)
    }

    pub fn times(self, b: impl Into<Int>) -> Int {
        self.monotone("(A * B)", b, |a, b| a * b)
    }

    /// The divisor keeps one sign, here and in the next two.
    pub fn over(self, b: impl Into<Int>) -> Int {
        self.monotone("(A / B)", b, floor_div)
    }

    pub fn over_rounding_up(self, b: impl Into<Int>) -> Int {
        self.monotone("A.div_ceil(B)", b, |a, b| -floor_div(-a, b))
    }

    pub fn modulo(self, b: impl Into<Int>) -> Int {
        let b = b.into();
        let bounds = [(b.low + 1).min(0), (b.high - 1).max(0)];
        self.with("(A % B)", b, bounds, |a, b| a - floor_div(a, b) * b)
    }

    pub fn shifted_right(self, b: impl Into<Int>) -> Int {
        self.monotone("(A >> B)", b, |a, b| a >> b)
    }

    pub fn min(self, b: impl Into<Int>) -> Int {
        self.monotone("A.min(B)", b, i128::min)
    }

    pub fn max(self, b: impl Into<Int>) -> Int {
        self.monotone("A.max(B)", b, i128::max)
    }

    pub fn clamp(self, low: i64, high: i64) -> Int {
        let text = format!("{self}.clamp({low}, {high})");
        self.max(low).min(high).spelt(text)
    }

    pub fn negated(self) -> Int {
        let text = format!("(-{self})");
        self.times(-1).spelt(text)
    }

    pub fn abs(self) -> Int {
        let bounds = [self.low.max(-self.high).max(0), self.high.max(-self.low)];
        Int::new(format!("{self}.abs()"), bounds, move |state| {
            self.at(state).abs()
        })
    }

    pub fn is(self, relation: &'static str, b: impl Into<Int>) -> Bool {
        let b = b.into();
        Term::new(format!("({self} {relation} {b})"), move |state| {
            let (a, b) = (self.at(state), b.at(state));
            (relation.contains('<') && a < b)
                || (relation.contains('>') && a > b)
                || (relation.contains('=') && (a == b) != relation.contains('!'))
        })
    }
}

impl From<i64> for Int {
    fn from(value: i64) -> Int {
        let text = match value {
            i64::MIN => "i64::MIN".into(),
            i64::MAX => "i64::MAX".into(),
            0.. => value.to_string(),
            _ => format!("({value})"),
        };
        Int::new(text, [value; 2], move |_| value)
    }
}

impl fmt::Display for Int {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.term.fmt(f)
    }
}
