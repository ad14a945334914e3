//! The maps that hold an inner product, or a pointwise function of such maps.

use rustc_hash::{FxHashMap, FxHashSet};

use super::inner::Inner;
use super::link::MOST_INNER_PRODUCTS;
use crate::ir::{Graph, Id, Node, Source, TensorId, work};

/// For each such map, those among them that hold the products that it is made of.
pub(super) struct Hidden(FxHashMap<TensorId, Vec<TensorId>>);

impl Hidden {
    /// `tensors` are in the order of their dependencies.
    pub fn of(graph: &mut Graph, tensors: &[TensorId], stored: &FxHashSet<TensorId>) -> Hidden {
        let mut hidden = Hidden(FxHashMap::default());
        for &tensor in work::while_allowed(tensors).filter(|id| !stored.contains(id)) {
            let Source::Map { value, .. } = graph.tensor(tensor).source else {
                continue;
            };
            let mut folds = graph.reachable(&[value]);
            folds.retain(|&id| graph.as_fold(id).is_some());
            let are_products = folds.iter().all(|&id| Inner::of(graph, id).is_some());
            if are_products && hidden.sources_of(&graph.tensors_read(&folds)).is_empty() {
                let mut sources = hidden.sources_of(&graph.tensors_read(&[value]));
                sources.extend((!folds.is_empty()).then_some(tensor));
                if (1..=MOST_INNER_PRODUCTS).contains(&sources.len()) {
                    hidden.0.insert(tensor, sources);
                }
            }
        }
        hidden
    }

    pub fn contains(&self, tensor: TensorId) -> bool {
        self.0.contains_key(&tensor)
    }

    /// The products that `tensor` needs, which must be stored unless it is a link.
    pub fn behind(&self, graph: &Graph, tensor: TensorId) -> Vec<TensorId> {
        self.sources_of(&graph.producers(tensor))
    }

    fn sources_of(&self, tensors: &[TensorId]) -> Vec<TensorId> {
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
