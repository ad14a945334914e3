//! The values of a block and its peers, and what each statement without a body does to them.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::flow::Crew;
use super::shared::Shared;
use super::{Address, Machine};
use crate::ir::{Id, Node, Type, Value, Var};
use crate::kernel::{Kernel, Lane, Place, Space, Statement, flattened};
use crate::target::{VECTOR_BYTES, WARP};

pub struct Block<'a, 'm> {
    pub machine: &'a mut Machine<'m>,
    pub kernel: &'a Kernel,
    pub threads: usize,
    /// That of each peer.
    pub all_shared: Vec<Shared<'a>>,
    /// The threads that are running.
    pub crew: Crew<'a>,
    /// By node: where its values start, one for each thread of each peer.
    slots: Vec<usize>,
    values: Vec<Value>,
    vars: FxHashMap<Var, Id>,
}

impl<'a, 'm> Block<'a, 'm> {
    pub fn new(machine: &'a mut Machine<'m>, kernel: &'a Kernel) -> Self {
        let (graph, threads) = (&kernel.graph, kernel.threads() as usize);
        let mut ids = Vec::new();
        for statement in flattened(&kernel.body) {
            ids.extend([statement.uses(graph), statement.defines()].concat());
            if let Statement::Loop { accumulators, .. } = statement {
                ids.extend(accumulators.iter().map(|sum| sum.current));
            }
        }
        ids.sort_unstable();
        ids.dedup();
        let mut slots = vec![usize::MAX; graph.node_count()];
        let (mut values, mut vars) = (Vec::new(), FxHashMap::default());
        for id in ids {
            let given = match *graph.node(id) {
                Node::Var(var) => vars.insert(var, id).and(None),
                Node::IntArg(at) => Some(Value::Int(machine.arguments.ints[at as usize])),
                Node::RealArg(at) => {
                    let real = Value::Real(machine.arguments.reals[at as usize]);
                    Some(real.stored(graph.precision()))
                }
                _ => match kernel.constants.iter().find(|constant| constant.0 == id) {
                    Some(&(_, value)) => Some(Value::Int(value)),
                    None => graph.as_constant(id),
                },
            };
            slots[id.index()] = values.len();
            values.resize(
                values.len() + threads * kernel.peers as usize,
                given.unwrap_or(Value::Int(0)),
            );
        }
        Block {
            machine,
            kernel,
            threads,
            all_shared: Vec::new(),
            crew: Crew::default(),
            slots,
            values,
            vars,
        }
    }

    pub fn clear(&mut self) {
        let blank = |rank| Shared::new(&self.kernel.shared, rank);
        self.all_shared = (0..self.kernel.peers as usize).map(blank).collect();
    }

    pub fn shared(&mut self) -> &mut Shared<'a> {
        &mut self.all_shared[self.crew.rank]
    }

    #[inline(always)]
    fn slot(&self, id: Id, thread: usize) -> usize {
        self.slots[id.index()] + self.crew.rank * self.threads + thread
    }

    #[inline(always)]
    pub fn get(&self, id: Id, thread: usize) -> Value {
        self.values[self.slot(id, thread)]
    }

    #[inline(always)]
    pub fn set(&mut self, id: Id, thread: usize, value: Value) -> Result<(), String> {
        let graph = &self.kernel.graph;
        if let Value::Int(int) = value
            && !graph.range(id).contains(int)
        {
            return Err(format!("{int} is outside the range of {}", graph.show(id)));
        }
        let slot = self.slot(id, thread);
        self.values[slot] = value;
        Ok(())
    }

    pub fn bind(&mut self, var: Var, thread: usize, value: i64) {
        if let Some(slot) = self.vars.get(&var).map(|&id| self.slot(id, thread)) {
            self.values[slot] = Value::Int(value);
        }
    }

    pub fn require_settled(&self, ids: &[Id]) -> Result<(), String> {
        match ids.iter().any(|id| self.crew.in_flight.contains_key(id)) {
            true => Err("a sum is used before its product is awaited".into()),
            false => Ok(()),
        }
    }

    pub fn perform(&mut self, statement: &Statement, active: &[usize]) -> Result<(), String> {
        if statement.is_collective() && active.len() < self.crew.threads.len() {
            return Err("some threads miss a collective statement".into());
        }
        match *statement {
            Statement::Barrier => self.shared().barrier(),
            Statement::WarpBarrier => self.shared().warp_barrier(),
            Statement::Publish => self.shared().publish(),
            Statement::CommitCopies => self.shared().commit_copies(),
            Statement::AwaitCopies { pending } => self.shared().await_copies(pending as usize),
            Statement::Bulk(ref bulk) => self.bulk(bulk, active)?,
            Statement::Multiply(matrix, ref products) => self.multiply(matrix, products)?,
            Statement::AwaitProducts { pending, ref sums } => self.await_products(pending, sums),
            _ => {
                if !self.crew.in_flight.is_empty() {
                    self.require_settled(&statement.uses(&self.kernel.graph))?;
                }
                for &thread in active {
                    self.step(statement, thread)?;
                }
            }
        }
        Ok(())
    }

    pub fn read_shared(
        &mut self,
        array: usize,
        at: usize,
        thread: usize,
    ) -> Result<Option<Value>, String> {
        Ok(self.all_shared[self.crew.rank].read(array, at, thread, &self.crew)?)
    }

    fn step(&mut self, statement: &Statement, thread: usize) -> Result<(), String> {
        let first_lane = thread - thread % WARP as usize;
        match *statement {
            Statement::Let(id) => {
                let graph = &self.kernel.graph;
                let value = graph.apply(id, |operand| self.get(operand, thread));
                value.map_or(Ok(()), |value| self.set(id, thread, value))
            }
            Statement::Read(ref place, ref elements) => {
                let found = self.read(place, elements.len(), thread)?;
                for (id, value) in elements.iter().zip(found) {
                    if let Some(id) = *id {
                        self.set(id, thread, written(value, place)?)?;
                    }
                }
                Ok(())
            }
            Statement::Write(ref place, ref values) => self.write(place, values, thread),
            Statement::Prefetch(ref place) => self.in_tensor(place, 1, thread).map(|_| ()),
            Statement::Increment(ref place) => {
                let (array, mut covered) = self.in_shared(place, 1, thread)?;
                Ok(covered.try_for_each(|at| self.shared().increment(array, at, thread))?)
            }
            Statement::Raise(ref place, value) => {
                let value = self.get(value, thread).int();
                (self.in_tensor(place, 1, thread)?)
                    .map_or(Ok(()), |at| self.machine.raise(at, value))
            }
            Statement::Post(ref place, value) => {
                let value = self.get(value, thread);
                (self.in_tensor(place, 2, thread)?)
                    .map_or(Ok(()), |at| self.machine.post(at, value))
            }
            Statement::Collect(ref place, result) => {
                let zero = Value::zero(self.kernel.graph.ty(result));
                let value = (self.in_tensor(place, 2, thread)?)
                    .map_or(Ok(zero), |at| self.machine.collect(at))?;
                self.set(result, thread, value)
            }
            Statement::Copy { to, from, len, .. } => {
                let (array, covered) = self.in_shared(&to, len as usize, thread)?;
                if !covered.is_empty() {
                    for (at, value) in covered.zip(self.read(&from, len as usize, thread)?) {
                        self.shared()
                            .start_copy(array, at, thread, written(value, &from)?)?;
                    }
                }
                Ok(())
            }
            Statement::ReadMatrices {
                ref row,
                transposed,
                ref elements,
            } => self.read_matrices(row, transposed, elements, thread),
            Statement::Shuffle {
                result,
                value,
                lane,
            } => {
                let other = match lane {
                    Lane::Across(distance) => thread ^ distance as usize,
                    Lane::At(at) => {
                        first_lane + self.get(at, thread).int().rem_euclid(WARP) as usize
                    }
                };
                self.set(result, thread, self.get(value, other))
            }
            Statement::Vote { result, condition } => {
                let bit = |lane: usize| self.get(condition, first_lane + lane).int() << lane;
                let bits: i64 = (0..WARP as usize).map(bit).sum();
                self.set(result, thread, Value::Int((bits as i32).into()))
            }
            Statement::CountOnes { result, bits } => {
                let ones = (self.get(bits, thread).int() as i32).count_ones();
                self.set(result, thread, Value::Int(ones.into()))
            }
            Statement::Fault {
                check,
                when,
                numbers,
            } => {
                if self.get(when, thread).is_true() {
                    let numbers = numbers.map(|number| self.get(number, thread).int());
                    self.machine.faults.push((check, numbers));
                }
                Ok(())
            }
            _ => unreachable!("the block runs the other statements as a whole"),
        }
    }

    fn read(
        &mut self,
        place: &Place,
        len: usize,
        thread: usize,
    ) -> Result<Vec<Option<Value>>, String> {
        let covered = self.covered(place, len, thread)?;
        match place.space {
            _ if covered.is_empty() => {
                let zero = Value::zero(Type::of(self.kernel.dtype(place.space)));
                Ok(vec![Some(zero); len])
            }
            Space::Global(tensor) => {
                let elements = &self.machine.tensors[&tensor][covered];
                Ok(elements.iter().map(|element| element.value).collect())
            }
            Space::Shared(array) => covered
                .map(|at| self.read_shared(array, at, thread))
                .collect(),
        }
    }

    fn write(&mut self, place: &Place, values: &[Id], thread: usize) -> Result<(), String> {
        let dtype = self.kernel.dtype(place.space);
        for (at, &id) in self.covered(place, values.len(), thread)?.zip(values) {
            let value = self.get(id, thread).stored(dtype);
            match place.space {
                Space::Shared(array) => self.shared().write(array, at, thread, value)?,
                Space::Global(tensor) => self.machine.write(tensor, at, value)?,
            }
        }
        Ok(())
    }

    /// The array of an access to shared memory, and the elements that it covers.
    pub fn in_shared(
        &self,
        place: &Place,
        len: usize,
        thread: usize,
    ) -> Result<(usize, Range<usize>), String> {
        match place.space {
            Space::Shared(array) => Ok((array, self.covered(place, len, thread)?)),
            Space::Global(tensor) => Err(format!("{tensor} is not in shared memory")),
        }
    }

    /// The tensor of an access and its first element, unless its guard fails.
    fn in_tensor(
        &self,
        place: &Place,
        len: usize,
        thread: usize,
    ) -> Result<Option<Address>, String> {
        match place.space {
            Space::Global(tensor) => Ok(self
                .covered(place, len, thread)?
                .next()
                .map(|at| (tensor, at))),
            Space::Shared(_) => Err("an array is not a tensor".into()),
        }
    }

    /// The elements that one thread's access covers: none where its guard fails.
    fn covered(&self, place: &Place, len: usize, thread: usize) -> Result<Range<usize>, String> {
        if !self.get(place.guard, thread).is_true() {
            return Ok(0..0);
        }
        let (kernel, space) = (self.kernel, place.space);
        let start = self
            .get(place.base, thread)
            .int()
            .wrapping_add(place.offset);
        let alignment = || match space {
            Space::Global(tensor) => self.machine.memory.layout(&kernel.graph, tensor).alignment,
            Space::Shared(_) => VECTOR_BYTES as usize,
        };
        if len > 1 && (start % len as i64 != 0 || alignment() < len * kernel.dtype(space).size()) {
            return Err(format!(
                "a vector of {len} at {start} in {space:?} is misaligned"
            ));
        }
        let room = match space {
            Space::Global(tensor) => self.machine.tensors[&tensor].len() as i64,
            Space::Shared(array) => kernel.shared[array].len,
        };
        if start < 0 || start > room - len as i64 {
            return Err(format!("{len} elements at {start} are outside {space:?}"));
        }
        Ok(start as usize..start as usize + len)
    }
}

pub fn written(value: Option<Value>, place: &Place) -> Result<Value, String> {
    value.ok_or_else(|| format!("{:?} is read before it is written", place.space))
}
