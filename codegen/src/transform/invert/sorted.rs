//! Inverts indices that come from data, by sorting the sources on their target.
//!
//! Only the variables that the indices mention are sorted: the ids of a lookup, not ids × features.
//! A target's sources are then one run of the sorted order, in their original order.

use rustc_hash::FxHashMap;

use super::problem::{Equation, Problem};
use super::{Solution, limits, sum};
use crate::DType;
use crate::ir::{Comparison, Graph, Id, IntOp, Node, ReduceOp, Source, Type, Var};
use crate::transform::build::{mentions_any, mentions_only, plus, stored_over, unflatten_vars};
use crate::transform::product::{Factor, take_factors};
use crate::transform::scope::as_count;
use crate::transform::{PrepareError, groups};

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
/// The most sources of a batch that one element may have to pass over.
const LONGEST_WALK: i64 = 2048;
/// With fewer features than this to share it, finding a target's run costs more than summing it.
const FEW_FEATURES: i64 = 8;

pub(super) fn gather(graph: &mut Graph, mut problem: Problem) -> Solution {
    let lefts = problem.lefts();
    let unknowns = problem.unknowns_in(graph, &lefts);
    let conditions = graph.conjuncts(problem.guard);
    let is_ragged = |&var: &Var| {
        (conditions.iter()).any(|&id| {
            as_count(graph, id, var).is_some_and(|count| !graph.is_known_at_launch(count))
        }) || limits::is_cut_by_data(graph, &problem, var)
    };
    let is_ragged = unknowns.iter().any(is_ragged);
    let mut batch: Vec<Var> = (lefts.iter().flat_map(|&id| graph.free_vars(id)).copied()).collect();
    batch.retain(|var| !unknowns.contains(var));
    batch.sort_unstable();
    batch.dedup();
    let candidates = graph.points(&unknowns);
    let sources = candidates.saturating_mul(graph.points(&batch));
    if let [Equation { left, right, size }] = problem.equations[..]
        && !is_ragged
        && matches!(graph.node(right), Node::Var(_))
        && groups::takes_scatter(graph, left, size, problem.value, &problem.over)
    {
        let is_chosen = graph.compare(Comparison::Equal, left, right);
        problem.equations.clear();
        problem.require(graph, is_chosen);
        return Ok(sum::plain(graph, problem));
    }
    if candidates <= FEW_SOURCES || (is_ragged && sources > MOST_RAGGED_SOURCES) {
        return Ok(sum::by_search(graph, problem));
    }
    problem.under_known_conditions(graph, |graph, mut problem| {
        let runs = Runs::sort(graph, &mut problem, batch, unknowns)?;
        Ok(match runs.bucket_size(graph, &problem) {
            Some(size) => runs.sum_by_bucket(graph, problem, size),
            None => runs.sum(graph, problem),
        })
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
    /// A place in the batch's stretch, and the source and the key that are there.
    rank: Var,
    source: Id,
    key: Id,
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
        let (length, sources) = (graph.points(&unknowns), graph.points(&vars));
        if targets.max(sources) >= i32::MAX.into() {
            let message = format!(
                "adding {sources} values at {targets} places chosen by data is too large: \
                 each count must be below 2^31 - 1"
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
        let key = graph.select(hits, place, none);
        let keys = graph.new_map("keys", DType::I32, vec![vars], key);
        let order = Source::SortOrder { keys, length };
        let order = graph.new_tensor("order", DType::I32, vec![sources], order);

        let rank = graph.new_var(length);
        let ranked = [&batch[..], &[rank]].concat();
        let at = graph.flatten_vars(&ranked);
        let source = graph.load(order, &[at]);
        let at = graph.substitute(at, &[(rank, source)]);
        let key = graph.load(keys, &[at]);
        Ok(Runs {
            target: graph.flatten(&rights, &sizes),
            key: stored_over(graph, "sorted keys", &ranked, key),
            batch,
            unknowns,
            targets,
            rank,
            source,
        })
    }

    fn key_at(&self, graph: &mut Graph, rank: Id) -> Id {
        graph.substitute(self.key, &[(self.rank, rank)])
    }

    /// The rank at which the run of `target` starts.
    fn search(&self, graph: &mut Graph, target: Id) -> Id {
        partition_point(graph, graph.extent(self.rank), |graph, rank| {
            let found = self.key_at(graph, rank);
            graph.compare(Comparison::Less, found, target)
        })
    }

    /// The ranks at which the runs start and end of the `size` targets around the current one.
    fn bounds(&self, graph: &mut Graph, size: i64) -> [Id; 2] {
        let bucket = graph.div_by(self.target, size);
        let ends = [bucket, graph.offset(bucket, 1)];
        let buckets = (self.targets - 1) / size + 1;
        let each = graph.new_var(buckets + 1);
        let bucket = graph.var(each);
        let first = graph.scale(bucket, size);
        let first = graph.with_constant(IntOp::Min, first, self.targets);
        let mut start = self.search(graph, first);
        if buckets / SPARSE <= graph.extent(self.rank) {
            let vars = [&self.batch[..], &[each]].concat();
            start = stored_over(graph, "run starts", &vars, start);
        }
        ends.map(|bucket| graph.substitute(start, &[(each, bucket)]))
    }

    /// How many targets have about one source between them, if they had best share one search.
    fn bucket_size(&self, graph: &Graph, problem: &Problem) -> Option<i64> {
        let mut features = graph.free_vars(problem.value).to_vec();
        features.retain(|var| !self.batch.contains(var) && !self.unknowns.contains(var));
        let length = graph.extent(self.rank);
        let is_worthwhile = length <= LONGEST_WALK && graph.points(&features) < FEW_FEATURES;
        is_worthwhile.then(|| 1 << (self.targets / length).max(1).ilog2())
    }

    /// Sums the current target's run by walking the runs of its whole bucket.
    fn sum_by_bucket(&self, graph: &mut Graph, problem: Problem, size: i64) -> Id {
        let [start, end] = self.bounds(graph, size);
        let count = graph.sub(end, start);
        let term = self.term(graph, problem);
        let is_own = graph.compare(Comparison::Equal, self.key, self.target);
        let term = graph.guarded(is_own, term);
        sum_over(graph, count, graph.extent(self.rank), |graph, step| {
            let at = graph.add(start, step);
            graph.substitute(term, &[(self.rank, at)])
        })
    }

    /// What the source of a rank adds.
    fn term(&self, graph: &mut Graph, mut problem: Problem) -> Id {
        let vars = [&self.batch[..], &self.unknowns].concat();
        let pairs = unflatten_vars(graph, &self.unknowns, self.source);
        // A weight that all features share is computed once, not once for each.
        let (own, shared) =
            take_factors(graph, problem.value, |graph: &mut Graph, factor: Factor| {
                mentions_any(graph, factor.id, &self.unknowns)
                    && mentions_only(graph, factor.id, &vars)
            });
        if graph.ty(own) == Type::Real && graph.as_real(own).is_none() {
            let ranked = [&self.batch[..], &[self.rank]].concat();
            let stored = |weight: &Factor| {
                let sorted = graph.substitute(weight.id, &pairs);
                (
                    weight.id,
                    stored_over(graph, "sorted weights", &ranked, sorted),
                )
            };
            let stored: FxHashMap<Id, Id> = shared.iter().map(stored).collect();
            let read = |_: &mut Graph, id: Id| stored.get(&id).copied().unwrap_or(id);
            problem.value = graph.rewrite(&[problem.value], read)[0];
        }
        problem.substitute(graph, &pairs);
        sum::plain(graph, problem)
    }

    /// Sums the current target's run. So that no thread walks a long run alone, each level above
    /// the first holds the sums of those aligned chunks of the one below that lie within one run.
    fn sum(&self, graph: &mut Graph, problem: Problem) -> Id {
        let [mut start, end] = self.bounds(graph, 1);
        let mut count = graph.sub(end, start);
        let (mut rank, mut term) = (self.rank, self.term(graph, problem));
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
            self.key_at(graph, rank)
        });
        let is_one_run = graph.compare(Comparison::Equal, first, last);
        let sum = graph.guarded(is_one_run, sum);
        let mut features = graph.free_vars(term).to_vec();
        features.retain(|var| *var != rank && !self.batch.contains(var));
        let vars = [&self.batch[..], &[chunk], &features].concat();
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
pub fn partition_point(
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
