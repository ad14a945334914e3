//! Whether a value stems from 16-bit data, and so is known no better than that type holds it.

use rustc_hash::FxHashMap;

use super::sides::Sides;
use crate::DType;
use crate::ir::{Graph, Id, Node, Source, TensorId};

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

/// The 16-bit type of the data from which an `f32` tensor stems, if it has no wider ones.
pub fn narrow_origin(
    graph: &Graph,
    narrow_inputs: &[(TensorId, DType)],
    tensor: TensorId,
) -> Option<DType> {
    if graph.tensor(tensor).dtype != DType::F32 || !has_narrow_floats(graph) {
        return None;
    }
    let mut data = Data::new(narrow_inputs);
    data.visit(graph, &[tensor]);
    data.width(tensor).element()
}

/// The widths of tensors, found as they are asked for.
#[derive(Default)]
pub(in crate::transform) struct Data {
    widths: FxHashMap<TensorId, Width>,
}

impl Data {
    /// Given [`Program::narrow_inputs`](crate::ir::Program::narrow_inputs).
    pub fn new(narrow_inputs: &[(TensorId, DType)]) -> Data {
        let known = narrow_inputs.iter();
        let widths = known.map(|&(input, dtype)| (input, Width::Narrow(dtype)));
        Data {
            widths: widths.collect(),
        }
    }

    /// The type of a sum's data, if it is a matrix product whose factors may be rounded to that.
    pub fn element_of_sum(&mut self, graph: &mut Graph, id: Id) -> Option<DType> {
        let sides = Sides::of_sum(graph, id)?;
        self.element(graph, &sides)
    }

    /// The type to which a product's factors may be rounded.
    pub(super) fn element(&mut self, graph: &Graph, sides: &Sides) -> Option<DType> {
        self.visit(graph, &graph.tensors_read(&sides.values));
        let [left, right] = sides.values.map(|value| self.of_values(graph, &[value]));
        (left.with(right).element()).filter(|_| graph.precision() == DType::F32)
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
