//! The compiler: declarations → op IR → passes → CUDA text. No GPU and no I/O.

#![forbid(unsafe_code)]

pub mod bind;
pub mod contraction;
pub mod decl;
mod dtype;
#[cfg(feature = "gpu")]
pub mod gpu;
pub mod ir;
pub mod oracle;
pub mod passes;
#[cfg(feature = "syntax")]
pub mod syntax;

pub use dtype::DType;
