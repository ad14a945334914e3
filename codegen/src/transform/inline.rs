//! Fuses maps into their consumers.
//!
//! Maps are decided from the outputs back, so each sees its consumers in their final form, with
//! equal reads already merged.

use rustc_hash::{FxHashMap, FxHashSet};

use super::build::{extents, mentions_any, new_vars, set_roots};
use super::cost::{contraction_operands, instructions};
use super::packed::{is_packed, packed_factors};
use super::scan::is_running;
use super::scope::{Scope, scopes};
use crate::ir::{Graph, Id, Node, Program, ReduceOp, Source, TensorId, Type, Var, work};

/// The most nodes in a fused expression. It bounds compile time and the depth of recursion.
const LARGEST_FUSION: usize = 600;
/// What storing an element and reading it back costs, in instructions.
const ROUND_TRIP: f64 = 32.0;
/// Work that one read can hide.
const FREE_PER_READ: f64 = 4.0;
/// Work that a value shared along the fastest axis can hide: a thread does it once for its tile.
const FREE_PER_ROW: f64 = 96.0;
/// The most reads that may each compute a whole map again. Along a chain of stages the readers add
/// up, and with no limit each would repeat the whole chain.
const MOST_RECOMPUTATIONS: usize = 8;
/// The count assumed for a loop whose count is known only at run time.
const TYPICAL_COUNT: i64 = 4;

pub(super) fn inline(program: &mut Program) {
    let (tensors, own_bytes) = (program.live_tensors(), program.own_bytes());
    let graph = &mut program.graph;

    let mut stages = Vec::new();
    for check in work::while_allowed(&program.checks) {
        let axes = vec![graph.free_vars(check.bad).to_vec()];
        stages.push(Stage::new(graph, None, axes, vec![check.bad]));
    }
    // For each tensor, the places among the stages of those that read it.
    let mut readers: FxHashMap<TensorId, Vec<usize>> = FxHashMap::default();
    let note = |readers: &mut FxHashMap<_, Vec<usize>>, stage: &Stage, place: usize| {
        for read in &stage.reads {
            readers.entry(read.tensor).or_default().push(place);
        }
    };
    for (place, stage) in stages.iter().enumerate() {
        note(&mut readers, stage, place);
    }
    let mut kept: FxHashSet<TensorId> = program.outputs.iter().copied().collect();
    for tensor in work::while_allowed(tensors.into_iter().rev()) {
        let axes = match graph.tensor(tensor).source.clone() {
            Source::Map { axes, .. } => axes,
            Source::Scatter { over, .. } => {
                kept.insert(tensor);
                vec![over]
            }
            Source::SortOrder { keys, .. } | Source::LastPlaces { keys } => {
                kept.insert(keys);
                continue;
            }
            _ => continue,
        };
        let producer = Stage::new(
            graph,
            Some(tensor),
            axes,
            graph.tensor(tensor).source.roots(),
        );
        let mut places = readers.remove(&tensor).unwrap_or_default();
        places.sort_unstable();
        places.dedup();
        places.retain(|&place| stages[place].reads_of(tensor).next().is_some());
        let consumers: Vec<&Stage> = places.iter().map(|&place| &stages[place]).collect();
        let is_oversized = graph.tensor(tensor).bytes() as f64 > own_bytes;
        if !kept.contains(&tensor)
            && should_fuse(graph, tensor, &producer, &consumers, is_oversized)
        {
            for place in work::while_allowed(places) {
                stages[place].absorb(graph, tensor, &producer);
                note(&mut readers, &producer, place);
            }
        } else {
            note(&mut readers, &producer, stages.len());
            stages.push(producer);
        }
    }
    for (check, stage) in program.checks.iter_mut().zip(&stages) {
        check.bad = stage.value();
    }
}

/// A map or a scatter that will be computed, or a check.
struct Stage {
    tensor: Option<TensorId>,
    axes: Vec<Vec<Var>>,
    roots: Vec<Id>,
    nodes: Vec<Id>,
    reads: Vec<Read>,
    has_reduction: bool,
    /// The variable of each running fold. A scan takes each of its steps once.
    running: Vec<Var>,
    /// The operands of its matrix products.
    operands: Vec<Id>,
    /// The factors of its sums that are decoded from packed data.
    packed: Vec<Id>,
}

struct Read {
    id: Id,
    tensor: TensorId,
    index: Vec<Id>,
    scope: Scope,
}

impl Stage {
    fn new(
        graph: &mut Graph,
        tensor: Option<TensorId>,
        axes: Vec<Vec<Var>>,
        roots: Vec<Id>,
    ) -> Stage {
        let nodes = graph.reachable(&roots);
        let scopes = scopes(graph, &roots);
        let (mut reads, mut operands, mut has_reduction) = (Vec::new(), Vec::new(), false);
        let (mut running, mut packed) = (Vec::new(), Vec::new());
        for &id in &nodes {
            match graph.node(id) {
                Node::Load(tensor, index) => reads.push(Read {
                    id,
                    tensor: *tensor,
                    index: index.to_vec(),
                    scope: scopes[&id].clone(),
                }),
                Node::Fold(fold, _) if is_running(graph, fold) => running.push(fold.over[0].0),
                Node::Fold(..) => {
                    has_reduction = true;
                    let found = contraction_operands(graph, id, &axes.concat());
                    operands.extend(found.into_iter().flatten());
                    if let Some(sum) = graph.as_reduce(id).filter(|sum| sum.op == ReduceOp::Sum) {
                        packed.extend(packed_factors(graph, sum.body));
                    }
                }
                _ => {}
            }
        }
        Stage {
            tensor,
            axes,
            roots,
            nodes,
            reads,
            has_reduction,
            running,
            operands,
            packed,
        }
    }

    /// That of a map or a check.
    fn value(&self) -> Id {
        self.roots[0]
    }

    fn reads_of(&self, tensor: TensorId) -> impl Iterator<Item = &Read> {
        self.reads.iter().filter(move |read| read.tensor == tensor)
    }

    /// The variables around a read that take more than one value, outermost first.
    fn vars_around(&self, graph: &Graph, read: &Read) -> Vec<Var> {
        let mut vars = self.axes.concat();
        vars.extend(read.scope.loops.iter().map(|&(var, _)| var));
        vars.retain(|&var| graph.extent(var) > 1);
        vars
    }

    /// About how often a read is made.
    fn repeats(&self, graph: &Graph, read: &Read) -> f64 {
        let count = |&(var, count): &(Var, Id)| {
            let typical = graph.extent(var).min(TYPICAL_COUNT);
            let is_bounded = graph.is_known_at_launch(count);
            (if self.running.contains(&var) {
                1
            } else if is_bounded {
                graph.extent(var)
            } else {
                typical
            }) as f64
        };
        let loops: f64 = read.scope.loops.iter().map(count).product();
        loops * graph.points(&self.axes.concat()) as f64
    }

    /// Whether no two points make a read of the same element, as in one piece of a concatenation.
    fn reads_each_once(&self, graph: &Graph, read: &Read) -> bool {
        let shifted = |&at: &Id| match graph.as_linear(at).terms[..] {
            [(term, 1)] if let Node::Var(var) = *graph.node(term) => Some(var),
            _ => None,
        };
        let vars = Vec::from_iter(read.index.iter().filter_map(shifted));
        self.vars_around(graph, read)
            .iter()
            .all(|var| vars.contains(var))
    }

    /// Whether the read is the whole term of a reduction like the producer's, so that the two are one.
    fn reduces_again(&self, graph: &Graph, read: &Read, producer: &Stage) -> bool {
        let own = graph.as_reduce(producer.value()).map(|own| own.op);
        let mut outers = self.nodes.iter().filter_map(|&id| graph.as_reduce(id));
        (read.index.iter()).all(|&at| matches!(graph.node(at), Node::Var(_)))
            && outers.any(|outer| outer.body == read.id && Some(outer.op) == own)
    }

    /// Whether this only moves elements, by index math alone.
    fn is_remapping(&self, graph: &mut Graph, tensor: TensorId) -> bool {
        let stored = graph.stored(graph.tensor(tensor).dtype, self.value());
        let (guard, moved) = graph.as_guarded(stored);
        let is_plain = |&id: &Id| graph.is_known_at_launch(id);
        matches!(graph.node(moved), Node::Load(_, index) if index.iter().chain([&guard]).all(is_plain))
    }

    /// Whether neighbouring elements read from addresses that each has to look up.
    fn gathers_by_data(&self, graph: &Graph) -> bool {
        let fastest = self.axes.last().map_or(&[][..], Vec::as_slice);
        let is_looked_up =
            |&at: &Id| mentions_any(graph, at, fastest) && !graph.tensors_read(&[at]).is_empty();
        (self.reads.iter()).any(|read| read.index.iter().any(is_looked_up))
    }

    fn absorb(&mut self, graph: &mut Graph, tensor: TensorId, producer: &Stage) {
        let is_map = self
            .tensor
            .is_some_and(|own| matches!(graph.tensor(own).source, Source::Map { .. }));
        if is_map {
            self.adopt_splits(graph, tensor, producer);
        }
        let roots = graph.rewrite(&self.roots, |graph, id| match graph.node(id) {
            Node::Load(read, index) if *read == tensor => {
                graph.inline_load(tensor, &index.clone()).unwrap_or(id)
            }
            _ => id,
        });
        match self.tensor {
            Some(own) if is_map => graph.redefine(
                own,
                Source::Map {
                    axes: self.axes.clone(),
                    value: roots[0],
                },
            ),
            Some(own) => set_roots(graph, own, &roots),
            None => {}
        }
        *self = Stage::new(graph, self.tensor, std::mem::take(&mut self.axes), roots);
    }

    /// Splits each variable that runs along a split axis of the producer in the same way, so that
    /// the producer's indices stay affine.
    fn adopt_splits(&mut self, graph: &mut Graph, tensor: TensorId, producer: &Stage) {
        let Some(index) = self.reads_of(tensor).next().map(|read| read.index.clone()) else {
            return;
        };
        let mut pairs = Vec::new();
        for (at, parts) in index.into_iter().zip(&producer.axes) {
            if let Node::Var(var) = *graph.node(at)
                && parts.len() > 1
                && graph.extent(var) == graph.points(parts)
                && let Some(axis) = self.axes.iter_mut().find(|axis| axis.contains(&var))
            {
                let parts = new_vars(graph, &extents(graph, parts));
                pairs.push((var, graph.flatten_vars(&parts)));
                let split = |&own: &Var| if own == var { parts.clone() } else { vec![own] };
                *axis = axis.iter().flat_map(split).collect();
            }
        }
        self.roots[0] = graph.substitute(self.value(), &pairs);
    }
}

fn should_fuse(
    graph: &mut Graph,
    tensor: TensorId,
    producer: &Stage,
    consumers: &[&Stage],
    is_oversized: bool,
) -> bool {
    // A scan takes in its reader instead.
    if !producer.running.is_empty() {
        return consumers.is_empty();
    }
    if producer.is_remapping(graph, tensor) && producer.nodes.len() < LARGEST_FUSION / 16 {
        return true;
    }
    let graph = &*graph;
    let mut reads = Vec::new();
    for consumer in consumers {
        let copies = consumer.reads_of(tensor).count();
        let is_copy = matches!(graph.node(consumer.value()), Node::Load(..));
        if !is_copy && consumer.nodes.len() + copies * producer.nodes.len() > LARGEST_FUSION {
            return false;
        }
        reads.extend(consumer.reads_of(tensor).map(|read| (*consumer, read)));
    }
    let is_operand = |(consumer, read): &(&Stage, &Read)| consumer.operands.contains(&read.id);
    if reads.iter().any(is_operand) {
        // Whether to expand packed data is the schedule's choice.
        return reads.iter().all(is_operand) && is_packed(graph, producer.value());
    }
    // Nor is any stage of such a factor stored.
    let is_part = |(consumer, read): &(&Stage, &Read)| {
        consumer
            .packed
            .iter()
            .any(|&factor| graph.reachable(&[factor]).contains(&read.id))
    };
    if graph.ty(producer.value()) == Type::Int
        && !producer.has_reduction
        && reads.iter().all(is_part)
    {
        return true;
    }
    let elements = graph.tensor(tensor).elements() as f64;
    let repeats = reads.iter().map(|(stage, read)| stage.repeats(graph, read));
    let repeats: f64 = repeats.sum();

    if producer.has_reduction {
        let [(consumer, read)] = reads[..] else {
            return reads.is_empty();
        };
        let around = consumer.vars_around(graph, read);
        let is_read_once =
            repeats <= elements && around.iter().all(|&var| graph.mentions(read.id, var));
        // A matrix product has a kernel of its own, with room only for pointwise work after it.
        let crowds = !consumer.operands.is_empty()
            || !consumer.running.is_empty()
            || (consumer.has_reduction && !producer.operands.is_empty());
        return is_read_once
            && !crowds
            && (read.scope.loops.is_empty()
                || is_oversized
                || consumer.reduces_again(graph, read, producer));
    }
    if repeats <= elements || is_oversized && !producer.gathers_by_data(graph) {
        return true;
    }
    let cost = instructions(graph, &producer.nodes);
    let varies_along_row = |(consumer, read): &&(&Stage, &Read)| {
        let around = consumer.vars_around(graph, read);
        let along = around.last();
        along.is_some_and(|&var| graph.mentions(read.id, var))
    };
    let whole: Vec<_> = reads.iter().filter(varies_along_row).collect();
    let is_cheap = cost <= FREE_PER_ROW
        && whole.len() <= MOST_RECOMPUTATIONS
        && (whole.iter()).all(|(consumer, read)| {
            consumer.repeats(graph, read) <= elements || consumer.reads_each_once(graph, read)
        });
    let recomputed = (repeats - elements) * cost;
    !producer.gathers_by_data(graph)
        && (recomputed <= elements * ROUND_TRIP + repeats * FREE_PER_READ || is_cheap)
}
