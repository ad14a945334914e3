//! Summing down columns in the kernel that works along the rows.
//!
//! A norm's weight gradient sums over all rows what its input gradient reads row by row. Each team
//! therefore steps through several rows and keeps its part of the column sums in registers.

use super::split::{exact_dtype, stored_parts};
use super::{Fuser, Stage};
use crate::ir::{Graph, Id, IntOp, Node, ReduceOp, TensorId, Type, Var, ceil_div};
use crate::schedule::access::Access;

/// The lengths of row for which a team's registers hold the sums.
const ROW_LENGTHS: std::ops::RangeInclusive<i64> = 16..=16384;
const FEW_TERMS: i64 = 4;
/// Fewer steps would make the partial sums rival the input in size; more would hurt accuracy.
const STEPS: (i64, i64) = (8, 1024);

/// Row `team × steps + step` of `rows`.
#[derive(Clone, Copy, Debug)]
pub struct Stepping {
    pub team: Var,
    pub step: Var,
    pub rows: i64,
}

impl Stepping {
    /// The values of `vars` at the current row, and whether there is such a row.
    pub fn row(self, graph: &mut Graph, vars: &[Var]) -> (Vec<(Var, Id)>, Id) {
        let row = graph.flatten_vars(&[self.team, self.step]);
        row_at(graph, row, vars)
    }
}

/// The values of `vars` at a row-major `position`, and whether they reach that far.
pub fn row_at(graph: &mut Graph, position: Id, vars: &[Var]) -> (Vec<(Var, Id)>, Id) {
    let exists = graph.below(position, graph.points(vars));
    let row = graph.with_constant(IntOp::Min, position, graph.points(vars) - 1);
    let sizes: Vec<i64> = vars.iter().map(|&var| graph.extent(var)).collect();
    let values = graph.unflatten(row, &sizes);
    (vars.iter().copied().zip(values).collect(), exists)
}

impl Fuser<'_> {
    pub(super) fn step_through_rows(&mut self, mut stage: Stage) {
        let Some(longest) = self.longest(&stage) else {
            return;
        };
        let graph = &self.program.graph;
        let length = graph.points(&stage.vars);
        if longest.along_memory
            || longest.fold.op() != Some(ReduceOp::Sum)
            || graph.ty(longest.id) != Type::Real
            || !ROW_LENGTHS.contains(&length)
            || longest.terms < 64 * STEPS.0
        {
            return;
        }
        // A row may give each column a few terms, as its pieces do.
        let (vars, row_counts) = (longest.fold.vars(), self.row_kernels(&stage, longest.id));
        let row_counts = Vec::from_iter(row_counts.iter().map(|(_, rows)| graph.points(rows)));
        let is_a_row = |&end: &usize| {
            row_counts.contains(&graph.points(&vars[..end]))
                && graph.points(&vars[end..]) <= FEW_TERMS
        };
        let Some(end) = (1..=vars.len()).rev().find(is_a_row) else {
            return;
        };
        let (reduced, rows) = (&vars[..end], graph.points(&vars[..end]));
        let lanes = (length / 16).clamp(8, 1024);
        let teams = i64::from(self.target.multiprocessors) * 1024 / lanes;
        let steps = (ceil_div(rows, teams) as u64).next_power_of_two() as i64;
        // A second wave of teams evens out the end, and pays while the partial sums stay small.
        let steps = (steps / 2).max(steps.min(2 * STEPS.0));
        let steps = steps.clamp(STEPS.0, STEPS.1);

        let graph = &mut self.program.graph;
        // Sums that step with the same variables become one loop when their kernels are merged.
        let stepping = *self
            .steppings
            .entry((rows, steps))
            .or_insert_with(|| Stepping {
                team: graph.new_var(ceil_div(rows, steps)),
                step: graph.new_var(steps),
                rows,
            });
        let value = graph.reduce_all(ReduceOp::Sum, &vars[end..], longest.fold.body[0]);
        let partial = self.partial_tensor(&stage, &[stepping.team], longest.id);
        let axes = [&[vec![stepping.team]], &stage.axes[..]].concat();
        let mut terms = Stage {
            tensor: partial,
            axes,
            vars: stage.vars.clone(),
            value,
        };
        self.inline_rows(&mut terms, reduced);
        let graph = &mut self.program.graph;
        let (row, exists) = stepping.row(graph, reduced);
        let term = graph.substitute(terms.value, &row);
        let term = graph.guarded(exists, term);
        let sum = graph.reduce_all(ReduceOp::Sum, &[stepping.step], term);
        self.redefine(&mut terms, sum);
        let decision = self.decisions.entry(partial).or_default();
        decision.rows = Some(vec![stepping.team]);
        decision.stepping = Some(stepping);
        let graph = &mut self.program.graph;
        let (part, stored) = stored_parts(graph, &stage, &[partial], &[stepping.team]);
        let state = graph.fold_parts(&longest.fold, part, &stored);
        self.replace_fold(&mut stage, &longest.fold, &state);
    }

    /// Where each result sums some whole rows of another kernel, that can store each row's sum.
    pub(super) fn sum_within_rows(&mut self, mut stage: Stage) {
        let is_open = self
            .decisions
            .get(&stage.tensor)
            .is_none_or(|decision| decision.rows.is_none());
        let Some(longest) = self
            .longest(&stage)
            .filter(|longest| is_open && longest.fold.op() == Some(ReduceOp::Sum))
        else {
            return;
        };
        let (graph, reduced) = (&self.program.graph, longest.fold.vars());
        let loads = Access::loads(graph, self.memory, &[longest.id]);
        // The other stage's rows, in this one's variables.
        let as_own = |(other, rows): (Stage, Vec<Var>)| {
            let theirs = Access::loads(graph, self.memory, &[other.value]);
            let mut pairs = theirs
                .iter()
                .filter(|load| load.tensor == loads[0].tensor)
                .map(|load| load.index.iter().zip(&loads[0].index));
            let own = |row: Var, mut pairs: std::iter::Zip<_, _>| {
                let (_, own): (&Id, &Id) =
                    pairs.find(|(at, _): &(&Id, &Id)| *graph.node(**at) == Node::Var(row))?;
                match *graph.node(*own) {
                    Node::Var(var) if graph.extent(var) == graph.extent(row) => Some(var),
                    _ => None,
                }
            };
            let pairs = pairs.next()?;
            let in_order = other.vars.iter().filter(|var| rows.contains(var));
            in_order
                .map(|&row| own(row, pairs.clone()))
                .collect::<Option<Vec<Var>>>()
        };
        let suits = |rows: &Vec<Var>| {
            let parts = graph.points(rows) / graph.points(&stage.vars);
            let own = stage
                .vars
                .iter()
                .chain(&reduced)
                .filter(|var| rows.contains(var));
            own.count() == rows.len()
                && stage.vars.iter().all(|var| rows.contains(var))
                && parts > 1
                && longest.terms / parts >= *ROW_LENGTHS.start()
        };
        let Some(rows) = self
            .row_kernels(&stage, longest.id)
            .into_iter()
            .filter_map(as_own)
            .find(suits)
        else {
            return;
        };
        let graph = &mut self.program.graph;
        let (parts, inner): (Vec<Var>, Vec<Var>) =
            reduced.iter().partition(|var| rows.contains(var));
        let value = graph.reduce_all(ReduceOp::Sum, &inner, longest.fold.body[0]);
        let name = format!("parts of {}", graph.tensor(stage.tensor).name);
        let axes = Vec::from_iter(rows.iter().map(|&var| vec![var]));
        let tensor = graph.new_map(name, exact_dtype(graph, value), axes.clone(), value);
        let index = Vec::from_iter(rows.iter().map(|&var| graph.var(var)));
        let stored = graph.load(tensor, &index);
        let sum = graph.reduce_all(ReduceOp::Sum, &parts, stored);
        self.replace_fold(&mut stage, &longest.fold, &[sum]);
        self.inline_rows(
            &mut Stage {
                tensor,
                axes,
                vars: rows.clone(),
                value,
            },
            &rows,
        );
        self.decisions.entry(tensor).or_default().rows = Some(rows);
    }

    /// Takes in the stages that a team computes for each of these `rows`.
    fn inline_rows(&mut self, terms: &mut Stage, rows: &[Var]) {
        for producer in self.program.graph.tensors_read(&[terms.value]) {
            let picked = self
                .stage(producer)
                .and_then(|p| self.shared_rows(&p, terms.value));
            if picked.is_some_and(|vars| vars.iter().all(|var| rows.contains(var))) {
                self.inline(terms, producer);
            }
        }
    }

    /// The other stages that work through rows of the largest tensor that `sum` reads, and their rows.
    fn row_kernels(&self, stage: &Stage, sum: Id) -> Vec<(Stage, Vec<Var>)> {
        let loads = Access::loads(&self.program.graph, self.memory, &[sum]);
        let largest = loads.iter().filter(|load| load.bytes == loads[0].bytes);
        let mut others = Vec::from_iter(
            largest
                .filter_map(|load| self.readers.get(&load.tensor))
                .flatten()
                .copied(),
        );
        others.sort_unstable();
        others.dedup();
        let with_rows = |other: TensorId| {
            let other = self
                .stage(other)
                .filter(|other| other.tensor != stage.tensor)?;
            let rows = self.rows_of(&other)?;
            Some((other, rows))
        };
        others.into_iter().filter_map(with_rows).collect()
    }
}
