//! Kernels in which a team of threads shares the reductions and elements of each row.

use super::points::{Lanes, Tiling, bind};
use super::reduce::combine;
use super::{Definition, Lowering};
use crate::DType;
use crate::ir::{Graph, Id, IntOp, Interval, Reduce, ReduceOp, Type, Var, ceil_div};
use crate::kernel::{Place, Statement};
use crate::schedule::form::{Loops, Teams};
use crate::schedule::group::Sink;
use crate::target::WARP;

#[derive(Clone, Copy)]
pub struct Team {
    shape: Teams,
    lanes: Lanes,
    thread: Var,
}

impl Lowering<'_> {
    pub(super) fn by_teams(
        &mut self,
        g: &mut Graph,
        schedule: &Loops,
        shape: Teams,
        thread: Var,
    ) -> Option<(Var, Vec<Statement>)> {
        let tiling = Tiling::of(g, &schedule.axes);
        let per_block = schedule.threads / shape.lanes;
        let block = g.new_var(ceil_div(tiling.tiles(), per_block));
        let (block_number, thread_number) = (g.var(block), g.var(thread));
        let radices = [per_block / shape.abreast, shape.lanes, shape.abreast];
        let digits = g.unflatten(thread_number, &radices);
        let terms = [
            (block_number, per_block),
            (digits[0], shape.abreast),
            (digits[2], 1),
        ];
        let number = g.linear(&terms, 0);
        // Spare teams repeat the last one and store nothing, so that all threads reach each barrier.
        let valid = g.below(number, tiling.tiles());
        let number = g.with_constant(IntOp::Min, number, tiling.tiles() - 1);
        let lanes = Lanes {
            lane: digits[1],
            count: shape.lanes,
            unrolled_steps: shape.unrolled_steps,
        };
        let team = Team {
            shape,
            lanes,
            thread,
        };
        self.team = Some(team);

        let mut effects = Vec::new();
        for point in tiling.points_at(g, number, valid) {
            let bindings = bind(g, &schedule.axes, &point.coordinates);
            for sink in &self.group.sinks {
                effects.extend(self.at(&bindings, |this| {
                    this.stepped_sink(g, team, sink, point.valid)
                }));
            }
        }
        Some((block, self.statements(g, &effects)?))
    }

    /// A sink's effects, for each value of the group's serial variable if it has one per value.
    fn stepped_sink(&mut self, g: &mut Graph, team: Team, sink: &Sink, valid: Id) -> Vec<Id> {
        let mut mentioned = sink.index().iter().chain([&sink.value]);
        let serial = self.group.serial;
        let Some(serial) = serial.filter(|&var| mentioned.any(|&id| g.mentions(id, var))) else {
            return self.shared_sink(g, team, sink, valid);
        };
        let count = g.int(g.extent(serial));
        vec![self.each(g, count, |this, g, step| {
            this.at(&[(serial, step)], |this| {
                this.shared_sink(g, team, sink, valid)
            })
        })]
    }

    fn shared_sink(&mut self, g: &mut Graph, team: Team, sink: &Sink, valid: Id) -> Vec<Id> {
        if sink.within.is_empty() {
            let first_lane = g.equals(team.lanes.lane, 0);
            let valid = g.and(valid, first_lane);
            return Vec::from_iter(self.sink(g, sink, valid));
        }
        let mut effects = Vec::new();
        for leg in self.walk(g, team.shape, &sink.within, sink.value) {
            effects.extend(self.for_each_shared(
                g,
                team.lanes,
                &leg.tiling,
                &mut |this, g, point| {
                    let bindings = leg.bind(g, point);
                    let valid = g.and(valid, point.valid);
                    Vec::from_iter(this.at(&bindings, |this| this.sink(g, sink, valid)))
                },
            ));
        }
        effects
    }

    pub(super) fn reduce_by_team(&mut self, g: &mut Graph, reduce: &Reduce) -> Id {
        let team = self.team.expect("a group by teams has a schedule of teams");
        let mut own = g.constant(g.identity(reduce.op, reduce.body));
        for leg in self.walk(g, team.shape, &reduce.vars(), reduce.body) {
            own = self.reduce_share(g, team.lanes, &leg, reduce, own);
        }
        let Teams { lanes, abreast, .. } = team.shape;
        let in_warp = self.butterfly(g, reduce.op, own, abreast, (lanes * abreast).min(WARP));
        if lanes * abreast <= WARP || lanes == 1 {
            return in_warp;
        }
        self.across_warps(g, team, reduce.op, in_warp)
    }

    /// Combines the values of lanes `from`, `2·from`, … and less than `to` apart. Each step is
    /// commutative, so all of those lanes end with the same total.
    fn butterfly(&mut self, g: &mut Graph, op: ReduceOp, mut value: Id, from: i64, to: i64) -> Id {
        let mut distance = from;
        while distance < to {
            let shuffle = Definition::Shuffle(value, distance);
            let other = self.define(g, shuffle, g.ty(value), g.range(value));
            value = combine(g, op, value, other);
            distance *= 2;
        }
        value
    }

    /// Combines the totals of a team's warps through shared memory.
    fn across_warps(&mut self, g: &mut Graph, team: Team, op: ReduceOp, value: Id) -> Id {
        let Teams { lanes, abreast, .. } = team.shape;
        let (ty, range) = (g.ty(value), g.range(value));
        let dtype = match ty {
            Type::Real => g.precision(),
            _ if range.within(Interval::of(DType::I32)) => DType::I32,
            _ => DType::I64,
        };
        let warps = lanes * abreast / WARP;
        let space = self.new_shared(dtype, g.extent(team.thread) / WARP * abreast);
        let thread = g.var(team.thread);
        let (warp, in_warp) = (g.div_by(thread, WARP), g.mod_by(thread, WARP));
        let slot = g.linear(&[(warp, abreast), (in_warp, 1)], 0);
        let writes = g.below(in_warp, abreast);
        let place = Place::new(g, space, slot, writes);
        let written = Vec::from_iter(self.write(g, place, value));
        let barrier = self.effect(g, Definition::Barrier(written));

        let first_warp = g.div_by(thread, lanes * abreast);
        let first = g.scale(first_warp, warps * abreast);
        let per_read = (warps * abreast).min(WARP);
        let own = g.mod_by(thread, per_read);
        let always = g.bool(true);
        let mut total = None;
        for start in (0..warps * abreast).step_by(WARP as usize) {
            let slot = g.linear(&[(first, 1), (own, 1)], start);
            let read = Definition::Read(Place::new(g, space, slot, always), Some(barrier));
            let part = self.define(g, read, ty, range);
            total = Some(total.map_or(part, |total| combine(g, op, total, part)));
        }
        self.butterfly(g, op, total.unwrap_or(value), abreast, per_read)
    }
}
