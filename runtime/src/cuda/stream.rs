//! A GPU device: one stream, on which all its work and memory are ordered, and its fault flag.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::thread::{self, ThreadId};

use cudarc::driver::sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
use cudarc::driver::{CudaSlice, CudaStream, DevicePtr, result};

use super::{Context, fault};
use crate::{Error, Result};

pub struct Stream {
    pub context: &'static Context,
    pub cuda: Arc<CudaStream>,
    /// Set for CUDA's per-thread stream, whose handle means another stream on every other thread.
    owner: Option<ThreadId>,
    /// Keeps the memory at `fault_address`.
    _fault_flag: CudaSlice<u32>,
    pub(super) fault_address: u64,
    /// Whether any plan with a check has been loaded, and so whether the flag is worth reading.
    pub(super) may_fault: AtomicBool,
    /// Allocations dropped during a capture, in which they cannot be freed.
    pub(super) deferred: Mutex<Vec<u64>>,
}

/// A stream whose context is current on this thread.
#[derive(Clone, Copy)]
pub struct Entered<'a> {
    pub stream: &'a Arc<Stream>,
    pub capturing: bool,
}

impl Stream {
    /// The one `Stream` of a cudarc stream.
    pub fn of(cuda: Arc<CudaStream>) -> Result<Arc<Self>> {
        static STREAMS: Mutex<Vec<Weak<Stream>>> = Mutex::new(Vec::new());
        let per_thread = cuda == cuda.context().per_thread_stream();
        let owner = per_thread.then(|| thread::current().id());
        let mut streams = STREAMS.lock().unwrap_or_else(PoisonError::into_inner);
        streams.retain(|stream| stream.strong_count() > 0);
        let mut live = streams.iter().filter_map(Weak::upgrade);
        if let Some(known) = live.find(|known| known.cuda == cuda && known.owner == owner) {
            return Ok(known);
        }
        if cuda.capture_status()? != CU_STREAM_CAPTURE_STATUS_NONE {
            return Err(during_capture("create a device"));
        }
        let context = Context::of(cuda.context())?;
        let fault_flag = cuda.alloc_zeros(1)?;
        let fault_address = fault_flag.device_ptr(&cuda).0;
        let stream = Arc::new(Self {
            context,
            cuda,
            owner,
            _fault_flag: fault_flag,
            fault_address,
            may_fault: AtomicBool::new(false),
            deferred: Mutex::default(),
        });
        streams.push(Arc::downgrade(&stream));
        Ok(stream)
    }

    pub(super) fn belongs_to_another_thread(&self) -> bool {
        self.owner
            .is_some_and(|owner| owner != thread::current().id())
    }

    pub fn enter(self: &Arc<Self>) -> Result<Entered<'_>> {
        if self.belongs_to_another_thread() {
            return Err(Error::Cuda(format!(
                "{self} is the per-thread stream of another thread, and cannot be used here"
            )));
        }
        Ok(Entered {
            stream: self,
            capturing: self.cuda.capture_status()? != CU_STREAM_CAPTURE_STATUS_NONE,
        })
    }

    /// Enters for an `action` that waits for the GPU, which would ruin a capture.
    pub fn enter_to(self: &Arc<Self>, action: &str) -> Result<Entered<'_>> {
        match self.enter()? {
            entered if entered.capturing => Err(during_capture(action)),
            entered => Ok(entered),
        }
    }

    pub fn synchronize(self: &Arc<Self>) -> Result<()> {
        self.enter_to("synchronize")?.finish()?.map_or(Ok(()), Err)
    }

    pub fn take_fault(self: &Arc<Self>) -> Result<Option<Error>> {
        let fault = self.enter_to("take a fault")?.finish()?;
        if fault.is_some() {
            // SAFETY: the flag is four bytes of this stream's own.
            unsafe { result::memset_d8_async(self.fault_address, 0, 4, self.cuda.cu_stream()) }?;
        }
        Ok(fault)
    }

    /// Copies device memory to the host, and reports any fault so far.
    ///
    /// # Safety
    /// `address` must start `into.len()` bytes of live memory that are ordered on this stream.
    pub unsafe fn download(self: &Arc<Self>, address: u64, into: &mut [u8]) -> Result<()> {
        let entered = self.enter_to("read a tensor")?;
        if !into.is_empty() {
            // SAFETY: the caller vouches for the source, and `finish` outlasts the copy.
            unsafe { result::memcpy_dtoh_async(into, address, self.cuda.cu_stream()) }?;
        }
        entered.finish()?.map_or(Ok(()), Err)
    }
}

impl Entered<'_> {
    /// Waits for all work so far, and gives its fault.
    fn finish(self) -> Result<Option<Error>> {
        let stream = self.stream;
        stream.free_deferred();
        let mut code = [0_u32];
        if stream.may_fault.load(Ordering::Acquire) {
            // SAFETY: the flag is one `u32`, and the stream is drained before `code` is used.
            unsafe {
                result::memcpy_dtoh_async(&mut code, stream.fault_address, stream.cuda.cu_stream())
            }?;
        }
        // SAFETY: the stream is live, and its context is current.
        unsafe { result::stream::synchronize(stream.cuda.cu_stream()) }?;
        Ok(fault::meaning(code[0]))
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // The flag is freed on this thread's stream, which is not ordered after the owner's.
        if self.belongs_to_another_thread() {
            _ = self.context.cuda.synchronize();
        }
        self.free_deferred();
    }
}

impl fmt::Display for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cuda:{}", self.context.cuda.ordinal())?;
        match self.owner {
            _ if !f.alternate() => Ok(()),
            Some(owner) => write!(f, " (stream of {owner:?})"),
            None => write!(f, " (stream {:p})", self.cuda.cu_stream()),
        }
    }
}

fn during_capture(action: &str) -> Error {
    Error::Cuda(format!(
        "cannot {action} while the stream is being captured into a graph"
    ))
}
