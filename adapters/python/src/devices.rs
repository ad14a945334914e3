//! opforge's device for each of PyTorch's devices and streams.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use opforge::__private::runtime::cuda::{driver_version, use_bundled_nvrtc};
use opforge::cudarc::driver::CudaContext;
use opforge::{Device, Error};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyDict;

use crate::error::{Result, guarded};
use crate::operands::Object;
use crate::torch;

#[pyclass(frozen)]
struct Gpu {
    /// The primary context, which is PyTorch's.
    context: Arc<CudaContext>,
    /// By the stream's handle. A device touches its stream only in a call, so it may outlive it.
    streams: Mutex<BTreeMap<usize, Device>>,
}

/// From each `torch.device` used so far to its [`Gpu`], or to `None` for the CPU.
fn known(py: Python<'_>) -> &Bound<'_, PyDict> {
    static KNOWN: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
    KNOWN.get_or_init(py, || PyDict::new(py).unbind()).bind(py)
}

/// Where a call runs: for a GPU, this thread's current stream on it.
pub struct Home<'py> {
    /// A `torch.device`.
    pub named: Object<'py>,
    pub device: Device,
}

impl<'py> Home<'py> {
    /// `None` for a kind of device that opforge does not have.
    pub fn of(named: &Object<'py>) -> Result<Option<Self>> {
        let py = named.py();
        let Some(entry) = known(py).get_item(named)? else {
            let gpu = match named.getattr("type")?.extract::<&str>()? {
                "cpu" => None,
                "cuda" => Some(Gpu::open(named)?),
                _ => return Ok(None),
            };
            known(py).set_item(named, gpu)?;
            return Self::of(named);
        };
        let device = match entry.cast::<Gpu>() {
            Ok(gpu) => gpu.get().on_current_stream(py)?,
            Err(_) => {
                leave_lost_threads();
                Device::cpu()
            }
        };
        let named = named.clone();
        Ok(Some(Self { named, device }))
    }
}

impl Gpu {
    fn open(named: &Object<'_>) -> Result<Self> {
        let py = named.py();
        driver_version()?;
        let bundled = py.import("opforge._nvrtc")?.call_method0("bundled")?;
        if let Some(file) = bundled.extract()? {
            use_bundled_nvrtc(file);
        }
        // cudarc makes the context current, which would change PyTorch's current device.
        let guard = py.import("torch.cuda")?.call_method1("device", (named,))?;
        let ordinal = guard.getattr("idx")?.extract()?;
        guard.call_method0("__enter__")?;
        let context = CudaContext::new(ordinal);
        guard.call_method1("__exit__", (py.None(), py.None(), py.None()))?;
        Ok(Self {
            context: context.map_err(Error::from)?,
            streams: Mutex::default(),
        })
    }

    fn on_current_stream(&self, py: Python<'_>) -> Result<Device> {
        let handle = torch::current_stream(py, self.context.ordinal())?;
        let streams = || self.streams.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(device) = streams().get(&handle) {
            return Ok(device.clone());
        }
        // SAFETY: the stream is of the primary context, and is used only while it is PyTorch's
        // current one, which PyTorch orders.
        let stream = unsafe { self.context.wrap_borrowed_stream(handle as _) };
        let device = py.detach(|| Device::from_framework_stream(stream))?;
        streams().insert(handle, device.clone());
        Ok(device)
    }
}

/// A forked process, such as a `DataLoader`'s worker, has rayon's pool but not its threads. There,
/// each thread becomes a pool of its own.
fn leave_lost_threads() {
    static FIRST_USER: LazyLock<u32> = LazyLock::new(std::process::id);
    if *FIRST_USER != std::process::id() && rayon::current_thread_index().is_none() {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(1);
        std::mem::forget(pool.use_current_thread().build());
    }
}

/// Waits for every GPU that an op has run on, and raises and clears a fault that one has met.
///
/// On the CPU there is nothing to wait for: the call itself raises its fault.
#[pyfunction]
pub fn check_faults(py: Python<'_>) -> PyResult<()> {
    guarded(|| {
        for (named, entry) in known(py).copy()? {
            if let Ok(gpu) = entry.cast::<Gpu>() {
                py.import("torch.cuda")?
                    .call_method1("synchronize", (named,))?;
                let device = gpu.get().on_current_stream(py)?;
                py.detach(|| device.take_fault()).map_or(Ok(()), Err)?;
            }
        }
        Ok(())
    })
}
