//! Where quicker instructions cannot be seen, as in results that are rounded to 16 bits.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::DType;
use crate::ir::{Graph, Id, Node, Program, RealOp, TensorId, Type, Unary};
use crate::kernel::{Accumulator, Kernel, Space, Statement, flattened};

/// The operands of a node for which a last-place error in them could become a whole step.
pub fn jumps_on(graph: &Graph, id: Id) -> Vec<Id> {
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

/// The nodes of a kernel that may use quicker instructions: approximate ones, or for a maximum or
/// minimum, one that may give the wrong one of two zeros.
pub fn quick_nodes(kernel: &Kernel, exact: &FxHashSet<TensorId>) -> FxHashSet<Id> {
    let graph = &kernel.graph;
    let (mut computed, mut delicate, mut signed) = (Vec::new(), Vec::new(), Vec::new());
    // Where each external's value comes from.
    let mut sources: FxHashMap<Id, Vec<Id>> = FxHashMap::default();
    let mut staged: FxHashMap<Space, Vec<Id>> = FxHashMap::default();
    for statement in flattened(&kernel.body) {
        match statement {
            Statement::Let(id) => {
                computed.push(*id);
                delicate.extend(jumps_on(graph, *id));
                if let Node::RealOp(RealOp::Div | RealOp::Pow, a, b) = *graph.node(*id) {
                    signed.extend([a, b]);
                }
            }
            Statement::Write(place, values) => match place.space {
                Space::Global(tensor) => {
                    signed.extend(values);
                    delicate.extend(values.iter().filter(|_| exact.contains(&tensor)));
                }
                Space::Shared(_) => staged.entry(place.space).or_default().extend(values),
            },
            Statement::Read(place, elements) => {
                let written = staged.get(&place.space).cloned().unwrap_or_default();
                sources.extend(elements.iter().flatten().map(|&id| (id, written.clone())));
            }
            Statement::Shuffle { result, value, .. } => {
                sources.insert(*result, vec![*value]);
            }
            Statement::Loop { accumulators, .. } => {
                let ends = |sum: &Accumulator| (sum.result, vec![sum.initial, sum.next]);
                sources.extend(accumulators.iter().map(ends));
            }
            _ => {}
        }
    }
    // The reals that flow into `pending`, short of those nodes that `stops`.
    let upstream = |mut pending: Vec<Id>, stops: fn(&Node) -> bool| {
        let mut found = FxHashSet::default();
        while let Some(id) = pending.pop() {
            if graph.ty(id) == Type::Real && !stops(graph.node(id)) && found.insert(id) {
                let source = sources.get(&id).cloned();
                pending.extend(source.unwrap_or_else(|| graph.node(id).operands()));
            }
        }
        found
    };
    let delicate = upstream(delicate, |_| false);
    let signed = upstream(signed, |node| {
        matches!(node, Node::Unary(Unary::Exp | Unary::Abs, _))
    });
    let quick = |id: &Id| match graph.node(*id) {
        Node::RealOp(RealOp::Min | RealOp::Max, ..) => !signed.contains(id),
        _ => graph.precision() == DType::F32 && !delicate.contains(id),
    };
    computed.into_iter().filter(quick).collect()
}
