//! Device memory from the context's pool, allocated and freed in the order of one stream.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use cudarc::driver::sys::{CUresult, CUstream};
use cudarc::driver::{DriverError, result};

use super::stream::{Entered, Stream};
use crate::Result;

pub struct Buffer {
    stream: Arc<Stream>,
    /// Zero for an empty buffer.
    address: u64,
    bytes: usize,
    /// The capture whose graph allocates it.
    capture: Option<u64>,
}

impl Entered<'_> {
    /// Refuses more than the whole device holds.
    pub fn check_size(&self, bytes: usize) -> Result<()> {
        match bytes > self.stream.context.memory_bytes {
            true => Err(self.stream.context.exhausted(bytes)),
            false => Ok(()),
        }
    }

    /// Memory with arbitrary contents.
    pub fn allocate(&self, bytes: usize) -> Result<Buffer> {
        let (context, cuda) = (self.stream.context, &self.stream.cuda);
        self.check_size(bytes)?;
        self.check_captor()?;
        let address = match bytes {
            0 => 0,
            // SAFETY: the pool and the stream are live, and of the current context.
            _ => match unsafe {
                result::mem_pool::alloc_async(context.pool, bytes, cuda.cu_stream())
            } {
                Err(DriverError(CUresult::CUDA_ERROR_OUT_OF_MEMORY)) => {
                    // SAFETY: the pool is live; it gives up only what is not in use.
                    _ = unsafe { result::mem_pool::trim_to(context.pool, 0) };
                    return Err(context.exhausted(bytes));
                }
                address => address?,
            },
        };
        Ok(Buffer {
            stream: Arc::clone(self.stream),
            address,
            bytes,
            capture: self.capture,
        })
    }
}

/// Buffers that were dropped where their stream could not free them: during a capture, or on
/// another thread than a per-thread stream's.
#[derive(Default)]
pub struct Deferred {
    addresses: Mutex<Vec<u64>>,
    /// Spares a warm call the lock.
    any: AtomicBool,
}

impl Deferred {
    fn push(&self, address: u64) {
        let mut addresses = self
            .addresses
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        addresses.push(address);
        self.any.store(true, Relaxed);
    }

    pub fn is_empty(&self) -> bool {
        !self.any.load(Relaxed)
    }

    /// `stream` is of the current context, is not being captured, and comes after every use.
    pub(super) fn free_on(&self, stream: CUstream) {
        if self.is_empty() {
            return;
        }
        let mut addresses = self
            .addresses
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        self.any.store(false, Relaxed);
        for address in addresses.drain(..) {
            // SAFETY: its buffer has been dropped, and nothing else frees it.
            _ = unsafe { result::free_async(address, stream) };
        }
    }
}

impl Buffer {
    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn clear(&mut self) -> Result<()> {
        let entered = self.stream.enter()?;
        let stream = entered.stream;
        if self.bytes > 0 {
            // SAFETY: the range is this buffer's own.
            unsafe {
                result::memset_d8_async(self.address, 0, self.bytes, stream.cuda.cu_stream())
            }?;
        }
        Ok(())
    }

    /// `source` is of the same stream and size.
    pub fn copy_from(&mut self, source: &Buffer) -> Result<()> {
        assert!(source.bytes == self.bytes && Arc::ptr_eq(&source.stream, &self.stream));
        let entered = self.stream.enter()?;
        let stream = entered.stream.cuda.cu_stream();
        if self.bytes > 0 {
            // SAFETY: each range is its buffer's own, and both are ordered on the stream.
            unsafe { result::memcpy_dtod_async(self.address, source.address, self.bytes, stream) }?;
        }
        Ok(())
    }

    pub fn upload(&mut self, contents: &[u8]) -> Result<()> {
        assert_eq!(contents.len(), self.bytes);
        let entered = self.stream.enter_to("copy from the host")?;
        let stream = entered.stream.cuda.cu_stream();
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
        match self.stream.visit() {
            // A graph may free only what it allocates itself.
            Ok((_current, capture)) if capture.is_none() || capture == self.capture => {
                // SAFETY: every use was queued on this stream. The call fails, with nothing to
                // free, for the memory of a graph that was never launched.
                _ = unsafe { result::free_async(self.address, self.stream.cuda.cu_stream()) };
            }
            _ => self.stream.deferred.push(self.address),
        }
    }
}
