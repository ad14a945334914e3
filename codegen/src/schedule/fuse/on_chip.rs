//! Computing a producer inside its consumer, so that it never goes through memory.

use super::shape::{Longest, own_reductions};
use super::{Fuser, LongRows, Stage};
use crate::ir::{Graph, Id, Node, TensorId, Var};
use crate::schedule::group::{SHORTEST_SHARED, fixed_terms};

/// A producer with more nodes than this is stored, which bounds the size of a fused kernel.
const LARGEST_PRODUCER: usize = 160;
/// A consumer that has grown to this many nodes takes in no more.
const LARGEST_CONSUMER: usize = 400;
/// The most reads that recomputing a small window may add to each element of the consumer.
const MOST_WINDOW_READS: i64 = 128;
/// A longer reduction is no small window, even if it reads nothing.
const MOST_WINDOW_TERMS: i64 = 1024;
/// The most times over that a small window may be recomputed, before a thread's tile shares it.
const MOST_REPEATS: i64 = 20;

/// With one row this long on each multiprocessor, the L2 cache still serves a second pass.
const LONGEST_CACHED_ROW: i64 = 1 << 17;

/// Whether a row may be too long for a block to hold. One that runs across memory has others abreast.
pub fn is_long(terms: i64, along_memory: bool) -> bool {
    terms > if along_memory { 1 << 14 } else { 1 << 8 }
}

/// The index of each load from `tensor` under `value`.
fn indices(graph: &Graph, value: Id, tensor: TensorId) -> Vec<Vec<Id>> {
    let index = |id: Id| match graph.node(id) {
        Node::Load(from, index) if *from == tensor => Some(index.to_vec()),
        _ => None,
    };
    graph
        .reachable(&[value])
        .into_iter()
        .filter_map(index)
        .collect()
}

/// How many loads that `counts` one element of the stage makes.
fn reads_per_element(
    graph: &Graph,
    vars: &[Var],
    value: Id,
    counts: impl Fn(TensorId) -> bool,
) -> i64 {
    let evaluations = |id: Id| match graph.node(id) {
        Node::Load(tensor, _) if counts(*tensor) => {
            let mut inner = graph.free_vars(id).to_vec();
            inner.retain(|var| !vars.contains(var));
            graph.points(&inner)
        }
        _ => 0,
    };
    let nodes = graph.reachable(&[value]).into_iter();
    nodes.map(evaluations).fold(0, i64::saturating_add)
}

impl Fuser<'_> {
    pub(super) fn keep_producers_on_chip(&mut self, mut stage: Stage) {
        for producer in self.program.graph.producers(stage.tensor) {
            if self.program.graph.reachable(&[stage.value]).len() > LARGEST_CONSUMER {
                break;
            }
            let Some(producer) = self.stage(producer) else {
                continue;
            };
            let rows = self.shared_rows(&producer, stage.value);
            let rows = rows.filter(|_| !self.would_read_again(&producer, &stage));
            if let Some(rows) = rows.filter(|rows| self.can_work_by_rows(&stage, &producer, rows)) {
                self.decisions.entry(stage.tensor).or_default().rows = Some(rows);
                self.inline(&mut stage, producer.tensor);
            } else if self.is_small_window(&producer, &stage)
                && !self.is_stored_anyway(&producer, &stage)
            {
                self.inline(&mut stage, producer.tensor);
            }
        }
    }

    /// Whether another reader needs a large producer in memory, where a long sum then best reads it too.
    fn is_stored_anyway(&self, producer: &Stage, stage: &Stage) -> bool {
        let graph = &self.program.graph;
        let readers = self.readers.get(&producer.tensor).into_iter().flatten();
        let mut others = readers
            .filter(|&&other| graph.producers(other).contains(&producer.tensor))
            .filter_map(|&other| self.stage(other));
        graph.points(&producer.vars) > graph.points(&stage.vars) * MOST_WINDOW_READS
            && others.any(|other| !self.is_small_window(producer, &other))
    }

    /// Whether others need the producer too, and the stage has no other use for its largest input.
    fn would_read_again(&self, producer: &Stage, stage: &Stage) -> bool {
        let graph = &self.program.graph;
        let inputs = graph.producers(producer.tensor).into_iter();
        let Some(input) = inputs.max_by_key(|&id| graph.tensor(id).bytes()) else {
            return false;
        };
        let reads_it = |&other: &TensorId| {
            let is_on_chip = || {
                self.stage(other)
                    .is_some_and(|other| self.shared_rows(&other, stage.value).is_some())
            };
            other == input
                || other != producer.tensor
                    && graph.producers(other).contains(&input)
                    && is_on_chip()
        };
        let has_others = self
            .readers
            .get(&producer.tensor)
            .is_some_and(|readers| readers.len() > 1);
        // A kernel that has it on chip already can take this stage in.
        let can_join = self.ever_on_chip.contains(&producer.tensor)
            && graph.points(&stage.vars) == graph.points(&producer.vars);
        has_others && !can_join && !graph.producers(stage.tensor).iter().any(reads_it)
    }

    pub(super) fn inline(&mut self, stage: &mut Stage, producer: TensorId) {
        let graph = &mut self.program.graph;
        let value = graph.rewrite(&[stage.value], |graph, id| match graph.node(id).clone() {
            Node::Load(tensor, index) if tensor == producer => {
                graph.inline_load(tensor, &index).unwrap_or(id)
            }
            _ => id,
        });
        self.redefine(stage, value[0]);
        let inherited = self.decisions.get(&producer).map(|d| d.on_chip.clone());
        let on_chip = &mut self.decisions.entry(stage.tensor).or_default().on_chip;
        for tensor in inherited.into_iter().flatten().chain([producer]) {
            if !on_chip.contains(&tensor) {
                on_chip.push(tensor);
            }
        }
        self.ever_on_chip.insert(producer);
    }

    /// The variables that number the rows of a stage that one team a row can compute.
    pub(super) fn rows_of(&self, stage: &Stage) -> Option<Vec<Var>> {
        let decided = self
            .decisions
            .get(&stage.tensor)
            .and_then(|d| d.rows.clone());
        decided.or_else(|| {
            let longest = self.longest(stage)?;
            let graph = &self.program.graph;
            let reads = graph.tensors_read(&[longest.id]).into_iter();
            let elements = reads.map(|tensor| graph.tensor(tensor).elements()).max()?;
            let disjoint = graph.points(&stage.vars).saturating_mul(longest.terms) / 2 < elements;
            // Cutting a row would fill the device better, but cost a trip to memory for each pass.
            let cluster = self.target.largest_cluster();
            let blocks = graph.points(&stage.vars).saturating_mul(cluster);
            let stays_cached = longest.along_memory
                && longest.terms <= LONGEST_CACHED_ROW * (cluster / 2).max(1)
                && blocks >= self.target.multiprocessors.into();
            let fits = (longest.parts == 1 || stays_cached) && longest.terms >= SHORTEST_SHARED;
            let is_cut =
                self.long_rows == LongRows::InParts && is_long(longest.terms, longest.along_memory);
            (fits && !is_cut && (disjoint || longest.by_teams)).then(|| stage.vars.clone())
        })
    }

    /// The variables by which `value` picks a row of `producer`, if they pick each row just once.
    pub(super) fn shared_rows(&self, producer: &Stage, value: Id) -> Option<Vec<Var>> {
        let graph = &self.program.graph;
        let rows = self.rows_of(producer)?;
        if graph.reachable(&[producer.value]).len() > LARGEST_PRODUCER {
            return None;
        }
        let mut picks = indices(graph, value, producer.tensor)
            .into_iter()
            .map(|index| {
                let axes = index.into_iter().zip(&producer.axes);
                let of_rows = axes.filter(|(_, axis)| axis.iter().any(|var| rows.contains(var)));
                of_rows.map(|(at, _)| at).collect::<Vec<Id>>()
            });
        let pick = picks.next()?;
        let mut vars: Vec<Var> = pick
            .iter()
            .flat_map(|&at| graph.free_vars(at))
            .copied()
            .collect();
        vars.sort_unstable();
        vars.dedup();
        let once = graph.points(&vars) == graph.points(&rows)
            && !pick.iter().any(|&at| graph.reads_data(at));
        (once && picks.all(|other| other == pick)).then_some(vars)
    }

    fn can_work_by_rows(&self, stage: &Stage, producer: &Stage, rows: &[Var]) -> bool {
        let graph = &self.program.graph;
        let decided = self
            .decisions
            .get(&stage.tensor)
            .and_then(|d| d.rows.as_deref());
        let own = own_reductions(graph, &producer.vars, &[producer.value]);
        let terms = own.iter().map(|&(.., terms)| terms).max().unwrap_or(1);
        let per_row = graph.points(&stage.vars) / graph.points(rows);
        // Any long reduction of the consumer must be the row's too, or one lane would do it all.
        let suits = |id: Id| match graph.node(id) {
            Node::Fold(fold, _)
                if fold.commutes() && graph.free_vars(id).iter().all(|var| rows.contains(var)) =>
            {
                fixed_terms(graph, fold).is_some_and(|own| own / 4 <= terms)
            }
            Node::Fold(fold, _) => fixed_terms(graph, fold).is_some_and(|own| own <= 16),
            _ => true,
        };
        rows.iter().all(|var| stage.vars.contains(var))
            && decided.is_none_or(|decided| decided == rows)
            && per_row / 4 <= terms
            && graph.reachable(&[stage.value]).into_iter().all(suits)
    }

    /// Whether the producer is so short a reduction that recomputing it beats storing it.
    fn is_small_window(&self, producer: &Stage, stage: &Stage) -> bool {
        let graph = &self.program.graph;
        let affine = |index: &Vec<Id>| !index.iter().any(|&at| graph.reads_data(at));
        let reductions = own_reductions(graph, &producer.vars, &[producer.value]);
        let suits = !reductions.is_empty()
            && reductions.iter().all(|each| each.2 <= MOST_WINDOW_TERMS)
            && !self.memory.is_output(producer.tensor)
            && graph.reachable(&[producer.value]).len() <= LARGEST_PRODUCER
            && indices(graph, stage.value, producer.tensor)
                .iter()
                .all(affine);
        if !suits {
            return false;
        }
        let is_large = |tensor| graph.tensor(tensor).elements() > MOST_WINDOW_READS;
        let work = reads_per_element(graph, &producer.vars, producer.value, is_large);
        // If the producer shrinks nothing, each term of a sum that teams share out counts as an element.
        let is_as_large =
            |&read: &TensorId| graph.tensor(read).elements() / 2 < graph.points(&producer.vars);
        let keeps_size = graph.producers(producer.tensor).iter().all(is_as_large);
        let walked = self.longest(stage).filter(|longest| longest.by_teams);
        // Else each part of a long sum would compute it again.
        let is_repeated = |sum: &Longest| {
            sum.parts > 1 && graph.tensors_read(&[sum.id]).contains(&producer.tensor)
        };
        if !keeps_size && walked.as_ref().is_some_and(is_repeated) {
            return false;
        }
        let walked = walked.filter(|_| keeps_size);
        let vars = [
            stage.vars.clone(),
            walked.map_or(Vec::new(), |longest| longest.fold.vars()),
        ]
        .concat();
        let reads = reads_per_element(graph, &vars, stage.value, |tensor| {
            tensor == producer.tensor
        });
        let evaluations = graph.points(&vars).saturating_mul(reads);
        work.saturating_mul(reads) <= MOST_WINDOW_READS
            && evaluations / MOST_REPEATS <= graph.points(&producer.vars)
    }
}
