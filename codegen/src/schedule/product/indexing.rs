//! The index math of a product's kernel, as expressions of a block and a place in its tile.

use super::access::{Access, Order, div_ceil};
use super::operand::Route;
use super::product::Product;
use super::schedule::Schedule;
use crate::ir::{Graph, Id, IntOp, Interval, Substitution, TensorId, Type, Var};
use crate::schedule::Memory;

/// Results are stored this many at a time, where they lie together.
const STORE_WIDTH: i64 = 4;

/// What a block works on.
pub struct Block<'a> {
    schedule: &'a Schedule,
    product: &'a Product,
    pub number: Var,
    /// The values of the batch variables.
    batch: Vec<(Var, Id)>,
    /// Which tile of the rows, and of the columns.
    tiles: [Id; 2],
    pub split: Id,
    /// Its steps of the sum, as a range.
    pub steps: [Id; 2],
}

/// How one run of an operand's tile is filled.
pub struct Read {
    /// The step of the sum, and the run's place along the tile's own axis and along the step.
    pub vars: [Var; 3],
    pub width: i64,
    pub source: ReadSource,
}

pub enum ReadSource {
    Copy {
        tensor: TensorId,
        offset: Id,
        valid: Id,
    },
    Value(Id),
}

/// How one run of sums is stored.
pub struct Write {
    /// Whether runs lie along the rows (0) or the columns (1).
    pub fast: usize,
    /// The line of the tile, and the run within it.
    pub vars: [Var; 2],
    /// An external for each sum of the run.
    pub sums: Vec<Id>,
    pub values: Vec<Id>,
    pub tensor: TensorId,
    pub offset: Id,
    pub valid: Id,
}

/// One term of one sum, as declared.
pub struct Term {
    /// The row and column in the tile, the step, and the place in it.
    pub vars: [Var; 4],
    pub value: Id,
}

impl<'a> Block<'a> {
    pub fn new(graph: &mut Graph, schedule: &'a Schedule, product: &'a Product) -> Self {
        // Neighbouring blocks share a tile of the larger operand, which is then read from memory once.
        let counts = schedule.tiles();
        let larger =
            usize::from(schedule.operands[1].outer.size() > schedule.operands[0].outer.size());
        let batch = Order::of(graph, &product.batch);
        let phases = product.phase.map_or(1, |phase| graph.extent(phase));
        let sizes = [
            schedule.splits,
            batch.size(),
            counts[larger],
            counts[1 - larger],
            phases,
        ];
        let number = graph.new_var(schedule.blocks());
        let at = graph.var(number);
        let parts = graph.unflatten(at, &sizes);
        let mut batch = batch.at(graph, parts[1]);
        batch.extend(product.phase.map(|phase| (phase, parts[4])));

        let mut end = graph.int(schedule.steps());
        if let Some((taps, _)) = product.taps {
            let taps = graph.substitute(taps, &batch);
            let per_tap = schedule.summed.size() / schedule.summed.0[0].1;
            let depth = schedule.tile.depth();
            let terms = graph.linear(&[(taps, per_tap)], depth - 1);
            end = graph.div_by(terms, depth);
        }
        let per_split = div_ceil(schedule.steps(), schedule.splits);
        let first = graph.scale(parts[0], per_split);
        let next = graph.offset(first, per_split);
        Block {
            schedule,
            product,
            number,
            batch,
            tiles: [parts[2 + larger], parts[3 - larger]],
            split: parts[0],
            steps: [first, graph.int_op(IntOp::Min, next, end)],
        }
    }

    /// A variable for the runs of `width` in the tile along `side`, and its run's number overall.
    fn run(&self, graph: &mut Graph, side: usize, width: i64) -> (Var, Id) {
        let runs = self.schedule.tile.size[side] / width;
        let var = graph.new_var(runs);
        let at = graph.var(var);
        (var, graph.linear(&[(self.tiles[side], runs), (at, 1)], 0))
    }

    /// Variables for a step and the runs of `width` in it, and the position in the sum.
    fn depth(&self, graph: &mut Graph, width: i64) -> ([Var; 2], Id) {
        let extents = [self.schedule.steps(), self.schedule.tile.depth() / width];
        let vars = extents.map(|extent| graph.new_var(extent));
        let run = graph.flatten_vars(&vars);
        (vars, graph.scale(run, width))
    }

    /// How the operand on `side` is read, given its `factor` after repacking.
    pub fn read(&self, graph: &mut Graph, memory: &Memory, side: usize, factor: Id) -> Read {
        let Schedule {
            operands,
            summed,
            tile,
            ..
        } = self.schedule;
        let operand = &operands[side];
        let width = match operand.route {
            Route::Gathered | Route::Computed => 1,
            _ => 16 / tile.element.size() as i64,
        };
        let [outer_width, depth_width] = if operand.along_depth {
            [1, width]
        } else {
            [width, 1]
        };
        // Rows past the end repeat the last one: their sums are never stored.
        let (outer, run) = self.run(graph, side, outer_width);
        let run = graph.with_constant(IntOp::Min, run, (operand.outer.size() - 1) / outer_width);
        let position = graph.scale(run, outer_width);
        let ([step, k], depth) = self.depth(graph, depth_width);
        let pairs = [
            self.batch.clone(),
            operand.outer.at(graph, position),
            summed.at(graph, depth),
        ];
        let factor = graph.substitute(factor, &pairs.concat());
        let real = summed.holds(graph, depth);
        let source = match Access::of(graph, memory, factor) {
            Some(access) if operand.route != Route::Computed => ReadSource::Copy {
                tensor: access.tensor,
                offset: access.offset,
                valid: graph.and(access.valid, real),
            },
            _ => ReadSource::Value(graph.guarded(real, factor)),
        };
        Read {
            vars: [step, outer, k],
            width,
            source,
        }
    }

    /// How results reach the output.
    pub fn write(&self, graph: &mut Graph, memory: &Memory) -> Write {
        let access = self.product.output(graph, memory);
        let orders = self
            .schedule
            .operands
            .each_ref()
            .map(|operand| &operand.outer);
        let fast = usize::from(access.pace(graph, orders[1]) <= access.pace(graph, orders[0]));
        let in_runs = access.runs_along(graph, orders[fast], STORE_WIDTH);
        let width = if in_runs { STORE_WIDTH } else { 1 };
        let (vars, positions) = self.place(graph, fast, width);
        let (mut sums, mut values) = (Vec::new(), Vec::new());
        for lane in 0..width {
            let mut positions = positions;
            positions[fast] = graph.offset(positions[fast], lane);
            let sum = graph.external(Type::Real, Interval::FULL);
            let value = self.product.value_of(graph, sum);
            values.push(self.at(graph, positions).0.apply(graph, value));
            sums.push(sum);
        }
        let (mut first, real) = self.at(graph, positions);
        let inside = first.apply(graph, access.guard);
        Write {
            fast,
            vars,
            sums,
            values,
            tensor: access.tensor,
            offset: first.apply(graph, access.offset),
            valid: graph.and(real, inside),
        }
    }

    /// How sums reach `partial`, which is dense, by split, batch, and the product's rows and columns.
    pub fn write_partial(&self, graph: &mut Graph, partial: TensorId) -> Write {
        let fast = self.schedule.sides[1];
        let shape = graph.tensor(partial).shape.clone();
        let width = if shape[3] % STORE_WIDTH == 0 {
            STORE_WIDTH
        } else {
            1
        };
        let (vars, positions) = self.place(graph, fast, width);
        let batch = graph.flatten_vars(&self.product.batch);
        let batch = graph.substitute(batch, &self.batch);
        let index = [self.split, batch, positions[1 - fast], positions[fast]];
        let sums: Vec<Id> = (0..width)
            .map(|_| graph.external(Type::Real, Interval::FULL))
            .collect();
        Write {
            fast,
            vars,
            values: sums.clone(),
            sums,
            tensor: partial,
            offset: graph.flatten(&index, &shape),
            valid: graph.in_bounds(partial, &index),
        }
    }

    pub fn term(&self, graph: &mut Graph) -> Option<Term> {
        let term = self.product.exact_term?;
        let ([row, column], positions) = self.place(graph, 1, 1);
        let ([step, k], depth) = self.depth(graph, 1);
        let summed = &self.schedule.summed;
        let (pairs, in_sum) = (summed.at(graph, depth), summed.holds(graph, depth));
        let term = graph.substitute(term, &pairs);
        let (mut place, in_tile) = self.at(graph, positions);
        let (real, term) = (graph.and(in_sum, in_tile), place.apply(graph, term));
        Some(Term {
            vars: [row, column, step, k],
            value: graph.guarded(real, term),
        })
    }

    /// Variables for a line of the tile and a run in it, and the run's first row and column.
    fn place(&self, graph: &mut Graph, fast: usize, width: i64) -> ([Var; 2], [Id; 2]) {
        let (line, across) = self.run(graph, 1 - fast, 1);
        let (run, along) = self.run(graph, fast, width);
        let mut positions = [across; 2];
        positions[fast] = graph.scale(along, width);
        ([line, run], positions)
    }

    /// The output variables at a row and a column, and whether there is such an element.
    fn at(&self, graph: &mut Graph, positions: [Id; 2]) -> (Substitution, Id) {
        let (mut pairs, mut real) = (self.batch.clone(), Vec::new());
        for (operand, position) in self.schedule.operands.iter().zip(positions) {
            pairs.extend(operand.outer.at(graph, position));
            real.push(operand.outer.holds(graph, position));
        }
        (Substitution::new(pairs), graph.all(real))
    }
}
