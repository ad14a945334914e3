//! What launch-time lengths ask of the passes.

use rustc_hash::FxHashMap;

use super::build::{as_index, rewrite_program};
use super::scan::has_running;
use crate::ir::{Comparison, Fold, Graph, Id, IntOp, Length, Node, Program, Source, TensorId, Var};

/// Gives the maps that passes have added the lengths up to which they are read, so that executors
/// can leave the rest alone.
pub(super) fn shorten_maps(program: &mut Program) {
    if program.dynamic.lengths.is_empty() {
        return;
    }
    let tensors = program.live_tensors();
    let graph = &mut program.graph;
    let mut demands = Demands::default();
    for check in &program.checks {
        let vars = graph.free_vars(check.bad).to_vec();
        let when = graph.is_raised(check.bad);
        demands.add(graph, check.bad, &vars, when);
    }
    for tensor in tensors.into_iter().rev() {
        match graph.tensor(tensor).source.clone() {
            Source::Map { axes, value } => {
                // A scan may start at either end, so it keeps all its room.
                let demand = demands
                    .0
                    .remove(&tensor)
                    .filter(|_| !has_running(graph, value));
                let demand = demand.unwrap_or_default();
                for (axis, value) in demand.into_iter().enumerate() {
                    let capacity = graph.tensor(tensor).shape[axis];
                    if graph.tensor(tensor).parts(axis).is_empty() && graph.has_lengths(value) {
                        graph.set_parts(tensor, axis, &[Length { capacity, value }]);
                    }
                }
                let inside = domain(graph, tensor, &axes);
                demands.add(graph, value, &axes.concat(), inside);
            }
            _ => {
                for read in graph.producers(tensor) {
                    let whole = graph.tensor(read).shape.clone();
                    let whole = whole.into_iter().map(|size| graph.int(size)).collect();
                    demands.0.insert(read, whole);
                }
            }
        }
    }
}

/// How far along each axis each tensor is read.
#[derive(Default)]
struct Demands(FxHashMap<TensorId, Vec<Id>>);

impl Demands {
    /// Adds the reads of `value`, which is needed for the points of `vars` where `needed` holds.
    fn add(&mut self, graph: &mut Graph, value: Id, vars: &[Var], needed: Id) {
        let nodes = graph.reachable(&[value]);
        let limit = |&var: &Var| (var, graph.limit(needed, var, &|_| false));
        let mut counts: Vec<(Var, Option<Id>)> = vars.iter().map(limit).collect();
        for &id in &nodes {
            if let Some(fold) = graph.as_fold(id) {
                let length =
                    |&(var, count): &(Var, Id)| (var, graph.is_length(count).then_some(count));
                counts.extend(fold.over.iter().map(length));
            }
        }
        for id in nodes {
            let Node::Load(tensor, index) = graph.node(id).clone() else {
                continue;
            };
            let none = vec![graph.int(0); index.len()];
            let demand = self.0.entry(tensor).or_insert(none);
            for (axis, &at) in index.iter().enumerate() {
                let is_its = |&&(var, _): &&(Var, _)| *graph.node(at) == Node::Var(var);
                let ends = counts.iter().filter(is_its).map(|&(_, count)| count);
                let ends = ends
                    .collect::<Option<Vec<Id>>>()
                    .filter(|ends| !ends.is_empty());
                let size = graph.tensor(tensor).shape[axis];
                for end in ends.unwrap_or_else(|| vec![graph.int(size)]) {
                    let end = graph.with_constant(IntOp::Min, end, size);
                    demand[axis] = graph.int_op(IntOp::Max, demand[axis], end);
                }
            }
        }
    }
}

/// Whether a point of a map is within its lengths.
pub fn domain(graph: &mut Graph, tensor: TensorId, axes: &[Vec<Var>]) -> Id {
    if !graph.tensor(tensor).has_lengths() {
        return graph.bool(true);
    }
    let index: Vec<Id> = axes.iter().map(|axis| graph.flatten_vars(axis)).collect();
    graph.within_lengths(tensor, &index, 1)
}

/// `value`, where each part of `known` is taken to hold.
pub fn assuming(graph: &mut Graph, value: Id, known: Id) -> Id {
    let mut outcomes = FxHashMap::default();
    for fact in graph.conjuncts(known) {
        outcomes.insert(fact, graph.bool(true));
        outcomes.insert(graph.not(fact), graph.bool(false));
    }
    if outcomes.is_empty() {
        return value;
    }
    graph.rewrite(&[value], |_, id| *outcomes.get(&id).unwrap_or(&id))[0]
}

/// Runs each reduction that ends at a length over its whole extent, under a guard. Such a reduction
/// can be cut up and shared out like any of fixed length.
pub fn guard_counts(program: &mut Program) {
    if program.dynamic.lengths.is_empty() {
        return;
    }
    rewrite_program(program, |graph, id| {
        let Node::Fold(fold, component) = graph.node(id).clone() else {
            return id;
        };
        let mut fold = Fold::clone(&fold);
        let vars = as_index(graph, &fold.vars());
        let mut conditions = Vec::new();
        for ((var, count), at) in fold.over.iter_mut().zip(vars) {
            if graph.is_length(*count) {
                conditions.push(graph.compare(Comparison::Less, at, *count));
                *count = graph.int(graph.extent(*var));
            }
        }
        let exists = graph.all(conditions);
        graph.skip_unless(&mut fold, exists);
        graph.fold(fold)[component]
    });
}
