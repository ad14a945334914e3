//! Folds whose step is written, products, and sorts.

use super::cut::Terms;
use super::faults::Fault;
use super::loops::{Nest, affine_terms};
use super::state::{Binder, Result, Val};
use crate::front::decl::tree::{Builtin, ExprId, Loop, Pattern};
use crate::ir::{Combine, Fold, Graph, Id, IntOp, Interval, Node, RealOp, Rule, Type, Written};
use crate::transform::sort::{self, Keys};

/// The most scalars in a state.
const LARGEST_STATE: usize = 256;

impl Binder<'_> {
    pub fn fold(
        &mut self,
        range: &Loop,
        is_reversed: bool,
        first: ExprId,
        (pattern, next): (&Pattern, ExprId),
    ) -> Result<Val> {
        let (like, mut first) = (self.eval(first)?, Vec::new());
        self.spread(&like, &mut first)?;
        let mut nest = self.open_loops(std::slice::from_ref(range))?;
        if let (&Loop::Range(slot, ..), true) = (range, is_reversed) {
            let taken = self.graph.var(nest.over[0].0);
            nest.indices[0] = self.graph.linear(&[(nest.ends[0][1], 1), (taken, -1)], -1);
            self.frame.slots[slot] = Some(Val::Scalar(nest.indices[0]));
        }
        let last = self.carry(nest, first, |binder, state| {
            let state = binder.gathered(&like, &mut state.iter().copied());
            binder.assign(pattern, state)?;
            let (next, mut scalars) = (binder.eval(next)?, Vec::new());
            binder.spread(&next, &mut scalars).map(|()| scalars)
        })?;
        Ok(self.gathered(&like, &mut last.into_iter()))
    }

    /// Appends the scalars of a state, with an integer for each bool.
    fn spread(&mut self, state: &Val, scalars: &mut Vec<Id>) -> Result<()> {
        if let Val::Items(items) = state {
            return items.iter().try_for_each(|item| self.spread(item, scalars));
        }
        let (value, one) = (self.scalar(state)?, self.graph.int(1));
        scalars.push(match self.graph.ty(value) {
            Type::Bool => self.graph.guarded(value, one),
            _ => value,
        });
        match scalars.len() {
            ..=LARGEST_STATE => Ok(()),
            _ => self.refuse(format!(
                "the state of a fold may have at most {LARGEST_STATE} values"
            )),
        }
    }

    /// The inverse of [`Self::spread`].
    fn gathered(&mut self, like: &Val, scalars: &mut dyn Iterator<Item = Id>) -> Val {
        if let Val::Items(items) = like {
            return Val::Items(
                items
                    .iter()
                    .map(|item| self.gathered(item, scalars))
                    .collect(),
            );
        }
        let value = scalars.next().expect("a state keeps its size");
        Val::Scalar(match *like {
            Val::Scalar(id) if self.graph.ty(id) == Type::Bool => self.graph.at_least(value, 1),
            _ => value,
        })
    }

    /// The state after `step` has run at each point of the open loops, which this ends.
    fn carry(
        &mut self,
        mut nest: Nest,
        first: Vec<Id>,
        step: impl FnOnce(&mut Self, &[Id]) -> Result<Vec<Id>>,
    ) -> Result<Vec<Id>> {
        let new = |&id: &Id| self.graph.new_state(self.graph.ty(id), Interval::FULL);
        let mut state = Vec::from_iter(first.iter().map(new));
        let mut next = step(self, &state)?;
        if next.len() != state.len() {
            return self.mistyped("a state like the first");
        }
        for (next, &state) in next.iter_mut().zip(&state) {
            *next = self.as_element(*next, self.graph.ty(state))?;
        }
        // A counter has a range, which rules its overflow out and keeps its steps free of faults.
        let (graph, steps) = (
            &mut self.graph,
            Vec::from_iter(nest.over.iter().map(|over| over.0)),
        );
        let mut pairs = Vec::new();
        for ((state, &first), &next) in state.iter_mut().zip(&first).zip(&next) {
            if let Some(range) = bounds(graph, [first, *state, next], graph.points(&steps)) {
                let open = std::mem::replace(state, graph.new_state(Type::Int, range));
                pairs.extend(graph.state_at(&[open], &[*state]));
            }
        }
        let vars = Vec::from_iter(state.iter().map(|&id| graph.free_vars(id)[0]));
        let (mut values, mut carried) = (graph.substitute_all(&next, pairs.clone()), Vec::new());
        for mut fault in self.take_faults(nest.first_fault) {
            fault.bad = self.graph.substitute(fault.bad, &pairs);
            if vars.iter().any(|&var| self.graph.mentions(fault.bad, var)) {
                values.push(self.graph.is_raised(fault.bad));
                carried.push(fault);
            } else {
                self.faults.push(fault);
            }
        }
        self.close_loops(&mut nest, &mut values, Terms::Ordered);
        self.guard_counts(&mut nest.over, &[&values[..], &first].concat());
        let bads = values.split_off(state.len());
        let fold = |graph: &mut Graph, [state, first, next]: [&[Id]; 3]| {
            let written = Written {
                state: state.into(),
                first: first.into(),
                combine: None,
            };
            in_order(graph, &nest, written, next)
        };
        // A fault that hangs on the state is found by a fold that carries a flag beside it.
        for (bad, fault) in bads.into_iter().zip(carried) {
            let graph = &mut self.graph;
            let [lowered, raised] = [0, 1].map(|flag| graph.int(flag));
            let flag = graph.new_state(Type::Int, Interval::new(0, 1));
            let parts = [
                (&state, flag),
                (&first, lowered),
                (&values, graph.select(bad, raised, flag)),
            ];
            let [state, first, next] = parts.map(|(own, flag)| [own, &[flag][..]].concat());
            let flag = fold(graph, [&state, &first, &next])[state.len() - 1];
            let bad = graph.at_least(flag, 1);
            self.faults.push(Fault {
                bad,
                confines: None,
                ..fault
            });
        }
        Ok(fold(&mut self.graph, [&state, &first, &values]))
    }

    pub fn product(&mut self, mut nest: Nest, term: Id) -> Result<Id> {
        if self.graph.ty(term) != Type::Real {
            let (term, one) = (self.of_type(term, Type::Int)?, self.graph.int(1));
            let step = |binder: &mut Self, so_far: &[Id]| {
                Ok(vec![binder.builtin(
                    Builtin::Mul,
                    &[so_far[0], term],
                    &[],
                )?])
            };
            return Ok(self.carry(nest, vec![one], step)?[0]);
        }
        let mut term = [term];
        self.close_loops(&mut nest, &mut term, Terms::Ordered);
        self.guard_counts(&mut nest.over, &term);
        let graph = &mut self.graph;
        let [so_far, earlier, later] =
            [(); 3].map(|()| graph.new_state(Type::Real, Interval::FULL));
        let combine = Combine {
            earlier: Box::new([earlier]),
            later: Box::new([later]),
            both: Box::new([graph.real_op(RealOp::Mul, earlier, later)]),
            commutes: true,
        };
        let fold = Fold {
            over: nest.over.into(),
            body: Box::new([graph.real_op(RealOp::Mul, so_far, term[0])]),
            rule: Rule::Written(Written {
                state: Box::new([so_far]),
                first: Box::new([graph.real(1.0)]),
                combine: Some(combine),
            }),
        };
        Ok(graph.fold(fold)[0])
    }

    pub fn sort(
        &mut self,
        loops: &[Loop],
        key: ExprId,
        rank: ExprId,
        is_descending: bool,
    ) -> Result<Id> {
        let mut nest = self.open_loops(loops)?;
        let key = self.eval(key)?;
        let mut key = [self.scalar(&key)?];
        if self.graph.ty(key[0]) == Type::Bool {
            return self.mistyped("a number");
        }
        self.close_loops(&mut nest, &mut key, Terms::Ordered);
        let at = self.typed(rank, Type::Int)?;

        let graph = &mut self.graph;
        let (vars, counts): (Vec<_>, Vec<_>) = (nest.over.iter())
            .map(|&(var, count)| (var, graph.clamp(count, 0, graph.extent(var))))
            .unzip();
        let (place, total) = (graph.new_var(graph.points(&vars)), graph.product(&counts));
        let position = graph.var(place);
        let point = vars.into_iter().zip(graph.unflatten_by(position, &counts));
        let key = sort::ordered(graph, key[0], is_descending);
        let key = graph.substitute(key, &Vec::from_iter(point));
        let inside = graph.in_length(at, total);
        let bad = graph.not(inside);
        self.fault(bad, |binder| {
            let keys = binder
                .graph
                .as_int(total)
                .map(|total| format!(" 0..{total}"));
            format!(
                "a rank in a sort is out of range{}",
                keys.unwrap_or_default()
            )
        });
        let keys = Keys::first(&mut self.graph, place, total, key);
        sort::place(&mut self.graph, keys, at).or_else(|error| self.refuse(error))
    }
}

/// The last state of a fold over all ranges of `nest`.
fn in_order(graph: &mut Graph, nest: &Nest, written: Written, next: &[Id]) -> Vec<Id> {
    let fold = Fold {
        over: nest.over[..].into(),
        body: next.into(),
        rule: Rule::Written(written),
    };
    let fold = graph.renamed(&fold);
    graph.fold(fold)
}

/// A range that an integer `state` keeps for so many `steps`, if each step sets it to something
/// bounded or moves it by something bounded.
fn bounds(graph: &Graph, [first, state, next]: [Id; 3], steps: i64) -> Option<Interval> {
    (graph.ty(state) == Type::Int).then_some(())?;
    let (mut starts, mut moves) = (graph.range(first), Interval::point(0));
    let (mut pending, mut seen) = (vec![next], Vec::new());
    while let Some(id) = pending.pop() {
        if seen.len() > LARGEST_STATE {
            return None;
        }
        seen.push(id);
        if let Node::Select(_, then, otherwise) = *graph.node(id) {
            pending.extend([then, otherwise]);
            continue;
        }
        let (terms, constant) = affine_terms(graph, &[(id, 1), (state, -1)]);
        let by = terms
            .iter()
            .try_fold(Interval::point(constant), |sum, &(term, k)| {
                sum.apply(
                    IntOp::Add,
                    graph.range(term).apply(IntOp::Mul, Interval::point(k))?,
                )
            });
        match by.filter(|_| graph.range(id) == Interval::FULL) {
            Some(by) => moves = moves.union(by),
            None => starts = starts.union(graph.range(id)),
        }
    }
    let range = starts.apply(IntOp::Add, moves.apply(IntOp::Mul, Interval::point(steps))?)?;
    Some(range).filter(|&range| range != Interval::FULL)
}
