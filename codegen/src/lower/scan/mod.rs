//! The kernel of a scan: rounds of steps, which a thread or a team takes.

mod relay;
mod team;

use rustc_hash::FxHashMap;

use super::builder::{Builder, Carried};
use crate::DType;
use crate::ir::{Graph, Id, IntOp, Interval, Node, RealOp, ReduceOp, Type, Var, ceil_div};
use crate::kernel::{Kernel, Place, Space};
use crate::schedule::Memory;
use crate::schedule::scan::Scanning;
use crate::target::WARP;
use crate::transform::replaced;
use crate::transform::scan::{Strand, Summary};

/// The most values that a thread reads a round ahead.
const MOST_AHEAD: i64 = 96;

/// One list of values for each strand.
type Values = Vec<Vec<Id>>;

/// A load that is made a round before its use.
struct ReadAhead {
    load: Id,
    stand_in: Id,
    /// At each step of this round.
    values: Vec<Id>,
}

struct Walker<'a> {
    scanning: &'a Scanning,
    strands: Vec<Strand>,
    /// Empty if one thread takes each row.
    summaries: Vec<Summary>,
    value: Id,
    /// What stands in the value for a sum that neighbouring threads share, and one thread's part of it.
    shared_sum: Option<(Id, Id)>,
    /// The loads that no step changes.
    steady: Vec<Id>,
    ahead: Vec<ReadAhead>,
    /// The value of each variable of the rows, and whether there is such a row.
    row: Vec<(Var, Id)>,
    number: Id,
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
    let rounds = ceil_div(
        graph.extent(scan.position),
        lanes * scanning.run * scanning.runs,
    );
    let blocks_a_row = if scanning.relay.is_some() { rounds } else { 1 };
    let blocks = ceil_div(rows, abreast).saturating_mul(blocks_a_row);
    let mut builder = Builder::new(graph, memory, blocks, *threads);
    let b = &mut builder;
    let mut walker = Walker::new(b, scanning, blocks_a_row);
    let steady = b.at(&walker.row, &walker.steady);
    b.compute(&steady);

    let first = Vec::from_iter(
        walker
            .strands
            .iter()
            .map(|strand| b.at(&walker.row, &strand.first)),
    );
    if scanning.relay.is_some() {
        let round = b.g.mod_by(b.block, rounds);
        walker.round(b, round, first);
        return builder.finish(None);
    }
    let (zero, count) = (b.g.int(0), b.g.int(rounds));
    let carried = first.concat().into_iter().chain(walker.reads_of(b, zero));
    let carried = Vec::from_iter(carried.map(|initial| Carried {
        initial,
        range: Interval::FULL,
    }));
    b.fold(count, 1, &carried, |b, round, carried| {
        let mut carried = carried.into_iter();
        let mut take = |count: usize| Vec::from_iter(carried.by_ref().take(count));
        let state = Vec::from_iter(first.iter().map(|strand| take(strand.len())));
        (walker.ahead.iter_mut()).for_each(|read| read.values = take(scanning.run as usize));
        let next = b.g.offset(round, 1);
        let next = b.g.with_constant(IntOp::Min, next, rounds - 1);
        let reads = walker.reads_of(b, next);
        b.compute(&reads);
        [walker.round(b, round, state).concat(), reads].concat()
    });
    builder.finish(scanning.reads_ahead)
}

impl<'a> Walker<'a> {
    fn new(b: &mut Builder, scanning: &'a Scanning, blocks_a_row: i64) -> Self {
        let (g, lanes, vars) = (&mut b.g, scanning.lanes, scanning.scan.rows());
        let (mut strands, mut value) = scanning.scan.strands(g);
        let mut sums = g
            .reachable(&[value])
            .into_iter()
            .filter_map(|id| Some(id).zip(g.as_reduce(id)));
        let mut shared_sum = sums
            .find(|(_, sum)| Some(sum.over[0].0) == scanning.scan.across)
            .map(|(id, sum)| {
                let total = g.new_state(g.ty(id), Interval::FULL);
                value = replaced(g, &[value], &FxHashMap::from_iter([(id, total)]))[0];
                (total, sum.body)
            });
        let shared = strands.iter().filter(|_| lanes > 1);
        let summaries = Vec::from_iter(shared.filter_map(|strand| Summary::of(g, &strand.fold)));
        let next = strands.iter().flat_map(|strand| &strand.next).copied();
        let mut roots = Vec::from_iter(next.chain(shared_sum.map(|sum| sum.1)).chain([value]));
        // The steps of an affine recurrence may be rounded in any fixed way.
        let affine = strands
            .iter()
            .filter(|strand| lanes == 1 && Summary::of(g, &strand.fold).is_some());
        let affine = Vec::from_iter(affine);
        let steps = affine
            .iter()
            .flat_map(|strand| strand.next.iter().zip(&strand.state));
        let fused = steps
            .filter_map(|(&next, &state)| Some((next, multiply_add(g, next, state)?)))
            .collect();
        roots = replaced(g, &roots, &fused);
        let loads_by = |g: &Graph, roots: &[Id], vars: &[Var]| {
            let is_known = |id: Id| g.free_vars(id).iter().all(|var| vars.contains(var));
            let nodes = g.reachable(roots).into_iter();
            Vec::from_iter(nodes.filter(|&id| matches!(g.node(id), Node::Load(..)) && is_known(id)))
        };
        let (steady, mut ahead) = (loads_by(g, &roots, &vars), Vec::new());
        if scanning.reads_ahead.is_some() {
            let walked = strands
                .iter()
                .map(Strand::step)
                .chain(scanning.scan.vars.clone());
            // A shared sum leaves each thread only some of the results.
            let of_every_step = &roots[..roots.len() - usize::from(shared_sum.is_some())];
            let mut loads = loads_by(g, of_every_step, &Vec::from_iter(walked));
            loads.retain(|&load| !steady.contains(&load) && g.ty(load) == Type::Real);
            loads.truncate((MOST_AHEAD / scanning.run) as usize);
            for load in loads {
                let (stand_in, values) = (g.new_state(Type::Real, Interval::FULL), Vec::new());
                ahead.push(ReadAhead {
                    load,
                    stand_in,
                    values,
                });
            }
            roots = replaced(
                g,
                &roots,
                &ahead
                    .iter()
                    .map(|read| (read.load, read.stand_in))
                    .collect(),
            );
        }
        let next = strands.iter_mut().flat_map(|strand| &mut strand.next);
        let all = next
            .chain(shared_sum.as_mut().map(|sum| &mut sum.1))
            .chain([&mut value]);
        all.zip(roots).for_each(|(old, new)| *old = new);

        let (team, block) = (g.div_by(b.thread, lanes), g.div_by(b.block, blocks_a_row));
        let number = g.linear(&[(block, scanning.threads / lanes), (team, 1)], 0);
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
            let array = |&id: &Id| b.shared(holding(&b.g, id), 2 * lanes / WARP);
            totals.push(summary.term.iter().map(array).collect());
        }
        b.walks(number);
        Walker {
            scanning,
            strands,
            summaries,
            value,
            shared_sum,
            steady,
            ahead,
            row,
            number,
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

    /// What is read ahead for a round: each load, at each step.
    fn reads_of(&self, b: &mut Builder, round: Id) -> Vec<Id> {
        let (mut values, run) = (Vec::new(), self.scanning.run);
        for read in &self.ahead {
            for step in 0..run {
                let position = b.g.linear(&[(round, run)], step);
                values.extend(b.at(&self.point(position), &[read.load]));
            }
        }
        values
    }

    /// Gives the state that the whole team leaves.
    fn round(&self, b: &mut Builder, round: Id, state: Values) -> Values {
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
        let mut writes = Vec::new();
        let state = match lanes {
            1 => self.take(b, &positions.concat(), state, &mut writes),
            _ => self.round_of_team(b, round, &positions, state, &mut writes),
        };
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
        let next = self.strands.iter().flat_map(|strand| &strand.next).copied();
        let share = self.shared_sum.map(|sum| sum.1);
        let roots = Vec::from_iter(next.chain(share));
        // For each step, what its result needs: a value for each of the stand-ins.
        let mut steps = Vec::new();
        for (at, &position) in positions.iter().enumerate() {
            let mut held = state.concat();
            held.extend(self.ahead.iter().map(|read| read.values[at]));
            let mut point = self.point(position);
            point.extend(b.g.state_at(&self.stand_ins(), &held));
            let mut values = b.at(&point, &roots).into_iter();
            (state.iter_mut().flatten().zip(&mut values)).for_each(|(old, new)| *old = new);
            steps.push((position, held.into_iter().chain(values).collect()));
        }
        if let Some(across) = self.scanning.scan.across {
            steps = self.summed_across(b, across, steps);
        }
        for (position, held) in steps {
            writes.push(self.result(b, position, &held));
        }
        state
    }

    fn stand_ins(&self) -> Vec<Id> {
        let states = self
            .strands
            .iter()
            .flat_map(|strand| &strand.state)
            .copied();
        let reads = self.ahead.iter().map(|read| read.stand_in);
        states
            .chain(reads)
            .chain(self.shared_sum.map(|sum| sum.0))
            .collect()
    }

    /// Threads that share a row exchange half of their steps' sums at a time, so that each is left
    /// with some of the steps, and with all of those steps' sums.
    fn summed_across(
        &self,
        b: &mut Builder,
        across: Var,
        mut steps: Vec<(Id, Vec<Id>)>,
    ) -> Vec<(Id, Vec<Id>)> {
        let parts = b.g.extent(across);
        let part = b.g.mod_by(b.thread, parts);
        for distance in (0..parts.ilog2()).map(|bit| 1 << bit) {
            let low_bits = b.g.mod_by(part, 2 * distance);
            let is_odd = b.g.at_least(low_bits, distance);
            let exchange = |pair: &[(Id, Vec<Id>)]| {
                let ([(position, even), (_, odd)], last) =
                    ([&pair[0], &pair[1]], pair[0].1.len() - 1);
                let mut kept = b.g.select_state(is_odd, odd, even);
                let given = b.g.select(is_odd, even[last], odd[last]);
                let theirs = b.shuffle_across(given, distance);
                kept[last] = b.g.combine_by(ReduceOp::Sum, kept[last], theirs);
                (*position, kept)
            };
            steps = steps.chunks(2).map(exchange).collect();
        }
        (steps.iter_mut()).for_each(|(position, _)| *position = b.g.add(*position, part));
        steps
    }

    fn result(&self, b: &mut Builder, position: Id, held: &[Id]) -> (Place, Id) {
        let (scan, mut point) = (&self.scanning.scan, self.point(position));
        // The guard leaves all results to the first of the threads that share a row.
        let mut as_first = point.clone();
        as_first.retain(|&(var, _)| Some(var) != scan.across);
        as_first.extend(scan.across.map(|var| (var, b.g.int(0))));
        let mut index =
            b.g.substitute_all(&[&scan.index[..], &[scan.guard]].concat(), as_first);
        let exists = b.g.below(position, b.g.extent(scan.position));
        let guard =
            b.g.all(index.pop().into_iter().chain([exists, self.has_row]));
        point.extend(b.g.state_at(&self.stand_ins(), held));
        (
            b.element(scan.tensor, &index, guard),
            b.at(&point, &[self.value])[0],
        )
    }
}

/// The type in which a part of a state passes through shared memory.
fn holding(g: &Graph, value: Id) -> DType {
    match g.ty(value) {
        Type::Real => g.precision(),
        _ => DType::I64,
    }
}

/// `next` as one instruction, if it is `state · a + b`.
fn multiply_add(g: &mut Graph, next: Id, state: Id) -> Option<Id> {
    let Node::RealOp(RealOp::Add, left, right) = *g.node(next) else {
        return None;
    };
    [(left, right), (right, left)]
        .into_iter()
        .find_map(|(product, rest)| match *g.node(product) {
            Node::RealOp(RealOp::Mul, a, b) if a == state || b == state => {
                Some(g.mul_add(a, b, rest))
            }
            _ => None,
        })
}
