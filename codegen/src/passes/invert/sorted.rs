//! Inverts indices that come from data, by sorting the sources on their target.
//!
//! Only the variables that the indices mention are sorted: the ids of a lookup, not ids × features.
//! A target's sources are then one run of the sorted order, in their original order.

use super::problem::Problem;
use super::{Solution, sum};
use crate::DType;
use crate::ir::{Comparison, Graph, Id, IntOp, ReduceOp, Source, TensorId, Type, Var};
use crate::passes::PrepareError;
use crate::passes::build::{
    load_at, mentions_any, mentions_only, plus, store, stored_over, times, unflatten_vars,
};
use crate::passes::product::{factors, multiply};
use crate::passes::scope::ragged_count;

/// Up to this many candidates for each target, testing them all is cheaper than sorting.
const FEW_SOURCES: i64 = 16;
/// Ranges from data are sorted as if each were as long as it may be, up to this many sources.
const MOST_RAGGED_SOURCES: i64 = 1 << 22;
/// How many terms of one level make a term of the next.
const CHUNK: i64 = 32;
/// The most terms that the top level may have for one target.
const LONGEST_TOP_LEVEL: i64 = 128;
/// Where runs start is stored unless there are this many times more targets than sources.
const SPARSE: i64 = 16;

pub(super) fn gather(graph: &mut Graph, problem: Problem) -> Solution {
    let lefts = problem.lefts();
    let unknowns = problem.unknowns_in(graph, &lefts);
    let is_ragged = |&var: &Var| ragged_count(graph, problem.guard, var).is_some();
    let is_ragged = unknowns.iter().any(is_ragged);
    let mut batch: Vec<Var> = (lefts.iter().flat_map(|&id| graph.free_vars(id)).copied()).collect();
    batch.retain(|var| !unknowns.contains(var));
    batch.sort_unstable();
    batch.dedup();
    let candidates = graph.points(&unknowns);
    let sources = candidates.saturating_mul(graph.points(&batch));
    if candidates <= FEW_SOURCES || (is_ragged && sources > MOST_RAGGED_SOURCES) {
        return Ok(sum::by_search(graph, problem));
    }
    problem.under_known_conditions(graph, |graph, mut problem| {
        let runs = Runs::sort(graph, &mut problem, batch, unknowns)?;
        Ok(runs.sum(graph, problem))
    })
}

/// The sorted sources. Each point of the known variables that the indices mention, its *batch*,
/// has one stretch of the order to itself. Sources that hit no target come last in their stretch.
struct Runs {
    batch: Vec<Var>,
    unknowns: Vec<Var>,
    /// How many targets a batch has, and which is being computed.
    targets: i64,
    target: Id,
    order: TensorId,
    sorted_keys: TensorId,
}

impl Runs {
    /// Takes over the problem's equations, its sorted unknowns, and the conditions on those alone.
    fn sort(
        graph: &mut Graph,
        problem: &mut Problem,
        batch: Vec<Var>,
        unknowns: Vec<Var>,
    ) -> Result<Runs, PrepareError> {
        let (lefts, equations) = (problem.lefts(), std::mem::take(&mut problem.equations));
        let sizes: Vec<i64> = equations.iter().map(|equation| equation.size).collect();
        let rights: Vec<Id> = equations.iter().map(|equation| equation.right).collect();
        let vars = [&batch[..], &unknowns].concat();
        let targets = sizes.iter().copied().fold(1, i64::saturating_mul);
        let keys = graph
            .points(&batch)
            .saturating_mul(targets.saturating_add(1));
        let sources = graph.points(&vars);
        if keys.max(sources) > i32::MAX.into() {
            let message = format!(
                "adding {sources} values at {keys} places chosen by data is too large: \
                 each count must be below 2^31"
            );
            return Err(PrepareError { message });
        }
        problem.over.retain(|var| !unknowns.contains(var));

        let mut hits =
            vec![problem.take_conditions(graph, |graph, id| mentions_only(graph, id, &vars))];
        let mut parts = Vec::new();
        for (&left, &size) in lefts.iter().zip(&sizes) {
            hits.push(graph.in_range(left, size));
            parts.push(graph.clamp(left, 0, size - 1));
        }
        let (hits, place, none) = (
            graph.all(hits),
            graph.flatten(&parts, &sizes),
            graph.int(targets),
        );
        let place = graph.select(hits, place, none);
        let stretch = graph.flatten_vars(&batch);
        let key = graph.linear(&[(stretch, targets + 1), (place, 1)], 0);
        let keys = graph.new_map("keys", DType::I32, vec![vars], key);
        let order = graph.new_tensor(
            "order",
            DType::I32,
            vec![sources],
            Source::SortOrder { keys },
        );

        let rank = graph.new_var(sources);
        let source = load_at(graph, order, &[rank]);
        let key = graph.load(keys, &[source]);
        Ok(Runs {
            target: graph.flatten(&rights, &sizes),
            sorted_keys: store(graph, "sorted keys", &[rank], key),
            batch,
            unknowns,
            targets,
            order,
        })
    }

    /// The rank at which the run of `target` starts, in the current batch.
    fn search(&self, graph: &mut Graph, target: Id) -> Id {
        let length = graph.points(&self.unknowns);
        let stretch = graph.flatten_vars(&self.batch);
        let first = graph.scale(stretch, length);
        let key = graph.linear(&[(stretch, self.targets + 1), (target, 1)], 0);
        let passed = partition_point(graph, length, |graph, at| {
            let rank = graph.add(first, at);
            let found = graph.load(self.sorted_keys, &[rank]);
            graph.compare(Comparison::Less, found, key)
        });
        graph.add(first, passed)
    }

    /// The ranks at which the current target's run starts and ends.
    fn bounds(&self, graph: &mut Graph) -> [Id; 2] {
        let ends = [self.target, graph.offset(self.target, 1)];
        if self.targets / SPARSE > graph.points(&self.unknowns) {
            return ends.map(|target| self.search(graph, target));
        }
        let each = graph.new_var(self.targets + 1);
        let target = graph.var(each);
        let start = self.search(graph, target);
        let vars = [&self.batch[..], &[each]].concat();
        let start = stored_over(graph, "run starts", &vars, start);
        ends.map(|target| graph.substitute(start, &[(each, target)]))
    }

    /// What the source of this rank adds.
    fn term(&self, graph: &mut Graph, mut problem: Problem, rank: Var) -> Id {
        let vars = [&self.batch[..], &self.unknowns].concat();
        let source = load_at(graph, self.order, &[rank]);
        let pairs = unflatten_vars(graph, &vars, source);
        // A weight that all features share is computed once, not once for each.
        let (shared, own): (Vec<_>, Vec<_>) =
            factors(graph, problem.value)
                .into_iter()
                .partition(|factor| {
                    mentions_any(graph, factor.id, &vars) && mentions_only(graph, factor.id, &vars)
                });
        if !shared.is_empty() && !own.is_empty() && graph.ty(problem.value) == Type::Real {
            let weight = multiply(graph, Type::Real, &shared);
            let weight = graph.substitute(weight, &pairs);
            let weight = stored_over(graph, "sorted weights", &[rank], weight);
            let rest = multiply(graph, Type::Real, &own);
            problem.value = times(graph, weight, rest);
        }
        problem.substitute(graph, &pairs);
        sum::plain(graph, problem)
    }

    /// Sums the current target's run. So that no thread walks a long run alone, each level above
    /// the first holds the sums of those aligned chunks of the one below that lie within one run.
    fn sum(&self, graph: &mut Graph, problem: Problem) -> Id {
        let [mut start, end] = self.bounds(graph);
        let mut count = graph.sub(end, start);
        let mut rank = graph.new_var(graph.tensor(self.order).shape[0]);
        let mut term = self.term(graph, problem, rank);
        let mut total = graph.zero(graph.ty(term));
        let (mut span, mut longest) = (1, graph.points(&self.unknowns));
        while longest > LONGEST_TOP_LEVEL {
            let raised = graph.offset(start, CHUNK - 1);
            let end = graph.add(start, count);
            let (first_chunk, end_chunk) = (graph.div_by(raised, CHUNK), graph.div_by(end, CHUNK));
            let chunks = graph.sub(end_chunk, first_chunk);
            let chunks = graph.with_constant(IntOp::Max, chunks, 0);

            // The terms before the first whole chunk and after the last, in one loop.
            let loose = graph.linear(&[(count, 1), (chunks, -CHUNK)], 0);
            let part = sum_over(graph, loose, 2 * CHUNK - 2, |graph, step| {
                let at = graph.add(start, step);
                let (gap_start, gap) =
                    (graph.scale(first_chunk, CHUNK), graph.scale(chunks, CHUNK));
                let is_after = graph.compare(Comparison::LessOrEqual, gap_start, at);
                let skipped = graph.guarded(is_after, gap);
                let at = graph.add(at, skipped);
                graph.substitute(term, &[(rank, at)])
            });
            total = plus(graph, total, part);

            (span, longest) = (span * CHUNK, longest / CHUNK);
            (rank, term) = self.chunk_sums(graph, rank, term, span);
            (start, count) = (first_chunk, chunks);
        }
        let top = sum_over(graph, count, longest, |graph, step| {
            let at = graph.add(start, step);
            graph.substitute(term, &[(rank, at)])
        });
        plus(graph, total, top)
    }

    /// The next level, whose terms cover `span` sources each: its variable and its term.
    fn chunk_sums(&self, graph: &mut Graph, rank: Var, term: Id, span: i64) -> (Var, Id) {
        let [chunk, within] = [graph.extent(rank) / CHUNK, CHUNK].map(|n| graph.new_var(n));
        let at = graph.flatten_vars(&[chunk, within]);
        let summand = graph.substitute(term, &[(rank, at)]);
        let sum = graph.reduce_all(ReduceOp::Sum, &[within], summand);
        let [first, last] = [0, span - 1].map(|offset| {
            let chunk = graph.var(chunk);
            let rank = graph.linear(&[(chunk, span)], offset);
            graph.load(self.sorted_keys, &[rank])
        });
        let is_one_run = graph.compare(Comparison::Equal, first, last);
        let sum = graph.guarded(is_one_run, sum);
        let features = graph.free_vars(term).iter().filter(|&&var| var != rank);
        let vars: Vec<Var> = [chunk].iter().chain(features).copied().collect();
        (chunk, stored_over(graph, "partial sums", &vars, sum))
    }
}

/// The sum of `term` over `0..count`, where `count` is at most `most`.
pub(super) fn sum_over(
    graph: &mut Graph,
    count: Id,
    most: i64,
    term: impl FnOnce(&mut Graph, Id) -> Id,
) -> Id {
    let var = graph.new_var(most);
    let step = graph.var(var);
    let term = term(graph, step);
    let count = graph.clamp(count, 0, most);
    graph.reduce(ReduceOp::Sum, &[(var, count)], term)
}

/// How many of `0..length` are `before`, given that those come first: an unrolled binary search.
pub(super) fn partition_point(
    graph: &mut Graph,
    length: i64,
    mut before: impl FnMut(&mut Graph, Id) -> Id,
) -> Id {
    let mut passed = graph.int(0);
    let mut candidates = length + 1;
    while candidates > 1 {
        let half = candidates / 2;
        let probe = graph.offset(passed, half - 1);
        let (is_before, advanced) = (before(graph, probe), graph.offset(passed, half));
        passed = graph.select(is_before, advanced, passed);
        candidates -= half;
    }
    passed
}
