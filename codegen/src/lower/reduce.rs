//! Reductions within one thread. Terms are taken in order, however the loops are unrolled, so the
//! choice of a tile cannot change the bits.

use super::{Definition, Lowering};
use crate::ir::{Graph, Id, IntOp, Interval, Node, RealOp, Reduce, ReduceOp, Type, Var};

/// A loop of fixed length takes up to this many terms a step, which lets their reads overlap.
const LONGEST_STEP: i64 = 8;
/// A variable with more values than this is a loop.
const LONGEST_UNROLLED: i64 = 16;

pub fn combine(g: &mut Graph, op: ReduceOp, so_far: Id, next: Id) -> Id {
    match g.ty(so_far) {
        Type::Real if op != ReduceOp::Sum && g.as_real(so_far) == Some(op.real_identity()) => next,
        Type::Real => g.real_op(op.on_reals(), so_far, next),
        _ => match *g.node(next) {
            // min(x, c ? a : b) = c ? a : x, for a <= x <= b
            Node::Select(condition, a, b)
                if op == ReduceOp::Min
                    && g.range(so_far)
                        .within(Interval::new(g.range(a).high, g.range(b).low)) =>
            {
                g.select(condition, a, so_far)
            }
            _ => g.int_op(op.on_ints(), so_far, next),
        },
    }
}

impl Lowering<'_> {
    /// `condition ? reduction : otherwise`, where data decides and the reduction is worth skipping.
    pub(super) fn reduce_if(&mut self, g: &mut Graph, id: Id) -> Option<Id> {
        let (condition, reduce, otherwise) = self.skippable(g, id)?;
        let (condition, otherwise) = (self.value(g, condition), self.value(g, otherwise));
        let total = self.reduce_serially(g, &reduce, Some(condition));
        Some(g.select(condition, total, otherwise))
    }

    fn skippable(&self, g: &Graph, id: Id) -> Option<(Id, Reduce, Id)> {
        let [condition, then, otherwise] = g.as_skippable(id)?;
        match g.node(then) {
            Node::Reduce(reduce) if !self.group.shares(g, then, reduce) => {
                Some((condition, reduce.clone(), otherwise))
            }
            _ => None,
        }
    }

    pub(super) fn reduce(&mut self, g: &mut Graph, id: Id, reduce: &Reduce) -> Id {
        if self.group.shares(g, id, reduce) {
            return self.reduce_by_team(g, reduce);
        }
        if self.group.on_chip.is_empty() {
            return self.reduce_serially(g, reduce, None);
        }
        // Many points of a tile ask for one window of a producer, each in its own terms.
        let point: Vec<(Var, Id)> = (g.free_vars(id).iter())
            .map(|var| (*var, self.bindings[var]))
            .collect();
        let key = (g.substitute(id, &point), Vec::new());
        if let Some(&result) = self.done.get(&key) {
            return result;
        }
        let result = self.reduce_serially(g, reduce, None);
        // A variable that folded out of the key may be out of scope at the next use.
        if (g.free_vars(result).iter()).all(|&var| g.mentions(key.0, var)) {
            self.done.insert(key, result);
        }
        result
    }

    /// The result is needed only where `needed`, if there is such a condition, holds.
    fn reduce_serially(&mut self, g: &mut Graph, reduce: &Reduce, needed: Option<Id>) -> Id {
        let mut over = reduce.over.to_vec();
        for (var, count) in &mut over {
            let wanted = self.value(g, *count);
            *count = g.with_constant(IntOp::Min, wanted, g.extent(*var));
        }
        let identity = g.constant(g.identity(reduce.op, reduce.body));
        self.reduce_over(g, reduce, &over, identity, needed)
    }

    fn reduce_over(
        &mut self,
        g: &mut Graph,
        reduce: &Reduce,
        over: &[(Var, Id)],
        so_far: Id,
        needed: Option<Id>,
    ) -> Id {
        let Some((&(var, count), inner)) = over.split_first() else {
            let always = g.bool(true);
            return self.step(g, reduce.op, reduce.body, so_far, always);
        };
        let inner_terms = inner.iter().map(|&(_, count)| g.as_int(count));
        let inner_terms = inner_terms.fold(1_i64, |terms, count| {
            terms.saturating_mul(count.unwrap_or(i64::MAX).max(1))
        });
        let enclosing = self
            .unrolling
            .iter()
            .filter(|&&(outer, _)| g.mentions(reduce.body, outer));
        let room = enclosing.fold(self.unroll / inner_terms, |room, &(_, terms)| room / terms);
        let fixed = g.as_int(count).filter(|_| self.group.serial != Some(var));
        let identity = g.constant(g.identity(reduce.op, reduce.body));
        // max(a, b, c, d) = max(max(a, b), max(c, d)), so overlapping windows share their rows'.
        let regroups = reduce.op != ReduceOp::Sum && g.ty(so_far) == Type::Real && inner_terms > 1;
        // Takes `terms` values of the variable, from `first` on.
        let run = |this: &mut Self, g: &mut Graph, first: Id, terms: i64, so_far: Id| {
            this.unrolling.push((var, terms.max(1)));
            let total = (0..terms).fold(so_far, |so_far, term| {
                // Integers combine in any order, and a first position is cheapest from the last.
                let term = if g.ty(so_far) == Type::Int {
                    terms - 1 - term
                } else {
                    term
                };
                let point = [(var, g.offset(first, term))];
                this.at(&point, |this| {
                    if !regroups {
                        return this.reduce_over(g, reduce, inner, so_far, None);
                    }
                    let part = this.reduce_over(g, reduce, inner, identity, None);
                    combine(g, reduce.op, so_far, part)
                })
            });
            this.unrolling.pop();
            total
        };
        if let Some(terms) =
            fixed.filter(|&terms| terms <= room.clamp(1, LONGEST_UNROLLED) && needed.is_none())
        {
            let first = g.int(0);
            return run(self, g, first, terms, so_far);
        }
        let divides = |&step: &i64| step <= room && fixed.is_some_and(|terms| terms % step == 0);
        let step = [LONGEST_STEP, 4, 2].into_iter().find(divides);
        // Terms that branch do not overlap.
        let step = step
            .filter(|_| self.skippable(g, reduce.body).is_none())
            .unwrap_or(1);
        let steps = g.div_by(count, step);
        let steps = needed.map_or(steps, |needed| g.guarded(needed, steps));
        self.fold(g, reduce.op, identity, steps, so_far, |this, g, at, sum| {
            let first = g.scale(at, step);
            run(this, g, first, step, sum)
        })
    }

    /// `so_far` combined with `body` at the current point, if `valid` holds there.
    pub(super) fn step(
        &mut self,
        g: &mut Graph,
        op: ReduceOp,
        body: Id,
        so_far: Id,
        valid: Id,
    ) -> Id {
        if self.over_budget(g) {
            return so_far;
        }
        if op != ReduceOp::Sum || g.ty(body) != Type::Real {
            let term = self.value(g, body);
            if g.ty(body) == Type::Real {
                let next = combine(g, op, so_far, term);
                return g.select(valid, next, so_far);
            }
            let identity = g.constant(g.identity(op, body));
            let term = g.select(valid, term, identity);
            return combine(g, op, so_far, term);
        }
        // Whether a product is fused follows from the source alone, not from what folds here.
        let (guard, term) = match self.skippable(g, body) {
            Some(_) => (g.bool(true), body),
            None => g.as_guarded(body),
        };
        let guard = self.value(g, guard);
        let guard = g.and(guard, valid);
        if g.as_bool(guard) == Some(false) {
            return so_far;
        }
        let next = if let Node::RealOp(RealOp::Mul, a, b) = *g.node(term) {
            let (a, b) = (self.value(g, a), self.value(g, b));
            g.mul_add(a, b, so_far)
        } else {
            let term = self.value(g, term);
            if g.is_zero(term) {
                return so_far;
            }
            g.real_op(RealOp::Add, so_far, term)
        };
        g.select(guard, next, so_far)
    }

    /// Carries `so_far` through `count` uses of `body`, which takes the index and the running value.
    pub(super) fn fold(
        &mut self,
        g: &mut Graph,
        op: ReduceOp,
        identity: Id,
        count: Id,
        so_far: Id,
        body: impl FnOnce(&mut Self, &mut Graph, Id, Id) -> Id,
    ) -> Id {
        let most = g.range(count).high;
        if most <= 0 {
            return so_far;
        }
        let ty = g.ty(so_far);
        let (var, (current, next)) = self.in_loop(g, count, |this, g, var| {
            let index = g.var(var);
            let new_current = |g: &mut Graph, range: Interval| g.external_of(ty, range, vec![var]);
            if ty == Type::Real {
                let current = new_current(g, Interval::FULL);
                return (current, body(this, g, index, current));
            }
            // Integers combine in any order, so a step's own total can set the range of the whole.
            let part = body(this, g, index, identity);
            let range = match op {
                ReduceOp::Sum => Interval::new(0, most).apply(IntOp::Mul, g.range(part)),
                _ => Some(g.range(part).union(g.range(identity))),
            };
            let current = new_current(g, range.unwrap_or(Interval::FULL));
            (current, combine(g, op, current, part))
        });
        self.definitions.insert(current, Definition::Current);
        let fold = Definition::Fold {
            var,
            count,
            initial: if ty == Type::Real { so_far } else { identity },
            current,
            next,
        };
        let total = self.define(g, fold, ty, g.range(current));
        if ty == Type::Real {
            total
        } else {
            combine(g, op, so_far, total)
        }
    }
}
