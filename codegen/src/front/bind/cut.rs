//! Cuts a long range to the part in which its terms vary, as `sum(0..k, |j| x.get([i + j])..)` does
//! only within `x`.
//!
//! The simplifier is the judge: a stretch is idle if, with the index confined to it, the term no
//! longer mentions the index. One term of each idle end stays, and stands for the rest.

use super::loops::Nest;
use super::state::Binder;
use crate::ir::{Graph, Id, Node, RealOp, Substitution, Var};

/// A shorter range is left as it is.
const SHORTEST_CUT: i64 = 1 << 12;
/// How deep in a product a zero is looked for.
const DEEPEST_FACTOR: usize = 4;

/// What becomes of a loop's values.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Terms {
    Summed,
    /// The greatest or the least is taken.
    Compared,
    /// The place of the greatest or the least is taken, so no term may move.
    Counted,
    /// Each counts, in its place.
    Ordered,
    /// They are a guard, a value and an index.
    Scattered,
}

impl Binder<'_> {
    pub fn cut_loops(&mut self, nest: &mut Nest, values: &mut [Id], terms: Terms) {
        for place in 0..nest.over.len() {
            let (var, count) = nest.over[place];
            let extent = self.graph.extent(var);
            if extent < SHORTEST_CUT
                || terms == Terms::Ordered
                || (terms == Terms::Counted && place > 0)
            {
                continue;
            }
            let graph = &mut self.graph;
            let faults = &mut self.faults[nest.first_fault..];
            let bads: Vec<Id> = faults
                .iter()
                .map(|fault| graph.is_raised(fault.bad))
                .collect();
            let can_shift = terms != Terms::Counted && graph.as_int(count).is_some();
            let mut is_idle = |start, len| is_idle(graph, var, [start, len], values, &bads, terms);
            let tail = longest(extent, |len| is_idle(extent - len, len));
            let end = (extent - tail).saturating_add(1).min(extent);
            let head = if can_shift {
                longest(end, |len| is_idle(0, len))
            } else {
                0
            };
            let start = (head - 1).max(0);
            if end - start > extent / 2 {
                continue;
            }

            let (narrow, mut shift) = confined(graph, var, start, end - start);
            let count = graph.offset(count, -start);
            nest.over[place] = (narrow, graph.clamp(count, 0, end - start));
            for fault in faults {
                (fault.bad, fault.confines) = (shift.apply(graph, fault.bad), None);
            }
            for value in values.iter_mut() {
                *value = shift.apply(graph, *value);
            }
        }
    }
}

/// A new variable of `len` values, and the substitution that counts `var` from `start` by it.
fn confined(graph: &mut Graph, var: Var, start: i64, len: i64) -> (Var, Substitution) {
    let narrow = graph.new_var(len);
    let steps = graph.var(narrow);
    (
        narrow,
        Substitution::new([(var, graph.offset(steps, start))]),
    )
}

/// Whether one term of a stretch of `var` does all that the whole stretch does.
fn is_idle(
    graph: &mut Graph,
    var: Var,
    [start, len]: [i64; 2],
    values: &[Id],
    bads: &[Id],
    terms: Terms,
) -> bool {
    let (narrow, mut within) = confined(graph, var, start, len);
    let mut steady = |graph: &mut Graph, id: Id| {
        let id = within.apply(graph, id);
        (!graph.mentions(id, narrow)).then_some(id)
    };
    let first = steady(graph, values[0]);
    let adds_nothing = match terms {
        Terms::Ordered => false,
        Terms::Compared | Terms::Counted => first.is_some(),
        Terms::Summed => first.is_some_and(|term| has_zero_factor(graph, term, DEEPEST_FACTOR)),
        Terms::Scattered => {
            first.is_some_and(|guard| graph.as_bool(guard) == Some(false))
                || steady(graph, values[1]).is_some_and(|value| graph.is_zero(value))
        }
    };
    adds_nothing && bads.iter().all(|&bad| steady(graph, bad).is_some())
}

/// Such a term is zero or NaN, and adding it again changes nothing.
fn has_zero_factor(graph: &Graph, term: Id, depth: usize) -> bool {
    let is_within = |factor| has_zero_factor(graph, factor, depth - 1);
    match *graph.node(term) {
        Node::RealOp(RealOp::Mul, a, b) if depth > 0 => is_within(a) || is_within(b),
        Node::RealOp(RealOp::Div, a, _) if depth > 0 => is_within(a),
        _ => graph.as_int(term) == Some(0) || graph.as_real(term) == Some(0.0),
    }
}

/// A great length up to `most` that `holds`, by bisection; 0 unless a quarter of `most` does.
fn longest(most: i64, mut holds: impl FnMut(i64) -> bool) -> i64 {
    let (mut good, mut high) = ((most / 4).max(1), most);
    if !holds(good) {
        return 0;
    }
    while good < high {
        let middle = high - (high - good) / 2;
        match holds(middle) {
            true => good = middle,
            false => high = middle - 1,
        }
    }
    good
}
