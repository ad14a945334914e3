//! From a block's sums to the output. They pass through shared memory, in lines that run the way the
//! output does.

use super::block::Block;
use crate::ir::{Graph, Id, Interval, RealOp, Type};
use crate::kernel::{Lines, Place, Registers, SharedTile, Space, Statement};
use crate::lower::builder::{Builder, Carried};
use crate::lower::matrix::Multipliers;
use crate::schedule::product::{Address, Tile};

/// Results are stored this many at a time, where they lie together.
const STORE_WIDTH: i64 = 4;
/// So many of a thread's stores overlap.
const STORES_AT_ONCE: i64 = 4;

impl Block<'_> {
    pub(super) fn drain(&self, b: &mut Builder, multipliers: Multipliers, sums: &Registers) {
        let (blocking, tile) = (&self.tiles.blocking, &self.tiles.blocking.tile);
        let output = self.tiles.product.output(&mut b.g, b.memory);
        let (along, in_runs) = if blocking.splits > 1 {
            let shape = &b.g.tensor(self.tiles.tensor).shape;
            (blocking.sides[1], shape[3] % STORE_WIDTH == 0)
        } else {
            let orders = blocking.operands.each_ref().map(|operand| &operand.outer);
            let along = usize::from(output.pace(&b.g, orders[1]) <= output.pace(&b.g, orders[0]));
            (along, output.runs_along(&b.g, orders[along], STORE_WIDTH))
        };
        let lines = Lines::padded(
            tile.matrix.accumulator(),
            tile.size,
            along,
            Tile::SUM_PADDING,
        );
        let staged = SharedTile {
            space: b.shared_anew(lines.dtype, lines.len()),
            start: b.g.int(0),
            lines,
        };
        multipliers.store(b, sums, &staged);
        if let Some(term) = self.tiles.product.exact_term {
            self.redo_spoilt(b, multipliers, sums, &staged, term);
        }
        b.push(Statement::Barrier);

        let width = if in_runs { STORE_WIDTH } else { 1 };
        for_each_run(b, &lines, width, |b, first| {
            let places: Vec<[Id; 2]> = (0..width)
                .map(|offset| {
                    let mut place = first;
                    place[along] = b.g.offset(place[along], offset);
                    place
                })
                .collect();
            let elements = Vec::from_iter(places.iter().map(|&at| staged.element(&mut b.g, at)));
            let sums = b.read(&elements, Type::Real, Interval::FULL);
            let [offset, valid] = self
                .destination(&mut b.g, &output, first)
                .map(|id| b.lowered(id));
            let to = Place::new(&mut b.g, Space::Global(self.tiles.tensor), offset, valid);
            let result = |(offset, (place, sum)): (i64, ([Id; 2], Id))| {
                let value = self.result(&mut b.g, place, sum);
                (to.shifted(offset), b.lowered(value))
            };
            let results = Vec::from_iter((0..).zip(places.into_iter().zip(sums)).map(result));
            b.write(&results);
        });
    }

    /// The offset of the result at a place in the tile, and whether there is one. Partial sums are
    /// dense: by split, batch, and the product's rows and columns.
    fn destination(&self, g: &mut Graph, output: &Address, place: [Id; 2]) -> [Id; 2] {
        let (blocking, position) = (&self.tiles.blocking, self.position(g, place));
        if blocking.splits == 1 {
            let (mut here, real) = self.at(g, position);
            let inside = here.apply(g, output.guard);
            return [here.apply(g, output.offset), g.and(real, inside)];
        }
        let batch = g.flatten_vars(&self.tiles.product.batch);
        let [rows, columns] = blocking.sides.map(|side| position[side]);
        let index = [self.split, g.substitute(batch, &self.batch), rows, columns];
        let shape = g.tensor(self.tiles.tensor).shape.clone();
        [
            g.flatten(&index, &shape),
            g.in_bounds(self.tiles.tensor, &index),
        ]
    }

    /// The epilogue, unless a second pass applies it.
    fn result(&self, g: &mut Graph, place: [Id; 2], sum: Id) -> Id {
        if self.tiles.blocking.splits > 1 {
            return sum;
        }
        let (product, position) = (&self.tiles.product, self.position(g, place));
        let value = product.value_of(g, sum);
        self.at(g, position).0.apply(g, value)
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
            let steps = b.g.sub(self.steps[1], self.steps[0]);
            let (steps, depth) = (
                b.g.guarded(is_spoilt, steps),
                self.tiles.blocking.tile.depth(),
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
    lines: &Lines,
    width: i64,
    visit: impl FnOnce(&mut Builder, [Id; 2]),
) {
    let (threads, runs) = (b.threads(), lines.length / width);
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
            let along =
                b.g.linear(&[(first_run, width), (turn, threads * width)], 0);
            let count = turns(&mut b.g, first_line, at_once, lines.size[1 - lines.along]);
            b.each(count, STORES_AT_ONCE, |b, turn| {
                let mut place = [b.g.linear(&[(first_line, 1), (turn, at_once)], 0); 2];
                place[lines.along] = along;
                visit(b, place);
            });
        });
    });
}
