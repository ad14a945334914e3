//! Splitting a variable that stands for several axes of a tensor, as `k` does in `x[y + k / 7, z + k % 7]`.
//!
//! With `k = 7 i + j` the read is a plain window, whose taps tiles share. The terms keep their order.

use super::{Fuser, Stage};
use crate::ir::{Fold, Graph, Id, IntOp, Node, Var};
use crate::schedule::group::fixed_terms;

/// A stage's own variable is split only if it can number the taps of a filter, whose gradient has more terms.
const MOST_TAPS: i64 = 128;

impl Fuser<'_> {
    pub(super) fn split_digits(&mut self, mut stage: Stage) {
        let graph = &mut self.program.graph;
        let mut value = graph.rewrite(&[stage.value], |graph, id| match graph.node(id).clone() {
            Node::Fold(fold, at) if fixed_terms(graph, &fold).is_some() => {
                let (mut vars, mut body) = (fold.vars(), fold.body.to_vec());
                while split_one(graph, &mut vars, &mut body, i64::MAX) {}
                if vars.len() == fold.over.len() {
                    return id;
                }
                let (over, body) = (graph.whole_extents(&vars), body.into());
                graph.fold(Fold {
                    over,
                    body,
                    rule: fold.rule.clone(),
                })[at]
            }
            _ => id,
        });
        let terms = graph
            .as_fold(value[0])
            .and_then(|fold| fixed_terms(graph, fold));
        if terms > Some(MOST_TAPS) && !graph.tensor(stage.tensor).has_lengths() {
            for axis in &mut stage.axes {
                while split_one(graph, axis, &mut value, MOST_TAPS) {}
            }
        }
        self.redefine(&mut stage, value[0]);
    }
}

/// Replaces one of the `vars`, of up to `most` values, by its quotient and its remainder.
fn split_one(graph: &mut Graph, vars: &mut Vec<Var>, values: &mut Vec<Id>, most: i64) -> bool {
    let nodes = graph.reachable(values);
    let divided = |(at, &var): (usize, &Var)| {
        let mut sizes = nodes.iter().filter_map(|&id| last_axis(graph, id, var));
        Some((at, sizes.next().filter(|_| graph.extent(var) <= most)?))
    };
    let Some((at, size)) = vars.iter().enumerate().find_map(divided) else {
        return false;
    };
    let parts = [graph.extent(vars[at]) / size, size].map(|extent| graph.new_var(extent));
    let position = graph.flatten_vars(&parts);
    *values = graph.substitute_all(values, vec![(vars[at], position)]);
    vars.splice(at..=at, parts);
    true
}

/// The size that divides `var` evenly, if `id` reads floats by its remainder and, on another axis, by more of it.
fn last_axis(graph: &Graph, id: Id, var: Var) -> Option<i64> {
    let Node::Load(tensor, index) = graph.node(id) else {
        return None;
    };
    let mut moved = index.iter().filter(|&&at| graph.mentions(at, var));
    let is_plain =
        graph.tensor(*tensor).dtype.is_float() && !index.iter().any(|&at| graph.reads_data(at));
    (is_plain && moved.clone().count() > 1).then_some(())?;
    moved.find_map(|&at| {
        graph.as_linear(at).terms.into_iter().find_map(|(term, _)| {
            let (x, size) = graph.as_by_constant(IntOp::Mod, term)?;
            (*graph.node(x) == Node::Var(var) && size > 1 && graph.extent(var) % size == 0)
                .then_some(size)
        })
    })
}
