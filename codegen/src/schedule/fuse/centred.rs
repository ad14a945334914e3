//! One pass for a sum that is centred on another reduction of the same terms.
//!
//! Each part is short enough to stay on chip, and is centred on its own mean `m` or maximum `m`:
//! `Σ (t - c)² = Σ (t - m)² + n (m - c)²`, and `Σ exp(t - c) = exp(m - c) Σ exp(t - m)`.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::cut::Cut;
use super::shape::{Longest, own_reductions};
use super::split::stored_parts;
use super::{Fuser, Stage};
use crate::ir::{
    Comparison, Fold, Graph, Id, Node, RealOp, ReduceOp, Source, TensorId, Unary, Var,
};
use crate::schedule::access::Access;
use crate::transform::{extents, mentions_any, replaced, unflatten_vars};

/// The terms of a part that runs along memory, and of one that runs across it.
const PART_ALONG: i64 = 4096;
const PART_ACROSS: i64 = 256;

/// A sum of a function of `term - centre`.
struct Centred {
    sum: Arc<Fold>,
    /// Under a square, it may be `centre - term`.
    difference: Id,
    term: Id,
    centre: Id,
    /// The reduction from which the centre comes: a sum for squares, a maximum for exponentials.
    op: ReduceOp,
}

impl Centred {
    fn of(graph: &Graph, sum: Arc<Fold>) -> Option<Centred> {
        let (op, difference) = match *graph.node(sum.body[0]) {
            Node::RealOp(RealOp::Mul, a, b) if a == b => (ReduceOp::Sum, a),
            Node::Unary(Unary::Exp, x) => (ReduceOp::Max, x),
            _ => return None,
        };
        let Node::RealOp(RealOp::Sub, mut term, mut centre) = *graph.node(difference) else {
            return None;
        };
        let is_steady = |id: Id| !mentions_any(graph, id, &sum.vars());
        if op == ReduceOp::Sum && is_steady(term) {
            (term, centre) = (centre, term);
        }
        (sum.op() == Some(ReduceOp::Sum) && is_steady(centre)).then_some(Centred {
            sum,
            difference,
            term,
            centre,
            op,
        })
    }

    /// The sum of one part's terms about its own centre, given their `total` or maximum.
    fn of_part(&self, graph: &mut Graph, cut: &Cut, total: Id, count: Id) -> Id {
        let centre = match self.op {
            ReduceOp::Sum => graph.real_op(RealOp::Div, total, count),
            // A part that is all masked has the sum 0.
            _ => {
                let least = graph.real(f32::MIN.into());
                let lowest = graph.real(f64::NEG_INFINITY);
                let is_masked = graph.compare(Comparison::Equal, total, lowest);
                graph.select(is_masked, least, total)
            }
        };
        let (stand_in, mut sum) = (
            graph.new_state(graph.ty(centre), graph.range(centre)),
            Fold::clone(&self.sum),
        );
        let (old, new) = (
            self.difference,
            graph.real_op(RealOp::Sub, self.term, stand_in),
        );
        sum.body = replaced(graph, &sum.body, &FxHashMap::from_iter([(old, new)])).into();
        let mut part = cut.part_of(graph, &sum);
        part.body = replaced(
            graph,
            &part.body,
            &FxHashMap::from_iter([(stand_in, centre)]),
        )
        .into();
        graph.fold(part)[0]
    }

    /// What that adds to the whole sum.
    fn recentred(&self, graph: &mut Graph, [total, own]: [Id; 2], count: Id) -> Id {
        if self.op == ReduceOp::Max {
            let shift = graph.real_op(RealOp::Sub, total, self.centre);
            let factor = graph.unary(Unary::Exp, shift);
            return graph.real_op(RealOp::Mul, own, factor);
        }
        let mean = graph.real_op(RealOp::Div, total, count);
        let shift = graph.real_op(RealOp::Sub, mean, self.centre);
        let square = graph.real_op(RealOp::Mul, shift, shift);
        graph.mul_add(count, square, own)
    }
}

/// Whether `id` is a multiple of `original`, perhaps rounded.
fn is_scaled(graph: &Graph, id: Id, original: Id) -> bool {
    match *graph.node(id) {
        _ if id == original => true,
        Node::RealOp(RealOp::Mul, a, b) => a == original || b == original,
        Node::RealOp(RealOp::Div, a, _) | Node::Round(_, a) => is_scaled(graph, a, original),
        _ => false,
    }
}

impl Fuser<'_> {
    pub(super) fn centre_parts(&mut self, stage: Stage) {
        for (id, sum, terms) in own_reductions(&self.program.graph, &stage.vars, &[stage.value]) {
            let Some(centred) = Centred::of(&self.program.graph, sum.clone()) else {
                continue;
            };
            let longest = self.assess(&stage.vars, id, sum, terms);
            let part = if longest.along_memory {
                PART_ALONG
            } else {
                PART_ACROSS
            };
            if !longest.by_teams || terms < 3 * part {
                continue;
            }
            if let Some((first, fold)) = self.source_of_centre(&stage, &centred)
                && (self.rows_of(&first).is_none()
                    || !self.is_spread_again(&stage, terms)
                        && self.passes_after(&first, terms) == 1)
            {
                let cut = Cut::new(&mut self.program.graph, &longest, terms / part);
                self.take_in_parts([first, stage.clone()], &fold, &centred, &cut);
                return self.cut_alike(&stage.vars, &longest, terms / part);
            }
        }
    }

    /// Cuts the other reductions of the same rows into the same parts, so that one kernel takes them all.
    fn cut_alike(&mut self, rows: &[Var], centred: &Longest, parts: i64) {
        let loads = Access::loads(&self.program.graph, self.memory, &[centred.id]);
        let Some(main) = loads.first().map(|main| main.tensor) else {
            return;
        };
        for reader in self.readers.get(&main).cloned().unwrap_or_default() {
            let Some(mut other) = self.stage(reader) else {
                continue;
            };
            for (id, fold, terms) in
                own_reductions(&self.program.graph, &other.vars, &[other.value])
            {
                let (graph, longest) = (
                    &self.program.graph,
                    self.assess(&other.vars, id, fold, terms),
                );
                let reads = graph.tensors_read(&[id]);
                let is_input =
                    |&read: &TensorId| matches!(graph.tensor(read).source, Source::Input(_));
                if extents(graph, &other.vars) == extents(graph, rows)
                    && extents(graph, &longest.order) == extents(graph, &centred.order)
                    && self.strides(main, &longest) == self.strides(main, centred)
                    && reads.iter().all(is_input)
                    && graph
                        .reachable(&longest.fold.body)
                        .iter()
                        .all(|&part| graph.as_fold(part).is_none())
                {
                    self.split(&mut other, &Longest { parts, ..longest });
                }
            }
        }
    }

    /// How a sum moves through `tensor`, if it reads that.
    fn strides(&self, tensor: TensorId, sum: &Longest) -> Option<Vec<f64>> {
        let graph = &self.program.graph;
        let loads = Access::loads(graph, self.memory, &[sum.id]);
        let load = loads.iter().find(|load| load.tensor == tensor)?;
        Some(
            sum.order
                .iter()
                .map(|&var| load.stride(graph, var))
                .collect(),
        )
    }

    /// The stage that reduces the same terms for the centre, in the variables of `stage`, and that fold.
    fn source_of_centre(&mut self, stage: &Stage, centred: &Centred) -> Option<(Stage, Arc<Fold>)> {
        let [tensor] = self.program.graph.tensors_read(&[centred.centre])[..] else {
            return None;
        };
        let (first, graph) = (self.stage(tensor)?, &mut self.program.graph);
        let index = Vec::from_iter(stage.axes.iter().map(|axis| graph.flatten_vars(axis)));
        (graph.tensor(tensor).shape == graph.tensor(stage.tensor).shape
            && !graph.tensor(tensor).has_lengths())
        .then_some(())?;
        let (load, value) = (
            graph.load(tensor, &index),
            graph.inline_load(tensor, &index)?,
        );
        let [(total, fold, _)] = &own_reductions(graph, &stage.vars, &[value])[..] else {
            return None;
        };
        // An infinite term makes a part's sum NaN, which is right only if the centre is not finite.
        let is_read_so = match centred.op {
            ReduceOp::Sum => {
                is_scaled(graph, centred.centre, load) && is_scaled(graph, value, *total)
            }
            _ => centred.centre == load,
        };
        let is_as_long = extents(graph, &fold.vars()) == extents(graph, &centred.sum.vars());
        (is_read_so && fold.op() == Some(centred.op) && is_as_long).then_some(())?;
        let same = |(own, theirs): (Var, Var)| (own, graph.var(theirs));
        let pairs = Vec::from_iter(fold.vars().into_iter().zip(centred.sum.vars()).map(same));
        let (axes, vars) = (stage.axes.clone(), stage.vars.clone());
        (graph.substitute(fold.body[0], &pairs) == centred.term).then(|| {
            (
                Stage {
                    axes,
                    vars,
                    value,
                    ..first
                },
                fold.clone(),
            )
        })
    }

    /// Whether the stage's results go into a map or a sum that has an element for each of its `terms`.
    fn is_spread_again(&self, stage: &Stage, terms: i64) -> bool {
        let graph = &self.program.graph;
        let (mut pending, mut seen) = (vec![stage.tensor], FxHashSet::<TensorId>::default());
        while let Some(tensor) = pending.pop() {
            let later = self.stage(tensor).filter(|_| tensor != stage.tensor);
            let summed = later
                .and_then(|later| self.longest(&later))
                .map_or(1, |longest| longest.terms);
            if graph.tensor(tensor).elements().saturating_mul(summed) / graph.points(&stage.vars)
                >= terms / 4
            {
                return true;
            }
            pending.extend(
                self.readers
                    .get(&tensor)
                    .into_iter()
                    .flatten()
                    .filter(|&&reader| seen.insert(reader)),
            );
        }
        false
    }

    /// How many reductions of so many `terms` use the stage's results.
    fn passes_after(&self, first: &Stage, terms: i64) -> usize {
        let graph = &self.program.graph;
        let readers = self.readers.get(&first.tensor).into_iter().flatten();
        let stages = readers.filter_map(|&reader| self.stage(reader));
        let reductions =
            stages.flat_map(|stage| own_reductions(graph, &stage.vars, &[stage.value]));
        reductions
            .filter(|(id, _, own)| {
                *own == terms && graph.tensors_read(&[*id]).contains(&first.tensor)
            })
            .count()
    }

    fn take_in_parts(
        &mut self,
        [mut first, mut stage]: [Stage; 2],
        fold: &Fold,
        centred: &Centred,
        cut: &Cut,
    ) {
        let graph = &mut self.program.graph;
        let whole = Fold {
            over: centred.sum.over.clone(),
            body: Box::new([centred.term]),
            ..fold.clone()
        };
        let (part, terms) = (cut.part_of(graph, &whole), cut.terms(graph));
        let (total, count) = (graph.fold(part)[0], graph.to_real(terms));
        let own = centred.of_part(graph, cut, total, count);
        let partials = [total, own].map(|value| self.part_by_teams(&stage, cut, value));
        self.decisions
            .entry(partials[1])
            .or_default()
            .on_chip
            .push(partials[0]);

        let graph = &mut self.program.graph;
        let (part, stored) = stored_parts(graph, &first, &partials[..1], &cut.parts);
        let state = graph.fold_parts(&whole, part, &stored);
        let state = cut.with_rest(graph, &whole, state);
        self.replace_fold(&mut first, fold, &state);

        let graph = &mut self.program.graph;
        let (part, stored) = stored_parts(graph, &stage, &partials, &cut.parts);
        let number = graph.var(part);
        let pairs = unflatten_vars(graph, &cut.parts, number);
        let count = graph.substitute(count, &pairs);
        let term = centred.recentred(graph, [stored[0], stored[1]], count);
        let sum = graph.reduce_all(ReduceOp::Sum, &[part], term);
        let state = cut.with_rest(graph, &centred.sum, vec![sum]);
        self.replace_fold(&mut stage, &centred.sum, &state);
        // One kernel then finishes both.
        self.inline(&mut stage, first.tensor);
    }
}
