//! What a gradient needs once some values are saved, and for what.

use rustc_hash::FxHashMap;

use super::Item;
use crate::ir::{Graph, Node, Source, work};

/// The distinct users of each item that is needed.
pub(super) struct Uses(FxHashMap<Item, Vec<Item>>);

impl Uses {
    /// All that `roots` need, short of what only the `saved` items do.
    pub fn of(graph: &Graph, roots: &[Item], saved: &[Item]) -> Uses {
        let mut users: FxHashMap<_, _> = roots.iter().map(|&root| (root, Vec::new())).collect();
        let mut pending = roots.to_vec();
        while let Some(item) = pending.pop() {
            work::spend(2);
            if saved.contains(&item) {
                continue;
            }
            for part in parts(graph, item) {
                let known: &mut Vec<Item> = users.entry(part).or_insert_with(|| {
                    pending.push(part);
                    Vec::new()
                });
                if known.last() != Some(&item) {
                    known.push(item);
                }
            }
        }
        Uses(users)
    }

    pub fn needs(&self, item: Item) -> bool {
        self.0.contains_key(&item)
    }

    pub fn only_user(&self, item: Item) -> Option<Item> {
        match self.0.get(&item)?[..] {
            [user] => Some(user),
            _ => None,
        }
    }
}

fn parts(graph: &Graph, item: Item) -> Vec<Item> {
    match item {
        Item::Tensor(tensor) => match &graph.tensor(tensor).source {
            &(Source::SortOrder { keys, .. } | Source::LastPlaces { keys }) => {
                vec![Item::Tensor(keys)]
            }
            source => source.roots().into_iter().map(Item::Node).collect(),
        },
        Item::Node(id) => {
            let mut parts = Vec::from_iter(graph.node(id).operands().into_iter().map(Item::Node));
            if let Node::Load(tensor, _) = *graph.node(id) {
                parts.push(Item::Tensor(tensor));
            }
            parts
        }
    }
}
