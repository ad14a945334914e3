//! Tensors, and the program that asks for some of them.

use std::collections::BTreeSet;
use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::{Check, Dynamic, Graph, Id, Interval, Length, Node, TensorId, Value, Var, work};
use crate::DType;

#[derive(Clone, Debug, Hash)]
pub struct Tensor {
    /// For people to read. It never reaches emitted code.
    pub name: String,
    pub dtype: DType,
    /// An axis with a length has room for the longest of its class.
    pub shape: Vec<i64>,
    /// The parts of each axis that has a length, and none of any other. Empty if no axis has one.
    pub lengths: Vec<Vec<Length>>,
    pub source: Source,
    /// Holds every element of an integer tensor.
    pub values: Interval,
}

impl Tensor {
    pub fn has_lengths(&self) -> bool {
        !self.lengths.is_empty()
    }

    pub fn parts(&self, axis: usize) -> &[Length] {
        self.lengths.get(axis).map_or(&[], Vec::as_slice)
    }

    pub fn elements(&self) -> i64 {
        if self.shape.contains(&0) {
            return 0;
        }
        self.shape.iter().fold(1, |n, &size| n.saturating_mul(size))
    }

    pub fn bytes(&self) -> i64 {
        self.elements().saturating_mul(self.dtype.size() as i64)
    }
}

/// Where a tensor's elements come from. Values round or wrap to its dtype as they are stored.
#[derive(Clone, Debug, Hash)]
pub enum Source {
    /// The call's tensor at this position.
    Input(usize),
    /// `value` at every point. Each axis is the product of its variables, the last fastest.
    Map { axes: Vec<Vec<Var>>, value: Id },
    /// Zeros, plus `value` at `index` for each point of `over` at which `guard` holds and `index`
    /// is in range. Preparing a program turns these into maps.
    Scatter {
        over: Vec<Var>,
        guard: Id,
        index: Vec<Id>,
        value: Id,
    },
    /// Constants, in row-major order.
    Table(Arc<[Value]>),
    /// For each stretch of `length` keys, the positions within it, stably sorted by key. The keys
    /// are a rank-1 `i32` tensor, and none is negative.
    SortOrder { keys: TensorId, length: i64 },
    /// For each value that such keys can have, the last position at which it stands, or else 0.
    LastPlaces { keys: TensorId },
}

impl Source {
    /// The expressions that define the tensor.
    pub fn roots(&self) -> Vec<Id> {
        match self {
            Source::Map { value, .. } => vec![*value],
            Source::Scatter {
                guard,
                index,
                value,
                ..
            } => [&[*guard, *value], &index[..]].concat(),
            Source::Input(_)
            | Source::Table(_)
            | Source::SortOrder { .. }
            | Source::LastPlaces { .. } => Vec::new(),
        }
    }
}

/// Gives `value` to the element of an input at `index`, at each point of `over` where `guard` holds.
/// No two such points have one index. It reads what the inputs held before the call.
#[derive(Clone, Debug, Hash)]
pub struct Write {
    pub target: TensorId,
    pub over: Vec<Var>,
    pub guard: Id,
    pub index: Vec<Id>,
    pub value: Id,
    /// Whether it is a map of the whole target, whose axes `over` runs along in order.
    pub is_whole: bool,
}

impl Write {
    /// In the order of a scatter's.
    pub fn roots(&self) -> Vec<Id> {
        [&[self.guard, self.value], &self.index[..]].concat()
    }
}

/// A condition on launch-time integers alone, tested on the host before each call.
#[derive(Clone, Debug, Hash)]
pub struct Requirement {
    pub holds: Id,
    pub message: String,
    /// Whether a call that breaks it is wrong. Otherwise it may only need a program of its own.
    pub is_fault: bool,
}

#[derive(Clone, Debug, Hash)]
pub struct Program {
    pub graph: Graph,
    /// The results, in order. Once prepared, these are distinct maps.
    pub outputs: Vec<TensorId>,
    pub checks: Vec<Check>,
    /// They take effect in order, after all else. Once prepared, none reads what an earlier one
    /// writes, nor its own target at another index.
    pub writes: Vec<Write>,
    pub requirements: Vec<Requirement>,
    pub dynamic: Dynamic,
    /// The `f32` cotangents and saved values that stem from 16-bit data, with the type of those.
    pub narrow_inputs: Vec<(TensorId, DType)>,
    /// The places among the outputs of the values that the gradient is to be given.
    pub saved: Vec<usize>,
    /// Whether it has the form that only [chains](crate::transform::chain) run well, and so must be
    /// run by those.
    pub is_chained: bool,
    /// Whether some `Detach` stands for a gradient that another op gives.
    pub has_named_gradients: bool,
}

impl Program {
    pub fn new(graph: Graph, outputs: Vec<TensorId>) -> Program {
        Program {
            graph,
            outputs,
            checks: Vec::new(),
            writes: Vec::new(),
            requirements: Vec::new(),
            dynamic: Dynamic::default(),
            narrow_inputs: Vec::new(),
            saved: Vec::new(),
            is_chained: false,
            has_named_gradients: false,
        }
    }

    /// Those of the inputs and the outputs.
    pub fn own_bytes(&self) -> f64 {
        let graph = &self.graph;
        let is_input = |&id: &TensorId| matches!(graph.tensor(id).source, Source::Input(_));
        let own = graph
            .tensor_ids()
            .filter(is_input)
            .chain(self.outputs.iter().copied());
        own.map(|id| graph.tensor(id).bytes() as f64).sum()
    }

    /// The tensors that the outputs, checks and writes need, each after those that it reads.
    pub fn live_tensors(&self) -> Vec<TensorId> {
        let checked: Vec<Id> = self.checks.iter().map(|check| check.bad).collect();
        let (checked, outputs) = (self.graph.tensors_read(&checked), self.outputs.clone());
        let wanted = [checked, outputs, self.read_by_writes(), self.targets()].concat();
        self.graph.dependency_order(&wanted)
    }

    fn read_by_writes(&self) -> Vec<TensorId> {
        (self.graph).tensors_read(&Vec::from_iter(self.writes.iter().flat_map(Write::roots)))
    }

    /// Adds to the outputs what the writes read, for passes that know of no writes and must leave
    /// those tensors whole. Gives how many outputs there were.
    pub fn keep_for_writes(&mut self) -> usize {
        let (count, mut kept) = (self.outputs.len(), self.read_by_writes());
        kept.retain(|&id| {
            !matches!(
                self.graph.tensor(id).source,
                Source::Input(_) | Source::Table(_)
            )
        });
        self.outputs.extend(kept);
        count
    }

    /// The inputs that are written, by position.
    pub fn targets(&self) -> Vec<TensorId> {
        let targets = BTreeSet::from_iter(self.writes.iter().map(|write| write.target));
        targets.into_iter().collect()
    }
}

impl Graph {
    /// The distinct tensors that the expressions read.
    pub fn tensors_read(&self, roots: &[Id]) -> Vec<TensorId> {
        let (mut read, mut seen) = (Vec::new(), FxHashSet::default());
        for id in self.reachable(roots) {
            if let Node::Load(tensor, _) = self.node(id)
                && seen.insert(*tensor)
            {
                read.push(*tensor);
            }
        }
        read
    }

    /// The tensors that the definition of `tensor` reads directly.
    pub fn producers(&self, tensor: TensorId) -> Vec<TensorId> {
        match &self.tensor(tensor).source {
            Source::SortOrder { keys, .. } | Source::LastPlaces { keys } => vec![*keys],
            source => self.tensors_read(&source.roots()),
        }
    }

    /// `wanted` and all that they read, each after its producers.
    pub fn dependency_order(&self, wanted: &[TensorId]) -> Vec<TensorId> {
        self.dependency_order_short_of(wanted, |_| false)
    }

    /// Likewise, without the tensors that are `done` and what only those read.
    pub fn dependency_order_short_of(
        &self,
        wanted: &[TensorId],
        done: impl Fn(TensorId) -> bool,
    ) -> Vec<TensorId> {
        dependency_order(wanted, done, |tensor| self.producers(tensor))
    }
}

/// [`Graph::dependency_order_short_of`], by any relation of tensors to their producers.
pub fn dependency_order(
    wanted: &[TensorId],
    done: impl Fn(TensorId) -> bool,
    producers: impl Fn(TensorId) -> Vec<TensorId>,
) -> Vec<TensorId> {
    let mut seen = FxHashSet::default();
    let mut order = Vec::new();
    let mut pending: Vec<_> = wanted.iter().rev().map(|&id| (id, false)).collect();
    while let Some((tensor, producers_done)) = pending.pop() {
        if work::is_exhausted() {
            return Vec::new();
        } else if producers_done {
            order.push(tensor);
        } else if !done(tensor) && seen.insert(tensor) {
            pending.push((tensor, true));
            pending.extend(producers(tensor).into_iter().rev().map(|id| (id, false)));
        }
    }
    order
}
