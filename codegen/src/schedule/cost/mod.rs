//! The cost model: what a kernel asks of each part of the GPU, and the time that follows from it.
//!
//! `count` takes the counts from a lowered kernel, `product::demand` works them out for a tiled
//! product, and `model` turns either into cycles. So any two schedules can be compared.

mod count;
mod live;
mod model;
mod sample;

use serde::Serialize;

pub use count::instructions;
pub use model::{BETWEEN_KERNELS, least, least_in_loops, pass};

use crate::target::{Engine, Target};

/// What a kernel does. Counts are for one warp, averaged over the warps.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Rating {
    pub warps: f64,
    pub instructions: f64,
    /// Reads and writes of global memory, and the cache lines touched by each, summed.
    pub accesses: f64,
    pub lines: f64,
    /// Passes that the data of global accesses make through the L1 cache.
    pub passes: f64,
    /// Passes through the banks of shared memory.
    pub bank_passes: f64,
    /// Distinct cache lines that are read.
    pub lines_read: f64,
    pub lines_written: f64,
    /// Written sectors that one access fills only in part.
    pub sectors_torn: f64,
    /// Trips to memory that must follow one another.
    pub round_trips: f64,
    /// Whether they find their data in the L2 cache, having asked ahead.
    pub prefetches: bool,
    pub barriers: f64,
    /// The barriers again, if they are where a team's warps combine their totals.
    pub team_barriers: f64,
    /// The barriers again, if they are between the blocks of a cluster.
    pub cluster_barriers: f64,
    pub registers: f64,
    /// The registers that do not fit, even if each read waits until its value is used.
    pub spilled: f64,
    /// The warps that one multiprocessor can hold.
    pub resident_warps: f64,
    pub resident_blocks: f64,
    /// The least traffic of the whole kernel.
    pub bytes: f64,
    pub elements: f64,
    /// The bytes that several passes over a row read, and those that the later passes read again.
    pub revisited_bytes: f64,
    pub reread_bytes: f64,
    /// For a tiled product, these counts stand in for all the above but `bytes`.
    pub pipeline: Option<Pipelined>,
    /// Likewise for a chain.
    pub chain: Option<Chained>,
    /// The predicted time, with a charge for being slow to compile.
    pub cycles: f64,
    pub compile_charge: f64,
    /// The time of a copy of as many bytes, as a share of that.
    pub efficiency: f64,
    /// Whether issuing the instructions takes longer than moving the bytes.
    pub arithmetic_bound: bool,
}

impl Rating {
    /// For a tiled product that must move `bytes`.
    pub(crate) fn of_pipeline(pipeline: Pipelined, bytes: f64, target: Target) -> Rating {
        let mut rating = Rating {
            pipeline: Some(pipeline),
            bytes,
            ..Rating::default()
        };
        model::predict(&mut rating, target.multiprocessors.into());
        rating
    }

    /// Likewise for a chain.
    pub(crate) fn of_chain(chain: Chained, bytes: f64, target: Target) -> Rating {
        let mut rating = Rating {
            chain: Some(chain),
            bytes,
            ..Rating::default()
        };
        model::predict(&mut rating, target.multiprocessors.into());
        rating
    }
}

/// The instructions of a tiled product, and the part of the tile that each of their teams owns.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Multiplier {
    pub engine: Engine,
    pub element_bytes: f64,
    pub own: [f64; 2],
}

/// What one factor of a tiled product asks of one multiprocessor, beyond copies of whole vectors.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Feeding {
    /// Elements that are copied one at a time, and those that are computed.
    pub gathered: f64,
    pub computed: f64,
    /// Those of either kind whose address takes divisions of its own, at every step.
    pub divided: f64,
    /// How many elements apart neighbouring threads read those.
    pub pace: f64,
    /// Elements in lines that run the way that the instructions like less.
    pub crosswise: f64,
    /// Multiply-adds that go to padding.
    pub padding: f64,
    /// Results, times how much further apart this factor's order puts them.
    pub scattered: f64,
}

/// How the results of one streamed tile leave.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Streamed {
    pub peers: f64,
    /// The bytes that leave in boxes, and those of them that must wait for a buffer.
    pub boxed_bytes: f64,
    pub unbuffered_bytes: f64,
    /// The results that threads store.
    pub loose: f64,
}

/// What a tiled product asks of the busiest multiprocessor.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Pipelined {
    pub multiplier: Multiplier,
    pub feeding: [Feeding; 2],
    pub streamed: Option<Streamed>,
    /// Its tiles, how many of them run together, and their warps.
    pub blocks: f64,
    pub together: f64,
    pub warps: f64,
    /// A block's steps and sums, and the terms and the bytes of a step.
    pub steps: f64,
    pub area: f64,
    pub depth: f64,
    pub step_bytes: f64,
    /// Those of all its threads that decode a step's factor, or scale its sums.
    pub instructions: f64,
    /// The steps that shared memory holds, and by how many the copies run ahead.
    pub stages: f64,
    pub ahead: f64,
    /// How many more registers a thread would like than it can have.
    pub registers_short: f64,
    /// How many factors have lines along the sum, and how many pass through registers to `wgmma`.
    pub along_depth: f64,
    pub from_registers: f64,
}

/// What a chain asks of the busiest multiprocessor.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Chained {
    pub engine: Engine,
    /// Its blocks, how many of them run together, and the warps and the steps of each.
    pub blocks: f64,
    pub together: f64,
    pub warps: f64,
    pub steps: f64,
    /// The parts of a step, and by how many steps the copies run ahead.
    pub parts: f64,
    pub ahead: f64,
    /// A step's multiply-adds, the bytes that they fetch from shared memory, the bytes that it copies,
    /// and the instructions of all its threads.
    pub multiply_adds: f64,
    pub fetched_bytes: f64,
    pub step_bytes: f64,
    pub instructions: f64,
    pub wgmmas: f64,
    /// Into how many copies a step's vectors are cut.
    pub pieces: f64,
    pub registers_short: f64,
}
