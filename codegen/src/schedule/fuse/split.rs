//! Readying long reductions for teams, and giving their parts a kernel of their own.

use std::sync::Arc;

use super::cut::Cut;
use super::shape::{Longest, own_reductions};
use super::{Fuser, Stage};
use crate::DType;
use crate::ir::{
    Comparison, Fold, Graph, Id, IntOp, Node, RealOp, ReduceOp, TensorId, Type, Var, ceil_div,
};
use crate::schedule::group::{Group, fixed_terms};
use crate::transform::{load_at, mentioned, one_per_axis};

/// One thread adds at most this many reals in a row before it starts a new subtotal.
const LONGEST_RUN: i64 = 4096;
/// An inner reduction this long is worth a stage of its own.
const LONG_INNER: i64 = 256;
/// So is a shorter one along memory, if it has this many results.
const MANY_ROWS: i64 = 4096;
/// Or one of this length for each term of the outer sum, whose few teams would have all the work.
const HEAVY_TERM: i64 = 32;

/// `root`, with `state` in the place of the components of `fold`.
fn replace(graph: &mut Graph, root: Id, fold: &Fold, state: &[Id]) -> Id {
    graph.rewrite(&[root], |graph, id| match graph.node(id) {
        Node::Fold(found, component) if **found == *fold => state[*component],
        _ => id,
    })[0]
}

impl Fuser<'_> {
    /// Rewrites a stage so that teams can share out its long reductions.
    pub(super) fn expose_reductions(&mut self, mut stage: Stage) {
        let value = self.program.graph.rewrite(&[stage.value], |graph, id| {
            join_pieces(graph, id).unwrap_or_else(|| join_nested(graph, id))
        })[0];
        self.redefine(&mut stage, value);
        self.pad_ragged_rows(&mut stage);
        self.store_inner_reductions(&mut stage);
        // Lanes take terms out of order, so the first of two zeros wins only by its place.
        if let Some(longest) = self.longest(&stage)
            && longest.by_teams
            && self.memory.is_output(stage.tensor)
            && let Some(op @ (ReduceOp::Max | ReduceOp::Min)) = longest.fold.op()
            && self.program.graph.ty(longest.id) == Type::Real
        {
            let (graph, fold) = (&mut self.program.graph, &longest.fold);
            let place = graph.flatten_vars(&fold.vars());
            let winner = graph.winner(op, &fold.over, fold.body[0], place);
            let value = replace(graph, stage.value, fold, &winner);
            self.redefine(&mut stage, value);
        }
    }

    /// Runs a reduction over part of a row, as under a causal mask, over the whole row with a guard.
    fn pad_ragged_rows(&mut self, stage: &mut Stage) {
        // Within a sum over the rows, it can then get a stage of its own.
        let outers = own_reductions(&self.program.graph, &stage.vars, &[stage.value]);
        let mut rows = stage.vars.clone();
        rows.extend(outers.iter().flat_map(|outer| outer.1.vars()));
        for id in self
            .program
            .graph
            .reachable(&[stage.value])
            .into_iter()
            .rev()
        {
            let graph = &mut self.program.graph;
            let Node::Fold(declared, component) = graph.node(id).clone() else {
                continue;
            };
            let ragged = with_inner(graph, &declared).unwrap_or_else(|| Fold::clone(&declared));
            let (free, vars) = (graph.free_vars(id).to_vec(), ragged.vars());
            let reads = graph.tensors_read(&ragged.body).into_iter();
            let elements = reads.map(|tensor| graph.tensor(tensor).elements()).max();
            let terms = graph.points(&vars);
            let loops_per_term = graph.reachable(&ragged.body).into_iter().any(|inner| {
                matches!(graph.node(inner), Node::Fold(..))
                    && vars.iter().any(|&var| graph.mentions(inner, var))
            });
            // Padded, it must still amount to about one pass over its input.
            if fixed_terms(graph, &ragged).is_some()
                || !ragged.commutes()
                || loops_per_term
                || !free.iter().all(|var| rows.contains(var))
                || graph.points(&free).saturating_mul(terms) / 2 >= elements.unwrap_or(0)
            {
                continue;
            }
            let mut padded = ragged.clone();
            for &(var, count) in &ragged.over {
                let at = graph.var(var);
                let exists = graph.compare(Comparison::Less, at, count);
                graph.skip_unless(&mut padded, exists);
            }
            padded.over = graph.whole_extents(&vars);
            let state = graph.fold(padded);
            if let Some(padded) = graph.as_fold(state[component]).cloned()
                && self.assess(&free, state[component], padded, terms).by_teams
            {
                let value = replace(&mut self.program.graph, stage.value, &declared, &state);
                self.redefine(stage, value);
            }
        }
    }

    /// Gives a long reduction inside another a stage, where one lane alone would crawl through it.
    fn store_inner_reductions(&mut self, stage: &mut Stage) {
        while let Some((free, fold)) = self.long_inner_reduction(stage) {
            let graph = &mut self.program.graph;
            let name = format!("inner sums of {}", graph.tensor(stage.tensor).name);
            let mut state = graph.fold(Fold::clone(&fold));
            for component in &mut state {
                let axes = one_per_axis(&free);
                let tensor = graph.new_map(&name, exact_dtype(graph, *component), axes, *component);
                *component = load_at(graph, tensor, &free);
            }
            self.replace_fold(stage, &fold, &state);
        }
    }

    /// One of those, and the variables that it follows.
    fn long_inner_reduction(&self, stage: &Stage) -> Option<(Vec<Var>, Arc<Fold>)> {
        let graph = &self.program.graph;
        let mut outers = own_reductions(graph, &stage.vars, &[stage.value]).into_iter();
        outers.find_map(|(_, outer, _)| {
            let vars = [stage.vars.clone(), outer.vars()].concat();
            own_reductions(graph, &vars, &outer.body)
                .into_iter()
                .rev()
                .find_map(|(id, fold, terms)| {
                    let free = mentioned(graph, &vars, &[id]);
                    outer.over.iter().find(|(var, _)| free.contains(var))?;
                    let reads = graph.tensors_read(&[id]).into_iter();
                    let elements = reads.map(|read| graph.tensor(read).elements()).max()?;
                    let rows = graph.points(&free);
                    let is_a_pass = rows >= MANY_ROWS && rows.saturating_mul(terms) / 2 < elements;
                    let inner = self.assess(&free, id, fold.clone(), terms);
                    let for_teams =
                        inner.by_teams && (terms >= LONG_INNER || is_a_pass && inner.along_memory);
                    let is_each_term = outer.over.iter().all(|(var, _)| free.contains(var));
                    (for_teams || is_a_pass && is_each_term && terms >= HEAVY_TERM)
                        .then_some((free, fold))
                })
        })
    }

    pub(super) fn split_if_long(&mut self, mut stage: Stage) {
        if self.has_teams(stage.tensor) {
            return;
        }
        // A kernel that computes this stage on chip can store it too, with no pass of its own.
        let is_on_chip = self.ever_on_chip.contains(&stage.tensor);
        let is_whole = is_on_chip && self.rows_of(&stage).is_some();
        while !is_whole && let Some(longest) = self.next_to_split(&stage) {
            self.split(&mut stage, &longest);
        }
        if is_whole || self.longest(&stage).is_some_and(|longest| longest.by_teams) {
            self.decisions.entry(stage.tensor).or_default().rows = Some(stage.vars);
        }
    }

    fn next_to_split(&self, stage: &Stage) -> Option<Longest> {
        let reductions = own_reductions(&self.program.graph, &stage.vars, &[stage.value]);
        let mut assessed = (reductions.into_iter())
            .map(|(id, fold, terms)| self.assess(&stage.vars, id, fold, terms));
        assessed.find(|longest| longest.parts > 1)
    }

    pub(super) fn split(&mut self, stage: &mut Stage, longest: &Longest) {
        let graph = &mut self.program.graph;
        let cut = Cut::new(graph, longest, longest.parts);
        let part = cut.part_of(graph, &longest.fold);
        // The components read the same data on the same rows, so their maps become one kernel.
        let components = graph.fold(part).into_iter();
        let partials = Vec::from_iter(components.map(|each| self.part_by_teams(stage, &cut, each)));
        let graph = &mut self.program.graph;
        let (part, stored) = stored_parts(graph, stage, &partials, &cut.parts);
        let state = graph.fold_parts(&longest.fold, part, &stored);
        let state = cut.with_rest(graph, &longest.fold, state);
        self.replace_fold(stage, &longest.fold, &state);
    }

    /// A map of the `value` of each part, which a team computes.
    pub(super) fn part_by_teams(&mut self, stage: &Stage, cut: &Cut, value: Id) -> TensorId {
        let partial = self.partial_tensor(stage, &cut.parts, value);
        let mut rows = [&cut.parts[..], &stage.vars[..]].concat();
        rows.retain(|&var| self.program.graph.extent(var) != 1);
        self.decisions.entry(partial).or_default().rows = Some(rows);
        partial
    }

    pub(super) fn replace_fold(&mut self, stage: &mut Stage, fold: &Fold, state: &[Id]) {
        let value = replace(&mut self.program.graph, stage.value, fold, state);
        self.redefine(stage, value);
    }

    /// A map over `parts` and then the stage's own axes.
    pub(super) fn partial_tensor(&mut self, stage: &Stage, parts: &[Var], value: Id) -> TensorId {
        let graph = &mut self.program.graph;
        let name = format!("parts of {}", graph.tensor(stage.tensor).name);
        let axes = [&[parts.to_vec()], &stage.axes[..]].concat();
        graph.new_map(name, exact_dtype(graph, value), axes, value)
    }
}

/// A variable for all `parts`, and what each of the `partials` holds there.
pub fn stored_parts(
    graph: &mut Graph,
    stage: &Stage,
    partials: &[TensorId],
    parts: &[Var],
) -> (Var, Vec<Id>) {
    let part = graph.new_var(graph.points(parts));
    let mut index = vec![graph.var(part)];
    index.extend(stage.axes.iter().map(|axis| graph.flatten_vars(axis)));
    (
        part,
        partials
            .iter()
            .map(|&partial| graph.load(partial, &index))
            .collect(),
    )
}

/// The type in which a value is stored without loss.
pub fn exact_dtype(graph: &Graph, value: Id) -> DType {
    match graph.ty(value) {
        Type::Real => graph.precision(),
        _ => DType::I64,
    }
}

/// A reduction of a like one whose length does not follow its variables, as one over those of both.
fn with_inner(graph: &Graph, outer: &Fold) -> Option<Fold> {
    let inner = graph
        .as_fold(outer.body[0])
        .filter(|inner| inner.op().is_some() && inner.op() == outer.op())?;
    let is_apart = |&(var, _): &(Var, Id)| {
        inner
            .over
            .iter()
            .all(|&(own, count)| own != var && !graph.mentions(count, var))
    };
    outer.over.iter().all(is_apart).then(|| Fold {
        over: [&outer.over[..], &inner.over[..]].concat().into(),
        ..Fold::clone(inner)
    })
}

/// A long reduction of a like reduction is one reduction over the variables of both.
fn join_nested(graph: &mut Graph, id: Id) -> Id {
    let first = graph.as_fold(id).and_then(|outer| with_inner(graph, outer));
    let joined = std::iter::successors(first, |outer| with_inner(graph, outer))
        .take_while(|joined| fixed_terms(graph, joined).is_some())
        .last();
    match joined.filter(|joined| fixed_terms(graph, joined) >= Some(LONG_INNER)) {
        Some(joined) => graph.fold(joined)[0],
        None => id,
    }
}

/// `(c ? Σ a : 0) + (d ? Σ b : 0) = Σ (c ? a : 0) + (d ? b : 0)`, which takes one walk for both pieces of
/// an axis.
fn join_pieces(graph: &mut Graph, id: Id) -> Option<Id> {
    let Node::RealOp(RealOp::Add, left, right) = *graph.node(id) else {
        return None;
    };
    let [(c, a), (d, b)] = [left, right].map(|side| graph.as_guarded(side));
    let terms = fixed_terms(graph, graph.as_fold(a)?)?;
    let (a, b) = (graph.as_reduce(a)?, graph.as_reduce(b)?);
    let is_apart = |condition: Id| {
        graph.as_bool(condition).is_none()
            && a.vars().iter().all(|&var| !graph.mentions(condition, var))
    };
    let suits = [a.op, b.op] == [ReduceOp::Sum; 2]
        && a.over == b.over
        && terms >= LONG_INNER
        && is_apart(c)
        && is_apart(d);
    suits.then(|| {
        let [left, right] =
            [(c, a.body), (d, b.body)].map(|(condition, term)| graph.guarded(condition, term));
        let term = graph.real_op(RealOp::Add, left, right);
        graph.reduce(ReduceOp::Sum, &a.over, term)
    })
}

/// Gives subtotals to every long sum of reals that one thread does.
pub fn block_long_sums(graph: &mut Graph, group: &mut Group) {
    let blocked = graph.rewrite(&group.values(), |graph, id| match graph.as_reduce(id) {
        Some(reduce)
            if reduce.op == ReduceOp::Sum
                && graph.ty(id) == Type::Real
                && !group.shares(graph, id) =>
        {
            blocked_sum(graph, &reduce.over, reduce.body)
        }
        _ => id,
    });
    for (sink, value) in group.sinks.iter_mut().zip(blocked) {
        sink.value = value;
    }
}

fn blocked_sum(graph: &mut Graph, over: &[(Var, Id)], body: Id) -> Id {
    let most = |&(var, count): &(Var, Id)| graph.range(count).high.clamp(0, graph.extent(var));
    let terms = over.iter().map(most).fold(1, i64::saturating_mul);
    match *over {
        _ if terms <= LONGEST_RUN => graph.reduce(ReduceOp::Sum, over, body),
        [(var, count)] => {
            let cut = [ceil_div(terms, LONGEST_RUN), LONGEST_RUN].map(|size| graph.new_var(size));
            let (count, run) = (graph.clamp(count, 0, terms), graph.var(cut[0]));
            let at = graph.flatten_vars(&cut);
            let term = graph.substitute(body, &[(var, at)]);
            let left = graph.linear(&[(count, 1), (run, -LONGEST_RUN)], 0);
            let length = graph.with_constant(IntOp::Min, left, LONGEST_RUN);
            let subtotal = graph.reduce(ReduceOp::Sum, &[(cut[1], length)], term);
            let rounded_up = graph.offset(count, LONGEST_RUN - 1);
            let runs = graph.div_by(rounded_up, LONGEST_RUN);
            blocked_sum(graph, &[(cut[0], runs)], subtotal)
        }
        _ => {
            let subtotal = blocked_sum(graph, &over[1..], body);
            blocked_sum(graph, &over[..1], subtotal)
        }
    }
}
