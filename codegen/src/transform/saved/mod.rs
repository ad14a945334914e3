//! Saved values: tensors that a forward call keeps, so that its gradient need not compute them again.
//!
//! The two calls are bound apart. Each makes the same choice from the same forward graph; one then
//! adds the values to its outputs, and the other reads them in place of their definitions.

mod choose;
mod uses;
mod values;

use rustc_hash::{FxHashMap, FxHashSet};

use super::build::{copied, new_axes, replaced, set_roots, with_program};
use super::cost::contraction_operands;
use super::hoist::move_reductions;
use super::scan::Scan;
use crate::ir::{Graph, Id, Program, Source, TensorId, work};
pub use choose::{choose, trial_gradients};

/// What a gradient may need of the forward pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Item {
    Node(Id),
    Tensor(TensorId),
}

pub struct Saved {
    /// One of the op's outputs, or a new map that nothing reads.
    pub tensor: TensorId,
    item: Item,
    /// Where in the tensor a node's value is.
    index: Vec<Id>,
}

/// The `outputs`, followed by the saved values that are not among them.
pub fn give(graph: &mut Graph, outputs: &[TensorId], saved: &[Saved]) -> Vec<TensorId> {
    let (mut results, mut nodes) = (outputs.to_vec(), Vec::new());
    for one in saved.iter().filter(|one| !outputs.contains(&one.tensor)) {
        results.push(one.tensor);
        if let Item::Node(id) = one.item {
            nodes.push(id);
        }
    }
    // With maps of their own, reductions that now occur twice are merged.
    let within: FxHashSet<Id> = graph.reachable(&nodes).into_iter().collect();
    let is_kept = |graph: &Graph, id: Id| {
        let covers =
            |&node: &Id| (graph.free_vars(id).iter()).all(|&var| graph.mentions(node, var));
        within.contains(&id) && nodes.iter().any(covers)
    };
    with_program(graph, &results, |program| {
        move_reductions(program, true, |graph, site| is_kept(graph, site.id));
    });
    results
}

/// Makes `gradients` read each saved value from its input.
pub fn take(graph: &mut Graph, gradients: &[TensorId], saved: &[Saved], inputs: &[TensorId]) {
    let mut reads = FxHashMap::default();
    for (one, &input) in saved.iter().zip(inputs) {
        match one.item {
            Item::Node(id) => _ = reads.insert(id, graph.load(input, &one.index)),
            Item::Tensor(tensor) => {
                let axes = new_axes(graph, tensor);
                let index: Vec<Id> = axes.iter().map(|axis| graph.flatten_vars(axis)).collect();
                let value = graph.load(input, &index);
                graph.redefine(tensor, Source::Map { axes, value });
            }
        }
    }
    for tensor in work::while_allowed(graph.dependency_order(gradients)) {
        let roots = replaced(graph, &graph.tensor(tensor).source.roots(), &reads);
        set_roots(graph, tensor, &roots);
    }
}

/// Where an output of a prepared program only copies a scan, or a map that a product reads, makes
/// that map the output. This is for an executor that can read an output back, at the places that `may_read` accepts.
pub fn keep_factors_in_outputs(program: &mut Program, may_read: impl Fn(usize) -> bool) {
    let mut copies = Vec::new();
    for (place, &output) in program.outputs.iter().enumerate() {
        let original = copied(&mut program.graph, output).filter(|&id| {
            may_read(place) && matches!(program.graph.tensor(id).source, Source::Map { .. })
        });
        copies.extend(original.map(|original| (place, original)));
    }
    if copies.is_empty() {
        return;
    }
    let mut factors = Vec::new();
    for tensor in program.live_tensors() {
        let graph = &mut program.graph;
        if let Source::Map { axes, value } = graph.tensor(tensor).source.clone() {
            for id in graph.reachable(&[value]) {
                factors.extend(
                    contraction_operands(graph, id, &axes.concat())
                        .into_iter()
                        .flatten(),
                );
            }
        }
    }
    let factors = program.graph.tensors_read(&factors);
    for (place, original) in copies {
        let is_stored =
            factors.contains(&original) || Scan::of(&mut program.graph, original).is_some();
        if is_stored && !program.outputs.contains(&original) {
            program.outputs[place] = original;
        }
    }
}
