//! Telling when a short producer is better computed again by each thread that reads it.

use super::on_chip::{LARGEST_PRODUCER, indices};
use super::shape::{FEW_CHANNELS, own_reductions};
use super::{Fuser, Stage};
use crate::ir::{Graph, Id, Node, TensorId, Var};
use crate::schedule::access::Access;
use crate::transform::instructions;

/// The most reads that recomputing a small window may add to each element of the consumer.
const MOST_WINDOW_READS: i64 = 128;
/// A longer reduction is no small window, even if it reads nothing.
const MOST_WINDOW_TERMS: i64 = 1024;
/// The most times over that a small window may be recomputed, before a thread's tile shares it.
const MOST_REPEATS: i64 = 20;
/// The most instructions of a map with no reduction that a tile computes again for its halo.
const CHEAP: f64 = 32.0;

/// How many loads that `counts` one element of the stage makes.
fn reads_per_element(
    graph: &Graph,
    vars: &[Var],
    value: Id,
    counts: impl Fn(TensorId) -> bool,
) -> i64 {
    let evaluations = |id: Id| match graph.node(id) {
        Node::Load(tensor, _) if counts(*tensor) => {
            let mut inner = graph.free_vars(id).to_vec();
            inner.retain(|var| !vars.contains(var));
            graph.points(&inner)
        }
        _ => 0,
    };
    let nodes = graph.reachable(&[value]).into_iter();
    nodes.map(evaluations).fold(0, i64::saturating_add)
}

impl Fuser<'_> {
    pub(super) fn should_recompute(&self, producer: &Stage, stage: &Stage) -> bool {
        self.is_small_window(producer, stage) && !self.is_stored_anyway(producer, stage)
    }

    /// Whether another reader needs a large producer in memory, where a long sum then best reads it too.
    fn is_stored_anyway(&self, producer: &Stage, stage: &Stage) -> bool {
        let graph = &self.program.graph;
        let readers = self.readers.get(&producer.tensor).into_iter().flatten();
        let mut others = readers
            .filter(|&&other| graph.producers(other).contains(&producer.tensor))
            .filter_map(|&other| self.stage(other));
        graph.points(&producer.vars) > graph.points(&stage.vars) * MOST_WINDOW_READS
            && others.any(|other| !self.is_small_window(producer, &other))
    }

    /// Whether the producer is so short a reduction, or so cheap a map, that recomputing it beats storing it.
    fn is_small_window(&self, producer: &Stage, stage: &Stage) -> bool {
        let graph = &self.program.graph;
        let places = indices(graph, stage.value, producer.tensor).concat();
        let reductions = own_reductions(graph, &producer.vars, &[producer.value]);
        let suits = (!reductions.is_empty() || self.is_slid_over(producer, stage))
            && reductions.iter().all(|each| each.2 <= MOST_WINDOW_TERMS)
            && !self.memory.is_output(producer.tensor)
            && graph.reachable(&[producer.value]).len() <= LARGEST_PRODUCER
            && !places.iter().any(|&at| graph.reads_data(at));
        let Some(terms) = suits
            .then(|| self.terms_as_elements(producer, stage, &places))
            .flatten()
        else {
            return false;
        };
        let is_large = |tensor| graph.tensor(tensor).elements() > MOST_WINDOW_READS;
        let work = reads_per_element(graph, &producer.vars, producer.value, is_large);
        let sums = own_reductions(graph, &stage.vars, &[stage.value]).into_iter();
        let walks = sums
            .filter(|sum| sum.2 == terms)
            .flat_map(|sum| sum.1.vars());
        let vars = Vec::from_iter(stage.vars.iter().copied().chain(walks));
        let reads = reads_per_element(graph, &vars, stage.value, |tensor| {
            tensor == producer.tensor
        });
        let evaluations = (graph.points(&stage.vars).saturating_mul(terms)).saturating_mul(reads);
        work.saturating_mul(reads) <= MOST_WINDOW_READS
            && evaluations / MOST_REPEATS <= graph.points(&producer.vars)
    }

    /// Whether a cheap producer is read only through windows, so that a tile computes each element once.
    fn is_slid_over(&self, producer: &Stage, stage: &Stage) -> bool {
        let graph = &self.program.graph;
        let slides = |load: &Access| {
            load.tensor != producer.tensor || stage.vars.iter().any(|&var| load.slides(graph, var))
        };
        instructions(graph, &graph.reachable(&[producer.value])) <= CHEAP
            && Access::loads(graph, self.memory, &[stage.value])
                .iter()
                .all(slides)
    }

    /// The terms of a sum that teams share out, if each counts as an element: where the producer shrinks
    /// nothing, or parts read it from end to end. `None` if each part would compute it again.
    fn terms_as_elements(&self, producer: &Stage, stage: &Stage, places: &[Id]) -> Option<i64> {
        let graph = &self.program.graph;
        let Some(sum) = self.longest(stage).filter(|longest| longest.by_teams) else {
            return Some(1);
        };
        let elements = graph.points(&producer.vars);
        let is_as_large = |&read: &TensorId| graph.tensor(read).elements() / 2 < elements;
        let is_walked = sum.parts > 1
            && graph.points(&stage.vars).saturating_mul(sum.terms) / FEW_CHANNELS <= elements
            && places
                .iter()
                .all(|&at| matches!(graph.node(at), Node::Var(_)));
        if is_walked || graph.producers(producer.tensor).iter().all(is_as_large) {
            return Some(sum.terms);
        }
        (sum.parts == 1 || !graph.tensors_read(&[sum.id]).contains(&producer.tensor)).then_some(1)
    }
}
