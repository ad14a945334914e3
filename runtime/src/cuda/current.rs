//! The two things that the driver keeps for each thread, which opforge sets and then puts back.

use cudarc::driver::sys::{self, CUcontext, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, DriverError, result};

/// While this lives, its context is current and the thread cannot ruin a capture of another stream.
///
/// A capture forbids its own thread, or in global mode every thread, to allocate, free, load or
/// wait, since the graph would not repeat those. The relaxed mode lifts that. Waiting for a whole
/// context ruins a capture in any mode, so opforge never asks for it.
pub struct Current {
    /// The context to go back to. A thread that had none keeps ours, which saves the next switch.
    previous: Option<CUcontext>,
    mode: CUstreamCaptureMode,
}

impl Current {
    /// For work that makes some context current by itself. The driver must have been started.
    pub fn keep() -> Result<Self, DriverError> {
        let previous = result::ctx::get_current()?;
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the pointer is to a live mode.
        unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) }.result()?;
        Ok(Self { previous, mode })
    }

    pub fn set(context: &CudaContext) -> Result<Self, DriverError> {
        let mut current = Self::keep()?;
        match current.previous == Some(context.cu_ctx()) {
            true => current.previous = None,
            // SAFETY: the context is live.
            false => unsafe { result::ctx::set_current(context.cu_ctx()) }?,
        }
        Ok(current)
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        // SAFETY: the pointer is to a live mode, and the context was current on this thread.
        unsafe {
            _ = sys::cuThreadExchangeStreamCaptureMode(&mut self.mode);
            if let Some(previous) = self.previous {
                _ = result::ctx::set_current(previous);
            }
        }
    }
}
