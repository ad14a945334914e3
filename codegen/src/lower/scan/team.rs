//! A round of a team. Each lane summarises its runs of steps, the team combines those summaries in
//! order, and the lane then takes the steps themselves from the state that those before it leave.

use super::{Values, Walker};
use crate::ir::{Comparison, Id, Interval};
use crate::kernel::{Place, Space, Statement};
use crate::lower::builder::Builder;
use crate::target::WARP;

impl Walker<'_> {
    /// `runs` holds the positions of each of the lane's runs.
    pub(super) fn round_of_team(
        &self,
        b: &mut Builder,
        round: Id,
        runs: &[Vec<Id>],
        state: Values,
        writes: &mut Vec<(Place, Id)>,
    ) -> Values {
        let own = Vec::from_iter(runs.iter().map(|run| self.summary_of(b, run)));
        // All reads of the round are issued before the first exchange.
        b.compute(&own.concat().concat());
        let prefixes = Vec::from_iter(own.into_iter().map(|own| self.within_warp(b, own)));
        let (mut reached, mut left) = (state.clone(), None);
        if self.scanning.lanes > WARP {
            let totals = prefixes.iter().map(|[_, total]| total.clone());
            let total = totals
                .reduce(|a, c| self.combine(b, &a, &c))
                .unwrap_or_default();
            let [before, after] = self.across_warps(b, round, state, &total);
            (reached, left) = (before, Some(after));
        }
        for (run, [earlier, total]) in runs.iter().zip(&prefixes) {
            let (moved, is_first) = (self.apply(b, &reached, earlier), b.g.equals(self.lane, 0));
            let start = select(b, is_first, &reached, &moved);
            self.take(b, run, start, writes);
            reached = self.apply(b, &reached, total);
        }
        left.unwrap_or(reached)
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

    pub(super) fn combine(&self, b: &mut Builder, earlier: &Values, later: &Values) -> Values {
        let each = self.summaries.iter().zip(earlier).zip(later);
        each.map(|((summary, a), c)| summary.combine(&mut b.g, a, c))
            .collect()
    }

    pub(super) fn apply(&self, b: &mut Builder, state: &Values, run: &Values) -> Values {
        let each = self.summaries.iter().zip(state).zip(run);
        each.map(|((summary, state), run)| summary.apply(&mut b.g, state, run))
            .collect()
    }

    /// The summary of the lanes before this one, unless it is the first, and that of all in the warp.
    pub(super) fn within_warp(&self, b: &mut Builder, mut so_far: Values) -> [Values; 2] {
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
        let of_warp = |warp: usize| {
            let of_strand = |values: &Values| values.iter().map(|each| each[warp]).collect();
            Values::from_iter(all.iter().map(of_strand))
        };
        let totals = Vec::from_iter((0..warps as usize).map(of_warp));
        if let Some(relay) = &self.scanning.relay {
            let whole = totals
                .iter()
                .cloned()
                .reduce(|a, c| self.combine(b, &a, &c));
            state = self.after_earlier_rounds(b, relay, round, &state, whole.unwrap_or_default());
        }
        let mut before = state.clone();
        for (warp, total) in (0..).zip(&totals) {
            state = self.apply(b, &state, total);
            let number = b.g.int(warp);
            let is_earlier = b.g.compare(Comparison::Less, number, self.warp);
            before = select(b, is_earlier, &state, &before);
        }
        [before, state]
    }
}

pub(super) fn select(b: &mut Builder, condition: Id, then: &Values, otherwise: &Values) -> Values {
    let each = then.iter().zip(otherwise);
    each.map(|(then, otherwise)| b.g.select_state(condition, then, otherwise))
        .collect()
}
