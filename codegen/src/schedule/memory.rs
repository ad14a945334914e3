//! Where each tensor of a plan lies.

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::{Layout, Request};
use crate::ir::{ALIGNMENT, Graph, Id, Program, Source, TensorId, ceil_div};

/// Scratch tensors and tables start at multiples of this, as allocations do.
const GRANULE: usize = 256;

/// The address of a tensor's first element.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Buffer {
    Input(usize),
    Output(usize),
    /// A byte offset into the scratch allocation.
    Scratch(usize),
    /// A byte offset into the tables.
    Table(usize),
}

#[derive(Clone, Debug)]
pub struct Memory {
    layouts: FxHashMap<TensorId, Layout>,
    buffers: FxHashMap<TensorId, Buffer>,
    accumulate: bool,
    /// The byte ranges of scratch in use, sorted.
    taken: Vec<(usize, usize)>,
    pub scratch_bytes: usize,
    pub tables: Vec<u8>,
}

impl Memory {
    pub fn new(program: &Program, request: &Request) -> Memory {
        let mut memory = Memory {
            layouts: FxHashMap::default(),
            buffers: FxHashMap::default(),
            accumulate: request.accumulate,
            taken: Vec::new(),
            scratch_bytes: 0,
            tables: Vec::new(),
        };
        for tensor in program.live_tensors() {
            if let Source::Input(position) = program.graph.tensor(tensor).source {
                memory.buffers.insert(tensor, Buffer::Input(position));
                memory.lay_out(tensor, request.inputs[position].clone());
            }
        }
        for (position, &tensor) in program.outputs.iter().enumerate() {
            memory.buffers.insert(tensor, Buffer::Output(position));
            memory.lay_out(tensor, request.outputs[position].clone());
        }
        memory
    }

    /// Fixes a tensor's layout, unless it has one already.
    pub fn lay_out(&mut self, tensor: TensorId, layout: Layout) {
        self.layouts.entry(tensor).or_insert(layout);
    }

    /// Row-major, unless the caller or [`Memory::lay_out`] said otherwise.
    pub fn layout(&self, graph: &Graph, tensor: TensorId) -> Layout {
        let given = self.layouts.get(&tensor).cloned();
        given.unwrap_or_else(|| Layout::contiguous(&graph.tensor(tensor).shape))
    }

    /// Whether the lengths leave an element at `index`. Those of scratch are rounded up, so that a
    /// vector is written and read whole or not at all.
    pub fn exists(&self, graph: &mut Graph, tensor: TensorId, index: &[Id]) -> Id {
        if !graph.tensor(tensor).has_lengths() {
            return graph.bool(true);
        }
        let granule = if self.ends_at_lengths(tensor) {
            1
        } else {
            ALIGNMENT
        };
        graph.within_lengths(tensor, index, granule)
    }

    pub fn ends_at_lengths(&self, tensor: TensorId) -> bool {
        self.layouts
            .get(&tensor)
            .is_some_and(Layout::ends_at_lengths)
    }

    /// The number of elements from the tensor's first to its last.
    pub fn span(&self, graph: &Graph, tensor: TensorId) -> i64 {
        if graph.tensor(tensor).elements() == 0 {
            return 0;
        }
        let strides = self.layout(graph, tensor).strides;
        let axes = graph.tensor(tensor).shape.iter().zip(strides);
        let reaches = axes.map(|(size, stride)| (size - 1).saturating_mul(stride));
        reaches.fold(1, i64::saturating_add)
    }

    pub fn is_output(&self, tensor: TensorId) -> bool {
        matches!(self.buffers.get(&tensor), Some(Buffer::Output(_)))
    }

    /// Whether results are added to what the tensor holds.
    pub fn accumulates(&self, tensor: TensorId) -> bool {
        self.accumulate && self.is_output(tensor)
    }

    /// The tensor's buffer, which a table or a temporary gets when it is first asked for.
    pub fn buffer(&mut self, graph: &Graph, tensor: TensorId) -> Buffer {
        if let Some(&buffer) = self.buffers.get(&tensor) {
            return buffer;
        }
        let definition = graph.tensor(tensor);
        let buffer = if let Source::Table(values) = &definition.source {
            let start = self.tables.len().next_multiple_of(GRANULE);
            self.tables.resize(start, 0);
            for value in values.iter() {
                value.encode(definition.dtype, &mut self.tables);
            }
            Buffer::Table(start)
        } else {
            Buffer::Scratch(self.reserve(definition.bytes()))
        };
        self.buffers.insert(tensor, buffer);
        buffer
    }

    /// The offset of the first gap in scratch that holds `bytes`.
    fn reserve(&mut self, bytes: i64) -> usize {
        let len = (ceil_div(bytes.max(1), GRANULE as i64) as usize).saturating_mul(GRANULE);
        let (mut start, mut at) = (0_usize, 0);
        while let Some(&(next_start, next_end)) = self.taken.get(at)
            && start.saturating_add(len) > next_start
        {
            (start, at) = (next_end, at + 1);
        }
        let end = start.saturating_add(len);
        self.taken.insert(at, (start, end));
        self.scratch_bytes = self.scratch_bytes.max(end);
        start
    }

    /// Lets later launches reuse a temporary's scratch. Other tensors are left alone.
    pub fn retire(&mut self, tensor: TensorId) {
        if let Some(&Buffer::Scratch(offset)) = self.buffers.get(&tensor) {
            self.taken.retain(|&(start, _)| start != offset);
        }
    }
}
