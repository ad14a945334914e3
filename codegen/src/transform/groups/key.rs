//! The integer from data by which each row of a product chooses its matrix.

use rustc_hash::FxHashMap;

use crate::ir::{Graph, Id, Interval, Node, RealOp, Type, Var, ceil_div};
use crate::transform::build::{mentions_any, replaced};

/// Each group is counted by a pass over all keys.
const MOST_GROUPS: i64 = 4096;
/// With fewer rows for each group, nearly every row reads a matrix of its own anyway.
const FEWEST_ROWS: i64 = 2;

pub struct Key {
    pub id: Id,
    /// It chooses among `0..groups`.
    pub groups: i64,
    /// Its variables.
    pub rows: Vec<Var>,
}

impl Key {
    /// `None` unless rows can be sorted by this key at a cost that is small beside their product's,
    /// each of which takes so many multiply-adds.
    pub fn new(graph: &Graph, id: Id, groups: i64, multiply_adds: i64) -> Option<Key> {
        let rows = graph.free_vars(id).to_vec();
        let read = graph.tensors_read(&[id]).into_iter();
        let most = read.fold(0, |most, tensor| graph.tensor(tensor).elements().max(most));
        // The state of a fold has extent 1, and a range from data one beyond any tensor.
        let is_sortable = (2..=MOST_GROUPS.min(multiply_adds)).contains(&groups)
            && rows.iter().all(|&var| graph.extent(var) > 1)
            && (2..=most.min(i64::from(i32::MAX) / 4)).contains(&graph.points(&rows));
        is_sortable.then_some(Key { id, groups, rows })
    }

    /// The key that picks a matrix for some read in the term of a sum, if rows share those.
    pub fn of(graph: &mut Graph, term: Id, summed: &[Var]) -> Option<Key> {
        graph.reachable(&[term]).into_iter().find_map(|id| {
            let Node::Load(tensor, index) = graph.node(id).clone() else {
                return None;
            };
            let axis = index.iter().position(|&at| !graph.is_known_at_launch(at))?;
            let mut terms = graph.as_linear(index[axis]).terms.into_iter();
            let (key, size) =
                terms.find(|&(term, size)| !graph.is_known_at_launch(term) && size > 0)?;
            let mut within = index.to_vec();
            within[axis] = graph.exact_linear(&[(index[axis], 1), (key, -size)], 0)?;
            let mut own = graph.free_vars(id).to_vec();
            own.retain(|&var| within.iter().any(|&at| graph.mentions(at, var)));
            let is_matrix = graph.range(within[axis]).within(Interval::new(0, size - 1))
                && own.iter().any(|var| summed.contains(var))
                && !own.iter().all(|var| summed.contains(var))
                && !mentions_any(graph, key, &own);
            let groups = ceil_div(graph.tensor(tensor).shape[axis], size);
            let key = Key::new(graph, key, groups, graph.points(&own))?;
            (is_matrix && key.is_shared(graph)).then_some(key)
        })
    }

    pub fn is_shared(&self, graph: &Graph) -> bool {
        graph.points(&self.rows) >= FEWEST_ROWS * self.groups
    }

    /// `id`, with another value for the key.
    pub fn replaced(&self, graph: &mut Graph, id: Id, by: Id) -> Id {
        replaced(graph, &[id], &FxHashMap::from_iter([(self.id, by)]))[0]
    }

    /// Whether `term` is zero wherever the key chooses no group, given that its factors are finite.
    pub fn leaves_no_term_outside(&self, graph: &mut Graph, term: Id) -> bool {
        let far = i64::from(i32::MAX);
        [Interval::new(-far, -1), Interval::new(self.groups, far)]
            .into_iter()
            .all(|outside| {
                let outside = graph.external(Type::Int, outside);
                let term = self.replaced(graph, term, outside);
                let term = graph.rewrite(&[term], |graph, id| match *graph.node(id) {
                    Node::RealOp(RealOp::Mul, a, b) if graph.is_zero(a) || graph.is_zero(b) => {
                        graph.real(0.0)
                    }
                    _ if graph.as_real(id) == Some(0.0) => graph.real(0.0),
                    _ => id,
                })[0];
                graph.is_zero(term)
            })
    }
}
