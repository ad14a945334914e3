//! Spares the states of a scan their trip through memory.

use rustc_hash::{FxHashMap, FxHashSet};

use super::running::is_running;
use super::{Scan, cut, walk};
use crate::ir::{Graph, Id, Node, Program, Source, TensorId, work};
use crate::transform::build::set_roots;

/// A reduction with more terms than this does not move into a walk.
const MOST_TERMS: i64 = 64;
/// How many steps lie between the stored states of a scan that is too large to store.
const CHECKPOINT_STEPS: i64 = 8;

/// Moves the only reader of a scan into its walk. A scan that others read too, and that is larger
/// than the op's own tensors, keeps only some of its states.
pub fn settle(program: &mut Program) {
    let tensors = program.live_tensors();
    let graph = &mut program.graph;
    let mut scans = tensors.clone();
    scans.retain(|id| !program.outputs.contains(id) && Scan::of(graph, *id).is_some());
    if !scans.is_empty() {
        let checks = Vec::from_iter(program.checks.iter().map(|check| check.bad));
        let checked = FxHashSet::from_iter(graph.tensors_read(&checks));
        let mut readers: FxHashMap<TensorId, Vec<TensorId>> = FxHashMap::default();
        for &reader in &tensors {
            for read in graph.producers(reader) {
                readers.entry(read).or_default().push(reader);
            }
        }
        let own_bytes = program.own_bytes();
        let graph = &mut program.graph;
        // From the outputs back, so that each scan sees its readers in their final form.
        for scan in work::while_allowed(scans.into_iter().rev()) {
            let mut own = readers.remove(&scan).unwrap_or_default();
            own.sort_unstable();
            own.dedup();
            let is_map = |id: &TensorId| matches!(graph.tensor(*id).source, Source::Map { .. });
            if checked.contains(&scan) || !own.iter().all(is_map) {
                continue;
            }
            let producers = graph.producers(scan);
            let is_absorbed = matches!(own[..], [only] if absorb(graph, scan, only));
            let is_large = graph.tensor(scan).bytes() as f64 > own_bytes;
            let table = (!is_absorbed && is_large).then(|| keep_checkpoints(graph, scan, &own));
            if is_absorbed || table.is_some() {
                for read in producers {
                    let all = readers.entry(read).or_default();
                    all.retain(|&reader| reader != scan);
                    all.extend(own.iter().chain(table.iter().flatten()));
                }
            }
        }
    }
    for tensor in work::while_allowed(program.live_tensors()) {
        cut::long_recurrences(&mut program.graph, tensor);
    }
}

/// The value of the map `reader`, with the definition of `tensor` in the place of each read of it.
fn inlined(graph: &mut Graph, tensor: TensorId, reader: TensorId) -> Id {
    let roots = graph.tensor(reader).source.roots();
    graph.rewrite(&roots, |graph, id| match graph.node(id).clone() {
        Node::Load(read, index) if read == tensor => graph.inline_load(read, &index).unwrap_or(id),
        _ => id,
    })[0]
}

/// Makes `reader` a scan that carries the states of `scan`, if it takes them in order and about once.
fn absorb(graph: &mut Graph, scan: TensorId, reader: TensorId) -> bool {
    let steps = |graph: &Graph, scan: &Scan| {
        graph.points(&scan.vars) as f64 * scan.folds(graph).len() as f64
    };
    let apart = [scan, reader].map(|id| Scan::of(graph, id).map_or(0.0, |own| steps(graph, &own)));
    let (before, value) = (
        graph.tensor(reader).source.roots(),
        inlined(graph, scan, reader),
    );
    set_roots(graph, reader, &[value]);
    let pays = Scan::of(graph, reader).is_some_and(|joined| {
        // Whatever else the reader computes, one thread now does between two steps.
        let (_, rest) = joined.strands(graph);
        let is_long = |id: &Id| {
            graph
                .as_fold(*id)
                .is_some_and(|fold| graph.points(&fold.vars()) > MOST_TERMS)
        };
        steps(graph, &joined) <= 2.0 * apart[0] + apart[1]
            && !graph.reachable(&[rest]).iter().any(is_long)
    });
    if !pays {
        set_roots(graph, reader, &before);
    }
    pays
}

/// Makes the `readers` of `scan` take a few steps from a stored state. Gives the tables of those.
fn keep_checkpoints(graph: &mut Graph, scan: TensorId, readers: &[TensorId]) -> Vec<TensorId> {
    let (roots, mut tables) = (graph.tensor(scan).source.roots(), Vec::new());
    let value = walk::with_states(graph, roots[0], |graph, fold| {
        is_running(graph, fold)
            .then(|| cut::from_checkpoint(graph, fold, CHECKPOINT_STEPS, &mut tables))
    });
    set_roots(graph, scan, &[value]);
    for &reader in readers {
        let value = inlined(graph, scan, reader);
        set_roots(graph, reader, &[value]);
    }
    tables
}
