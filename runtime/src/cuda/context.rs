//! What the streams of one CUDA context share: its limits, memory pool, kernels and ledger.

use std::ffi::{CString, c_int, c_void};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cudarc::driver::sys::{self, CUdevice_attribute::*, CUfunction_attribute::*, CUresult};
use cudarc::driver::{CudaContext, CudaStream, DriverError, result};
use opforge_codegen::plan::{Launch, Target};

use super::current::Current;
use super::ledger::Ledger;
use super::locate;
use super::nvrtc::{Nvrtc, Version};
use crate::cache::MemoryCache;
use crate::{Error, Result, counters};

const MAX_KERNELS: usize = 2048;
const OLDEST_ARCH: u32 = 75;
/// The first driver whose graphs can hold launches that overlap.
const OVERLAPPING: Version = Version(12, 3);

/// The number of GPUs; 0 if there is no driver. A driver that does not work is an error.
pub fn gpu_count() -> Result<usize> {
    if locate::open_driver().is_err() {
        return Ok(0);
    }
    match CudaContext::device_count() {
        Ok(count) => Ok(count as usize),
        Err(DriverError(CUresult::CUDA_ERROR_NO_DEVICE | CUresult::CUDA_ERROR_STUB_LIBRARY)) => {
            Ok(0)
        }
        Err(error) => Err(Error::Setup(format!(
            "the NVIDIA driver is installed but does not start: {:?}. See what `nvidia-smi` says",
            error.0
        ))),
    }
}

/// The newest CUDA version that the driver supports.
pub fn driver_version() -> Result<Version> {
    locate::open_driver()?;
    let mut version = 0;
    // SAFETY: the pointer is to a live integer.
    unsafe { sys::cuDriverGetVersion(&mut version) }.result()?;
    Ok(Version(version / 1000, version % 1000 / 10))
}

/// A new stream of a GPU's primary context.
pub fn open_stream(ordinal: usize) -> Result<Arc<CudaStream>> {
    let _current = Current::keep()?;
    let context = CudaContext::new(ordinal)?;
    // With tracking on, cudarc waits for the whole context before an object's first stream.
    // SAFETY: no slice is made while it is off.
    unsafe { context.disable_event_tracking() };
    let stream = context.new_stream();
    // SAFETY: as above.
    unsafe { context.enable_event_tracking() };
    Ok(stream?)
}

/// Lives as long as the process, and so its pool does too.
pub struct Context {
    pub cuda: Arc<CudaContext>,
    pub target: Target,
    pub memory_bytes: usize,
    overlaps_launches: bool,
    pub pool: sys::CUmemoryPool,
    /// For copies and frees that must stay out of the callers' streams. It is never captured.
    pub(super) errands: sys::CUstream,
    ledger: Mutex<Ledger>,
    nvrtc: &'static Nvrtc,
    kernels: MemoryCache<blake3::Hash, Kernel>,
}

// SAFETY: the driver allows a pool or a stream to be used from any thread, and several at once.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    pub fn of(cuda: &Arc<CudaContext>) -> Result<&'static Self> {
        static CONTEXTS: Mutex<Vec<&'static Context>> = Mutex::new(Vec::new());
        let mut contexts = CONTEXTS.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(known) = contexts.iter().find(|known| known.cuda == *cuda) {
            return Ok(known);
        }
        let context = Box::leak(Box::new(Self::new(cuda)?));
        contexts.push(context);
        Ok(context)
    }

    fn new(cuda: &Arc<CudaContext>) -> Result<Self> {
        let _current = Current::set(cuda)?;
        let limit = |name| cuda.attribute(name).map(|value| value as u32);
        let (major, minor) = cuda.compute_capability()?;
        let arch = (10 * major + minor) as u32;
        if arch < OLDEST_ARCH {
            return Err(Error::Setup(format!(
                "GPU {} is sm_{arch}, and opforge needs sm_{OLDEST_ARCH} or later. Use \
                 `Device::cpu()`, or hide the GPU with CUDA_VISIBLE_DEVICES",
                cuda.ordinal()
            )));
        }
        let target = Target {
            multiprocessors: limit(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            threads_per_multiprocessor: limit(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR)?,
            shared_bytes: limit(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
            ..Target::typical(arch)
        };
        let driver = driver_version()?;
        let nvrtc = Nvrtc::for_driver(driver)?;
        nvrtc.target(target.arch, false)?;
        Ok(Self {
            cuda: Arc::clone(cuda),
            overlaps_launches: target.overlaps_launches() && driver >= OVERLAPPING,
            target,
            memory_bytes: cuda.total_mem()?,
            pool: create_pool(cuda)?,
            errands: result::stream::create(result::stream::StreamKind::NonBlocking)?,
            ledger: Mutex::default(),
            nvrtc,
            kernels: MemoryCache::new(MAX_KERNELS),
        })
    }

    pub(super) fn make_current(&self) -> Result<Current, DriverError> {
        Current::set(&self.cuda)
    }

    pub(super) fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn exhausted(&self, bytes: usize) -> Error {
        let device = format!("cuda:{}", self.cuda.ordinal());
        Error::OutOfMemory { device, bytes }
    }

    /// The kernel of a launch: from memory, else from the disk cache, else from NVRTC.
    pub fn kernel(&'static self, launch: &Launch) -> Result<Arc<Kernel>> {
        let key = self.nvrtc.key(launch, self.target.arch)?;
        if let Some(kernel) = self.kernels.get(&key) {
            counters::MEMORY_HITS.add(1);
            return Ok(kernel);
        }
        self.kernels.get_or_build(key, || {
            let (image, _) = self.nvrtc.image(launch, self.target.arch)?;
            self.load(&image).map_err(|error| match driver_version() {
                Ok(driver) => load_error(error, self.nvrtc.version, driver),
                Err(error) => error,
            })
        })
    }

    fn load(&'static self, image: &[u8]) -> Result<Kernel, DriverError> {
        let _current = self.make_current()?;
        let mut kernel = Kernel {
            context: self,
            // SAFETY: the image is whole: it is NVRTC's own, or has passed its checksum.
            module: unsafe { result::module::load_data(image.as_ptr().cast()) }?,
            function: std::ptr::null_mut(),
        };
        let name = CString::new(Launch::ENTRY).expect("the entry's name has no zero byte");
        // SAFETY: the module has just been loaded, and the function is one of its own.
        unsafe {
            kernel.function = result::module::get_function(kernel.module, name)?;
            // Plans that share a kernel differ in the shared memory they ask for, so allow all.
            let fixed = CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES;
            let fixed = result::function::get_function_attribute(kernel.function, fixed)?;
            result::function::set_function_attribute(
                kernel.function,
                CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                self.target.shared_bytes as i32 - fixed,
            )?;
        }
        Ok(kernel)
    }
}

/// A pool of our own, which keeps what is freed, so that the caller's pool keeps its settings.
fn create_pool(cuda: &CudaContext) -> Result<sys::CUmemoryPool> {
    if !cuda.has_async_alloc() {
        return Err(Error::Setup(format!(
            "GPU {} has no stream-ordered allocator, which opforge needs",
            cuda.ordinal()
        )));
    }
    let location = [
        sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as c_int,
        cuda.ordinal() as c_int,
    ];
    let mut keep_bytes = u64::MAX;
    // SAFETY: zero is the default of every property. A location is a type and an ordinal in every
    // CUDA version, though its fields' names vary. The threshold attribute takes a `u64`.
    unsafe {
        let mut properties: sys::CUmemPoolProps = std::mem::zeroed();
        properties.allocType = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
        properties.location = std::mem::transmute::<[c_int; 2], sys::CUmemLocation>(location);
        let pool = result::mem_pool::create(&properties)?;
        let threshold = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
        result::mem_pool::set_attribute(pool, threshold, (&raw mut keep_bytes).cast())?;
        Ok(pool)
    }
}

fn load_error(error: DriverError, nvrtc: Version, driver: Version) -> Error {
    if nvrtc <= driver || error.0 == CUresult::CUDA_ERROR_OUT_OF_MEMORY {
        return error.into();
    }
    Error::Setup(format!(
        "the driver, for CUDA {driver}, cannot load a kernel from NVRTC {nvrtc} ({:?}). Update \
         the driver, or install NVRTC {driver}",
        error.0
    ))
}

fn geometry(launch: &Launch, stream: sys::CUstream) -> sys::CUlaunchConfig {
    sys::CUlaunchConfig {
        gridDimX: launch.grid[0],
        gridDimY: launch.grid[1],
        gridDimZ: launch.grid[2],
        blockDimX: launch.block,
        blockDimY: 1,
        blockDimZ: 1,
        sharedMemBytes: launch.shared_bytes,
        hStream: stream,
        attrs: std::ptr::null_mut(),
        numAttrs: 0,
    }
}

/// A loaded module and its one function.
pub struct Kernel {
    context: &'static Context,
    module: sys::CUmodule,
    function: sys::CUfunction,
}

// SAFETY: the driver allows modules and functions to be used from any thread of their context.
unsafe impl Send for Kernel {}
// SAFETY: as above; nothing changes a kernel once it is loaded.
unsafe impl Sync for Kernel {}

impl Kernel {
    /// Queues the kernel. Where launches overlap, its text begins with a wait for the one before.
    ///
    /// # Safety
    /// `stream` must be of the kernel's context, which must be current. `arguments` must suit the
    /// kernel's parameters, and keep it within memory that is ordered on `stream`.
    pub unsafe fn launch(
        &self,
        launch: &Launch,
        stream: sys::CUstream,
        arguments: &mut [*mut c_void],
    ) -> Result<()> {
        let mut early = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { pad: [0; 64] },
        };
        early.value.programmaticStreamSerializationAllowed = 1;
        let config = sys::CUlaunchConfig {
            attrs: &raw mut early,
            numAttrs: self.context.overlaps_launches.into(),
            ..geometry(launch, stream)
        };
        let (arguments, extra) = (arguments.as_mut_ptr(), std::ptr::null_mut());
        // SAFETY: the function is loaded, the attribute is live, and the caller vouches for the rest.
        Ok(unsafe { sys::cuLaunchKernelEx(&config, self.function, arguments, extra) }.result()?)
    }

    /// Whether the driver can place one of the launch's clusters, if it has any.
    pub fn has_room(&self, launch: &Launch) -> Result<bool> {
        if self.context.target.arch < 90 {
            return Ok(true);
        }
        let _current = self.context.make_current()?;
        let width = CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH;
        // SAFETY: the function is loaded.
        let width = unsafe { result::function::get_function_attribute(self.function, width) }?;
        if width <= 1 {
            return Ok(true);
        }
        let one_cluster = sys::CUlaunchConfig {
            gridDimX: width as u32,
            ..geometry(launch, self.context.errands)
        };
        let mut count = 0;
        // SAFETY: the function is loaded, and both pointers are to live values.
        match unsafe { sys::cuOccupancyMaxActiveClusters(&mut count, self.function, &one_cluster) }
        {
            CUresult::CUDA_ERROR_INVALID_CLUSTER_SIZE => Ok(false),
            status => Ok(status.result().map(|()| count > 0)?),
        }
    }
}

impl Drop for Kernel {
    fn drop(&mut self) {
        if let Ok(_current) = self.context.make_current()
            && self.context.drain().is_ok()
        {
            // SAFETY: no plan holds the function any more, and its launches have finished.
            _ = unsafe { result::module::unload(self.module) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kernel_too_new_for_the_driver_names_both_versions() {
        let refusal = DriverError(CUresult::CUDA_ERROR_INVALID_IMAGE);
        let message = load_error(refusal, Version(13, 0), Version(12, 4)).to_string();
        assert!(
            message.contains("NVRTC 13.0") && message.contains("CUDA 12.4"),
            "{message}"
        );
        assert!(matches!(
            load_error(refusal, Version(12, 4), Version(13, 0)),
            Error::Cuda(_)
        ));
    }
}
