//! Declare a tensor op by its index math; get a tuned CUDA kernel, its gradients and a CPU path.

#![forbid(unsafe_code)]
#![warn(missing_docs)]

// Lets `#[op]` name this crate from within it.
extern crate self as opforge;

mod op_glue;
pub mod ops;
pub mod testing;
#[cfg(feature = "text")]
pub mod text;

/// Declares an op by its index math. `docs/language.md` in the repository describes the language.
///
/// ```
/// use opforge::{Device, Tensor, op};
///
/// /// Repeats each element `times` times.
/// #[op]
/// fn repeat<T: Float>(x: [T; [L]], times: usize) -> [T; [L * times]] {
///     |i| x[[i / times]]
/// }
///
/// let x = Tensor::from_slice(&Device::cpu(), &[1.0_f32, 2.0], &[2])?;
/// let y = repeat(&x, 2)?;
/// assert_eq!(y.to_vec()?, [1.0, 1.0, 2.0, 2.0]);
/// assert_eq!(repeat::call(&x, 3).shape()?, [6]);
/// assert_eq!(repeat::vjp(&x, 2, &y).x.run()?.to_vec()?, [2.0, 4.0]);
/// # Ok::<(), opforge::Error>(())
/// ```
///
/// An op `f` becomes a function, and a type of the same name:
///
/// | Item | Gives |
/// |---|---|
/// | `f(..)` | The result. A tensor argument is a reference to a [`Tensor`] or a [`View`], and a `&mut` one to a [`Tensor`] or a [`ViewMut`]. |
/// | `f::call(..)` | A lazy [`Call`]. |
/// | `f::vjp(.., cotangent)` | A struct with one lazy [`Call`] for each float input, named as it is. A tuple of outputs takes one cotangent for each that is not of integers. |
///
/// A module cannot share the type's name, so `mod pool; pub use pool::pool;` is an error.
///
/// On a function that gives `i64`, `real`, `bool` or a tuple of them, the attribute declares a helper that other ops can
/// call. On a struct, it declares options: it adds `new`, which takes the fields that have no
/// `#[default(..)]` and are no `Option`, and one method for each field. An op takes the struct as a
/// parameter marked `#[options]`.
///
/// `#[op(dynamic(offset, L))]` passes those integers and sizes at launch, so that many values
/// share one plan. `#[op(vjp = backward)]` names the op that gives the gradients. `#[op(crate = path)]` serves a renamed dependency.
pub use opforge_macros::op;
pub use opforge_runtime::call::{Call, Destination, Outputs, Saved, Together, together};
#[cfg(feature = "safetensors")]
pub use opforge_runtime::files::{AnyTensor, save_tensors};
pub use opforge_runtime::{
    AsView, AsViewMut, Counters, Device, Element, Error, Float, Int, Result, Tensor, View, ViewMut,
    bf16, cudarc, f8e4m3, f8e5m2, f16,
};

/// For `#[op]` and for opforge's own crates and benchmarks. Any release may change it.
#[doc(hidden)]
pub mod __private {
    pub use crate::op_glue::*;
    pub use crate::put_op_on_a_fn_to_call_it_from_an_op;
    pub use opforge_codegen as codegen;
    pub use opforge_codegen::front::decl::interface::offers;
    pub use opforge_codegen::front::decl::{StaticDecl, Value};
    pub use opforge_runtime as runtime;
    pub use opforge_runtime::call::glue::*;
    pub use opforge_runtime::call::{Argument, Tune};
    pub use opforge_runtime::dtype_of;
}

/// Compiles the Rust snippets of the manual.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../README.md")]
    struct Readme;
    #[doc = include_str!("../docs/language.md")]
    struct Language;
    #[doc = include_str!("../docs/ops.md")]
    struct Ops;
    #[doc = include_str!("../docs/gradients.md")]
    struct Gradients;
    #[doc = include_str!("../docs/state.md")]
    struct State;
    #[doc = include_str!("../docs/products.md")]
    struct Products;
    #[doc = include_str!("../docs/quantized.md")]
    struct Quantized;
    #[doc = include_str!("../docs/attention.md")]
    struct Attention;
    #[doc = include_str!("../docs/convolution.md")]
    struct Convolution;
    #[doc = include_str!("../docs/integration.md")]
    struct Integration;
    #[doc = include_str!("../docs/runtime.md")]
    struct Runtime;
    #[doc = include_str!("../docs/debugging.md")]
    struct Debugging;
}
