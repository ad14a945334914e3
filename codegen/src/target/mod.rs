//! What each GPU architecture offers, as data.

mod matrix;
mod spread;

pub use matrix::{Engine, Matrix};
pub use spread::Spread;

pub const WARP: i64 = 32;
/// The most threads in a block.
pub const BLOCK_THREADS: i64 = 1024;
/// The widest access, in bytes.
pub const VECTOR_BYTES: i64 = 16;
/// A line of the L1 cache, and one row of the banks of shared memory.
pub const LINE_BYTES: i64 = 128;
/// The least that moves between the caches.
pub const SECTOR_BYTES: i64 = 32;
/// A swizzled layout repeats after eight lines, and so must start at a multiple of this.
pub const SWIZZLE_BYTES: i64 = 8 * LINE_BYTES;
/// The 32-bit registers of one multiprocessor, and the most that a thread can have.
pub const REGISTERS: i64 = 65536;
pub const THREAD_REGISTERS: i64 = 255;
/// What the driver keeps of a multiprocessor's shared memory for each block.
pub const RESERVED_SHARED_BYTES: i64 = 1024;

/// The limits of the device that a plan is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Target {
    /// The compute capability, as in `sm_90`.
    pub arch: u32,
    pub multiprocessors: u32,
    pub threads_per_multiprocessor: u32,
    /// The most dynamic shared memory that a block can opt in to.
    pub shared_bytes: u32,
    /// The most blocks that there is room for in a cluster, which a slice of a GPU may limit.
    pub cluster_room: u32,
}

impl Target {
    /// The best-known device of an architecture, for planning with no GPU at hand.
    pub fn typical(arch: u32) -> Target {
        let (multiprocessors, threads_per_multiprocessor, shared_kib) = match arch {
            ..80 => (40, 1024, 64),
            80 => (108, 2048, 163),
            81..89 => (82, 1536, 99),
            89 => (128, 1536, 99),
            90..100 => (132, 2048, 227),
            100..110 => (148, 2048, 227),
            _ => (170, 1536, 99),
        };
        Target {
            arch,
            multiprocessors,
            threads_per_multiprocessor,
            shared_bytes: shared_kib * 1024,
            cluster_room: 8,
        }
    }

    /// Whether it has `cp.async`.
    pub fn copies_asynchronously(self) -> bool {
        self.arch >= 80
    }

    /// Whether it has a copy engine for boxes, and can move registers between warps.
    pub fn copies_boxes(self) -> bool {
        self.arch == 90
    }

    /// Whether a kernel's blocks can start, and wait, while the kernel before it ends.
    pub fn overlaps_launches(self) -> bool {
        self.arch >= 90
    }

    /// The most blocks that can run as one cluster. Later, smaller chips do not promise eight.
    pub fn largest_cluster(self) -> i64 {
        if (90..110).contains(&self.arch) {
            self.cluster_room.into()
        } else {
            1
        }
    }
}
