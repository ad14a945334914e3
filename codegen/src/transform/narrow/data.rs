//! Whether a value stems from 16-bit data, and so is known no better than that type holds it.

use rustc_hash::FxHashMap;

use super::sides::Sides;
use crate::DType;
use crate::ir::{Graph, Id, Node, Program, Source, TensorId};

#[derive(Clone, Copy, PartialEq)]
enum Width {
    /// Of integers and constants alone.
    Any,
    Narrow(DType),
    /// Of `f32` data, or of both 16-bit types.
    Wide,
}

impl Width {
    fn with(self, other: Width) -> Width {
        match (self, other) {
            (Width::Any, only) | (only, Width::Any) => only,
            _ if self == other => self,
            _ => Width::Wide,
        }
    }

    fn element(self) -> Option<DType> {
        match self {
            Width::Narrow(dtype) => Some(dtype),
            _ => None,
        }
    }
}

fn is_narrow_float(dtype: DType) -> bool {
    dtype.is_float() && dtype.size() == 2
}

pub(super) fn has_narrow_floats(graph: &Graph) -> bool {
    let mut dtypes = graph.tensor_ids().map(|id| graph.tensor(id).dtype);
    graph.precision() == DType::F32 && dtypes.any(is_narrow_float)
}

/// The widths of tensors, found as they are asked for.
#[derive(Default)]
pub(super) struct Data {
    widths: FxHashMap<TensorId, Width>,
}

impl Data {
    pub fn of(program: &Program) -> Data {
        let (graph, mut data) = (&program.graph, Data::default());
        for &(input, original) in &program.derived_inputs {
            if graph.tensor(input).dtype == DType::F32 {
                data.visit(graph, &[original]);
                let width = data.width(original);
                data.widths.insert(input, width);
            }
        }
        data
    }

    /// The type to which a product's factors may be rounded.
    pub fn element(&mut self, graph: &Graph, sides: &Sides) -> Option<DType> {
        self.visit(graph, &graph.tensors_read(&sides.values));
        let [left, right] = sides.values.map(|value| self.of_values(graph, &[value]));
        left.with(right).element()
    }

    fn width(&self, tensor: TensorId) -> Width {
        *self.widths.get(&tensor).unwrap_or(&Width::Wide)
    }

    fn visit(&mut self, graph: &Graph, tensors: &[TensorId]) {
        for id in graph.dependency_order_short_of(tensors, |id| self.widths.contains_key(&id)) {
            let tensor = graph.tensor(id);
            let width = match &tensor.source {
                _ if is_narrow_float(tensor.dtype) => Width::Narrow(tensor.dtype),
                _ if !tensor.dtype.is_float() || tensor.dtype.size() == 1 => Width::Any,
                Source::Input(_) => Width::Wide,
                source => self.of_values(graph, &source.roots()),
            };
            self.widths.insert(id, width);
        }
    }

    /// A wide tensor does not count if it is a scale or a table: a larger one that is not wide is
    /// read along all of its variables.
    fn of_values(&self, graph: &Graph, values: &[Id]) -> Width {
        let read = |id: Id| match *graph.node(id) {
            Node::Load(tensor, _) => Some((id, graph.tensor(tensor), self.width(tensor))),
            _ => None,
        };
        let reads = graph.reachable(values).into_iter().filter_map(read);
        let (wide, rest): (Vec<_>, Vec<_>) = reads.partition(|read| read.2 == Width::Wide);
        let are_scales = wide.iter().all(|&(id, tensor, _)| {
            rest.iter().any(|&(other, larger, _)| {
                larger.elements() > tensor.elements()
                    && (graph.free_vars(id).iter()).all(|&var| graph.mentions(other, var))
            })
        });
        let first = if are_scales { Width::Any } else { Width::Wide };
        rest.iter().fold(first, |all, read| all.with(read.2))
    }
}
