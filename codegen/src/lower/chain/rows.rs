//! Which rows a block has, and which steps of the columns count for any of them.

use crate::ir::{Comparison, Graph, Id, IntOp, Var, ceil_div};
use crate::lower::builder::Builder;
use crate::lower::matrix::Multipliers;
use crate::schedule::chain::Pass;
use crate::schedule::product::Order;
use crate::target::WARP;

/// The values of the variables of a result, and whether there is such a result.
#[derive(Clone)]
pub struct Row {
    pub pairs: Vec<(Var, Id)>,
    pub exists: Id,
}

/// Those of one step.
#[derive(Clone)]
pub struct Columns {
    /// The values of the batch and of all column variables but the last, and the first value of that.
    pub pairs: Vec<(Var, Id)>,
    pub first: Id,
    pub is_unmasked: Id,
}

pub struct Rows {
    /// The values of the batch variables, of the split, and of the tile.
    pub batch: Vec<(Var, Id)>,
    order: Order,
    first: Id,
    /// This thread's.
    pub own: Vec<Row>,
    pub own_spans: Vec<[Id; 2]>,
    /// The columns that count for some row, and those that count for all.
    pub some: [Id; 2],
    pub all: [Id; 2],
    /// The first step of a span among all steps of the last column variable, and how many it has.
    first_step: Id,
    in_span: Id,
    pub steps: [Id; 2],
}

impl Rows {
    pub fn new(b: &mut Builder, pass: &Pass, multipliers: Multipliers) -> Rows {
        b.walks(b.block);
        let (g, chain, shape) = (&mut b.g, &pass.chain, &pass.shape);
        let (order, batch) = (Order::of(g, &chain.rows), Order::of(g, &chain.batch));
        let tiles = ceil_div(order.size(), shape.rows);
        // Neighbouring blocks share their columns, unless the order of their lengths matters more.
        let (matrix, mut tile, split) = if shape.is_longest_first {
            let parts = g.unflatten(b.block, &[tiles, batch.size(), shape.splits]);
            (parts[1], parts[0], parts[2])
        } else {
            let parts = g.unflatten(b.block, &[batch.size(), shape.splits, tiles]);
            (parts[0], parts[2], parts[1])
        };
        if shape.is_reversed {
            tile = g.linear(&[(tile, -1)], tiles - 1);
        }
        let mut batch = batch.at(g, matrix);
        batch.extend(pass.split.map(|var| (var, split)));
        batch.extend(pass.visits.map(|visits| (visits.tile, tile)));
        let zero = g.int(0);
        let mut rows = Rows {
            batch,
            order,
            first: g.scale(tile, shape.rows),
            own: Vec::new(),
            own_spans: Vec::new(),
            some: [zero; 2],
            all: [zero; 2],
            first_step: zero,
            in_span: zero,
            steps: [zero; 2],
        };
        for register in [0, 2].map(|register| b.g.int(register)) {
            let [place, _] = multipliers.place(b, &super::spread(shape, shape.columns), register);
            let row = rows.at(&mut b.g, place);
            rows.own_spans.push(span(b, pass, &row));
            rows.own.push(row);
        }
        rows.join_spans(b, pass);
        rows.count_steps(b, pass, split);
        b.compute(
            &[
                rows.own_spans.concat(),
                [rows.some, rows.all, rows.steps].concat(),
            ]
            .concat(),
        );
        rows
    }

    /// The row at a place in the tile. Those past the end repeat the last.
    pub fn at(&self, g: &mut Graph, place: Id) -> Row {
        let position = g.add(self.first, place);
        let exists = g.below(position, self.order.size());
        let position = g.with_constant(IntOp::Min, position, self.order.size() - 1);
        let pairs = [self.batch.clone(), self.order.at(g, position)].concat();
        Row { pairs, exists }
    }

    /// Each warp looks at all rows for itself, which takes no barrier.
    fn join_spans(&mut self, b: &mut Builder, pass: &Pass) {
        let (chain, lane) = (&pass.chain, b.lane());
        // Rows beyond the launch's lengths need no column.
        let wanted = chain.members.iter().map(|member| {
            let exists = b.memory.exists(&mut b.g, member.tensor, &member.index);
            let first = member.across.map(|var| (var, b.g.int(0)));
            b.g.substitute(exists, first.as_slice())
        });
        let wanted = Vec::from_iter(wanted);
        let wanted = b.g.any(wanted);
        let mut ends = Vec::new();
        for first in (0..pass.shape.rows).step_by(WARP as usize) {
            let place = b.g.offset(lane, first);
            let place = b.g.mod_by(place, pass.shape.rows);
            let row = self.at(&mut b.g, place);
            let [low, high] = span(b, pass, &row);
            let g = &mut b.g;
            let (is_wanted, beyond) = (
                g.substitute(wanted, &row.pairs),
                g.int(g.extent(chain.column())),
            );
            let has_terms = g.compare(Comparison::Less, low, high);
            let counts = if g.free_vars(low).is_empty() {
                is_wanted
            } else {
                g.and(is_wanted, has_terms)
            };
            ends.push([
                g.select(counts, low, beyond),
                g.guarded(counts, high),
                low,
                high,
            ]);
        }
        let thread = b.g.free_vars(b.thread)[0];
        let ops = [IntOp::Min, IntOp::Max, IntOp::Max, IntOp::Min];
        let [a, c, d, e] = [0, 1, 2, 3].map(|end| {
            let each = ends.iter().map(|ends| ends[end]);
            let joined = each.reduce(|x, y| b.g.int_op(ops[end], x, y));
            let mut joined = joined.expect("a tile has rows");
            if b.g.mentions(joined, thread) {
                for distance in [16, 8, 4, 2, 1] {
                    let other = b.shuffle_across(joined, distance);
                    joined = b.g.int_op(ops[end], joined, other);
                }
                let first_lane = b.g.int(0);
                joined = b.shuffle(joined, first_lane);
            }
            joined
        });
        (self.some, self.all) = ([a, c], [d, e]);
    }

    fn count_steps(&mut self, b: &mut Builder, pass: &Pass, split: Id) {
        let visits = pass.visits.map(|visits| {
            let count = b.g.substitute(visits.count, &self.batch);
            b.lowered(count)
        });
        let (g, chain, shape) = (&mut b.g, &pass.chain, &pass.shape);
        self.first_step = g.div_by(self.some[0], shape.step());
        let raised = g.offset(self.some[1], shape.step() - 1);
        let end = g.div_by(raised, shape.step());
        let in_span = g.sub(end, self.first_step);
        self.in_span = g.with_constant(IntOp::Max, visits.unwrap_or(in_span), 0);
        let count = g.scale(self.in_span, g.points(chain.laps()));
        let raised = g.offset(count, shape.splits - 1);
        let each = g.div_by(raised, shape.splits);
        let first = g.mul(split, each);
        let next = g.add(first, each);
        self.steps = [first, g.int_op(IntOp::Min, next, count)];
    }

    pub fn columns(&self, b: &mut Builder, pass: &Pass, mut step: Id) -> Columns {
        let (g, chain, mut pairs) = (&mut b.g, &pass.chain, self.batch.clone());
        let laps = Order::of(g, chain.laps());
        if laps.size() > 1 {
            let in_span = g.with_constant(IntOp::Max, self.in_span, 1);
            let lap = g.int_op(IntOp::Div, step, in_span);
            step = g.int_op(IntOp::Mod, step, in_span);
            let lap = g.clamp(lap, 0, laps.size() - 1);
            pairs.extend(laps.at(g, lap));
        }
        let last = ceil_div(g.extent(chain.column()), pass.shape.step()) - 1;
        let (mut number, mut is_unmasked) = (
            g.add(self.first_step, step),
            g.bool(g.as_bool(chain.mask) == Some(true)),
        );
        if let Some(visits) = pass.visits {
            let visit = (visits.visit, g.clamp(step, 0, last));
            let entry = g.substitute(visits.entry, &[&self.batch[..], &[visit]].concat());
            let entry = b.lowered(entry);
            let flag = b.g.mod_by(entry, 2);
            (number, is_unmasked) = (b.g.div_by(entry, 2), b.g.equals(flag, 1));
        }
        let number = b.g.clamp(number, 0, last);
        Columns {
            pairs,
            first: b.g.scale(number, pass.shape.step()),
            is_unmasked,
        }
    }
}

fn span(b: &mut Builder, pass: &Pass, row: &Row) -> [Id; 2] {
    pass.chain.span.map(|end| {
        let end = b.g.substitute(end, &row.pairs);
        b.lowered(end)
    })
}
