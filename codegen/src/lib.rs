//! The compiler: declarations → op IR → passes → CUDA text. No GPU and no I/O.

#![forbid(unsafe_code)]

mod dtype;

pub use dtype::DType;
