//! The compiler: declarations → op IR → schedules → kernel IR → CUDA text. No GPU and no I/O.

#![forbid(unsafe_code)]

mod dtype;
pub mod front;
pub mod ir;
pub mod transform;

#[cfg(feature = "gpu")]
mod emit;
#[cfg(feature = "gpu")]
mod kernel;
#[cfg(feature = "gpu")]
mod lower;
#[cfg(feature = "gpu")]
pub mod plan;
#[cfg(feature = "gpu")]
mod schedule;
#[cfg(feature = "gpu")]
mod target;

pub use dtype::DType;
