//! Cutting a fold's steps into chunks, each of which starts from the state that the others leave.

use super::running::{in_data_order, rows_of};
use super::summary::Summary;
use super::walk::{Scan, with_states};
use crate::ir::{Fold, Graph, Id, Rule, Source, TensorId, Var, Written, ceil_div};
use crate::transform::build::{as_index, mentioned, set_roots, store, stored_over};

/// A recurrence with at most this many rows, and as many steps, is cut into chunks of `CHUNK`.
const FEW_ROWS: i64 = 4096;
const CHUNK: i64 = 128;

/// `count` steps of `fold`, from its step `start` on. At most `length` may be asked for.
fn part(graph: &mut Graph, fold: &Fold, start: Id, length: i64, count: Id) -> Fold {
    let mut part = graph.renamed(fold);
    let (whole, own) = (part.over[0].0, graph.new_var(length));
    let offset = graph.var(own);
    let step = graph.add(start, offset);
    part.body = graph.substitute_all(&part.body, vec![(whole, step)]).into();
    part.over[0] = (own, count);
    part
}

/// The last state of `fold`, if the steps before its own have left `state`.
fn resumed(graph: &mut Graph, mut fold: Fold, state: &[Id]) -> Vec<Id> {
    if let Rule::Written(written @ Written { combine: None, .. }) = &mut fold.rule {
        written.first = state.into();
        return graph.fold(fold);
    }
    // A sum keeps the digits of its later terms, as they are not added to the total one by one.
    let own = graph.fold(fold.clone());
    graph.combine(&fold, state, &own)
}

/// The state after `count` chunks of `length` steps. The summaries of all `chunks` that can be
/// asked for are new maps, which are computed side by side.
fn after_chunks(
    graph: &mut Graph,
    (fold, summary): (&Fold, &Summary),
    [chunks, length]: [i64; 2],
    count: Id,
) -> Vec<Id> {
    let (chunk, lifted) = (graph.new_var(chunks), summary.as_fold(graph, fold));
    let (number, steps) = (graph.var(chunk), graph.int(length));
    let start = graph.scale(number, length);
    let one_chunk = part(graph, &lifted, start, length, steps);
    let order = with_step_as(graph, fold, chunk);
    let mut summaries = graph.fold(one_chunk);
    for value in &mut summaries {
        *value = stored_over(
            graph,
            "chunks",
            &mentioned(graph, &order, &[*value]),
            *value,
        );
    }
    let mut whole = graph.renamed(fold);
    whole.over[0] = (chunk, count);
    whole.body = match whole.written() {
        Some(written) => summary.apply(graph, &written.state, &summaries),
        None => summaries,
    }
    .into();
    graph.fold(whole)
}

/// [`in_data_order`], with `var` for the fold's own variable.
fn with_step_as(graph: &Graph, fold: &Fold, var: Var) -> Vec<Var> {
    let replaced = |own: Var| if own == fold.over[0].0 { var } else { own };
    in_data_order(graph, fold)
        .into_iter()
        .map(replaced)
        .collect()
}

impl Scan {
    /// The same scan as more walks, each of `length` steps, which is less than it has. Their first
    /// states are new maps, and scans in turn. `None` if some steps must run in order.
    pub fn cut(&self, graph: &mut Graph, length: i64) -> Option<Scan> {
        for fold in self.folds(graph) {
            Summary::of(graph, &fold)?;
        }
        let extent = graph.extent(self.position);
        let chunks = ceil_div(extent, length);
        let [chunk, position] = [chunks, length].map(|extent| graph.new_var(extent));
        let [number, offset] = [chunk, position].map(|var| graph.var(var));
        let value = with_states(graph, self.value, |graph, fold| {
            self.carries(graph, fold).then_some(())?;
            let (summary, order) = (Summary::of(graph, fold)?, with_step_as(graph, fold, chunk));
            // A variable with one value would fold away, and its fold could then not run.
            let sizes = [(chunks - 1).max(2), length];
            let mut first = after_chunks(graph, (fold, &summary), sizes, number);
            for value in &mut first {
                *value = stored_over(graph, "carried state", &order, *value);
            }
            let own_step = graph.as_linear(fold.over[0].1).constant;
            let (start, count) = (graph.scale(number, length), graph.offset(offset, own_step));
            let rest = part(graph, fold, start, length, count);
            Some(resumed(graph, rest, &first))
        });
        let at = graph.flatten_vars(&[chunk, position]);
        let exists = graph.below(at, extent);
        let roots = [&self.index[..], &[value]].concat();
        let mut index = graph.substitute_all(&roots, vec![(self.position, at)]);
        let both = |&var: &Var| {
            if var == self.position {
                vec![chunk, position]
            } else {
                vec![var]
            }
        };
        Some(Scan {
            tensor: self.tensor,
            vars: self.vars.iter().flat_map(both).collect(),
            position,
            across: self.across,
            guard: graph.and(self.guard, exists),
            value: index.pop()?,
            index,
        })
    }
}

/// Lets the chunks of a long affine recurrence with few rows run side by side, where only its last
/// state is read.
pub(super) fn long_recurrences(graph: &mut Graph, tensor: TensorId) {
    let Source::Map { axes, value } = graph.tensor(tensor).source.clone() else {
        return;
    };
    let vars = axes.concat();
    let value = with_states(graph, value, |graph, fold| in_chunks(graph, fold, &vars));
    set_roots(graph, tensor, &[value]);
}

fn in_chunks(graph: &mut Graph, fold: &Fold, vars: &[Var]) -> Option<Vec<Id>> {
    let ([(step, count)], false) = (&fold.over[..], fold.combines()) else {
        return None;
    };
    let (extent, rows) = (graph.extent(*step), rows_of(graph, fold));
    let suits = extent >= FEW_ROWS
        && graph.points(&rows) <= FEW_ROWS
        && rows.iter().all(|row| vars.contains(row))
        && graph.is_known_at_launch(*count)
        && graph.free_vars(*count).is_empty();
    let summary = suits.then(|| Summary::of(graph, fold))??;
    let count = graph.clamp(*count, 0, extent);
    let (whole, left) = (graph.div_by(count, CHUNK), graph.mod_by(count, CHUNK));
    let mut before = after_chunks(graph, (fold, &summary), [extent / CHUNK, CHUNK], whole);
    if let Some(outer) = graph.as_fold(before[0]).cloned() {
        before = in_chunks(graph, &outer, vars).unwrap_or(before);
    }
    let start = graph.scale(whole, CHUNK);
    let rest = part(graph, fold, start, CHUNK, left);
    Some(resumed(graph, rest, &before))
}

/// The last state of a running fold, from new `tables` of its state after each `length` steps.
pub(super) fn from_checkpoint(
    graph: &mut Graph,
    fold: &Fold,
    length: i64,
    tables: &mut Vec<TensorId>,
) -> Vec<Id> {
    let (step, count) = fold.over[0];
    // A result that takes a step of its own belongs to the chunk of that step.
    let own_step = graph.range(count).low.clamp(0, 1);
    let position = graph.offset(count, -own_step);
    let chunks = ceil_div(graph.range(position).high + 1, length);
    let (chunk, entry) = (graph.new_var(chunks), graph.new_var(chunks));

    let (mut sparse, number) = (graph.renamed(fold), graph.var(chunk));
    let mut state = match sparse.written() {
        Some(written) => written.state.to_vec(),
        None => graph.first_state(fold),
    };
    for offset in 0..length {
        let at = graph.linear(&[(number, length)], offset);
        state = match fold.written() {
            Some(written) => {
                let pairs = [graph.state_at(&written.state, &state), vec![(step, at)]].concat();
                graph.substitute_all(&fold.body, pairs)
            }
            None => {
                let term = graph.substitute_all(&fold.body, vec![(step, at)]);
                graph.combine(fold, &state, &term)
            }
        };
    }
    (sparse.over[0], sparse.body) = ((chunk, graph.var(entry)), state.into());

    let (vars, own) = (
        with_step_as(graph, fold, entry),
        graph.div_by(position, length),
    );
    let index = as_index(graph, &vars);
    let index = graph.substitute_all(&index, vec![(entry, own)]);
    let mut first = graph.fold(sparse);
    for value in &mut first {
        tables.push(store(graph, "checkpoints", &vars, *value));
        *value = graph.load(tables[tables.len() - 1], &index);
    }
    let (start, left) = (graph.scale(own, length), graph.mod_by(position, length));
    let left = graph.offset(left, own_step);
    let rest = part(graph, fold, start, length, left);
    resumed(graph, rest, &first)
}
