//! Filling a factor's tile in shared memory for one step of the sum.

use super::block::Block;
use crate::ir::{Graph, Id, IntOp, ceil_div};
use crate::kernel::{Place, SharedTile, Space};
use crate::lower::builder::Builder;
use crate::lower::pipeline::copy;
use crate::schedule::product::{Address, Route};
use crate::target::Target;

impl Block<'_> {
    /// Threads take runs of a line side by side, and as many lines at a time as that leaves room for.
    pub(super) fn fill(
        &self,
        b: &mut Builder,
        [side, part]: [usize; 2],
        step: Id,
        to: &SharedTile,
        target: Target,
    ) {
        let blocking = &self.tiles.blocking;
        let (operand, depth) = (&blocking.operands[side], blocking.tile.depth);
        let width = match operand.route {
            Route::Computed | Route::Gathered => 1,
            _ => to.lines.chunk(),
        };
        let (lines, runs) = (
            blocking.part().size[side].min(to.lines.size[0]),
            depth / width,
        );
        let (threads, rounds) = (b.threads(), ceil_div(lines * runs, b.threads()));
        let count = b.g.int(rounds);
        b.each(count, rounds, |b, round| {
            let g = &mut b.g;
            let number = g.linear(&[(round, threads), (b.thread, 1)], 0);
            let (line, run) = (g.div_by(number, runs), g.mod_by(number, runs));
            let (widths, runs_at) = if operand.along_depth {
                ([1, width], [line, run])
            } else {
                let (panel, term) = (g.div_by(line, depth), g.mod_by(line, depth));
                ([width, 1], [g.linear(&[(panel, runs), (run, 1)], 0), term])
            };
            let place = [0, 1].map(|axis| g.scale(runs_at[axis], widths[axis]));
            let exists = g.below(line, lines);
            let row = g.offset(place[0], part as i64 * lines);
            let to = to.element_if(g, [row, place[1]], exists);

            // Rows past the end repeat the last one: their sums are never stored.
            let outer = self.run(g, side, widths[0], runs_at[0]);
            let outer = g.with_constant(IntOp::Min, outer, (operand.outer.size() - 1) / widths[0]);
            let first = [
                g.scale(outer, widths[0]),
                g.linear(&[(step, depth), (place[1], 1)], 0),
            ];
            let (factor, real) = self.factor(g, [side, part], first);
            match Address::of(g, b.memory, factor).filter(|_| operand.route != Route::Computed) {
                Some(address) => {
                    let valid = b.g.and(address.valid, real);
                    let [offset, valid] = [address.offset, valid].map(|id| b.lowered(id));
                    let from = Place::new(&mut b.g, Space::Global(address.tensor), offset, valid);
                    copy(b, [from, to], width, blocking.rereads(side), target);
                }
                None => {
                    let element = |offset: i64| {
                        let (mut position, along) = (first, usize::from(operand.along_depth));
                        position[along] = b.g.offset(position[along], offset);
                        let (factor, real) = self.factor(&mut b.g, [side, part], position);
                        let value = b.g.guarded(real, factor);
                        (to.shifted(offset), b.lowered(value))
                    };
                    let elements: Vec<(Place, Id)> = (0..width).map(element).collect();
                    b.write(&elements);
                }
            }
        });
    }

    /// The factor at a row or column and a term, and whether there is such a term.
    fn factor(&self, g: &mut Graph, [side, part]: [usize; 2], [outer, term]: [Id; 2]) -> (Id, Id) {
        let blocking = &self.tiles.blocking;
        let pairs = [
            self.batch.clone(),
            blocking.operands[side].outer.at(g, outer),
            blocking.summed.at(g, term),
        ];
        let factor = g.substitute(self.tiles.factors[side][part], &pairs.concat());
        (factor, blocking.summed.holds(g, term))
    }
}
