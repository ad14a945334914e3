//! Recognising matrix products whose operands are gathered by index math.
//!
//! A map that sums a product of two factors is a batched matrix product, if each of its variables
//! is given the role that its uses imply: a *row* occurs in the left factor alone, a *column* in
//! the right one alone, and a *batch* variable in both. Convolutions of any rank, their gradients
//! and their transposes all have this form. Nothing here knows any of them by name.

mod bytes;
mod phases;
mod remainders;
mod roles;
mod terms;

pub use bytes::Bytewise;

use crate::DType;
use crate::ir::{Graph, Id, Interval, Node, RealOp, ReduceOp, Source, TensorId, Type, Unary, Var};

/// A map as matrix products. Each of its elements belongs to exactly one phase.
#[derive(Clone, Debug)]
pub struct Contraction {
    /// One, unless an axis is stepped through by a stride: then one for each remainder.
    pub phases: Vec<Phase>,
    /// In place of several phases: one product, with the remainders among its columns. They share
    /// the reads of the other factor, but each multiplies as many taps as the longest has.
    pub merged: Option<Phase>,
}

/// One batched matrix product: the element at `index` is `value`, in which `sum` stands for the
/// sum of `left × right` over `summed`.
///
/// Each list of variables is in the map's own order, the last fastest, and leaves out those of
/// extent 1. The fastest output variable that is not a batch variable is a column.
#[derive(Clone, Debug)]
pub struct Phase {
    pub batch: Vec<Var>,
    pub rows: Vec<Var>,
    pub columns: Vec<Var>,
    /// Each takes its whole extent. With none, the sum has one term.
    pub summed: Vec<Var>,
    /// If data end the first summed variable early, where they do in each matrix of the batch. Both
    /// factors are zero from there on.
    pub count: Option<Id>,
    /// A number of the batch, row and summed variables, with no reduction in it. Both factors are
    /// the constant 0 in a phase that no term reaches.
    pub left: Id,
    /// Likewise, of the batch, column and summed variables.
    pub right: Id,
    /// The element's position along each axis of the map, linear in the output variables.
    pub index: Vec<Id>,
    /// An external.
    pub sum: Id,
    /// The epilogue, which has no reduction in it.
    pub value: Id,
    /// The sum as declared, if a guard on the product became a guard on one factor. The two differ
    /// only where the other factor is not finite, which makes the matrix product NaN: that element
    /// is then to be taken from here.
    pub exact: Option<Id>,
    /// If some values of the output variables lie outside the map.
    pub overhang: Option<Overhang>,
}

/// How the results of a product whose first or last rows overhang the map relate to its elements.
#[derive(Clone, Debug)]
pub struct Overhang {
    /// Whether the product's result is an element.
    pub inside: Id,
    /// Variables that run over just the elements, and an element's index in terms of them.
    pub outputs: Vec<Var>,
    pub index: Vec<Id>,
    /// The product's other output variables, in terms of those.
    pub places: Vec<(Var, Id)>,
}

impl Phase {
    /// The sizes of the batch, the rows, the columns and the sum.
    pub fn sizes(&self, graph: &Graph) -> [i64; 4] {
        [&self.batch, &self.rows, &self.columns, &self.summed].map(|vars| graph.points(vars))
    }

    /// The same product, with rows and columns exchanged.
    pub fn transposed(mut self) -> Phase {
        std::mem::swap(&mut self.rows, &mut self.columns);
        std::mem::swap(&mut self.left, &mut self.right);
        self
    }
}

/// The map `tensor` as matrix products, if it holds one reduction and that is a sum of products.
///
/// Whether a product is large enough to be worth running as one is for the caller to judge.
pub fn find(graph: &mut Graph, tensor: TensorId) -> Option<Contraction> {
    let Source::Map { axes, value } = graph.tensor(tensor).source.clone() else {
        return None;
    };
    let mut reductions = graph.reachable(&[value]);
    reductions.retain(|&id| matches!(graph.node(id), Node::Fold(..)));
    let [sum] = reductions[..] else { return None };
    let reduce = graph.as_reduce(sum)?;
    let is_dense = |over: &(Var, Id)| graph.is_known_at_launch(over.1);
    let empty = graph.tensor(tensor).elements() == 0;
    if reduce.op != ReduceOp::Sum || !reduce.over[1..].iter().all(is_dense) || empty {
        return None;
    }
    let counted = Some(reduce.over[0]).filter(|over| !is_dense(over));
    let mut whole = phases::Region::new(graph, &axes, value, sum, &reduce)?;
    if let Some((var, count)) = counted {
        return counted_by_data(graph, whole, var, count);
    }
    let strided = whole.factor(graph);
    let merged = remainders::as_columns(graph, &whole, &strided).and_then(|region| {
        let region = region.tightened(graph);
        roles::assign(graph, region)
    });
    let few = phases::affordable(graph, &strided);
    let phases = (few.len() == strided.len() || merged.is_none()).then(|| {
        let regions = whole.split(graph, &few).into_iter();
        regions.map(|region| roles::assign(graph, region)).collect()
    });
    Some(match phases.flatten() {
        Some(phases) => Contraction { phases, merged },
        None => Contraction {
            phases: vec![merged?],
            merged: None,
        },
    })
}

/// The one phase of a product whose matrices each have a `count` of their own.
fn counted_by_data(
    graph: &mut Graph,
    whole: phases::Region,
    var: Var,
    count: Id,
) -> Option<Contraction> {
    let mut phase = roles::assign(graph, whole)?;
    // A range that data alone bound has an extent far beyond what its tensors hold.
    let longest = |id: Id| {
        let read = graph.tensors_read(&[id]).into_iter();
        read.fold(0, |most, tensor| graph.tensor(tensor).elements().max(most))
    };
    let terms = graph.points(&phase.summed);
    let is_counted = phase.summed.first() == Some(&var)
        && (graph.free_vars(count).iter()).all(|var| phase.batch.contains(var))
        && terms <= longest(phase.left).min(longest(phase.right));
    phase.count = Some(count);
    is_counted.then(|| Contraction {
        phases: vec![phase],
        merged: None,
    })
}

/// Whether `dtype` holds every value of `id` exactly.
pub fn fits(graph: &Graph, id: Id, dtype: DType) -> bool {
    if graph.ty(id) != Type::of(dtype) {
        return false;
    } else if !dtype.is_float() {
        return graph.range(id).within(Interval::of(dtype));
    }
    let within = |held: DType| held == dtype || held.size() < dtype.size();
    match *graph.node(id) {
        Node::Load(tensor, _) => within(graph.tensor(tensor).dtype),
        Node::Round(held, _) | Node::FromBits(held, _) => within(held),
        Node::Real(bits) => dtype.round(f64::from_bits(bits)).to_bits() == bits,
        // Every integer up to the first gap is exact.
        Node::ToReal(x) if dtype.size() == 2 => {
            let Interval { low, high } = graph.range(x);
            let longest: i64 = if dtype == DType::F16 { 1 << 11 } else { 1 << 8 };
            -longest <= low && high <= longest
        }
        Node::Unary(Unary::Neg | Unary::Abs, x) => fits(graph, x, dtype),
        Node::Select(_, a, b) | Node::RealOp(RealOp::Max | RealOp::Min, a, b) => {
            fits(graph, a, dtype) && fits(graph, b, dtype)
        }
        _ => within(graph.precision()),
    }
}
