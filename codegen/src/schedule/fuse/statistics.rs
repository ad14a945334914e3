//! Finishing a statistic once, and not in each thread that uses it.
//!
//! Between a sum and the elements that it scales lie a few divisions and a root. Where the sum goes
//! through memory, they can go with it.

use rustc_hash::FxHashSet;

use super::{Fuser, Stage};
use crate::ir::{Graph, Id, Node, Source, TensorId, Type, Var};
use crate::schedule::cost::instructions;
use crate::transform::{as_index, extents, one_per_axis, replaced};

/// With fewer for each multiprocessor, a stage takes no longer than the launch that this may add.
const FEWEST_ELEMENTS: i64 = 1 << 15;
/// How many elements must use each value, and the instructions that it must take.
const FEWEST_USES: i64 = 256;
const FEWEST_INSTRUCTIONS: f64 = 12.0;

impl Fuser<'_> {
    pub(super) fn store_statistics(&mut self, mut stage: Stage) {
        let graph = &self.program.graph;
        let sizes = graph
            .producers(stage.tensor)
            .into_iter()
            .map(|read| graph.tensor(read).elements());
        let elements = sizes.fold(graph.points(&stage.vars), i64::max);
        if elements < self.fewest_elements() || !self.program.dynamic.lengths.is_empty() {
            return;
        }
        let (mut found, mut seen, mut pending) =
            (Vec::new(), FxHashSet::default(), vec![stage.value]);
        while let Some(id) = pending.pop() {
            match seen.insert(id) {
                true if is_statistic(graph, id, elements) => found.push(id),
                true => pending.extend(graph.node(id).operands()),
                false => {}
            }
        }
        found.sort_unstable();
        let stored = found
            .into_iter()
            .map(|id| (id, self.stored_statistic(id)))
            .collect();
        let value = replaced(&mut self.program.graph, &[stage.value], &stored)[0];
        self.redefine(&mut stage, value);
    }

    pub(super) fn fewest_elements(&self) -> i64 {
        FEWEST_ELEMENTS * i64::from(self.target.multiprocessors)
    }

    /// A read of the map that holds `id`, which other stages may have made already.
    fn stored_statistic(&mut self, id: Id) -> Id {
        let graph = &mut self.program.graph;
        let mut vars = Vec::<Var>::new();
        for part in graph.reachable(&[id]) {
            if let Node::Load(_, index) = graph.node(part) {
                for var in index.iter().flat_map(|&at| graph.free_vars(at)) {
                    vars.extend((!vars.contains(var)).then_some(*var));
                }
            }
        }
        let (index, shape) = (as_index(graph, &vars), extents(graph, &vars));
        let known = self.statistics.iter().copied().find(|&map| {
            graph.tensor(map).shape == shape && graph.inline_load(map, &index) == Some(id)
        });
        let map = known.unwrap_or_else(|| {
            let axes = one_per_axis(&vars);
            let map = graph.new_map("statistic", graph.precision(), axes, id);
            self.statistics.push(map);
            map
        });
        graph.load(map, &index)
    }
}

/// Whether `id` is a costly real that many `elements` share, and that follows from stored results alone.
fn is_statistic(graph: &Graph, id: Id, elements: i64) -> bool {
    if graph.ty(id) != Type::Real || graph.points(graph.free_vars(id)) > elements / FEWEST_USES {
        return false;
    }
    let parts = graph.reachable(&[id]);
    let is_plain = |&part: &Id| !matches!(graph.node(part), Node::Fold(..) | Node::State(_));
    let reads = Vec::from_iter(
        parts
            .iter()
            .copied()
            .filter(|&part| matches!(graph.node(part), Node::Load(..))),
    );
    let is_indexed = |&var: &Var| reads.iter().any(|&read| graph.mentions(read, var));
    let is_result = |&tensor: &TensorId| matches!(graph.tensor(tensor).source, Source::Map { .. });
    let is_arithmetic =
        |&&part: &&Id| matches!(graph.node(part), Node::RealOp(..) | Node::Unary(..));
    parts.iter().all(is_plain)
        && graph.free_vars(id).iter().all(is_indexed)
        && graph.tensors_read(&[id]).iter().any(is_result)
        && parts
            .iter()
            .filter(is_arithmetic)
            .map(|&part| instructions(graph, part))
            .sum::<f64>()
            >= FEWEST_INSTRUCTIONS
}
