//! Device memory from the context's pool, allocated and freed in the order of one stream.

use std::sync::{Arc, PoisonError};

use cudarc::driver::sys::CUresult;
use cudarc::driver::{DriverError, result};

use super::stream::{Entered, Stream};
use crate::{Error, Result};

pub struct Buffer {
    stream: Arc<Stream>,
    /// Zero for an empty buffer.
    address: u64,
    bytes: usize,
    /// Allocated by a node of a graph.
    captured: bool,
}

impl Entered<'_> {
    fn exhausted(self, bytes: usize) -> Error {
        let device = self.stream.to_string();
        Error::OutOfMemory { device, bytes }
    }

    /// Refuses more than the whole device holds.
    pub fn check_size(self, bytes: usize) -> Result<()> {
        match bytes > self.stream.context.memory_bytes {
            true => Err(self.exhausted(bytes)),
            false => Ok(()),
        }
    }

    /// Memory with arbitrary contents.
    pub fn allocate(self, bytes: usize) -> Result<Buffer> {
        let (context, cuda) = (self.stream.context, &self.stream.cuda);
        self.check_size(bytes)?;
        let address = match bytes {
            0 => 0,
            // SAFETY: the pool and the stream are live, and of the current context.
            _ => match unsafe {
                result::mem_pool::alloc_async(context.pool, bytes, cuda.cu_stream())
            } {
                Err(DriverError(CUresult::CUDA_ERROR_OUT_OF_MEMORY)) => {
                    // SAFETY: the pool is live; it gives up only what is not in use.
                    _ = unsafe { result::mem_pool::trim_to(context.pool, 0) };
                    return Err(self.exhausted(bytes));
                }
                address => address?,
            },
        };
        Ok(Buffer {
            stream: Arc::clone(self.stream),
            address,
            bytes,
            captured: self.capturing,
        })
    }
}

impl Stream {
    /// Frees the buffers that were dropped during a capture.
    pub(super) fn free_deferred(&self) {
        let mut deferred = self.deferred.lock().unwrap_or_else(PoisonError::into_inner);
        for address in deferred.drain(..) {
            // SAFETY: its buffer has been dropped, and nothing else frees it.
            _ = unsafe { result::free_async(address, self.cuda.cu_stream()) };
        }
    }
}

impl Buffer {
    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn clear(&mut self) -> Result<()> {
        let stream = self.stream.enter()?.stream;
        if self.bytes > 0 {
            // SAFETY: the range is this buffer's own.
            unsafe {
                result::memset_d8_async(self.address, 0, self.bytes, stream.cuda.cu_stream())
            }?;
        }
        Ok(())
    }

    pub fn upload(&mut self, contents: &[u8]) -> Result<()> {
        assert_eq!(contents.len(), self.bytes);
        let stream = self
            .stream
            .enter_to("copy from the host")?
            .stream
            .cuda
            .cu_stream();
        if self.bytes > 0 {
            // SAFETY: the sizes match, and the wait keeps `contents` borrowed until it has been
            // read, which for pinned memory is after the copy call returns.
            unsafe {
                result::memcpy_htod_async(self.address, contents, stream)?;
                result::stream::synchronize(stream)?;
            }
        }
        Ok(())
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if self.bytes == 0 {
            return;
        }
        let stream = &self.stream;
        if stream.belongs_to_another_thread() {
            _ = stream.context.cuda.synchronize();
        } else if stream.enter().is_ok_and(|entered| entered.capturing) && !self.captured {
            let mut deferred = stream
                .deferred
                .lock()
                .unwrap_or_else(PoisonError::into_inner);
            return deferred.push(self.address);
        }
        // SAFETY: every use was queued on this stream, or has finished. The call fails, with
        // nothing to free, for the memory of a graph that was never launched.
        _ = unsafe { result::free_async(self.address, stream.cuda.cu_stream()) };
    }
}
