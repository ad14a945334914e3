//! Folds within one thread. Terms are taken in order, however the loops are unrolled, so the choice
//! of a tile cannot change the bits.

use std::sync::Arc;

use super::{Definition, Lowering};
use crate::ir::{
    Fold, Graph, Id, IntOp, Interval, Node, RealOp, ReduceOp, Rule, Source, Type, Var,
};
use crate::kernel::Accumulator;
use crate::schedule::form::LONGEST_UNROLLED;

/// A loop of fixed length takes up to this many terms a step, which lets their reads overlap.
const LONGEST_STEP: i64 = 8;

/// The lowered components of a fold's state.
pub type State = Vec<Id>;

impl Lowering<'_> {
    /// `condition ? fold : otherwise`, where data decides and the fold is worth skipping.
    pub(super) fn fold_if(&mut self, g: &mut Graph, id: Id) -> Option<Id> {
        let [condition, then, otherwise] = self.skippable(g, id)?;
        let Node::Fold(fold, component) = g.node(then).clone() else {
            return None;
        };
        let (condition, otherwise) = (self.value(g, condition), self.value(g, otherwise));
        let first = self.first_state(g, &fold);
        let state = self.fold_serially(g, &fold, first, Some(condition));
        Some(g.select(condition, state[component], otherwise))
    }

    /// The levels of a scatter's sum go on in one set of registers.
    pub(super) fn sum_of_runs(&mut self, g: &mut Graph, id: Id) -> Option<Id> {
        let (earlier, last) = last_run(g, id)?;
        let so_far = vec![self.value(g, earlier)];
        Some(self.fold_serially(g, &last, so_far, None)[0])
    }

    fn skippable(&self, g: &Graph, id: Id) -> Option<[Id; 3]> {
        (g.as_skippable(id)).filter(|&[_, then, _]| !self.group.shares(g, then))
    }

    /// The value of `id`, which is this component of `fold`.
    pub(super) fn component(&mut self, g: &mut Graph, id: Id, fold: &Arc<Fold>, at: usize) -> Id {
        if self.group.on_chip.is_empty() || self.group.shares(g, id) {
            return self.last_state(g, id, fold)[at];
        }
        // Many points of a tile ask for one window of a producer, each in its own terms.
        let point: Vec<(Var, Id)> = (g.free_vars(id).iter())
            .map(|var| (*var, self.bindings[var]))
            .collect();
        let key = (g.substitute(id, &point), Vec::new());
        if let Some(&result) = self.done.get(&key) {
            return result;
        }
        let result = self.last_state(g, id, fold)[at];
        // A variable that folded out of the key may be out of scope at the next use.
        if (g.free_vars(result).iter()).all(|&var| g.mentions(key.0, var)) {
            self.done.insert(key, result);
        }
        result
    }

    /// Lowers a fold once for all of its components, of which `id` is one.
    fn last_state(&mut self, g: &mut Graph, id: Id, fold: &Arc<Fold>) -> State {
        let point = g.free_vars(id).iter().map(|var| self.bindings[var]);
        let key = (fold.clone(), point.collect());
        if let Some(state) = self.folds.get(&key) {
            return state.clone();
        }
        let state = match self.group.shares(g, id) {
            true => self.fold_by_team(g, fold),
            false => {
                let first = self.first_state(g, fold);
                self.fold_serially(g, fold, first, None)
            }
        };
        self.folds.insert(key, state.clone());
        state
    }

    pub(super) fn first_state(&mut self, g: &mut Graph, fold: &Fold) -> State {
        let first = g.first_state(fold);
        self.values(g, &first)
    }

    /// The result is needed only where `needed`, if there is such a condition, holds.
    fn fold_serially(
        &mut self,
        g: &mut Graph,
        fold: &Fold,
        first: State,
        needed: Option<Id>,
    ) -> State {
        let mut over = fold.over.to_vec();
        for (var, count) in &mut over {
            let wanted = self.value(g, *count);
            *count = g.with_constant(IntOp::Min, wanted, g.extent(*var));
        }
        self.fold_over(g, fold, &over, first, needed)
    }

    fn fold_over(
        &mut self,
        g: &mut Graph,
        fold: &Fold,
        over: &[(Var, Id)],
        so_far: State,
        needed: Option<Id>,
    ) -> State {
        let Some((&(var, count), inner)) = over.split_first() else {
            let always = g.bool(true);
            return self.step(g, fold, so_far, always);
        };
        let inner_terms = inner.iter().map(|&(_, count)| g.as_int(count));
        let inner_terms = inner_terms.fold(1_i64, |terms, count| {
            terms.saturating_mul(count.unwrap_or(i64::MAX).max(1))
        });
        let enclosing = (self.unrolling.iter()).filter(|&&(outer, _)| g.body_mentions(fold, outer));
        let room = enclosing.fold(self.unroll / inner_terms, |room, &(_, terms)| room / terms);
        let fixed = g.as_int(count).filter(|_| self.group.serial != Some(var));
        // Takes `terms` values of the variable, from `first` on.
        let run = |this: &mut Self, g: &mut Graph, first: Id, terms: i64, so_far: State| {
            this.unrolling.push((var, terms.max(1)));
            let state = match fold.rule {
                Rule::Winner(op) if inner.is_empty() => {
                    let term = |term| (vec![(var, g.offset(first, term))], g.bool(true));
                    let terms = (0..terms).map(term).collect();
                    this.contest(g, fold, op, terms, so_far)
                }
                _ => (0..terms).fold(so_far, |so_far, term| {
                    // Integers combine in any order, and a first place is cheapest from the last.
                    let backward = fold.op().is_some() && g.ty(so_far[0]) == Type::Int;
                    let term = if backward { terms - 1 - term } else { term };
                    let point = [(var, g.offset(first, term))];
                    this.at(&point, |this| {
                        this.fold_row(g, fold, inner, inner_terms, so_far)
                    })
                }),
            };
            this.unrolling.pop();
            state
        };
        if let Some(terms) =
            fixed.filter(|&terms| terms <= room.clamp(1, LONGEST_UNROLLED) && needed.is_none())
        {
            let first = g.int(0);
            return run(self, g, first, terms, so_far);
        }
        let divides = |&step: &i64| step <= room && fixed.is_some_and(|terms| terms % step == 0);
        let is_long = |&step: &i64| {
            step <= room && fixed.is_some_and(|terms| terms > LONGEST_UNROLLED) && needed.is_none()
        };
        let step = ([LONGEST_STEP, 4].into_iter().find(divides))
            .or(Some(LONGEST_STEP).filter(is_long))
            .or(Some(2).filter(divides));
        // Terms that branch do not overlap.
        let branches = fold.body.iter().any(|&id| self.skippable(g, id).is_some());
        let step = step.filter(|_| !branches).unwrap_or(1);
        let steps = g.div_by(count, step);
        let steps = needed.map_or(steps, |needed| g.guarded(needed, steps));
        let so_far = self.carry(g, fold, steps, so_far, |this, g, at, so_far| {
            let first = g.scale(at, step);
            run(this, g, first, step, so_far)
        });
        let left = fixed.map_or(0, |terms| terms % step);
        let first = g.offset(count, -left);
        run(self, g, first, left, so_far)
    }

    /// Takes the `terms` that the `inner` variables give at the current point of the others.
    fn fold_row(
        &mut self,
        g: &mut Graph,
        fold: &Fold,
        inner: &[(Var, Id)],
        terms: i64,
        so_far: State,
    ) -> State {
        let first = match fold.op().filter(|_| g.ty(so_far[0]) == Type::Real) {
            Some(ReduceOp::Max | ReduceOp::Min) if terms > 1 => g.first_state(fold),
            // Adding to -0 changes nothing, and so costs nothing.
            Some(ReduceOp::Sum) if !inner.is_empty() && adds_up_a_box(g, fold) => {
                vec![g.real(-0.0)]
            }
            _ => return self.fold_over(g, fold, inner, so_far, None),
        };
        // a + b + c + d = (a + b) + (c + d), so overlapping windows share their rows' results.
        let row = self.fold_over(g, fold, inner, first, None);
        g.combine(fold, &so_far, &row)
    }

    /// The state after the term at the current point, if `valid` holds there.
    pub(super) fn step(&mut self, g: &mut Graph, fold: &Fold, so_far: State, valid: Id) -> State {
        if self.over_budget(g) {
            return so_far;
        }
        let next = match &fold.rule {
            Rule::Plain(ReduceOp::Sum) if g.ty(so_far[0]) == Type::Real => {
                return vec![self.add_term(g, fold.body[0], so_far[0], valid)];
            }
            Rule::Written(written) => {
                let state = g.state_at(&written.state, &so_far);
                self.at(&state, |this| this.values(g, &fold.body))
            }
            // An idle integer is the identity, which keeps the range of the state narrow.
            _ if has_integers(g, &so_far) => {
                let (term, idle) = (self.values(g, &fold.body), g.first_state(fold));
                let term = g.select_state(valid, &term, &idle);
                return g.combine(fold, &so_far, &term);
            }
            _ => {
                let term = self.values(g, &fold.body);
                g.combine(fold, &so_far, &term)
            }
        };
        g.select_state(valid, &next, &so_far)
    }

    /// The step of a sum of reals, which for a product is a multiply-add.
    fn add_term(&mut self, g: &mut Graph, body: Id, so_far: Id, valid: Id) -> Id {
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

    /// Carries `so_far` through `count` uses of `body`, which takes the index and the state.
    pub(super) fn carry(
        &mut self,
        g: &mut Graph,
        fold: &Fold,
        count: Id,
        so_far: State,
        body: impl FnOnce(&mut Self, &mut Graph, Id, State) -> State,
    ) -> State {
        let most = g.range(count).high;
        if most <= 0 {
            return so_far;
        }
        // Under a named rule integers combine in any order, so a step's own result, from the
        // identity, can set the range of the whole.
        let apart = fold.written().is_none() && has_integers(g, &so_far);
        let initial = match apart {
            true => g.first_state(fold),
            false => so_far.clone(),
        };
        let (var, (current, next)) = self.in_loop(g, count, |this, g, var| {
            let index = g.var(var);
            let new_current = |g: &mut Graph, like: Id, range: Interval| {
                g.external_of(g.ty(like), range, vec![var])
            };
            if !apart {
                let declared = fold.written().map_or(&fold.body, |rule| &rule.state);
                let current = declared.iter().map(|&id| new_current(g, id, g.range(id)));
                let current: State = current.collect();
                return (current.clone(), body(this, g, index, current));
            }
            let part = body(this, g, index, initial.clone());
            let current = part.iter().zip(&initial).map(|(&part, &identity)| {
                let range = match fold.op() {
                    Some(ReduceOp::Sum) => Interval::new(0, most).apply(IntOp::Mul, g.range(part)),
                    _ => Some(g.range(part).union(g.range(identity))),
                };
                new_current(g, part, range.unwrap_or(Interval::FULL))
            });
            let current: State = current.collect();
            let next = g.combine(fold, &current, &part);
            (current, next)
        });
        let mut accumulators = Vec::new();
        for (at, &current) in current.iter().enumerate() {
            self.definitions.insert(current, Definition::Current);
            let [initial, next] = [initial[at], next[at]].map(|id| match fold.written() {
                Some(_) => confined(g, id, g.range(current)),
                None => id,
            });
            accumulators.push(Accumulator {
                initial,
                current,
                next,
                result: current,
            });
        }
        let state = self.define_loop(g, var, count, accumulators);
        match apart {
            true => g.combine(fold, &so_far, &state),
            false => state,
        }
    }

    /// Gives each accumulator its result.
    fn define_loop(
        &mut self,
        g: &mut Graph,
        var: Var,
        count: Id,
        mut accumulators: Vec<Accumulator>,
    ) -> State {
        let definition = |accumulators: &[Accumulator]| Definition::Fold {
            var,
            count,
            accumulators: accumulators.into(),
        };
        let free = definition(&accumulators).free_vars(g);
        for each in &mut accumulators {
            each.result = g.external_of(g.ty(each.current), g.range(each.current), free.clone());
        }
        let state: State = accumulators.iter().map(|each| each.result).collect();
        let defined = state.iter().map(|&id| (id, definition(&accumulators)));
        self.definitions.extend(defined);
        state
    }
}

/// Whether the terms are reads, all with one weight, and each variable moves them along one axis.
fn adds_up_a_box(g: &mut Graph, sum: &Fold) -> bool {
    let (_, term) = g.as_guarded(sum.body[0]);
    let factors = g.as_exact_product(term).unwrap_or([term; 2]);
    factors.iter().any(|&id| match g.node(id) {
        Node::Load(_, index) => (sum.over.iter())
            .all(|&(var, _)| index.iter().filter(|&&at| g.mentions(at, var)).count() == 1),
        _ => false,
    })
}

/// If `id` adds up a run of terms and then runs of subtotals, which data count: all but the last, and the last.
fn last_run(g: &Graph, id: Id) -> Option<(Id, Arc<Fold>)> {
    let as_run = |id: Id| {
        let is_counted = |fold: &&Arc<Fold>| fold.header().any(|count| g.reads_data(count));
        (g.as_fold(id).filter(is_counted)).filter(|fold| fold.op() == Some(ReduceOp::Sum))
    };
    let Node::RealOp(RealOp::Add, a, b) = *g.node(id) else {
        return None;
    };
    [(a, b), (b, a)].into_iter().find_map(|(earlier, last)| {
        let last = as_run(last).filter(|sum| is_subtotal(g, sum.body[0]))?;
        (as_run(earlier).is_some() || last_run(g, earlier).is_some())
            .then(|| (earlier, last.clone()))
    })
}

/// Whether `term` reads a stored sum that data may skip, as those of a scatter's chunks are.
fn is_subtotal(g: &Graph, term: Id) -> bool {
    let Node::Load(tensor, _) = *g.node(term) else {
        return false;
    };
    matches!(g.tensor(tensor).source, Source::Map { value, .. } if g.as_skippable(value).is_some())
}

fn has_integers(g: &Graph, state: &[Id]) -> bool {
    state.iter().any(|&id| g.ty(id) == Type::Int)
}

/// A state keeps its declared range only for rows that exist, and a tile may overhang them.
fn confined(g: &mut Graph, value: Id, range: Interval) -> Id {
    match g.ty(value) == Type::Int && !g.range(value).within(range) {
        true => g.clamp(value, range.low, range.high),
        false => value,
    }
}
