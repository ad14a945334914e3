//! Summing down columns in the kernel that works along the rows.
//!
//! A norm's weight gradient sums over all rows what its input gradient reads row by row. Each team
//! therefore steps through several rows and keeps its part of the column sums in registers.

use super::{Fuser, Stage};
use crate::ir::{Graph, Id, IntOp, ReduceOp, Type, Var, ceil_div};
use crate::schedule::access::Access;

/// The lengths of row for which a team's registers hold the sums.
const ROW_LENGTHS: std::ops::RangeInclusive<i64> = 32..=16384;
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
        let exists = graph.below(row, self.rows);
        let row = graph.with_constant(IntOp::Min, row, self.rows - 1);
        let sizes: Vec<i64> = vars.iter().map(|&var| graph.extent(var)).collect();
        let values = graph.unflatten(row, &sizes);
        (vars.iter().copied().zip(values).collect(), exists)
    }
}

impl Fuser<'_> {
    pub(super) fn step_through_rows(&mut self, mut stage: Stage) {
        let Some(longest) = self.longest(&stage) else {
            return;
        };
        let graph = &self.program.graph;
        let (rows, length) = (longest.terms, graph.points(&stage.vars));
        if longest.along_memory
            || longest.fold.op() != Some(ReduceOp::Sum)
            || graph.ty(longest.id) != Type::Real
            || !ROW_LENGTHS.contains(&length)
            || rows < 64 * STEPS.0
            || !self.has_row_kernel(&stage, longest.id, rows)
        {
            return;
        }
        let lanes = (length / 16).clamp(8, 1024);
        let teams = i64::from(self.target.multiprocessors) * 1024 / lanes;
        let steps = (ceil_div(rows, teams) as u64).next_power_of_two() as i64;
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
        let reduced = longest.fold.vars();
        let mut terms = Stage {
            tensor: stage.tensor,
            axes: stage.axes.clone(),
            vars: stage.vars.clone(),
            value: longest.fold.body[0],
        };
        let partial = self.partial_tensor(&stage, &[stepping.team], longest.id);
        terms.tensor = partial;
        terms.axes.insert(0, vec![stepping.team]);
        for producer in self.program.graph.tensors_read(&[terms.value]) {
            let picked = self
                .stage(producer)
                .and_then(|p| self.shared_rows(&p, terms.value));
            if picked.is_some_and(|vars| vars.iter().all(|var| reduced.contains(var))) {
                self.inline(&mut terms, producer);
            }
        }
        let graph = &mut self.program.graph;
        let (row, exists) = stepping.row(graph, &reduced);
        let term = graph.substitute(terms.value, &row);
        let term = graph.guarded(exists, term);
        let sum = graph.reduce_all(ReduceOp::Sum, &[stepping.step], term);
        self.redefine(&mut terms, sum);
        let decision = self.decisions.entry(partial).or_default();
        decision.rows = Some(vec![stepping.team]);
        decision.stepping = Some(stepping);
        self.finish_from_parts(&mut stage, &longest.fold, &[partial], &[stepping.team]);
    }

    /// Whether some other stage works through as many rows of the largest tensor that `sum` reads.
    fn has_row_kernel(&self, stage: &Stage, sum: Id, rows: i64) -> bool {
        let graph = &self.program.graph;
        let loads = Access::loads(graph, self.memory, &[sum]);
        let largest = |tensor| {
            let mut loads_of = loads.iter().filter(|load| load.tensor == tensor);
            loads_of.any(|load| load.bytes == loads[0].bytes)
        };
        let others = loads
            .iter()
            .filter_map(|load| self.readers.get(&load.tensor));
        let others = others.flatten().copied();
        let mut others = others.filter(|&other| other != stage.tensor);
        others.any(|other| {
            let its_rows = self.stage(other).and_then(|other| self.rows_of(&other));
            its_rows.is_some_and(|vars| graph.points(&vars) == rows)
                && graph.producers(other).into_iter().any(largest)
        })
    }
}
