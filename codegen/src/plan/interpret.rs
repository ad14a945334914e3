//! Running the kernel IR with no GPU, to test scheduling against the oracle.
//!
//! A block's threads run in lockstep. It is an error to leave a tensor, to access it misaligned,
//! to read what nothing wrote, to write an element twice, to race in shared memory, to meet a
//! barrier or a shuffle with threads missing, or to compute an integer outside its proven range.

use rustc_hash::FxHashMap;

use crate::ir::oracle::{self, Arguments, Outcome};
use crate::ir::{Graph, Id, Node, Program, ReduceOp, Source, TensorId, Type, Value, Var};
use crate::kernel::{Accumulator, Kernel, Place, Space, Statement};
use crate::schedule::{Memory, Request, Scheduled, schedule};
use crate::target::VECTOR_BYTES;

/// Runs a prepared program as [`plan`](super::plan) schedules it. Outputs that are added to start
/// as ones. Sorts and matrix products, which have no kernel IR, are left to the oracle.
pub fn interpret(
    program: &Program,
    request: &Request,
    arguments: &Arguments,
) -> Result<Outcome, String> {
    let Scheduled {
        program,
        memory,
        steps,
        ..
    } = schedule(program, request)?;
    let graph = &program.graph;
    let mut device = Device {
        memory: &memory,
        arguments,
        tensors: FxHashMap::default(),
        faults: Vec::new(),
    };
    let by_oracle = |tensor: TensorId| {
        let alone = Program::new(graph.clone(), vec![tensor]);
        oracle::run(&alone, arguments).outputs.remove(0)
    };
    for tensor in program.live_tensors() {
        let ones = || vec![Value::Int(1); graph.tensor(tensor).elements() as usize];
        match graph.tensor(tensor).source {
            Source::Input(_) | Source::Table(_) => device.fill(graph, tensor, by_oracle(tensor)),
            _ if memory.accumulates(tensor) => device.fill(graph, tensor, ones()),
            _ => device.fill(graph, tensor, Vec::new()),
        }
    }
    for (work, choice) in &steps {
        let Some(choice) = choice else {
            let tensor = work.writes()[0];
            let start = Value::Int(memory.accumulates(tensor).into());
            let added = |value| ReduceOp::Sum.combine(value, start);
            device.fill(
                graph,
                tensor,
                by_oracle(tensor).into_iter().map(added).collect(),
            );
            continue;
        };
        (0..choice.kernel.blocks()).try_for_each(|block| device.run(&choice.kernel, block))?;
    }
    let elements = |&tensor: &TensorId| {
        let cells = device
            .addresses(graph, tensor)
            .map(|at| device.tensors[&tensor][at]);
        let written = cells.map(|cell| cell.value.filter(|_| cell.writer.is_some()));
        let all: Option<Vec<Value>> = written.collect();
        all.ok_or(format!("{tensor} is not written whole"))
    };
    let outputs = program
        .outputs
        .iter()
        .map(elements)
        .collect::<Result<_, _>>()?;
    let faulted = |position: &usize| device.faults.contains(position);
    let faults = (0..program.checks.len()).filter(faulted);
    let faults = faults
        .map(|check| program.checks[check].message.clone())
        .collect();
    Ok(Outcome { outputs, faults })
}

#[derive(Clone, Copy, Default)]
struct Cell {
    value: Option<Value>,
    /// In shared memory, since the last barrier.
    writer: Option<usize>,
    /// Since the last barrier; `usize::MAX` for several.
    reader: Option<usize>,
}

struct Device<'a> {
    memory: &'a Memory,
    arguments: &'a Arguments,
    tensors: FxHashMap<TensorId, Vec<Cell>>,
    faults: Vec<usize>,
}

impl<'a> Device<'a> {
    /// The address of each element, in row-major order.
    fn addresses(&self, graph: &Graph, tensor: TensorId) -> impl Iterator<Item = usize> + use<> {
        let (shape, strides) = (
            graph.tensor(tensor).shape.clone(),
            self.memory.layout(graph, tensor).strides,
        );
        (0..graph.tensor(tensor).elements()).map(move |mut position| {
            let mut address = 0;
            for (size, stride) in shape.iter().zip(&strides).rev() {
                (address, position) = (address + position % size * stride, position / size);
            }
            address as usize
        })
    }

    /// Sets a tensor's first elements. Those of an output count as written only the second time.
    fn fill(&mut self, graph: &Graph, tensor: TensorId, values: Vec<Value>) {
        let is_new = !self.tensors.contains_key(&tensor);
        let writer = (!is_new || !self.memory.is_output(tensor)).then_some(0);
        let mut cells = vec![Cell::default(); self.memory.span(graph, tensor) as usize];
        for (address, value) in self.addresses(graph, tensor).zip(values) {
            cells[address].value = Some(value.stored(graph.tensor(tensor).dtype));
            cells[address].writer = writer;
        }
        self.tensors.insert(tensor, cells);
    }

    fn run(&mut self, kernel: &Kernel, number: i64) -> Result<(), String> {
        let threads = kernel.threads() as usize;
        let shared = kernel
            .shared
            .iter()
            .map(|array| vec![Cell::default(); array.len as usize]);
        let mut block = Block {
            device: self,
            kernel,
            shared: shared.collect(),
            values: FxHashMap::default(),
            vars: FxHashMap::from_iter([
                (kernel.block, vec![number; threads]),
                (kernel.thread, (0..kernel.threads()).collect()),
            ]),
        };
        block.run(&kernel.body, &Vec::from_iter(0..threads))
    }
}

struct Block<'a, 'b> {
    device: &'a mut Device<'b>,
    kernel: &'a Kernel,
    shared: Vec<Vec<Cell>>,
    /// Each thread's value of each node and variable.
    values: FxHashMap<Id, Vec<Value>>,
    vars: FxHashMap<Var, Vec<i64>>,
}

impl Block<'_, '_> {
    fn get(&self, id: Id, thread: usize) -> Value {
        let (graph, arguments) = (&self.kernel.graph, self.device.arguments);
        match *graph.node(id) {
            Node::Var(var) => Value::Int(self.vars[&var][thread]),
            Node::IntArg(position) => Value::Int(arguments.ints[position as usize]),
            Node::RealArg(position) => {
                Value::Real(arguments.reals[position as usize]).stored(graph.precision())
            }
            _ => graph
                .as_constant(id)
                .unwrap_or_else(|| self.values[&id][thread]),
        }
    }

    fn set(&mut self, id: Id, thread: usize, value: Value) -> Result<(), String> {
        let graph = &self.kernel.graph;
        if graph.ty(id) == Type::Int && !graph.range(id).contains(value.int()) {
            return Err(format!(
                "{value:?} is outside the range of {}",
                graph.show(id)
            ));
        }
        let threads = self.kernel.threads() as usize;
        self.values
            .entry(id)
            .or_insert_with(|| vec![value; threads])[thread] = value;
        Ok(())
    }

    fn run(&mut self, statements: &[Statement], active: &[usize]) -> Result<(), String> {
        let threads = self.kernel.threads() as usize;
        for statement in statements {
            match statement {
                Statement::Barrier | Statement::Shuffle { .. } if active.len() < threads => {
                    return Err("some threads miss a barrier or a shuffle".into());
                }
                Statement::Barrier => {
                    for cell in self.shared.iter_mut().flatten() {
                        (cell.writer, cell.reader) = (None, None);
                    }
                }
                Statement::Loop { .. } => self.repeat(statement, active)?,
                Statement::Region { var, value, body } => {
                    let values: Vec<i64> =
                        (0..threads).map(|t| self.get(*value, t).int()).collect();
                    let mut inside = active.to_vec();
                    inside.retain(|&t| (0..self.kernel.graph.extent(*var)).contains(&values[t]));
                    self.vars.insert(*var, values);
                    if !inside.is_empty() {
                        self.run(body, &inside)?;
                    }
                }
                _ => active
                    .iter()
                    .try_for_each(|&thread| self.step(statement, thread))?,
            }
        }
        Ok(())
    }

    fn repeat(&mut self, statement: &Statement, active: &[usize]) -> Result<(), String> {
        let Statement::Loop {
            var,
            count,
            accumulators,
            body,
        } = statement
        else {
            return Ok(());
        };
        let copy = |block: &mut Self, threads: &[usize], ends: fn(&Accumulator) -> (Id, Id)| {
            let mut pairs = accumulators.iter().map(ends);
            pairs.try_for_each(|(to, from)| {
                threads
                    .iter()
                    .try_for_each(|&t| block.set(to, t, block.get(from, t)))
            })
        };
        copy(self, active, |sum| (sum.current, sum.initial))?;
        let mut looping = active.to_vec();
        for step in 0.. {
            looping.retain(|&thread| step < self.get(*count, thread).int());
            if looping.is_empty() {
                break;
            }
            self.vars
                .insert(*var, vec![step; self.kernel.threads() as usize]);
            self.run(body, &looping)?;
            copy(self, &looping, |sum| (sum.current, sum.next))?;
        }
        copy(self, active, |sum| (sum.result, sum.current))
    }

    fn step(&mut self, statement: &Statement, thread: usize) -> Result<(), String> {
        match *statement {
            Statement::Let(id) => {
                if let Some(value) = self
                    .kernel
                    .graph
                    .apply(id, |operand| self.get(operand, thread))
                {
                    self.set(id, thread, value)?;
                }
            }
            Statement::Shuffle {
                result,
                value,
                distance,
            } => self.set(result, thread, self.get(value, thread ^ distance as usize))?,
            Statement::Fault { check, when } if self.get(when, thread).is_true() => {
                self.device.faults.push(check);
            }
            Statement::Read(ref place, ref elements) => {
                let mut found = vec![
                    Some(Value::zero(Type::of(self.kernel.dtype(place.space))));
                    elements.len()
                ];
                let is_shared = place.is_shared();
                for (cell, found) in self
                    .cells(place, elements.len(), thread)?
                    .iter_mut()
                    .zip(&mut found)
                {
                    if is_shared && cell.writer.is_some_and(|writer| writer != thread) {
                        return Err("a read of shared memory races with a write".into());
                    }
                    let alone = cell.reader.is_none_or(|reader| reader == thread);
                    cell.reader = Some(if alone { thread } else { usize::MAX });
                    *found = cell.value;
                }
                for (id, value) in elements
                    .iter()
                    .zip(found)
                    .filter_map(|(id, value)| Some(((*id)?, value)))
                {
                    self.set(
                        id,
                        thread,
                        value.ok_or(format!("{:?} is read before it is written", place.space))?,
                    )?;
                }
            }
            Statement::Write(ref place, ref values) => {
                let dtype = self.kernel.dtype(place.space);
                let values: Vec<Value> = values
                    .iter()
                    .map(|&id| self.get(id, thread).stored(dtype))
                    .collect();
                let is_shared = place.is_shared();
                for (cell, value) in self
                    .cells(place, values.len(), thread)?
                    .iter_mut()
                    .zip(values)
                {
                    if cell.writer.is_some()
                        || is_shared && cell.reader.is_some_and(|reader| reader != thread)
                    {
                        return Err(format!(
                            "a write to {:?} races with another access",
                            place.space
                        ));
                    }
                    (cell.value, cell.writer) = (Some(value), Some(thread));
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// The cells that one thread's access covers: none where its guard fails.
    fn cells(&mut self, place: &Place, len: usize, thread: usize) -> Result<&mut [Cell], String> {
        if !self.get(place.guard, thread).is_true() {
            return Ok(&mut []);
        }
        let start = self
            .get(place.base, thread)
            .int()
            .wrapping_add(place.offset);
        let (cells, alignment) = match place.space {
            Space::Global(tensor) => {
                let alignment = self
                    .device
                    .memory
                    .layout(&self.kernel.graph, tensor)
                    .alignment;
                (self.device.tensors.entry(tensor).or_default(), alignment)
            }
            Space::Shared(array) => (&mut self.shared[array], VECTOR_BYTES as usize),
        };
        if len > 1
            && (start % len as i64 != 0 || alignment < len * self.kernel.dtype(place.space).size())
        {
            return Err(format!(
                "a vector of {len} at {start} in {:?} is misaligned",
                place.space
            ));
        }
        let covered = usize::try_from(start)
            .ok()
            .and_then(|start| cells.get_mut(start..start + len));
        covered.ok_or(format!(
            "{len} elements at {start} are outside {:?}",
            place.space
        ))
    }
}
