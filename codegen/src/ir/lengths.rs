//! Sizes that are known only at launch.
//!
//! A program is made for a [`Class`] of lengths. Extents and shapes are constants that have room for
//! the longest, and the lengths themselves are expressions, which stand in counts and conditions.
//! Beyond its lengths an input reads as 0, and any other tensor holds values that nothing may use.

use super::{Comparison, Graph, Id, IntOp, Interval, Node, TensorId, Value, Var, gcd};

/// Lengths from 2 up to this share a class. Longer ones have one class for its multiples.
pub const ALIGNMENT: i64 = 16;

/// The lengths that share a program: the multiples of `multiple` in `range`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Class {
    pub range: Interval,
    pub multiple: i64,
}

impl Class {
    /// A value that no tensor's axis could have, or that makes it trivial, is a class by itself.
    pub fn of(length: i64) -> Class {
        let (low, high, multiple) = match length {
            2..=ALIGNMENT => (2, ALIGNMENT, 1),
            17..0x1_0000_0000_0000 => {
                let high = (length as u64).next_power_of_two() as i64;
                match length % ALIGNMENT {
                    0 => (high / 2 + ALIGNMENT, high, ALIGNMENT),
                    _ => (high / 2 + 1, high, 1),
                }
            }
            _ => (length, length, 1),
        };
        let range = Interval::new(low, high);
        Class { range, multiple }
    }
}

/// How much of one of a call's integers or sizes a program holds, and so a cache's key must.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Held {
    Value,
    /// The class of its quotient by this.
    Class(i64),
    Nothing,
}

/// What binding made of the names in `dynamic(..)`.
#[derive(Clone, Debug, Default, Hash)]
pub struct Dynamic {
    /// For each integer argument, and then each axis of each input.
    pub held: Vec<Held>,
    /// The sizes and integers that have a class.
    pub lengths: Vec<(String, Id)>,
    /// Those that had to be baked in.
    pub baked: Vec<String>,
}

/// An axis, or one part of an axis that is a product. Each part has its whole capacity in the
/// axis's index, so that an index by parts stays affine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Length {
    pub capacity: i64,
    pub value: Id,
}

impl Graph {
    /// Whether this is one integer for the whole launch, which follows from its lengths.
    pub fn is_length(&self, id: Id) -> bool {
        self.has_lengths(id) && self.is_known_at_launch(id) && self.free_vars(id).is_empty()
    }

    /// Whether [`Graph::evaluate`] can give the value from the launch's integers alone.
    pub fn is_known_on_host(&self, id: Id) -> bool {
        use Node::{External, Fold, Load, RealArg};
        let is_opaque = |id: Id| {
            matches!(
                self.node(id),
                Load(..) | Fold(..) | RealArg(_) | External(_)
            )
        };
        self.free_vars(id).is_empty() && !self.reachable(&[id]).into_iter().any(is_opaque)
    }

    /// The integer at `position`, given that it is a multiple of `multiple` within `range`.
    pub fn multiple_arg(&mut self, position: u32, range: Interval, multiple: i64) -> Id {
        if range.low == range.high {
            return self.int(range.low);
        }
        let given = self.length_arg(position, range);
        let steps = self.div_by(given, multiple);
        self.scale(steps, multiple)
    }

    /// The room for a size. That for a length is rounded up, so that tiles divide it.
    pub fn length(&self, value: Id) -> Length {
        let capacity = match self.range(value).high {
            most @ ALIGNMENT..0x1000_0000_0000_0000 if self.has_lengths(value) => {
                let step = ALIGNMENT.max((1 << most.ilog2()) / 16);
                (most + step - 1) / step * step
            }
            most => most.max(0),
        };
        Length { capacity, value }
    }

    /// The parts of an axis. One of constant size has one.
    pub fn parts(&mut self, tensor: TensorId, axis: usize) -> Vec<Length> {
        match self.tensor(tensor).parts(axis) {
            [] => {
                let size = self.int(self.tensor(tensor).shape[axis]);
                vec![self.length(size)]
            }
            parts => parts.to_vec(),
        }
    }

    /// The size of an axis at launch.
    pub fn size(&mut self, tensor: TensorId, axis: usize) -> Id {
        let parts = self.parts(tensor, axis);
        self.product(&parts.iter().map(|part| part.value).collect::<Vec<_>>())
    }

    /// The product of some sizes. That of constants saturates.
    pub fn product(&mut self, sizes: &[Id]) -> Id {
        let fixed = sizes.iter().filter_map(|&size| self.as_int(size));
        let mut all = self.int(fixed.fold(1, i64::saturating_mul));
        let mut sizes = sizes.to_vec();
        sizes.sort_unstable();
        for size in sizes {
            if self.as_int(size).is_none() {
                all = self.times(all, size);
            }
        }
        all
    }

    /// `a × b` multiplied out, which shows what divides it and lets neighbours share its terms.
    pub fn times(&mut self, a: Id, b: Id) -> Id {
        if self.as_int(a).or(self.as_int(b)).is_some() {
            return self.mul(a, b);
        }
        let (left, right) = (self.as_linear(a), self.as_linear(b));
        let one = self.int(1);
        let mut terms = Vec::new();
        for &(x, j) in left.terms.iter().chain(&[(one, left.constant)]) {
            for &(y, k) in right.terms.iter().chain(&[(one, right.constant)]) {
                terms.push((self.mul(x.min(y), x.max(y)), j.wrapping_mul(k)));
            }
        }
        let exact = self.exact_linear(&terms, 0);
        exact.unwrap_or_else(|| self.mul(a, b))
    }

    /// The greatest divisor of [`ALIGNMENT`] that is known to divide an integer.
    pub fn known_multiple(&self, id: Id) -> i64 {
        let sum = self.as_linear(id);
        let coefficients = sum.terms.iter().map(|&(_, coefficient)| coefficient);
        coefficients.fold(gcd(ALIGNMENT, sum.constant), gcd)
    }

    /// As [`Graph::flatten`], in a box whose sizes may be lengths.
    pub fn flatten_by(&mut self, parts: &[Id], sizes: &[Id]) -> Id {
        if let Some(fixed) = self.fixed_after_first(sizes) {
            return self.flatten(parts, &fixed);
        }
        let mut terms = Vec::new();
        for (at, &part) in parts.iter().enumerate() {
            let stride = self.product(&sizes[at + 1..]);
            terms.push((self.times(part, stride), 1));
        }
        self.linear(&terms, 0)
    }

    /// As [`Graph::unflatten`], likewise.
    pub fn unflatten_by(&mut self, position: Id, sizes: &[Id]) -> Vec<Id> {
        let mut parts = vec![position; sizes.len()];
        for at in (1..sizes.len()).rev() {
            parts[at] = self.int_op(IntOp::Mod, parts[0], sizes[at]);
            parts[0] = self.int_op(IntOp::Div, parts[0], sizes[at]);
        }
        parts
    }

    /// The sizes, if no stride in their box is a length.
    fn fixed_after_first(&self, sizes: &[Id]) -> Option<Vec<i64>> {
        let later = sizes.iter().skip(1).map(|&size| self.as_int(size));
        sizes
            .first()
            .map(|_| Some(1))
            .into_iter()
            .chain(later)
            .collect()
    }

    /// The index along an axis of the element that is at `parts` in a box of `sizes`.
    pub fn index_of(&mut self, stored: &[Length], parts: &[Id], sizes: &[Id]) -> Id {
        let (capacities, values) = unzip(stored);
        if self.fixed_after_first(&values).is_some() {
            return self.flatten_by(parts, sizes);
        }
        let mut parts = parts.to_vec();
        if values != sizes {
            let position = self.flatten_by(&parts, sizes);
            parts = self.unflatten_by(position, &values);
        }
        self.flatten(&parts, &capacities)
    }

    /// How many elements of an axis come before the index `at`, in a caller's tensor.
    pub fn rank_of(&mut self, stored: &[Length], at: Id) -> Id {
        let (capacities, values) = unzip(stored);
        if self.fixed_after_first(&values).is_some() {
            return at;
        }
        let parts = self.unflatten(at, &capacities);
        self.flatten_by(&parts, &values)
    }

    /// `0 <= at < size`.
    pub fn in_length(&mut self, at: Id, size: Id) -> Id {
        let ends = [
            self.at_least(at, 0),
            self.compare(Comparison::Less, at, size),
        ];
        self.all(ends)
    }

    /// Whether an index that is within the tensor's shape is within its lengths too, once they are
    /// rounded up to a multiple of `granule`.
    pub fn within_lengths(&mut self, tensor: TensorId, index: &[Id], granule: i64) -> Id {
        let mut conditions = Vec::new();
        for (axis, &at) in index.iter().enumerate() {
            let (capacities, values) = unzip(self.tensor(tensor).parts(axis));
            for (at, length) in self.unflatten(at, &capacities).into_iter().zip(values) {
                if self.as_int(length).is_none() {
                    let raised = self.offset(length, granule - 1);
                    let granules = self.div_by(raised, granule);
                    let end = self.scale(granules, granule);
                    conditions.push(self.compare(Comparison::Less, at, end));
                }
            }
        }
        self.all(conditions)
    }

    /// What the bounds by lengths in `condition` ask of the variables that `keep` accepts, whatever
    /// the others are.
    pub fn implied_by_lengths(&mut self, condition: Id, keep: &dyn Fn(Var) -> bool) -> Id {
        let mut implied = Vec::new();
        for part in self.conjuncts(condition) {
            if !self.has_lengths(part) || !self.is_known_at_launch(part) {
                continue;
            }
            for slack in self.slacks(part) {
                let mut sum = self.as_linear(slack);
                for (term, coefficient) in &mut sum.terms {
                    if !self.free_vars(*term).iter().all(|&var| keep(var)) {
                        let Interval { low, high } = self.range(*term);
                        *term = self.int(if *coefficient > 0 { high } else { low });
                    }
                }
                let most = self.exact_linear(&sum.terms, sum.constant);
                implied.extend(most.map(|most| self.at_least(most, 0)));
            }
        }
        self.all(implied)
    }

    /// Integers that are not negative where the condition holds, if it bounds one.
    pub fn slacks(&mut self, condition: Id) -> Vec<Id> {
        let Some((x, allowed)) = self.as_bound(condition) else {
            return Vec::new();
        };
        let ends = [(1, allowed.low, i64::MIN), (-1, allowed.high, i64::MAX)];
        let closed = ends.into_iter().filter(|&(_, end, open)| end != open);
        let slack = |(sign, end, _): (i64, i64, i64)| {
            self.exact_linear(&[(x, sign)], end.checked_mul(-sign)?)
        };
        closed.filter_map(slack).collect()
    }

    /// A count of `var`'s values beyond which the lengths make `condition` false, in terms of the
    /// variables that `keep` accepts. `None` if they never do.
    pub fn limit(&mut self, condition: Id, var: Var, keep: &dyn Fn(Var) -> bool) -> Option<Id> {
        if !self.has_lengths(condition) || self.extent(var) < 2 {
            return None;
        }
        let implied = self.implied_by_lengths(condition, &|other| other == var || keep(other));
        let (term, mut least) = (self.var(var), None);
        for part in self.conjuncts(implied) {
            for slack in self.slacks(part) {
                // rest - step × var >= 0
                let step = -self.as_linear(slack).coefficient(term);
                let rest = self.exact_linear(&[(slack, 1), (term, step)], 0);
                if let Some(rest) = rest.filter(|&rest| step > 0 && !self.mentions(rest, var)) {
                    let last = self.div_by(rest, step);
                    let count = self.offset(last, 1);
                    least =
                        Some(least.map_or(count, |other| self.int_op(IntOp::Min, count, other)));
                }
            }
        }
        least.map(|count| self.clamp(count, 0, self.extent(var)))
    }

    /// The place within the tensor's shape of each element that it has at a launch, in row-major order.
    pub fn places(&self, tensor: TensorId, ints: &[i64]) -> Vec<usize> {
        let tensor = self.tensor(tensor);
        let mut places = vec![0];
        for (axis, &size) in tensor.shape.iter().enumerate() {
            let parts = tensor.parts(axis).iter();
            let mut parts: Vec<_> = parts
                .map(|part| (part.capacity, self.at_launch(part.value, ints)))
                .collect();
            if parts.is_empty() {
                parts.push((size, size));
            }
            for (capacity, length) in parts {
                let inner = |outer: usize| {
                    (0..length as usize).map(move |at| outer * capacity as usize + at)
                };
                places = places.into_iter().flat_map(inner).collect();
            }
        }
        places
    }

    /// The value of one integer that is known on the host.
    pub fn at_launch(&self, id: Id, ints: &[i64]) -> i64 {
        Formulas::new(self, &[id]).evaluate(self, ints)[0]
    }
}

fn unzip(parts: &[Length]) -> (Vec<i64>, Vec<Id>) {
    parts.iter().map(|part| (part.capacity, part.value)).unzip()
}

/// Expressions that the host evaluates at each launch.
#[derive(Clone, Debug)]
pub struct Formulas {
    order: Vec<Id>,
    /// The place of each root in `order`.
    roots: Vec<usize>,
}

impl Formulas {
    /// Each root must be [known on the host](Graph::is_known_on_host).
    pub fn new(graph: &Graph, roots: &[Id]) -> Formulas {
        let order = graph.reachable(roots);
        let place = |root: &Id| order.partition_point(|earlier| earlier < root);
        let roots = roots.iter().map(place).collect();
        Formulas { order, roots }
    }

    /// The value of each root; a condition gives 0 or 1.
    pub fn evaluate(&self, graph: &Graph, ints: &[i64]) -> Vec<i64> {
        let values = graph.evaluate(&self.order, |id| match *graph.node(id) {
            Node::IntArg(position) => Value::Int(ints[position as usize]),
            _ => unreachable!("a formula has no variable and reads no data"),
        });
        self.roots.iter().map(|&root| values[root].int()).collect()
    }
}
