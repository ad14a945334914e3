//! Checks for your own ops: the GPU against the CPU, and gradients against finite differences.
//!
//! ```
//! use opforge::{Device, Tensor, op, testing};
//!
//! #[op]
//! fn cube<T: Float>(x: [T; [L]]) -> [T; [L]] {
//!     |i| x[[i]].powi(3)
//! }
//!
//! let x = Tensor::from_slice(&Device::cpu(), &[0.5_f32, -1.0, 2.0], &[3])?;
//! let report = testing::check(&cube::call(&x))?;
//! assert_eq!(report.slopes_checked, 3);
//! # Ok::<(), testing::Failure>(())
//! ```

mod devices;
mod host;
mod slopes;

use std::fmt;

use opforge_runtime::call::glue::raw_call;

use crate::{Call, Device, Error};

/// What a check that passed has covered.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// The GPU that was compared with the CPU; `None` on a machine without one.
    pub gpu: Option<Device>,
    /// How many gradient elements were compared with finite differences.
    pub slopes_checked: usize,
}

/// Why a check did not pass. Its `Debug` form is its message, so `unwrap` reads well.
#[derive(Clone)]
#[non_exhaustive]
pub enum Failure {
    /// The call could not be run.
    Error(Error),
    /// Two ways to compute a value disagree.
    #[non_exhaustive]
    Mismatch {
        /// The op, the tensor, and the two ways.
        what: String,
        /// The first element at which they disagree.
        index: Vec<usize>,
        /// The value of the GPU, or of the derived gradient.
        found: f64,
        /// The value of the CPU, or of finite differences.
        expected: f64,
    },
}

/// Runs [`check_devices`], then compares each float input's gradient with finite differences.
///
/// The differences are taken on the CPU, in `f64` as far as the op's types allow, at up to 64
/// elements of each input; each costs two runs of the op, so keep the inputs small. At a kink, any
/// gradient between the slopes on either side passes. An op that uses `detach` to change its
/// gradient fails here by design: use [`check_devices`] alone.
///
/// # Errors
/// The first mismatch, with its index and both values; or the call's own error.
pub fn check<O>(call: &Call<'_, O>) -> Result<Report, Failure> {
    let mut report = check_devices(call)?;
    report.slopes_checked = slopes::check(raw_call(call))?;
    Ok(report)
}

/// Compares the outputs, and the gradients for fixed pseudo-random cotangents, of the GPU with
/// those of the CPU: integers exactly, floats within the rounding of their type.
///
/// The call's tensors may be on either; they are copied to the other. With no GPU, the CPU alone
/// runs and [`Report::gpu`] is `None`. An op with `&mut` parameters runs on copies, which are
/// compared too, and the call's own tensors stay as they are.
///
/// # Errors
/// The first mismatch, with its index and both values; or the call's own error.
pub fn check_devices<O>(call: &Call<'_, O>) -> Result<Report, Failure> {
    Ok(Report {
        gpu: devices::check(raw_call(call))?,
        slopes_checked: 0,
    })
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Error(error)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Error(error) => write!(f, "{error}"),
            Self::Mismatch {
                what,
                index,
                found,
                expected,
            } => write!(f, "{what}: at {index:?}, {found} against {expected}"),
        }
    }
}

impl fmt::Debug for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self}")
    }
}

impl std::error::Error for Failure {}
