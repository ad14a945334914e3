//! Indices, other integers, and conditions.

use opforge_codegen::DType;

use super::reals::literal;
use super::{INTEGERS, Place, Tensor, Writer, list};
use crate::random::reference::{Bool, Elements, Int, Real, Relation, State, Term, limits, wrap};

const ANY: [i64; 2] = [i64::MIN, i64::MAX];
const RELATIONS: [&str; 6] = ["<", "<=", ">", ">=", "==", "!="];

const REFLECT: &str =
    "#[op] fn reflect(i: i64, len: i64) -> i64 { len - 1 - (len - 1 - i.abs()).abs() }";

/// The row-major place of an index, if it is in range.
pub fn position(state: &mut State, shape: &[Int], index: &[Int]) -> Option<usize> {
    let mut place = 0;
    for (size, at) in shape.iter().zip(index) {
        let at = at.at(state);
        if at < 0 || at >= size.low {
            return None;
        }
        place = place * size.low + at;
    }
    Some(place as usize)
}

fn read(tensor: &Tensor, index: Vec<Int>, outside: i64) -> Int {
    let is_inside = (index.iter().zip(&tensor.shape)).all(|(at, size)| at.is_within(size.low));
    let (name, indices) = (&tensor.name, list(&index));
    let text = match is_inside {
        true => format!("{name}[[{indices}]]"),
        false => format!("{name}.get([{indices}]).unwrap_or({outside})"),
    };
    let ([low, high], tensor) = (tensor.bounds, tensor.clone());
    Int::new(text, [low.min(outside), high.max(outside)], move |state| {
        let place = position(state, &tensor.shape, &index);
        let element = match (place, &state.tensors[tensor.slot]) {
            (Some(place), Elements::Ints(ints)) => ints[place],
            _ => Some(outside),
        };
        state
            .decided(element)
            .clamp(low.min(outside), high.max(outside))
    })
}

pub fn cast(value: Int, dtype: DType) -> Int {
    Int::new(
        format!("({value} as {dtype})"),
        limits(dtype),
        move |state| wrap(dtype, value.at(state)),
    )
}

fn truncated(value: Real) -> Int {
    Int::new(format!("({value} as i64)"), ANY, move |state| {
        let id = value.at(state);
        let value = state.tape.value(id);
        let (low, high) = (value.low as i64, value.high as i64);
        state.decided((low == high).then_some(low))
    })
}

pub fn compare(a: Real, relation: &'static str, b: Real) -> Bool {
    Term::new(format!("({a} {relation} {b})"), move |state| {
        let (a, b) = (a.at(state), b.at(state));
        let (a, b) = (state.tape.value(a), state.tape.value(b));
        let is_ordered = !a.is_nan() && !b.is_nan();
        state.decided(match relation {
            "<" => a.is(Relation::Less, b),
            ">" => b.is(Relation::Less, a),
            "<=" => b.is(Relation::Less, a).map(|more| is_ordered && !more),
            ">=" => a.is(Relation::Less, b).map(|less| is_ordered && !less),
            _ => a
                .is(Relation::Equal, b)
                .map(|equal| equal == (relation == "==")),
        })
    })
}

pub fn joined(a: Bool, connective: &'static str, b: Bool) -> Bool {
    Term::new(
        format!("({a} {connective} {b})"),
        move |state| match connective {
            "&&" | "&" => a.at(state) && b.at(state),
            "||" | "|" => a.at(state) || b.at(state),
            "==" => a.at(state) == b.at(state),
            _ => a.at(state) != b.at(state),
        },
    )
}

impl Writer<'_> {
    pub fn var(&mut self, place: &Place) -> Int {
        match place.vars.is_empty() {
            true => 0.into(),
            false => self.rng.pick(&place.vars).0,
        }
    }

    /// A literal, or an argument.
    pub fn small(&mut self, low: i64, high: i64) -> Int {
        let value = self.rng.int(low, high);
        let ty = if low < 0 { "i64" } else { "usize" };
        let text = match self.rng.int(0, 19) {
            0 => self.parameter(ty, Some(value)),
            1 => {
                let name = self.parameter(ty, Some(value));
                self.dynamic.push(name.clone());
                name
            }
            2 => self.parameter(&format!("[{ty}; 2]"), Some(format!("7,{value}"))) + "[1]",
            3 => self.parameter("Option<i64>", None::<i64>) + &format!(".unwrap_or({value})"),
            _ => return value.into(),
        };
        Int::from(value).spelt(text)
    }

    pub fn affine(&mut self, place: &Place) -> Int {
        let (mut vars, mut terms) = (place.ints(), Vec::new());
        for _ in 0..vars.len().min(self.rng.pick(&[1, 2, 2, 3])) {
            let var = vars.remove(self.rng.int(0, vars.len() as i64 - 1) as usize);
            let factor = self.rng.pick(&[1, 1, 1, 1, 2, 2, 3, 4, -1, -2]);
            terms.push(if factor == 1 { var } else { var.times(factor) });
        }
        let sum = terms.into_iter().reduce(Int::plus).unwrap_or(0.into());
        // Most start near zero, where a tensor does.
        let start = -sum.low;
        sum.plus(self.small(start - 2, start + 1))
    }

    /// An element of `ids`.
    pub fn id(&mut self, index: Int, outside: i64) -> Int {
        read(&self.tensors[2], vec![index], outside)
    }

    fn element(&mut self, slot: usize, place: &Place) -> Int {
        let tensor = self.tensors[slot].clone();
        let index = self.indices(place, &tensor.shape);
        read(&tensor, index, 1)
    }

    /// An index for each axis. As in real ops, most of the tensor is read and most variables matter.
    pub fn indices(&mut self, place: &Place, shape: &[Int]) -> Vec<Int> {
        // Each axis's index so far, and about how many values it takes.
        let mut axes = vec![(Int::from(0), 1); shape.len()];
        let mut vars = place.vars.clone();
        vars.sort_by_key(|var| var.1);
        for (var, count) in vars.into_iter().rev() {
            let room = |&axis: &usize| shape[axis].low / axes[axis].1;
            let exact = (0..shape.len()).rfind(|axis| room(axis) == count);
            let axis = exact.or((0..shape.len()).max_by_key(room)).unwrap();
            let (has_room, (inner, taken)) = (room(&axis) > 1, axes[axis].clone());
            axes[axis] = match self.rng.int(0, 3) {
                _ if taken == 1 => (var, count),
                0 => (inner.times(2).plus(var), count + 2 * taken),
                _ if has_room => (inner.times(count).plus(var), count * taken),
                1 => (inner, taken),
                _ => (var.plus(inner), count + taken),
            };
        }
        let bent = |(own, size): ((Int, i64), &Int)| {
            let near = match own.1 {
                1 if size.low > 1 && !place.vars.is_empty() => {
                    place.seeing(vec![self.rng.pick(&place.vars)])
                }
                _ => place.seeing(vec![own]),
            };
            let index = match self.rng.int(0, 9) {
                0..=4 => self.var(&near),
                5 => self.affine(&near),
                6 | 7 => self.index(&near, size.low, 1),
                8 => self.index(&near, size.low, 2),
                _ => self.index(place, size.low, 1),
            };
            self.mostly_within(index, size)
        };
        axes.into_iter().zip(shape).map(bent).collect()
    }

    /// Leaves an index that only overhangs, as a padded window does.
    pub fn mostly_within(&mut self, index: Int, size: &Int) -> Int {
        let inside = i128::from(index.high.min(size.low - 1)) - i128::from(index.low.max(0)) + 1;
        let span = i128::from(index.high) - i128::from(index.low) + 1;
        match 4 * inside >= 3 * span {
            true => index,
            false => self.within(index, size),
        }
    }

    pub fn within(&mut self, index: Int, size: &Int) -> Int {
        if index.is_within(size.low) {
            return index;
        }
        let span = index.high.saturating_sub(index.low);
        match self.rng.int(0, 3) {
            0 if span <= 2 * size.low && index.low.abs() <= size.low => {
                index.clamp(0, size.low - 1)
            }
            1 if span < 1 << 20 => {
                let start = index.low;
                index.minus(start).over(span / size.low + 1)
            }
            _ => index.modulo(size.clone()),
        }
    }

    /// A small integer, for an axis of about `size`.
    pub fn index(&mut self, place: &Place, size: i64, depth: i64) -> Int {
        if depth == 0 {
            return match self.rng.one_in(2) {
                true => self.var(place),
                false => self.affine(place),
            };
        }
        let (inner, n) = (self.index(place, size, depth - 1), self.rng.int(2, 5));
        match self.rng.int(0, 20) {
            0 => inner.over(self.small(2, 5)),
            1 => inner.times(n).over(self.rng.int(2, 7)),
            2 => inner.modulo(self.small(2, 5)),
            3 => inner.minus(n).clamp(0, size - 1),
            4 => {
                self.items.insert(REFLECT);
                let text = format!("reflect({inner} - {n}, {size})");
                let from_end = Int::from(size - 1).minus(inner.minus(n).abs()).abs();
                Int::from(size - 1).minus(from_end).spelt(text)
            }
            5 => Int::choose(inner.clone().is("<", n), inner, self.affine(place)),
            6 => {
                // Neither scale brings a small odd number of halves near a whole number.
                let scale = self.rng.pick(&[0.5, 0.25, 0.375, 1.75]);
                let text = format!("((({inner} as real + 0.5) * {scale} - 0.5).floor() as i64)");
                let source = move |at: i64| ((at as f64 + 0.5) * scale - 0.5).floor() as i64;
                let bounds = inner.bounds().map(source);
                let tap = place.vars.last().map_or(0.into(), |var| var.0.clone());
                let tap = self.rng.pick(&[tap, 0.into()]);
                Int::new(text, bounds, move |state| source(inner.at(state))).plus(tap)
            }
            7 => inner.clone().times(inner).modulo(size),
            8 | 9 => {
                let size = self.tensors[2].shape[0].clone();
                let inner = self.mostly_within(inner, &size);
                self.id(inner, 0)
            }
            10 => self.id(inner, 1).plus(self.affine(place)),
            11 => inner.over_rounding_up(self.rng.pick(&[n, -n])),
            12 => {
                let text =
                    format!("({{ let (q, r) = split({inner}.abs(), [_, {n}]); q + 2 * r }})");
                let whole = inner.abs();
                whole
                    .clone()
                    .over(n)
                    .plus(whole.modulo(n).times(2))
                    .spelt(text)
            }
            13 => inner.over(n).modulo(self.rng.int(2, 4)),
            14 => self.integer(place, 2).modulo(size),
            15 => self.place_of_extremum(place),
            16 => inner.modulo(n * self.rng.int(2, 3)).over(n),
            17 => inner.negated().over(self.rng.pick(&[n, -n])),
            18 => inner.min(self.affine(place)).max(self.rng.int(-1, 1)),
            _ => self.affine(place),
        }
    }

    /// An integer of any size.
    pub fn integer(&mut self, place: &Place, depth: i64) -> Int {
        if depth == 0 {
            let tensors = self
                .tensors
                .iter()
                .filter(|tensor| !tensor.dtype.is_float());
            let newest = tensors.map(|tensor| tensor.slot).next_back().unwrap();
            return match self.rng.int(0, 3) {
                0 => self.affine(place),
                1 => self.element(3, place),
                _ => self.element(newest, place),
            };
        }
        let a = self.integer(place, depth - 1);
        let b = self.integer(place, 0);
        let constant = self
            .rng
            .pick(&[3, 7, 16, 641, 1 << 31, (1 << 32) + 1, -2, -5]);
        let shift = self.rng.pick(&[1, 5, 31, 32, 63]);
        let divisor = match self.rng.int(0, 3) {
            0 => b.clone().modulo(5).plus(1),
            1 => b.clone().modulo(-5).minus(2),
            _ => constant.into(),
        };
        match self.rng.int(0, 18) {
            0 => a.with("A.wrapping_add(B)", b, ANY, |a, b| a + b),
            1 => a.with("A.wrapping_mul(B)", b, ANY, |a, b| a * b),
            2 => a.with("(A & B)", b, ANY, |a, b| a & b),
            3 => a.with("(A | B)", b, ANY, |a, b| a | b),
            4 => a.with("(!A ^ B)", b, ANY, |a, b| !a ^ b),
            5 => a.with(
                "(A << B)",
                self.rng.pick(&[shift.min(32).into(), b.modulo(64)]),
                ANY,
                |a, b| a << b,
            ),
            6 => a.shifted_right(self.rng.pick(&[shift.min(32).into(), b.modulo(shift + 1)])),
            7 => a.over(divisor),
            8 => a.modulo(divisor),
            9 => a.over_rounding_up(divisor),
            10 => a
                .min(self.rng.pick(&[b.clone(), i64::MAX.into()]))
                .max(self.rng.pick(&[b.shifted_right(1), i64::MIN.into()])),
            11 | 12 => cast(a, self.rng.pick(&INTEGERS[..6])),
            13 => cast(a, DType::I32)
                .times(cast(b, DType::I32))
                .minus(constant)
                .abs(),
            14 => {
                let bounds = [-(1 << 49), 1 << 49];
                cast(a, DType::I8).with("A.pow(B)", b.modulo(8), bounds, |a, b| a.pow(b as u32))
            }
            15 => {
                let scale = literal(self.rng.pick(&[8.0, 8.0, 2_f64.powi(64)]));
                truncated(self.read(place).times(scale))
            }
            16 => Int::choose(self.condition(place, 0), a, b),
            17 => {
                let holds = self.condition(place, 0);
                let bit = Int::new(format!("({holds} as i64)"), [0, 1], move |state| {
                    holds.at(state).into()
                });
                a.times(bit)
            }
            _ => self.integer_reduction(place, depth),
        }
    }

    /// One that holds at some points and not at others, as a rule.
    pub fn condition(&mut self, place: &Place, depth: i64) -> Bool {
        let (index, n) = (self.affine(place), self.rng.int(2, 4));
        let (relation, order) = (self.rng.pick(&RELATIONS), self.rng.pick(&RELATIONS[..4]));
        match self.rng.int(0, 7 + 4 * depth) {
            0 => index
                .modulo(n)
                .is(self.rng.pick(&RELATIONS[4..]), self.rng.int(0, 1)),
            1 => index.is(order, self.affine(place)),
            2 => {
                let middle = self.rng.int(index.low, index.high);
                index.is(order, middle)
            }
            3 => {
                let middle = (index.low + index.high) / 2 / n;
                index.over(n).is(relation, middle)
            }
            4 => self.element(2, place).is(relation, n),
            5 => compare(
                self.read(place),
                order,
                literal(self.rng.pick(&[0.0, 0.25])),
            ),
            6 => compare(self.read(place), relation, self.read(place)),
            7 => self
                .element(3, place)
                .is(order, self.rng.pick(&[1, 100, 1 << 31])),
            8 => self.setting(),
            9 => {
                let inner = self.condition(place, depth - 1);
                Term::new(format!("(!{inner})"), move |state| !inner.at(state))
            }
            _ => {
                let connective = self
                    .rng
                    .pick(&["&&", "&&", "||", "||", "&", "|", "^", "=="]);
                joined(
                    self.condition(place, depth - 1),
                    connective,
                    self.condition(place, 0),
                )
            }
        }
    }
}
