//! Sums that start from zero at each step, and are then scaled and added to totals in `f32`.

use super::block::Block;
use crate::ir::{Id, RealOp, Type};
use crate::kernel::{Registers, Statement};
use crate::lower::builder::Builder;
use crate::lower::matrix::Multipliers;
use crate::schedule::product::Tile;

impl Block<'_> {
    /// Adds one step to the `totals`. `multiply` adds its products to the sums that it is given.
    pub(super) fn add_step(
        &self,
        b: &mut Builder,
        multipliers: Multipliers,
        step: Id,
        totals: &mut Registers,
        multiply: impl FnOnce(&mut Builder, &mut Registers),
    ) {
        if !self.tiles.blocking.tile.is_promoted {
            return multiply(b, totals);
        }
        // The scales are on their way while the step is multiplied.
        let scales = Vec::from_iter((0..totals.spread.len()).map(|register| {
            let register = b.g.int(register);
            let place = multipliers.place(b, &totals.spread, register);
            self.scale(b, step, place)
        }));
        b.compute(&scales);
        let zero = b.g.zero(Type::of(multipliers.matrix.accumulator()));
        let mut sums = Registers::filled(totals.spread.clone(), zero);
        multiply(b, &mut sums);
        for ((total, sum), scale) in totals.values.iter_mut().zip(sums.values).zip(scales) {
            let g = &mut b.g;
            let sum = if g.ty(sum) == Type::Int {
                g.to_real(sum)
            } else {
                sum
            };
            *total = match g.as_real(scale) {
                Some(1.0) => g.real_op(RealOp::Add, *total, sum),
                _ => g.mul_add(sum, scale, *total),
            };
        }
    }

    fn scale(&self, b: &mut Builder, step: Id, place: [Id; 2]) -> Id {
        let (blocking, g) = (&self.tiles.blocking, &mut b.g);
        let Some(scale) = self.tiles.product.scale else {
            return g.real(1.0);
        };
        let (term, position) = (g.scale(step, blocking.tile.depth), self.position(g, place));
        let pairs = blocking.summed.at(g, term);
        let scale = g.substitute(scale, &pairs);
        let scale = self.at(g, position).0.apply(g, scale);
        b.lowered(scale)
    }
}

/// Waits for a step's asynchronous products, all but the latest `pending`, or for all if they are
/// to be promoted.
pub(super) fn await_step(b: &mut Builder, tile: &Tile, pending: i64, sums: &Registers) {
    let (pending, sums) = match tile.is_promoted {
        true => (0, sums.values.clone()),
        false => (pending, Vec::new()),
    };
    b.push(Statement::AwaitProducts { pending, sums });
}
