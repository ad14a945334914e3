//! From a schedule to the kernel IR.
//!
//! Expressions are first rebuilt in terms of block, thread and loop variables, so that the
//! simplifier drops guards and shares work across a thread's tile. Reads, writes and loops become
//! externals of the graph, and `order` turns that graph into statements. A group's kernel is ordered
//! so as a whole. Products, chains, scans and sorts say what comes when, through `builder`.

mod ahead;
mod blocks;
mod builder;
mod chain;
mod contest;
mod matrix;
mod order;
mod pipeline;
mod points;
mod product;
mod reduce;
mod ring;
mod scan;
mod shorten;
mod sort;
mod staged;
mod teams;
mod threads;
mod vectors;
mod walk;

use std::sync::Arc;

use rustc_hash::FxHashMap;

pub use chain::lower as chain;
pub use product::lower as product;
pub use scan::lower as scan;
pub use shorten::shorten;
pub use sort::lower as sort;

use crate::DType;
use crate::ir::{Comparison, Fold, Graph, Id, Interval, Node, ReduceOp, TensorId, Type, Var};
use crate::kernel::{Accumulator, Kernel, Place, SharedArray, Space, Statement};
use crate::schedule::form::{Form, Loops};
use crate::schedule::group::{Destination, Group, Sink};
use crate::schedule::{Layout, Memory};

/// A schedule that unrolls to more nodes than this would compile too slowly.
const NODE_BUDGET: usize = 6000;
const MOST_BLOCKS: i64 = i32::MAX as i64;

/// What an external stands for.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Definition {
    /// With the barrier that it must follow, if any.
    Read(Place, Option<Id>),
    Write(Place, Id),
    /// As [`Statement::Fault`](crate::kernel::Statement::Fault).
    Fault(usize, Id, [Id; 2]),
    Shuffle(Id, i64),
    /// Follows these writes.
    Barrier(Vec<Id>),
    /// An accumulator's value during a step of its loop.
    Current,
    /// The result of one of these accumulators, whose steps may use each other's values.
    Fold {
        var: Var,
        count: Id,
        accumulators: Vec<Accumulator>,
    },
    /// A loop around writes.
    Each {
        var: Var,
        count: Id,
        effects: Vec<Id>,
    },
}

impl Definition {
    fn operands(&self) -> Vec<Id> {
        match self {
            Definition::Read(place, after) => [place.base, place.guard]
                .into_iter()
                .chain(*after)
                .collect(),
            Definition::Write(place, value) => vec![place.base, place.guard, *value],
            &Definition::Fault(_, when, [report, bound]) => vec![when, report, bound],
            Definition::Shuffle(value, _) => vec![*value],
            Definition::Barrier(effects) => effects.clone(),
            Definition::Current => Vec::new(),
            Definition::Fold {
                count,
                accumulators,
                ..
            } => {
                let ends = accumulators
                    .iter()
                    .flat_map(|each| [each.initial, each.next]);
                [*count].into_iter().chain(ends).collect()
            }
            Definition::Each { count, effects, .. } => [&[*count], &effects[..]].concat(),
        }
    }

    fn free_vars(&self, g: &Graph) -> Vec<Var> {
        let mut free = Vec::new();
        for operand in self.operands() {
            free.extend(g.free_vars(operand));
        }
        if let Some((bound, _)) = self.header() {
            free.retain(|&var| var != bound);
        }
        free
    }

    /// The variable and count of a loop.
    fn header(&self) -> Option<(Var, Id)> {
        match *self {
            Definition::Fold { var, count, .. } | Definition::Each { var, count, .. } => {
                Some((var, count))
            }
            _ => None,
        }
    }
}

/// The kernel, or `None` if the schedule does not fit the group or is too large.
pub fn loops(graph: &Graph, memory: &Memory, group: &Group, schedule: &Loops) -> Option<Kernel> {
    let mut graph = graph.clone();
    let g = &mut graph;
    let mut lowering = Lowering::new(g, memory, group, schedule.unroll);
    let thread = g.new_var(schedule.threads);
    let (block, body) = match &schedule.form {
        Form::Threads { run } => lowering.by_threads(g, schedule, *run, thread),
        Form::Teams(teams) => lowering.by_teams(g, schedule, *teams, thread),
        Form::Blocks(blocks) => lowering.by_blocks(g, schedule, blocks, thread),
    }?;
    let cluster = match schedule.form {
        Form::Teams(teams) => teams.cluster,
        _ => 1,
    };
    let mut kernel = Kernel {
        graph,
        block,
        thread,
        cluster,
        peers: 1,
        resident: None,
        backwards: false,
        constants: Vec::new(),
        walkers: None,
        shared: lowering.shared,
        body,
    };
    if let Some(step) = lowering.stepping {
        ahead::read_ahead(&mut kernel, step);
    }
    (kernel.blocks() <= MOST_BLOCKS / cluster && !kernel.diverges() && !kernel.repeats_exchanges())
        .then_some(kernel)
}

struct Lowering<'a> {
    memory: &'a Memory,
    group: &'a Group,
    definitions: FxHashMap<Id, Definition>,
    externals: FxHashMap<Definition, Id>,
    /// The value of each variable of the group at the point being lowered.
    bindings: FxHashMap<Var, Id>,
    /// Results by source expression and the values of its variables.
    done: FxHashMap<(Id, Vec<Id>), Id>,
    /// Likewise the last states of folds.
    folds: FxHashMap<(Arc<Fold>, Vec<Id>), reduce::State>,
    /// By count and depth, so that loops that could be one have the same variable.
    loop_vars: FxHashMap<(Id, usize), Var>,
    depth: usize,
    /// How many terms a reduction may unroll, times those of the reductions that it varies with.
    unroll: i64,
    /// The variables that are being unrolled, and how far.
    unrolling: Vec<(Var, i64)>,
    node_limit: usize,
    team: Option<teams::Team>,
    /// The variable of the loop in which teams step through rows.
    stepping: Option<Var>,
    staged: Option<staged::StagedTile>,
    /// The tensors that stand for shared arrays, each with the token that its reads follow.
    stand_ins: FxHashMap<TensorId, (Space, Id)>,
    shared: Vec<SharedArray>,
    layouts: FxHashMap<TensorId, Layout>,
}

impl<'a> Lowering<'a> {
    fn new(g: &Graph, memory: &'a Memory, group: &'a Group, unroll: i64) -> Self {
        Lowering {
            memory,
            group,
            definitions: FxHashMap::default(),
            externals: FxHashMap::default(),
            bindings: FxHashMap::default(),
            done: FxHashMap::default(),
            folds: FxHashMap::default(),
            loop_vars: FxHashMap::default(),
            depth: 0,
            unroll,
            unrolling: Vec::new(),
            // A schedule that unrolls nothing is the last resort, and must not fail.
            node_limit: if unroll > 1 {
                g.node_count() + NODE_BUDGET
            } else {
                usize::MAX
            },
            team: None,
            stepping: None,
            staged: None,
            stand_ins: FxHashMap::default(),
            shared: Vec::new(),
            layouts: FxHashMap::default(),
        }
    }

    fn over_budget(&self, g: &Graph) -> bool {
        g.node_count() > self.node_limit
    }

    /// The value of a source expression at the current point.
    fn value(&mut self, g: &mut Graph, id: Id) -> Id {
        match g.node(id) {
            Node::Var(var) | Node::State(var) => return self.bindings[var],
            Node::Int(_) | Node::Real(_) | Node::Bool(_) => return id,
            _ => {}
        }
        let point = g.free_vars(id).iter().map(|var| self.bindings[var]);
        let key = (id, point.collect());
        if let Some(&result) = self.done.get(&key) {
            return result;
        }
        let result = match g.node(id).clone() {
            Node::Load(tensor, index) => {
                let index = self.values(g, &index);
                self.load(g, tensor, &index)
            }
            Node::Fold(fold, component) => self.component(g, id, &fold, component),
            Node::AtLeast(x, bound) if g.reads_data(x) => {
                let x = self.value(g, x);
                g.narrowed_at_least(x, bound)
            }
            Node::Compare(Comparison::Equal, a, b) if g.ty(a) == Type::Int => {
                let (a, b) = (self.value(g, a), self.value(g, b));
                g.narrowed_equal(a, b)
            }
            _ => match self.fold_if(g, id).or_else(|| self.sum_of_runs(g, id)) {
                Some(result) => result,
                None => g.rebuild(id, |g, operand| self.value(g, operand)),
            },
        };
        self.done.insert(key, result);
        result
    }

    fn values(&mut self, g: &mut Graph, ids: &[Id]) -> Vec<Id> {
        ids.iter().map(|&id| self.value(g, id)).collect()
    }

    /// Runs `work` with some variables set, and then restores them.
    fn at<T>(&mut self, point: &[(Var, Id)], work: impl FnOnce(&mut Self) -> T) -> T {
        let set = |&(var, value): &(Var, Id)| Some((var, self.bindings.insert(var, value)?));
        let hidden: Vec<(Var, Id)> = point.iter().filter_map(set).collect();
        let result = work(self);
        self.bindings.extend(hidden);
        result
    }

    fn define(&mut self, g: &mut Graph, definition: Definition, ty: Type, range: Interval) -> Id {
        if let Some(&id) = self.externals.get(&definition) {
            return id;
        }
        let id = g.external_of(ty, range, definition.free_vars(g));
        self.definitions.insert(id, definition.clone());
        self.externals.insert(definition, id);
        id
    }

    fn effect(&mut self, g: &mut Graph, definition: Definition) -> Id {
        self.define(g, definition, Type::Bool, Interval::FULL)
    }

    /// The place of an element, guarded by `guard` and by the tensor's bounds.
    fn element(&mut self, g: &mut Graph, tensor: TensorId, index: &[Id], guard: Id) -> Place {
        let inside = g.in_bounds(tensor, index);
        let exists = self.memory.exists(g, tensor, index);
        let guard = g.all([guard, inside, exists]);
        let memory = self.memory;
        let layout = self.layouts.entry(tensor);
        let layout = layout.or_insert_with(|| memory.layout(g, tensor));
        let mut tame = Vec::with_capacity(index.len());
        for (axis, &at) in index.iter().enumerate() {
            // An index from data is narrowed, so that the address needs no more bits than usual.
            let narrow = g.range(at).within(Interval::new(-(1 << 30), 1 << 30));
            let size = g.tensor(tensor).shape[axis];
            let wild = !narrow && g.reads_data(at);
            tame.push(if wild { g.clamp(at, 0, size - 1) } else { at });
        }
        let address = layout.address(g, tensor, &tame);
        Place::new(g, Space::Global(tensor), address, guard)
    }

    /// Reads a place that holds elements of `tensor`.
    fn read(&mut self, g: &mut Graph, tensor: TensorId, place: Place, after: Option<Id>) -> Id {
        let ty = Type::of(g.tensor(tensor).dtype);
        if g.as_bool(place.guard) == Some(false) {
            return g.zero(ty);
        }
        let range = g.tensor(tensor).values.union(Interval::point(0));
        self.define(g, Definition::Read(place, after), ty, range)
    }

    fn load(&mut self, g: &mut Graph, tensor: TensorId, index: &[Id]) -> Id {
        if let Some(value) = self.load_staged(g, tensor, index) {
            return value;
        }
        let always = g.bool(true);
        if let Some(&(space, after)) = self.stand_ins.get(&tensor) {
            let place = Place::new(g, space, index[0], always);
            return self.read(g, tensor, place, Some(after));
        }
        let place = self.element(g, tensor, index, always);
        self.read(g, tensor, place, None)
    }

    fn write(&mut self, g: &mut Graph, place: Place, value: Id) -> Option<Id> {
        let possible = g.as_bool(place.guard) != Some(false);
        possible.then(|| self.effect(g, Definition::Write(place, value)))
    }

    /// Writes a result, or adds it to what its place in an output holds.
    fn store(
        &mut self,
        g: &mut Graph,
        tensor: TensorId,
        place: Place,
        mut value: Id,
    ) -> Option<Id> {
        if self.memory.accumulates(tensor) {
            let dtype = g.tensor(tensor).dtype;
            let read = Definition::Read(place, None);
            let old = self.define(g, read, Type::of(dtype), Interval::of(dtype));
            value = g.combine_by(ReduceOp::Sum, old, value);
        }
        self.write(g, place, value)
    }

    /// The effect of a sink at the current point, where `valid` holds.
    fn sink(&mut self, g: &mut Graph, sink: &Sink, valid: Id) -> Option<Id> {
        let guard = self.value(g, sink.guard);
        let guard = g.and(guard, valid);
        if g.as_bool(guard) == Some(false) || self.over_budget(g) {
            return None;
        }
        let value = self.value(g, sink.value);
        self.deliver(g, sink, guard, value)
    }

    fn deliver(&mut self, g: &mut Graph, sink: &Sink, guard: Id, value: Id) -> Option<Id> {
        match &sink.destination {
            Destination::Fault(check, bound) => {
                let (when, report) = g.split_report(value);
                let (when, bound) = (g.and(guard, when), bound.map(|bound| self.value(g, bound)));
                let numbers = [report, bound].map(|number| number.unwrap_or(g.int(0)));
                Some(self.effect(g, Definition::Fault(*check, when, numbers)))
            }
            Destination::Element(tensor, index) => {
                let index = self.values(g, index);
                let place = self.element(g, *tensor, &index, guard);
                self.store(g, *tensor, place, value)
            }
        }
    }

    fn new_shared(&mut self, dtype: DType, len: i64) -> Space {
        let start = self.shared.last().map_or(0, |last| last.end());
        self.shared.push(SharedArray { dtype, len, start });
        Space::Shared(self.shared.len() - 1)
    }

    /// Lowers a loop's body, given the loop's index, and returns its variable with the result.
    fn in_loop<T>(
        &mut self,
        g: &mut Graph,
        count: Id,
        body: impl FnOnce(&mut Self, &mut Graph, Var) -> T,
    ) -> (Var, T) {
        // A variable with one value would fold to a constant, and its loop would carry nothing.
        let extent = g.range(count).high.max(2);
        let slot = self.loop_vars.entry((count, self.depth));
        let var = *slot.or_insert_with(|| g.new_var(extent));
        self.depth += 1;
        let result = body(self, g, var);
        self.depth -= 1;
        (var, result)
    }

    /// A loop around the effects that `body` gives for the loop's index.
    fn each(
        &mut self,
        g: &mut Graph,
        count: Id,
        body: impl FnOnce(&mut Self, &mut Graph, Id) -> Vec<Id>,
    ) -> Id {
        let (var, effects) = self.in_loop(g, count, |this, g, var| {
            let index = g.var(var);
            body(this, g, index)
        });
        let each = Definition::Each {
            var,
            count,
            effects,
        };
        self.effect(g, each)
    }

    fn statements(&self, g: &Graph, roots: &[Id]) -> Option<Vec<Statement>> {
        (!self.over_budget(g)).then(|| order::statements(self, g, roots, &Default::default()))
    }
}
