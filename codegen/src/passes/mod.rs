//! The passes between binding and execution, and their order.

use crate::DType;
use crate::ir::{Graph, Id, Node, Program, ReduceOp, Source, TensorId, Unary, Var};

/// Why a program cannot run: a check that fails whatever the data.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct PrepareError {
    pub message: String,
}

/// The gradient of each `wanted` tensor, given pairs of an output and its cotangent.
///
/// The gradients are tensors of reals; [`convert`] stores one in another type. A wanted tensor
/// may be any float tensor, an input or not. Integer outputs are ignored.
pub fn vjp(
    graph: &mut Graph,
    seeds: &[(TensorId, TensorId)],
    wanted: &[TensorId],
) -> Vec<TensorId> {
    let _ = (graph, seeds, wanted);
    unimplemented!("differentiation")
}

/// A new map that holds the elements of `tensor` as `dtype`.
pub fn convert(graph: &mut Graph, tensor: TensorId, dtype: DType) -> TensorId {
    let shape = graph.tensor(tensor).shape.clone();
    let vars: Vec<Var> = shape.iter().map(|&size| graph.new_var(size)).collect();
    let index: Vec<Id> = vars.iter().map(|&var| graph.var(var)).collect();
    let value = graph.load(tensor, &index);
    let axes = vars.iter().map(|&var| vec![var]).collect();
    graph.new_map(graph.tensor(tensor).name.clone(), dtype, axes, value)
}

/// Readies a program for either executor: no scatter and no `Detach` is left, and the outputs are
/// distinct maps.
pub fn prepare(mut program: Program) -> Result<Program, PrepareError> {
    for tensor in program.live_tensors() {
        let graph = &mut program.graph;
        let (axes, value) = match graph.tensor(tensor).source.clone() {
            Source::Map { axes, value } => (axes, value),
            Source::Scatter {
                over,
                guard,
                index,
                value,
            } => {
                let (mut axes, mut hits) = (Vec::new(), vec![guard]);
                for (size, at) in graph.tensor(tensor).shape.clone().into_iter().zip(index) {
                    let var = graph.new_var(size);
                    axes.push(vec![var]);
                    let target = graph.var(var);
                    hits.push(graph.compare(crate::ir::Comparison::Equal, at, target));
                }
                let hit = graph.all(hits);
                let term = graph.guarded(hit, value);
                (axes, graph.reduce_all(ReduceOp::Sum, &over, term))
            }
            _ => continue,
        };
        let value = graph.rewrite(&[value], |graph, id| match *graph.node(id) {
            Node::Unary(Unary::Detach, inner) => inner,
            _ => id,
        })[0];
        graph.redefine(tensor, Source::Map { axes, value });
    }
    for at in 0..program.outputs.len() {
        let output = program.outputs[at];
        let tensor = program.graph.tensor(output);
        if !matches!(tensor.source, Source::Map { .. }) || program.outputs[..at].contains(&output) {
            let dtype = tensor.dtype;
            program.outputs[at] = convert(&mut program.graph, output, dtype);
        }
    }
    Ok(program)
}
