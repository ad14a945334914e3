//! A GPU device: one stream, on which all its work and memory are ordered, and its fault flag.

use std::fmt;
use std::mem::ManuallyDrop;
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};
use std::thread::{self, ThreadId};

use cudarc::driver::sys::{self, CUstream, CUstreamCaptureStatus};
use cudarc::driver::{CudaStream, result};

use super::buffer::Deferred;
use super::current::Current;
use super::ledger::Handle;
use super::{Context, fault, locate};
use crate::{Error, Result};

const PER_THREAD: usize = 2;

/// Cheap to make and to drop: plans are its context's, and its faults are in the context's ledger.
pub struct Stream {
    pub context: &'static Context,
    pub cuda: ManuallyDrop<Arc<CudaStream>>,
    /// Set for CUDA's per-thread stream, whose handle means another stream on every other thread.
    owner: Option<ThreadId>,
    captures: Captures,
    /// The fault flag's address. A stream gets one with the first launch that has a check.
    flag: OnceLock<u64>,
    /// The driver's id of a guarded stream, once it has been entered outside a capture.
    id: OnceLock<u64>,
    pub(super) deferred: Deferred,
}

/// What may be queued on a stream while it is being captured into a graph.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Captures {
    /// Warm calls from one thread. A second thread is taken not to know of the capture.
    Guarded,
    /// First calls too, from any thread: for a framework that orders its own threads.
    Open,
}

/// A stream whose context is current on this thread, until this is dropped.
pub struct Entered<'a> {
    pub stream: &'a Arc<Stream>,
    /// The id of the capture that the stream is in.
    pub capture: Option<u64>,
    _current: Current,
}

impl Stream {
    /// The one `Stream` of a cudarc stream. This is safe during a capture.
    pub fn of(cuda: Arc<CudaStream>, captures: Captures) -> Result<Arc<Self>> {
        static STREAMS: Mutex<Vec<Weak<Stream>>> = Mutex::new(Vec::new());
        let context = Context::of(cuda.context())?;
        let owner = (cuda.cu_stream().addr() == PER_THREAD).then(|| thread::current().id());
        let mut streams = STREAMS.lock().unwrap_or_else(PoisonError::into_inner);
        streams.retain(|stream| stream.strong_count() > 0);
        let mut live = streams.iter().filter_map(Weak::upgrade);
        let wanted = (&cuda, owner, captures);
        if let Some(known) =
            live.find(|known| (&*known.cuda, known.owner, known.captures) == wanted)
        {
            return Ok(known);
        }
        let stream = Arc::new(Self {
            context,
            cuda: ManuallyDrop::new(cuda),
            owner,
            captures,
            flag: OnceLock::new(),
            id: OnceLock::new(),
            deferred: Deferred::default(),
        });
        streams.push(Arc::downgrade(&stream));
        Ok(stream)
    }

    fn handle(&self) -> Handle {
        (self.cuda.cu_stream().addr(), self.owner)
    }

    /// Makes the context current, and gives the id of the capture that the stream is in.
    pub(super) fn visit(&self) -> Result<(Current, Option<u64>)> {
        if (self.owner).is_some_and(|owner| owner != thread::current().id()) {
            return Err(Error::Cuda(format!(
                "{self} is the per-thread stream of another thread, and cannot be used here"
            )));
        }
        Ok((self.context.make_current()?, capture_of(&self.cuda)?))
    }

    pub fn enter(self: &Arc<Self>) -> Result<Entered<'_>> {
        let (current, capture) = self.visit()?;
        // cudarc keeps the failures of its events for the next call to report.
        self.cuda.context().check_err()?;
        if capture.is_none() {
            self.deferred.free_on(self.cuda.cu_stream());
            self.identify()?;
        }
        Ok(Entered {
            stream: self,
            capture,
            _current: current,
        })
    }

    /// Learns the id, without which a later stream with the same handle would inherit a fault.
    /// Asking for it would ruin a capture.
    fn identify(&self) -> Result<()> {
        if self.captures == Captures::Guarded && self.id.get().is_none() {
            let mut id = 0;
            // SAFETY: the stream is live, and the pointer is to a live integer.
            unsafe { sys::cuStreamGetId(self.cuda.cu_stream(), &mut id) }.result()?;
            self.context.ledger().flag(self.handle(), Some(id));
            _ = self.id.set(id);
        }
        Ok(())
    }

    /// Enters for an `action` that waits for the GPU, which would ruin a capture.
    pub fn enter_to(self: &Arc<Self>, action: &str) -> Result<Entered<'_>> {
        let entered = self.enter()?;
        match entered.capture {
            Some(_) => Err(Error::Cuda(format!(
                "cannot {action} while the stream is being captured into a graph"
            ))),
            None => Ok(entered),
        }
    }

    pub fn synchronize(self: &Arc<Self>) -> Result<()> {
        self.enter_to("synchronize")?.finish()?.map_or(Ok(()), Err)
    }

    pub fn take_fault(self: &Arc<Self>) -> Result<Option<Error>> {
        let entered = self.enter_to("take a fault")?;
        let fault = entered.finish()?;
        if fault.is_some() {
            let (flag, bytes) = (entered.fault_flag()?, size_of::<fault::Flag>());
            // SAFETY: the flag is this stream's own.
            unsafe { result::memset_d8_async(flag, 0, bytes, self.cuda.cu_stream()) }?;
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
    /// Whether the stream is in a capture that takes only warm calls from one thread.
    pub fn in_guarded_capture(&self) -> bool {
        self.capture.is_some() && self.stream.captures == Captures::Guarded
    }

    /// Comes before any work is queued, which in another thread's capture would not run.
    pub(super) fn check_captor(&self) -> Result<()> {
        let stream = self.stream;
        match self.capture.filter(|_| self.in_guarded_capture()) {
            Some(capture) if !stream.context.ledger().claim(stream.handle(), capture) => {
                Err(Error::Cuda(format!(
                    "{stream:#} is being captured into a graph, and another thread has made calls \
                     in that capture: give each thread a stream of its own"
                )))
            }
            _ => Ok(()),
        }
    }

    /// The address to which the stream's kernels store a fault's code.
    pub(super) fn fault_flag(&self) -> Result<u64> {
        let stream = self.stream;
        if let Some(&flag) = stream.flag.get() {
            return Ok(flag);
        }
        let (handle, id) = self.flag_owner();
        let mut ledger = stream.context.ledger();
        let flag = match ledger.flag(handle, id) {
            Some(flag) => flag,
            None => ledger.new_flag(stream.context, handle, id)?,
        };
        Ok(*stream.flag.get_or_init(|| flag))
    }

    /// A framework's streams share one flag: it moves work among them unseen, as when it replays a
    /// graph, so its user could not tell which to ask.
    fn flag_owner(&self) -> (Handle, Option<u64>) {
        match self.stream.captures {
            Captures::Guarded => (self.stream.handle(), self.stream.id.get().copied()),
            Captures::Open => ((usize::MAX, None), None),
        }
    }

    /// Waits for all work so far, and gives its fault.
    fn finish(&self) -> Result<Option<Error>> {
        let stream = self.stream;
        let flag = match stream.flag.get() {
            Some(&flag) => Some(flag),
            None => {
                let (handle, id) = self.flag_owner();
                stream.context.ledger().flag(handle, id)
            }
        };
        let mut held = fault::Flag::default();
        if let Some(flag) = flag {
            // SAFETY: the flag has that type, and the stream is drained before `held` is used.
            unsafe { result::memcpy_dtoh_async(&mut held, flag, stream.cuda.cu_stream()) }?;
        }
        // SAFETY: the stream is live, and its context is current.
        unsafe { result::stream::synchronize(stream.cuda.cu_stream()) }?;
        Ok(fault::meaning(held))
    }
}

/// The id of the capture that a stream of the current context is in; 0 for one that has failed.
fn capture_of(stream: &CudaStream) -> Result<Option<u64>> {
    // CUDA 13's bindings lack this form, and drivers before 12.3 lack the next.
    type CaptureInfo = unsafe extern "C" fn(
        CUstream,
        *mut CUstreamCaptureStatus,
        *mut u64,
        Option<&mut sys::CUgraph>,
        Option<&mut *const sys::CUgraphNode>,
        Option<&mut usize>,
    ) -> sys::CUresult;
    const NONE: CUstreamCaptureStatus = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
    // SAFETY: the stream is live.
    let mut status = unsafe { result::stream::is_capturing(stream.cu_stream()) }?;
    let mut id = 0;
    if status != NONE {
        // SAFETY: that is the function's type, and the pointers are to live values.
        unsafe {
            let info = (locate::open_driver()?.get::<CaptureInfo>("cuStreamGetCaptureInfo_v2"))
                .map_err(|error| Error::Setup(error.to_string()))?;
            info(stream.cu_stream(), &mut status, &mut id, None, None, None).result()?;
        }
    }
    Ok((status != NONE).then_some(id))
}

impl Drop for Stream {
    /// Touches the stream only if memory is still to be freed, so a borrowed one may have gone.
    fn drop(&mut self) {
        // cudarc makes the context current to destroy a stream.
        let _current = Current::keep();
        if !self.deferred.is_empty() {
            if let Ok((_current, None)) = self.visit() {
                self.deferred.free_on(self.cuda.cu_stream());
            } else if let Ok(_current) = self.context.make_current()
                && self.context.drain().is_ok()
            {
                self.deferred.free_on(self.context.errands);
            }
        }
        // SAFETY: the field is not used again.
        unsafe { ManuallyDrop::drop(&mut self.cuda) };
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
