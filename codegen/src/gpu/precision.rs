//! Where approximate instructions cannot be seen: in results that are rounded to 16 bits.

use rustc_hash::{FxHashMap, FxHashSet};

use super::kernel::{Kernel, Space, Statement, flattened};
use crate::DType;
use crate::ir::{Graph, Id, Node, Program, TensorId, Type, Unary};

/// The operands of a node for which a last-place error in them could become a whole step.
fn jumps_on(graph: &Graph, id: Id) -> Vec<Id> {
    use Unary::{Ceil, Floor, Round, RoundTiesEven};
    match graph.node(id) {
        node @ (Node::ToInt(_) | Node::Compare(..)) => node.operands(),
        &Node::Unary(Floor | Ceil | Round | RoundTiesEven | Unary::Sin | Unary::Cos, x) => vec![x],
        _ => Vec::new(),
    }
}

/// The tensors whose values must be computed with exact instructions.
pub fn exact_tensors(program: &Program) -> FxHashSet<TensorId> {
    let graph = &program.graph;
    let wide = |&output: &TensorId| graph.tensor(output).dtype.size() != 2;
    let mut wanted: Vec<TensorId> = program.outputs.iter().copied().filter(wide).collect();
    let mut roots: Vec<Id> = program.checks.iter().map(|check| check.bad).collect();
    for tensor in program.live_tensors() {
        roots.extend(graph.tensor(tensor).source.roots());
    }
    let nodes = graph.reachable(&roots).into_iter();
    let delicate: Vec<Id> = nodes.flat_map(|id| jumps_on(graph, id)).collect();
    wanted.extend(graph.tensors_read(&delicate));
    graph.dependency_order(&wanted).into_iter().collect()
}

/// The nodes of a kernel that may use approximate instructions.
pub fn quick_nodes(kernel: &Kernel, exact: &FxHashSet<TensorId>) -> FxHashSet<Id> {
    let graph = &kernel.graph;
    let statements = flattened(&kernel.body);
    let mut quick = FxHashSet::default();
    let mut delicate = Vec::new();
    let mut sources = FxHashMap::default();
    let mut staged = Vec::new();
    for statement in &statements {
        match statement {
            Statement::Let(id) => {
                quick.insert(*id);
                delicate.extend(jumps_on(graph, *id));
            }
            Statement::Write(place, values) => match place.space {
                Space::Global(tensor) if exact.contains(&tensor) => delicate.extend(values),
                Space::Global(_) => {}
                Space::Shared(_) => staged.extend(values.iter().map(|&id| (place.space, id))),
            },
            Statement::Read(place, elements) => {
                let written = staged.iter().filter(|(space, _)| *space == place.space);
                let written: Vec<Id> = written.map(|&(_, id)| id).collect();
                sources.extend(elements.iter().flatten().map(|&id| (id, written.clone())));
            }
            Statement::Shuffle { result, value, .. } => {
                sources.insert(*result, vec![*value]);
            }
            Statement::Loop { accumulators, .. } => {
                sources.extend(
                    accumulators
                        .iter()
                        .map(|sum| (sum.result, vec![sum.initial, sum.next])),
                );
            }
            _ => {}
        }
    }
    let mut seen = FxHashSet::default();
    while let Some(id) = delicate.pop() {
        if graph.ty(id) == Type::Real && seen.insert(id) {
            quick.remove(&id);
            delicate.extend(
                sources
                    .remove(&id)
                    .unwrap_or_else(|| graph.node(id).operands()),
            );
        }
    }
    quick.retain(|_| graph.precision() == DType::F32);
    quick
}
