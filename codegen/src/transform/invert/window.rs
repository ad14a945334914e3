//! Inverts one axis by enumerating it on the host, for indices that depend on no data.
//!
//! Resampling gives each target a short run of sources, at a place that is nearly affine in the
//! target. The gather then reads that window with no lookup of addresses, and one table holds all
//! that depends on this axis alone: weights, conditions, and how often a source hits the target.

use super::problem::{Equation, Problem};
use super::{Solution, solve, sum};
use crate::DType;
use crate::ir::{Comparison, Graph, Id, ReduceOp, Source, Type, Value, Var, floor_div, gcd, work};
use crate::transform::build::{
    is_known_exactly, mentioned, mentions_any, mentions_only, times, unflatten_vars,
};
use crate::transform::product::{Factor, multiply, take_factors};

/// The most points to enumerate, and the most entries in a table.
const MOST_POINTS: i64 = 1 << 20;
/// Listing a source or a target takes as long as evaluating this many nodes.
const EVALUATIONS_PER_ENTRY: u64 = 6;

/// The sources of one target, sorted by their row-major position, and their weights.
type Sources = Vec<(i64, f64)>;

pub(super) struct Window {
    equation: usize,
    /// The unknowns of the equation, and those of them that the rest of the problem mentions.
    unknowns: Vec<Var>,
    source_vars: Vec<Var>,
    /// The guard and the value, without what the table takes over.
    guard: Id,
    value: Id,
    sources: Vec<Sources>,
    width: i64,
    /// `[a, b, d]`, if the window of target `t` starts at `(a·t + b) / d`.
    start: Option<[i64; 3]>,
}

/// The first equation that `wanted` accepts and that a table inverts.
pub(super) fn find(
    graph: &mut Graph,
    problem: &Problem,
    wanted: impl Fn(&mut Graph, &Problem, &Equation) -> bool,
) -> Option<Window> {
    (0..problem.equations.len()).find_map(|at| {
        wanted(graph, problem, &problem.equations[at]).then(|| enumerate(graph, problem, at))?
    })
}

fn enumerate(graph: &mut Graph, problem: &Problem, equation: usize) -> Option<Window> {
    let Equation { left, right, size } = problem.equations[equation];
    let unknowns = problem.unknowns_in(graph, &[left]);
    let mut others = problem.lefts();
    others.remove(equation);
    if graph.points(&unknowns).max(size) > MOST_POINTS
        || !mentions_only(graph, left, &unknowns)
        || !is_known_exactly(graph, left)
        || others.iter().any(|&id| mentions_any(graph, id, &unknowns))
    {
        return None;
    }
    let is_local = |graph: &Graph, id: Id| {
        mentions_any(graph, id, &unknowns)
            && mentions_only(graph, id, &unknowns)
            && is_known_exactly(graph, id)
    };
    let mut rest = problem.clone();
    let filter = rest.take_conditions(graph, is_local);
    let ty = graph.ty(problem.value);
    let (value, local) = take_factors(graph, problem.value, |graph: &mut Graph, factor: Factor| {
        ty == Type::Real && !factor.divides && is_local(graph, factor.id)
    });
    let one = graph.real(1.0);
    let weight = multiply(graph, one, &local);
    let mut source_vars = mentioned(graph, &unknowns, &[rest.guard, value]);
    let solved = Vec::from_iter(solve_tap(graph, &mut source_vars, left, right));
    let [guard, value] = [rest.guard, value].map(|id| graph.substitute(id, &solved));
    let position = graph.flatten_vars(&source_vars);

    if !work::afford_table(EVALUATIONS_PER_ENTRY * (graph.points(&unknowns) + size) as u64) {
        return None;
    }
    let column = |id: Id| graph.tabulate(&unknowns, id);
    let (targets, positions) = (column(left)?, column(position)?);
    let (weights, passes) = (column(weight)?, column(filter)?);
    let mut sources = vec![Sources::new(); size as usize];
    for at in 0..targets.len() {
        let (target, weight) = (targets[at].int(), weights[at].real());
        if passes[at].is_true() && (0..size).contains(&target) && weight != 0.0 {
            sources[target as usize].push((positions[at].int(), weight));
        }
    }
    for list in &mut sources {
        list.sort_by_key(|&(source, _)| source);
        list.dedup_by(|next, first| {
            let is_same = next.0 == first.0;
            if is_same {
                first.1 += next.1;
            }
            is_same
        });
    }
    let longest = sources.iter().map(Sources::len).max()?.max(1) as i64;
    let fitted = fit_start(&sources, graph.points(&source_vars));
    let (width, start) = match fitted.filter(|&(width, _)| width <= longest + longest / 2 + 1) {
        Some((width, start)) => (width, Some(start)),
        None => (longest, None),
    };
    // Every target pays for the longest list. Sorting copes better with very uneven ones.
    let is_even = width * size <= 4 * (targets.len() as i64 + size);
    is_even.then_some(Window {
        equation,
        unknowns,
        source_vars,
        guard,
        value,
        sources,
        width,
        start,
    })
}

/// In `start(sources) + tap == target` the other sources settle the tap, so it is taken from them.
fn solve_tap(graph: &mut Graph, sources: &mut Vec<Var>, left: Id, target: Id) -> Option<(Var, Id)> {
    let (at, start) = sources.iter().enumerate().find_map(|(at, &tap)| {
        let term = graph.var(tap);
        let start = graph.sub(left, term);
        let is_settled = !graph.mentions(start, tap) && mentions_only(graph, start, sources);
        (is_settled && sources.len() > 1).then_some((at, start))
    })?;
    Some((sources.remove(at), graph.sub(target, start)))
}

/// The narrowest window with an affine start that covers each target's sources, and that start.
fn fit_start(sources: &[Sources], source_count: i64) -> Option<(i64, [i64; 3])> {
    let spans: Vec<[i64; 3]> = ((0..).zip(sources))
        .filter_map(|(t, list)| Some([t, list.first()?.0, list.last()?.0]))
        .collect();
    // Clamping bends the ends, so the slope is taken from further in.
    let margin = spans.len() / 8;
    let (first, last) = (spans.get(margin)?, spans[spans.len() - 1 - margin]);
    let (rise, run) = (
        last[1] + last[2] - first[1] - first[2],
        2 * (last[0] - first[0]).max(1),
    );
    let targets = sources.len() as i64;
    let exact = [
        (source_count, targets),
        (source_count - 1, (targets - 1).max(1)),
        (rise, run),
    ];
    let rounded = (1..=8).map(|d| (floor_div(2 * rise * d + run, 2 * run), d));
    let fit = |(a, d): (i64, i64)| {
        let (a, d) = (a / gcd(a, d), d / gcd(a, d));
        let latest = spans.iter().map(|&[t, low, _]| d * low + d - 1 - a * t);
        let b = latest.min()?;
        let needed = spans
            .iter()
            .map(|&[t, _, high]| high - floor_div(a * t + b, d) + 1);
        Some((needed.max()?, [a, b, d]))
    };
    let fits = rounded.chain(exact).filter_map(fit);
    fits.min_by_key(|&(width, [.., d])| (width, d))
}

impl Window {
    pub fn gather(self, graph: &mut Graph, problem: Problem) -> Solution {
        let problem = Problem {
            guard: self.guard,
            value: self.value,
            ..problem
        };
        problem.under_known_conditions(graph, |graph, mut problem| {
            let target = problem.equations.remove(self.equation).right;
            problem.over.retain(|var| !self.unknowns.contains(var));
            let tap = graph.new_var(self.width);
            let slot = [graph.var(tap), target];
            let position = match self.start {
                Some([a, b, d]) => {
                    let numerator = graph.linear(&[(target, a)], b);
                    let start = graph.div_by(numerator, d);
                    graph.add(start, slot[0])
                }
                None => self.table(graph, "sources", DType::I32, slot, |tap, target| {
                    Value::Int(self.source_at(tap, target))
                }),
            };
            let source_count = graph.points(&self.source_vars);
            let exists = graph.in_range(position, source_count);
            let pairs = unflatten_vars(graph, &self.source_vars, position);
            problem.substitute(graph, &pairs);
            problem.require(graph, exists);
            sum::drop_padding_guards(graph, &mut problem, false);
            let term = solve(graph, problem)?;
            let term = self.weigh(graph, term, slot, source_count);
            Ok(graph.reduce_all(ReduceOp::Sum, &[tap], term))
        })
    }

    /// The position of the source in a slot; outside the sources if there is none.
    fn source_at(&self, tap: i64, target: i64) -> i64 {
        match self.start {
            Some([a, b, d]) => floor_div(a * target + b, d) + tap,
            None => {
                let listed = self.sources[target as usize].get(tap as usize);
                listed.map_or(-1, |&(source, _)| source)
            }
        }
    }

    fn weight_at(&self, tap: i64, target: i64) -> f64 {
        let list = &self.sources[target as usize];
        let found = list.binary_search_by_key(&self.source_at(tap, target), |&(source, _)| source);
        found.map_or(0.0, |at| list[at].1)
    }

    fn slots(&self) -> impl Iterator<Item = (i64, i64)> + use<> {
        let targets = self.sources.len() as i64;
        (0..self.width).flat_map(move |tap| (0..targets).map(move |target| (tap, target)))
    }

    fn weigh(&self, graph: &mut Graph, term: Id, slot: [Id; 2], source_count: i64) -> Id {
        let exists =
            |&(tap, target): &(i64, i64)| (0..source_count).contains(&self.source_at(tap, target));
        let weights = self.slots().filter(exists);
        let weights: Vec<f64> = weights.map(|(tap, t)| self.weight_at(tap, t)).collect();
        if weights.iter().all(|&weight| weight == 1.0) {
            return term;
        }
        let ty = graph.ty(term);
        let dtype = match ty {
            Type::Real => graph.precision(),
            _ => DType::I32,
        };
        let weight = self.table(graph, "weights", dtype, slot, |tap, target| {
            Value::Real(self.weight_at(tap, target)).stored(dtype)
        });
        let weighted = match weights.iter().all(|weight| [0.0, 1.0].contains(weight)) {
            true => term,
            false => times(graph, weight, term),
        };
        if !weights.contains(&0.0) {
            return weighted;
        }
        // A source that the window merely passes over must not leak its NaN.
        let zero = graph.zero(ty);
        let is_idle = graph.compare(Comparison::Equal, weight, zero);
        graph.select(is_idle, zero, weighted)
    }

    fn table(
        &self,
        graph: &mut Graph,
        name: &str,
        dtype: DType,
        slot: [Id; 2],
        entry: impl Fn(i64, i64) -> Value,
    ) -> Id {
        let entries = self.slots().map(|(tap, target)| entry(tap, target));
        let shape = vec![self.width, self.sources.len() as i64];
        let table = graph.new_tensor(name, dtype, shape, Source::Table(entries.collect()));
        graph.load(table, &slot)
    }
}
