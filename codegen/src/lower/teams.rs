//! Kernels in which a team of threads shares the reductions and elements of each row.

use super::points::{Lanes, Point, Tiling, bind};
use super::reduce::State;
use super::{Definition, Lowering};
use crate::DType;
use crate::ir::{Fold, Graph, Id, IntOp, Interval, Type, Var, ceil_div, gcd};
use crate::kernel::{Place, Statement};
use crate::schedule::form::{Axis, Loops, Teams};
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
            this.stepping = g.free_vars(step).first().copied();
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
        if let Some(effects) = self.by_pieces(g, team, sink, valid) {
            return effects;
        }
        let mut effects = Vec::new();
        for leg in self.walk(g, team.shape, &sink.within, &[sink.value]) {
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

    /// Lanes of a warp fold each piece together. Each has the terms that a walk of the whole row gives it.
    fn by_pieces(&mut self, g: &mut Graph, team: Team, sink: &Sink, valid: Id) -> Option<Vec<Id>> {
        let fold = sink.as_pieces(g)?.clone();
        let (piece, width) = (fold.over[0].0, team.shape.tile[1]);
        let span = g.extent(piece) / width;
        let fits = team.shape.abreast == 1
            && self.group.serial.is_none()
            && span * width == g.extent(piece)
            && gcd(team.shape.lanes, WARP) % span == 0;
        fits.then_some(())?;
        let (extents, tile) = (vec![g.points(&sink.within) * span], vec![1]);
        let mut visit = |this: &mut Self, g: &mut Graph, point: &Point| {
            let (number, lane) = (
                g.div_by(point.coordinates[0], span),
                g.mod_by(point.coordinates[0], span),
            );
            let bindings = bind(g, &[Axis::new(&sink.within, 1)], &[number]);
            Vec::from_iter(this.at(&bindings, |this| {
                let (mut own, always) = (this.first_state(g, &fold), g.bool(true));
                for term in 0..width {
                    let point = [(piece, g.linear(&[(lane, width)], term))];
                    own = this.at(&point, |this| this.step(g, &fold, own, always));
                }
                let total = this.butterfly(g, team, &fold, own, span)[0];
                let conditions = [
                    valid,
                    point.valid,
                    g.equals(lane, 0),
                    this.value(g, sink.guard),
                ];
                let guard = g.all(conditions);
                this.deliver(g, sink, guard, total)
            }))
        };
        Some(self.for_each_shared(g, team.lanes, &Tiling { extents, tile }, &mut visit))
    }

    pub(super) fn fold_by_team(&mut self, g: &mut Graph, fold: &Fold) -> State {
        let team = self.team.expect("a group by teams has a schedule of teams");
        let mut own = self.first_state(g, fold);
        // Its loop stands outside those that ask for it, and may be one with its neighbours there.
        let steps = (self.group.serial).is_some_and(|step| g.body_mentions(fold, step));
        let depth = self.depth;
        self.depth = if steps { depth } else { 0 };
        for leg in self.walk(g, team.shape, &fold.vars(), &fold.body) {
            own = self.fold_share(g, team.lanes, &leg, fold, own);
        }
        self.depth = depth;
        let Teams { lanes, abreast, .. } = team.shape;
        let in_warp = self.butterfly(g, team, fold, own, (lanes * abreast).min(WARP));
        if lanes * abreast <= WARP || lanes == 1 {
            return in_warp;
        }
        self.across_warps(g, team, fold, &in_warp)
    }

    /// Combines the states of a team's lanes among `span` threads, which all end with the same bits.
    fn butterfly(
        &mut self,
        g: &mut Graph,
        team: Team,
        fold: &Fold,
        mut state: State,
        span: i64,
    ) -> State {
        let mut distance = team.shape.abreast;
        while distance < span {
            let shuffled = |&value: &Id| {
                let shuffle = Definition::Shuffle(value, distance);
                self.define(g, shuffle, g.ty(value), g.range(value))
            };
            let mut other: State = state.iter().map(shuffled).collect();
            // A written rule may commute only up to rounding, so both lanes take one order.
            if fold.written().is_some() {
                let thread = g.var(team.thread);
                let in_pair = g.mod_by(thread, 2 * distance);
                let is_first = g.below(in_pair, distance);
                let first = g.select_state(is_first, &state, &other);
                (other, state) = (g.select_state(is_first, &other, &state), first);
            }
            state = g.combine(fold, &state, &other);
            distance *= 2;
        }
        state
    }

    /// Combines the states of a team's warps through shared memory, in an array for each component.
    fn across_warps(&mut self, g: &mut Graph, team: Team, fold: &Fold, state: &[Id]) -> State {
        let Teams { lanes, abreast, .. } = team.shape;
        let warps = lanes * abreast / WARP;
        let thread = g.var(team.thread);
        let (warp, in_warp) = (g.div_by(thread, WARP), g.mod_by(thread, WARP));
        let slot = g.linear(&[(warp, abreast), (in_warp, 1)], 0);
        let writes = g.below(in_warp, abreast);
        let (mut spaces, mut written) = (Vec::new(), Vec::new());
        for &value in state {
            let dtype = match g.ty(value) {
                Type::Real => g.precision(),
                _ if g.range(value).within(Interval::of(DType::I32)) => DType::I32,
                _ => DType::I64,
            };
            let space = self.new_shared(dtype, g.extent(team.thread) / WARP * abreast);
            let place = Place::new(g, space, slot, writes);
            written.extend(self.write(g, place, value));
            spaces.push(space);
        }
        let barrier = self.effect(g, Definition::Barrier(written));

        let first_warp = g.div_by(thread, lanes * abreast);
        let first = g.scale(first_warp, warps * abreast);
        let per_read = ((warps * abreast) as u64)
            .next_power_of_two()
            .min(WARP as u64) as i64;
        let own = g.mod_by(thread, per_read);
        let mut total = State::new();
        for start in (0..warps * abreast).step_by(WARP as usize) {
            let slot = g.linear(&[(first, 1), (own, 1)], start);
            let exists = g.below(own, warps * abreast - start);
            let read = |(&space, &value): (_, &Id)| {
                let read = Definition::Read(Place::new(g, space, slot, exists), Some(barrier));
                let range = if g.as_bool(exists).is_some() {
                    g.range(value)
                } else {
                    g.range(value).union(Interval::point(0))
                };
                self.define(g, read, g.ty(value), range)
            };
            let (part, idle): (State, _) = (
                spaces.iter().zip(state).map(read).collect(),
                self.first_state(g, fold),
            );
            let part = g.select_state(exists, &part, &idle);
            total = match start {
                0 => part,
                _ => g.combine(fold, &total, &part),
            };
        }
        self.butterfly(g, team, fold, total, per_read)
    }
}
