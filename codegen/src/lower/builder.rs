//! Writing a kernel statement by statement, for algorithms whose order is part of their design.
//!
//! Expressions are built in the graph, and are computed where a statement first needs them.

use std::ops::Range;

use rustc_hash::FxHashSet;

use super::{Definition, Lowering, order};
use crate::DType;
use crate::ir::{Graph, Id, Interval, Node, TensorId, Type, Var};
use crate::kernel::{Accumulator, Kernel, Lane, Place, SharedArray, Space, Statement};
use crate::schedule::Memory;
use crate::schedule::group::Group;
use crate::target::WARP;

/// A value that a loop carries. The range of an integer must hold at every step.
#[derive(Clone, Copy)]
pub struct Carried {
    pub initial: Id,
    pub range: Interval,
}

impl Carried {
    pub fn real(initial: Id) -> Carried {
        let range = Interval::FULL;
        Carried { initial, range }
    }

    pub fn of(dtype: DType, initial: Id) -> Carried {
        let range = Interval::of(dtype);
        Carried { initial, range }
    }
}

pub struct Builder<'a> {
    pub g: Graph,
    pub memory: &'a Memory,
    pub block: Id,
    pub thread: Id,
    lowering: Lowering<'a>,
    grid: [Var; 2],
    constants: Vec<(Id, i64)>,
    walkers: Vec<Var>,
    /// The body that is being written, and the values that it can use.
    statements: Vec<Statement>,
    available: FxHashSet<Id>,
}

impl<'a> Builder<'a> {
    pub fn new(graph: &Graph, memory: &'a Memory, blocks: i64, threads: i64) -> Self {
        static NO_GROUP: Group = Group::EMPTY;
        let mut g = graph.clone();
        let mut lowering = Lowering::new(&g, memory, &NO_GROUP, 1);
        let grid = [blocks, threads].map(|extent| g.new_var(extent));
        let ids = grid.map(|var| g.var(var));
        lowering.bindings.extend(grid.into_iter().zip(ids));
        Builder {
            g,
            memory,
            block: ids[0],
            thread: ids[1],
            lowering,
            grid,
            constants: Vec::new(),
            walkers: Vec::new(),
            statements: Vec::new(),
            available: FxHashSet::default(),
        }
    }

    pub fn finish(self, resident: Option<i64>) -> Kernel {
        Kernel {
            graph: self.g,
            block: self.grid[0],
            thread: self.grid[1],
            cluster: 1,
            peers: 1,
            resident,
            backwards: false,
            constants: self.constants,
            walkers: Some(self.walkers),
            shared: self.lowering.shared,
            body: self.statements,
        }
    }

    pub fn threads(&self) -> i64 {
        self.g.extent(self.grid[1])
    }

    pub fn lane(&mut self) -> Id {
        self.g.mod_by(self.thread, WARP)
    }

    /// Notes that the variables of `position` walk the tensors: see [`Kernel::walkers`].
    pub fn walks(&mut self, position: Id) {
        self.walkers.extend(self.g.free_vars(position));
    }

    /// An integer that the kernel takes as a parameter, so that its text serves all of `range`.
    pub fn at_launch(&mut self, value: i64, range: Interval) -> Id {
        let id = self.g.external(Type::Int, range);
        self.constants.push((id, value));
        self.available.insert(id);
        id
    }

    pub fn shared(&mut self, dtype: DType, len: i64) -> Space {
        self.lowering.new_shared(dtype, len)
    }

    /// An array that starts where an earlier one does, and takes its place.
    pub fn shared_over(&mut self, earlier: Space, dtype: DType, len: i64) -> Space {
        let start = self.array(earlier).start;
        self.lowering.shared.push(SharedArray { dtype, len, start });
        Space::Shared(self.lowering.shared.len() - 1)
    }

    pub fn array(&self, space: Space) -> SharedArray {
        match space {
            Space::Shared(array) => self.lowering.shared[array],
            Space::Global(_) => unreachable!("a tensor is no array"),
        }
    }

    /// An expression of the op IR, with its loads and reductions lowered.
    pub fn lowered(&mut self, id: Id) -> Id {
        self.lowering.value(&mut self.g, id)
    }

    /// Likewise several, at a `point` that gives each of their variables a value.
    pub fn at(&mut self, point: &[(Var, Id)], ids: &[Id]) -> Vec<Id> {
        let g = &mut self.g;
        self.lowering.at(point, |lowering| lowering.values(g, ids))
    }

    /// Values for a statement to define.
    pub fn values(&mut self, dtype: DType, count: i64) -> Vec<Id> {
        let new = |_| self.g.external(Type::of(dtype), Interval::of(dtype));
        (0..count).map(new).collect()
    }

    /// Computes the values here, in their order, unless they are at hand.
    pub fn compute(&mut self, roots: &[Id]) {
        for statement in order::statements(&self.lowering, &self.g, roots, &self.available) {
            self.append(statement);
        }
    }

    fn append(&mut self, statement: Statement) {
        self.available.extend(statement.defines());
        self.statements.push(statement);
    }

    /// Adds a statement that has no body.
    pub fn push(&mut self, statement: Statement) {
        self.compute(&statement.uses(&self.g));
        self.append(statement);
    }

    /// What the places hold now. Neighbours are read as vectors, and integers lie within `range`.
    pub fn read(&mut self, places: &[Place], ty: Type, range: Interval) -> Vec<Id> {
        let values = self.read_when_needed(places, ty, range);
        self.compute(&values);
        values
    }

    /// Likewise, of places that stay as they are until the values are used.
    pub fn read_when_needed(&mut self, places: &[Place], ty: Type, range: Interval) -> Vec<Id> {
        // A new token keeps these from being taken for earlier reads of the same places.
        let now = self.g.external(Type::Bool, Interval::FULL);
        self.available.insert(now);
        let read = |&place: &Place| {
            let read = Definition::Read(place, Some(now));
            self.lowering.define(&mut self.g, read, ty, range)
        };
        places.iter().map(read).collect()
    }

    /// From here on, a tensor of rank 1 stands for what a shared array now holds.
    pub fn stand_in(&mut self, tensor: TensorId, space: Space) {
        let now = self.g.external(Type::Bool, Interval::FULL);
        self.available.insert(now);
        self.lowering.stand_ins.insert(tensor, (space, now));
    }

    /// The place of an element, where `guard` holds and the tensor has it.
    pub fn element(&mut self, tensor: TensorId, index: &[Id], guard: Id) -> Place {
        let (index, guard) = (
            self.lowering.values(&mut self.g, index),
            self.lowered(guard),
        );
        self.lowering.element(&mut self.g, tensor, &index, guard)
    }

    /// Likewise of what `read` reads, if it is a load.
    pub fn place_of(&mut self, read: Id, guard: Id) -> Option<Place> {
        let Node::Load(tensor, index) = self.g.node(read).clone() else {
            return None;
        };
        Some(self.element(tensor, &index, guard))
    }

    /// Writes each value to its place, or adds it to what an output holds there if the call asks.
    pub fn write(&mut self, writes: &[(Place, Id)]) {
        let (lowering, g) = (&mut self.lowering, &mut self.g);
        let effects = writes
            .iter()
            .filter_map(|&(place, value)| match place.space {
                Space::Global(tensor) => lowering.store(g, tensor, place, value),
                Space::Shared(_) => lowering.write(g, place, value),
            });
        let effects: Vec<Id> = effects.collect();
        self.compute(&effects);
    }

    pub fn shuffle(&mut self, value: Id, lane: Id) -> Id {
        self.of_lane(value, Lane::At(lane))
    }

    pub fn shuffle_across(&mut self, value: Id, distance: i64) -> Id {
        self.of_lane(value, Lane::Across(distance))
    }

    fn of_lane(&mut self, value: Id, lane: Lane) -> Id {
        let result = self.g.external(self.g.ty(value), self.g.range(value));
        self.push(Statement::Shuffle {
            result,
            value,
            lane,
        });
        result
    }

    fn new_var(&mut self, extent: i64) -> (Var, Id) {
        let var = self.g.new_var(extent);
        let id = self.g.var(var);
        self.lowering.bindings.insert(var, id);
        (var, id)
    }

    fn nested<T>(&mut self, write: impl FnOnce(&mut Self) -> T) -> (Vec<Statement>, T) {
        let (outer, available) = (std::mem::take(&mut self.statements), self.available.clone());
        let result = write(self);
        self.available = available;
        (std::mem::replace(&mut self.statements, outer), result)
    }

    /// Carries a tuple through `count` uses of `step`, which is given the index too.
    pub fn fold(
        &mut self,
        count: Id,
        unroll: i64,
        carried: &[Carried],
        step: impl FnOnce(&mut Self, Id, Vec<Id>) -> Vec<Id>,
    ) -> Vec<Id> {
        let initial: Vec<Id> = carried.iter().map(|each| each.initial).collect();
        if self.g.as_int(count) == Some(1) {
            let index = self.g.int(0);
            return step(self, index, initial);
        }
        self.compute(&[&initial[..], &[count]].concat());
        // A variable with one value would fold to a constant.
        let (var, index) = self.new_var(self.g.range(count).high.max(2));
        let [current, results] = [(); 2].map(|()| {
            let new = |each: &Carried| self.g.external(self.g.ty(each.initial), each.range);
            carried.iter().map(new).collect::<Vec<Id>>()
        });
        let (body, next) = self.nested(|b| {
            b.available.extend(&current);
            let next = step(b, index, current.clone());
            b.compute(&next);
            next
        });
        let accumulator = |at: usize| Accumulator {
            initial: initial[at],
            current: current[at],
            next: next[at],
            result: results[at],
        };
        self.append(Statement::Loop {
            var,
            count,
            unroll,
            accumulators: (0..carried.len()).map(accumulator).collect(),
            body,
        });
        results
    }

    pub fn each(&mut self, count: Id, unroll: i64, body: impl FnOnce(&mut Self, Id)) {
        self.fold(count, unroll, &[], |b, index, nothing| {
            body(b, index);
            nothing
        });
    }

    pub fn role(
        &mut self,
        threads: Range<i64>,
        registers: Option<i64>,
        body: impl FnOnce(&mut Self),
    ) {
        let (body, ()) = self.nested(body);
        self.append(Statement::Role {
            threads,
            registers,
            body,
        });
    }

    /// Runs `body` if `value` is in `0..limit`, and gives it the value with that narrower range.
    pub fn within(&mut self, value: Id, limit: Id, body: impl FnOnce(&mut Self, Id)) {
        let Interval { low, high } = self.g.range(limit);
        if self.g.range(value).within(Interval::new(0, low - 1)) {
            return body(self, value);
        }
        self.compute(&[value, limit]);
        let (var, narrowed) = self.new_var(high);
        let (body, ()) = self.nested(|b| body(b, narrowed));
        self.append(Statement::Region {
            var,
            value,
            limit,
            body,
        });
    }
}
