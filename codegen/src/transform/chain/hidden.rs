//! The maps that hold a short product, or a pointwise function of such maps.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::DType;
use crate::ir::{Graph, Id, Node, RealOp, ReduceOp, Source, TensorId, work};
use crate::transform::contraction::fits;

/// A matrix instruction takes about this many terms, and gives about this many results of a row.
const FEWEST: i64 = 8;

/// The factors of `id` and their 16-bit type, if it is a product with at most `longest` terms.
pub(in crate::transform) fn short_product(
    graph: &Graph,
    id: Id,
    longest: i64,
) -> Option<([Id; 2], DType)> {
    let sum = graph.as_reduce(id).filter(|sum| sum.op == ReduceOp::Sum)?;
    let (&[(var, count)], &Node::RealOp(RealOp::Mul, a, b)) = (&sum.over[..], graph.node(sum.body))
    else {
        return None;
    };
    let uses = |factor: Id| {
        let mut others = graph.free_vars(id).to_vec();
        others.retain(|&var| !graph.mentions(factor, var));
        graph.points(&others)
    };
    let is_plain = |factor: Id| {
        let has_folds = graph
            .reachable(&[factor])
            .iter()
            .any(|&id| graph.as_fold(id).is_some());
        graph.mentions(factor, var) && !has_folds
    };
    let suits = graph.as_int(count) == Some(graph.extent(var))
        && (FEWEST..=longest).contains(&graph.extent(var))
        && graph.precision() == DType::F32
        && uses(a).max(uses(b)) >= 2 * FEWEST;
    let holds = |&dtype: &DType| suits && fits(graph, a, dtype) && fits(graph, b, dtype);
    let element = [DType::F16, DType::BF16].into_iter().find(holds)?;
    (is_plain(a) && is_plain(b)).then_some(([a, b], element))
}

/// For each such map, those among them that hold the products that it is made of.
pub(in crate::transform) struct Hidden(FxHashMap<TensorId, Vec<TensorId>>);

impl Hidden {
    /// `tensors` are in the order of their dependencies.
    pub fn of(
        graph: &Graph,
        tensors: &[TensorId],
        stored: &FxHashSet<TensorId>,
        longest: i64,
    ) -> Hidden {
        let mut hidden = Hidden(FxHashMap::default());
        for &tensor in work::while_allowed(tensors).filter(|id| !stored.contains(id)) {
            let Source::Map { value, .. } = graph.tensor(tensor).source else {
                continue;
            };
            let mut folds = graph.reachable(&[value]);
            folds.retain(|&id| graph.as_fold(id).is_some());
            let are_products = folds
                .iter()
                .all(|&id| short_product(graph, id, longest).is_some());
            if are_products && hidden.sources_of(&graph.tensors_read(&folds)).is_empty() {
                let mut sources = hidden.sources_of(&graph.tensors_read(&[value]));
                sources.extend((!folds.is_empty()).then_some(tensor));
                if !sources.is_empty() {
                    hidden.0.insert(tensor, sources);
                }
            }
        }
        hidden
    }

    pub fn contains(&self, tensor: TensorId) -> bool {
        self.0.contains_key(&tensor)
    }

    pub fn sources_of(&self, tensors: &[TensorId]) -> Vec<TensorId> {
        let mut sources = Vec::from_iter(
            tensors
                .iter()
                .filter_map(|id| self.0.get(id))
                .flatten()
                .copied(),
        );
        sources.sort_unstable();
        sources.dedup();
        sources
    }

    /// `root` with every read of a hidden map as its value; `None` if that has over `most` nodes.
    pub fn inlined(&self, graph: &mut Graph, mut root: Id, most: usize) -> Option<Id> {
        while graph
            .tensors_read(&[root])
            .into_iter()
            .any(|read| self.contains(read))
        {
            root = graph.rewrite(&[root], |graph, id| match graph.node(id).clone() {
                Node::Load(tensor, index) if self.contains(tensor) => {
                    graph.inline_load(tensor, &index).unwrap_or(id)
                }
                _ => id,
            })[0];
            (graph.reachable(&[root]).len() <= most).then_some(())?;
        }
        Some(root)
    }
}
