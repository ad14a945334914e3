//! Which inputs a tensor's gradient can reach.

use std::collections::BTreeSet;

use rustc_hash::FxHashSet;

use super::rules::stops_gradient;
use crate::ir::{Graph, Node, Source, TensorId, Type};

/// The positions of the inputs that `tensor` reads by way of reals alone, and not only through
/// `detach` or a rounding. Its gradient with respect to any other is zero.
pub fn gradient_sources(graph: &Graph, tensor: TensorId) -> BTreeSet<usize> {
    let mut inputs = BTreeSet::new();
    let mut seen = FxHashSet::default();
    let (mut tensors, mut nodes) = (vec![tensor], Vec::new());
    while let Some(tensor) = tensors.pop() {
        match &graph.tensor(tensor).source {
            &Source::Input(position) => _ = inputs.insert(position),
            source => nodes.extend(source.roots()),
        }
        while let Some(id) = nodes.pop() {
            let node = graph.node(id);
            if graph.ty(id) != Type::Real || stops_gradient(node) || !seen.insert(id) {
                continue;
            }
            match node {
                &Node::Load(read, _) => tensors.push(read),
                _ => node.for_each_operand(|operand| nodes.push(operand)),
            }
        }
    }
    inputs
}
