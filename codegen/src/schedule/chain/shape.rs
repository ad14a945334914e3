//! What a block of a chain's kernel can do, and what each way asks of the GPU.

use std::fmt;

use super::terms::{Varies, parts};
use crate::ir::{Graph, Id, Node, Unary, Var, ceil_div};
use crate::schedule::Rating;
use crate::schedule::cost::{self, Chained};
use crate::schedule::product::{Order, round_up};
use crate::target::{
    Engine, LINE_BYTES, Matrix, REGISTERS, RESERVED_SHARED_BYTES, THREAD_REGISTERS, Target, WARP,
};
use crate::transform::chain::{Chain, Vector};

/// A warp holds this many rows, whatever the instruction.
const WARP_ROWS: i64 = 16;
/// Beside its tiles, a thread holds addresses, spans and the values of its rows.
const WORKING_REGISTERS: i64 = 40;
/// So many rows stand for all, when their spans are averaged.
const SAMPLES: i64 = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Shape {
    pub matrix: Matrix,
    pub rows: i64,
    /// A step takes `parts` of so many columns. One part's products run while another is mapped.
    pub columns: i64,
    pub parts: i64,
    /// Whether the rows' factors stay in registers, and not in shared memory.
    pub rows_in_registers: bool,
    pub stages: i64,
    pub resident: i64,
    pub splits: i64,
    /// Whether the later rows have the longer spans, and so go first.
    pub is_reversed: bool,
    /// Whether the long tiles of all matrices go before the short ones of any.
    pub is_longest_first: bool,
}

impl Shape {
    pub fn threads(&self) -> i64 {
        self.rows / WARP_ROWS * WARP
    }

    pub fn step(&self) -> i64 {
        self.columns * self.parts
    }

    /// The elements that a vector takes up in shared memory: whole lines.
    pub fn room(&self, len: i64) -> i64 {
        round_up(len, LINE_BYTES / self.matrix.element.size() as i64)
    }

    /// The terms that an inner product takes, with zeros for padding.
    pub fn terms(&self, len: i64) -> i64 {
        round_up(len, 16)
    }

    /// The results that a row has room for.
    pub fn results(&self, len: i64) -> i64 {
        match self.matrix.engine {
            Engine::Wgmma => self.room(len),
            _ => self.terms(len),
        }
    }

    /// Whether a step's last products run on into the next, which takes a stage to spare.
    pub fn overlaps(&self) -> bool {
        self.matrix.engine == Engine::Wgmma && self.stages > 2 && self.resident == 1
    }

    pub fn ahead(&self) -> i64 {
        self.stages - 1 - i64::from(self.overlaps())
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place = if self.rows_in_registers {
            "registers"
        } else {
            "shared memory"
        };
        write!(
            f,
            "{} rows in {place}, {}×{} columns a step, split {} ways, {} stages, {} blocks at once",
            self.rows, self.parts, self.columns, self.splits, self.stages, self.resident,
        )
    }
}

/// The sizes of a chain.
pub struct Work {
    element: crate::DType,
    matrices: i64,
    rows: i64,
    /// How often a row's span is taken, the mean length of a span, and those of the first and last row.
    laps: i64,
    length: f64,
    ends: [f64; 2],
    /// The lengths of the inner products, of the results of the others, and of the distinct vectors.
    inner: Vec<i64>,
    outer: Vec<i64>,
    vectors: Vec<i64>,
    scalars: i64,
    /// For each element, and for each result that follows a running maximum.
    instructions: f64,
    scaled: i64,
    bytes: f64,
}

impl Work {
    pub fn of(graph: &mut Graph, chain: &Chain, vectors: &[(Vector, Id)], scalars: usize) -> Work {
        let order = Order::of(graph, &chain.rows);
        let rows = order.size();
        let length_at = |sample: i64| {
            let row = graph.int((rows - 1) / (SAMPLES - 1) * sample);
            let pairs = order.at(graph, row);
            let [low, high] = chain.span.map(|end| graph.substitute(end, &pairs));
            let [low, high] = [graph.range(low).low, graph.range(high).high];
            (high - low).clamp(1, chain.likely_length) as f64
        };
        let lengths = Vec::from_iter((0..SAMPLES).map(length_at));
        let fastest = chain.rows.last().copied();
        let ends = [0, 1].map(|end| {
            let pairs = fastest.map(|var| (var, graph.int(end * (graph.extent(var) - 1))));
            let [low, high] = chain
                .span
                .map(|end| graph.substitute(end, pairs.as_slice()));
            (graph.range(high).high - graph.range(low).low) as f64
        });
        let weight = |id: Id| match graph.node(id) {
            Node::Unary(Unary::Exp, _) | Node::Load(..) => 3.0,
            Node::Unary(Unary::Neg | Unary::Abs, _) => 0.0,
            Node::Unary(..) => 8.0,
            _ => 1.0,
        };
        let mapping: f64 = parts(graph, chain, Varies::Element)
            .into_iter()
            .map(weight)
            .sum();
        let shifted = chain.reductions.iter().filter(|each| each.shift.is_some());
        let len = |var: Var| graph.extent(var);
        let factors = chain.reductions.iter().filter_map(|each| each.factor);
        let mut roots = Vec::from_iter(chain.reductions.iter().map(|each| each.term));
        roots.extend(factors.clone().map(|factor| factor.value));
        let members = chain.members.iter().map(|member| member.tensor);
        let tensors = graph.tensors_read(&roots).into_iter().chain(members);
        Work {
            element: chain.element,
            matrices: graph.points(&chain.batch),
            rows,
            laps: graph.points(&chain.columns[..chain.columns.len() - 1]),
            length: lengths.iter().sum::<f64>() / SAMPLES as f64,
            ends,
            inner: chain
                .inner
                .iter()
                .map(|each| len(each.factors[0].along))
                .collect(),
            outer: factors.map(|factor| len(factor.along)).collect(),
            vectors: vectors
                .iter()
                .map(|(vector, _)| len(vector.along))
                .collect(),
            scalars: scalars as i64,
            instructions: mapping
                + chain.reductions.len() as f64
                + 4.0 * shifted.clone().count().min(1) as f64,
            scaled: shifted
                .filter_map(|each| each.factor)
                .map(|factor| len(factor.along))
                .sum(),
            bytes: tensors
                .map(|tensor| graph.tensor(tensor).bytes() as f64)
                .sum(),
        }
    }

    pub fn multiply_adds(&self) -> f64 {
        let each: i64 = self.inner.iter().chain(&self.outer).sum();
        self.matrices as f64 * self.rows as f64 * self.laps as f64 * self.length * each as f64
    }

    /// Every shape that fits in shared memory, the best-rated first.
    pub fn shapes(&self, target: Target) -> Vec<(Shape, Rating)> {
        let Some(matrix) = target.matrix(self.element) else {
            return Vec::new();
        };
        let steps: &[[i64; 2]] = match matrix.engine {
            Engine::Wgmma => &[[128, 1], [64, 2], [64, 1], [32, 2], [32, 1]],
            _ => &[[128, 1], [64, 1], [32, 1], [16, 1]],
        };
        let mut rated = Vec::new();
        for (rows, resident) in [(128, 1), (128, 2), (64, 1), (64, 2), (64, 3)] {
            for (&[columns, parts], rows_in_registers) in
                steps.iter().flat_map(|step| [(step, true), (step, false)])
            {
                let shape = Shape {
                    matrix,
                    rows,
                    columns,
                    parts,
                    rows_in_registers,
                    stages: 0,
                    resident,
                    splits: 1,
                    is_reversed: self.ends[1] > self.ends[0],
                    is_longest_first: false,
                };
                rated.extend(
                    self.staged(shape, target)
                        .and_then(|shape| self.best_split(shape, target)),
                );
            }
        }
        rated.sort_by(|a, b| a.0.total_cmp(&b.0));
        rated
            .into_iter()
            .map(|(_, shape, rating)| (shape, rating))
            .collect()
    }

    fn step_bytes(&self, shape: &Shape) -> i64 {
        let elements: i64 = self.vectors.iter().map(|&len| shape.room(len)).sum();
        shape.step() * (elements * self.element.size() as i64 + 4 * self.scalars)
    }

    fn staged(&self, mut shape: Shape, target: Target) -> Option<Shape> {
        let held: i64 = self
            .inner
            .iter()
            .map(|&len| shape.rows * shape.room(len))
            .sum();
        let held = if shape.rows_in_registers {
            0
        } else {
            held * self.element.size() as i64
        };
        let room = (i64::from(target.shared_bytes) + RESERVED_SHARED_BYTES) / shape.resident
            - RESERVED_SHARED_BYTES;
        let useful = if target.copies_asynchronously() { 4 } else { 2 };
        shape.stages = ((room - held) / self.step_bytes(&shape)).min(useful);
        let threads = shape.threads() * shape.resident;
        (shape.stages >= 2 && threads <= target.threads_per_multiprocessor.into()).then_some(shape)
    }

    /// How many more registers a thread would like than it can have.
    fn registers_short(&self, shape: &Shape) -> i64 {
        let results: i64 = self.outer.iter().map(|&len| shape.results(len) / 2).sum();
        let held: i64 = self.inner.iter().map(|&len| shape.terms(len) / 4).sum();
        let tiles = self.inner.len() as i64 * shape.step() / 2
            + self.outer.len().min(1) as i64 * shape.columns / 4;
        let fetched = if shape.matrix.engine == Engine::Wgmma {
            0
        } else {
            16
        };
        let wanted = results
            + held * i64::from(shape.rows_in_registers)
            + tiles
            + fetched
            + WORKING_REGISTERS;
        (wanted - (REGISTERS / (shape.threads() * shape.resident) / 8 * 8).min(THREAD_REGISTERS))
            .max(0)
    }

    /// Few tiles share out their columns, until they fill the device.
    fn best_split(&self, mut shape: Shape, target: Target) -> Option<(f64, Shape, Rating)> {
        let tiles = self
            .matrices
            .saturating_mul(ceil_div(self.rows, shape.rows));
        let slots = i64::from(target.multiprocessors) * shape.resident;
        shape.is_longest_first = self.ends[0] != self.ends[1] && tiles < 8 * slots;
        let steps = self.laps as f64 * (self.length / shape.step() as f64).ceil();
        let rate = |splits: i64| {
            let shape = Shape { splits, ..shape };
            let rating = Rating::of_chain(
                self.counts(&shape, tiles, steps, target),
                self.bytes,
                target,
            );
            let results = self.outer.iter().sum::<i64>() + 2;
            let partials =
                8.0 * splits as f64 * self.matrices as f64 * self.rows as f64 * results as f64;
            let adding = if splits > 1 {
                cost::pass(partials, target)
            } else {
                0.0
            };
            (rating.cycles + adding, shape, rating)
        };
        let splits = [0, 1, 2].map(|waves| (waves * slots / tiles).clamp(1, steps as i64));
        let best = splits
            .into_iter()
            .map(rate)
            .min_by(|a, b| a.0.total_cmp(&b.0));
        best.filter(|_| tiles <= i32::MAX.into() && self.laps < 1 << 20)
    }

    fn counts(&self, shape: &Shape, tiles: i64, steps: f64, target: Target) -> Chained {
        let blocks = ceil_div(
            tiles.saturating_mul(shape.splits),
            target.multiprocessors.into(),
        );
        let area = (shape.rows * shape.step()) as f64;
        let [inner, outer] = [
            self.inner.iter().map(|&len| shape.terms(len)).sum::<i64>(),
            self.outer.iter().map(|&len| shape.results(len)).sum(),
        ];
        // Each team fetches the columns' factors for itself.
        let teams = shape.threads() / shape.matrix.engine.team();
        let of_rows = shape.rows * shape.parts * inner * i64::from(!shape.rows_in_registers);
        let fetched = teams * shape.step() * (inner + outer) + of_rows;
        // A span that ends within a step takes all of it.
        let edge = if self.ends[0] == self.ends[1] {
            0.0
        } else {
            self.laps as f64 * shape.rows as f64 / 2.0 / shape.step() as f64
        };
        Chained {
            engine: shape.matrix.engine,
            blocks: blocks as f64,
            together: blocks.min(shape.resident) as f64,
            warps: (shape.threads() / WARP) as f64,
            steps: (steps / shape.splits as f64).ceil() + edge,
            parts: shape.parts as f64,
            ahead: shape.ahead() as f64,
            multiply_adds: area * (inner + outer) as f64,
            fetched_bytes: (fetched * self.element.size() as i64) as f64,
            step_bytes: self.step_bytes(shape) as f64,
            instructions: area * self.instructions
                + (shape.rows * shape.parts * self.scaled) as f64,
            registers_short: self.registers_short(shape) as f64,
        }
    }
}
