//! Reverse-mode differentiation over intervals, by the textbook's rules. A gradient is computed on
//! the tape too, so it has an error bound of its own and can be differentiated again.

use std::f64::consts::{FRAC_2_SQRT_PI, LN_2, LN_10};

use opforge_codegen::DType;

use super::{Arithmetic, Function, Interval, Relation, round};

pub type Id = usize;

const ONE: Interval = Interval::exactly(1.0);

/// The factors of a gradient's term have no written order, and one order leaves the type's range a
/// little sooner than another. So a gradient is held to this much less range at either end.
const HEADROOM: f64 = 1024.0;

#[derive(Clone)]
enum Origin {
    Constant,
    Input,
    /// Rounding errors decide what it was computed from.
    Doubt,
    /// Piecewise linear in each operand, with this slope.
    Linear(Vec<(Id, Interval)>),
    Product(Id, Id),
    Quotient(Id, Id),
    Power(Id, Id),
    Function(Function, Id),
}

pub struct Tape {
    pub arithmetic: Arithmetic,
    values: Vec<Interval>,
    origins: Vec<Origin>,
}

impl Tape {
    pub fn new(arithmetic: Arithmetic) -> Tape {
        Tape {
            arithmetic,
            values: Vec::new(),
            origins: Vec::new(),
        }
    }

    pub fn value(&self, id: Id) -> Interval {
        self.values[id]
    }

    fn push(&mut self, value: Interval, origin: Origin) -> Id {
        self.values.push(value);
        self.origins.push(origin);
        self.values.len() - 1
    }

    pub fn input(&mut self, value: f64) -> Id {
        self.push(Interval::exactly(value), Origin::Input)
    }

    pub fn doubt(&mut self) -> Id {
        self.push(Interval::UNKNOWN, Origin::Doubt)
    }

    pub fn constant(&mut self, value: Interval) -> Id {
        self.push(value, Origin::Constant)
    }

    pub fn literal(&mut self, value: f64) -> Id {
        self.constant(Interval::exactly(round(self.arithmetic.dtype, value)))
    }

    /// A cotangent passes through a store unrounded.
    pub fn store(&mut self, dtype: DType, x: Id) -> Id {
        self.push(self.values[x].stored(dtype), Origin::Linear(vec![(x, ONE)]))
    }

    pub fn negate(&mut self, x: Id) -> Id {
        let origin = Origin::Linear(vec![(x, ONE.negated())]);
        self.push(self.values[x].negated(), origin)
    }

    pub fn add(&mut self, a: Id, b: Id) -> Id {
        let value = self.arithmetic.add(self.values[a], self.values[b]);
        self.push(value, Origin::Linear(vec![(a, ONE), (b, ONE)]))
    }

    pub fn subtract(&mut self, a: Id, b: Id) -> Id {
        let negated = self.negate(b);
        self.add(a, negated)
    }

    pub fn multiply(&mut self, a: Id, b: Id) -> Id {
        let value = self.arithmetic.multiply(self.values[a], self.values[b]);
        self.push(value, Origin::Product(a, b))
    }

    pub fn divide(&mut self, a: Id, b: Id) -> Id {
        let value = self.arithmetic.divide(self.values[a], self.values[b]);
        self.push(value, Origin::Quotient(a, b))
    }

    pub fn power(&mut self, a: Id, b: Id) -> Id {
        let value = self.arithmetic.power(self.values[a], self.values[b]);
        self.push(value, Origin::Power(a, b))
    }

    pub fn apply(&mut self, function: Function, x: Id) -> Id {
        let value = self.arithmetic.apply(function, self.values[x]);
        self.push(value, Origin::Function(function, x))
    }

    pub fn sum(&mut self, terms: &[Id]) -> Id {
        let value = self.arithmetic.sum(terms.iter().map(|&id| self.values[id]));
        let slopes = terms.iter().map(|&id| (id, ONE)).collect();
        self.push(value, Origin::Linear(slopes))
    }

    pub fn abs(&mut self, x: Id) -> Id {
        let value = self.values[x];
        let slopes = match value {
            _ if value.is_zero() => Vec::new(),
            _ if value.is_nan() || value.is_unknown() => vec![(x, Interval::UNKNOWN)],
            _ if value.holds_zero() => vec![(x, Interval::new(-1.0, 1.0))],
            _ => vec![(x, Interval::exactly(value.low.signum()))],
        };
        let size = value.max(value.negated()).max(Interval::exactly(0.0));
        self.push(size, Origin::Linear(slopes))
    }

    /// The places of the terms that may be the first of the greatest.
    pub fn winners(&self, terms: &[Id]) -> Vec<usize> {
        let value = |place: usize| self.values[terms[place]];
        let places = 0..terms.len();
        if places.clone().any(|place| value(place).is_unknown()) {
            return places.collect();
        }
        if let Some(place) = places.clone().find(|&place| value(place).is_nan()) {
            return vec![place];
        }
        let surest = |best, next| {
            if value(next).low > value(best).low {
                next
            } else {
                best
            }
        };
        let Some(best) = places.clone().reduce(surest) else {
            return Vec::new();
        };
        let may_win = |&place: &usize| match place <= best {
            true => value(place).high >= value(best).low,
            false => value(place).high > value(best).low,
        };
        places.filter(may_win).collect()
    }

    /// The reduction, whose gradient goes all to its winner.
    pub fn greatest(&mut self, terms: &[Id]) -> Id {
        let values = terms.iter().map(|&id| self.values[id]);
        let value = values.fold(Interval::exactly(f64::NEG_INFINITY), Interval::max);
        let winners = self.winners(terms);
        let share = Interval::new(f64::from(winners.len() == 1), 1.0);
        let slopes = winners.iter().map(|&place| (terms[place], share));
        self.push(value, Origin::Linear(slopes.collect()))
    }

    /// The method, whose gradient is shared at a tie.
    pub fn max(&mut self, a: Id, b: Id) -> Id {
        let (x, y) = (self.values[a], self.values[b]);
        let both = |slope| vec![(a, slope), (b, slope)];
        let slopes = match x.is(Relation::Equal, y) {
            _ if x.is_nan() || y.is_nan() => both(Interval::UNKNOWN),
            Some(false) => vec![(if x.low > y.low { a } else { b }, ONE)],
            Some(true) => both(Interval::exactly(0.5)),
            None => both(Interval::new(0.0, 1.0)),
        };
        self.push(x.max(y), Origin::Linear(slopes))
    }

    pub fn min(&mut self, a: Id, b: Id) -> Id {
        let (a, b) = (self.negate(a), self.negate(b));
        let greater = self.max(a, b);
        self.negate(greater)
    }

    /// The gradient at each of `wanted`, given pairs of a result and its cotangent.
    pub fn gradient(&mut self, seeds: &[(Id, Id)], wanted: &[Id]) -> Vec<Id> {
        let forward = self.arithmetic;
        self.arithmetic = forward.narrowed(HEADROOM);
        let mut shares = vec![Vec::new(); self.values.len()];
        for &(result, cotangent) in seeds {
            shares[result].push(cotangent);
        }
        let mut in_doubt = false;
        let last_wanted = wanted.iter().copied().max().unwrap();
        for id in (0..shares.len()).rev() {
            let is_wanted = id <= last_wanted && wanted.binary_search(&id).is_ok();
            if shares[id].is_empty() || is_wanted {
                continue;
            }
            let adjoint = match (&self.origins[id], &shares[id][..]) {
                (Origin::Constant | Origin::Input, _) => continue,
                (Origin::Doubt, _) => {
                    in_doubt = true;
                    break;
                }
                (_, &[only]) => only,
                (_, several) => self.sum(several),
            };
            self.pass_on(id, adjoint, &mut |operand, share| {
                shares[operand].push(share)
            });
        }
        let total = |&id: &Id| match self.sum(&shares[id]) {
            _ if in_doubt => self.doubt(),
            total => self.finite(total),
        };
        let gradients = wanted.iter().map(total).collect();
        self.arithmetic = forward;
        gradients
    }

    /// Which of NaN and the infinities a gradient gives depends on the order of its operations.
    fn finite(&mut self, id: Id) -> Id {
        if !self.values[id].is_finite() {
            self.values[id] = Interval::UNKNOWN;
        }
        id
    }

    fn pass_on(&mut self, y: Id, adjoint: Id, give: &mut dyn FnMut(Id, Id)) {
        match self.origins[y].clone() {
            Origin::Constant | Origin::Input | Origin::Doubt => {}
            Origin::Linear(slopes) => {
                for (x, slope) in slopes {
                    if slope == ONE {
                        give(x, adjoint);
                    } else {
                        let slope = self.constant(slope);
                        give(x, self.multiply(adjoint, slope));
                    }
                }
            }
            Origin::Product(a, b) => {
                give(a, self.multiply(adjoint, b));
                give(b, self.multiply(adjoint, a));
            }
            Origin::Quotient(a, b) => {
                give(a, self.divide(adjoint, b));
                let (slope, negated) = (self.divide(y, b), self.negate(adjoint));
                give(b, self.multiply(negated, slope));
            }
            Origin::Power(a, b) => {
                if !self.values[b].is_zero() {
                    let one = self.literal(1.0);
                    let lowered = self.subtract(b, one);
                    let power = self.power(a, lowered);
                    let slope = self.multiply(b, power);
                    give(a, self.multiply(adjoint, slope));
                }
                let logarithm = self.apply(Function::Ln, a);
                let slope = self.multiply(y, logarithm);
                give(b, self.multiply(adjoint, slope));
            }
            Origin::Function(function, x) => give(x, self.through(function, x, y, adjoint)),
        }
    }

    /// The adjoint of `x`, where `y = function(x)`.
    fn through(&mut self, function: Function, x: Id, y: Id, adjoint: Id) -> Id {
        let one = self.literal(1.0);
        let slope = match function {
            Function::Sqrt => {
                let twice = self.add(y, y);
                return self.divide(adjoint, twice);
            }
            Function::Ln => return self.divide(adjoint, x),
            Function::Ln1p => {
                let argument = self.add(one, x);
                return self.divide(adjoint, argument);
            }
            Function::Log2 | Function::Log10 => {
                let of_base = self.literal(if function == Function::Log2 {
                    LN_2
                } else {
                    LN_10
                });
                let scaled = self.multiply(x, of_base);
                return self.divide(adjoint, scaled);
            }
            Function::Asin | Function::Acos => {
                let square = self.multiply(x, x);
                let rest = self.subtract(one, square);
                let root = self.apply(Function::Sqrt, rest);
                let divisor = if function == Function::Asin {
                    root
                } else {
                    self.negate(root)
                };
                return self.divide(adjoint, divisor);
            }
            Function::Atan => {
                let square = self.multiply(x, x);
                let divisor = self.add(one, square);
                return self.divide(adjoint, divisor);
            }
            Function::Tan => {
                let square = self.multiply(y, y);
                self.add(one, square)
            }
            Function::Sinh => self.apply(Function::Cosh, x),
            Function::Cosh => self.apply(Function::Sinh, x),
            Function::Exp => y,
            Function::ExpM1 => self.apply(Function::Exp, x),
            Function::Sin => self.apply(Function::Cos, x),
            Function::Cos => {
                let sine = self.apply(Function::Sin, x);
                self.negate(sine)
            }
            Function::Tanh => {
                let square = self.multiply(y, y);
                self.subtract(one, square)
            }
            Function::Sigmoid => {
                let complement = self.subtract(one, y);
                self.multiply(y, complement)
            }
            Function::Erf => {
                let square = self.multiply(x, x);
                let exponent = self.negate(square);
                let (bell, scale) = (
                    self.apply(Function::Exp, exponent),
                    self.literal(FRAC_2_SQRT_PI),
                );
                self.multiply(scale, bell)
            }
        };
        self.multiply(adjoint, slope)
    }
}
