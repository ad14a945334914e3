//! Scans: folds that many results take to different lengths, computed in one walk.
//!
//! A scan is no new kind of node. It is a [running](running) fold in a map of the form that
//! [`Scan`] describes, and executors walk such a map in order. [`outline`] brings every running fold
//! into that form, and [`settle`] then spares what it can of the states' trip through memory.

mod affine;
mod cut;
mod running;
mod settle;
mod summary;
mod walk;

use rustc_hash::FxHashMap;

pub(super) use running::{
    Running, in_data_order, nested, nested_to_run, rows_of, stored_like_data,
};
pub use running::{has_running, is_running};
pub(super) use settle::settle;
pub use summary::Summary;
pub use walk::{Scan, Strand};

use super::build::{as_index, set_roots, store};
use super::scope::{is_ragged, ragged_count};
use crate::ir::{Fold, Graph, Id, Node, Program, Source, Var, work};

/// Gives each running fold a table of its states, unless it stands in a scan already.
pub(super) fn outline(program: &mut Program) {
    let tensors = program.live_tensors();
    let graph = &mut program.graph;
    for tensor in work::while_allowed(tensors) {
        let source = graph.tensor(tensor).source.clone();
        let (roots, mut ragged) = (source.roots(), Vec::new());
        if let Source::Scatter { over, guard, .. } = source {
            ragged = over;
            ragged.retain(|&var| ragged_count(graph, guard, var).is_some());
        }
        if has_moving_fold(graph, &roots)
            && (could_run(graph, &roots) || Scan::of(graph, tensor).is_none())
        {
            let roots = with_tables(graph, &roots, ragged);
            set_roots(graph, tensor, &roots);
        }
    }
    for check in work::while_allowed(&mut program.checks) {
        if has_moving_fold(graph, &[check.bad]) {
            check.bad = with_tables(graph, &[check.bad], Vec::new())[0];
        }
    }
}

/// A quick test, which every fold that could be made to run passes.
fn has_moving_fold(graph: &Graph, roots: &[Id]) -> bool {
    let may_run = |id: &Id| {
        graph
            .as_fold(*id)
            .is_some_and(|f| running::may_run(graph, f))
    };
    graph.reachable(roots).iter().any(may_run)
}

/// Whether some fold does not run as it stands, but would in another form.
fn could_run(graph: &mut Graph, roots: &[Id]) -> bool {
    graph.reachable(roots).into_iter().any(|id| {
        let fold = graph
            .as_fold(id)
            .filter(|fold| !is_running(graph, fold))
            .cloned();
        fold.is_some_and(|fold| {
            Running::of(graph, &fold).is_some() || nested_to_run(graph, &fold).is_some()
        })
    })
}

/// No table may have an axis over one of the `ragged` variables.
fn with_tables(graph: &mut Graph, roots: &[Id], mut ragged: Vec<Var>) -> Vec<Id> {
    for id in graph.reachable(roots) {
        let over = graph.as_fold(id).into_iter().flat_map(|fold| &fold.over);
        let from_data = over.filter(|&&(var, count)| is_ragged(graph, var, count));
        ragged.extend(from_data.map(|over| over.0));
    }
    let mut states = FxHashMap::default();
    graph.rewrite(roots, |graph, id| {
        let Node::Fold(fold, component) = graph.node(id).clone() else {
            return id;
        };
        let state = states.entry(fold).or_insert_with_key(|fold| {
            if let Some(state) = nested_to_run(graph, fold) {
                return Some(with_tables(graph, &state, ragged.clone()));
            }
            let running = Running::of(graph, fold)?;
            let is_dense = (rows_of(graph, &running.fold).iter()).all(|row| !ragged.contains(row));
            is_dense.then(|| running.restated(graph, looked_up))
        });
        state.as_ref().map_or(id, |state| state[component])
    })
}

/// The last state of a running fold, as reads from tables with an entry for each count.
fn looked_up(graph: &mut Graph, fold: &Fold) -> Vec<Id> {
    let (step, count) = fold.over[0];
    let count = graph.clamp(count, 0, graph.extent(step));
    let range = graph.range(count);
    let least = range.low.min(1);
    let entry = graph.new_var(range.high - least + 1);
    let mut vars = in_data_order(graph, fold);
    let mut index = as_index(graph, &vars);
    for (var, at) in vars
        .iter_mut()
        .zip(&mut index)
        .filter(|(var, _)| **var == step)
    {
        (*var, *at) = (entry, graph.offset(count, -least));
    }
    let (mut whole, position) = (fold.clone(), graph.var(entry));
    whole.over[0].1 = graph.offset(position, least);
    let name = format!("running {}", fold.name());
    let state = graph.fold(whole);
    let stored = |component: Id| {
        let table = store(graph, &name, &vars, component);
        graph.load(table, &index)
    };
    state.into_iter().map(stored).collect()
}
