//! Remembers which candidate won, so that a chain of like stages pays for one search.

use std::hash::{Hash, Hasher};
use std::mem::discriminant;

use rustc_hash::{FxHashMap, FxHasher};

use crate::ir::{Graph, Id, Node, TensorId, Var};
use crate::schedule::group::Group;
use crate::schedule::{Memory, Request};

#[derive(Clone, Copy)]
pub struct Winner {
    /// Its place among the candidates.
    pub rank: usize,
    /// The limit on unrolling under which it won, if it needed one.
    pub unroll: Option<i64>,
}

/// By [`likeness`].
pub type Winners = FxHashMap<u64, Winner>;

/// A hash of a group without the names of its tensors and variables, or its real constants. Every
/// candidate is right for its own group, so a false likeness could only cost speed.
pub fn likeness(graph: &Graph, memory: &Memory, group: &Group, request: &Request) -> u64 {
    let var = |var: Var| {
        let row = group.rows.iter().position(|&row| row == var);
        (graph.extent(var), row, group.serial == Some(var))
    };
    let tensor = |id: TensorId| {
        let tensor = graph.tensor(id);
        let layout = memory.layout(graph, id);
        (&tensor.shape, tensor.dtype, layout, memory.accumulates(id))
    };
    let mut roots = Vec::new();
    for sink in &group.sinks {
        roots.extend([sink.value, sink.guard].iter().chain(sink.index()));
    }
    let mut hashes: FxHashMap<Id, u64> = FxHashMap::default();
    for id in graph.reachable(&roots) {
        let (node, hasher) = (graph.node(id), &mut FxHasher::default());
        discriminant(node).hash(hasher);
        node.for_each_operand(|operand| hashes[&operand].hash(hasher));
        match node {
            Node::Int(k) | Node::AtLeast(_, k) | Node::Equals(_, k) => k.hash(hasher),
            Node::Var(own) => var(*own).hash(hasher),
            Node::Linear(sum) => {
                sum.terms.iter().for_each(|(_, k)| k.hash(hasher));
                sum.constant.hash(hasher);
            }
            Node::IntOp(op, ..) => op.hash(hasher),
            Node::Unary(op, _) => op.hash(hasher),
            Node::RealOp(op, ..) => op.hash(hasher),
            Node::Load(read, _) => tensor(*read).hash(hasher),
            Node::Fold(fold, component) => (fold.name(), fold.commutes(), component).hash(hasher),
            _ => {}
        }
        hashes.insert(id, hasher.finish());
    }
    let mut hasher = FxHasher::default();
    (hashes.len(), group.by_teams, request.generic).hash(&mut hasher);
    roots.iter().for_each(|root| hashes[root].hash(&mut hasher));
    (group.writes().into_iter()).for_each(|written| tensor(written).hash(&mut hasher));
    hasher.finish()
}
