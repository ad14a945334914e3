//! Stores the costly values that several irregular scatters have in common.
//!
//! Inverting a clamped or reflected index copies the scatter's value for each case of the border. In
//! the gradient of a nonlinear stencil, the value of every tap holds the whole stencil.

use rustc_hash::{FxHashMap, FxHashSet};

use super::build::{mentioned, set_roots, stored_over};
use crate::ir::{Graph, Id, Node, Program, Source, TensorId, Type, Unary, Var, work};

/// A value is stored if at least this many scatters use it, and it makes at least this many reads.
const FEWEST_USES: usize = 3;
const FEWEST_READS: usize = 4;

struct Scatter {
    tensor: TensorId,
    over: Vec<Var>,
    value: Id,
}

pub(super) fn store_common_values(program: &mut Program) {
    let tensors = program.live_tensors();
    let graph = &mut program.graph;
    let scatters = tensors.into_iter().filter_map(|id| irregular(graph, id));
    let scatters: Vec<Scatter> = scatters.collect();
    let mut uses: FxHashMap<Id, usize> = FxHashMap::default();
    for scatter in &scatters {
        for id in graph.reachable(&[scatter.value]) {
            *uses.entry(id).or_default() += 1;
        }
    }
    let mut stored: FxHashMap<Id, Id> = FxHashMap::default();
    for scatter in work::while_allowed(&scatters) {
        let common = common_values(graph, scatter.value, &uses);
        let roots = graph.tensor(scatter.tensor).source.roots();
        let mut done: FxHashMap<Id, Id> = FxHashMap::default();
        for id in graph.reachable(&roots) {
            let new = if common.contains(&id) {
                let vars = mentioned(graph, &scatter.over, &[id]);
                let entry = stored.entry(id);
                *entry.or_insert_with(|| stored_over(graph, "adjoint", &vars, id))
            } else {
                graph.rebuild(id, |_, operand| done[&operand])
            };
            done.insert(id, new);
        }
        let roots: Vec<Id> = roots.iter().map(|root| done[root]).collect();
        set_roots(graph, scatter.tensor, &roots);
    }
}

/// The tensor as a scatter, if it is one whose index is not affine.
fn irregular(graph: &Graph, tensor: TensorId) -> Option<Scatter> {
    let Source::Scatter {
        over, index, value, ..
    } = &graph.tensor(tensor).source
    else {
        return None;
    };
    let is_affine = |id: Id| {
        matches!(
            graph.node(id),
            Node::Var(_) | Node::Int(_) | Node::Linear(_)
        )
    };
    (!graph.reachable(index).into_iter().all(is_affine)).then(|| Scatter {
        tensor,
        over: over.clone(),
        value: *value,
    })
}

/// The outermost parts of `value` that are worth storing.
fn common_values(graph: &Graph, value: Id, uses: &FxHashMap<Id, usize>) -> Vec<Id> {
    let (mut common, mut seen, mut pending) = (Vec::new(), FxHashSet::default(), vec![value]);
    while let Some(id) = pending.pop() {
        if graph.ty(id) != Type::Real || !seen.insert(id) {
            continue;
        }
        match graph.node(id) {
            Node::Load(..) | Node::Fold(..) => {}
            &Node::Unary(Unary::Neg, inner) => pending.push(inner),
            node if uses[&id] < FEWEST_USES => pending.extend(node.operands()),
            _ => common.extend(Some(id).filter(|&id| is_worth_storing(graph, id))),
        }
    }
    common
}

/// Whether the value makes many reads, and would take no more elements than a tensor that it reads.
fn is_worth_storing(graph: &Graph, id: Id) -> bool {
    let sizes = graph.reachable(&[id]).into_iter();
    let sizes = sizes.filter_map(|part| match graph.node(part) {
        Node::Load(tensor, _) => Some(graph.tensor(*tensor).elements()),
        _ => None,
    });
    let sizes: Vec<i64> = sizes.collect();
    let points = graph.points(graph.free_vars(id));
    sizes.len() >= FEWEST_READS && sizes.iter().any(|&size| points <= size)
}
