//! Estimates of a schedule's time, in cycles. Only their order matters.

use super::address::Order;
use super::blocking::Blocking;
use super::operand::{Factor, Operand, Route};
use super::phases::Product;
use super::tile::Tile;
use crate::DType;
use crate::ir::{Graph, ceil_div};
use crate::target::{Engine, LINE_BYTES, Target};

/// What one more kernel costs, however little it does.
const LAUNCH: f64 = 4000.0;
/// Bytes per cycle for each multiprocessor, from device memory and from the L2 cache.
const MEMORY_RATE: f64 = 15.0;
const CACHE_RATE: f64 = 36.0;
/// From a block's start to its first product.
const START: f64 = 2500.0;

/// Multiply-adds per cycle on one multiprocessor.
fn product_rate(tile: &Tile) -> f64 {
    let [rows, columns] = tile.own.map(|size| size as f64);
    // The products that one value read from shared memory takes part in.
    let reuse = rows * columns / (rows + columns);
    let per_byte = 2.0 / tile.matrix.element.size() as f64;
    match tile.matrix.engine {
        Engine::Scalar if tile.matrix.element == DType::F64 => 64.0 * reuse / (reuse + 1.0),
        Engine::Scalar => 128.0 * reuse / (reuse + 1.4),
        Engine::Mma => 1600.0 * per_byte * reuse / (reuse + 12.0),
        Engine::Wgmma => {
            (2048.0 * per_byte).min(48.0 * per_byte * 64.0 * columns / (64.0 + columns))
        }
    }
}

/// The product around one operand.
pub struct Work {
    pub tile: Tile,
    pub side: usize,
    pub batches: i64,
    pub depth: i64,
    /// The size of the other operand's own axis.
    pub other: i64,
}

/// What an operand adds to the time that [`kernel`] gives: its repacking, or its slower reads.
pub fn operand(
    graph: &Graph,
    factor: &Factor,
    operand: &Operand,
    summed: &Order,
    work: &Work,
    target: &Target,
) -> f64 {
    let processors = f64::from(target.multiprocessors);
    let Work { tile, side, .. } = *work;
    let passes = ceil_div(work.other, tile.size[1 - side]) as f64;
    let matrix = work.batches as f64 * work.depth as f64;
    let elements = matrix * operand.outer.size() as f64 * passes / processors;
    let along = if operand.along_depth {
        summed
    } else {
        &operand.outer
    };
    let pace = factor
        .access
        .as_ref()
        .map_or(1, |access| access.pace(graph, along));
    let scatter = pace.min(8) as f64;
    let moved = (operand.source_bytes as f64).min(2.0 * operand.scratch_bytes as f64)
        + operand.scratch_bytes as f64;
    let reading = match operand.route {
        Route::Direct => 0.0,
        Route::Relaid(_) if operand.at_hand => 0.0,
        Route::Relaid(_) | Route::Packed => LAUNCH + moved / (MEMORY_RATE * processors),
        Route::Gathered => elements * (0.06 + 0.04 * scatter),
        Route::Computed => elements * (0.2 + 0.04 * scatter),
    };
    let padding = operand.outer.size() - graph.points(&factor.product.outer[factor.side]);
    let wasted = matrix * padding as f64 * work.other as f64 / (product_rate(&tile) * processors);
    let preferred = operand.along_depth != (tile.matrix.engine == Engine::Scalar);
    // Reordering the axis along which the output runs scatters the stores.
    let declared = Order::of(graph, &factor.product.outer[factor.side]);
    let [before, after] =
        [&declared, &operand.outer].map(|order| factor.output.pace(graph, order).min(16));
    let results = work.batches as f64 * operand.outer.size() as f64 * work.other as f64;
    let storing = (after - before).max(0) as f64 * 0.1 * results / processors;
    let reading = match operand.route {
        Route::Gathered if tile.matrix.engine != Engine::Scalar => reading * 3.0,
        _ => reading,
    };
    reading + wasted + storing + if preferred { 0.0 } else { 0.004 * elements }
}

pub fn kernel(blocking: &Blocking, product: &Product, target: &Target) -> f64 {
    let tile = &blocking.tile;
    let processors = i64::from(target.multiprocessors);
    let area = (tile.size[0] * tile.size[1]) as f64;
    let multiplying = area * tile.depth() as f64 / product_rate(tile);
    let copying = ((tile.size[0] + tile.size[1]) * LINE_BYTES) as f64 / CACHE_RATE;
    let blocks = ceil_div(blocking.blocks(), processors);
    let together = blocks.min(tile.resident) as f64;
    let warps = together * tile.threads() as f64 / 32.0;
    let busy = multiplying.max(copying) + 0.15 * multiplying.min(copying);
    let latency = 1000.0 / (blocking.ahead() as f64 * together);
    let step = (busy * (1.0 + 0.8 / warps) + 100.0 / together).max(latency);
    let share = product.taps.map_or(1.0, |(_, share)| share);
    let steps = ceil_div(blocking.steps(), blocking.splits) as f64 * share;
    let ends = (START + 0.2 * area) / together;
    let second_pass = match blocking.splits {
        1 => 0.0,
        splits => {
            let bytes = splits as f64 * blocking.sum_bytes() as f64;
            LAUNCH + bytes / (MEMORY_RATE * processors as f64)
        }
    };
    blocks as f64 * (steps * step + ends) * handicap(blocking) + second_pass
}

/// What the counts above miss. The exponents are a regression on `conv-sweep`'s times on an H200.
fn handicap(blocking: &Blocking) -> f64 {
    let tile = &blocking.tile;
    let [rows, columns] = tile.size;
    // Beyond the registers that a thread can have, it spills or works out addresses again.
    let crowding = |beside_sums: i64| (beside_sums - tile.spare_registers()).max(0) as f64 / 32.0;
    let exponent = match tile.matrix.engine {
        Engine::Scalar => {
            let along = blocking.operands.iter().filter(|each| each.along_depth);
            0.075 * crowding(4 * (tile.own[0] + tile.own[1]) + 32)
                + 0.06 * along.count() as f64
                + 0.05 * libm::log((tile.own[0] * tile.own[1]) as f64 / 64.0)
        }
        Engine::Mma => 0.0,
        Engine::Wgmma => {
            let from_registers = i64::from(blocking.left_in_registers());
            let copies = (rows + columns) * 8 / tile.threads();
            0.26 * crowding(48 + copies + from_registers * tile.own[0] / 4)
                + if tile.stages == 2 { 0.13 } else { 0.0 }
                + 0.14 * from_registers as f64
                + 0.09 * libm::log((rows * columns) as f64 / (128.0 * 128.0))
        }
    };
    libm::exp(exponent)
}
