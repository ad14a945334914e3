//! A graph's nodes and variables, kept so that a copy of the graph shares most of them.
//!
//! Each candidate schedule is lowered in a copy of the whole program's graph, which must not cost
//! in proportion to the program.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::{Id, Interval, Node, Type, Var, work};

#[derive(Clone, Debug, Hash)]
pub(super) struct Entry {
    pub node: Node,
    pub ty: Type,
    pub range: Interval,
    /// Sorted.
    pub free: Arc<[Var]>,
    /// Whether it depends on a tensor, or on a launch argument that is no length.
    pub is_unforeseen: bool,
    pub has_lengths: bool,
}

/// A run of consecutive nodes, and one of consecutive variables.
#[derive(Clone, Debug, Default)]
struct Layer {
    first_node: usize,
    entries: Vec<Entry>,
    ids: FxHashMap<Node, Id>,
    first_var: usize,
    extents: Vec<i64>,
}

impl Layer {
    fn len(&self) -> usize {
        self.entries.len() + self.extents.len()
    }
}

#[derive(Debug, Default)]
pub(super) struct Store {
    /// The oldest first. Each is over twice as long as the next, so there are few.
    shared: Vec<Arc<Layer>>,
    own: Layer,
}

impl Clone for Store {
    fn clone(&self) -> Store {
        work::spend(self.own.len());
        Store {
            shared: self.shared.clone(),
            own: self.own.clone(),
        }
    }
}

impl Store {
    pub fn node_count(&self) -> usize {
        self.own.first_node + self.own.entries.len()
    }

    pub fn var_count(&self) -> usize {
        self.own.first_var + self.own.extents.len()
    }

    #[inline]
    pub fn entry(&self, id: Id) -> &Entry {
        let (mut layer, mut older) = (&self.own, self.shared.len());
        while id.index() < layer.first_node {
            older -= 1;
            layer = &self.shared[older];
        }
        &layer.entries[id.index() - layer.first_node]
    }

    #[inline]
    pub fn extent(&self, var: Var) -> i64 {
        let (mut layer, mut older) = (&self.own, self.shared.len());
        while var.index() < layer.first_var {
            older -= 1;
            layer = &self.shared[older];
        }
        layer.extents[var.index() - layer.first_var]
    }

    pub fn find(&self, node: &Node) -> Option<Id> {
        let shared = || self.shared.iter().find_map(|layer| layer.ids.get(node));
        self.own.ids.get(node).or_else(shared).copied()
    }

    pub fn push(&mut self, entry: Entry) -> Id {
        work::spend(work::STEPS_TO_KEEP);
        let id = Id(self.node_count() as u32);
        if !matches!(entry.node, Node::External(_)) {
            self.own.ids.insert(entry.node.clone(), id);
        }
        self.own.entries.push(entry);
        id
    }

    pub fn push_var(&mut self, extent: i64) -> Var {
        self.own.extents.push(extent);
        Var(self.var_count() as u32 - 1)
    }

    pub fn share(&mut self) {
        let next = Layer {
            first_node: self.node_count(),
            first_var: self.var_count(),
            ..Layer::default()
        };
        let mut newer = std::mem::replace(&mut self.own, next);
        while let Some(older) = self.shared.pop_if(|older| older.len() <= 2 * newer.len()) {
            work::spend(older.len());
            let mut both = Arc::unwrap_or_clone(older);
            both.entries.extend(newer.entries);
            both.ids.extend(newer.ids);
            both.extents.extend(newer.extents);
            newer = both;
        }
        self.shared.push(Arc::new(newer));
    }
}
