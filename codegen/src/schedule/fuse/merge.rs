//! Putting independent stages that read the same data into one kernel.

use rustc_hash::FxHashMap;

use super::columns::{Stepping, row_at};
use super::split::block_long_sums;
use super::{Fuser, Work};
use crate::ir::{Graph, Id, Node, Source, Substitution, TensorId, Var, dependency_order};
use crate::schedule::group::Group;
use crate::transform::{as_index, extents};

/// Kernels are merged only while they stay under this many nodes.
const LARGEST_MERGED: usize = 600;

/// A kernel that moves no more than this for each multiprocessor takes about as long as its launch.
const BRIEF_BYTES: i64 = 124 << 10;

/// The most rows of a kernel that takes another along.
const MOST_CARRYING: i64 = 1 << 19;

/// The most points of a host for each of a guest's. One thread or team then takes them all.
const MOST_SPARE: i64 = 9;

struct Entry {
    work: Work,
    stepping: Option<Stepping>,
}

impl Fuser<'_> {
    pub(super) fn merged_work(&mut self) -> Vec<Work> {
        let mut entries = Vec::new();
        let brief_bytes = BRIEF_BYTES * i64::from(self.target.multiprocessors);
        // The first of the tensors that are written together stands for them all.
        let graph = &self.program.graph;
        let producers = |tensor: TensorId| match self.special.get(&tensor) {
            Some(all) if all[0] == tensor => Work::Whole(all.clone()).reads(graph),
            Some(all) => vec![all[0]],
            None => graph.producers(tensor),
        };
        let mut order = dependency_order(&self.program.live_tensors(), |_| false, producers);
        // A pass over much data runs as late as it can, beside others that wait for the same results.
        let mut passes_after = FxHashMap::<TensorId, usize>::default();
        let mut ranks = FxHashMap::default();
        for &tensor in order.iter().rev() {
            let reads = producers(tensor);
            let is_long = reads
                .iter()
                .chain([&tensor])
                .any(|&id| graph.tensor(id).bytes() > brief_bytes);
            let passes = passes_after.get(&tensor).unwrap_or(&0) + usize::from(is_long);
            ranks.insert(tensor, (passes, !is_long));
            for read in reads {
                let after = passes_after.entry(read).or_default();
                *after = passes.max(*after);
            }
        }
        if self.special.is_empty() {
            order.sort_by_key(|tensor| std::cmp::Reverse(ranks[tensor]));
        }
        for tensor in order {
            let graph = &mut self.program.graph;
            if let Source::LastPlaces { .. } = graph.tensor(tensor).source {
                let (work, stepping) = (Work::Group(Group::clearing(graph, tensor)), None);
                place(graph, &mut entries, Entry { work, stepping }, brief_bytes);
            }
            if let Some(entry) = self.entry(tensor) {
                place(&mut self.program.graph, &mut entries, entry, brief_bytes);
            }
        }
        let graph = &mut self.program.graph;
        for (position, check) in self.program.checks.iter().enumerate() {
            let when = graph.is_raised(check.bad);
            if graph.points(graph.free_vars(check.bad)) > 0 && graph.as_bool(when) != Some(false) {
                let work = Work::Group(Group::of_check(graph, position, check));
                let stepping = None;
                place(graph, &mut entries, Entry { work, stepping }, brief_bytes);
            }
        }
        let mut works: Vec<Work> = entries.into_iter().map(|entry| entry.work).collect();
        for work in &mut works {
            if let Work::Group(group) = work {
                block_long_sums(graph, group);
            }
        }
        works
    }

    fn entry(&mut self, tensor: TensorId) -> Option<Entry> {
        let graph = &mut self.program.graph;
        if graph.tensor(tensor).elements() == 0 {
            return None;
        }
        let is_sort = matches!(
            graph.tensor(tensor).source,
            Source::SortOrder { .. } | Source::LastPlaces { .. }
        );
        if let Some(all) = (self.special.get(&tensor).cloned()).or(is_sort.then(|| vec![tensor])) {
            let (is_first, stepping) = (all[0] == tensor, None);
            let work = Work::Whole(all);
            return is_first.then_some(Entry { work, stepping });
        }
        let mut group = Group::of_map(graph, tensor)?;
        let decision = self.decisions.remove(&tensor).unwrap_or_default();
        if let Some(rows) = decision.rows {
            let split = group.rows.iter().partition(|var| rows.contains(var));
            (group.rows, group.sinks[0].within) = split;
            group.by_teams = true;
        }
        group.serial = decision.stepping.as_ref().map(|stepping| stepping.step);
        group.on_chip = decision.on_chip;
        Some(Entry {
            work: Work::Group(group),
            stepping: decision.stepping,
        })
    }
}

/// Adds an entry to a kernel that runs after all that it reads, or else as a new kernel.
fn place(graph: &mut Graph, entries: &mut Vec<Entry>, entry: Entry, brief_bytes: i64) {
    entries.push(entry);
    let mut own = entries.len() - 1;
    // A kernel that has grown may share its reads with yet another.
    while let Some((host, both)) = earlier_host(graph, &entries[..own], &entries[own], brief_bytes)
    {
        entries.remove(own);
        (entries[host], own) = (both, host);
    }
}

fn earlier_host(
    graph: &mut Graph,
    earlier: &[Entry],
    entry: &Entry,
    brief_bytes: i64,
) -> Option<(usize, Entry)> {
    let reads = entry.work.reads(graph);
    let is_free = |&at: &usize| !earlier[at].work.writes().iter().any(|t| reads.contains(t));
    let mut hosts = (0..earlier.len()).rev().take(8).take_while(is_free);
    hosts.find_map(|at| {
        Some((
            at,
            merge(graph, &earlier[at], entry, brief_bytes)
                .or_else(|| merge(graph, entry, &earlier[at], brief_bytes))?,
        ))
    })
}

/// Whether one schedule is likely to suit the readers of both lists.
fn same_shapes(graph: &Graph, reads: &[TensorId], other_reads: &[TensorId]) -> bool {
    let shape = |&tensor: &TensorId| &graph.tensor(tensor).shape;
    let largest = |reads: &[TensorId]| {
        reads
            .iter()
            .copied()
            .max_by_key(|&id| graph.tensor(id).bytes())
    };
    largest(reads).as_ref().map(shape) == largest(other_reads).as_ref().map(shape)
}

/// `guest` run on the rows of `host`, if they match and that saves a large read or a launch.
fn merge(graph: &mut Graph, host: &Entry, guest: &Entry, brief_bytes: i64) -> Option<Entry> {
    let (Work::Group(first), Work::Group(second)) = (&host.work, &guest.work) else {
        return None;
    };
    let (reads, other_reads) = (first.reads(graph), second.reads(graph));
    let bytes = |&tensor: &TensorId| graph.tensor(tensor).bytes();
    let shared = reads.iter().filter(|tensor| other_reads.contains(tensor));
    let largest = other_reads.iter().map(bytes).max().unwrap_or(0);
    let brief = [(&reads, first), (&other_reads, second)].map(|(reads, group)| {
        let tensors = [&reads[..], &group.writes()].concat();
        tensors.iter().map(bytes).fold(0, i64::saturating_add) <= brief_bytes
    });
    let are_brief = brief == [true; 2];
    let worthwhile = shared.map(bytes).any(|shared| shared >= largest / 4)
        || (are_brief && same_shapes(graph, &reads, &other_reads));
    let size = graph.reachable(&[first.values(), second.values()].concat());
    let has_folds = |group: &Group| {
        graph
            .reachable(&group.values())
            .iter()
            .any(|&id| graph.as_fold(id).is_some())
    };
    // Checks and zeros suit any rows, if those are enough.
    let [points, other_points] = [first, second].map(|group| graph.points(&group.rows));
    let is_errand = |group: &Group| group.writes().is_empty() || group.reads(graph).is_empty();
    let rides = are_brief
        && (is_errand(first) || is_errand(second))
        && !first.by_teams
        && !has_folds(second)
        && (other_points..=MOST_CARRYING).contains(&points);
    if first.by_teams != second.by_teams || !(worthwhile || rides) || size.len() > LARGEST_MERGED {
        return None;
    }
    let own_vars = |group: &Group| [&group.rows[..], group.serial.as_slice()].concat();
    let (own, theirs) = (own_vars(first), own_vars(second));
    let (pairs, exists): (Vec<(Var, Id)>, Id) = match (&host.stepping, &guest.stepping) {
        (Some(stepping), None) if graph.points(&stepping.rows) == graph.points(&theirs) => {
            stepping.row(graph, &theirs)
        }
        (a, b) if a.is_some() == b.is_some() && extents(graph, &own) == extents(graph, &theirs) => {
            let values = as_index(graph, &own);
            (theirs.into_iter().zip(values).collect(), graph.bool(true))
        }
        (None, None) if rides => {
            let position = graph.flatten_vars(&own);
            row_at(graph, position, &theirs)
        }
        (None, None) if brief == [false; 2] => finer_rows(graph, first, second)?,
        _ => return None,
    };
    if second
        .sinks
        .iter()
        .any(|sink| sink.within.iter().any(|var| own.contains(var)))
    {
        return None;
    }
    let mut group = first.clone();
    let mut onto_host = Substitution::new(pairs);
    for mut sink in second.sinks.iter().cloned() {
        sink.map(|id| onto_host.apply(graph, id));
        sink.guard = graph.and(sink.guard, exists);
        group.sinks.push(sink);
    }
    if first.serial.is_some_and(|step| {
        steps_along_a_row(graph, &group, step) && !steps_along_a_row(graph, first, step)
    }) {
        return None;
    }
    group.on_chip.extend(&second.on_chip);
    Some(Entry {
        work: Work::Group(group),
        stepping: host.stepping.clone(),
    })
}

/// The guest's rows, in a host that splits some of their axes, or has a few points for each.
fn finer_rows(graph: &mut Graph, host: &Group, guest: &Group) -> Option<(Vec<(Var, Id)>, Id)> {
    let ratio = graph.points(&host.rows) / graph.points(&guest.rows).max(1);
    let runs = (1..=host.rows.len()).flat_map(|len| host.rows.windows(len).rev());
    let spare = ([&[][..]].into_iter().chain(runs))
        .find(|run| graph.points(run) == ratio && ratio <= MOST_SPARE)?;
    let mut rest = host.rows.iter().copied().filter(|var| !spare.contains(var));
    let mut pairs = Vec::new();
    for &var in &guest.rows {
        let mut parts = Vec::new();
        while graph.points(&parts) < graph.extent(var) {
            parts.push(rest.next()?);
        }
        (graph.points(&parts) == graph.extent(var)).then_some(())?;
        pairs.push((var, graph.flatten_vars(&parts)));
    }
    let first = graph.flatten_vars(spare);
    rest.next()
        .is_none()
        .then(|| (pairs, graph.equals(first, 0)))
}

/// Whether a large read takes one element of many rows at each step, as that of a column's sum would.
fn steps_along_a_row(graph: &Graph, group: &Group, step: Var) -> bool {
    let rows = graph
        .points(&group.rows)
        .saturating_mul(2 * graph.extent(step));
    (graph.reachable(&group.values()).into_iter()).any(|id| match graph.node(id) {
        Node::Load(tensor, index) if graph.tensor(*tensor).elements() > rows => {
            index.last().is_some_and(|&at| {
                graph.mentions(at, step)
                    && graph
                        .free_vars(at)
                        .iter()
                        .all(|var| *var == step || group.rows.contains(var))
            })
        }
        _ => false,
    })
}
