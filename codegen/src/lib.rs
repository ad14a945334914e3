//! The compiler: declarations → op IR → passes → CUDA text. No GPU and no I/O.

#![forbid(unsafe_code)]

pub mod contraction;
mod dtype;
pub mod front;
#[cfg(feature = "gpu")]
pub mod gpu;
pub mod ir;
pub mod transform;

pub use dtype::DType;
