#![doc = include_str!("../README.md")]
#![warn(missing_docs)]

mod autograd;
mod chain;
mod in_place;
mod recipe;
mod reuse;
mod storage;

use candle_core::{DType, Error, Result, Tensor, Var};
use opforge::__private::{Arguments, TensorOp};

/// Runs the op `O`, and gives a candle tensor, or a tuple of them.
///
/// `args` is the tuple of the op's arguments, with a `&Tensor` for each tensor. The results take
/// part in `backward`, with the op's derived gradients. For higher orders, see the crate's page. A `&mut`
/// parameter takes a `&Var`, and no gradient flows through an op that has one.
///
/// # Errors
/// If a dtype, shape, device or argument does not fit; the message names the op. On the CPU, also
/// if the op meets a fault.
pub fn apply<'a, O: TensorOp>(
    args: impl Arguments<O, &'a Tensor, &'a Var>,
) -> Result<O::Results<Tensor>> {
    apply_with::<O>(args, Settings::default())
}

/// As [`apply`], with settings.
///
/// # Errors
/// As [`apply`].
pub fn apply_with<'a, O: TensorOp>(
    args: impl Arguments<O, &'a Tensor, &'a Var>,
    settings: Settings,
) -> Result<O::Results<Tensor>> {
    let mut scalars = Vec::new();
    let given = Arguments::<O, _, _>::spread(args, &mut scalars, Var::as_tensor).into_iter();
    let (places, tensors): (Vec<_>, Vec<_>) =
        given.map(|(place, tensor)| (place, tensor.clone())).unzip();
    let recipe = recipe::new(O::decl(), scalars, places.clone(), settings)?;
    let results = match O::decl().first_mutable() {
        Some(_) => in_place::apply(&recipe, &places, &tensors)?,
        None => autograd::apply(recipe, tensors)?,
    };
    let mut results = results.into_iter();
    Ok(O::results(&mut || {
        results
            .next()
            .expect("an op gives one tensor for each output")
    }))
}

/// What a call's arguments do not say.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Settings {
    output_dtype: Option<DType>,
    tf32: bool,
}

impl Settings {
    /// Names the type parameters that no input has.
    pub fn output_dtype(mut self, dtype: DType) -> Self {
        self.output_dtype = Some(dtype);
        self
    }

    /// As [`opforge::Call::allow_tf32`], for the gradients too.
    pub fn allow_tf32(mut self, allow: bool) -> Self {
        self.tf32 = allow;
        self
    }
}

/// opforge's device for candle's `device`, on this thread.
///
/// candle's own read-backs know nothing of faults on a GPU, such as an index out of range. Call
/// [`synchronize`](opforge::Device::synchronize) on this to learn of them.
///
/// # Errors
/// For a Metal device; for a GPU if the `cuda` feature is off, or NVRTC is missing.
pub fn device(device: &candle_core::Device) -> Result<opforge::Device> {
    match device {
        candle_core::Device::Cpu => Ok(opforge::Device::cpu()),
        #[cfg(feature = "cuda")]
        candle_core::Device::Cuda(gpu) => {
            opforge::Device::from_stream(gpu.cuda_stream()).map_err(Error::wrap)
        }
        other => Err(Error::msg(format!(
            "opforge cannot run on {:?}: it needs the CPU, or a CUDA device and opforge-candle's `cuda` feature",
            other.location()
        ))),
    }
}
