//! What a product's schedule asks of the GPU. There are thousands of them, and their loops are
//! regular, so these counts are worked out, and not taken from lowered kernels.

use super::address::Order;
use super::blocking::Blocking;
use super::operand::{Factor, Operand, Route};
use super::phases::Product;
use super::tile::{Stream, Tile};
use crate::ir::{Graph, Id, Node, ceil_div};
use crate::schedule::cost::{Feeding, Multiplier, Pipelined, Streamed};
use crate::target::{Engine, LINE_BYTES, Target, VECTOR_BYTES, WARP};

/// Beyond these many elements apart, each read and each write has a sector to itself.
const WIDEST_READ_PACE: i64 = 8;
const WIDEST_WRITE_PACE: i64 = 16;

pub fn multiplier(tile: &Tile) -> Multiplier {
    Multiplier {
        engine: tile.matrix.engine,
        element_bytes: tile.matrix.element.size() as f64,
        own: tile.own.map(|size| size as f64),
    }
}

/// The product around one operand.
pub struct Work {
    pub tile: Tile,
    pub side: usize,
    pub batches: i64,
    /// The size of the other operand's own axis.
    pub other: i64,
}

/// The bytes that the pass moves which repacks an operand, if it needs one.
pub fn repacking(operand: &Operand) -> Option<f64> {
    let is_repacked = matches!(operand.route, Route::Relaid(_) | Route::Packed) && !operand.at_hand;
    // A strided read of the source skips much of it.
    let read = (operand.source_bytes).min(operand.scratch_bytes.saturating_mul(2));
    is_repacked.then_some(read as f64 + operand.scratch_bytes as f64)
}

pub fn feeding(
    graph: &Graph,
    factor: &Factor,
    operand: &Operand,
    summed: &Order,
    work: &Work,
    target: &Target,
) -> Feeding {
    let Work { tile, side, .. } = *work;
    let batches = work.batches as f64 / f64::from(target.multiprocessors);
    let [size, depth, other] = [operand.outer.size(), summed.size(), work.other].map(|n| n as f64);
    let elements = batches * size * depth * ceil_div(work.other, tile.size[1 - side]) as f64;
    let along = if operand.along_depth {
        summed
    } else {
        &operand.outer
    };
    let pace = (factor.access.as_ref()).map_or(1, |access| access.pace(graph, along));
    // A short run wastes the rest of its sector, unless the next terms lie in it.
    let is_sparse = (factor.access.as_ref())
        .is_some_and(|access| access.pace(graph, summed) > WIDEST_READ_PACE);
    let run = along
        .0
        .last()
        .filter(|_| is_sparse && !operand.along_depth)
        .map_or(WIDEST_READ_PACE, |&(_, size)| size);
    let pace = (pace.min(WIDEST_READ_PACE) as f64).max(WIDEST_READ_PACE as f64 / run as f64);
    let if_by = |route: Route| {
        if operand.route == route {
            elements
        } else {
            0.0
        }
    };

    let declared = Order::of(graph, &factor.product.outer[factor.side]);
    let [before, after] = [&declared, &operand.outer]
        .map(|order| factor.output.pace(graph, order).min(WIDEST_WRITE_PACE));
    let is_crosswise = operand.along_depth == (tile.matrix.engine == Engine::Scalar);
    // Across the sum, a thread takes many terms a step. They are a constant distance apart only if
    // the step stays within one run of the fastest variable.
    let is_divided = !operand.along_depth
        && matches!(summed.0[..], [_, .., (_, fastest)] if fastest % tile.depth != 0);
    Feeding {
        divided: if is_divided {
            if_by(Route::Gathered) + if_by(Route::Computed)
        } else {
            0.0
        },
        gathered: if_by(Route::Gathered),
        computed: if_by(Route::Computed),
        pace,
        crosswise: if is_crosswise { elements } else { 0.0 },
        padding: batches * depth * other * (size - declared.size() as f64),
        scattered: batches * size * other * (after - before).max(0) as f64,
    }
}

/// What is stored for each place of a product, unless its sum is split.
#[derive(Clone, Copy, Default)]
pub struct Results {
    pub count: i64,
    pub bytes: i64,
    /// Whether they lie along the tile's columns, so that a streamed kernel stores them in boxes.
    pub are_boxed: bool,
}

fn streamed(blocking: &Blocking, stream: Stream, mut results: Results) -> Streamed {
    let (tile, [rows, columns]) = (&blocking.tile, blocking.part().size);
    if blocking.splits > 1 {
        let count = blocking.parts[0] * blocking.parts[1];
        results = Results {
            count,
            bytes: count * tile.total().size() as i64,
            are_boxed: blocking.sides[1] == 1,
        };
    }
    let box_columns = LINE_BYTES / (results.bytes / results.count);
    let boxed = match results.are_boxed && stream.buffers > 0 {
        true => columns - columns % box_columns,
        false => 0,
    };
    let buffered = tile.threads() / WARP * stream.buffers * Stream::BOX_BYTES;
    Streamed {
        peers: stream.peers as f64,
        boxed_bytes: (rows * boxed * results.bytes) as f64,
        unbuffered_bytes: (rows * boxed * results.bytes - buffered).max(0) as f64,
        loose: (rows * (columns - boxed) * results.count) as f64,
    }
}

/// Those that the threads of a block take for one step, beside the matrix instructions.
fn instructions(graph: &Graph, blocking: &Blocking, product: &Product) -> f64 {
    let Tile {
        size, own, depth, ..
    } = blocking.tile;
    let decoded = (size[0] * depth * (size[1] / own[1])) as f64;
    let decoding = product
        .decoding
        .map_or(0.0, |each| each.instructions * decoded);
    let Some(scale) = product.scale else {
        return decoding + (size[0] * size[1] * i64::from(blocking.tile.is_promoted)) as f64;
    };
    // A thread has few rows and many columns. A scale of each column is read for every few sums.
    let of_columns = &blocking.operands[1].outer;
    let is_by_column = of_columns
        .0
        .iter()
        .any(|each| graph.mentions(scale, each.0))
        && (size[1].count_ones() > 1 || is_along(graph, scale, of_columns));
    let converting = f64::from(u8::from(!blocking.tile.matrix.element.is_float()));
    (size[0] * size[1]) as f64 * (1.0 + converting + if is_by_column { 3.0 } else { 0.0 })
}

/// Whether some read of `value` moves with each step of the order's fastest variable.
fn is_along(graph: &Graph, value: Id, order: &Order) -> bool {
    let is_fastest = |&(term, _): &(Id, i64)| {
        order
            .0
            .last()
            .is_some_and(|last| *graph.node(term) == Node::Var(last.0))
    };
    graph
        .reachable(&[value])
        .into_iter()
        .any(|id| match graph.node(id) {
            Node::Load(_, index) => index
                .iter()
                .any(|&at| graph.as_linear(at).terms.iter().any(is_fastest)),
            _ => false,
        })
}

pub fn pipeline(
    graph: &Graph,
    blocking: &Blocking,
    product: &Product,
    feeding: [Feeding; 2],
    results: Results,
    target: &Target,
) -> Pipelined {
    let tile = &blocking.tile;
    let [rows, columns] = tile.size;
    let room = (i64::from(target.multiprocessors) / tile.peers()).max(1) * tile.peers();
    let blocks = ceil_div(blocking.blocks(), room);
    let together = blocks.min(tile.resident);
    let from_registers = i64::from(blocking.left_in_registers());
    // What a thread holds beside its sums: addresses, and the factors that pass through registers.
    let held = match tile.matrix.engine {
        Engine::Scalar => 32 + 4 * (tile.own[0] + tile.own[1]),
        Engine::Mma => 0,
        Engine::Wgmma => {
            let copies = (rows + columns) * (LINE_BYTES / VECTOR_BYTES) / tile.threads();
            48 + copies + from_registers * tile.own[0] / 4
        }
    };
    let share = product.taps.map_or(1.0, |(_, share)| share);
    let along_depth = blocking.operands.iter().filter(|each| each.along_depth);
    Pipelined {
        multiplier: multiplier(tile),
        feeding,
        streamed: tile
            .stream
            .map(|stream| streamed(blocking, stream, results)),
        blocks: blocks as f64,
        together: together as f64,
        warps: (together * tile.threads() / WARP) as f64,
        steps: ceil_div(blocking.steps(), blocking.splits) as f64 * share,
        area: (rows * columns) as f64,
        depth: tile.depth as f64,
        step_bytes: match tile.packing {
            Some(_) => tile.stage_bytes(),
            None => (rows / tile.peers_along(1) + columns / tile.peers_along(0)) * LINE_BYTES,
        } as f64,
        instructions: instructions(graph, blocking, product),
        stages: tile.stages as f64,
        ahead: blocking.ahead() as f64,
        registers_short: (held - tile.spare_registers()).max(0) as f64,
        along_depth: along_depth.count() as f64,
        from_registers: from_registers as f64,
    }
}
