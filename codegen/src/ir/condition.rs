//! Comparisons, logic and choice. Conditions that the ranges decide become constants.

use super::work;
use super::{Comparison, Graph, Id, IntOp, Interval, Node, Source, TensorId, Type, floor_div, gcd};

/// An integer from data that is clamped to this still fits in 32 bits when an index is added.
const FAR: i64 = 1 << 30;

/// `x = factor × core + constant`, where `core` is in the form that [`Node::AtLeast`] asks for.
struct Factored {
    core: Id,
    factor: i64,
    constant: i64,
}

impl Graph {
    fn factor(&mut self, x: Id) -> Option<Factored> {
        let Node::Linear(sum) = self.node(x) else {
            return None;
        };
        let common = sum.terms.iter().fold(0, |g, &(_, k)| gcd(g, k));
        let factor = common * sum.terms[0].1.signum();
        if factor == 1 && sum.constant == 0 {
            return None;
        }
        let constant = sum.constant;
        let divided = |&(term, k): &(Id, i64)| Some((term, k.checked_div(factor)?));
        let terms: Vec<_> = sum.terms.iter().map(divided).collect::<Option<_>>()?;
        Some(Factored {
            core: self.exact_linear(&terms, 0)?,
            factor,
            constant,
        })
    }

    /// `x >= bound`.
    pub fn at_least(&mut self, x: Id, bound: i64) -> Id {
        let range = self.range(x);
        if range.low >= bound || range.high < bound {
            return self.bool(range.low >= bound);
        }
        // f·y + c >= b is y > (b - c - 1) / f for f > 0, and y <= (b - c) / f for f < 0.
        if let Some(form) = self.factor(x)
            && let Some(gap) = bound.checked_sub(form.constant)
            && gap.unsigned_abs() < i64::MAX as u64
        {
            let last = floor_div(gap - i64::from(form.factor > 0), form.factor);
            let beyond = self.at_least(form.core, last + 1);
            return if form.factor > 0 {
                beyond
            } else {
                self.not(beyond)
            };
        }
        self.intern_bool(Node::AtLeast(x, bound))
    }

    /// `x < bound`.
    pub fn below(&mut self, x: Id, bound: i64) -> Id {
        let reaches = self.at_least(x, bound);
        self.not(reaches)
    }

    /// `0 <= x < size`.
    pub fn in_range(&mut self, x: Id, size: i64) -> Id {
        let ends = [self.at_least(x, 0), self.below(x, size)];
        self.all(ends)
    }

    /// `x == value`.
    pub fn equals(&mut self, x: Id, value: i64) -> Id {
        let range = self.range(x);
        if !range.contains(value) || range.low == range.high {
            return self.bool(range.contains(value));
        }
        if let Some(form) = self.factor(x)
            && let Some(gap) = value.checked_sub(form.constant)
            && let Some(quotient) = gap.checked_div(form.factor)
        {
            return if gap % form.factor == 0 {
                self.equals(form.core, quotient)
            } else {
                self.bool(false)
            };
        }
        self.intern_bool(Node::Equals(x, value))
    }

    /// Compares two integers or two reals.
    pub fn compare(&mut self, comparison: Comparison, a: Id, b: Id) -> Id {
        if self.ty(a) == Type::Real {
            return match (self.as_real(a), self.as_real(b)) {
                (Some(a), Some(b)) => self.bool(comparison.apply(a, b)),
                _ => self.intern_bool(Node::Compare(comparison, a, b)),
            };
        }
        let (x, bound) = match (self.as_int(a), self.as_int(b)) {
            (Some(a), _) => (Some(b), a),
            (_, Some(b)) => {
                return match comparison {
                    Comparison::Less => self.below(a, b),
                    Comparison::LessOrEqual if b == i64::MAX => self.bool(true),
                    Comparison::LessOrEqual => self.below(a, b + 1),
                    Comparison::Equal => self.equals(a, b),
                };
            }
            _ => (self.exact_linear(&[(b, 1), (a, -1)], 0), 0),
        };
        match (x, comparison) {
            (None, _) => self.intern_bool(Node::Compare(comparison, a, b)),
            (Some(_), Comparison::Less) if bound == i64::MAX => self.bool(false),
            (Some(x), Comparison::Less) => self.at_least(x, bound + 1),
            (Some(x), Comparison::LessOrEqual) => self.at_least(x, bound),
            (Some(x), Comparison::Equal) => self.equals(x, bound),
        }
    }

    pub fn is_nan(&mut self, x: Id) -> Id {
        let ordered = self.compare(Comparison::Equal, x, x);
        self.not(ordered)
    }

    /// Whether the exact result of `a op b` lies outside `i64`.
    pub fn overflows(&mut self, op: IntOp, a: Id, b: Id) -> Id {
        if let (Some(a), Some(b)) = (self.as_int(a), self.as_int(b)) {
            return self.bool(op.overflows(a, b));
        }
        if op == IntOp::Shl || self.range(a).apply(op, self.range(b)).is_some() {
            return self.bool(false);
        }
        self.intern_bool(Node::Overflows(op, a, b))
    }

    pub fn not(&mut self, condition: Id) -> Id {
        match *self.node(condition) {
            Node::Bool(value) => self.bool(!value),
            Node::Not(inner) => inner,
            _ => self.intern_bool(Node::Not(condition)),
        }
    }

    /// The conditions whose conjunction this is; none for `true`.
    pub fn conjuncts(&self, condition: Id) -> Vec<Id> {
        match self.node(condition) {
            Node::Bool(true) => Vec::new(),
            Node::All(parts) => parts.to_vec(),
            _ => vec![condition],
        }
    }

    /// The integer that a condition confines, and the interval that it confines it to.
    pub fn as_bound(&self, condition: Id) -> Option<(Id, Interval)> {
        match *self.node(condition) {
            Node::AtLeast(x, low) => Some((x, Interval::new(low, i64::MAX))),
            Node::Equals(x, value) => Some((x, Interval::point(value))),
            Node::Not(inner) => match *self.node(inner) {
                Node::AtLeast(x, end) => Some((x, Interval::new(i64::MIN, end - 1))),
                _ => None,
            },
            _ => None,
        }
    }

    /// Whether `a` plainly implies `b`. Neither is a conjunction.
    fn entails(&self, a: Id, b: Id) -> bool {
        a == b
            || matches!((self.as_bound(a), self.as_bound(b)),
                (Some((x, narrow)), Some((y, wide))) if x == y && narrow.within(wide))
    }

    /// `condition` without the conjuncts that `known` plainly implies.
    pub fn given(&mut self, condition: Id, known: Id) -> Id {
        let known = self.conjuncts(known);
        let mut open = self.conjuncts(condition);
        work::spend(known.len() * open.len() / 4);
        open.retain(|&part| !known.iter().any(|&fact| self.entails(fact, part)));
        self.all(open)
    }

    pub fn all(&mut self, conditions: impl IntoIterator<Item = Id>) -> Id {
        let mut parts = Vec::new();
        for condition in conditions {
            match self.node(condition) {
                Node::Bool(true) => {}
                Node::Bool(false) => return condition,
                Node::All(inner) => parts.extend(inner),
                _ => parts.push(condition),
            }
        }
        parts.sort_unstable();
        parts.dedup();
        work::spend(parts.len());
        let bound = |&part: &Id| Some((self.as_bound(part)?, part));
        let mut bounds: Vec<_> = parts.iter().filter_map(bound).collect();
        bounds.sort_unstable_by_key(|&((x, _), _)| x);
        // Whether another part bounds the same integer as `part` does, in this relation to it.
        let any_other = |part: Id, relation: fn(Interval, Interval) -> bool| {
            self.as_bound(part).is_some_and(|(x, own)| {
                let later = &bounds[bounds.partition_point(|&((y, _), _)| y < x)..];
                let mut others = later.iter().take_while(|&&((y, _), _)| y == x);
                others.any(|&((_, other), id)| id != part && relation(other, own))
            })
        };
        let is_implied =
            |&id: &Id| parts.binary_search(&id).is_ok() || any_other(id, Interval::within);
        // a && b && !(a && b) is false: this drops the check of a read under its own guard.
        let is_refuted = |&part: &Id| match *self.node(part) {
            _ if any_other(part, |other, own| other.high < own.low) => true,
            Node::Not(inner) => match self.node(inner) {
                Node::All(denied) => denied.iter().all(is_implied),
                _ => parts.binary_search(&inner).is_ok(),
            },
            _ => false,
        };
        if parts.iter().any(is_refuted) {
            return self.bool(false);
        }
        let needed = |&part: &Id| !any_other(part, Interval::within);
        let parts: Box<[Id]> = parts.iter().copied().filter(needed).collect();
        match parts[..] {
            [] => self.bool(true),
            [only] => only,
            _ => self.intern_bool(Node::All(parts)),
        }
    }

    pub fn any(&mut self, conditions: impl IntoIterator<Item = Id>) -> Id {
        let negated: Vec<Id> = conditions.into_iter().map(|id| self.not(id)).collect();
        let none = self.all(negated);
        self.not(none)
    }

    pub fn and(&mut self, a: Id, b: Id) -> Id {
        self.all([a, b])
    }

    pub fn or(&mut self, a: Id, b: Id) -> Id {
        self.any([a, b])
    }

    pub fn select(&mut self, condition: Id, then: Id, otherwise: Id) -> Id {
        match *self.node(condition) {
            _ if then == otherwise => return then,
            Node::Bool(taken) => return if taken { then } else { otherwise },
            _ => {}
        }
        if self.ty(then) == Type::Bool {
            let failed = self.not(condition);
            let cases = [self.and(condition, then), self.and(failed, otherwise)];
            return self.any(cases);
        }
        // A zero stands last, so that guarded values have one form.
        if self.is_zero(then) {
            let failed = self.not(condition);
            return self.select(failed, otherwise, then);
        }
        match self.node(then).clone() {
            // c ? (d ? a : z) : z = c && d ? a : z
            Node::Select(inner, value, fallback) if fallback == otherwise => {
                let both = self.and(condition, inner);
                return self.select(both, value, otherwise);
            }
            Node::Select(inner, value, _) if inner == condition => {
                return self.select(condition, value, otherwise);
            }
            // A load is already zero outside its tensor.
            Node::Load(tensor, index) if self.is_zero(otherwise) => {
                let inside = self.in_bounds(tensor, &index);
                let open = self.given(condition, inside);
                if open != condition {
                    return self.select(open, then, otherwise);
                }
            }
            _ => {}
        }
        let range = self.range(then).union(self.range(otherwise));
        let node = Node::Select(condition, then, otherwise);
        self.intern(node, self.ty(then), range)
    }

    /// `value` where `condition` holds, and zero elsewhere.
    pub fn guarded(&mut self, condition: Id, value: Id) -> Id {
        let zero = self.zero(self.ty(value));
        self.select(condition, value, zero)
    }

    /// The condition and value of a [`Graph::guarded`] expression; any other is guarded by `true`.
    pub fn as_guarded(&mut self, id: Id) -> (Id, Id) {
        match *self.node(id) {
            Node::Select(condition, value, zero) if self.is_zero(zero) => (condition, value),
            _ => (self.bool(true), id),
        }
    }

    /// The parts of `condition ? reduction : otherwise`, if data decides and the reduction costs
    /// enough to be worth a branch.
    pub fn as_skippable(&self, id: Id) -> Option<[Id; 3]> {
        const MANY_TERMS: i64 = 16;
        const MANY_NODES: i64 = 400;
        let Node::Select(condition, then, otherwise) = *self.node(id) else {
            return None;
        };
        let fold = self.as_fold(then)?;
        let extents = fold.over.iter().map(|&(var, _)| self.extent(var));
        let terms = extents.fold(1, i64::saturating_mul);
        let is_table = |&tensor: &TensorId| matches!(self.tensor(tensor).source, Source::Table(_));
        // A table rules out few of a short sum's uses, which gain more from being unrolled.
        let is_costly = || {
            terms > MANY_TERMS
                || !self.tensors_read(&[condition]).iter().all(is_table)
                    && terms * self.reachable(&fold.body).len() as i64 > MANY_NODES
        };
        (self.reads_data(condition) && is_costly()).then_some([condition, then, otherwise])
    }

    /// `a == b` for integers. An index is compared with a wide label in 32 bits, and neighbours then
    /// share the difference.
    pub fn narrowed_equal(&mut self, mut a: Id, mut b: Id) -> Id {
        let near = Interval::new(-FAR / 4, FAR / 4);
        match [a, b].map(|side| self.range(side).within(near)) {
            [false, true] => a = self.clamp(a, -FAR, FAR),
            [true, false] => b = self.clamp(b, -FAR, FAR),
            _ => {}
        }
        self.compare(Comparison::Equal, a, b)
    }

    /// `x >= bound`, with one term from data clamped to 30 bits if the rest is too small to tell.
    /// A bound from data is then compared in 32 bits.
    pub fn narrowed_at_least(&mut self, x: Id, bound: i64) -> Id {
        let mut sum = self.as_linear(x);
        let is_far = |&(term, _): &(Id, i64)| !self.range(term).within(Interval::new(-FAR, FAR));
        let far: Vec<_> = sum.terms.extract_if(.., |term| is_far(term)).collect();
        let rest = self.linear(&sum.terms, sum.constant);
        let near = Interval::new(-FAR / 4, FAR / 4);
        match far[..] {
            [(term, sign @ (1 | -1))]
                if !sum.terms.is_empty()
                    && self.reads_data(term)
                    && self
                        .range(rest)
                        .union(Interval::new(bound, bound))
                        .within(near) =>
            {
                let term = self.clamp(term, -FAR, FAR);
                let x = self.linear(&[(rest, 1), (term, sign)], 0);
                self.at_least(x, bound)
            }
            _ => self.at_least(x, bound),
        }
    }
}
