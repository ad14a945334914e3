//! What `#[op]` expands to. For
//!
//! ```text
//! #[op]
//! pub fn linear<T: Float>(x: [T; [B, K]], bias: Option<[T; [K]]>, k: usize) -> [T; [B, K]]
//! ```
//!
//! the macro emits, in outline and with every path under `opforge::__private`:
//!
//! ```text
//! pub fn linear<T: Float>(x: &dyn AsView<T>, bias: Option<&dyn AsView<T>>, k: usize)
//!     -> Result<Tensor<T>> { linear::call(x, bias, k).run() }
//!
//! impl linear {
//!     pub fn call<'a, T: Float>(x: &'a dyn AsView<T>, bias: Option<&'a dyn AsView<T>>, k: usize)
//!         -> Call<'a, Tensor<T>>
//!     {
//!         let args = vec![tensor(x), optional_tensor(bias), Argument::Value(Value::Int(k as i64))];
//!         call(DECL.get(), &[dtype_of::<T>()], args)
//!     }
//!
//!     pub fn vjp<'a, T: Float>(/* the same */, cotangent: &'a dyn AsView<T>) -> Gradients<'a, T> {
//!         let vjp = Vjp::new(Self::call(x, bias, k), vec![Some(view(cotangent))]);
//!         Gradients { x: vjp.gradient(0), bias: vjp.optional_gradient(1) }
//!     }
//! }
//! ```
//!
//! Tensors are trait objects so that `&tensor`, `Some(&view)` and `None` all coerce, and so that
//! an op is compiled once for each element type.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use opforge_codegen::DType;
use opforge_codegen::front::decl::{Decl, Value};

use super::{Argument, Call, GradientStep, Outputs, RawCall};
use crate::raw::{RawView, RawViewMut};
use crate::{AsView, AsViewMut, Element, Tensor, View, ViewMut};

pub fn view<'a, T: Element>(tensor: &'a dyn AsView<T>) -> RawView<'a> {
    tensor.view().raw
}

pub fn untyped<T>(view: View<'_, T>) -> RawView<'_> {
    view.raw
}

pub fn untyped_mut<T>(view: ViewMut<'_, T>) -> RawViewMut<'_> {
    view.raw
}

pub fn tensor<'a, T: Element>(tensor: &'a dyn AsView<T>) -> Argument<'a> {
    Argument::Tensor(view(tensor))
}

pub fn mutable_tensor<'a, T: Element>(tensor: &'a mut dyn AsViewMut<T>) -> Argument<'a> {
    Argument::Tensor(tensor.view_mut().raw.lend())
}

pub fn optional_tensor<'a, T: Element>(given: Option<&'a dyn AsView<T>>) -> Argument<'a> {
    given.map_or(Argument::Value(Value::None), tensor)
}

/// `args` has one entry for each of `Decl::params`, and `O` is what the op gives.
pub fn call<'a, O: Outputs>(
    decl: &'a Arc<Decl>,
    dtypes: &[DType],
    args: Vec<Argument<'a>>,
) -> Call<'a, O> {
    Call::new(
        RawCall::new(decl, dtypes.iter().copied().map(Some).collect(), args),
        0,
    )
}

/// The untyped core of a call.
pub fn raw_call<'a, 'c, O>(call: &'c Call<'a, O>) -> &'c RawCall<'a> {
    &call.raw
}

/// A call and its cotangents, from which each gradient is a call of its own.
pub struct Vjp<'a> {
    raw: RawCall<'a>,
    family: u64,
}

impl<'a> Vjp<'a> {
    /// `cotangents` has one entry for each output; `None` stands for zeros, and is what an integer
    /// output takes.
    pub fn new<O>(call: Call<'a, O>, cotangents: Vec<Option<RawView<'a>>>) -> Self {
        static FAMILIES: AtomicU64 = AtomicU64::new(1);
        let mut raw = call.raw;
        raw.steps = vec![GradientStep {
            cotangents,
            inputs: Vec::new(),
        }];
        Self {
            raw,
            family: FAMILIES.fetch_add(1, Ordering::Relaxed),
        }
    }

    /// The gradient of the tensor of `T`s at `param` among `Decl::params`.
    pub fn gradient<T: Element>(&self, param: usize) -> Call<'a, Tensor<T>> {
        self.optional_gradient(param)
            .expect("the parameter is a tensor")
    }

    /// As [`gradient`](Self::gradient), but `None` if the tensor was not given.
    pub fn optional_gradient<T: Element>(&self, param: usize) -> Option<Call<'a, Tensor<T>>> {
        let mut raw = self.raw.clone();
        raw.steps[0].inputs.push(self.raw.input_of(param)?);
        Some(Call::new(raw, self.family))
    }
}
