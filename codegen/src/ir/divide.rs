//! Rules for floor division and remainder by a positive constant.

use super::{Graph, Id, IntOp, Linear, gcd};

/// `x = factor × multiple + rest`.
struct Split {
    multiple: Id,
    rest: Id,
}

impl Graph {
    pub(super) fn simplify_div(&mut self, x: Id, c: i64) -> Option<Id> {
        if c == 1 {
            return Some(x);
        }
        // (c·m + r) / c = m + r / c
        let Split { multiple, rest } = self.split_multiples(x, c)?;
        let quotient = self.divide_rest(rest, c)?;
        self.exact_linear(&[(multiple, 1), (quotient, 1)], 0)
    }

    fn divide_rest(&mut self, x: Id, c: i64) -> Option<Id> {
        if let Some(quotient) = self.known_quotient(x, c) {
            return Some(self.int(quotient));
        }
        // (g·m + r) / (g·k) = m / k, for 0 <= r < g
        if let Some((g, split)) = self.split_common_factor(x, c) {
            return Some(self.div_by(split.multiple, c / g));
        }
        // (y / a + k) / c = (y + a·k) / (a·c)
        let sum = self.as_linear(x);
        if let [(term, 1)] = sum.terms[..]
            && let Some((y, a)) = self.as_by_constant(IntOp::Div, term)
        {
            let shifted = self.exact_linear(&[(y, 1)], a.checked_mul(sum.constant)?)?;
            return Some(self.div_by(shifted, a.checked_mul(c)?));
        }
        // (y % (c·k)) / c = (y / c) % k
        if let Some((y, whole)) = self.as_by_constant(IntOp::Mod, x)
            && whole % c == 0
        {
            let quotient = self.div_by(y, c);
            return Some(self.mod_by(quotient, whole / c));
        }
        let c = self.int(c);
        Some(self.plain_int_op(IntOp::Div, x, c))
    }

    pub(super) fn simplify_mod(&mut self, x: Id, c: i64) -> Option<Id> {
        // (c·m + r) % c = r % c
        let x = self.split_multiples(x, c)?.rest;
        if let Some(quotient) = self.known_quotient(x, c) {
            return self.exact_linear(&[(x, 1)], quotient.checked_mul(-c)?);
        }
        // (g·m + r) % (g·k) = g·(m % k) + r, for 0 <= r < g
        if let Some((g, split)) = self.split_common_factor(x, c) {
            let inner = self.mod_by(split.multiple, c / g);
            return self.exact_linear(&[(inner, g), (split.rest, 1)], 0);
        }
        // (y % (c·k) + r) % c = (y + r) % c
        let mut sum = self.as_linear(x);
        for at in 0..sum.terms.len() {
            if let Some((y, whole)) = self.as_by_constant(IntOp::Mod, sum.terms[at].0)
                && whole % c == 0
            {
                sum.terms[at].0 = y;
                let unwrapped = self.exact_linear(&sum.terms, sum.constant)?;
                return Some(self.mod_by(unwrapped, c));
            }
        }
        let c = self.int(c);
        Some(self.plain_int_op(IntOp::Mod, x, c))
    }

    fn known_quotient(&self, x: Id, c: i64) -> Option<i64> {
        let range = self.range(x);
        let quotient = range.low.div_euclid(c);
        (quotient == range.high.div_euclid(c)).then_some(quotient)
    }

    /// Moves the terms that `factor` divides, and whole multiples in the constant, out of `x`.
    fn split_multiples(&mut self, x: Id, factor: i64) -> Option<Split> {
        let Linear { terms, constant } = self.as_linear(x);
        let (mut whole, rest): (Vec<_>, Vec<_>) = terms.iter().partition(|(_, k)| k % factor == 0);
        whole.iter_mut().for_each(|(_, k)| *k /= factor);
        Some(Split {
            multiple: self.exact_linear(&whole, constant.div_euclid(factor))?,
            rest: self.exact_linear(&rest, constant.rem_euclid(factor))?,
        })
    }

    /// A divisor `g > 1` of `c`, and `x` split by it with a rest in `0..g`.
    fn split_common_factor(&mut self, x: Id, c: i64) -> Option<(i64, Split)> {
        let mut terms = self.as_linear(x).terms;
        terms.sort_by_key(|&(_, k)| std::cmp::Reverse(k.unsigned_abs()));
        let mut g = c;
        for (_, coefficient) in terms {
            g = gcd(g, coefficient);
            if g == 1 {
                break;
            }
            let split = self.split_multiples(x, g)?;
            if g < c
                && let Some(carry) = self.known_quotient(split.rest, g)
            {
                let multiple = self.exact_linear(&[(split.multiple, 1)], carry)?;
                let rest = self.exact_linear(&[(split.rest, 1)], carry.checked_mul(-g)?)?;
                return Some((g, Split { multiple, rest }));
            }
        }
        None
    }
}
