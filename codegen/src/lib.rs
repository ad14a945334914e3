//! The compiler: declarations → op IR → schedules → kernel IR → CUDA text. No GPU and no I/O.
//!
//! ```
//! use opforge_codegen::front::bind::{Arg, Binding, TensorType, bind};
//! use opforge_codegen::front::syntax::parse_file;
//! use opforge_codegen::plan::{Layout, Request, Target, plan};
//! use opforge_codegen::{DType, transform};
//!
//! // Tokens → a checked declaration.
//! let text = "#[op] fn total(x: [f32; [R, L]]) -> [f32; [R]] { |r| sum(0..L, |t| x[[r, t]]) }";
//! let decl = &parse_file(text)?[0];
//!
//! // With a call's types and shapes → the op IR.
//! let (dtype, shape) = (DType::F32, vec![64, 1000]);
//! let args = vec![Arg::Tensor(TensorType { dtype, shape })];
//! let bound = bind(decl, &Binding { args, ..Binding::default() })?;
//!
//! // The passes → maps alone, which the CPU can run.
//! let prepared = transform::prepare(bound)?;
//!
//! // With layouts and a GPU → schedules → the kernel IR → CUDA C.
//! let request = Request {
//!     target: Target::typical(90),
//!     inputs: vec![Layout::contiguous(&[64, 1000])],
//!     outputs: vec![Layout::contiguous(&[64])],
//!     accumulate: false,
//!     generic: false,
//!     tf32: false,
//!     choice: None,
//! };
//! let plan = plan(&prepared, &request)?;
//! println!("{prepared}{}{}", plan.explanation, plan.kernels[0]);
//! assert!(plan.launches[0].source.contains("__shfl_xor_sync"));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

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
