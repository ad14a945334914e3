//! The form of a map that an executor computes in one walk along each row.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::running::{has_running, is_running, rows_of};
use crate::ir::{Fold, Graph, Id, Interval, Node, RealOp, ReduceOp, Source, TensorId, Type, Var};
use crate::transform::build::unflatten_vars;

/// The most values that one walk carries, as they must stay in registers.
const MOST_STATES: usize = 64;

/// Gives `value` to the element of `tensor` at `index`, at each point of `vars` where `guard` holds.
/// Each fold in it that runs has `position` steps, or one more.
#[derive(Clone, Debug)]
pub struct Scan {
    pub tensor: TensorId,
    /// In the order of the tensor's axes, and with `position` among them.
    pub vars: Vec<Var>,
    pub position: Var,
    /// A variable that shares out the terms of a sum of states. In `value` one sum is over it.
    pub across: Option<Var>,
    pub guard: Id,
    pub index: Vec<Id>,
    pub value: Id,
}

/// What a walk carries for one fold.
pub struct Strand {
    pub fold: Arc<Fold>,
    /// Stands for the state before the step at the current position.
    pub state: Vec<Id>,
    pub first: Vec<Id>,
    /// The state after it, if the fold's own variable has the position's value.
    pub next: Vec<Id>,
}

impl Strand {
    pub fn step(&self) -> Var {
        self.fold.over[0].0
    }
}

impl Scan {
    /// `None` unless the tensor is a map whose running folds all grow, or all shrink, by one step
    /// along one of its variables.
    pub fn of(graph: &mut Graph, tensor: TensorId) -> Option<Scan> {
        Scan::in_parts(graph, tensor, 1)
    }

    /// Likewise, with so many walks for each row if they can share a sum of states equally.
    pub fn in_parts(graph: &mut Graph, tensor: TensorId, parts: i64) -> Option<Scan> {
        let definition = graph.tensor(tensor);
        let Source::Map { axes, value } = definition.source.clone() else {
            return None;
        };
        (!definition.has_lengths() && definition.elements() > 0 && has_running(graph, value))
            .then_some(())?;
        let (mut vars, part) = (axes.concat(), graph.new_var(parts));
        let value = written_out(graph, value, part)?;
        vars.push(part);
        vars.retain(|&var| graph.extent(var) > 1);
        let mut along = None;
        for id in graph.reachable(&[value]) {
            let Some(fold) = graph.as_fold(id).filter(|fold| is_running(graph, fold)) else {
                continue;
            };
            let count = graph.as_linear(fold.over[0].1);
            let [(term, slope @ (1 | -1))] = count.terms[..] else {
                return None;
            };
            let Node::Var(var) = *graph.node(term) else {
                return None;
            };
            let least = graph.range(fold.over[0].1).low;
            let suits = (0..=1).contains(&least)
                && graph.extent(var) - 1 + least <= graph.extent(fold.over[0].0)
                && graph.free_vars(id).iter().all(|var| vars.contains(var))
                && !graph
                    .node(id)
                    .operands()
                    .iter()
                    .any(|&part| has_running(graph, part))
                && *along.get_or_insert((var, slope)) == (var, slope);
            suits.then_some(())?;
        }
        let (position, slope) = along?;
        let mut roots = Vec::from_iter(axes.iter().map(|axis| graph.flatten_vars(axis)));
        roots.push(value);
        if slope < 0 {
            let at = graph.var(position);
            let mirrored = graph.linear(&[(at, -1)], graph.extent(position) - 1);
            roots = graph.substitute_all(&roots, vec![(position, mirrored)]);
        }
        let part_number = graph.var(part);
        let scan = Scan {
            tensor,
            vars,
            position,
            across: (parts > 1).then_some(part),
            guard: graph.equals(part_number, 0),
            value: roots.pop()?,
            index: roots,
        };
        let folds = scan.folds(graph);
        let states: usize = folds.iter().map(|fold| fold.body.len()).sum();
        (folds.len() == 1 || states <= MOST_STATES).then_some(scan)
    }

    /// The variables of which each point is a walk.
    pub fn rows(&self) -> Vec<Var> {
        let rows = self.vars.iter().filter(|&&var| var != self.position);
        rows.copied().collect()
    }

    /// The folds that the walk carries.
    pub fn folds(&self, graph: &Graph) -> Vec<Arc<Fold>> {
        let mut folds = Vec::new();
        for id in graph.reachable(&[self.value]) {
            if let Some(fold) = graph.as_fold(id)
                && self.carries(graph, fold)
                && !folds.contains(fold)
            {
                folds.push(fold.clone());
            }
        }
        folds
    }

    /// Whether a long walk would lose the digits of its later terms.
    pub fn adds_reals(&self, graph: &Graph) -> bool {
        let is_real = |fold: &Fold| graph.ty(fold.body[0]) == Type::Real;
        (self.folds(graph).iter()).any(|fold| fold.op() == Some(ReduceOp::Sum) && is_real(fold))
    }

    pub(super) fn carries(&self, graph: &Graph, fold: &Fold) -> bool {
        let [(_, count)] = fold.over[..] else {
            return false;
        };
        let count = graph.as_linear(count);
        let rows = rows_of(graph, fold);
        matches!(count.terms[..], [(term, 1)] if *graph.node(term) == Node::Var(self.position))
            && (0..=1).contains(&count.constant)
            && rows
                .iter()
                .all(|row| *row != self.position && self.vars.contains(row))
    }

    /// What the walk carries, and its value in terms of that.
    pub fn strands(&self, graph: &mut Graph) -> (Vec<Strand>, Id) {
        let mut strands = Vec::new();
        let value = with_states(graph, self.value, |graph, fold| {
            self.carries(graph, fold).then(|| {
                let strand = strand(graph, fold);
                let takes_own_step = graph.as_linear(fold.over[0].1).constant == 1;
                let state = if takes_own_step {
                    &strand.next
                } else {
                    &strand.state
                }
                .clone();
                strands.push(strand);
                state
            })
        });
        (strands, value)
    }
}

/// `value`, with each short reduction of running folds written out, which gives each of its terms a
/// state of its own. If `part` has several values, there must be one sum, whose terms they share.
fn written_out(graph: &mut Graph, value: Id, part: Var) -> Option<Id> {
    let (parts, mut sums) = (graph.extent(part), 0);
    let value = with_states(graph, value, |graph, fold| {
        let (op, vars) = (
            fold.op().filter(|_| has_running(graph, fold.body[0]))?,
            fold.vars(),
        );
        let is_whole =
            (fold.over.iter()).all(|&(var, count)| graph.as_int(count) == Some(graph.extent(var)));
        let terms =
            Some(graph.points(&vars)).filter(|&terms| is_whole && terms <= MOST_STATES as i64)?;
        (terms % parts == 0 && (parts == 1 || op == ReduceOp::Sum) && sums < MOST_STATES)
            .then_some(())?;
        sums += 1;
        let number = graph.var(part);
        let term = |at: i64| {
            let point = graph.linear(&[(number, terms / parts)], at);
            let pairs = unflatten_vars(graph, &vars, point);
            graph.substitute(fold.body[0], &pairs)
        };
        let own = Vec::from_iter((0..terms / parts).map(term)).into_iter();
        let own = own.reduce(|so_far, next| match *graph.node(next) {
            Node::RealOp(RealOp::Mul, a, b) if op == ReduceOp::Sum => graph.mul_add(a, b, so_far),
            _ => graph.combine_by(op, so_far, next),
        })?;
        Some(vec![graph.reduce_all(op, &[part], own)])
    });
    (parts == 1 || sums == 1).then_some(value)
}

/// The state is a new one, as folds that differ in their counts alone have the same.
fn strand(graph: &mut Graph, fold: &Arc<Fold>) -> Strand {
    let first = graph.first_state(fold);
    let new = |&id: &Id| graph.new_state(graph.ty(id), Interval::FULL);
    let state = Vec::from_iter(first.iter().map(new));
    let next = match fold.written() {
        Some(written) => graph.substitute_all(&fold.body, graph.state_at(&written.state, &state)),
        None => graph.combine(fold, &state, &fold.body),
    };
    Strand {
        fold: fold.clone(),
        state,
        first,
        next,
    }
}

/// `root`, with the last state of a fold replaced wherever `replace` gives another. It is asked once
/// for each fold.
pub(super) fn with_states(
    graph: &mut Graph,
    root: Id,
    mut replace: impl FnMut(&mut Graph, &Arc<Fold>) -> Option<Vec<Id>>,
) -> Id {
    let mut states = FxHashMap::default();
    graph.rewrite(&[root], |graph, id| {
        let Node::Fold(fold, component) = graph.node(id).clone() else {
            return id;
        };
        let state = states
            .entry(fold)
            .or_insert_with_key(|fold| replace(graph, fold));
        state.as_ref().map_or(id, |state| state[component])
    })[0]
}
