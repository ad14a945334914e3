//! The kernel of a tiled product: a pipeline that fills tiles of both factors and multiplies them,
//! and then the epilogue. Here all threads do both; in `stream` the copy engine fills the tiles.

mod block;
mod decode;
mod deliver;
mod drain;
mod fill;
mod promote;
mod rider;
mod stream;
mod tour;

use super::builder::{Builder, Carried};
use super::matrix::{Multipliers, Operand};
use super::pipeline::Pipeline;
use crate::ir::{Graph, Id, Type};
use crate::kernel::{Kernel, Lines, Registers, SharedTile, Space, Statement};
use crate::schedule::Memory;
use crate::schedule::product::{Blocking, Tiles};
use crate::target::{Engine, Target};
use block::Block;
use decode::Packed;

/// The tiles of both factors, for each stage of a pipeline.
struct Stages {
    space: Space,
    lines: [Lines; 2],
}

impl Stages {
    fn new(b: &mut Builder, blocking: &Blocking) -> Stages {
        let tile = &blocking.tile;
        let lines = [0, 1].map(|side| tile.lines(side, blocking.operands[side].along_depth));
        let space = b.shared(
            tile.matrix.element,
            tile.stages * (lines[0].len() + lines[1].len()),
        );
        Stages { space, lines }
    }

    fn at(&self, b: &mut Builder, stage: Id) -> [SharedTile; 2] {
        let [first, second] = self.lines.map(|lines| lines.len());
        [0, 1].map(|side| SharedTile {
            space: self.space,
            start: b.g.linear(&[(stage, first + second)], side as i64 * first),
            lines: self.lines[side],
        })
    }
}

pub fn lower(graph: &Graph, memory: &Memory, tiles: &Tiles, target: Target) -> Kernel {
    let (blocking, tile) = (&tiles.blocking, &tiles.blocking.tile);
    if let Some(stream) = tile.stream {
        return stream::lower(graph, memory, tiles, stream, target);
    }
    let mut builder = Builder::new(graph, memory, blocking.blocks(), tile.threads());
    let b = &mut builder;
    let block = Block::new(b, tiles);

    let stages = Stages::new(b, blocking);
    let packed = Packed::new(b, &block);
    let fill = |b: &mut Builder, stage: Id, step: Id| {
        for (side, to) in stages.at(b, stage).iter().enumerate() {
            if let (0, Some(packed)) = (side, &packed) {
                packed.fill(b, stage, step, target);
                continue;
            }
            for part in 0..tiles.factors[side].len() {
                block.fill(b, [side, part], step, to, target);
            }
        }
    };
    let is_asynchronous = tile.matrix.engine == Engine::Wgmma;
    let pipeline = Pipeline {
        steps: block.steps,
        stages: tile.stages,
        ahead: blocking.ahead(),
        awaits: target.copies_asynchronously(),
        publishes: is_asynchronous,
        fills_first: tile.matrix.engine == Engine::Scalar,
    };

    let multipliers = Multipliers::in_slices(b, tile.matrix, tile.slices());
    let zeros = Registers::filled(blocking.sums(), b.g.zero(Type::of(tile.total())));
    let spread = || zeros.spread.clone();
    let values = pipeline.run(
        b,
        &fill,
        &zeros.values,
        |b, at @ [stage, step], values, refill| {
            let (factors, spread) = (stages.at(b, stage), spread());
            let mut sums = Registers { spread, values };
            block.add_step(b, multipliers, step, &mut sums, |b, sums| match &packed {
                Some(packed) => packed.multiply(b, multipliers, (at, factors[1]), sums, refill),
                None => multiply_step(b, blocking, multipliers, factors, sums, refill),
            });
            sums.values
        },
    );
    if is_asynchronous && !tile.is_promoted {
        let (pending, sums) = (0, values.clone());
        b.push(Statement::AwaitProducts { pending, sums });
    }
    b.push(Statement::Barrier);
    let spread = spread();
    block.drain(b, multipliers, &Registers { spread, values }, stages.space);
    builder.finish(Some(tile.resident))
}

/// Multiplies one stage. Tensor cores start the next copies where those delay them least.
fn multiply_step(
    b: &mut Builder,
    blocking: &Blocking,
    multipliers: Multipliers,
    tiles: [SharedTile; 2],
    sums: &mut Registers,
    refill: &dyn Fn(&mut Builder),
) {
    let (depth, chunk) = (blocking.tile.depth, tiles[0].lines.chunk());
    let load = |b: &mut Builder, side: usize, first: Id, terms: i64| {
        let spread = blocking.factor(side, terms);
        Operand::Registers(multipliers.load(b, &tiles[side], spread, first))
    };
    match multipliers.matrix.engine {
        Engine::Scalar => {
            let chunks = b.g.int(depth / chunk);
            let carried = Vec::from_iter(sums.values.iter().map(|&sum| Carried::real(sum)));
            sums.values = b.fold(chunks, 2, &carried, |b, number, values| {
                let (first, spread) = (b.g.scale(number, chunk), sums.spread.clone());
                let factors = [0, 1].map(|side| load(b, side, first, chunk));
                let mut sums = Registers { spread, values };
                multipliers.multiply(b, &factors, chunk, &mut sums);
                sums.values
            });
        }
        // Two chunks of terms fill the four blocks of an `ldmatrix`.
        Engine::Mma => {
            for term in (0..depth).step_by(2 * chunk as usize) {
                let first = b.g.int(term);
                let factors = [0, 1].map(|side| load(b, side, first, 2 * chunk));
                if term == 0 {
                    refill(b);
                }
                multipliers.multiply(b, &factors, 2 * chunk, sums);
            }
        }
        Engine::Wgmma => {
            let mut factors = tiles.map(Operand::Shared);
            if blocking.left_in_registers() {
                let first = b.g.int(0);
                factors[0] = load(b, 0, first, depth);
            }
            multipliers.multiply(b, &factors, depth, sums);
            refill(b);
            // A stage that is neither being filled nor next lets this step's products run on.
            let pending = blocking.tile.stages - 1 - blocking.ahead();
            promote::await_step(b, &blocking.tile, pending, sums);
        }
    }
}
