//! Recognising products that are only mapped and reduced, and so need never be stored.
//!
//! Such [`inner`] products make a hidden matrix. A *chain* is the reductions along its rows that one
//! pass over its columns can give: sums and extrema of its elements, and products with further
//! factors. `hidden` finds the maps that hold the matrix, `outline` and `link` put each of their
//! readers into one form, and `draft` gathers those. `shift` lets a sum follow a maximum that is still
//! moving, and `span` finds the columns that count in a row. `prepare` comes before a derivative.

mod draft;
mod hidden;
mod inner;
mod link;
mod outline;
mod parts;
mod prepare;
mod shift;
mod span;
mod tidy;

use rustc_hash::FxHashSet;

pub use inner::{Inner, LONGEST_VECTOR, Matrices, Vector};
pub use parts::{Varies, parts};
pub use prepare::{OVERSIZED, Range, oversized, stage, stays_hidden, widen};
pub use shift::{finite_peak, weight};
pub use span::within_span;
pub use tidy::{is_tolerant, tidy};

use super::build::replaced;
use crate::DType;
use crate::ir::{
    Graph, Id, Program, RealOp, ReduceOp, Source, TensorId, Var, dependency_order, work,
};
use hidden::Hidden;
use link::{Link, Names};

/// A stage that must be stored after all can make its readers the start of other chains.
const MOST_ATTEMPTS: usize = 6;

#[derive(Clone, Debug)]
pub struct Reduction {
    pub op: ReduceOp,
    /// Whether the result is the first column that has the extremum.
    pub gives_place: bool,
    /// Within a row's span and mask.
    pub term: Id,
    /// Each term is also multiplied by this, which gives a vector of results for each row.
    pub factor: Option<Vector>,
    /// Numbers those results.
    pub across: Option<Var>,
    /// The place of a maximum `m` of terms `s`, if each term is also multiplied by `exp(s - m)`.
    pub shift: Option<usize>,
    /// An external.
    pub result: Id,
    /// Where there is a term at all. Elsewhere the factor must have no effect, even if it is NaN.
    pub guard: Id,
}

/// A map that a chain computes.
#[derive(Clone, Debug)]
pub struct Member {
    pub tensor: TensorId,
    pub index: Vec<Id>,
    /// Numbers its elements in one row, if it has several.
    pub across: Option<Var>,
    /// Of the reductions' results.
    pub value: Id,
}

#[derive(Clone, Debug)]
pub struct Chain {
    /// Holds all factors exactly.
    pub element: DType,
    /// The variables of a result that the columns' factors mention, and the others.
    pub batch: Vec<Var>,
    pub rows: Vec<Var>,
    pub columns: Vec<Var>,
    /// A row has only idle terms outside this range of the last of `columns`, and where `mask` fails.
    pub span: [Id; 2],
    pub mask: Id,
    /// Whether the columns' factors must be taken as zeros beyond all of a tile's spans.
    pub is_guarded: bool,
    /// Whether a tile may even so multiply a factor by a zero that stands for no term. Its result
    /// then differs from the declared one only if it is NaN.
    pub may_be_spoilt: bool,
    pub inner: Vec<Inner>,
    pub reductions: Vec<Reduction>,
    pub members: Vec<Member>,
}

/// A program's chains, and the maps that nothing reads once they compute their members.
#[derive(Default)]
pub struct Chains {
    pub chains: Vec<Chain>,
    pub hidden: Vec<TensorId>,
    /// The largest map that their members would read otherwise.
    pub matrix_bytes: Option<i64>,
}

impl Chains {
    /// Whether the hidden maps would dwarf all else that the program holds.
    pub fn are_needed(&self, program: &Program) -> bool {
        let bytes = |&id: &TensorId| program.graph.tensor(id).bytes() as f64;
        let (hidden, all): (f64, f64) = (
            self.hidden.iter().map(bytes).sum(),
            program.live_tensors().iter().map(bytes).sum(),
        );
        program.is_chained || hidden > OVERSIZED as f64 * (all - hidden)
    }
}

/// Whether [`find`] has a product of at least so many `elements` to look at.
pub fn has_inner_products(program: &mut Program, elements: i64) -> bool {
    let tensors = program.live_tensors();
    has_large_product(&mut program.graph, &tensors, elements)
}

fn has_large_product(graph: &mut Graph, tensors: &[TensorId], elements: i64) -> bool {
    let roots = Vec::from_iter(
        tensors
            .iter()
            .flat_map(|&id| graph.tensor(id).source.roots()),
    );
    let mut nodes = graph.reachable(&roots).into_iter();
    nodes.any(|id| graph.points(graph.free_vars(id)) >= elements && Inner::of(graph, id).is_some())
}

/// The program may get more maps.
pub fn find(program: &mut Program) -> Chains {
    let found = work::limited(work::MOST_STEPS, || attempts(program));
    found.ok().flatten().unwrap_or_default()
}

fn attempts(program: &mut Program) -> Option<Chains> {
    outline::outline(program);
    let tensors = program.live_tensors();
    let graph = &mut program.graph;
    let checked = Vec::from_iter(program.checks.iter().map(|check| check.bad));
    let kept = [graph.tensors_read(&checked), program.outputs.clone()].concat();
    let mut stored = FxHashSet::from_iter(kept);
    for _ in 0..MOST_ATTEMPTS {
        let hidden = Hidden::of(graph, &tensors, &stored);
        let (mut names, mut links, count) = (Names::default(), Vec::new(), stored.len());
        let (mut unread, mut others): (Vec<_>, Vec<_>) =
            tensors.iter().partition(|&&id| hidden.contains(id));
        // A short product is computed again by its links, even if another reader has it stored.
        let mut repeated = Vec::new();
        others.retain(|&tensor| {
            let Some(link) = Link::of(graph, tensor, &hidden, &mut names) else {
                return true;
            };
            repeated.extend(
                hidden
                    .behind(graph, tensor)
                    .into_iter()
                    .filter(|_| !link.is_long),
            );
            links.push(link);
            false
        });
        for &tensor in &others {
            // Small products may be the factors of a large one, which then need not be stored.
            let (sources, elements) = (hidden.behind(graph, tensor), |&id: &TensorId| {
                graph.tensor(id).elements()
            });
            let least = sources.iter().map(elements).min();
            stored.extend(
                sources
                    .iter()
                    .filter(|id| Some(elements(id)) == least && !repeated.contains(id)),
            );
        }
        if stored.len() == count {
            let read = dependency_order(
                &others,
                |_| false,
                |tensor| {
                    let mut producers = graph.producers(tensor);
                    producers.retain(|&id| hidden.contains(id));
                    producers
                },
            );
            let bytes = unread.iter().map(|&id| graph.tensor(id).bytes()).max();
            let read = FxHashSet::from_iter(read);
            unread.retain(|id| !read.contains(id));
            let drafts = draft::gather(graph, links, &others, &tensors).into_iter();
            return Some(Chains {
                chains: drafts
                    .map(|draft| draft.finish(graph, program.is_chained))
                    .collect::<Option<_>>()?,
                hidden: unread,
                matrix_bytes: bytes,
            });
        }
    }
    None
}

impl Chain {
    /// The last of the columns' variables.
    pub fn column(&self) -> Var {
        self.columns[self.columns.len() - 1]
    }

    /// Whether its one inner product is too long for a block to hold its rows' factor.
    pub fn is_long(&self, graph: &Graph) -> bool {
        self.inner[0].is_long(graph)
    }

    /// The other variables of the columns.
    pub fn laps(&self) -> &[Var] {
        &self.columns[..self.columns.len() - 1]
    }

    /// Whether a row's terms may be other than idle at a column.
    pub fn counts(&self, graph: &mut Graph) -> Id {
        let column = graph.var(self.column());
        let inside = within_span(graph, self.span, column);
        graph.and(inside, self.mask)
    }

    /// A reduction's term with its weight, given the result of the maximum that it follows.
    pub fn weighted(&self, graph: &mut Graph, place: usize, peak: impl Fn(usize) -> Id) -> Id {
        let Reduction { term, shift, .. } = self.reductions[place];
        shift.map_or(term, |followed| {
            let greatest = finite_peak(graph, peak(followed));
            let weight = weight(graph, self.reductions[followed].term, greatest);
            graph.real_op(RealOp::Mul, term, weight)
        })
    }

    /// All that the reductions read.
    pub fn roots(&self) -> Vec<Id> {
        let own = |each: &Reduction| [Some(each.term), each.factor.map(|factor| factor.value)];
        let guards = self.reductions.iter().map(|each| each.guard);
        let limits = self.span.into_iter().chain([self.mask]).chain(guards);
        Vec::from_iter(self.reductions.iter().flat_map(own).flatten().chain(limits))
    }

    /// `value`, given the result of each reduction.
    pub fn given(&self, graph: &mut Graph, value: Id, results: &[Id]) -> Id {
        let externals = self.reductions.iter().map(|each| each.result);
        let by = externals.zip(results.iter().copied()).collect();
        replaced(graph, &[value], &by)[0]
    }

    /// Makes the members plain maps of the reductions' `results`.
    pub fn define_members(&self, graph: &mut Graph, results: &[Id]) {
        for member in &self.members {
            let value = self.given(graph, member.value, results);
            let axes = member.index.iter().map(|&at| {
                let (mut vars, sum) = (graph.free_vars(at).to_vec(), graph.as_linear(at));
                vars.sort_by_cached_key(|&var| -sum.coefficient(graph.var(var)));
                vars
            });
            let axes = axes.collect();
            graph.redefine(member.tensor, Source::Map { axes, value });
        }
    }
}

/// A source for a tensor that an executor fills by its own means. It only says what must come first.
pub fn after(graph: &mut Graph, reads: &[TensorId], dtype: DType, rank: usize) -> Source {
    let (mut value, var) = (graph.real(0.0), graph.new_var(2));
    let (at, guard) = (graph.var(var), graph.bool(true));
    for &tensor in reads {
        let mut read = graph.load(tensor, &vec![at; graph.tensor(tensor).shape.len()]);
        if !graph.tensor(tensor).dtype.is_float() {
            read = graph.to_real(read);
        }
        value = graph.real_op(RealOp::Add, value, read);
    }
    if !dtype.is_float() {
        value = graph.to_int(value);
    }
    Source::Scatter {
        over: vec![var],
        guard,
        index: vec![at; rank],
        value,
    }
}
