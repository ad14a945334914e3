//! Recognising products that are only mapped and reduced, and so need never be stored.
//!
//! Such *inner* products make a hidden matrix. A *chain* is the reductions along its rows that one
//! pass over its columns can give: sums and extrema of its elements, and products with further
//! factors. `hidden` finds the maps that hold the matrix, `link` puts each of their readers into one
//! form, `shift` lets a sum follow a maximum that is still moving, and `span` finds the columns that
//! count in a row.

mod hidden;
mod link;
mod shift;
mod span;

use rustc_hash::{FxHashMap, FxHashSet};

pub(super) use hidden::{Hidden, short_product};

use super::build::{mentions_any, replaced};
use crate::DType;
use crate::ir::{
    Graph, Id, Node, Program, RealOp, ReduceOp, Source, TensorId, Unary, Var, dependency_order,
};
use link::{Link, Names};

/// The most terms of an inner product, and the most results of a chain's other products for one row.
/// Both are held on chip.
pub const LONGEST_VECTOR: i64 = 256;
const MOST_INNER_PRODUCTS: usize = 3;
const MOST_REDUCTIONS: usize = 6;
/// A stage that must be stored after all can make its readers the start of other chains.
const MOST_ATTEMPTS: usize = 6;

/// One row of a factor.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Vector {
    pub value: Id,
    pub along: Var,
}

#[derive(Clone, Copy, Debug)]
pub struct Inner {
    /// The sum, as it stands in the terms.
    pub sum: Id,
    /// Of the rows, and of the columns.
    pub factors: [Vector; 2],
}

#[derive(Clone, Debug)]
pub struct Reduction {
    pub op: ReduceOp,
    /// Within a row's span.
    pub term: Id,
    /// Each term is also multiplied by this, which gives a vector of results for each row.
    pub factor: Option<Vector>,
    /// The place of a maximum `m` of terms `s`, if each term is also multiplied by `exp(s - m)`.
    pub shift: Option<usize>,
    /// An external.
    pub result: Id,
    /// Where there is a term at all. Elsewhere the factor must have no effect, even if it is NaN.
    guard: Id,
}

/// A map that a chain computes: one for each reduction.
#[derive(Clone, Debug)]
pub struct Member {
    pub tensor: TensorId,
    pub index: Vec<Id>,
    /// Numbers the results of a reduction with a factor.
    pub across: Option<Var>,
    /// Of the reductions' results.
    pub value: Id,
    /// The value as declared, if the chain may multiply a factor by a zero that stands for no term.
    /// The two differ only where the chain's is NaN.
    pub exact: Option<Id>,
}

#[derive(Clone, Debug)]
pub struct Chain {
    pub element: DType,
    /// The variables of a result that the columns' factors mention, and the others.
    pub batch: Vec<Var>,
    pub rows: Vec<Var>,
    pub columns: Vec<Var>,
    /// About how many values the last of `columns` takes, if data decides that.
    pub likely_length: i64,
    /// The range of the last of `columns` outside which a row has only idle terms.
    pub span: [Id; 2],
    /// Whether the columns' factors must be taken as zeros beyond all of a tile's spans.
    pub is_guarded: bool,
    pub inner: Vec<Inner>,
    pub reductions: Vec<Reduction>,
    pub members: Vec<Member>,
}

/// A program's chains, and the maps that nothing reads once they compute their members.
#[derive(Default)]
pub struct Chains {
    pub chains: Vec<Chain>,
    pub hidden: Vec<TensorId>,
}

/// A map is hidden only if chains can stand for all of its readers. `has` accepts an element type.
pub fn find(program: &mut Program, has: &dyn Fn(DType) -> bool) -> Chains {
    let tensors = program.live_tensors();
    let graph = &mut program.graph;
    let checked = Vec::from_iter(program.checks.iter().map(|check| check.bad));
    let kept = [graph.tensors_read(&checked), program.outputs.clone()].concat();
    let mut stored = FxHashSet::from_iter(kept);
    for _ in 0..MOST_ATTEMPTS {
        let hidden = Hidden::of(graph, &tensors, &stored, LONGEST_VECTOR);
        let (mut names, mut links, count) = (Names::default(), Vec::new(), stored.len());
        for &tensor in tensors.iter().filter(|&&tensor| !hidden.contains(tensor)) {
            match Link::of(graph, tensor, &hidden, &mut names).filter(|link| has(link.element)) {
                Some(link) => links.push(link),
                None => stored.extend(hidden.sources_of(&graph.producers(tensor))),
            }
        }
        if stored.len() == count {
            let drafts = gather(graph, links).into_iter();
            return Chains {
                chains: drafts.map(|draft| draft.finish(graph)).collect(),
                hidden: tensors
                    .into_iter()
                    .filter(|&id| hidden.contains(id))
                    .collect(),
            };
        }
    }
    Chains::default()
}

/// Links that one pass can serve.
#[derive(Clone)]
struct Draft {
    links: Vec<Link>,
    reductions: Vec<Reduction>,
    values: Vec<Id>,
}

fn gather(graph: &mut Graph, links: Vec<Link>) -> Vec<Draft> {
    let mut drafts: Vec<Draft> = Vec::new();
    for link in links {
        let mut places = (0..drafts.len()).rev().take(MOST_REDUCTIONS);
        let joined = places.find_map(|place| {
            let larger = drafts[place].with(graph, &link)?;
            larger
                .is_one_step(graph, &drafts)
                .then_some((place, larger))
        });
        match joined {
            Some((place, larger)) => drafts[place] = larger,
            None => drafts.push(Draft {
                reductions: vec![link.reduction.clone()],
                values: vec![link.value],
                links: vec![link],
            }),
        }
    }
    drafts
}

impl Draft {
    fn has(&self, tensor: TensorId) -> bool {
        self.links.iter().any(|link| link.tensor == tensor)
    }

    fn reads(&self, graph: &Graph) -> Vec<TensorId> {
        let factors = self.reductions.iter().filter_map(|each| each.factor);
        let mut roots = Vec::from_iter(self.reductions.iter().map(|each| each.term));
        roots.extend(
            factors
                .map(|factor| factor.value)
                .chain(self.values.clone()),
        );
        graph.tensors_read(&roots)
    }

    /// Whether nothing that it reads needs one of its own results.
    fn is_one_step(&self, graph: &Graph, others: &[Draft]) -> bool {
        let producers = |tensor| match others.iter().find(|draft| draft.has(tensor)) {
            Some(draft) => draft.reads(graph),
            None => graph.producers(tensor),
        };
        let needed = dependency_order(&self.reads(graph), |_| false, producers);
        !needed.into_iter().any(|tensor| self.has(tensor))
    }

    fn with(&self, graph: &mut Graph, link: &Link) -> Option<Draft> {
        let first = &self.links[0];
        let mut inner = Vec::from_iter(self.links.iter().flat_map(|link| link.inner.clone()));
        let shares = link.inner.iter().any(|sum| inner.contains(sum));
        inner.extend(&link.inner);
        inner.sort_unstable();
        inner.dedup();
        let factors =
            (self.reductions.iter().chain([&link.reduction])).filter_map(|each| each.factor);
        let results: i64 = factors.map(|factor| graph.extent(factor.along)).sum();
        let fits = shares
            && (&first.point, &first.columns, first.element)
                == (&link.point, &link.columns, link.element)
            && inner.len() <= MOST_INNER_PRODUCTS
            && results <= LONGEST_VECTOR
            && self.reductions.len() < MOST_REDUCTIONS;
        if !fits {
            return None;
        }
        let [term, value] = [link.reduction.term, link.value].map(|id| self.in_results(graph, id));
        let own = Reduction {
            term,
            ..link.reduction.clone()
        };
        let (reduction, result) = shift::follow(graph, &self.reductions, own, &link.columns)?;
        let by = FxHashMap::from_iter([(reduction.result, result)]);
        let mut larger = self.clone();
        larger.values.push(replaced(graph, &[value], &by)[0]);
        larger.reductions.push(reduction);
        larger.links.push(link.clone());
        Some(larger)
    }

    /// `id` with each read of a member's own row as its value, through any pointwise map of that.
    fn in_results(&self, graph: &mut Graph, id: Id) -> Id {
        graph.rewrite(&[id], |graph, id| {
            let Node::Load(tensor, index) = graph.node(id).clone() else {
                return id;
            };
            if let Some(at) = self.links.iter().position(|link| link.tensor == tensor) {
                let (link, dtype) = (&self.links[at], graph.tensor(tensor).dtype);
                let is_own = *index == *link.index && link.reduction.factor.is_none();
                return if is_own {
                    graph.stored(dtype, self.values[at])
                } else {
                    id
                };
            }
            let nodes = graph.reachable(&graph.tensor(tensor).source.roots());
            let is_pointwise = matches!(graph.tensor(tensor).source, Source::Map { .. })
                && nodes.iter().all(|&id| graph.as_fold(id).is_none());
            match is_pointwise
                && graph
                    .producers(tensor)
                    .into_iter()
                    .any(|read| self.has(read))
            {
                true => graph
                    .inline_load(tensor, &index)
                    .map_or(id, |value| self.in_results(graph, value)),
                false => id,
            }
        })[0]
    }

    fn finish(mut self, graph: &mut Graph) -> Chain {
        let first = self.links[0].clone();
        let (span, bounds) = span::settle(graph, &mut self.reductions, &first.columns);
        let terms = Vec::from_iter(self.reductions.iter().map(|each| each.term));
        let sums = graph.reachable(&terms).into_iter();
        let inner =
            Vec::from_iter(sums.filter_map(|sum| link::as_inner(graph, sum, &first.columns)));
        let factors = self.reductions.iter().filter_map(|each| each.factor);
        let of_columns = inner.iter().map(|each| each.factors[1]).chain(factors);
        let of_columns = Vec::from_iter(of_columns.map(|vector| vector.value));
        let is_batch = |&var: &Var| of_columns.iter().any(|&id| graph.mentions(id, var));
        let (batch, rows): (Vec<Var>, Vec<Var>) = first.point.iter().copied().partition(is_batch);

        let mut is_guarded = false;
        let parts = self
            .links
            .into_iter()
            .zip(&self.reductions)
            .zip(self.values);
        let member = |((link, reduction), value): ((Link, &Reduction), Id)| {
            let mut guards = graph.conjuncts(reduction.guard);
            guards.retain(|&id| {
                reduction.factor.is_some() && mentions_any(graph, id, &first.columns)
            });
            is_guarded |= !guards.is_empty();
            let is_common = |id: &Id| bounds.contains(id) && !mentions_any(graph, *id, &rows);
            Member {
                tensor: link.tensor,
                index: link.index,
                across: link.across,
                value,
                exact: (!guards.iter().all(is_common)).then_some(link.declared),
            }
        };
        let members = parts.map(member).collect();
        Chain {
            element: first.element,
            batch,
            rows,
            columns: first.columns,
            likely_length: first.likely_length,
            span,
            is_guarded,
            inner,
            reductions: self.reductions,
            members,
        }
    }
}

impl Chain {
    /// The last of the columns' variables.
    pub fn column(&self) -> Var {
        self.columns[self.columns.len() - 1]
    }

    /// The reduction at `place` as a fold, in which its factor runs along the member's own variable.
    pub fn whole(&self, graph: &mut Graph, place: usize) -> Id {
        let reduction = &self.reductions[place];
        let mut term = reduction.term;
        if let Some(peak) = reduction.shift {
            let greatest = self.whole(graph, peak);
            let shifted = graph.real_op(RealOp::Sub, self.reductions[peak].term, greatest);
            let weight = graph.unary(Unary::Exp, shifted);
            term = graph.real_op(RealOp::Mul, term, weight);
        }
        if let Some((factor, across)) = reduction.factor.zip(self.members[place].across) {
            let across = graph.var(across);
            let factor = graph.substitute(factor.value, &[(factor.along, across)]);
            term = graph.real_op(RealOp::Mul, term, factor);
        }
        let column = graph.var(self.column());
        let (inside, idle) = (
            span::holds(graph, self.span, column),
            graph.real(reduction.op.real_identity()),
        );
        let term = graph.select(inside, term, idle);
        let fresh = Vec::from_iter(
            self.columns
                .iter()
                .map(|&var| graph.new_var(graph.extent(var))),
        );
        let pairs = self.columns.iter().zip(&fresh);
        let pairs = Vec::from_iter(pairs.map(|(&old, &new)| (old, graph.var(new))));
        let term = graph.substitute(term, &pairs);
        graph.reduce_all(reduction.op, &fresh, term)
    }

    /// `value`, given the result of each reduction.
    pub fn given(&self, graph: &mut Graph, value: Id, results: &[Id]) -> Id {
        let externals = self.reductions.iter().map(|each| each.result);
        replaced(
            graph,
            &[value],
            &externals.zip(results.iter().copied()).collect(),
        )[0]
    }
}

pub use shift::{finite_peak, weight};
pub use span::holds as within_span;
