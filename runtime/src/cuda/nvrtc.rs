//! From CUDA C to an image that the driver loads, by way of the disk cache.

use std::ffi::{CString, c_char};
use std::fmt;
use std::sync::LazyLock;
use std::time::Instant;

use cudarc::nvrtc::result::{self, NvrtcError};
use cudarc::nvrtc::sys;
use opforge_codegen::plan::Launch;

use super::locate;
use crate::cache::{DiskCache, Kind};
use crate::{Error, Result, counters};

/// A CUDA version, as major and minor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub i32, pub i32);

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

/// Where an image came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    Compiled,
    DiskCache,
}

/// The process's NVRTC. Holding one shows that the library is open.
#[derive(Debug)]
pub struct Nvrtc {
    pub place: String,
    pub version: Version,
    /// The compute capabilities that it knows, as in `sm_90`.
    pub architectures: Vec<u32>,
}

impl Nvrtc {
    pub fn get() -> Result<&'static Self> {
        static NVRTC: LazyLock<Result<Nvrtc>> = LazyLock::new(Nvrtc::open);
        NVRTC.as_ref().map_err(Error::clone)
    }

    fn open() -> Result<Self> {
        let place = locate::open_nvrtc()?;
        let mut version = Version(0, 0);
        // SAFETY: both pointers are to live integers.
        unsafe { sys::nvrtcVersion(&mut version.0, &mut version.1) }.result()?;
        if version < Version(12, 0) {
            return Err(Error::Setup(format!(
                "NVRTC {version} ({place}) is too old: put version 12 or 13 ahead of it"
            )));
        }
        let mut count = 0;
        // SAFETY: the pointer is to a live integer.
        unsafe { sys::nvrtcGetNumSupportedArchs(&mut count) }.result()?;
        let mut architectures = vec![0_u32; count as usize];
        // SAFETY: the vector has room for the count that NVRTC has just given.
        unsafe { sys::nvrtcGetSupportedArchs(architectures.as_mut_ptr().cast()) }.result()?;
        Ok(Self {
            place,
            version,
            architectures,
        })
    }

    /// What to compile for: a cubin if NVRTC knows the GPU, since a driver refuses PTX from a
    /// newer NVRTC; else PTX for the nearest older architecture.
    pub fn target(&self, arch: u32, arch_specific: bool) -> Result<String> {
        match self
            .architectures
            .iter()
            .filter(|&&known| known <= arch)
            .max()
        {
            Some(&known) if known == arch && arch_specific => Ok(format!("sm_{arch}a")),
            Some(&known) if known == arch => Ok(format!("sm_{arch}")),
            Some(older) if !arch_specific => Ok(format!("compute_{older}")),
            _ => Err(Error::Setup(format!(
                "NVRTC {} cannot compile for sm_{arch}: it knows the architectures {:?}. Install \
                 a version that knows this GPU",
                self.version, self.architectures
            ))),
        }
    }

    fn options(&self, launch: &Launch, arch: u32) -> Result<Vec<String>> {
        let target = self.target(arch, launch.arch_specific)?;
        let mut options = vec![
            format!("-arch={target}"),
            "--fmad=false".into(),
            "-std=c++17".into(),
        ];
        // Skips the declarations of textures and the runtime API, a fifth of a small compile.
        if self.version >= Version(12, 4) {
            options.push("--minimal".into());
        }
        Ok(options)
    }

    /// Names the image of a kernel, by all that it depends on.
    pub fn key(&self, launch: &Launch, arch: u32) -> Result<blake3::Hash> {
        Ok(cache_key(
            self.version,
            &self.options(launch, arch)?,
            &launch.source,
        ))
    }

    /// A cubin, or PTX with its terminating zero.
    pub fn image(&self, launch: &Launch, arch: u32) -> Result<(Vec<u8>, Origin)> {
        let key = self.key(launch, arch)?;
        let disk = DiskCache::configured().ok();
        if let Some(image) = disk.and_then(|disk| disk.load(Kind::Kernel, &key)) {
            counters::DISK_HITS.add(1);
            return Ok((image, Origin::DiskCache));
        }
        let span = tracing::info_span!("compile", %key, arch, source_bytes = launch.source.len());
        let start = Instant::now();
        let image = span.in_scope(|| compile(&launch.source, &self.options(launch, arch)?))?;
        counters::COMPILES.add(1);
        counters::COMPILE_MICROS.add(start.elapsed().as_micros() as u64);
        if let Some(disk) = disk {
            disk.store(Kind::Kernel, &key, &image);
        }
        Ok((image, Origin::Compiled))
    }
}

fn cache_key(version: Version, options: &[String], source: &str) -> blake3::Hash {
    blake3::hash(format!("{version}\0{}\0{source}", options.join("\0")).as_bytes())
}

fn compile(source: &str, options: &[String]) -> Result<Vec<u8>> {
    let source = CString::new(source).map_err(|error| Error::Compile(error.to_string()))?;
    let program = Program(result::create_program(&source, Some(c"kernel.cu"))?);
    // SAFETY: the program is live, and so is its source.
    if let Err(error) = unsafe { result::compile_program(program.0, options) } {
        let log = program.read(sys::nvrtcGetProgramLogSize, sys::nvrtcGetProgramLog)?;
        let log = String::from_utf8_lossy(&log);
        let log = log.trim_end_matches('\0').trim_end();
        return Err(match error.0 {
            sys::nvrtcResult::NVRTC_ERROR_COMPILATION => Error::Compile(log.to_owned()),
            code => Error::Setup(format!("NVRTC failed with {code:?}: {log}")),
        });
    }
    // A virtual architecture gives no cubin.
    match program.read(sys::nvrtcGetCUBINSize, sys::nvrtcGetCUBIN)? {
        cubin if cubin.is_empty() => program.read(sys::nvrtcGetPTXSize, sys::nvrtcGetPTX),
        cubin => Ok(cubin),
    }
}

struct Program(sys::nvrtcProgram);

type Getter<T> = unsafe fn(sys::nvrtcProgram, *mut T) -> sys::nvrtcResult;

impl Program {
    /// One of the program's products, given NVRTC's pair of functions for it.
    fn read(&self, size: Getter<usize>, contents: Getter<c_char>) -> Result<Vec<u8>> {
        let mut len = 0;
        // SAFETY: the program is live, and the pointer is to a live integer.
        unsafe { size(self.0, &mut len) }.result()?;
        let mut bytes = vec![0_u8; len];
        if len > 0 {
            // SAFETY: the vector has the size that NVRTC has just given for this product.
            unsafe { contents(self.0, bytes.as_mut_ptr().cast()) }.result()?;
        }
        Ok(bytes)
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: the program is live, and is not used again.
        _ = unsafe { sys::nvrtcDestroyProgram(&mut self.0) };
    }
}

impl From<NvrtcError> for Error {
    fn from(error: NvrtcError) -> Self {
        Self::Setup(format!("NVRTC failed with {:?}", error.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unknown_gpu_gets_older_ptx_or_an_error_naming_both() {
        let compiler = Nvrtc {
            place: String::new(),
            version: Version(12, 4),
            architectures: vec![75, 80, 90],
        };
        assert_eq!(compiler.target(80, false).unwrap(), "sm_80");
        assert_eq!(compiler.target(90, true).unwrap(), "sm_90a");
        assert_eq!(compiler.target(120, false).unwrap(), "compute_90");
        for (arch, arch_specific) in [(61, false), (120, true)] {
            let message = compiler
                .target(arch, arch_specific)
                .unwrap_err()
                .to_string();
            assert!(message.contains("12.4") && message.contains(&format!("sm_{arch}")));
        }
    }

    #[test]
    fn the_key_covers_version_options_and_source() {
        let key =
            |minor, option: &str, source| cache_key(Version(13, minor), &[option.into()], source);
        let base = key(0, "--fmad=false", "2 * x");
        assert_eq!(base, key(0, "--fmad=false", "2 * x"));
        assert_ne!(base, key(1, "--fmad=false", "2 * x"));
        assert_ne!(base, key(0, "--fmad=true", "2 * x"));
        assert_ne!(base, key(0, "--fmad=false", "3 * x"));
    }

    #[test]
    #[ignore = "needs NVRTC"]
    fn real_and_virtual_targets_and_mistakes() {
        Nvrtc::get().unwrap();
        let source = "extern \"C\" __global__ void kernel(int* x) { *x = 1; }";
        assert!(
            compile(source, &["-arch=sm_80".into()])
                .unwrap()
                .starts_with(b"\x7fELF")
        );
        let ptx = compile(source, &["-arch=compute_80".into()]).unwrap();
        assert!(String::from_utf8_lossy(&ptx).contains(".entry kernel") && ptx.ends_with(&[0]));
        let error = compile("int x = missing;", &["-arch=sm_80".into()]).unwrap_err();
        assert!(matches!(error, Error::Compile(log) if log.contains("missing")));
    }
}
