//! Device memory that belongs to a context, not to a stream: any stream or graph may use it.

use cudarc::driver::sys::CUresult;
use cudarc::driver::{DriverError, result};

use super::Context;
use crate::Result;

pub struct Resident {
    context: &'static Context,
    /// Zero if there are no bytes.
    pub address: u64,
}

impl Resident {
    /// The contents are on the device when this returns. No caller's stream is touched.
    pub fn new(context: &'static Context, contents: &[u8]) -> Result<Self> {
        let mut resident = Self {
            context,
            address: 0,
        };
        if contents.is_empty() {
            return Ok(resident);
        }
        let _current = context.make_current()?;
        // SAFETY: the allocation has the size of `contents`, which outlast the wait for the copy.
        unsafe {
            resident.address = match result::malloc_sync(contents.len()) {
                Err(DriverError(CUresult::CUDA_ERROR_OUT_OF_MEMORY)) => {
                    return Err(context.exhausted(contents.len()));
                }
                address => address?,
            };
            result::memcpy_htod_async(resident.address, contents, context.errands)?;
            result::stream::synchronize(context.errands)?;
        }
        Ok(resident)
    }
}

impl Drop for Resident {
    fn drop(&mut self) {
        if self.address != 0
            && let Ok(_current) = self.context.make_current()
        {
            // SAFETY: nothing will queue a use of it again, and the driver waits for all queued
            // work before it frees memory that is not from a pool.
            _ = unsafe { result::free_sync(self.address) };
        }
    }
}

impl Context {
    /// Waits for the work that is queued on every stream, as freeing resident memory does. Unlike
    /// `cuCtxSynchronize`, that leaves captures intact.
    pub(super) fn drain(&'static self) -> Result<()> {
        Resident::new(self, &[0]).map(drop)
    }
}
