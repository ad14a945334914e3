//! The kernel of a chain. A block holds the factors of some rows, and takes the columns a step at a
//! time: it multiplies, maps the products in its registers, and reduces them or multiplies again.

mod factors;
mod finish;
mod rows;
mod step;

use super::builder::Builder;
use super::matrix::Multipliers;
use super::pipeline::Pipeline;
use crate::ir::{Graph, Id, ceil_div};
use crate::kernel::{Kernel, Statement};
use crate::schedule::Memory;
use crate::schedule::chain::Pass;
use crate::target::{Engine, Spread, Target};
use factors::Factors;
use rows::Rows;

/// What the parts of the kernel share.
struct Block<'a> {
    pass: &'a Pass,
    multipliers: Multipliers,
    rows: Rows,
}

impl Block<'_> {
    /// How the block holds a tile with so many columns. A thread has two rows of it.
    fn spread(&self, columns: i64) -> Spread {
        let shape = &self.pass.shape;
        let matrix = shape.matrix.within(columns);
        let [rows, at_once, _] = matrix.shape;
        (matrix.sums().over_registers(1, columns / at_once, at_once)).over_threads(
            0,
            shape.rows / rows,
            rows,
        )
    }

    /// How a reduction's state is held: a value for each of a thread's rows, or a tile.
    fn state_len(&self, g: &Graph, reduction: usize) -> usize {
        let factor = self.pass.chain.reductions[reduction].factor;
        factor.map_or(2, |factor| {
            self.pass.shape.results(g.extent(factor.along)) as usize / 2
        })
    }

    fn by_reduction(&self, g: &Graph, mut values: &[Id]) -> Vec<Vec<Id>> {
        let take = |reduction: usize| {
            let (own, rest) = values.split_at(self.state_len(g, reduction));
            values = rest;
            own.to_vec()
        };
        (0..self.pass.chain.reductions.len()).map(take).collect()
    }

    fn is_asynchronous(&self) -> bool {
        self.pass.shape.matrix.engine == Engine::Wgmma
    }

    /// Waits for all groups of products but the latest `pending`, and frees the states' tiles.
    fn await_tiles(&self, b: &mut Builder, pending: i64, states: &[Vec<Id>], mut sums: Vec<Id>) {
        let tiles = states
            .iter()
            .zip(&self.pass.chain.reductions)
            .filter(|(_, each)| each.factor.is_some());
        sums.extend(tiles.flat_map(|(state, _)| state));
        if self.is_asynchronous() {
            b.push(Statement::AwaitProducts { pending, sums });
        }
    }
}

/// Which of a thread's two rows a register of a tile belongs to.
fn row_of(register: usize) -> usize {
    register / 2 % 2
}

pub fn lower(graph: &Graph, memory: &Memory, pass: &Pass, target: Target) -> Kernel {
    let (chain, shape) = (&pass.chain, &pass.shape);
    let tiles = graph.points(&chain.batch) * ceil_div(graph.points(&chain.rows), shape.rows);
    let mut builder = Builder::new(graph, memory, tiles * shape.splits, shape.threads());
    let b = &mut builder;
    let multipliers = Multipliers::new(b, shape.matrix);
    let block = Block {
        pass,
        multipliers,
        rows: Rows::new(b, pass, multipliers),
    };
    let factors = Factors::new(b, &block, target);
    block.compute_row_values(b);

    let mut initial = Vec::new();
    for (place, reduction) in chain.reductions.iter().enumerate() {
        initial.extend(vec![
            b.g.real(reduction.op.real_identity());
            block.state_len(&b.g, place)
        ]);
    }
    let pipeline = Pipeline {
        steps: block.rows.steps,
        stages: shape.stages,
        ahead: shape.ahead(),
        awaits: target.copies_asynchronously(),
        publishes: block.is_asynchronous(),
        fills_first: false,
    };
    let fill = |b: &mut Builder, stage: Id, step: Id| factors.fill(b, stage, step);
    let values = pipeline.run(b, &fill, &initial, |b, [stage, step], values, refill| {
        let mut states = block.by_reduction(&b.g, &values);
        block.step(b, &factors, [stage, step], &mut states, refill);
        states.concat()
    });
    let states = block.by_reduction(&b.g, &values);
    block.await_tiles(b, 0, &states, Vec::new());
    block.finish(b, states);
    builder.finish(Some(shape.resident))
}
