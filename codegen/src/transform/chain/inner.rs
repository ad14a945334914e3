//! Sums over a pair of vectors, and the values that are pointwise functions of those.

use rustc_hash::FxHashSet;

use crate::DType;
use crate::ir::{Graph, Id, Interval, Node, RealOp, ReduceOp, Source, TensorId, Type, Var, work};
use crate::transform::build::{mentions_any, replaced};
use crate::transform::contraction::fits;

/// The most elements of a vector that is held on chip whole.
pub const LONGEST_VECTOR: i64 = 256;
/// A matrix instruction takes about this many terms, and gives about this many results of a row.
const FEWEST: i64 = 8;
/// A function of a pair is compiled once for each pair that a thread holds.
const MOST_NODES_OF_A_PAIR: usize = 12;

/// One row of a factor.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Vector {
    pub value: Id,
    pub along: Var,
}

/// The sum of a function of two vectors' elements, such as their product or squared difference.
#[derive(Clone, Copy, Debug)]
pub struct Inner {
    pub sum: Id,
    /// In a chain, that of the rows and then that of the columns.
    pub factors: [Vector; 2],
    pub is_product: bool,
}

impl Inner {
    /// `None` unless one of its vectors meets many others. A long sum must also be a product with far
    /// more results than its factors have elements.
    pub fn of(graph: &mut Graph, id: Id) -> Option<Inner> {
        let sum = graph.as_reduce(id).filter(|sum| sum.op == ReduceOp::Sum)?;
        let [(along, count)] = sum.over[..] else {
            return None;
        };
        let suits = graph.as_int(count) == Some(graph.extent(along))
            && graph.extent(along) >= FEWEST
            && graph.free_vars(id).len() > 1
            && (graph.ty(id), graph.precision()) == (Type::Real, DType::F32);
        let mut nodes = suits.then(|| graph.reachable(&[sum.body]))?;
        if nodes.iter().any(|&id| graph.as_fold(id).is_some()) {
            return None;
        }
        let of = |graph: &Graph, sides: [Id; 2], is_product: bool| {
            let uses = sides.map(|side| {
                let mut others = graph.free_vars(id).to_vec();
                others.retain(|&var| !graph.mentions(side, var));
                graph.points(&others) * i64::from(graph.mentions(side, along))
            });
            let ([fewer, more], terms) = (
                [uses[0].min(uses[1]), uses[0].max(uses[1])],
                graph.extent(along),
            );
            let is_held = terms <= LONGEST_VECTOR && fewer > 0 && more >= 2 * FEWEST;
            (is_held || is_product && fewer / 2 >= terms).then_some(Inner {
                sum: id,
                factors: sides.map(|value| Vector { value, along }),
                is_product,
            })
        };
        if let Node::RealOp(RealOp::Mul, a, b) = *graph.node(sum.body)
            && let Some(product) = of(graph, [a, b], true)
        {
            return Some(product);
        }
        nodes.retain(|&id| matches!(graph.node(id), Node::Load(..)) && graph.ty(id) == Type::Real);
        let pair = of(graph, nodes.try_into().ok()?, false)?;
        let unknowns = [(); 2].map(|()| graph.external(Type::Real, Interval::FULL));
        let function = pair.term(graph, unknowns);
        let is_plain = graph.free_vars(function).is_empty()
            && graph.reachable(&[function]).len() <= MOST_NODES_OF_A_PAIR;
        is_plain.then_some(pair)
    }

    /// With its factors in a chain's order, if just one of them moves with the columns.
    pub(super) fn between(mut self, graph: &Graph, columns: &[Var]) -> Option<Inner> {
        match (self.factors).map(|factor| mentions_any(graph, factor.value, columns)) {
            [false, true] => {}
            [true, false] => self.factors.swap(0, 1),
            _ => return None,
        }
        Some(self)
    }

    pub fn len(&self, graph: &Graph) -> i64 {
        graph.extent(self.factors[0].along)
    }

    /// Whether its vectors pass through the chip in pieces.
    pub fn is_long(&self, graph: &Graph) -> bool {
        self.len(graph) > LONGEST_VECTOR
    }

    /// The term for an element of each factor.
    pub fn term(&self, graph: &mut Graph, elements: [Id; 2]) -> Id {
        let body = graph.as_fold(self.sum).expect("a sum is a fold").body[0];
        let by = self.factors.iter().map(|factor| factor.value).zip(elements);
        replaced(graph, &[body], &by.collect())[0]
    }

    /// Whether tensor cores take it as it is.
    pub fn is_narrow(&self, graph: &Graph) -> bool {
        self.is_product && element_of(graph, &self.factors) != DType::F32
    }
}

/// The narrowest float type that holds all of the vectors.
pub(super) fn element_of(graph: &Graph, vectors: &[Vector]) -> DType {
    let holds = |&dtype: &DType| vectors.iter().all(|each| fits(graph, each.value, dtype));
    let narrow = [DType::F16, DType::BF16].into_iter().find(holds);
    narrow.unwrap_or(DType::F32)
}

/// The maps that have an element for each result of an inner product, and follow from it.
pub struct Matrices<'a> {
    maps: FxHashSet<TensorId>,
    counts: &'a dyn Fn(&Graph, Inner) -> bool,
}

impl<'a> Matrices<'a> {
    /// Among `wanted` and what they read, and for the products that `counts` accepts.
    pub fn of(
        graph: &mut Graph,
        wanted: &[TensorId],
        counts: &'a dyn Fn(&Graph, Inner) -> bool,
    ) -> Self {
        let maps = FxHashSet::default();
        let mut matrices = Matrices { maps, counts };
        for tensor in work::while_allowed(graph.dependency_order(wanted)) {
            if let Source::Map { value, .. } = graph.tensor(tensor).source {
                let elements = matrices.elements_in(graph, value);
                let is_whole = |&id: &Id| graph.free_vars(id) == graph.free_vars(value);
                matrices
                    .maps
                    .extend(elements.iter().any(is_whole).then_some(tensor));
            }
        }
        matrices
    }

    pub fn contains(&self, tensor: TensorId) -> bool {
        self.maps.contains(&tensor)
    }

    /// Whether `id` is such a product, or a read of such a map.
    pub fn is_element(&self, graph: &mut Graph, id: Id) -> bool {
        match *graph.node(id) {
            Node::Load(tensor, _) => self.contains(tensor),
            _ => Inner::of(graph, id).is_some_and(|inner| (self.counts)(graph, inner)),
        }
    }

    pub fn elements_in(&self, graph: &mut Graph, root: Id) -> Vec<Id> {
        let mut nodes = graph.reachable(&[root]);
        nodes.retain(|&id| self.is_element(graph, id));
        nodes
    }
}
