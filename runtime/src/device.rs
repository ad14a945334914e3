//! Where tensors live and calls run.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

use cudarc::driver::CudaStream;

use crate::cuda::{self, Captures, Stream};
use crate::{Error, Result};

/// The CPU, or one stream of a GPU.
///
/// A device is cheap to clone, and any number of threads may use it at once. Calls on a GPU are
/// queued on the stream and return at once. Two streams of one GPU are different devices, whose
/// tensors cannot meet in a call.
#[derive(Clone)]
pub struct Device {
    pub(crate) stream: Option<Arc<Stream>>,
}

pub(crate) static CPU: Device = Device::cpu();

impl Device {
    /// GPU 0 if the machine has a GPU, else the CPU.
    ///
    /// # Errors
    /// [`Error::Setup`] if there is a GPU that cannot be used, as when NVRTC is missing.
    pub fn best() -> Result<Self> {
        match cuda::gpu_count()? {
            0 => Ok(Self::cpu()),
            _ => Self::cuda(0),
        }
    }

    /// The CPU. Its calls run on rayon's threads, and return when they are done.
    pub const fn cpu() -> Self {
        Self { stream: None }
    }

    /// A GPU, on a stream that opforge creates. One ordinal always gives the same device.
    ///
    /// # Errors
    /// [`Error::Setup`] if the driver, the GPU or NVRTC is missing; it says what was tried.
    pub fn cuda(ordinal: usize) -> Result<Self> {
        static DEVICES: Mutex<BTreeMap<usize, Device>> = Mutex::new(BTreeMap::new());
        let mut devices = DEVICES.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(device) = devices.get(&ordinal) {
            return Ok(device.clone());
        }
        cuda::driver_version()?;
        let count = cuda::gpu_count()?;
        if ordinal >= count {
            return Err(Error::Setup(format!(
                "there is no GPU {ordinal}: the driver sees {count}"
            )));
        }
        let device = Self::from_stream(cuda::open_stream(ordinal)?)?;
        devices.insert(ordinal, device.clone());
        Ok(device)
    }

    /// A GPU, on the caller's stream. One stream always gives the same device.
    ///
    /// The settings of the stream's context are left alone, but the context is kept alive for the
    /// rest of the process. The stream is kept only while the device or one of its tensors lives.
    /// A device made from CUDA's per-thread stream works only on the thread that made it.
    ///
    /// # Errors
    /// [`Error::Setup`] if NVRTC is missing, or it, the driver and the GPU do not fit together.
    pub fn from_stream(stream: Arc<CudaStream>) -> Result<Self> {
        Ok(Self {
            stream: Some(Stream::of(stream, Captures::Guarded)?),
        })
    }

    /// As [`from_stream`](Self::from_stream), for a framework that captures graphs by itself: a
    /// capture then takes first calls too, from any thread. This may be called during one.
    ///
    /// The device is cheap to make for each call, and its faults outlast it. Unless it has owned
    /// tensors, it may also outlive a borrowed stream.
    #[doc(hidden)]
    pub fn from_framework_stream(stream: Arc<CudaStream>) -> Result<Self> {
        Ok(Self {
            stream: Some(Stream::of(stream, Captures::Open)?),
        })
    }

    /// The stream of a GPU, for cudarc's own calls; `None` for the CPU.
    pub fn stream(&self) -> Option<&Arc<CudaStream>> {
        self.stream.as_ref().map(|stream| &*stream.cuda)
    }

    /// Waits for all the calls so far.
    ///
    /// # Errors
    /// [`Error::Fault`] if any of them met a fault, until [`take_fault`](Self::take_fault).
    pub fn synchronize(&self) -> Result<()> {
        self.stream.as_ref().map_or(Ok(()), Stream::synchronize)
    }

    /// Waits for all the calls so far, and returns and clears their fault, or one of them if there
    /// were several. If the wait itself fails, that error is returned instead.
    ///
    /// On the CPU this gives `None`, since the call itself returns its fault.
    pub fn take_fault(&self) -> Option<Error> {
        self.stream.as_ref()?.take_fault().unwrap_or_else(Some)
    }

    /// The same for all devices that can share a plan, for the life of the process.
    pub(crate) fn context_id(&self) -> usize {
        let stream = self.stream.as_ref();
        stream.map_or(0, |stream| std::ptr::from_ref(stream.context).addr())
    }

    /// Tells devices apart for as long as they live.
    fn id(&self) -> usize {
        self.stream
            .as_ref()
            .map_or(0, |stream| Arc::as_ptr(stream).addr())
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        self.id() == other.id()
    }
}

impl Eq for Device {}

/// `cpu`, or `cuda:0` and so on.
impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.stream {
            Some(stream) => write!(f, "{stream}"),
            None => f.write_str("cpu"),
        }
    }
}

/// Also names the stream.
impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.stream {
            Some(stream) => write!(f, "{stream:#}"),
            None => f.write_str("cpu"),
        }
    }
}
