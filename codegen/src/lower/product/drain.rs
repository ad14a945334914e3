//! From a block's sums to the output. They pass through shared memory, in lines that run the way the
//! output does.

use super::block::Block;
use crate::ir::{Graph, Id, Interval, RealOp, Type};
use crate::kernel::{Lines, Place, Registers, SharedTile, Space, Statement};
use crate::lower::builder::{Builder, Carried};
use crate::lower::matrix::Multipliers;
use crate::schedule::product::Tile;

/// Results are stored this many at a time, where they lie together.
const STORE_WIDTH: i64 = 4;
/// So many of a thread's stores overlap.
const STORES_AT_ONCE: i64 = 4;

impl Block<'_> {
    /// The sums take the place of the factors' `stages`.
    pub(super) fn drain(
        &self,
        b: &mut Builder,
        multipliers: Multipliers,
        sums: &Registers,
        stages: Space,
    ) {
        let (blocking, tile) = (&self.tiles.blocking, &self.tiles.blocking.tile);
        let outlets = &self.tiles.company.outlets;
        let address = |outlet| self.tiles.address(&mut b.g, b.memory, outlet);
        let addresses = Vec::from_iter(outlets.iter().map(address));
        let orders = blocking.operands.each_ref().map(|operand| &operand.outer);
        let paces = orders.map(|order| addresses[0].pace(&b.g, order));
        let along = usize::from(paces[1] <= paces[0]);
        let in_runs =
            (addresses.iter()).all(|each| each.runs_along(&b.g, orders[along], STORE_WIDTH));
        let lines = Lines::padded(tile.total(), tile.size, along, Tile::SUM_PADDING);
        let staged = SharedTile {
            space: b.shared_over(stages, lines.dtype, tile.slices() * lines.len()),
            start: b.g.int(0),
            lines,
        };
        let start = b.g.scale(multipliers.slice, lines.len());
        multipliers.store(b, sums, &SharedTile { start, ..staged });
        if let Some(term) = self.tiles.product.exact_term {
            self.redo_spoilt(b, multipliers, sums, &staged, term);
        }
        b.push(Statement::Barrier);

        let width = if in_runs { STORE_WIDTH } else { 1 };
        let size = blocking.part().size;
        for_each_run(b, size, along, width, |b, first| {
            let places: Vec<[Id; 2]> = (0..width)
                .map(|offset| {
                    let mut place = first;
                    place[along] = b.g.offset(place[along], offset);
                    place
                })
                .collect();
            // A twin's sums lie beyond the first product's.
            let parts = self.tiles.company.sums().len();
            let mut elements = Vec::new();
            for (place, part) in places
                .iter()
                .flat_map(|at| (0..parts).map(move |n| (at, n)))
            {
                let shift = |axis: usize| part as i64 * (tile.size[axis] - size[axis]);
                let place = [0, 1].map(|axis| b.g.offset(place[axis], shift(axis)));
                elements.push(staged.element(&mut b.g, place));
            }
            let read = |b: &mut Builder, slice: i64| {
                let elements =
                    Vec::from_iter(elements.iter().map(|at| at.shifted(slice * lines.len())));
                b.read(&elements, Type::of(lines.dtype), Interval::of(lines.dtype))
            };
            let mut sums = read(b, 0);
            for slice in 1..tile.slices() {
                for (sum, more) in sums.iter_mut().zip(read(b, slice)) {
                    *sum = b.g.real_op(RealOp::Add, *sum, more);
                }
            }
            let mut results = Vec::new();
            for (outlet, address) in outlets.iter().zip(&addresses) {
                let to = self.destination(b, address, first);
                for (offset, (&place, sums)) in (0..).zip(places.iter().zip(sums.chunks(parts))) {
                    results.push((to.shifted(offset), self.result(b, outlet, place, sums)));
                }
            }
            b.write(&results);
        });
    }

    /// A NaN may be infinity times a zero that stands for no term. A thread that holds any takes
    /// those sums again, with `term` as it was declared.
    fn redo_spoilt(
        &self,
        b: &mut Builder,
        multipliers: Multipliers,
        sums: &Registers,
        staged: &SharedTile,
        term: Id,
    ) {
        let count_if = |g: &mut Graph, condition: Id, count: i64| {
            let count = g.int(count);
            g.guarded(condition, count)
        };
        let g = &mut b.g;
        let spoilt: Vec<Id> = sums.values.iter().map(|&sum| g.is_nan(sum)).collect();
        let is_any_spoilt = g.any(spoilt);
        let registers = count_if(g, is_any_spoilt, sums.spread.len());
        b.each(registers, 1, |b, register| {
            let place = multipliers.place(b, &sums.spread, register);
            let element = staged.element(&mut b.g, place);
            let sum = b.read(&[element], Type::Real, Interval::FULL)[0];
            let (is_spoilt, zero) = (b.g.is_nan(sum), b.g.real(0.0));
            let steps = self.count(&mut b.g);
            let (steps, depth) = (
                b.g.guarded(is_spoilt, steps),
                self.tiles.blocking.tile.depth,
            );
            let exact = b.fold(steps, 1, &[Carried::real(zero)], |b, step, so_far| {
                // A true NaN ends the work.
                let is_nan = b.g.is_nan(so_far[0]);
                let is_number = b.g.not(is_nan);
                let terms = count_if(&mut b.g, is_number, depth);
                b.fold(terms, 1, &[Carried::real(so_far[0])], |b, at, so_far| {
                    b.walks(at);
                    let at =
                        b.g.linear(&[(self.steps[0], depth), (step, depth), (at, 1)], 0);
                    let term = self.term(&mut b.g, term, place, at);
                    let term = b.lowered(term);
                    vec![b.g.real_op(RealOp::Add, so_far[0], term)]
                })
            });
            let guard = is_spoilt;
            b.write(&[(Place { guard, ..element }, exact[0])]);
        });
    }

    /// The `term` at a place in the tile and a position in the sum; zero where either is padding.
    fn term(&self, g: &mut Graph, term: Id, place: [Id; 2], at: Id) -> Id {
        let summed = &self.tiles.blocking.summed;
        let (pairs, in_sum) = (summed.at(g, at), summed.holds(g, at));
        let (term, position) = (g.substitute(term, &pairs), self.position(g, place));
        let (mut here, in_tile) = self.at(g, position);
        let (real, term) = (g.and(in_sum, in_tile), here.apply(g, term));
        g.guarded(real, term)
    }
}

/// Shares out the runs of `width` in a tile, and gives `visit` the first place of each of this
/// thread's. A thread keeps its place along the lines, so that half of its index math is done once.
fn for_each_run(
    b: &mut Builder,
    size: [i64; 2],
    along: usize,
    width: i64,
    visit: impl FnOnce(&mut Builder, [Id; 2]),
) {
    let (threads, runs) = (b.threads(), size[along] / width);
    let at_once = (threads / runs).max(1);
    // How often `first`, `first + step`, … is below `end`.
    let turns = |g: &mut Graph, first: Id, step: i64, end: i64| {
        let room = g.linear(&[(first, -1)], end + step - 1);
        g.div_by(room, step)
    };
    let workers = b.g.int(at_once * runs);
    b.within(b.thread, workers, |b, thread| {
        let (first_line, first_run) = (b.g.div_by(thread, runs), b.g.mod_by(thread, runs));
        let count = turns(&mut b.g, first_run, threads, runs);
        b.each(count, 1, |b, turn| {
            let run =
                b.g.linear(&[(first_run, width), (turn, threads * width)], 0);
            let count = turns(&mut b.g, first_line, at_once, size[1 - along]);
            b.each(count, STORES_AT_ONCE, |b, turn| {
                let mut place = [b.g.linear(&[(first_line, 1), (turn, at_once)], 0); 2];
                place[along] = run;
                visit(b, place);
            });
        });
    });
}
