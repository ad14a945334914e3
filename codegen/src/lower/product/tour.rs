//! The tiles that a persistent block takes, one after another.

use super::block::Block;
use crate::ir::{Graph, Id, IntOp, ceil_div};
use crate::lower::builder::{Builder, Carried};
use crate::schedule::product::{Order, Stream, Tiles};

/// The tiles that run at once lie in a band of the smaller factor, which stays in the L2 cache while
/// the larger goes by. A band this wide makes them about a square, which reads the least.
const NARROWEST_BAND: i64 = 2048;
/// A band is wider if it then has no more bytes than this.
const CACHED_BAND_BYTES: i64 = 16 << 20;

/// An *item* is one tile for each peer. All counts are those of the launch's lengths.
pub struct Tour<'a> {
    tiles: &'a Tiles,
    stream: Stream,
    /// This block's place among its peers.
    pub rank: Id,
    batches: Id,
    /// The items along the rows and along the columns.
    counts: [Id; 2],
    steps: Id,
}

/// How many runs of `unit` cover the positions of `order` at which `condition` can hold.
fn runs(g: &mut Graph, order: &Order, condition: Id, unit: i64) -> Id {
    let mut size = g.int(order.size());
    if let Some(&(slowest, room)) = order.0.first()
        && let Some(count) = g.limit(condition, slowest, &|_| false)
    {
        let count = g.with_constant(IntOp::Max, count, 1);
        size = g.scale(count, order.size() / room);
    }
    let raised = g.offset(size, unit - 1);
    g.div_by(raised, unit)
}

impl<'a> Tour<'a> {
    pub fn new(b: &mut Builder, tiles: &'a Tiles, stream: Stream) -> Self {
        b.walks(b.block);
        let (g, blocking, product) = (&mut b.g, &tiles.blocking, &tiles.product);
        // A rider has lengths of its own.
        let stored = match tiles.rider {
            None => product.output(g, b.memory).guard,
            Some(_) => g.bool(true),
        };
        let counts = [0, 1].map(|side| {
            let unit = blocking.part().size[side] * blocking.tile.peers_along(side);
            runs(g, &blocking.operands[side].outer, stored, unit)
        });
        let batch = Order::of(g, &product.batch);
        let [left, right] = product.factors.map(|factor| {
            let is_term = g.as_guarded(factor).0;
            runs(g, &blocking.summed, is_term, blocking.tile.depth)
        });
        Tour {
            tiles,
            stream,
            rank: g.mod_by(b.block, stream.peers),
            batches: runs(g, &batch, stored, 1),
            counts,
            steps: g.int_op(IntOp::Max, left, right),
        }
    }

    /// Carries one value through the block's tiles.
    pub fn run(
        &self,
        b: &mut Builder,
        carried: Carried,
        visit: impl FnOnce(&mut Builder, &Block, Id) -> Id,
    ) -> Id {
        let g = &mut b.g;
        let teams = (g.range(b.block).high + 1) / self.stream.peers;
        let (first, splits) = (
            g.div_by(b.block, self.stream.peers),
            g.int(self.tiles.blocking.splits),
        );
        let in_matrix = g.mul(self.counts[0], self.counts[1]);
        let items = g.product(&[self.batches, splits, in_matrix]);
        let room = g.linear(&[(items, 1), (first, -1)], teams - 1);
        let (count, last) = (g.div_by(room, teams), g.offset(items, -1));
        b.fold(count, 1, &[carried], |b, round, state| {
            b.walks(round);
            let g = &mut b.g;
            let item = g.linear(&[(round, teams), (first, 1)], 0);
            let item = g.int_op(IntOp::Min, item, last);
            let parts = g.unflatten_by(item, &[self.batches, splits, in_matrix]);
            let batch = within(g, parts[0], self.batches);
            let numbers = self.numbers(g, parts[2]);
            let steps = match Block::steps_of(g, self.tiles, batch, &[]) {
                Some(own) => {
                    let own = b.lowered(own);
                    b.g.int_op(IntOp::Min, own, self.steps)
                }
                None => self.steps,
            };
            let block = Block::at_tile(&mut b.g, self.tiles, [parts[1], batch], numbers, steps);
            vec![visit(b, &block, state[0])]
        })[0]
    }

    /// This block's tile of the rows and of the columns, in one item of a matrix.
    fn numbers(&self, g: &mut Graph, item: Id) -> [Id; 2] {
        let (blocking, tile) = (&self.tiles.blocking, &self.tiles.blocking.tile);
        let sizes = [0, 1].map(|side| blocking.operands[side].outer.size() * blocking.parts[side]);
        let small = usize::from(sizes[1] < sizes[0]);
        let terms = ceil_div(blocking.summed.size(), blocking.splits);
        let cached = CACHED_BAND_BYTES / (terms * tile.matrix.element.size() as i64);
        let bands = ceil_div(sizes[small], cached.max(NARROWEST_BAND));
        let band = ceil_div(g.range(self.counts[small]).high, bands);

        let in_band = g.scale(self.counts[1 - small], band);
        let (number, rest) = match bands {
            1 => (g.int(0), item),
            _ => (
                g.int_op(IntOp::Div, item, in_band),
                g.int_op(IntOp::Mod, item, in_band),
            ),
        };
        // The last band may be narrower.
        let left = g.linear(&[(self.counts[small], 1), (number, -band)], 0);
        let width = g.clamp(left, 1, band);
        let across = g.int_op(IntOp::Mod, rest, width);
        let mut numbers = [g.int_op(IntOp::Div, rest, width); 2];
        numbers[small] = g.linear(&[(number, band), (across, 1)], 0);
        [0, 1].map(|side| {
            let (number, peers) = (
                within(g, numbers[side], self.counts[side]),
                tile.peers_along(side),
            );
            g.linear(&[(number, peers), (self.rank, i64::from(peers > 1))], 0)
        })
    }
}

/// `value`, which is below `count`, with the range that says so.
fn within(g: &mut Graph, value: Id, count: Id) -> Id {
    g.clamp(value, 0, g.range(count).high - 1)
}
