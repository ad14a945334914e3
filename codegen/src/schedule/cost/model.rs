//! From a kernel's counts to its time, in cycles of one multiprocessor.
//!
//! `benches/fit.py` has the same formula, and fits the constants to the sweeps in `benches/sweeps`.

use super::{Chained, Feeding, Multiplier, Pipelined, Rating, Streamed};
use crate::target::{Engine, Matrix, Target, WARP};

/// An H100 copies 13 bytes a cycle for each multiprocessor, and an H200 18. One figure for both
/// lets a cache that was warmed with no GPU serve either.
const BYTES_PER_CYCLE: f64 = 15.0;

/// The sweeps' rows move about this many elements. The fitted ramp also stands for the cost of large
/// tiles, so it is not let fade beyond them: a larger kernel gets the schedule of one that was measured.
const CALIBRATED_ELEMENTS: f64 = 6.25e7;

/// A kernel in the middle of a plan takes this long however little it does: about 2.3 µs.
const EXTRA_KERNEL: f64 = 4000.0;

/// What a further launch adds to the times of its kernels.
pub const BETWEEN_KERNELS: f64 = 1000.0;

// Cycles of the busiest unit, for each of a warp's counts.
const INSTRUCTION: f64 = 0.292;
const ACCESS: f64 = 1.67;
const LINE: f64 = 0.246;
const PASS: f64 = 0.19;
const BANK_PASS: f64 = 0.805;
const LINE_READ: f64 = 2.5;
const LINE_WRITTEN: f64 = 1.52;
const SECTOR_TORN: f64 = 1.24;
const SPILL: f64 = 4.38;
// Cycles of a warp's life: to start, and for each count.
const START: f64 = 182.0;
const ROUND_TRIP: f64 = 977.0;
const PREFETCHED_TRIP: f64 = 366.0;
const INSTRUCTION_LATENCY: f64 = 1.56;
const BARRIER: f64 = 53.7;
const CLUSTER_BARRIER: f64 = 1270.0;
const STRAGGLER: f64 = 18.2;
// The whole device starts one block in so many cycles.
const BLOCK: f64 = 1.2;
// How the limits add up to a kernel's time. The formulas below give each its reason.
const SHARPNESS: f64 = 3.19;
const LOCKSTEP: f64 = 0.274;
const CLUSTER_WARP: f64 = 0.00711;
const LARGE_TILE: f64 = 0.0277;
const RAMP: f64 = 0.574;
const RAMP_WAVES: f64 = 2.01;
const LAUNCH: f64 = 239.0;
// The spilled registers that the L1 cache holds, and the bytes that the L2 cache does.
const SPILL_ROOM: f64 = 500.0;
const CACHE_BYTES: f64 = 45600000.0;

// A tiled product. Multiply-adds a cycle with no operands to fetch, of 16-bit elements on tensor cores.
const SCALAR_RATE: f64 = 128.0;
const MMA_RATE: f64 = 1600.0;
const WGMMA_RATE: f64 = 2048.0;
// Fetching a value from shared memory takes as long as this many of those multiply-adds.
const SCALAR_FETCH: f64 = 1.4;
const DOUBLE_FETCH: f64 = 1.0;
const MMA_FETCH: f64 = 12.0;
// The 16-bit values that `wgmma` fetches a cycle, and the bytes that come from the L2 cache.
const WGMMA_FETCH_RATE: f64 = 48.0;
const CACHE_RATE: f64 = 36.0;
// A step: the share of its shorter part that the longer does not hide; the warps' worth of time lost
// to having few warps; its barrier; and the time that a copy takes to arrive.
const UNHIDDEN: f64 = 0.15;
const IDLE_WARPS: f64 = 0.8;
const STEP: f64 = 100.0;
const COPY_LATENCY: f64 = 1000.0;
// The share of the shorter of multiplying and decoding, or scaling, that the longer does not hide.
// It is taken from the chains. Then the share that a block loses if no other decodes while it waits.
const UNOVERLAPPED: f64 = 0.56;
const DECODING_ALONE: f64 = 0.25;
// A block, up to its first product, and for each sum that it stores.
const PIPELINE_START: f64 = 2500.0;
const STORE: f64 = 0.2;
// The share of the empty places in a last round of blocks that count as taken.
const UNEVEN: f64 = 0.2;
// Cycles for each of a factor's counts. Tensor cores leave gathers less time to hide in.
const GATHERED: f64 = 0.06;
const COMPUTED: f64 = 0.2;
const DIVIDED: f64 = 0.002;
const PACE: f64 = 0.04;
const EXPOSED_GATHER: f64 = 3.0;
const CROSSWISE: f64 = 0.004;
const SCATTERED: f64 = 0.1;
// The logarithms of factors that the counts above miss.
const SCALAR_CROWDING: f64 = 0.00234;
const SCALAR_ALONG_DEPTH: f64 = 0.06;
const SCALAR_OWN_AREA: f64 = 0.05;
const WGMMA_CROWDING: f64 = 0.00813;
const WGMMA_TWO_STAGES: f64 = 0.13;
const WGMMA_FROM_REGISTERS: f64 = 0.14;
const WGMMA_AREA: f64 = 0.09;
// A streamed product. The bytes a cycle that the copy engine fetches, the time that a box takes to
// arrive, and what a step takes beyond the slowest of its parts, alone and for a second peer.
const FETCH_RATE: f64 = 74.1;
const FETCH_LATENCY: f64 = 1820.0;
const STREAMED_STEP: f64 = 54.7;
const PEER_STEP: f64 = 10.3;
// A kernel, before its first product and after its last, likewise; each tile; and each count of its results.
const STREAM_START: f64 = 6060.0;
const PEER_START: f64 = 1240.0;
const TILE_END: f64 = 170.0;
const BOXED_BYTE: f64 = 0.0259;
const UNBUFFERED_BYTE: f64 = 0.0207;
const LOOSE: f64 = 0.34;
// A chain. The bytes a cycle that shared memory gives; the cycles to issue a `wgmma`; and the issue
// slots that an instruction of a term takes.
const SHARED_RATE: f64 = 107.0;
const CHAIN_ISSUE: f64 = 8.4;
const CHAIN_INSTRUCTION: f64 = 2.1;
// The share of the shorter of multiplying and mapping that a second part hides, and the share of a
// further block that four more warps behind the same barrier are worth.
const CHAIN_HIDDEN: f64 = 0.44;
const CHAIN_WARPS: f64 = 0.31;
// What each part and each piece waits; a block's start and end; and the logarithm of the cost of
// each register that spills.
const CHAIN_WAIT: f64 = 36.0;
const CHAIN_ENDS: f64 = 1000.0;
const CHAIN_CROWDING: f64 = 0.015;

fn copying(bytes: f64, multiprocessors: f64) -> f64 {
    bytes / multiprocessors / BYTES_PER_CYCLE
}

/// Parts overlap, but not perfectly: the slowest counts most.
fn overlapped<const N: usize>(limits: [f64; N]) -> f64 {
    let powers = limits.map(|limit| libm::pow(limit, SHARPNESS));
    libm::pow(powers.into_iter().sum(), 1.0 / SHARPNESS)
}

/// The time of a kernel that is yet to be scheduled, and only moves `bytes`.
pub fn pass(bytes: f64, target: Target) -> f64 {
    EXTRA_KERNEL + copying(bytes, target.multiprocessors.into())
}

/// No loops take less: they move the bytes, and issue an instruction for each multiply-add.
pub fn least_in_loops(multiply_adds: f64, bytes: f64, target: Target) -> f64 {
    let multiprocessors = f64::from(target.multiprocessors);
    let issuing = INSTRUCTION * multiply_adds / WARP as f64 / multiprocessors;
    issuing.max(copying(bytes, multiprocessors))
}

/// No plan takes less for so many multiply-adds by `matrix`, other instructions and bytes.
pub fn least([multiply_adds, others]: [f64; 2], matrix: Matrix, bytes: f64, target: Target) -> f64 {
    let of_bytes = match matrix.engine {
        Engine::Scalar => 4.0 * SCALAR_RATE,
        Engine::Mma => 2.0 * MMA_RATE,
        Engine::Wgmma => 2.0 * WGMMA_RATE,
    };
    let computing = multiply_adds * matrix.element.size() as f64 / of_bytes + others / SCALAR_RATE;
    let multiprocessors = f64::from(target.multiprocessors);
    (computing / multiprocessors).max(copying(bytes, multiprocessors))
}

pub fn predict(rating: &mut Rating, multiprocessors: f64) {
    let copying = copying(rating.bytes, multiprocessors);
    let (cycles, computing) = match &rating.pipeline {
        Some(pipeline) => (
            overlapped([pipeline.cycles(), copying]),
            pipeline.multiplying(),
        ),
        None if let Some(chain) = &rating.chain => (
            overlapped([chain.cycles(), copying]),
            chain.blocks * chain.steps * chain.multiplying(),
        ),
        None => in_loops(rating, copying, multiprocessors),
    };
    rating.cycles = cycles;
    rating.efficiency = copying / cycles;
    rating.arithmetic_bound = computing > copying;
}

/// The time, and that of the arithmetic alone.
fn in_loops(rating: &Rating, copying: f64, multiprocessors: f64) -> (f64, f64) {
    let of_a_block = rating.resident_warps / rating.resident_blocks;
    let blocks = rating.warps / of_a_block;
    let warps = of_a_block * (blocks / multiprocessors).ceil();
    let waves = (warps / rating.resident_warps).max(1.0);
    // A later pass misses the L2 cache once the rows in flight outgrow it.
    let crowding = libm::pow(rating.revisited_bytes / waves / CACHE_BYTES, 4.0);
    let missed = rating.reread_bytes * crowding / (1.0 + crowding);
    let issuing = warps * INSTRUCTION * rating.instructions;
    let first_level = ACCESS * rating.accesses
        + LINE * rating.lines
        + PASS * rating.passes
        + BANK_PASS * rating.bank_passes;
    // Spills cost more as they outgrow the L1 cache.
    let overflow = 1.0 + rating.spilled * rating.resident_warps / SPILL_ROOM;
    let second_level = LINE_READ * rating.lines_read
        + LINE_WRITTEN * rating.lines_written
        + SECTOR_TORN * rating.sectors_torn
        + SPILL * rating.spilled * overflow;
    // At a barrier, a block waits for the slowest read of any of its warps.
    let waits = rating.team_barriers.min(rating.round_trips);
    let trip = if rating.prefetches {
        PREFETCHED_TRIP
    } else {
        ROUND_TRIP
    };
    let lifetime = START
        + trip * rating.round_trips
        + INSTRUCTION_LATENCY * rating.instructions
        + BARRIER * rating.barriers
        + CLUSTER_BARRIER * rating.cluster_barriers
        + STRAGGLER * waits * rating.resident_warps / rating.resident_blocks;
    let mut busy = overlapped([
        copying + missed / multiprocessors / BYTES_PER_CYCLE,
        issuing,
        warps * first_level,
        warps * second_level,
        // A last wave lives as long as any other, however few its blocks.
        waves.ceil() * lifetime,
        blocks * BLOCK,
    ]);
    // Barriers keep a block's warps in one phase, so only other blocks can fill its gaps.
    if rating.team_barriers > 0.0 {
        busy += LOCKSTEP * waves * lifetime / libm::pow(rating.resident_blocks, 3.0);
    }
    // A cluster starts only where all its blocks fit at once, which large ones seldom do.
    if rating.cluster_barriers > 0.0 {
        busy *= 1.0 + CLUSTER_WARP * of_a_block;
    }
    // The assembler orders a long text less well than the counts take it to.
    busy *= 1.0 + LARGE_TILE * libm::pow(rating.registers / 128.0, 2.0);
    // The device is only partly used while the first wave starts and the last one ends.
    let waves = (waves * (CALIBRATED_ELEMENTS / rating.elements).min(1.0)).max(1.0);
    (LAUNCH + busy * (1.0 + RAMP / (waves + RAMP_WAVES)), issuing)
}

impl Multiplier {
    /// Multiply-adds a cycle.
    fn rate(&self) -> f64 {
        // The products that one value fetched from shared memory takes part in.
        let reuse = |[rows, columns]: [f64; 2]| rows * columns / (rows + columns);
        let (own, narrowness) = (reuse(self.own), 2.0 / self.element_bytes);
        match self.engine {
            Engine::Scalar if self.element_bytes == 8.0 => {
                SCALAR_RATE / 2.0 * own / (own + DOUBLE_FETCH)
            }
            Engine::Scalar => SCALAR_RATE * own / (own + SCALAR_FETCH),
            Engine::Mma => narrowness * MMA_RATE * own / (own + MMA_FETCH),
            // Each instruction fetches its own 64 rows, while it multiplies.
            Engine::Wgmma => {
                narrowness * WGMMA_RATE.min(WGMMA_FETCH_RATE * reuse([64.0, self.own[1]]))
            }
        }
    }
}

impl Feeding {
    pub fn cycles(&self, multiplier: &Multiplier) -> f64 {
        let exposure = if multiplier.engine == Engine::Scalar {
            1.0
        } else {
            EXPOSED_GATHER
        };
        exposure * self.gathered * (GATHERED + PACE * self.pace)
            + self.computed * (COMPUTED + PACE * self.pace)
            + DIVIDED * self.divided
            + CROSSWISE * self.crosswise
            + self.padding / multiplier.rate()
            + SCATTERED * self.scattered
    }
}

impl Pipelined {
    fn multiplying(&self) -> f64 {
        self.blocks * self.steps * self.area * self.depth / self.multiplier.rate()
    }

    fn cycles(&self) -> f64 {
        let products = self.area * self.depth / self.multiplier.rate();
        let issuing = self.instructions * INSTRUCTION / WARP as f64;
        let multiplying = products.max(issuing) + UNOVERLAPPED * products.min(issuing);
        let feeding = (self.feeding.iter()).map(|each| each.cycles(&self.multiplier));
        match &self.streamed {
            Some(streamed) => self.when_streamed(multiplying, streamed),
            None => self.when_filled_by_threads(multiplying) + feeding.sum::<f64>(),
        }
    }

    fn when_streamed(&self, multiplying: f64, streamed: &Streamed) -> f64 {
        let waiting = FETCH_LATENCY / (self.stages - 1.0);
        let busy = overlapped([multiplying, self.step_bytes / FETCH_RATE, waiting]);
        let step = busy + STREAMED_STEP + PEER_STEP * (streamed.peers - 1.0);
        let end = TILE_END
            + BOXED_BYTE * streamed.boxed_bytes
            + UNBUFFERED_BYTE * streamed.unbuffered_bytes
            + LOOSE * streamed.loose;
        let start = STREAM_START + PEER_START * (streamed.peers - 1.0);
        let scattered = self.feeding[0].scattered + self.feeding[1].scattered;
        start + self.blocks * (self.steps * step + end) + SCATTERED * scattered
    }

    fn when_filled_by_threads(&self, multiplying: f64) -> f64 {
        let copying = self.step_bytes / CACHE_RATE;
        let busy = multiplying.max(copying) + UNHIDDEN * multiplying.min(copying);
        // Blocks that run together hide each other's waits.
        let step = busy * (1.0 + IDLE_WARPS / self.warps) + STEP / self.together;
        let step = step.max(COPY_LATENCY / (self.ahead * self.together));
        let ends = (PIPELINE_START + STORE * self.area) / self.together;
        // Setting up to decode takes about as many instructions as a step.
        let ends = ends + self.instructions * INSTRUCTION / WARP as f64;
        // Blocks that end together are replaced together, so a last round may be full here while
        // other multiprocessors idle.
        let unfilled = (self.blocks / self.together).ceil() * self.together - self.blocks;
        (self.blocks + UNEVEN * unfilled) * (self.steps * step + ends) * libm::exp(self.handicap())
    }

    /// Areas count against the commonest tiles: 8 by 8 for a thread, and 128 by 128 for a block.
    fn handicap(&self) -> f64 {
        let [rows, columns] = self.multiplier.own;
        match self.multiplier.engine {
            Engine::Scalar => {
                SCALAR_CROWDING * self.registers_short
                    + SCALAR_ALONG_DEPTH * self.along_depth
                    + SCALAR_OWN_AREA * libm::log(rows * columns / (8.0 * 8.0))
            }
            Engine::Mma if self.instructions > 0.0 => DECODING_ALONE / self.together,
            Engine::Mma => 0.0,
            Engine::Wgmma => {
                WGMMA_CROWDING * self.registers_short
                    + if self.stages == 2.0 {
                        WGMMA_TWO_STAGES
                    } else {
                        0.0
                    }
                    + WGMMA_FROM_REGISTERS * self.from_registers
                    + WGMMA_AREA * libm::log(self.area / (128.0 * 128.0))
            }
        }
    }
}

impl Chained {
    fn multiplying(&self) -> f64 {
        let rate = match self.engine {
            Engine::Wgmma => WGMMA_RATE,
            Engine::Mma => MMA_RATE,
            Engine::Scalar => SCALAR_RATE,
        };
        (self.multiply_adds / rate).max(self.fetched_bytes / SHARED_RATE)
            + CHAIN_ISSUE * self.wgmmas
    }

    fn cycles(&self) -> f64 {
        let (mut multiplying, issuing) = (self.multiplying(), self.instructions / SCALAR_RATE);
        let mapping = CHAIN_INSTRUCTION * issuing;
        let hidden = CHAIN_HIDDEN * (self.parts - 1.0) * multiplying.min(mapping);
        let groups = self.warps / 4.0;
        let alone =
            (multiplying + mapping - hidden) / groups.min(1.0 + CHAIN_WARPS * (groups - 1.0));
        let latency = (alone + CHAIN_WAIT * (self.parts + self.pieces)) / self.together;
        if self.engine == Engine::Scalar {
            multiplying += issuing;
        }
        let waiting = self.pieces * COPY_LATENCY / (self.ahead * self.together);
        let step = overlapped([
            multiplying,
            mapping,
            latency,
            self.step_bytes / CACHE_RATE,
            waiting,
        ]);
        let crowding = libm::exp(CHAIN_CROWDING * self.registers_short);
        self.blocks * (self.steps * step + CHAIN_ENDS / self.together) * crowding
    }
}
