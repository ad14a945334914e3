//! Integer arithmetic, kept as canonical linear sums.

use super::{Graph, Id, IntOp, Interval, Linear, Node, Type, Var, work};
use crate::DType;

impl Linear {
    /// `self + factor × other`, unless a coefficient overflows.
    fn plus(mut self, other: &Linear, factor: i64) -> Option<Linear> {
        self.constant = self
            .constant
            .checked_add(other.constant.checked_mul(factor)?)?;
        for &(term, coefficient) in &other.terms {
            let scaled = coefficient.checked_mul(factor)?;
            match self.terms.binary_search_by_key(&term, |&(id, _)| id) {
                Ok(at) => self.terms[at].1 = self.terms[at].1.checked_add(scaled)?,
                Err(at) => self.terms.insert(at, (term, scaled)),
            }
        }
        self.terms.retain(|&(_, coefficient)| coefficient != 0);
        Some(self)
    }

    /// The coefficient of `term`, which is 0 if it does not occur.
    pub fn coefficient(&self, term: Id) -> i64 {
        let found = self.terms.iter().find(|&&(id, _)| id == term);
        found.map_or(0, |&(_, coefficient)| coefficient)
    }
}

impl Graph {
    /// Any integer expression as a linear sum.
    pub fn as_linear(&self, id: Id) -> Linear {
        let (terms, constant) = match self.node(id) {
            Node::Linear(sum) => return sum.clone(),
            Node::Int(value) => (Vec::new(), *value),
            _ => (vec![(id, 1)], 0),
        };
        Linear { terms, constant }
    }

    /// `constant + Σ coefficient × term`, wrapping. The terms may be any integer expressions.
    pub fn linear(&mut self, terms: &[(Id, i64)], constant: i64) -> Id {
        if let Some(exact) = self.exact_linear(terms, constant) {
            return exact;
        }
        let mut total = self.int(constant);
        for &(term, coefficient) in terms {
            let coefficient = self.int(coefficient);
            let product = self.mul(term, coefficient);
            total = self.add(total, product);
        }
        total
    }

    /// As [`Graph::linear`], if the sum is known not to wrap.
    pub fn exact_linear(&mut self, terms: &[(Id, i64)], constant: i64) -> Option<Id> {
        let mut sum = Linear {
            terms: Vec::with_capacity(terms.len()),
            constant,
        };
        for &(term, coefficient) in terms {
            sum = match self.node(term) {
                Node::Linear(inner) => sum.plus(inner, coefficient)?,
                _ => sum.plus(&self.as_linear(term), coefficient)?,
            };
        }
        work::spend(sum.terms.len());
        while let Some(joined) = self.join_quotient_and_remainder(&sum) {
            sum = joined;
        }
        match sum.terms[..] {
            [] => Some(self.int(sum.constant)),
            [(term, 1)] if sum.constant == 0 => Some(term),
            _ => {
                let range = self.linear_range(&sum)?;
                Some(self.intern(Node::Linear(sum), Type::Int, range))
            }
        }
    }

    /// k·c·(x / c) + k·(x % c) = k·x
    fn join_quotient_and_remainder(&mut self, sum: &Linear) -> Option<Linear> {
        if sum.terms.len() < 2 {
            return None;
        }
        sum.terms.iter().find_map(|&(remainder, k)| {
            let (x, c) = self.as_by_constant(IntOp::Mod, remainder)?;
            let scale = k.checked_mul(c)?;
            let present = |&(_, other): &(Id, i64)| other == scale;
            sum.terms.iter().find(|term| present(term))?;
            let quotient = self.div_by(x, c);
            let quotient = self.as_linear(quotient);
            let mut parts = quotient.terms.iter();
            if !parts.all(|&(id, m)| Some(sum.coefficient(id)) == m.checked_mul(scale)) {
                return None;
            }
            sum.clone()
                .plus(&self.as_linear(remainder), k.checked_neg()?)?
                .plus(&quotient, scale.checked_neg()?)?
                .plus(&self.as_linear(x), k)
        })
    }

    /// The exact range of a sum, if it lies within `i64`.
    pub(super) fn linear_range(&self, sum: &Linear) -> Option<Interval> {
        let (mut low, mut high) = (i128::from(sum.constant), i128::from(sum.constant));
        for &(term, coefficient) in &sum.terms {
            let range = self.range(term);
            let [a, b] = [range.low, range.high].map(|end| end as i128 * coefficient as i128);
            (low, high) = (low.checked_add(a.min(b))?, high.checked_add(a.max(b))?);
        }
        Interval::exact(low, high)
    }

    /// `x` and `c`, if the expression is `x op c` for a positive constant `c`.
    pub fn as_by_constant(&self, op: IntOp, id: Id) -> Option<(Id, i64)> {
        match *self.node(id) {
            Node::IntOp(found, x, c) if found == op => {
                Some((x, self.as_int(c).filter(|&c| c > 0)?))
            }
            _ => None,
        }
    }

    /// Any integer operation, simplified.
    pub fn int_op(&mut self, op: IntOp, a: Id, b: Id) -> Id {
        let simplified = match (op, self.as_int(a), self.as_int(b)) {
            (_, Some(a), Some(b)) => Some(self.int(op.apply(a, b))),
            (IntOp::Add, ..) => self.exact_linear(&[(a, 1), (b, 1)], 0),
            (IntOp::Sub, ..) => self.exact_linear(&[(a, 1), (b, -1)], 0),
            (IntOp::Mul, Some(k), _) => self.exact_linear(&[(b, k)], 0),
            (IntOp::Mul, _, Some(k)) => self.exact_linear(&[(a, k)], 0),
            (IntOp::Div | IntOp::Mod, _, Some(0)) => Some(b),
            (IntOp::Div, _, Some(c)) if c > 0 => self.simplify_div(a, c),
            (IntOp::Mod, _, Some(c)) if c > 0 => self.simplify_mod(a, c),
            (IntOp::Min | IntOp::Max, ..) => Some(self.extremum(op, a, b)),
            (IntOp::Shl, _, Some(k @ 0..63)) => self.exact_linear(&[(a, 1 << k)], 0),
            (IntOp::Shr, _, Some(k @ 0..63)) => Some(self.div_by(a, 1 << k)),
            // x & (2^k - 1) = x % 2^k
            (IntOp::BitAnd, _, Some(mask @ 0..0x4000_0000_0000_0000)) if mask & (mask + 1) == 0 => {
                Some(self.mod_by(a, mask + 1))
            }
            // x & -2^k = x / 2^k * 2^k
            (IntOp::BitAnd, _, Some(mask @ -0x4000_0000..0)) if (-mask).count_ones() == 1 => {
                let quotient = self.div_by(a, -mask);
                self.exact_linear(&[(quotient, -mask)], 0)
            }
            // a | b = a + b, where they have no bit in common
            (IntOp::BitOr, ..) if self.lies_below(a, b) || self.lies_below(b, a) => {
                self.exact_linear(&[(a, 1), (b, 1)], 0)
            }
            (IntOp::Pow, _, Some(0)) => Some(self.int(1)),
            (IntOp::Pow, _, Some(1)) => Some(a),
            (IntOp::Pow, _, Some(2)) => Some(self.mul(a, a)),
            _ => None,
        };
        simplified.unwrap_or_else(|| self.plain_int_op(op, a, b))
    }

    /// Whether every set bit of `low` is known to lie below every set bit of `high`.
    fn lies_below(&self, low: Id, high: Id) -> bool {
        let sum = self.as_linear(high);
        let bits = (sum.terms.iter()).fold(sum.constant, |bits, &(_, k)| bits | k);
        let below = (1 << bits.trailing_zeros().min(62)) - 1;
        self.range(low).within(Interval::new(0, below))
    }

    pub(super) fn plain_int_op(&mut self, op: IntOp, a: Id, b: Id) -> Id {
        let range = self.range(a).apply(op, self.range(b));
        let range = range.unwrap_or(Interval::FULL);
        self.intern(Node::IntOp(op, a, b), Type::Int, range)
    }

    fn extremum(&mut self, op: IntOp, a: Id, b: Id) -> Id {
        let (left, right) = (self.as_linear(a), self.as_linear(b));
        let range_of = |sum: Option<Linear>| self.linear_range(&sum?);
        let difference = range_of(left.clone().plus(&right, -1)).unwrap_or(Interval::FULL);
        let total = range_of(left.plus(&right, 1));
        let (range_a, range_b) = (self.range(a), self.range(b));
        if difference.low >= 0 || range_a.low >= range_b.high {
            return if op == IntOp::Max { a } else { b };
        }
        if difference.high <= 0 || range_a.high <= range_b.low {
            return if op == IntOp::Max { b } else { a };
        }
        let mut range = range_a.apply(op, range_b).unwrap_or(Interval::FULL);
        // min(a, b) <= (a + b) / 2 <= max(a, b), which bounds absolute values and reflections.
        match total {
            Some(total) if op == IntOp::Max => range.low = range.low.max(total.low.div_euclid(2)),
            Some(total) => range.high = range.high.min(total.high.div_euclid(2)),
            None => {}
        }
        let constant_first = self.as_int(a).is_some();
        let swap = constant_first || (b < a && self.as_int(b).is_none());
        let (a, b) = if swap { (b, a) } else { (a, b) };
        self.intern(Node::IntOp(op, a, b), Type::Int, range)
    }

    pub fn add(&mut self, a: Id, b: Id) -> Id {
        self.int_op(IntOp::Add, a, b)
    }

    pub fn sub(&mut self, a: Id, b: Id) -> Id {
        self.int_op(IntOp::Sub, a, b)
    }

    pub fn mul(&mut self, a: Id, b: Id) -> Id {
        self.int_op(IntOp::Mul, a, b)
    }

    /// `x op constant`.
    pub fn with_constant(&mut self, op: IntOp, x: Id, constant: i64) -> Id {
        let constant = self.int(constant);
        self.int_op(op, x, constant)
    }

    pub fn offset(&mut self, x: Id, by: i64) -> Id {
        self.linear(&[(x, 1)], by)
    }

    pub fn scale(&mut self, x: Id, by: i64) -> Id {
        self.linear(&[(x, by)], 0)
    }

    pub fn div_by(&mut self, x: Id, divisor: i64) -> Id {
        self.with_constant(IntOp::Div, x, divisor)
    }

    pub fn mod_by(&mut self, x: Id, divisor: i64) -> Id {
        self.with_constant(IntOp::Mod, x, divisor)
    }

    /// `x`, brought into `low..=high`.
    pub fn clamp(&mut self, x: Id, low: i64, high: i64) -> Id {
        let raised = self.with_constant(IntOp::Max, x, low);
        self.with_constant(IntOp::Min, raised, high)
    }

    /// The integer as it reads after being stored in `dtype`.
    pub fn wrap(&mut self, dtype: DType, x: Id) -> Id {
        if let Some(value) = self.as_int(x) {
            return self.int(dtype.wrap(value));
        }
        if self.range(x).within(Interval::of(dtype)) {
            return x;
        }
        self.intern(Node::Wrap(dtype, x), Type::Int, Interval::of(dtype))
    }

    /// The row-major position of `parts` in a box of `sizes`.
    pub fn flatten(&mut self, parts: &[Id], sizes: &[i64]) -> Id {
        let mut stride = 1_i64;
        let mut terms = Vec::with_capacity(parts.len());
        for (&part, &size) in parts.iter().zip(sizes).rev() {
            terms.push((part, stride));
            stride = stride.saturating_mul(size);
        }
        self.linear(&terms, 0)
    }

    /// The row-major position of the variables in the box of their extents.
    pub fn flatten_vars(&mut self, vars: &[Var]) -> Id {
        let parts: Vec<Id> = vars.iter().map(|&var| self.var(var)).collect();
        let sizes: Vec<i64> = vars.iter().map(|&var| self.extent(var)).collect();
        self.flatten(&parts, &sizes)
    }

    /// The inverse of [`Graph::flatten`]. The first part is not reduced modulo its size, so it is
    /// out of range exactly when `position` is.
    pub fn unflatten(&mut self, position: Id, sizes: &[i64]) -> Vec<Id> {
        let mut parts = vec![position; sizes.len()];
        let mut rest = position;
        for (axis, &size) in sizes.iter().enumerate().rev() {
            if axis == 0 {
                parts[axis] = rest;
            } else {
                parts[axis] = self.mod_by(rest, size);
                rest = self.div_by(rest, size);
            }
        }
        parts
    }
}
