//! Writes in place. The passes see each as some outputs, and they are then put into a safe order.

use super::build::{holding_dtype, load_at, mentioned, new_axes, one_per_axis, stored_over};
use super::scan::has_running;
use crate::DType;
use crate::ir::{Graph, Id, Node, Program, Source, TensorId, Write};

/// A reduction with more terms than this deserves a schedule of its own.
const MOST_TERMS: i64 = 256;

/// The write that gives the input `target` the elements of `tensor`.
pub fn whole(graph: &mut Graph, target: TensorId, tensor: TensorId) -> Write {
    let axes = new_axes(graph, target);
    let index = Vec::from_iter(axes.iter().map(|axis| graph.flatten_vars(axis)));
    let (guard, value) = (graph.bool(true), graph.load(tensor, &index));
    Write {
        target,
        over: axes.concat(),
        guard,
        index,
        value,
        is_whole: true,
    }
}

/// Takes the writes out of the program, and appends a map for each of their roots to its outputs.
pub(super) fn as_outputs(program: &mut Program) -> Vec<Write> {
    let (graph, mut writes) = (&mut program.graph, std::mem::take(&mut program.writes));
    writes
        .retain(|write| graph.points(&write.over) > 0 && graph.as_bool(write.guard) != Some(false));
    for write in &writes {
        let (one, target) = (graph.int(1), graph.tensor(write.target).clone());
        let mut roots = write.roots();
        roots[0] = graph.guarded(write.guard, one);
        for (at, root) in roots.into_iter().enumerate() {
            let (dtype, vars) = match at {
                1 => (target.dtype, write.over.clone()),
                _ => (
                    holding_dtype(graph, root),
                    mentioned(graph, &write.over, &[root]),
                ),
            };
            program
                .outputs
                .push(graph.new_map(&target.name, dtype, one_per_axis(&vars), root));
        }
    }
    writes
}

/// The inverse, once the passes have been through those maps.
pub(super) fn from_outputs(program: &mut Program, mut writes: Vec<Write>) {
    let count: usize = writes.iter().map(|write| write.roots().len()).sum();
    let mut maps = program
        .outputs
        .split_off(program.outputs.len() - count)
        .into_iter();
    let graph = &mut program.graph;
    for write in &mut writes {
        let mut roots = write.roots();
        for (at, (root, map)) in roots.iter_mut().zip(&mut maps).enumerate() {
            let vars = if at == 1 {
                write.over.clone()
            } else {
                mentioned(graph, &write.over, &[*root])
            };
            let read = load_at(graph, map, &vars);
            *root = match graph.node(read).clone() {
                Node::Load(_, index) if !is_heavy(graph, map) => {
                    graph.inline_load(map, &index).unwrap_or(read)
                }
                _ => read,
            };
        }
        (write.guard, write.index) = (graph.at_least(roots[0], 1), roots[2..].to_vec());
        write.value = unrounded(graph, roots[1], graph.tensor(write.target).dtype);
    }
    program.writes = in_safe_order(graph, writes);
}

/// Storing rounds.
fn unrounded(graph: &Graph, value: Id, dtype: DType) -> Id {
    match *graph.node(value) {
        Node::Round(own, value) | Node::Wrap(own, value) if own == dtype => value,
        _ => value,
    }
}

fn is_heavy(graph: &Graph, map: TensorId) -> bool {
    let Source::Map { value, .. } = graph.tensor(map).source else {
        return true;
    };
    let folds = graph
        .reachable(&[value])
        .into_iter()
        .filter_map(|id| graph.as_fold(id));
    let mut fixed = folds.filter(|fold| {
        fold.over
            .iter()
            .all(|over| graph.is_known_at_launch(over.1))
    });
    fixed.any(|fold| graph.points(&fold.vars()) > MOST_TERMS) || has_running(graph, value)
}

/// The indices at which expressions read `tensor` itself.
fn reads_of(graph: &Graph, roots: &[Id], tensor: TensorId) -> Vec<Box<[Id]>> {
    let index = |id: Id| match graph.node(id) {
        Node::Load(read, index) if *read == tensor => Some(index.clone()),
        _ => None,
    };
    graph
        .reachable(roots)
        .into_iter()
        .filter_map(index)
        .collect()
}

/// Whether all that `write` reads of `target` is the element at its own index.
pub fn reads_in_place(graph: &Graph, write: &Write, target: TensorId) -> bool {
    (reads_of(graph, &write.roots(), target).iter()).all(|index| **index == write.index)
}

/// Each write comes after all that read its target. Where no order does that, a write first stores
/// what it computes.
fn in_safe_order(graph: &mut Graph, mut pending: Vec<Write>) -> Vec<Write> {
    let mut ordered = Vec::new();
    while !pending.is_empty() {
        let is_in_the_way = |graph: &Graph, other: usize, at: usize| match other == at {
            true => !reads_in_place(graph, &pending[at], pending[at].target),
            false => !reads_of(graph, &pending[other].roots(), pending[at].target).is_empty(),
        };
        let in_the_way =
            |graph: &Graph, at| (0..pending.len()).find(|&other| is_in_the_way(graph, other, at));
        let is_next = |at: usize| {
            pending[..at]
                .iter()
                .all(|earlier| earlier.target != pending[at].target)
        };
        match (0..pending.len()).find(|&at| is_next(at) && in_the_way(graph, at).is_none()) {
            Some(at) => ordered.push(pending.remove(at)),
            None => {
                let (reader, target) = (in_the_way(graph, 0).unwrap_or(0), pending[0].target);
                store_ahead(graph, &mut pending[reader], target);
            }
        }
    }
    ordered
}

/// Gives the parts of a write that read `target` maps of their own.
fn store_ahead(graph: &mut Graph, write: &mut Write, target: TensorId) {
    let (one, dtype) = (graph.int(1), graph.tensor(write.target).dtype);
    let reads = |graph: &Graph, root: Id| !reads_of(graph, &[root], target).is_empty();
    let stored = |graph: &mut Graph, root: Id| {
        stored_over(graph, "copy", &mentioned(graph, &write.over, &[root]), root)
    };
    if reads(graph, write.guard) {
        let flag = graph.guarded(write.guard, one);
        let flag = stored(graph, flag);
        write.guard = graph.at_least(flag, 1);
    }
    for at in &mut write.index {
        if reads(graph, *at) {
            *at = stored(graph, *at);
        }
    }
    if reads(graph, write.value) {
        let vars = mentioned(graph, &write.over, &[write.value]);
        let copy = graph.new_map("copy", dtype, one_per_axis(&vars), write.value);
        write.value = load_at(graph, copy, &vars);
    }
}
