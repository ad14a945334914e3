//! Declare a tensor op by its index math; get a tuned CUDA kernel, its gradients and a CPU path.

#![forbid(unsafe_code)]
#![warn(missing_docs)]

// Lets `#[op]` name this crate from within it.
extern crate self as opforge;

pub mod testing;

/// Ops from text at run time. Needs the `text` feature.
///
/// ```
/// use opforge::{Device, Tensor, text};
///
/// let source = "#[op] fn scale(x: [f32; [L]], by: f32) -> [f32; [L]] { |i| by * x[[i]] }";
/// let scale = text::Op::parse(source, "scale")?;
/// let x = Tensor::from_slice(&Device::cpu(), &[1.0_f32, 2.0], &[2])?;
/// let y: Tensor<f32> = scale.arguments().tensor("x", &x).set("by", 3).call()?.run()?;
/// assert_eq!(y.to_vec()?, [3.0, 6.0]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[cfg(feature = "text")]
pub mod text {
    pub use opforge_runtime::text::{Arguments, Op};
}

pub use opforge_runtime::call::{Call, Destination, Outputs, Together, together};
pub use opforge_runtime::{
    AsView, AsViewMut, Counters, Device, Element, Error, Float, Int, Result, Tensor, View, ViewMut,
    bf16, cudarc, f16,
};

/// For `#[op]` and for opforge's own crates and benchmarks. Any release may change it.
#[doc(hidden)]
pub mod __private {
    pub use opforge_codegen as codegen;
    pub use opforge_runtime as runtime;
    pub use opforge_runtime::call::glue::*;
    pub use opforge_runtime::call::{Argument, Tune};
    pub use opforge_runtime::dtype_of;
}
