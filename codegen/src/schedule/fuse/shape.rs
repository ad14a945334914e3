//! Telling, from a stage's access pattern and sizes, who should do its reductions.

use std::sync::Arc;

use super::{Fuser, Stage};
use crate::ir::{Fold, Graph, Id, Node, Var, ceil_div};
use crate::schedule::access::Access;
use crate::schedule::group::fixed_terms;
use crate::target::{LINE_BYTES, WARP};

/// A window has at most this many taps along one axis, for one thread to take them all.
const WIDEST_WINDOW: i64 = 31;
/// From this many terms in a run of memory, threads with a row each read it badly.
const LONG_ROW: i64 = 256;
pub const FEW_CHANNELS: i64 = 4;
/// With this many outputs, one thread for each fills a GPU.
const MANY_OUTPUTS: i64 = 1 << 14;
/// With this few, even a short sum across memory is shared out.
const FEW_OUTPUTS: i64 = 1 << 10;
/// A part with this many terms outweighs its trip through memory.
const LONG_COLUMN: i64 = 128;

/// The longest reduction of a stage that depends on the stage's variables alone.
pub struct Longest {
    pub id: Id,
    pub fold: Arc<Fold>,
    pub terms: i64,
    /// The reduced variables in the order of memory, the fastest last, but for the interleaved.
    pub order: Vec<Var>,
    /// Whether neighbours in memory are terms of one result, and not of neighbouring results.
    pub along_memory: bool,
    /// Those of a run so short that a line of memory holds terms of several results. Each of their
    /// values is best a part of its own, so that teams work abreast.
    pub interleaved: Vec<Var>,
    /// Whether teams should share out the terms.
    pub by_teams: bool,
    /// Into how many parts a first kernel should cut each result; 1 if one kernel will do.
    pub parts: i64,
}

/// Whether `var` is a small offset within a window that some load slides along.
pub fn is_tap(graph: &Graph, loads: &[Access], var: Var) -> bool {
    graph.extent(var) <= WIDEST_WINDOW
        && loads.iter().any(|load| {
            let longest_of_axis = |&at: &Id| {
                let rank = |&other: &Var| (graph.extent(other), other);
                graph.free_vars(at).iter().map(rank).max() == Some(rank(&var))
            };
            load.slides(graph, var) && !load.index.iter().any(longest_of_axis)
        })
}

/// Whether one team should compute the results for every value of `var`, since they read the same
/// cache lines: the taps of a window, or a few interleaved channels.
pub fn is_taken_whole(graph: &Graph, loads: &[Access], var: Var) -> bool {
    let is_fastest = |load: &Access| load.stride(graph, var) == 1.0;
    let looks_up = |&at: &Id| graph.mentions(at, var) && matches!(graph.node(at), Node::Load(..));
    let is_looked_up = || loads.iter().flat_map(|load| &load.index).any(looks_up);
    is_tap(graph, loads, var) && !is_looked_up()
        || (graph.extent(var) <= FEW_CHANNELS && loads.iter().any(is_fastest))
}

/// The folds under `roots` that a team could share out, with their lengths: those of fixed length
/// that depend on `vars` alone, and take their terms in any order.
pub fn own_reductions(graph: &Graph, vars: &[Var], roots: &[Id]) -> Vec<(Id, Arc<Fold>, i64)> {
    let own = |id: Id| {
        let fold = graph.as_fold(id).filter(|fold| fold.commutes())?;
        let terms = fixed_terms(graph, fold)?;
        let is_own = graph.free_vars(id).iter().all(|var| vars.contains(var));
        is_own.then(|| (id, fold.clone(), terms))
    };
    graph.reachable(roots).into_iter().filter_map(own).collect()
}

impl Fuser<'_> {
    pub(super) fn longest(&self, stage: &Stage) -> Option<Longest> {
        let reductions = own_reductions(&self.program.graph, &stage.vars, &[stage.value]);
        let (id, fold, terms) = reductions.into_iter().max_by_key(|&(.., terms)| terms)?;
        Some(self.assess(&stage.vars, id, fold, terms))
    }

    pub(super) fn assess(&self, vars: &[Var], id: Id, fold: Arc<Fold>, terms: i64) -> Longest {
        let graph = &self.program.graph;
        let reduced = fold.vars();
        let mut loads = Access::loads(graph, self.memory, &fold.body);
        loads.retain(|load| load.moves_with(graph, &reduced));
        let mut kept = vars.to_vec();
        // With results to spare, channels are results of their own.
        let is_unrolled = match graph.points(vars) {
            ..MANY_OUTPUTS => is_taken_whole,
            _ => is_tap,
        };
        kept.retain(|&var| !is_unrolled(graph, &loads, var));
        let outputs = graph.points(&kept);
        let all = [&kept[..], &reduced[..]].concat();
        let mut order = loads
            .first()
            .map_or(all.clone(), |main| main.order(graph, &all));
        let mut interleaved = order.split_off(
            order
                .iter()
                .rposition(|var| kept.contains(var))
                .map_or(0, |at| at + 1),
        );
        let (run, next) = (graph.points(&interleaved), order.last().copied());
        let is_interleaved = |(main, next): (&Access, Var)| {
            run * main.element_bytes < LINE_BYTES && main.stride(graph, next) == run as f64
        };
        order.retain(|var| reduced.contains(var));
        if terms / run < LONG_COLUMN
            || kept.len() < vars.len()
            || !loads.first().zip(next).is_some_and(is_interleaved)
        {
            order.append(&mut interleaved);
        }
        let spread = graph.points(&interleaved);
        let (all_terms, run) = (terms, run / spread);
        let (outputs, terms) = (outputs.saturating_mul(spread), terms / spread);
        let elements = loads
            .first()
            .map_or(0, |main| main.bytes / main.element_bytes);
        // Where results share their terms, a thread's tile saves reads that a team would repeat.
        // A few such savings do not pay for threads that each run along a row of their own.
        let slides = || {
            loads
                .iter()
                .any(|load| reduced.iter().any(|&var| load.slides(graph, var)))
        };
        let mut looked_up = loads.first().map_or(Vec::new(), |main| main.index.clone());
        looked_up.retain(|&at| graph.reads_data(at));
        let is_gathered = !looked_up.is_empty();
        let is_scattered = order
            .last()
            .is_some_and(|&var| looked_up.iter().any(|&at| graph.mentions(at, var)));
        let has_long_rows =
            run >= LONG_ROW && !slides() || run >= WARP && is_gathered && !is_scattered;
        let overlapping =
            outputs.saturating_mul(terms) / if has_long_rows { 32 } else { 4 } >= elements;

        let along_memory = run > 1;
        let adds_up_parts = loads
            .first()
            .is_some_and(|main| self.has_teams(main.tensor));
        let by_teams = match terms {
            16..32 if adds_up_parts && outputs <= 4 * FEW_OUTPUTS => true,
            ..32 => false,
            _ if spread > 1 => true,
            _ if outputs < MANY_OUTPUTS => terms >= 64 || run >= 32 || outputs <= FEW_OUTPUTS,
            _ if overlapping || kept.len() < vars.len() && terms <= 64 => false,
            _ if along_memory => run >= 16 && (terms > WARP || !is_scattered),
            _ => graph.points(vars) < 32 * MANY_OUTPUTS && terms >= 64,
        };
        let multiprocessors = i64::from(self.target.multiprocessors);
        let (teams_wanted, shortest_part, fewest_parts) = if along_memory {
            (16 * multiprocessors, 4096, 8)
        } else {
            (1024 * multiprocessors, 256, 4)
        };
        let starved = outputs < teams_wanted / 2 && terms >= fewest_parts * shortest_part;
        // Past some length a larger input gets more parts, not longer ones, and so the same kernel.
        let for_speed = ceil_div(teams_wanted, outputs).max(terms / (4 * shortest_part));
        let for_speed = for_speed.min(terms / shortest_part);
        // A lane adds its terms one by one, which must not go on for long.
        let for_accuracy = ceil_div(terms, 256 * shortest_part);
        let parts = if starved { for_speed } else { 1 }.max(for_accuracy);
        Longest {
            id,
            fold,
            terms: all_terms,
            order,
            interleaved,
            along_memory,
            by_teams,
            parts: if by_teams { parts * spread } else { 1 },
        }
    }
}
