//! Writes entries in place: their values and their positions are computed as maps, and then copied.

use bytemuck::cast_slice;
use opforge_codegen::DType;
use opforge_codegen::ir::{Graph, Node, TensorId, Write};

use super::flatten::{self, Strides};

pub struct Entries {
    /// Where each run starts in the target, or -1 if it is left out; and the elements of all runs.
    pub reads: [TensorId; 2],
    run_bytes: usize,
    element_bytes: usize,
}

impl Entries {
    pub fn new(graph: &mut Graph, strides: &Strides, write: &Write) -> Entries {
        let (mut starts, dtype) = (write.over.clone(), graph.tensor(write.target).dtype);
        let mut position = flatten::position_of(graph, strides, write.target, &write.index);
        // Neighbours that stay neighbours are one run.
        let along = starts.pop_if(|&mut var| {
            let mut terms = graph.as_linear(position).terms;
            terms.retain(|&(term, _)| graph.mentions(term, var));
            matches!(terms[..], [(term, 1)] if *graph.node(term) == Node::Var(var))
                && !graph.mentions(write.guard, var)
        });
        if let Some(var) = along {
            let first = graph.int(0);
            position = graph.substitute(position, &[(var, first)]);
        }
        let none = graph.int(-1);
        let position = graph.select(write.guard, position, none);
        Entries {
            reads: [
                graph.new_map("positions", DType::I64, vec![starts], position),
                graph.new_map("entries", dtype, vec![write.over.clone()], write.value),
            ],
            run_bytes: along.map_or(1, |var| graph.extent(var) as usize) * dtype.size(),
            element_bytes: dtype.size(),
        }
    }

    pub fn run(&self, tensors: &[&[u8]], target: &mut [u8]) {
        let starts: &[i64] = cast_slice(tensors[0]);
        for (&start, run) in starts.iter().zip(tensors[1].chunks_exact(self.run_bytes)) {
            if let Ok(start) = usize::try_from(start) {
                target[start * self.element_bytes..][..run.len()].copy_from_slice(run);
            }
        }
    }
}
