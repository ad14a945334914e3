//! How needs and signs travel from a real to those that it is made of.

use rustc_hash::{FxHashMap, FxHashSet};

use super::precision::Need;
use crate::ir::{Graph, Id, Node, RealOp, ReduceOp, Type, Unary};
use crate::kernel::{Space, Statement};

/// How reals flow through a program or a kernel.
pub struct Flow<'a> {
    pub graph: &'a Graph,
    /// The reads and externals that each stand for one of some other values.
    pub copies: FxHashMap<Id, Vec<Id>>,
}

impl<'a> Flow<'a> {
    pub fn of_kernel(graph: &'a Graph, statements: &[&Statement]) -> Self {
        let mut staged: FxHashMap<Space, Vec<Id>> = FxHashMap::default();
        for statement in statements {
            if let Statement::Write(place, values) = statement
                && place.is_shared()
            {
                staged.entry(place.space).or_default().extend(values);
            }
        }
        let mut copies = FxHashMap::default();
        for statement in statements {
            match statement {
                Statement::Read(place, elements)
                    if let Some(written) = staged.get(&place.space) =>
                {
                    copies.extend(elements.iter().flatten().map(|&id| (id, written.clone())));
                }
                Statement::Shuffle { result, value, .. } => {
                    copies.insert(*result, vec![*value]);
                }
                Statement::Loop { accumulators, .. } => {
                    for sum in accumulators {
                        let ends = |id: Id| (id, vec![sum.initial, sum.next]);
                        copies.extend([sum.current, sum.result].map(ends));
                    }
                }
                _ => {}
            }
        }
        Flow { graph, copies }
    }

    /// The reals from which a value is made.
    fn inputs(&self, id: Id) -> Vec<Id> {
        let mut inputs = match self.copies.get(&id) {
            Some(originals) => originals.clone(),
            None => self.graph.node(id).operands(),
        };
        inputs.retain(|&input| self.graph.ty(input) == Type::Real);
        inputs
    }

    /// Those of `nodes` that are `exp(term - max(.., term, ..))`. A sum of them is at least 1, beside
    /// which the error of a small term is not seen.
    pub fn softmax_terms(&self, nodes: &[Id]) -> FxHashSet<Id> {
        let ends = |node: &Node| {
            !matches!(
                node,
                Node::RealOp(RealOp::Max, ..) | Node::Select(..) | Node::External(_)
            )
        };
        let mut compared = FxHashMap::<Id, FxHashSet<Id>>::default();
        let is_term = |&id: &Id| {
            let Node::Unary(Unary::Exp, difference) = *self.graph.node(id) else {
                return false;
            };
            let Node::RealOp(RealOp::Sub, term, peak) = *self.graph.node(difference) else {
                return false;
            };
            let terms = compared.entry(peak).or_insert_with(|| {
                let maxima = self.upstream(vec![peak], ends).into_iter();
                maxima.flat_map(|each| self.inputs(each)).collect()
            });
            terms.contains(&term)
        };
        nodes.iter().copied().filter(is_term).collect()
    }

    /// The need of each real among and upstream of `nodes`, unless it is the least.
    pub fn needs(&self, nodes: &[Id], mut pending: Vec<(Id, Need)>) -> FxHashMap<Id, Need> {
        let negative = self.possibly_negative(nodes);
        for &id in nodes {
            let need = self.own_need(id, negative.contains(&id));
            pending.extend(self.inputs(id).into_iter().map(|input| (input, need)));
        }
        let mut needs = FxHashMap::default();
        while let Some((id, need)) = pending.pop() {
            if need > *needs.get(&id).unwrap_or(&Need::Rough) {
                needs.insert(id, need);
                pending.extend(self.inputs(id).into_iter().map(|input| (input, need)));
            }
        }
        needs
    }

    /// What a node needs of its inputs, however little is needed of it.
    fn own_need(&self, id: Id, may_be_negative: bool) -> Need {
        use Unary::{Abs, Erf, Neg, Sqrt, Tanh};
        let graph = self.graph;
        match *graph.node(id) {
            // No rounding makes or mends a NaN, or changes a sign.
            Node::Compare(_, a, b) if a == b => Need::Rough,
            Node::Compare(_, a, b) if graph.is_zero(a) || graph.is_zero(b) => Need::Close,
            _ if !graph.jumps_on(id).is_empty() => Need::Identical,
            Node::Unary(Neg | Abs | Sqrt | Tanh | Erf, _) => Need::Rough,
            Node::Unary(..) | Node::RealOp(RealOp::Sub | RealOp::Pow, ..) => Need::Close,
            // Each of a chain of squarings doubles the error.
            Node::RealOp(RealOp::Mul, a, b) if a == b => Need::Close,
            // Terms of one sign cannot cancel.
            Node::RealOp(RealOp::Add, ..) | Node::MulAdd(..) if may_be_negative => Need::Close,
            Node::Fold(ref sum, _) if sum.op() == Some(ReduceOp::Sum) && may_be_negative => {
                Need::Close
            }
            _ => Need::Rough,
        }
    }

    /// The values that must not be negative for `id` not to be; `None` if that is not enough.
    fn sign_inputs(&self, id: Id) -> Option<Vec<Id>> {
        match *self.graph.node(id) {
            _ if self.copies.contains_key(&id) => Some(self.inputs(id)),
            Node::Real(bits) => (f64::from_bits(bits) >= 0.0).then(Vec::new),
            Node::ToReal(x) => (self.graph.range(x).low >= 0).then(Vec::new),
            Node::Unary(Unary::Exp | Unary::Abs | Unary::Sqrt | Unary::Sigmoid, _) => {
                Some(Vec::new())
            }
            Node::RealOp(RealOp::Mul, a, b) if a == b => Some(Vec::new()),
            Node::MulAdd(a, b, c) if a == b => Some(vec![c]),
            Node::RealOp(RealOp::Sub, ..) => None,
            Node::RealOp(..) | Node::MulAdd(..) | Node::Select(..) | Node::Round(..) => {
                Some(self.inputs(id))
            }
            Node::Fold(ref fold, _) if fold.op().is_some() => Some(self.inputs(id)),
            _ => None,
        }
    }

    /// Those among and upstream of `nodes` that are not shown to be at least zero.
    fn possibly_negative(&self, nodes: &[Id]) -> FxHashSet<Id> {
        let mut users: FxHashMap<Id, Vec<Id>> = FxHashMap::default();
        let mut pending = Vec::new();
        for id in self.upstream(nodes.to_vec(), |_| false) {
            match self.sign_inputs(id) {
                Some(inputs) => {
                    (inputs.into_iter()).for_each(|x| users.entry(x).or_default().push(id))
                }
                None => pending.push(id),
            }
        }
        let mut negative = FxHashSet::default();
        while let Some(id) = pending.pop() {
            if negative.insert(id) {
                pending.extend(users.remove(&id).unwrap_or_default());
            }
        }
        negative
    }

    /// The values whose zeros could show their sign in one of `seen`.
    pub fn with_visible_signs(&self, seen: Vec<Id>) -> FxHashSet<Id> {
        self.upstream(seen, |node| {
            matches!(node, Node::Unary(Unary::Exp | Unary::Abs, _))
        })
    }

    /// The reals that flow into `pending`, short of those nodes that `stops`.
    fn upstream(&self, mut pending: Vec<Id>, stops: fn(&Node) -> bool) -> FxHashSet<Id> {
        let mut found = FxHashSet::default();
        while let Some(id) = pending.pop() {
            if self.graph.ty(id) == Type::Real && !stops(self.graph.node(id)) && found.insert(id) {
                pending.extend(self.inputs(id));
            }
        }
        found
    }
}
