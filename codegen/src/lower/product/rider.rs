//! Summing one factor of a streamed product over its terms, by warps that would else be idle.

use super::Stages;
use super::block::Block;
use crate::ir::{Id, Interval, RealOp, Type};
use crate::kernel::{SharedTile, Statement};
use crate::lower::builder::{Builder, Carried};
use crate::lower::ring::Ring;
use crate::schedule::product::Riding;

pub const THREADS: i64 = Riding::ROWS_AT_ONCE;

impl Block<'_> {
    /// Gives the turn after the tile's steps. Of the tiles that read the same rows, the first sums them.
    pub(super) fn ride(
        &self,
        b: &mut Builder,
        rider: &Riding,
        stages: &Stages,
        ring: &Ring,
        turn: Id,
    ) -> Id {
        let (blocking, side, g) = (&self.tiles.blocking, rider.side, &mut b.g);
        let (each, thread) = (
            blocking.tile.size[side] / THREADS,
            g.mod_by(b.thread, THREADS),
        );
        // A thread reads whole vectors along the terms, or else neighbouring rows together.
        let row = |number: i64| match blocking.operands[side].along_depth {
            true => g.offset(thread, number * THREADS),
            false => g.linear(&[(thread, each)], number),
        };
        let rows = Vec::from_iter((0..each).map(row));
        let (first, once) = (g.int(0), g.int(1));
        let other = self.run(g, 1 - side, 1, first);
        let is_first = g.equals(other, 0);
        let (times, steps) = (g.guarded(is_first, once), self.count(g));
        let zeros = vec![Carried::real(g.real(0.0)); rows.len()];

        let carried = [vec![ring.carried(turn)], zeros].concat();
        let state = b.fold(steps, 1, &carried, |b, index, state| {
            b.walks(index);
            let stage = ring.await_full(b, state[0]);
            let tile = stages.at(b, stage)[side];
            let so_far = Vec::from_iter(state[1..].iter().map(|&sum| Carried::real(sum)));
            let sums = b.fold(times, 1, &so_far, |b, _, so_far| {
                let sums = so_far.into_iter().zip(sums_of_step(b, &tile, &rows));
                sums.map(|(old, new)| b.g.real_op(RealOp::Add, old, new))
                    .collect()
            });
            b.compute(&sums);
            b.push(Statement::WarpBarrier);
            ring.free(b, state[0]);
            [vec![ring.next(b, state[0])], sums].concat()
        });

        let address = self.tiles.address(&mut b.g, b.memory, &rider.outlet);
        let write = |(&row, &sum): (&Id, &Id)| {
            let mut place = [first; 2];
            place[side] = row;
            let mut to = self.destination(b, &address, place);
            to.guard = b.g.and(to.guard, is_first);
            (to, sum)
        };
        let writes = Vec::from_iter(rows.iter().zip(&state[1..]).map(write));
        b.write(&writes);
        state[0]
    }
}

fn sums_of_step(b: &mut Builder, tile: &SharedTile, rows: &[Id]) -> Vec<Id> {
    let chunk = tile.lines.chunk();
    let zeros = vec![Carried::real(b.g.real(0.0)); rows.len()];
    let chunks = b.g.int(tile.lines.size[1] / chunk);
    b.fold(chunks, 2, &zeros, |b, number, mut sums| {
        let mut places = Vec::new();
        for offset in 0..chunk {
            let term = b.g.linear(&[(number, chunk)], offset);
            places.extend(rows.iter().map(|&row| tile.element(&mut b.g, [row, term])));
        }
        for (at, term) in b
            .read(&places, Type::Real, Interval::FULL)
            .into_iter()
            .enumerate()
        {
            let sum = &mut sums[at % rows.len()];
            *sum = b.g.real_op(RealOp::Add, *sum, term);
        }
        sums
    })
}
