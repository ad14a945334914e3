//! What the scheduler is asked.

use crate::target::Target;

/// How a caller's tensor lies in memory.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    /// In elements, and never negative.
    pub strides: Vec<i64>,
    /// The largest power of two, up to 16, that divides the address of the first element.
    pub alignment: usize,
}

impl Layout {
    /// Row-major, at the start of an allocation.
    pub fn contiguous(shape: &[i64]) -> Layout {
        let mut strides = vec![1_i64; shape.len()];
        for axis in (1..shape.len()).rev() {
            strides[axis - 1] = strides[axis].saturating_mul(shape[axis]);
        }
        Layout {
            strides,
            alignment: 16,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Request {
    pub target: Target,
    /// By input position. The entry of an input that the program does not read is ignored.
    pub inputs: Vec<Layout>,
    pub outputs: Vec<Layout>,
    /// Add the results to what the outputs hold.
    pub accumulate: bool,
    /// Pass sizes at launch, so that other shapes can share the compiled kernels.
    pub generic: bool,
    /// Allow TF32 in `f32` matrix products.
    pub tf32: bool,
    /// For calibration: take each kernel's candidate schedule of this rank, not the best-rated.
    /// Whatever can run in tiles then does.
    pub choice: Option<usize>,
}

impl Request {
    /// The [`Request::choice`] that runs every product in its best-rated loops.
    pub const UNTILED: usize = usize::MAX;
}
