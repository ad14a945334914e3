//! Letting the kernel that adds up the parts of a sum compute what follows from it, which saves launches.

use rustc_hash::{FxHashMap, FxHashSet};

use super::on_chip::{LARGEST_PRODUCER, indices};
use super::{Fuser, Stage};
use crate::ir::{Id, TensorId};
use crate::transform::mentions_only;

impl Fuser<'_> {
    pub(super) fn finish_with_sums(&mut self) {
        // The stages that follow sums, and how many launches must come before each tensor's.
        let mut finishing = FxHashSet::<TensorId>::default();
        let mut depths = FxHashMap::<TensorId, usize>::default();
        for tensor in self.program.live_tensors() {
            let mut producers = self.program.graph.producers(tensor);
            let last = producers.iter().map(|read| depths[read]).max().unwrap_or(0);
            depths.insert(tensor, last + 1);
            let Some(mut stage) = self
                .stage(tensor)
                .filter(|stage| self.follows_sums(stage, &finishing))
            else {
                continue;
            };
            finishing.insert(tensor);
            // With one of these left out the stage would still need a launch, and its copy of a sum might differ.
            producers.retain(|read| depths[read] == last);
            if producers
                .iter()
                .all(|&read| finishing.contains(&read) && self.can_take_in(&stage, read))
            {
                producers
                    .into_iter()
                    .for_each(|read| self.inline(&mut stage, read));
                depths.insert(tensor, last);
            }
            // It can share a kernel with those that it has taken in only if it works as they do.
            let taken = (self.decisions.get(&tensor)).map_or(&[][..], |own| &own.on_chip);
            if taken
                .iter()
                .any(|&sum| finishing.contains(&sum) && self.has_teams(sum))
            {
                self.decisions.entry(tensor).or_default().rows = Some(stage.vars);
            }
        }
    }

    /// Whether the stage is brief, has one result for a row, and comes straight after sums that teams took.
    fn follows_sums(&self, stage: &Stage, finishing: &FxHashSet<TensorId>) -> bool {
        let graph = &self.program.graph;
        let reads = graph.producers(stage.tensor);
        let rows = (self.decisions.get(&stage.tensor)).and_then(|decision| decision.rows.as_ref());
        reads
            .iter()
            .all(|&read| graph.tensor(read).elements() < self.fewest_elements())
            && reads
                .iter()
                .any(|&read| finishing.contains(&read) || self.has_teams(read))
            && rows.is_none_or(|rows| rows.len() == stage.vars.len())
            && !self.is_stepping(stage.tensor)
            && self.program.dynamic.lengths.is_empty()
    }

    /// Whether each element of the stage reads one of the producer's, and the two make a small kernel.
    fn can_take_in(&self, stage: &Stage, producer: TensorId) -> bool {
        let graph = &self.program.graph;
        let is_own = |&at: &Id| !graph.reads_data(at) && mentions_only(graph, at, &stage.vars);
        let places = indices(graph, stage.value, producer);
        self.stage(producer).is_some_and(|sum| {
            graph.points(&sum.vars) == graph.points(&stage.vars)
                && matches!(&places[..], [index] if index.iter().all(is_own))
                && graph.reachable(&[sum.value, stage.value]).len() <= LARGEST_PRODUCER
        })
    }
}
