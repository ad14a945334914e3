//! Devices, tensors, NVRTC, caches, launch and CPU execution.
//!
//! Only what the `opforge` crate documents is public API.

pub mod cache;
pub mod call;
mod counters;
pub mod cpu;
pub mod cuda;
mod device;
mod display;
mod element;
mod error;
mod f8;
#[cfg(feature = "safetensors")]
pub mod files;
mod layout;
mod lent;
#[cfg(feature = "ndarray")]
mod ndarray;
pub mod raw;
mod tensor;
#[cfg(feature = "text")]
pub mod text;
pub mod threads;
mod view;

pub use counters::Counters;
pub use cudarc;
pub use device::Device;
pub use element::{Element, Float, Int, dtype_of};
pub use error::{Error, Result};
pub use f8::{f8e4m3, f8e5m2};
pub use half::{bf16, f16};
pub use tensor::Tensor;
pub use view::{AsView, AsViewMut, View, ViewMut};
