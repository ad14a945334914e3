//! The groups that write in place, after all other work.

use super::group::{Destination, Group, Sink};
use crate::ir::{Graph, Program, Source, TensorId, Var, Write};
use crate::transform::writes::reads_in_place;

/// A kernel with no more points than this takes about as long as its launch.
const BRIEF_POINTS: i64 = 1 << 20;

/// Maps of one shape share a kernel if each thread reads only what it writes itself. They then also
/// share what they compute, as the moments and the weights of an optimiser do. So do like
/// entries that read no target, as those of keys and of values.
pub fn groups(graph: &mut Graph, writes: &[Write]) -> Vec<Group> {
    let mut batches: Vec<Vec<Write>> = Vec::new();
    for write in writes {
        let joined = batches.last().and_then(|batch| joined(graph, batch, write));
        match (joined, batches.last_mut()) {
            (Some(write), Some(batch)) => batch.push(write),
            _ => batches.push(vec![write.clone()]),
        }
    }
    let sink = |write: &Write| Sink {
        destination: Destination::Element(write.target, write.index.clone()),
        value: write.value,
        guard: write.guard,
        within: Vec::new(),
    };
    let group = |batch: &Vec<Write>| Group {
        rows: batch[0]
            .over
            .iter()
            .copied()
            .filter(|&var| graph.extent(var) > 1)
            .collect(),
        sinks: batch.iter().map(sink).collect(),
        ..Group::EMPTY
    };
    batches.iter().map(group).collect()
}

/// `write` in the variables of `batch`, if it can join that.
fn joined(graph: &mut Graph, batch: &[Write], write: &Write) -> Option<Write> {
    let host = &batch[0];
    let extents = |write: &Write| Vec::from_iter(write.over.iter().map(|&var| graph.extent(var)));
    let is_unharmed = |graph: &mut Graph, other: &Write| match write.is_whole {
        true => reads_in_place(graph, other, write.target),
        false => !reads(graph, other, write.target) && !reads(graph, write, other.target),
    };
    let suits = host.is_whole == write.is_whole
        && extents(host) == extents(write)
        && (batch.iter()).all(|other| other.target != write.target && is_unharmed(graph, other));
    suits.then_some(())?;
    let pairs = write
        .over
        .iter()
        .zip(&host.over)
        .map(|(&own, &var)| (own, graph.var(var)));
    let pairs = pairs.collect();
    let roots = graph.substitute_all(&write.roots(), pairs);
    (roots[2..] == host.index || !write.is_whole).then(|| Write {
        target: write.target,
        guard: roots[0],
        value: roots[1],
        index: roots[2..].to_vec(),
        ..host.clone()
    })
}

fn reads(graph: &Graph, write: &Write, tensor: TensorId) -> bool {
    graph.tensors_read(&write.roots()).contains(&tensor)
}

/// Moves into a brief group the checks that can run along its rows, which spares each a launch.
pub fn take_checks(program: &mut Program, group: &mut Group) {
    let (targets, graph) = (program.targets(), &mut program.graph);
    if graph.points(&group.rows) > BRIEF_POINTS {
        return;
    }
    for (position, check) in program.checks.iter_mut().enumerate() {
        let is_at_hand = |read: &TensorId| {
            matches!(graph.tensor(*read).source, Source::Input(_)) && !targets.contains(read)
        };
        let has_folds = graph
            .reachable(&[check.bad])
            .iter()
            .any(|&id| graph.as_fold(id).is_some());
        if has_folds || !graph.tensors_read(&[check.bad]).iter().all(is_at_hand) {
            continue;
        }
        let mut rows = group.rows.clone();
        let row = |var: Var| {
            let at = rows
                .iter()
                .position(|&row| graph.extent(row) == graph.extent(var))?;
            Some((var, rows.remove(at)))
        };
        let pairs = graph
            .free_vars(check.bad)
            .iter()
            .copied()
            .map(row)
            .collect::<Option<Vec<_>>>();
        if let Some(pairs) = pairs.filter(|_| graph.as_constant(check.bad).is_none()) {
            let pairs = Vec::from_iter(pairs.into_iter().map(|(var, row)| (var, graph.var(row))));
            let bad = std::mem::replace(&mut check.bad, graph.bool(false));
            group.sinks.push(Sink {
                destination: Destination::Fault(position, check.bound),
                value: graph.substitute(bad, &pairs),
                guard: graph.bool(true),
                within: Vec::new(),
            });
        }
    }
}
