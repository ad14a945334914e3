//! Computing a producer inside its consumer, so that it never goes through memory.

use super::shape::own_reductions;
use super::{Fuser, LongRows, Stage};
use crate::ir::{Graph, Id, Node, TensorId, Var};
use crate::schedule::group::{SHORTEST_SHARED, fixed_terms};

/// A producer with more nodes than this is stored, which bounds the size of a fused kernel.
pub const LARGEST_PRODUCER: usize = 160;
/// A consumer that has grown to this many nodes takes in no more.
const LARGEST_CONSUMER: usize = 400;

/// With one row this long on each multiprocessor, the L2 cache still serves a second pass.
const LONGEST_CACHED_ROW: i64 = 1 << 17;

/// Whether a row may be too long for a block to hold. One that runs across memory has others abreast.
pub fn is_long(terms: i64, along_memory: bool) -> bool {
    terms > if along_memory { 1 << 14 } else { 1 << 8 }
}

/// The index of each load from `tensor` under `value`.
pub fn indices(graph: &Graph, value: Id, tensor: TensorId) -> Vec<Vec<Id>> {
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
            } else if self.should_recompute(&producer, &stage) {
                self.inline(&mut stage, producer.tensor);
            }
        }
    }

    /// Whether others need the producer too, and the stage has no other use for its larger input.
    fn would_read_again(&self, producer: &Stage, stage: &Stage) -> bool {
        let graph = &self.program.graph;
        let inputs = graph.producers(producer.tensor).into_iter();
        let Some(input) = inputs.max_by_key(|&id| graph.tensor(id).bytes()) else {
            return false;
        };
        if graph.tensor(producer.tensor).bytes() >= graph.tensor(input).bytes() {
            return false;
        }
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
        let readers = self
            .readers
            .get(&producer.tensor)
            .map_or(&[][..], Vec::as_slice);
        // A kernel that has it on chip already can take in a stage of its own size, or of the producer's.
        let points = graph.points(&stage.vars);
        let holds_it = |other: &TensorId| {
            let decision = self.decisions.get(other);
            decision.is_some_and(|decision| decision.on_chip.contains(&producer.tensor))
                && graph.tensor(*other).elements() == points
        };
        let can_join = self.ever_on_chip.contains(&producer.tensor)
            && (points == graph.points(&producer.vars) || readers.iter().any(holds_it));
        readers.len() > 1 && !can_join && !graph.producers(stage.tensor).iter().any(reads_it)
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
        let rows = self
            .rows_of(producer)
            .filter(|_| !self.is_stepping(producer.tensor))?;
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
}
