//! Rebuilding expressions from new parts, which simplifies them again.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::{Fold, Graph, Id, Node, Source, TensorId, Var, work};

/// Replaces variables by expressions, all at once. It remembers its results between uses.
#[derive(Clone, Debug, Default)]
pub struct Substitution {
    pairs: Vec<(Var, Id)>,
    done: FxHashMap<Id, Id>,
    /// So that the components of one fold remain those of one fold.
    folds: FxHashMap<Arc<Fold>, Vec<Id>>,
}

impl Substitution {
    pub fn new(pairs: impl IntoIterator<Item = (Var, Id)>) -> Substitution {
        Substitution {
            pairs: pairs.into_iter().collect(),
            ..Substitution::default()
        }
    }

    /// The result equals the original only where each replacement is within its variable's extent.
    pub fn apply(&mut self, graph: &mut Graph, id: Id) -> Id {
        if !self.pairs.iter().any(|&(var, _)| graph.mentions(id, var)) {
            return id;
        }
        if let Some(&result) = self.done.get(&id) {
            return result;
        }
        let result = match graph.node(id) {
            _ if work::is_exhausted() => graph.zero(graph.ty(id)),
            Node::Var(var) | Node::State(var) => {
                let pair = self.pairs.iter().find(|(from, _)| from == var);
                pair.map_or(id, |&(_, to)| to)
            }
            &Node::Fold(ref fold, component) => match self.folds.get(fold) {
                Some(state) => state[component],
                None => {
                    let fold = fold.clone();
                    let state = self.under_binder(Fold::clone(&fold), graph);
                    self.folds.entry(fold).or_insert(state)[component]
                }
            },
            _ => graph.rebuild(id, |graph, operand| self.apply(graph, operand)),
        };
        self.done.insert(id, result);
        result
    }

    /// Renames the fold's own variables where they would be replaced, or would capture one.
    fn under_binder(&mut self, mut fold: Fold, graph: &mut Graph) -> Vec<Id> {
        work::spend(self.pairs.len());
        let mut pairs = self.pairs.clone();
        pairs.retain(|&(from, _)| graph.body_mentions(&fold, from));
        for id in fold.header_mut() {
            *id = self.apply(graph, *id);
        }
        let bound: Vec<Var> = graph.bound_vars(&fold).collect();
        let mut unchanged = pairs.iter().all(|(from, _)| !bound.contains(from));
        pairs.retain(|(from, _)| !bound.contains(from));
        for var in bound {
            let outside = pairs.iter().map(|pair| pair.1);
            if (outside.chain(fold.header())).any(|id| graph.mentions(id, var)) {
                pairs.push((var, graph.rebind(&mut fold, var)));
                unchanged = false;
            }
        }
        let mut own = Substitution::new(pairs);
        let within = if unchanged { self } else { &mut own };
        for id in &mut fold.body {
            *id = within.apply(graph, *id);
        }
        graph.fold(fold)
    }
}

impl Graph {
    /// One use of a [`Substitution`].
    pub fn substitute(&mut self, id: Id, pairs: &[(Var, Id)]) -> Id {
        Substitution::new(pairs.iter().copied()).apply(self, id)
    }

    /// The same operation on the operands that `map` gives.
    pub fn rebuild(&mut self, id: Id, mut map: impl FnMut(&mut Graph, Id) -> Id) -> Id {
        work::spend(2);
        if work::is_exhausted() {
            return self.zero(self.ty(id));
        }
        let mut new = |graph: &mut Graph, ids: &[Id]| -> Vec<Id> {
            ids.iter().map(|&id| map(graph, id)).collect()
        };
        let node = self.node(id).clone();
        let old = node.operands();
        // The branch not taken may be large, and is not needed.
        let operands = if let Node::Select(condition, then, otherwise) = node {
            let condition = new(self, &[condition]);
            match self.as_bool(condition[0]) {
                Some(taken) => return new(self, &[if taken { then } else { otherwise }])[0],
                None => [condition, new(self, &[then, otherwise])].concat(),
            }
        } else {
            new(self, &old)
        };
        if operands == old {
            return id;
        }
        let at = |position: usize| operands[position];
        match node {
            Node::Int(_)
            | Node::Real(_)
            | Node::Bool(_)
            | Node::Var(_)
            | Node::State(_)
            | Node::IntArg(_)
            | Node::RealArg(_)
            | Node::External(_) => id,
            Node::Linear(mut sum) => {
                let terms = sum.terms.iter_mut().zip(&operands);
                terms.for_each(|(term, &new)| term.0 = new);
                self.linear(&sum.terms, sum.constant)
            }
            Node::IntOp(op, ..) => self.int_op(op, at(0), at(1)),
            Node::Wrap(dtype, _) => self.wrap(dtype, at(0)),
            Node::ToInt(_) => self.to_int(at(0)),
            Node::ToBits(_) => self.to_bits(at(0)),
            Node::Unary(op, _) => self.unary(op, at(0)),
            Node::RealOp(op, ..) => self.real_op(op, at(0), at(1)),
            Node::MulAdd(..) => self.mul_add(at(0), at(1), at(2)),
            Node::Round(dtype, _) => self.round(dtype, at(0)),
            Node::ToReal(_) => self.to_real(at(0)),
            Node::FromBits(dtype, _) => self.decode(dtype, at(0)),
            Node::AtLeast(_, bound) => self.at_least(at(0), bound),
            Node::Equals(_, value) => self.equals(at(0), value),
            Node::Compare(comparison, ..) => self.compare(comparison, at(0), at(1)),
            Node::Overflows(op, ..) => self.overflows(op, at(0), at(1)),
            Node::Not(_) => self.not(at(0)),
            Node::All(_) => self.all(operands),
            Node::Select(..) => self.select(at(0), at(1), at(2)),
            Node::Load(tensor, _) => self.load(tensor, &operands),
            Node::Fold(fold, component) => {
                let mut fold = Fold::clone(&fold);
                let (header, body) = operands.split_at(operands.len() - fold.body.len());
                (fold.header_mut().zip(header)).for_each(|(old, &new)| *old = new);
                fold.body = body.into();
                self.fold(fold)[component]
            }
        }
    }

    /// Rebuilds `roots` from the leaves up, passing each rebuilt node through `rule`.
    pub fn rewrite(&mut self, roots: &[Id], mut rule: impl FnMut(&mut Graph, Id) -> Id) -> Vec<Id> {
        let mut changed = FxHashMap::default();
        for id in work::while_allowed(self.reachable(roots)) {
            let mut is_stale = false;
            (self.node(id)).for_each_operand(|operand| is_stale |= changed.contains_key(&operand));
            let rebuilt = match is_stale {
                true => self.rebuild(id, |_, operand| *changed.get(&operand).unwrap_or(&operand)),
                false => id,
            };
            let result = rule(self, rebuilt);
            if result != id {
                changed.insert(id, result);
            }
        }
        let new = |root: &Id| *changed.get(root).unwrap_or(root);
        roots.iter().map(new).collect()
    }

    /// What a load from a map gives, in terms of the map's own definition; `None` for other tensors.
    pub fn inline_load(&mut self, tensor: TensorId, index: &[Id]) -> Option<Id> {
        let Source::Map { axes, value } = self.tensor(tensor).source.clone() else {
            return None;
        };
        let mut pairs = Vec::new();
        for (axis, &at) in axes.iter().zip(index) {
            let sizes: Vec<i64> = axis.iter().map(|&var| self.extent(var)).collect();
            pairs.extend(axis.iter().copied().zip(self.unflatten(at, &sizes)));
        }
        let value = self.stored(self.tensor(tensor).dtype, value);
        let value = self.substitute(value, &pairs);
        let inside = self.in_bounds(tensor, index);
        Some(self.guarded(inside, value))
    }
}
