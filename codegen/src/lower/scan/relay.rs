//! How a block learns what the earlier rounds of its row have done.
//!
//! A block waits only for blocks with lower numbers, which the GPU starts first.

use super::team::select;
use super::{Values, Walker, holding};
use crate::ir::{Comparison, Id, IntOp, Interval};
use crate::kernel::{Place, Statement};
use crate::lower::builder::Builder;
use crate::schedule::scan::Relay;
use crate::target::WARP;
use crate::transform::scan::Summary;

impl Walker<'_> {
    /// The state that those rounds leave from the `first`. Posts the summary of this one, `own`.
    pub(super) fn after_earlier_rounds(
        &self,
        b: &mut Builder,
        relay: &Relay,
        round: Id,
        first: &Values,
        mut own: Values,
    ) -> Values {
        let identity = |summary: &Summary| {
            let identity = summary.identity(&mut b.g);
            b.at(&self.row, &identity)
        };
        let identity = Values::from_iter(self.summaries.iter().map(identity));
        let mut posts = b.g.equals(b.thread, 0);
        self.post(b, relay, (0, round), &own, posts);

        // Each of the first warps sums up the earlier entries of one level.
        let level = b.g.with_constant(IntOp::Min, self.warp, relay.levels - 1);
        let shift = b.g.scale(level, WARP.ilog2().into());
        let entry = b.g.int_op(IntOp::Shr, round, shift);
        let (upper, digit) = (b.g.div_by(entry, WARP), b.g.mod_by(entry, WARP));
        let theirs = b.g.linear(&[(upper, WARP), (self.lane, 1)], 0);
        let conditions = [
            b.g.compare(Comparison::Less, self.lane, digit),
            b.g.below(self.warp, relay.levels),
        ];
        let (is_wanted, mut found) = (b.g.all(conditions), own.clone());
        for (at, value) in found.iter_mut().flatten().enumerate() {
            let place = self.slot(b, relay, [level, theirs], at, is_wanted);
            *value = b.g.external(b.g.ty(*value), Interval::FULL);
            b.push(Statement::Collect(place, *value));
        }
        let found = select(b, is_wanted, &found, &identity);
        let [_, earlier] = self.within_warp(b, found);

        // The last round of an entry posts it. The second level's goes out before the barrier, or
        // each of its entries would wait for the one before.
        let (mut levels, mut entry) = (vec![earlier.clone()], round);
        for level in 1..relay.levels {
            let digit = b.g.mod_by(entry, WARP);
            let is_last = b.g.equals(digit, WARP - 1);
            (entry, posts) = (b.g.div_by(entry, WARP), b.g.and(posts, is_last));
            own = self.combine(b, &levels[level as usize - 1], &own);
            self.post(b, relay, (level, entry), &own, posts);
            if level == 1 {
                levels = self.of_first_warps(b, relay.levels, &earlier);
            }
        }
        let state = (levels.iter().rev()).fold(first.clone(), |state, earlier| {
            self.apply(b, &state, earlier)
        });
        let is_first_round = b.g.equals(round, 0);
        select(b, is_first_round, first, &state)
    }

    fn post(
        &self,
        b: &mut Builder,
        relay: &Relay,
        (level, entry): (i64, Id),
        summary: &Values,
        guard: Id,
    ) {
        let level = b.g.int(level);
        for (at, value) in summary.concat().into_iter().enumerate() {
            let place = self.slot(b, relay, [level, entry], at, guard);
            b.push(Statement::Post(place, value));
        }
    }

    fn slot(
        &self,
        b: &mut Builder,
        relay: &Relay,
        [level, entry]: [Id; 2],
        value: usize,
        guard: Id,
    ) -> Place {
        let [value, word] = [value as i64, 0].map(|at| b.g.int(at));
        b.element(
            relay.board,
            &[self.number, level, entry, value, word],
            guard,
        )
    }

    /// The `values` that each of the first `count` warps holds.
    fn of_first_warps(&self, b: &mut Builder, count: i64, values: &Values) -> Vec<Values> {
        let conditions = [b.g.equals(self.lane, 0), b.g.below(self.warp, count)];
        let (writes, always, zero) = (b.g.all(conditions), b.g.bool(true), b.g.int(0));
        let mut arrays = Vec::new();
        for value in values.concat() {
            let array = b.shared(holding(&b.g, value), count);
            let place = Place::new(&mut b.g, array, self.warp, writes);
            b.write(&[(place, value)]);
            arrays.push(Place::new(&mut b.g, array, zero, always));
        }
        b.push(Statement::Barrier);
        let of_warp = |warp: i64| {
            let mut values = values.clone();
            for (value, array) in values.iter_mut().flatten().zip(&arrays) {
                *value = b.read(&[array.shifted(warp)], b.g.ty(*value), Interval::FULL)[0];
            }
            values
        };
        (0..count).map(of_warp).collect()
    }
}
