//! What the runtime needs to start one kernel.

use serde::{Deserialize, Serialize};

use crate::kernel::Dimension;
use crate::schedule::Buffer;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Launch {
    /// CUDA C that defines [`Launch::ENTRY`]. It must be compiled with `--fmad=false`.
    pub source: String,
    /// Whether the source needs the architecture's own extensions, as in `sm_90a`.
    pub arch_specific: bool,
    /// Never empty.
    pub grid: [u32; 3],
    pub block: u32,
    /// Dynamic shared memory. Above 48 KiB the function must opt in.
    pub shared_bytes: u32,
    pub arguments: Vec<Argument>,
    pub maps: Vec<TensorMap>,
}

/// What the driver needs to describe a [`Window`](crate::kernel::Window) to the copy engine.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TensorMap {
    pub buffer: Buffer,
    pub start_bytes: u64,
    pub element_bytes: u32,
    pub dimensions: Vec<Dimension>,
    /// The size of a box in the first two dimensions.
    pub spans: [u32; 2],
}

impl Launch {
    pub const ENTRY: &str = "opforge_kernel";
}

/// One kernel parameter. Each but a map can be passed from an eight-byte little-endian slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Argument {
    Buffer(Buffer),
    /// By position in [`Launch::maps`].
    Map(usize),
    /// The launch-time integer at this position, as an `i64`.
    Int(u32),
    /// The launch-time real at this position, as an `f32`.
    Real32(u32),
    /// The launch-time real at this position, as an `f64`.
    Real64(u32),
    /// A constant of the plan; a four-byte parameter takes its low half.
    Constant(i64),
    /// The address of three `i64`s, to which a kernel stores a fault's code and then its numbers.
    FaultFlag,
    /// The non-zero `u32` code of the program's check at this position.
    FaultCode(usize),
}
