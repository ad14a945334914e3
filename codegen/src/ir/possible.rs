//! For which launches a condition can hold at some point, by Fourier-Motzkin elimination.
//!
//! Ranges cannot tell that `i / 2 < L` where `i < 2·L`, since they do not relate one value to another.

use super::{Comparison, Graph, Id, IntOp, Interval, Node, ReduceOp};

/// The most cases that choices are split into.
const MOST_CASES: usize = 128;
const MOST_INEQUALITIES: usize = 96;
/// How deep in an expression a bound is followed. Shared operands make a deep walk exponential.
const DEEPEST: usize = 6;

impl Graph {
    /// A condition on launch-time integers that holds if `condition` does for any variables and data.
    pub fn possible(&mut self, condition: Id) -> Id {
        let found = self.in_some_case(condition, &mut MOST_CASES.clone());
        found.unwrap_or_else(|| self.bool(true))
    }

    fn in_some_case(&mut self, condition: Id, budget: &mut usize) -> Option<Id> {
        if self.is_known_on_host(condition) {
            return Some(condition);
        }
        *budget = budget.checked_sub(1)?;
        let Some(cases) = self.cases(condition) else {
            return self.eliminate(condition);
        };
        let each = cases
            .into_iter()
            .map(|case| self.in_some_case(case, budget));
        let each: Vec<Id> = each.collect::<Option<_>>()?;
        Some(self.any(each))
    }

    /// Simpler conditions of which one can hold wherever this does; `None` if it is linear.
    fn cases(&mut self, condition: Id) -> Option<Vec<Id>> {
        let parts = self.conjuncts(condition);
        for &part in &parts {
            if let Some(choices) = self.choices(part, condition) {
                let rest = self.all(parts.iter().copied().filter(|&other| other != part));
                return Some(choices.into_iter().map(|one| self.and(rest, one)).collect());
            }
        }
        let mut pending: Vec<Id> = (parts.iter().filter_map(|&part| self.as_bound(part)))
            .map(|(x, _)| x)
            .collect();
        for _ in 0..MOST_INEQUALITIES {
            let bend = pending.pop()?;
            let (test, then, otherwise) = match *self.node(bend) {
                _ if self.is_known_on_host(bend) => continue,
                Node::Select(test, a, b) => (test, a, b),
                Node::IntOp(IntOp::Min, a, b) => (self.compare(Comparison::Less, a, b), a, b),
                Node::IntOp(IntOp::Max, a, b) => (self.compare(Comparison::Less, b, a), a, b),
                ref node @ (Node::Linear(_) | Node::IntOp(IntOp::Div | IntOp::Mul, ..)) => {
                    pending.extend(node.operands());
                    continue;
                }
                _ => continue,
            };
            let cases = [(test, then), (self.not(test), otherwise)].map(|(test, taken)| {
                let taken = self.rewrite(&[condition], |_, id| if id == bend { taken } else { id });
                self.and(test, taken[0])
            });
            return Some(cases.into());
        }
        None
    }

    /// The alternatives of a disjunction, or the point at which a count of faults, or their greatest
    /// report, finds one.
    fn choices(&mut self, part: Id, whole: Id) -> Option<Vec<Id>> {
        match *self.node(part) {
            _ if self.is_known_on_host(part) => None,
            Node::Not(none) if matches!(self.node(none), Node::All(_)) => {
                let opposites = self.conjuncts(none).into_iter();
                Some(opposites.map(|opposite| self.not(opposite)).collect())
            }
            Node::AtLeast(count, 1) if let Some(sum) = self.as_reduce(count) => {
                let is_new = |&(var, _): &(_, Id)| !self.mentions(whole, var);
                if sum.op == ReduceOp::Min || !sum.over.iter().all(is_new) {
                    return None;
                }
                let mut conditions = vec![self.as_guarded(sum.body).0];
                // An empty maximum is the least term that could be.
                if sum.op == ReduceOp::Max && self.range(sum.body).low > 0 {
                    return None;
                }
                for &(var, count) in &sum.over {
                    let at = self.var(var);
                    conditions.push(self.compare(Comparison::Less, at, count));
                }
                Some(vec![self.all(conditions)])
            }
            _ => None,
        }
    }

    /// Takes the terms that the host does not know out of the inequalities, each before its operands.
    /// Leaving an inequality out, where it could overflow, only weakens the result.
    fn eliminate(&mut self, condition: Id) -> Option<Id> {
        let (mut known, mut slacks) = (Vec::new(), Vec::new());
        for part in self.conjuncts(condition) {
            match self.is_known_on_host(part) {
                true => known.push(part),
                false => slacks.extend(self.slacks(part)),
            }
        }
        loop {
            slacks.retain(|&slack| self.range(slack).low < 0 || self.as_int(slack).is_none());
            let terms = slacks.iter().flat_map(|&slack| self.as_linear(slack).terms);
            let open = terms
                .map(|(term, _)| term)
                .filter(|&term| !self.is_known_on_host(term));
            let Some(term) = open.max() else { break };
            slacks.extend(self.facts(term, condition));
            let slope = |graph: &Graph, slack: Id| graph.as_linear(slack).coefficient(term);
            let bounds: Vec<Id> = slacks
                .extract_if(.., |slack| slope(self, *slack) != 0)
                .collect();
            for &low in &bounds {
                for &high in &bounds {
                    if let (rise @ 1.., fall @ ..0) = (slope(self, low), slope(self, high)) {
                        let room =
                            self.exact_linear(&[(low, fall.checked_neg()?), (high, rise)], 0);
                        slacks.extend(room.filter(|&room| slope(self, room) == 0));
                    }
                }
            }
            slacks.sort_unstable();
            slacks.dedup();
            if slacks.len() > MOST_INEQUALITIES || super::work::is_exhausted() {
                return None;
            }
        }
        known.extend(slacks.into_iter().map(|slack| self.at_least(slack, 0)));
        Some(self.all(known))
    }

    /// Integers that are not negative, by what `term` is.
    fn facts(&mut self, term: Id, condition: Id) -> Vec<Id> {
        let [least, most] = [false, true].map(|up| self.extreme(term, up, condition, DEEPEST));
        let mut facts = vec![
            (vec![(term, 1), (least, -1)], 0),
            (vec![(most, 1), (term, -1)], 0),
        ];
        // c·(x / c) <= x < c·(x / c) + c
        if let Some((x, c)) = self.as_by_constant(IntOp::Div, term) {
            facts.push((vec![(x, 1), (term, -c)], 0));
            facts.push((vec![(term, c), (x, -1)], c - 1));
        }
        let exact = |(terms, constant): (Vec<(Id, i64)>, i64)| self.exact_linear(&terms, constant);
        facts.into_iter().filter_map(exact).collect()
    }

    /// The greatest or least value of `id` under `condition`, or a bound on it, that the host knows.
    fn extreme(&mut self, id: Id, up: bool, condition: Id, depth: usize) -> Id {
        let is_divisor =
            |graph: &Graph, by: Id| graph.range(by).low > 0 && graph.is_known_on_host(by);
        let Interval { low, high } = self.range(id);
        let found = match self.node(id).clone() {
            _ if self.is_known_on_host(id) => Some(id),
            _ if depth == 0 => None,
            Node::Var(var) if up => {
                let count = self.limit(condition, var, &|_| false);
                count.map(|count| self.offset(count, -1))
            }
            Node::Linear(mut sum) => {
                for (term, k) in &mut sum.terms {
                    *term = self.extreme(*term, up == (*k > 0), condition, depth - 1);
                }
                self.exact_linear(&sum.terms, sum.constant)
            }
            Node::IntOp(IntOp::Mod, _, by) if up && is_divisor(self, by) => {
                Some(self.offset(by, -1))
            }
            Node::IntOp(IntOp::Div, x, by) if is_divisor(self, by) => {
                let x = self.extreme(x, up, condition, depth - 1);
                Some(self.int_op(IntOp::Div, x, by))
            }
            Node::IntOp(IntOp::Mul, a, b) if self.range(a).low >= 0 && self.range(b).low >= 0 => {
                let [a, b] = [a, b].map(|x| {
                    let end = self.extreme(x, up, condition, depth - 1);
                    self.with_constant(IntOp::Max, end, 0)
                });
                let fits = self.range(a).apply(IntOp::Mul, self.range(b)).is_some() && low >= 0;
                fits.then(|| self.times(a, b))
            }
            _ => None,
        };
        found.unwrap_or_else(|| self.int(if up { high } else { low }))
    }
}
