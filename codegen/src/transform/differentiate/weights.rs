//! The cotangent of a scale of a product's weights, from the product itself.
//!
//! For `p = Σj w[j] · v[j]` with cotangent `g`, that of a weight is `g · v[j]`, and so
//! `Σj (g · v[j]) · w[j] = g · p`. The left side takes a pass over a hidden matrix, and the right side
//! does not. They round differently, so this is for 16-bit data alone.

use super::Flow;
use crate::ir::{Comparison, Graph, Id, Node, RealOp, Reduce, Source, TensorId, Var};
use crate::transform::build::{as_index, extents, load_at, mentions_any, times};
use crate::transform::chain::Matrices;
use crate::transform::product::{Factor, multiply, take_factors};

/// A product whose weights are a hidden matrix.
pub(super) struct Weighted {
    pub weights: TensorId,
    /// Where it reads them.
    index: Vec<Id>,
    summed: Vec<Var>,
    /// The product times its cotangent.
    flow: Flow,
}

impl Weighted {
    pub fn of(
        graph: &mut Graph,
        matrices: &Matrices,
        (id, sum): (Id, &Reduce),
        flow: &Flow,
    ) -> Option<Weighted> {
        let (_, term) = graph.as_guarded(sum.body);
        let Node::RealOp(RealOp::Mul, a, b) = *graph.node(term) else {
            return None;
        };
        let (weights, index) = [(a, b), (b, a)].into_iter().find_map(|(own, other)| {
            let Node::Load(weights, index) = graph.node(own) else {
                return None;
            };
            let is_alone = !graph.tensors_read(&[other]).contains(weights);
            (matrices.contains(*weights) && is_alone).then(|| (*weights, index.to_vec()))
        })?;
        let mut flow = flow.clone();
        flow.adjoint.value = times(graph, flow.adjoint.value, id);
        Some(Weighted {
            weights,
            index,
            summed: sum.vars(),
            flow,
        })
    }

    /// Redefines `scatter` if it has the left side's form. `cotangent` must stem from this product alone,
    /// and is zero unless `only_when` holds.
    pub fn exchange(
        &self,
        graph: &mut Graph,
        (cotangent, only_when): (TensorId, Option<Id>),
        scatter: TensorId,
    ) -> Option<()> {
        let Source::Map { axes, value } = graph.tensor(self.weights).source.clone() else {
            return None;
        };
        let (own_guard, weight) = graph.as_guarded(value);
        let own_guard = graph.all(only_when.into_iter().chain([own_guard]));
        let Source::Scatter {
            over,
            guard,
            index,
            value,
        } = graph.tensor(scatter).source.clone()
        else {
            return None;
        };
        (over == axes.concat() && over.len() == axes.len()).then_some(())?;
        let places = over.iter().copied().zip(self.index.iter().copied());
        let (columns, rows): (Vec<_>, Vec<_>) =
            places.partition(|&(_, at)| mentions_any(graph, at, &self.summed));
        let columns = Vec::from_iter(columns.into_iter().map(|(var, _)| var));
        let (rows, row_index): (Vec<Var>, Vec<Id>) = rows.into_iter().unzip();

        let (read, zero) = (load_at(graph, cotangent, &over), graph.real(0.0));
        let is_own = |factor: &Factor| !factor.divides && [read, weight].contains(&factor.id);
        let (rest, mut scale) = take_factors(graph, value, |graph: &mut Graph, factor: Factor| {
            is_own(&factor) || !mentions_any(graph, factor.id, &columns)
        });
        let taken = Vec::from_iter(scale.extract_if(.., |factor| is_own(factor)));
        let (is_silent, own) = (
            graph.compare(Comparison::Equal, read, zero),
            graph.conjuncts(own_guard),
        );
        let (of_columns, mut kept): (Vec<Id>, Vec<Id>) =
            (graph.conjuncts(guard).into_iter()).partition(|&id| mentions_any(graph, id, &columns));
        let at = as_index(graph, &over);
        let exists = graph.within_lengths(self.weights, &at, 1);
        // The product's own terms are zero, or are none, where these fail.
        let is_implied = |id: &Id| {
            own.contains(id)
                || graph.conjuncts(exists).contains(id)
                || graph.reachable(&[*id]).contains(&is_silent)
        };
        let suits = matches!(taken[..], [a, b] if a.id != b.id)
            && of_columns.iter().all(is_implied)
            && graph.as_real(rest) == Some(1.0)
            && !index.iter().any(|&id| mentions_any(graph, id, &columns));
        suits.then_some(())?;

        let (flow, shape) = (self.flow.clone(), extents(graph, &rows));
        let dots = flow.scatter(graph, "cotangent".into(), shape, row_index);
        let dot = load_at(graph, dots, &rows);
        let value = multiply(graph, dot, &scale);
        if !of_columns.is_empty() {
            // A sum with no term is zero, even if its scale is not finite.
            let spoilt = [
                graph.compare(Comparison::Equal, dot, zero),
                graph.is_nan(value),
            ];
            let spoilt = graph.all(spoilt);
            kept.push(graph.not(spoilt));
        }
        let source = Source::Scatter {
            over: rows,
            guard: graph.all(kept),
            index,
            value,
        };
        graph.redefine(scatter, source);
        Some(())
    }
}
