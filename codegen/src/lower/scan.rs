//! The kernel of a scan.
//!
//! In each round a lane summarises its runs of steps, the team combines those summaries in order, and
//! the lane then takes the steps themselves from the state that those before it leave.

use rustc_hash::FxHashMap;

use super::builder::{Builder, Carried};
use crate::DType;
use crate::ir::{Comparison, Graph, Id, IntOp, Interval, Node, ReduceOp, Type, Var, ceil_div};
use crate::kernel::{Kernel, Place, Space, Statement};
use crate::schedule::Memory;
use crate::schedule::scan::Scanning;
use crate::target::WARP;
use crate::transform::replaced;
use crate::transform::scan::{Strand, Summary};

/// One list of values for each strand.
type Values = Vec<Vec<Id>>;

struct Walker<'a> {
    scanning: &'a Scanning,
    strands: Vec<Strand>,
    /// Empty if one thread takes each row.
    summaries: Vec<Summary>,
    value: Id,
    /// What stands in the value for a sum that neighbouring threads share, and one thread's part of it.
    shared_sum: Option<(Id, Id)>,
    /// The loads that a step makes outside its own loops, whatever the state.
    reads: Vec<Id>,
    /// The value of each variable of the rows, and whether there is such a row.
    row: Vec<(Var, Id)>,
    has_row: Id,
    /// The lanes of the team that are in one warp, and which of them this is.
    width: i64,
    lane: Id,
    warp: Id,
    /// For each value of the summaries, two rounds' worth of the warps' totals.
    totals: Vec<Vec<Space>>,
}

pub fn lower(graph: &Graph, memory: &Memory, scanning: &Scanning) -> Kernel {
    let Scanning {
        scan,
        lanes,
        threads,
        ..
    } = scanning;
    let (rows, abreast) = (graph.points(&scan.rows()), threads / lanes);
    let mut builder = Builder::new(graph, memory, ceil_div(rows, abreast), *threads);
    let b = &mut builder;
    let walker = Walker::new(b, scanning);

    // What no step changes is read once.
    let mut steady = walker.reads.clone();
    steady.retain(|&id| {
        b.g.free_vars(id)
            .iter()
            .all(|var| scan.rows().contains(var))
    });
    let steady = b.at(&walker.row, &steady);
    b.compute(&steady);

    let first = Vec::from_iter(
        walker
            .strands
            .iter()
            .flat_map(|strand| &strand.first)
            .copied(),
    );
    let first = b.at(&walker.row, &first).into_iter();
    let first = Vec::from_iter(first.map(|initial| Carried {
        initial,
        range: Interval::FULL,
    }));
    let rounds = ceil_div(
        graph.extent(scan.position),
        lanes * scanning.run * scanning.runs,
    );
    let rounds = b.g.int(rounds);
    b.fold(rounds, 1, &first, |b, round, state| {
        let mut state = state.into_iter();
        let own = |strand: &Strand| state.by_ref().take(strand.state.len()).collect();
        walker
            .round(b, round, walker.strands.iter().map(own).collect())
            .concat()
    });
    builder.finish(None)
}

impl<'a> Walker<'a> {
    fn new(b: &mut Builder, scanning: &'a Scanning) -> Self {
        let (g, lanes, vars) = (&mut b.g, scanning.lanes, scanning.scan.rows());
        let (strands, mut value) = scanning.scan.strands(g);
        let mut sums = g
            .reachable(&[value])
            .into_iter()
            .filter_map(|id| Some(id).zip(g.as_reduce(id)));
        let shared_sum = sums
            .find(|(_, sum)| Some(sum.over[0].0) == scanning.scan.across)
            .map(|(id, sum)| {
                let total = g.new_state(g.ty(id), Interval::FULL);
                value = replaced(g, &[value], &FxHashMap::from_iter([(id, total)]))[0];
                (total, sum.body)
            });
        let shared = strands.iter().filter(|_| lanes > 1);
        let summaries = Vec::from_iter(shared.filter_map(|strand| Summary::of(g, &strand.fold)));
        let next = strands.iter().flat_map(|strand| &strand.next).copied();
        let roots = Vec::from_iter(next.chain([value]).chain(shared_sum.map(|sum| sum.1)));
        let mut reads = g.reachable(&roots);
        reads.retain(|&id| {
            let is_known = |&var: &Var| {
                scanning.scan.vars.contains(&var)
                    || strands.iter().any(|strand| strand.step() == var)
            };
            matches!(g.node(id), Node::Load(..)) && g.free_vars(id).iter().all(is_known)
        });
        let team = g.div_by(b.thread, lanes);
        let number = g.linear(&[(b.block, scanning.threads / lanes), (team, 1)], 0);
        // A team past the last row repeats it, as every lane must take part in each exchange.
        let has_row = g.below(number, g.points(&vars));
        let own = g.with_constant(IntOp::Min, number, g.points(&vars) - 1);
        let sizes = Vec::from_iter(vars.iter().map(|&var| g.extent(var)));
        let row = Vec::from_iter(vars.into_iter().zip(g.unflatten(own, &sizes)));
        let width = lanes.min(WARP);
        let in_team = g.mod_by(b.thread, lanes);
        let (lane, warp) = (g.mod_by(in_team, width), g.div_by(in_team, width));
        let mut totals = Vec::new();
        for summary in summaries.iter().filter(|_| lanes > WARP) {
            let array = |&id: &Id| {
                let is_real = b.g.ty(id) == Type::Real;
                b.shared(
                    if is_real { b.g.precision() } else { DType::I64 },
                    2 * lanes / WARP,
                )
            };
            totals.push(summary.term.iter().map(array).collect());
        }
        b.walks(number);
        Walker {
            scanning,
            strands,
            summaries,
            value,
            shared_sum,
            reads,
            row,
            has_row,
            width,
            lane,
            warp,
            totals,
        }
    }

    /// The value of every variable but the states, at a step.
    fn point(&self, position: Id) -> Vec<(Var, Id)> {
        let steps = self
            .strands
            .iter()
            .map(Strand::step)
            .chain([self.scanning.scan.position]);
        steps
            .map(|var| (var, position))
            .chain(self.row.clone())
            .collect()
    }

    /// Gives the state that the whole team leaves.
    fn round(&self, b: &mut Builder, round: Id, mut state: Values) -> Values {
        let Scanning {
            lanes, run, runs, ..
        } = *self.scanning;
        b.walks(round);
        let terms = [
            (round, lanes * run * runs),
            (self.warp, self.width * run * runs),
            (self.lane, run),
        ];
        let positions = Vec::from_iter((0..runs).map(|at| {
            let start = at * self.width * run;
            Vec::from_iter((0..run).map(|step| b.g.linear(&terms, start + step)))
        }));
        let (mut reads, mut writes) = (Vec::new(), Vec::new());
        if lanes == 1 {
            // An exchange ends a stretch of statements, so the reads of all steps go before the first.
            for &position in positions
                .iter()
                .flatten()
                .filter(|_| self.shared_sum.is_some())
            {
                reads.extend(b.at(&self.point(position), &self.reads));
            }
            b.compute(&reads);
            state = self.take(b, &positions.concat(), state, &mut writes);
        } else {
            let own = Vec::from_iter(positions.iter().map(|run| self.summary_of(b, run)));
            // All reads of the round are issued before the first exchange.
            b.compute(&own.concat().concat());
            let prefixes = Vec::from_iter(own.into_iter().map(|own| self.within_warp(b, own)));
            let (mut reached, mut left) = (state.clone(), None);
            if lanes > WARP {
                let totals = prefixes.iter().map(|[_, total]| total.clone());
                let total = totals
                    .reduce(|a, c| self.combine(b, &a, &c))
                    .unwrap_or_default();
                let [before, after] = self.across_warps(b, round, state, &total);
                (reached, left) = (before, Some(after));
            }
            for (run, [earlier, total]) in positions.iter().zip(&prefixes) {
                let (moved, is_first) =
                    (self.apply(b, &reached, earlier), b.g.equals(self.lane, 0));
                let start = select(b, is_first, &reached, &moved);
                self.take(b, run, start, &mut writes);
                reached = self.apply(b, &reached, total);
            }
            state = left.unwrap_or(reached);
        }
        b.write(&writes);
        state
    }

    /// Takes steps in order, and adds their results to `writes`.
    fn take(
        &self,
        b: &mut Builder,
        positions: &[Id],
        mut state: Values,
        writes: &mut Vec<(Place, Id)>,
    ) -> Values {
        let scan = &self.scanning.scan;
        for &position in positions {
            let mut point = self.point(position);
            let mut index =
                b.g.substitute_all(&[&scan.index[..], &[scan.guard]].concat(), point.clone());
            let exists = b.g.below(position, b.g.extent(scan.position));
            let conditions = index.pop().into_iter().chain([exists, self.has_row]);
            let guard = b.g.all(conditions);
            for (strand, values) in self.strands.iter().zip(&state) {
                point.extend(b.g.state_at(&strand.state, values));
            }
            let next = self.strands.iter().flat_map(|strand| &strand.next);
            let roots = Vec::from_iter(next.copied().chain([self.value]));
            if let Some((total, share)) = self.shared_sum {
                let share = b.at(&point, &[share])[0];
                let sum = self.sum_across(b, share);
                point.extend(b.g.state_at(&[total], &[sum]));
            }
            let mut values = b.at(&point, &roots).into_iter();
            state
                .iter_mut()
                .flatten()
                .zip(&mut values)
                .for_each(|(old, new)| *old = new);
            let place = b.element(scan.tensor, &index, guard);
            writes.extend(values.map(|value| (place, value)));
        }
        state
    }

    fn sum_across(&self, b: &mut Builder, mut sum: Id) -> Id {
        let parts = self.scanning.scan.across.map_or(1, |var| b.g.extent(var));
        for distance in (0..parts.ilog2()).map(|bit| 1 << bit) {
            let theirs = b.shuffle_across(sum, distance);
            sum = b.g.combine_by(ReduceOp::Sum, sum, theirs);
        }
        sum
    }

    fn summary_of(&self, b: &mut Builder, run: &[Id]) -> Values {
        let terms = |&position: &Id| {
            let point = self.point(position);
            Values::from_iter(self.summaries.iter().map(|each| b.at(&point, &each.term)))
        };
        let terms = Vec::from_iter(run.iter().map(terms));
        terms
            .into_iter()
            .reduce(|a, c| self.combine(b, &a, &c))
            .unwrap_or_default()
    }

    fn combine(&self, b: &mut Builder, earlier: &Values, later: &Values) -> Values {
        let each = self.summaries.iter().zip(earlier).zip(later);
        each.map(|((summary, a), c)| summary.combine(&mut b.g, a, c))
            .collect()
    }

    fn apply(&self, b: &mut Builder, state: &Values, run: &Values) -> Values {
        let each = self.summaries.iter().zip(state).zip(run);
        each.map(|((summary, state), run)| summary.apply(&mut b.g, state, run))
            .collect()
    }

    /// The summary of the lanes before this one, unless it is the first, and that of all in the warp.
    fn within_warp(&self, b: &mut Builder, mut so_far: Values) -> [Values; 2] {
        let own = b.lane();
        let of_lane = |b: &mut Builder, values: &Values, lane: Id| {
            let lane = b.g.mod_by(lane, WARP);
            let each = |values: &Vec<Id>| values.iter().map(|&id| b.shuffle(id, lane)).collect();
            Values::from_iter(values.iter().map(each))
        };
        for distance in (0..self.width.ilog2()).map(|bit| 1 << bit) {
            let (from, exists) = (
                b.g.offset(own, -distance),
                b.g.at_least(self.lane, distance),
            );
            let earlier = of_lane(b, &so_far, from);
            let both = self.combine(b, &earlier, &so_far);
            so_far = select(b, exists, &both, &so_far);
        }
        let last = b.g.linear(&[(own, 1), (self.lane, -1)], self.width - 1);
        [b.g.offset(own, -1), last].map(|lane| of_lane(b, &so_far, lane))
    }

    /// The state that the warps before this one leave, and that which all do.
    fn across_warps(
        &self,
        b: &mut Builder,
        round: Id,
        mut state: Values,
        total: &Values,
    ) -> [Values; 2] {
        let warps = self.scanning.lanes / WARP;
        // Rounds take turns with the two halves, so one barrier serves.
        let half = b.g.mod_by(round, 2);
        let (own, is_first) = (
            b.g.linear(&[(half, warps), (self.warp, 1)], 0),
            b.g.equals(self.lane, 0),
        );
        let arrays = self.totals.concat().into_iter();
        let places = Vec::from_iter(arrays.map(|array| Place::new(&mut b.g, array, own, is_first)));
        b.write(&Vec::from_iter(places.into_iter().zip(total.concat())));
        b.push(Statement::Barrier);

        let (start, always) = (b.g.scale(half, warps), b.g.bool(true));
        let mut read = |(&array, &like): (&Space, &Id)| {
            let first = Place::new(&mut b.g, array, start, always);
            let places = Vec::from_iter((0..warps).map(|warp| first.shifted(warp)));
            b.read(&places, b.g.ty(like), Interval::FULL)
        };
        let of_strand = |(arrays, like): (&Vec<Space>, &Vec<Id>)| {
            Values::from_iter(arrays.iter().zip(like).map(&mut read))
        };
        let all = Vec::from_iter(self.totals.iter().zip(total).map(of_strand));
        let mut before = state.clone();
        for warp in 0..warps {
            let of_warp = |values: &Values| values.iter().map(|each| each[warp as usize]).collect();
            state = self.apply(b, &state, &all.iter().map(of_warp).collect());
            let number = b.g.int(warp);
            let is_earlier = b.g.compare(Comparison::Less, number, self.warp);
            before = select(b, is_earlier, &state, &before);
        }
        [before, state]
    }
}

fn select(b: &mut Builder, condition: Id, then: &Values, otherwise: &Values) -> Values {
    let each = then.iter().zip(otherwise);
    each.map(|(then, otherwise)| b.g.select_state(condition, then, otherwise))
        .collect()
}
