//! Gives a window that its borders cut short, or whose length varies a little, one fixed length.
//!
//! `(y - 1).max(0)..(y + 2).min(H)` becomes three taps from `y - 1`, each under a condition. Its ends
//! alone would allow it all of `H`, and its gradient would then search that far.

use super::loops::Nest;
use super::state::Binder;
use crate::ir::{Comparison, Graph, Id, IntOp, Interval, Node, ReduceOp, Substitution, Type};
use crate::transform::mentions_any;

/// A length is tried at no more than this many places.
const MOST_PLACES: i64 = 1 << 16;
/// A window of up to so many taps is fixed even if that narrows nothing.
const SHORT: i64 = 16;
/// Within this, no difference of two ends overflows.
const MODEST: Interval = Interval::new(-(1 << 40), 1 << 40);

impl Binder<'_> {
    /// The term of a reduction, once such ranges of its `nest` are fixed.
    pub fn fix_windows(&mut self, op: ReduceOp, nest: &mut Nest, mut term: Id) -> Id {
        let graph = &mut self.graph;
        if graph.ty(term) != Type::Real || nest.ends.len() < nest.over.len() {
            return term;
        }
        for place in 0..nest.over.len() {
            let (var, count) = nest.over[place];
            let [start, end] = nest.ends[place];
            let is_plain = |id: Id| graph.is_known_at_launch(id) && graph.range(id).within(MODEST);
            let is_followed = nest
                .ends
                .iter()
                .flatten()
                .any(|&id| graph.mentions(id, var));
            if graph.free_vars(count).is_empty()
                || is_followed
                || !is_plain(start)
                || !is_plain(end)
            {
                continue;
            }
            // An idle tap before the first term would win a tie of infinities, and take its gradient.
            let starts = match op {
                ReduceOp::Sum => operands(graph, start, IntOp::Max),
                _ => vec![start],
            };
            let ends = operands(graph, end, IntOp::Min);
            let narrowest = narrowest(graph, &starts, &ends);
            // A short window gains from being unrolled. A growing range of the same terms is a scan.
            let moves = mentions_any(graph, term, graph.free_vars(count));
            let is_cut = moves && starts.len() + ends.len() > 2;
            let widest = (graph.extent(var) / 2).max(if is_cut { SHORT } else { 0 });
            let Some((first, width)) = narrowest.filter(|found| found.1 <= widest) else {
                continue;
            };
            let tap = graph.new_var(width);
            let offset = graph.var(tap);
            let index = graph.add(first, offset);
            let inside = between(graph, &starts, index, &ends);
            // In that form it would be taken for padding, whose zero multiplies any other factor.
            let (_, unguarded) = graph.as_guarded(term);
            let counts = match graph.node(unguarded) {
                Node::Load(..) => inside,
                _ => between(graph, &[start], index, &[end]),
            };

            let mut by_taps = Substitution::new([(var, graph.sub(index, start))]);
            for fault in &mut self.faults[nest.first_fault..] {
                let bad = by_taps.apply(graph, fault.bad);
                (fault.bad, fault.confines) = (graph.report_if(inside, bad), None);
            }
            let (moved, idle) = (by_taps.apply(graph, term), graph.real(op.real_identity()));
            term = graph.select(counts, moved, idle);
            (nest.over[place], nest.indices[place]) = ((tap, graph.int(width)), index);
        }
        term
    }
}

fn between(graph: &mut Graph, starts: &[Id], index: Id, ends: &[Id]) -> Id {
    let mut all = Vec::new();
    all.extend(
        starts
            .iter()
            .map(|&start| graph.compare(Comparison::LessOrEqual, start, index)),
    );
    all.extend(
        ends.iter()
            .map(|&end| graph.compare(Comparison::Less, index, end)),
    );
    graph.all(all)
}

/// The integers of which `id` is the greatest or the least, as `op` says.
fn operands(graph: &mut Graph, id: Id, op: IntOp) -> Vec<Id> {
    let opposite = if op == IntOp::Max {
        IntOp::Min
    } else {
        IntOp::Max
    };
    let terms = graph.as_linear(id).terms;
    let extremum = terms
        .into_iter()
        .find_map(|(term, k)| match *graph.node(term) {
            Node::IntOp(found, a, b) if (found, k) == (op, 1) || (found, k) == (opposite, -1) => {
                let is_modest = [a, b].iter().all(|&side| graph.range(side).within(MODEST));
                is_modest.then_some((term, k, [a, b]))
            }
            _ => None,
        });
    match extremum {
        Some((term, k, sides)) => sides
            .map(|side| graph.linear(&[(id, 1), (term, -k), (side, k)], 0))
            .to_vec(),
        None => vec![id],
    }
}

/// The start from which one of the `ends` is never far, and how far.
fn narrowest(graph: &mut Graph, starts: &[Id], ends: &[Id]) -> Option<(Id, i64)> {
    let mut windows = Vec::new();
    for &start in starts {
        for &end in ends {
            let length = graph.sub(end, start);
            windows.push((start, greatest(graph, length).max(1)));
        }
    }
    windows.into_iter().min_by_key(|&(_, width)| width)
}

/// The range of a sum takes its terms to be independent, so one of several is tried at each place.
fn greatest(graph: &Graph, length: Id) -> i64 {
    let vars = graph.free_vars(length);
    let is_loose = graph.as_linear(length).terms.len() > 1 && graph.points(vars) <= MOST_PLACES;
    let lengths = is_loose.then(|| graph.tabulate(vars, length)).flatten();
    let found = lengths.and_then(|lengths| lengths.iter().map(|each| each.int()).max());
    found.unwrap_or(graph.range(length).high)
}
