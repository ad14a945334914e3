//! The standard ops, all written in the op language.
//!
//! Each is an ordinary [`#[op]`](crate::op): call it as `conv2d(..)`, lazily as `conv2d::call(..)`,
//! for gradients as `conv2d::vjp(..)`, or from the body of your own op. Layouts, defaults and edge
//! rules are PyTorch's unless an op says otherwise. Where a shape starts with `..`, any number of
//! leading axes will do, and an `axis` below zero counts from the end.
//!
//! Settings travel in option structs, whose `new` takes what has no default:
//!
//! ```
//! use opforge::ops::{Conv2d, conv2d};
//! use opforge::{Device, Tensor};
//!
//! let device = Device::cpu();
//! let img = Tensor::<f32>::zeros(&device, &[1, 3, 32, 32])?;
//! let filters = Tensor::<f32>::zeros(&device, &[8, 3, 3, 3])?;
//! let out = conv2d(&img, &filters, None, Conv2d::new().stride([2, 2]).pad([1, 1]))?;
//! assert_eq!(out.shape(), [1, 8, 16, 16]);
//! # Ok::<(), opforge::Error>(())
//! ```

mod adaptive_pool;
mod attend;
mod avg_pool;
mod conv;
mod conv_transpose;
mod elementwise;
mod layout;
mod lookup;
mod loss;
mod matrix;
mod max_pool;
mod noise;
mod norm;
mod order;
mod quantized;
mod resize;
mod sample;
mod scan;
mod sequence;
mod unfold;
mod update;
mod windows;

pub use adaptive_pool::*;
pub use attend::*;
pub use avg_pool::*;
pub use conv::*;
pub use conv_transpose::*;
pub use elementwise::*;
pub use layout::*;
pub use lookup::*;
pub use loss::*;
pub use matrix::*;
pub use max_pool::*;
pub use noise::*;
pub use norm::*;
pub use order::*;
pub use quantized::*;
pub use resize::*;
pub use sample::*;
pub use scan::*;
pub use sequence::*;
pub use unfold::*;
pub use update::*;
