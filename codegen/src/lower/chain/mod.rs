//! The kernel of a chain. A block holds the factors of some rows, and takes the columns a step at a
//! time: it multiplies, maps the products in its registers, and reduces them or multiplies again.

mod factors;
mod finish;
mod multiply;
mod rows;
mod step;
mod terms;

use super::builder::{Builder, Carried};
use super::matrix::Multipliers;
use super::pipeline::Pipeline;
use crate::ir::{Graph, Id, ceil_div};
use crate::kernel::{Kernel, Statement};
use crate::schedule::Memory;
use crate::schedule::chain::{Pass, Shape};
use crate::target::{Engine, Spread, Target};
use factors::Factors;
use rows::Rows;

/// What the parts of the kernel share.
struct Block<'a> {
    pass: &'a Pass,
    target: Target,
    multipliers: Multipliers,
    rows: Rows,
}

impl Block<'_> {
    fn spread(&self, columns: i64) -> Spread {
        spread(&self.pass.shape, columns)
    }

    /// The row and the column of each of this thread's registers.
    fn places(&self, b: &mut Builder, spread: &Spread) -> Vec<[Id; 2]> {
        let place = |register: i64| {
            let register = b.g.int(register);
            self.multipliers.place(b, spread, register)
        };
        (0..spread.len()).map(place).collect()
    }

    /// From one lane to the next of the four that hold a row.
    fn quad_stride(&self) -> i64 {
        match self.pass.shape.matrix.engine {
            Engine::Scalar => 8,
            _ => 1,
        }
    }

    /// A reduction's state is a tile, or a value for each of a thread's rows and then any places.
    fn state_len(&self, g: &Graph, reduction: usize) -> usize {
        let reduction = &self.pass.chain.reductions[reduction];
        match reduction.factor {
            Some(factor) => self.pass.shape.results(g.extent(factor.along)) as usize / 2,
            None if reduction.gives_place => 4,
            None => 2,
        }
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

    fn pipeline(&self, steps: [Id; 2], ahead: i64) -> Pipeline {
        Pipeline {
            steps,
            stages: self.pass.shape.stages,
            ahead,
            awaits: self.target.copies_asynchronously(),
            publishes: self.is_asynchronous(),
            fills_first: false,
        }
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

/// How a block holds a tile with so many columns. A thread has two rows of it.
fn spread(shape: &Shape, columns: i64) -> Spread {
    let matrix = shape.matrix.within(columns);
    let (sums, [rows, at_once, _]) = match matrix.engine {
        // Eight neighbouring lanes have the same columns, and so read the same factors.
        Engine::Scalar => {
            let threads = Spread::default()
                .over_threads(0, 8, 1)
                .over_threads(1, 4, 4);
            let pairs = threads.over_registers(1, 2, 1).over_registers(0, 2, 8);
            (pairs.over_registers(1, 2, 2), [16; 3])
        }
        _ => (matrix.sums(), matrix.shape),
    };
    let wide = sums.over_registers(1, columns / at_once, at_once);
    wide.over_threads(0, shape.rows / rows, rows)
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
        target,
        multipliers,
        rows: Rows::new(b, pass, multipliers),
    };
    let factors = Factors::new(b, &block);
    block.compute_row_values(b);

    let mut initial = Vec::new();
    for (place, reduction) in chain.reductions.iter().enumerate() {
        let mut state = vec![b.g.real(reduction.op.real_identity()); block.state_len(&b.g, place)];
        if reduction.gives_place {
            state[2..].fill(b.g.int(graph.extent(chain.column())));
        }
        initial.extend(state);
    }
    let values = if chain.is_long(graph) {
        let [first, end] = block.rows.steps;
        let (count, carried) = (b.g.sub(end, first), initial.into_iter().map(Carried::real));
        b.fold(count, 1, &Vec::from_iter(carried), |b, index, values| {
            b.walks(index);
            let (step, mut states) = (b.g.add(first, index), block.by_reduction(&b.g, &values));
            block.long_step(b, &factors, step, &mut states);
            states.concat()
        })
    } else {
        let fill = |b: &mut Builder, stage: Id, step: Id| {
            let (columns, start) = (block.rows.columns(b, pass, step), b.g.int(0));
            factors.fill(b, stage, &columns, start);
        };
        let pipeline = block.pipeline(block.rows.steps, shape.stages - 1);
        pipeline.run(b, &fill, &initial, |b, at, values, refill| {
            let mut states = block.by_reduction(&b.g, &values);
            block.step(b, &factors, at, &mut states, refill);
            states.concat()
        })
    };
    let states = block.by_reduction(&b.g, &values);
    block.finish(b, states);
    builder.finish(Some(shape.resident))
}
