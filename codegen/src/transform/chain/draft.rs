//! Gathering links into chains.

use rustc_hash::FxHashMap;

use super::inner::Inner;
use super::link::{Link, MOST_INNER_PRODUCTS, folds_in};
use super::{Chain, LONGEST_VECTOR, Member, Reduction, shift, span};
use crate::ir::{Graph, Id, Node, Source, TensorId, Var, dependency_order, work};
use crate::transform::build::{mentions_any, replaced};

const MOST_REDUCTIONS: usize = 6;
const MOST_MEMBERS: usize = 12;

/// Links that one pass can serve.
#[derive(Clone)]
pub(super) struct Draft {
    first: Link,
    inner: Vec<Id>,
    reductions: Vec<Reduction>,
    members: Vec<Member>,
}

/// The place of each tensor in the order of their dependencies.
type Ranks = FxHashMap<TensorId, usize>;

/// `others` are those of `tensors` that are neither links nor hidden.
pub(super) fn gather(
    graph: &mut Graph,
    links: Vec<Link>,
    others: &[TensorId],
    tensors: &[TensorId],
) -> Vec<Draft> {
    let ranks: Ranks = tensors.iter().copied().zip(0..).collect();
    let mut drafts: Vec<Draft> = Vec::new();
    for link in work::while_allowed(links) {
        let mut places = (0..drafts.len()).rev().take(MOST_REDUCTIONS);
        let joins = |place: usize| {
            let larger = drafts[place].with(graph, &link);
            grow(graph, &mut drafts, &ranks, place, larger)
        };
        if !places.any(joins) {
            drafts.push(Draft {
                inner: link.inner.clone(),
                reductions: vec![link.reduction.clone()],
                members: vec![link.member.clone()],
                first: link,
            });
        }
    }
    let mut owners: FxHashMap<TensorId, usize> = FxHashMap::default();
    for (place, draft) in drafts.iter().enumerate() {
        owners.extend(draft.members.iter().map(|member| (member.tensor, place)));
    }
    for &tensor in work::while_allowed(others) {
        let producers = graph.producers(tensor).into_iter();
        if let Some(place) = producers.filter_map(|id| owners.get(&id).copied()).max() {
            let larger = drafts[place].followed_by(graph, tensor);
            if grow(graph, &mut drafts, &ranks, place, larger) {
                owners.insert(tensor, place);
            }
        }
    }
    drafts
}

/// Puts a `larger` draft in its place, unless something that it reads needs one of its own results.
fn grow(
    graph: &Graph,
    drafts: &mut [Draft],
    ranks: &Ranks,
    place: usize,
    larger: Option<Draft>,
) -> bool {
    let Some(larger) = larger else { return false };
    // No way back to its members leads through a tensor before all drafts that overlap it.
    let (mut first, mut near) = (ranks[&larger.members[0].tensor], Vec::new());
    for draft in drafts.iter().rev() {
        if draft
            .members
            .iter()
            .any(|each| ranks[&each.tensor] >= first)
        {
            first = first.min(ranks[&draft.members[0].tensor]);
            near.push(draft);
        }
    }
    let producers = |tensor| match near.iter().find(|each| each.member(tensor).is_some()) {
        Some(draft) => draft.reads(graph),
        None => graph.producers(tensor),
    };
    let needed = dependency_order(&larger.reads(graph), |id| ranks[&id] < first, producers);
    let is_one_step = needed.into_iter().all(|id| larger.member(id).is_none());
    if is_one_step {
        drafts[place] = larger;
    }
    is_one_step
}

impl Draft {
    fn member(&self, tensor: TensorId) -> Option<&Member> {
        self.members.iter().find(|member| member.tensor == tensor)
    }

    fn reads(&self, graph: &Graph) -> Vec<TensorId> {
        let terms = self.reductions.iter().map(|each| each.term);
        let factors = self.reductions.iter().filter_map(|each| each.factor);
        let values = self.members.iter().map(|member| member.value);
        let roots = terms.chain(factors.map(|each| each.value)).chain(values);
        graph.tensors_read(&Vec::from_iter(roots))
    }

    fn with(&self, graph: &mut Graph, link: &Link) -> Option<Draft> {
        let (first, mut larger) = (&self.first, self.clone());
        let new = link.inner.iter().filter(|sum| !self.inner.contains(sum));
        larger.inner.extend(new);
        let factors =
            (self.reductions.iter().chain([&link.reduction])).filter_map(|each| each.factor);
        let results: i64 = factors.map(|factor| graph.extent(factor.along)).sum();
        let fits = link.inner.iter().any(|sum| self.inner.contains(sum))
            && (&first.point, &first.columns, first.element)
                == (&link.point, &link.columns, link.element)
            && first.reduction.gives_place == link.reduction.gives_place
            && larger.inner.len() <= MOST_INNER_PRODUCTS
            && results <= LONGEST_VECTOR
            && self.reductions.len() < MOST_REDUCTIONS;
        let own = Reduction {
            term: fits.then(|| self.in_results(graph, link.reduction.term, false))?,
            ..link.reduction.clone()
        };
        let (reduction, result) = shift::follow(
            graph,
            &mut larger.reductions,
            own,
            (&link.columns, link.element),
        )?;
        let by = FxHashMap::from_iter([(reduction.result, result)]);
        let value = self.in_results(graph, link.member.value, true);
        larger.members.push(Member {
            value: replaced(graph, &[value], &by)[0],
            ..link.member.clone()
        });
        larger.reductions.push(reduction);
        Some(larger)
    }

    /// With a map that has an element for each of a member's, and no reduction.
    fn followed_by(&self, graph: &mut Graph, tensor: TensorId) -> Option<Draft> {
        let Source::Map { axes, value } = graph.tensor(tensor).source.clone() else {
            return None;
        };
        if self.members.len() >= MOST_MEMBERS || !folds_in(graph, &[value]).is_empty() {
            return None;
        }
        let alike = |id: Id| {
            let Node::Load(read, index) = graph.node(id) else {
                return None;
            };
            let (member, mut pairs) = (self.member(*read)?, Vec::<(Var, Id)>::new());
            for (&at, &own) in index.iter().zip(&member.index) {
                match *graph.node(at) {
                    Node::Var(var) if pairs.iter().all(|pair| pair.0 != var) => {
                        pairs.push((var, own));
                    }
                    _ => (at == own).then_some(())?,
                }
            }
            let elements = [tensor, *read].map(|id| graph.tensor(id).elements());
            let covered = graph.points(graph.free_vars(id));
            (elements == [covered; 2]).then_some((member.across, pairs))
        };
        let (across, pairs) = graph.reachable(&[value]).into_iter().find_map(alike)?;
        let index = Vec::from_iter(axes.iter().map(|axis| graph.flatten_vars(axis)));
        let (index, value) = (
            graph.substitute_all(&index, pairs.clone()),
            graph.substitute(value, &pairs),
        );
        let mut larger = self.clone();
        larger.members.push(Member {
            tensor,
            index,
            across,
            value: self.in_results(graph, value, true),
        });
        Some(larger)
    }

    /// `id` with each read of a member's own element as its value, through any pointwise map of that.
    /// The results of products count only `with_vectors`.
    fn in_results(&self, graph: &mut Graph, id: Id, with_vectors: bool) -> Id {
        graph.rewrite(&[id], |graph, id| {
            let Node::Load(tensor, index) = graph.node(id).clone() else {
                return id;
            };
            if let Some(member) = self.member(tensor) {
                return match *index == *member.index && (with_vectors || member.across.is_none()) {
                    true => graph.stored(graph.tensor(tensor).dtype, member.value),
                    false => id,
                };
            }
            let source = &graph.tensor(tensor).source;
            let follows = matches!(source, Source::Map { .. })
                && folds_in(graph, &source.roots()).is_empty()
                && (graph.producers(tensor).into_iter()).any(|read| self.member(read).is_some());
            let value = follows.then(|| graph.inline_load(tensor, &index)).flatten();
            value.map_or(id, |value| self.in_results(graph, value, with_vectors))
        })[0]
    }

    /// With `is_strict`, any term that is zero by a condition stands for no term.
    /// `None` if, within the span and the mask, the terms simplify to something other than products.
    pub fn finish(mut self, graph: &mut Graph, is_strict: bool) -> Option<Chain> {
        let Link {
            element,
            point,
            columns,
            ..
        } = self.first;
        let limits = span::settle(graph, &mut self.reductions, &columns);
        let terms = Vec::from_iter(self.reductions.iter().map(|each| each.term));
        let sums = folds_in(graph, &terms).into_iter();
        let inner: Option<Vec<_>> = sums
            .map(|sum| Inner::of(graph, sum)?.between(graph, &columns))
            .collect();
        let inner = inner.filter(|inner| !inner.is_empty())?;
        let factors = self.reductions.iter().filter_map(|each| each.factor);
        let of_columns = inner.iter().map(|each| each.factors[1]).chain(factors);
        let of_columns = Vec::from_iter(of_columns.map(|vector| vector.value));
        let is_batch = |&var: &Var| of_columns.iter().any(|&id| graph.mentions(id, var));
        let (batch, rows): (Vec<Var>, Vec<Var>) = point.into_iter().partition(is_batch);

        let products = self.reductions.iter().filter(|each| each.factor.is_some());
        let mut guards = Vec::from_iter(
            products
                .clone()
                .flat_map(|each| graph.conjuncts(each.guard)),
        );
        if is_strict && products.count() > 0 {
            guards.extend(limits.bounds.iter().chain([&limits.mask]));
        }
        guards.retain(|&id| graph.as_bool(id).is_none());
        let is_common = |id: &Id| limits.bounds.contains(id) && !mentions_any(graph, *id, &rows);
        Some(Chain {
            is_guarded: !guards.is_empty(),
            may_be_spoilt: !guards.iter().all(is_common),
            element,
            batch,
            rows,
            columns,
            span: limits.span,
            mask: limits.mask,
            inner,
            reductions: self.reductions,
            members: self.members,
        })
    }
}
