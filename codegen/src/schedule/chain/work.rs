//! The sizes of a chain, and what each shape of its blocks asks of the GPU.

use super::shape::{Shape, WARP_ROWS};
use crate::DType;
use crate::ir::{Graph, Id, Node, Unary, Var, ceil_div};
use crate::schedule::Rating;
use crate::schedule::cost::{self, Chained};
use crate::schedule::product::Order;
use crate::target::{Engine, Matrix, RESERVED_SHARED_BYTES, Target};
use crate::transform::chain::{Chain, Varies, Vector, parts};

/// Beside its tiles, a thread holds addresses, spans and the values of its rows.
const WORKING_REGISTERS: i64 = 40;
/// So many rows stand for all, when their spans are averaged.
const SAMPLES: i64 = 8;
/// What a further part adds to the kernel that combines them, as it reads them in turn.
const SPLIT_CYCLES: f64 = 60.0;
/// The rows of a block, and how many blocks share a multiprocessor.
const BLOCKS: [[i64; 2]; 9] = [
    [128, 1],
    [128, 2],
    [64, 1],
    [64, 2],
    [64, 3],
    [32, 1],
    [32, 4],
    [16, 1],
    [16, 4],
];

/// The sizes of a chain.
pub struct Work {
    element: DType,
    /// Whether tensor cores can serve, and whether blocks can share a row's columns.
    has_products: bool,
    may_split: bool,
    is_long: bool,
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
    /// The reads that differ for each element, and the instructions of the terms of its inner products.
    reads: i64,
    pairing: i64,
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
            let row = graph.int((rows - 1).saturating_mul(sample) / (SAMPLES - 1));
            let pairs = order.at(graph, row);
            let [low, high] = chain.span.map(|end| graph.substitute(end, &pairs));
            let [low, high] = [graph.range(low).low, graph.range(high).high];
            (high - low).max(1) as f64
        };
        let lengths = Vec::from_iter((0..SAMPLES).map(length_at));
        let ends = [lengths[0], lengths[lengths.len() - 1]];
        let weight = |id: Id| match graph.node(id) {
            Node::Unary(Unary::Exp, _) if chain.element == DType::F32 => 8.0,
            Node::Unary(Unary::Exp, _) | Node::Load(..) => 3.0,
            Node::Unary(Unary::Neg | Unary::Abs, _) => 0.0,
            Node::Unary(..) => 8.0,
            _ => 1.0,
        };
        let each = parts(graph, chain, Varies::Element);
        let mapping: f64 = each.iter().copied().map(weight).sum();
        let reads = each
            .iter()
            .filter(|&&id| matches!(graph.node(id), Node::Load(..)));
        let pairing = chain
            .inner
            .iter()
            .map(|each| each.len(graph) * if each.is_product { 1 } else { 2 });
        let places = chain
            .reductions
            .iter()
            .filter(|each| each.gives_place)
            .count();
        let shifted = chain.reductions.iter().filter(|each| each.shift.is_some());
        let len = |var: Var| graph.extent(var);
        let factors = chain.reductions.iter().filter_map(|each| each.factor);
        let mut roots = Vec::from_iter(chain.reductions.iter().map(|each| each.term));
        roots.extend(factors.clone().map(|factor| factor.value));
        let members = chain.members.iter().map(|member| member.tensor);
        let tensors = graph.tensors_read(&roots).into_iter().chain(members);
        Work {
            element: chain.element,
            has_products: chain.element != DType::F32
                && chain.inner.iter().all(|each| each.is_product),
            may_split: places == 0,
            is_long: chain.is_long(graph),
            reads: reads.count() as i64,
            pairing: pairing.sum(),
            matrices: graph.points(&chain.batch),
            rows,
            laps: graph.points(chain.laps()),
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
                + (chain.reductions.len() + 3 * places) as f64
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
        let matrix = target.matrix(self.element).filter(|_| self.has_products);
        let matrix = matrix.unwrap_or(Matrix::scalar(self.element));
        let steps: &[[i64; 2]] = match matrix.engine {
            Engine::Wgmma if self.is_long => &[[256, 1], [128, 1], [64, 1]],
            Engine::Wgmma => &[[128, 1], [64, 2], [64, 1], [32, 2], [32, 1]],
            Engine::Mma => &[[128, 1], [64, 1], [32, 1], [16, 1]],
            Engine::Scalar => &[[64, 1], [32, 1], [16, 1]],
        };
        let mut rated = Vec::new();
        for [rows, resident] in BLOCKS {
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
        let elements: i64 = self.vectors.iter().map(|&len| shape.pitch(len)).sum();
        let lines = shape.step() + shape.rows * i64::from(self.is_long);
        lines * (elements * self.element.size() as i64 + 4 * self.scalars)
    }

    fn staged(&self, mut shape: Shape, target: Target) -> Option<Shape> {
        let held: i64 = self
            .inner
            .iter()
            .map(|&len| shape.rows * shape.pitch(len))
            .sum();
        let held = if shape.rows_in_registers || self.is_long {
            0
        } else {
            held * self.element.size() as i64
        };
        let room = (i64::from(target.shared_bytes) + RESERVED_SHARED_BYTES) / shape.resident
            - RESERVED_SHARED_BYTES;
        let useful = if target.copies_asynchronously() { 4 } else { 2 };
        let pieces =
            (shape.rows + shape.step()) * shape.pitch(shape.line()) * self.element.size() as i64;
        let stage = if self.is_long {
            pieces
        } else {
            self.step_bytes(&shape)
        };
        shape.stages = ((room - held) / stage).min(useful);
        let engine = shape.matrix.engine;
        // The sums of one instruction cannot be spilled.
        let widest =
            (self.outer.iter()).fold(shape.columns, |most, &len| most.max(shape.results(len)));
        let suits = shape.stages >= 2
            && shape.threads() * shape.resident <= target.threads_per_multiprocessor.into()
            && shape.threads() >= engine.team().max(shape.step() * self.scalars.min(1))
            && widest / 2 + WORKING_REGISTERS <= shape.registers()
            // NVRTC 13.0 may overwrite a factor of `wgmma` that stays in registers through a loop.
            && (!shape.rows_in_registers || engine == Engine::Mma && !self.is_long);
        suits.then_some(shape)
    }

    /// How many more registers a thread would like than it can have.
    fn registers_short(&self, shape: &Shape) -> i64 {
        let results: i64 = self.outer.iter().map(|&len| shape.results(len) / 2).sum();
        let held: i64 = self.inner.iter().map(|&len| shape.terms(len) / 4).sum();
        let tiles = self.inner.len() as i64 * shape.step() / 2
            + self.reads * shape.columns / 2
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
        (wanted - shape.registers()).max(0)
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
                cost::pass(partials, target) + SPLIT_CYCLES * splits as f64
            } else {
                0.0
            };
            (rating.cycles + adding, shape, rating)
        };
        let most = if self.may_split { steps as i64 } else { 1 };
        let splits = [0, 1, 2].map(|waves| (waves * slots / tiles).clamp(1, most));
        let best = splits
            .into_iter()
            .map(rate)
            .min_by(|a, b| a.0.total_cmp(&b.0));
        best.filter(|_| tiles <= i32::MAX.into())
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
        let (engine, warps) = (shape.matrix.engine, shape.rows / WARP_ROWS);
        // Each team fetches the columns' factors for itself.
        let (teams, inner, multiplying) = match engine {
            // A quarter of a warp reads one chunk, in the time that it could read four.
            Engine::Scalar => (4 * warps, self.inner.iter().sum(), self.pairing + outer),
            _ => (shape.threads() / engine.team(), inner, inner + outer),
        };
        let copies = if engine == Engine::Scalar {
            4
        } else {
            shape.parts
        };
        let of_rows = shape.rows * copies * inner * i64::from(!shape.rows_in_registers);
        let fetched = teams * shape.step() * (inner + outer) + of_rows;
        // A span that ends within a step takes all of it.
        let edge = if self.ends[0] == self.ends[1] {
            0.0
        } else {
            self.laps as f64 * shape.rows as f64 / 2.0 / shape.step() as f64
        };
        Chained {
            engine,
            blocks: blocks as f64,
            together: blocks.min(shape.resident) as f64,
            warps: warps as f64,
            steps: (steps / shape.splits as f64).ceil() + edge,
            parts: shape.parts as f64,
            ahead: (shape.stages - 1) as f64,
            multiply_adds: area * multiplying as f64,
            fetched_bytes: (fetched * self.element.size() as i64) as f64,
            step_bytes: self.step_bytes(shape) as f64,
            instructions: area * self.instructions
                + (shape.rows * shape.parts * self.scaled) as f64,
            wgmmas: match engine {
                Engine::Wgmma => {
                    (teams * (shape.parts * inner + self.outer.len() as i64 * shape.step()) / 16)
                        as f64
                }
                _ => 0.0,
            },
            pieces: if self.is_long {
                ceil_div(inner, shape.line()) as f64
            } else {
                1.0
            },
            registers_short: self.registers_short(shape) as f64,
        }
    }
}
