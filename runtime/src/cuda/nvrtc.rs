//! From CUDA C to an image that the driver loads, by way of the disk cache.

use std::cmp::Reverse;
use std::fmt;
use std::path::Path;
use std::sync::LazyLock;
use std::time::Instant;

use opforge_codegen::plan::Launch;

use super::driver_version;
use super::library::Library;
use super::locate::{self, INSTALL, Search};
use crate::cache::{DiskCache, Kind};
use crate::{Error, Result, counters};

const OLDEST: Version = Version(12, 0);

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

/// The process's NVRTC.
#[derive(Debug)]
pub struct Nvrtc {
    pub place: String,
    pub version: Version,
    /// The compute capabilities that it knows, as in `sm_90`.
    pub architectures: Vec<u32>,
    library: Library,
}

impl Nvrtc {
    pub fn get() -> Result<&'static Self> {
        static NVRTC: LazyLock<Result<Nvrtc>> = LazyLock::new(Nvrtc::open);
        NVRTC.as_ref().map_err(Error::clone)
    }

    /// The process's NVRTC, if this driver can load its kernels.
    pub(super) fn for_driver(driver: Version) -> Result<&'static Self> {
        if driver < OLDEST {
            return Err(Error::Setup(format!(
                "the driver is for CUDA {driver}, and opforge needs {OLDEST} or later. Update it"
            )));
        }
        let nvrtc = Self::get()?;
        if !loads(driver, nvrtc.version) {
            return Err(Error::Setup(format!(
                "the driver, for CUDA {driver}, cannot load kernels from NVRTC {} ({}). Update \
                 the driver, or add NVRTC {}. {INSTALL}",
                nvrtc.version, nvrtc.place, driver.0
            )));
        }
        Ok(nvrtc)
    }

    /// The newest that the driver can load, and the first found among equals. Failing that, the
    /// newest, which can still fill a cache for another machine.
    fn open() -> Result<Self> {
        let (search, driver) = (Search::new(), driver_version().ok());
        let rank = |nvrtc: &Self| {
            let loadable = driver.is_none_or(|driver| loads(driver, nvrtc.version));
            (nvrtc.version >= OLDEST && loadable, nvrtc.version)
        };
        let found = search.candidates().into_iter();
        let found = found.filter_map(|file| Some((Self::at(&file)?, file)));
        let (best, file) = (found.min_by_key(|(nvrtc, _)| Reverse(rank(nvrtc))))
            .ok_or_else(|| search.not_found())?;
        if best.version < OLDEST {
            return Err(Error::Setup(format!(
                "NVRTC {} ({}) is too old: opforge needs version 12 or 13. {INSTALL}",
                best.version, best.place
            )));
        }
        search.open_builtins(&file, best.version);
        Ok(best)
    }

    fn at(file: &Path) -> Option<Self> {
        let library = Library::open(file)?;
        let version = library.version().ok()?;
        Some(Self {
            place: locate::describe(file),
            version,
            architectures: match version < OLDEST {
                true => Vec::new(),
                false => library.architectures().ok()?,
            },
            library,
        })
    }

    /// What to compile for, as in `sm_90a` or `compute_80`.
    pub fn target(&self, arch: u32, arch_specific: bool) -> Result<String> {
        target(self.version, &self.architectures, arch, arch_specific)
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
        let options = self.options(launch, arch)?;
        let image = span.in_scope(|| self.library.compile(&launch.source, &options))?;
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

/// A driver takes the cubins of any NVRTC up to its own major version.
fn loads(driver: Version, nvrtc: Version) -> bool {
    nvrtc.0 <= driver.0
}

/// A cubin if NVRTC knows the GPU, since a driver refuses PTX from a newer NVRTC; else PTX for the
/// nearest older architecture.
fn target(nvrtc: Version, known: &[u32], arch: u32, arch_specific: bool) -> Result<String> {
    match known.iter().filter(|&&each| each <= arch).max() {
        Some(&same) if same == arch && arch_specific => Ok(format!("sm_{arch}a")),
        Some(&same) if same == arch => Ok(format!("sm_{arch}")),
        Some(older) if !arch_specific => Ok(format!("compute_{older}")),
        _ => Err(Error::Setup(format!(
            "NVRTC {nvrtc} cannot compile for sm_{arch}: it knows the architectures {known:?}. \
             Install a version that knows this GPU"
        ))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unknown_gpu_gets_older_ptx_or_an_error_naming_both() {
        let target = |arch, specific| target(Version(12, 4), &[75, 80, 90], arch, specific);
        assert_eq!(target(80, false).unwrap(), "sm_80");
        assert_eq!(target(90, true).unwrap(), "sm_90a");
        assert_eq!(target(120, false).unwrap(), "compute_90");
        for (arch, arch_specific) in [(61, false), (120, true)] {
            let message = target(arch, arch_specific).unwrap_err().to_string();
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
        let library = &Nvrtc::get().unwrap().library;
        let compile = |source, options: &[String]| library.compile(source, options);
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
