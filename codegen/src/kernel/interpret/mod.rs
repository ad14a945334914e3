//! Running the kernel IR with no GPU.
//!
//! The threads of a block, or of each of its roles, run in lockstep. It is an error to leave a tensor, to access it misaligned, to
//! read what nothing wrote, to write an element of a tensor twice, to race in shared memory, to use
//! the result of a copy or a product too early, to meet a collective statement with threads missing,
//! to wait for ever, or to compute an integer outside its proven range.

mod block;
mod bulk;
mod flow;
mod matrix;
mod shared;
mod signals;

use rustc_hash::FxHashMap;

use super::Kernel;
use crate::ir::oracle::Arguments;
use crate::ir::{Graph, Source, TensorId, Value};
use crate::schedule::Memory;
use block::Block;

#[derive(Clone, Copy, Default)]
struct Element {
    value: Option<Value>,
    is_written: bool,
}

type Address = (TensorId, usize);

/// The tensors of a plan, as its kernels leave them.
pub struct Machine<'a> {
    memory: &'a Memory,
    arguments: &'a Arguments,
    tensors: FxHashMap<TensorId, Vec<Element>>,
    /// What the blocks of this launch have left for later ones.
    posted: FxHashMap<Address, Value>,
    /// The positions of the checks that have failed.
    pub faults: Vec<(usize, [i64; 2])>,
}

impl<'a> Machine<'a> {
    pub fn new(memory: &'a Memory, arguments: &'a Arguments) -> Self {
        Machine {
            memory,
            arguments,
            tensors: FxHashMap::default(),
            posted: FxHashMap::default(),
            faults: Vec::new(),
        }
    }

    /// The sizes and the strides of a tensor's memory at this launch.
    fn placement(&self, graph: &Graph, tensor: TensorId) -> (Vec<i64>, Vec<i64>) {
        let (mut layout, tensor) = (self.memory.layout(graph, tensor), graph.tensor(tensor));
        let (mut shape, ints) = (tensor.shape.clone(), &self.arguments.ints);
        for (axis, at_launch) in layout.at_launch.iter().enumerate() {
            if let parts @ [_, ..] = tensor.parts(axis) {
                shape[axis] = parts
                    .iter()
                    .map(|part| graph.at_launch(part.value, ints))
                    .product();
            }
            if let Some(stride) = at_launch {
                layout.strides[axis] = ints[stride.position as usize];
            }
        }
        (shape, layout.strides)
    }

    /// The address of each element, in row-major order.
    fn addresses(&self, graph: &Graph, tensor: TensorId) -> impl Iterator<Item = usize> + use<> {
        let (shape, strides) = self.placement(graph, tensor);
        let count: i64 = if shape.contains(&0) {
            0
        } else {
            shape.iter().product()
        };
        (0..count).map(move |mut position| {
            let mut address = 0;
            for (size, stride) in shape.iter().zip(&strides).rev() {
                (address, position) = (address + position % size * stride, position / size);
            }
            address as usize
        })
    }

    /// Sets a tensor's first elements. Those of an output are still to be written by a kernel.
    pub fn fill(&mut self, graph: &Graph, tensor: TensorId, values: Vec<Value>) {
        let span = self
            .addresses(graph, tensor)
            .last()
            .map_or(0, |last| last + 1);
        let mut elements = vec![Element::default(); span];
        for (address, value) in self.addresses(graph, tensor).zip(values) {
            elements[address] = Element {
                value: Some(value.stored(graph.tensor(tensor).dtype)),
                is_written: !self.memory.is_output(tensor),
            };
        }
        self.tensors.insert(tensor, elements);
    }

    /// A tensor's elements, in row-major order.
    pub fn elements(&self, graph: &Graph, tensor: TensorId) -> Result<Vec<Value>, String> {
        let written = self.addresses(graph, tensor).map(|address| {
            let element = self.tensors.get(&tensor)?[address];
            element
                .value
                .filter(|_| element.is_written || is_input(graph, tensor))
        });
        let all: Option<Vec<Value>> = written.collect();
        all.ok_or(format!("{tensor} is not written whole"))
    }

    pub fn run(&mut self, kernel: &Kernel) -> Result<(), String> {
        for (tensor, is_written) in kernel.tensors() {
            if !self.tensors.contains_key(&tensor) {
                self.fill(&kernel.graph, tensor, Vec::new());
            }
            // Each kernel may write an element of an input once.
            if is_written && is_input(&kernel.graph, tensor) {
                let elements = self.tensors.entry(tensor).or_default().iter_mut();
                elements.for_each(|element| element.is_written = false);
            }
        }
        self.posted.clear();
        let mut block = Block::new(self, kernel);
        let mut firsts = (0..kernel.blocks()).step_by(kernel.peers as usize);
        firsts.try_for_each(|first| block.run_from(first))
    }

    fn raise(&mut self, (tensor, at): Address, least: i64) -> Result<(), String> {
        let element = &mut self.tensors.entry(tensor).or_default()[at].value;
        let old = element.ok_or(format!("{tensor} is raised before it is written"))?;
        *element = Some(Value::Int(old.int().max(least)));
        Ok(())
    }

    fn post(&mut self, (tensor, at): Address, value: Value) -> Result<(), String> {
        let words = &mut self.tensors.entry(tensor).or_default()[at..at + 2];
        if !words
            .iter_mut()
            .all(|word| word.value.take() == Some(Value::Int(0)))
        {
            return Err(format!("a value is posted where {tensor} holds no zeros"));
        }
        self.posted.insert((tensor, at), value);
        Ok(())
    }

    /// Blocks run in order, so what is not there yet would come from a later one, or from none.
    fn collect(&self, at: Address) -> Result<Value, String> {
        let value = self.posted.get(&at).copied();
        value.ok_or("a block waits for what no earlier one has posted".into())
    }

    fn write(&mut self, tensor: TensorId, address: usize, value: Value) -> Result<(), String> {
        let element = &mut self.tensors.entry(tensor).or_default()[address];
        if std::mem::replace(&mut element.is_written, true) {
            return Err(format!("an element of {tensor} is written twice"));
        }
        element.value = Some(value);
        Ok(())
    }
}

fn is_input(graph: &Graph, tensor: TensorId) -> bool {
    matches!(graph.tensor(tensor).source, Source::Input(_))
}
