//! The one error type.

use cudarc::driver::DriverError;

/// The result of anything in opforge that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong. The [`Display`](std::fmt::Display) text names the cause.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A call was refused before anything ran: a wrong shape or device, a failed `assert!`.
    #[error("{op}: {message}")]
    #[non_exhaustive]
    Call {
        /// The op's name.
        op: String,
        /// What is wrong, with the argument and the numbers.
        message: String,
    },
    /// An op met an index, divisor or range in its data that it cannot use.
    #[error("{op}: fault: {message}")]
    #[non_exhaustive]
    Fault {
        /// The op's name.
        op: String,
        /// The kind of fault, its line and, for a read or a write, the tensor, the index and its bound.
        message: String,
    },
    /// A tensor or view cannot have the shape, strides or memory asked for.
    #[error("{0}")]
    Layout(String),
    /// The text of an op has a mistake.
    #[error("{0}")]
    Declaration(String),
    /// A file of tensors cannot be read or written, or lacks what was asked for.
    #[error("{0}")]
    File(String),
    /// An allocation failed. The device still works.
    #[error("out of memory on {device}: {bytes} bytes were asked for")]
    #[non_exhaustive]
    OutOfMemory {
        /// The device, as it displays.
        device: String,
        /// The size of the allocation.
        bytes: usize,
    },
    /// The driver, NVRTC or the GPU is missing, or they do not fit together.
    #[error("{0}")]
    Setup(String),
    /// NVRTC refused a generated kernel, which is a bug in opforge. Holds NVRTC's log.
    #[error("NVRTC refused a generated kernel: {0}")]
    Compile(String),
    /// The CUDA driver reported an error, or a stream was used in a way that it cannot be.
    #[error("CUDA: {0}")]
    Cuda(String),
}

impl Error {
    pub(crate) fn call(op: &str, message: impl ToString) -> Self {
        Self::Call {
            op: op.to_owned(),
            message: message.to_string(),
        }
    }

    pub(crate) fn fault(op: &str, message: impl ToString) -> Self {
        Self::Fault {
            op: op.to_owned(),
            message: message.to_string(),
        }
    }
}

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        // Only the code is printed: its description would load the driver, and panic without one.
        Self::Cuda(format!("{:?}", error.0))
    }
}
