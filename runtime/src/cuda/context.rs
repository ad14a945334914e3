//! What the streams of one CUDA context share: its limits, its memory pool and its kernels.

use std::ffi::{CString, c_int};
use std::sync::{Arc, Mutex, PoisonError};

use cudarc::driver::sys::{self, CUdevice_attribute::*, CUfunction_attribute::*, CUresult};
use cudarc::driver::{CudaContext, DriverError, result};
use opforge_codegen::plan::{Launch, Target};

use super::locate;
use super::nvrtc::{Nvrtc, Version};
use crate::cache::MemoryCache;
use crate::{Error, Result, counters};

const MAX_KERNELS: usize = 2048;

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

/// Lives as long as the process, and so its pool does too.
pub struct Context {
    pub cuda: Arc<CudaContext>,
    pub target: Target,
    pub memory_bytes: usize,
    pub pool: sys::CUmemoryPool,
    nvrtc: &'static Nvrtc,
    kernels: MemoryCache<blake3::Hash, Kernel>,
}

// SAFETY: the driver allows a pool handle to be used from any thread, and from several at once.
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
        cuda.bind_to_thread()?;
        let limit = |name| cuda.attribute(name).map(|value| value as u32);
        let (major, minor) = cuda.compute_capability()?;
        let target = Target {
            arch: (10 * major + minor) as u32,
            multiprocessors: limit(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            threads_per_multiprocessor: limit(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR)?,
            shared_bytes: limit(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
        };
        let nvrtc = Nvrtc::get()?;
        nvrtc.target(target.arch, false)?;
        Ok(Self {
            cuda: Arc::clone(cuda),
            target,
            memory_bytes: cuda.total_mem()?,
            pool: create_pool(cuda)?,
            nvrtc,
            kernels: MemoryCache::new(MAX_KERNELS),
        })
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
        self.cuda.bind_to_thread()?;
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

/// A loaded module and its one function.
pub struct Kernel {
    context: &'static Context,
    module: sys::CUmodule,
    pub function: sys::CUfunction,
}

// SAFETY: the driver allows modules and functions to be used from any thread of their context.
unsafe impl Send for Kernel {}
// SAFETY: as above; nothing changes a kernel once it is loaded.
unsafe impl Sync for Kernel {}

impl Drop for Kernel {
    fn drop(&mut self) {
        if self.context.cuda.synchronize().is_ok() {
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
