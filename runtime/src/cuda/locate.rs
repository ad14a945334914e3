//! Finds and opens the driver and NVRTC.
//!
//! The driver is opened before cudarc asks for it, as cudarc panics on a miss. NVRTC is not called
//! through cudarc at all, which would take the first library of that name, whatever its version.

use std::collections::HashSet;
use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::{LazyLock, OnceLock};

use libloading::Library;

use super::Version;
use crate::{Error, Result};

/// In cudarc's order.
const DRIVER_NAMES: &[&str] = match cfg!(windows) {
    true => &["nvcuda.dll"],
    false => &["libcuda.so", "libcuda.so.1"],
};

const NVRTC_NAMES: &[&str] = match cfg!(windows) {
    true => &["nvrtc64_130_0.dll", "nvrtc64_120_0.dll"],
    false => &["libnvrtc.so", "libnvrtc.so.13", "libnvrtc.so.12"],
};

pub fn open(path: impl AsRef<Path>) -> Option<Library> {
    // SAFETY: only NVIDIA's libraries are named here, whose initialisers and finalisers have no
    // preconditions.
    unsafe { Library::new(path.as_ref().as_os_str()) }.ok()
}

pub fn open_driver() -> Result<&'static Library> {
    static DRIVER: LazyLock<Option<Library>> = LazyLock::new(|| DRIVER_NAMES.iter().find_map(open));
    DRIVER.as_ref().ok_or_else(|| {
        Error::Setup(format!(
            "no NVIDIA driver was found: tried {} on the loader path. Install the driver, or give \
             this container access to the GPU",
            DRIVER_NAMES.join(" and ")
        ))
    })
}

static BUNDLED_NVRTC: OnceLock<PathBuf> = OnceLock::new();

/// Names the NVRTC of the framework that hosts opforge, which a search yet to come then takes
/// unless the user has chosen another.
pub fn use_bundled_nvrtc(file: PathBuf) {
    _ = BUNDLED_NVRTC.set(file);
}

/// The places where NVRTC may be.
pub struct Search {
    /// The one file that the user allows.
    chosen: Option<PathBuf>,
    folders: Vec<PathBuf>,
}

impl Search {
    pub fn new() -> Self {
        let chosen = env::var_os("OPFORGE_NVRTC").filter(|file| !file.is_empty());
        Self {
            chosen: chosen.map(PathBuf::from),
            folders: install_folders(|name| env::var_os(name)),
        }
    }

    /// Names for the loader to look up, and then files, each once.
    pub fn candidates(&self) -> Vec<PathBuf> {
        if let Some(file) = self.chosen.as_ref().or(BUNDLED_NVRTC.get()) {
            return vec![file.clone()];
        }
        let mut seen = HashSet::new();
        let files = (self.folders.iter())
            .flat_map(|folder| NVRTC_NAMES.iter().map(|name| folder.join(name)))
            .filter(|file| file.canonicalize().is_ok_and(|real| seen.insert(real)));
        NVRTC_NAMES.iter().map(PathBuf::from).chain(files).collect()
    }

    /// NVRTC opens its builtins by name at the first compile, and a wheel has no RUNPATH. A library
    /// that is open answers to its name, wherever its file is.
    pub fn open_builtins(&self, nvrtc: &Path, Version(major, minor): Version) {
        let name = match cfg!(windows) {
            true => format!("nvrtc-builtins64_{major}{minor}.dll"),
            false => format!("libnvrtc-builtins.so.{major}.{minor}"),
        };
        let elsewhere = self.folders.iter().map(|folder| folder.join(&name));
        let mut files = [nvrtc.with_file_name(&name)].into_iter().chain(elsewhere);
        std::mem::forget(files.find_map(open));
    }

    pub fn not_found(&self) -> Error {
        if let Some(file) = &self.chosen {
            return Error::Setup(format!(
                "OPFORGE_NVRTC is {}, which does not open as an NVRTC library",
                file.display()
            ));
        }
        if let Some(file) = BUNDLED_NVRTC.get() {
            return Error::Setup(format!(
                "{} does not open as an NVRTC library: set OPFORGE_NVRTC to one that does",
                file.display()
            ));
        }
        let places: String = (self.folders.iter())
            .map(|at| format!(", {}", at.display()))
            .collect();
        Error::Setup(format!(
            "NVRTC was not found: tried {} on the loader path{places}. {INSTALL}",
            NVRTC_NAMES.join(", ")
        ))
    }
}

pub const INSTALL: &str = "Install it with `pip install nvidia-cuda-nvrtc` (for a CUDA 12 driver, \
    `nvidia-cuda-nvrtc-cu12`), or set CUDA_HOME to a CUDA toolkit";

pub fn describe(candidate: &Path) -> String {
    match candidate.components().count() {
        1 => format!("{} on the loader path", candidate.display()),
        _ => candidate.display().to_string(),
    }
}

/// Where a toolkit, conda or pip would have put NVRTC; what the user has chosen comes first.
fn install_folders(variable: impl Fn(&str) -> Option<OsString>) -> Vec<PathBuf> {
    let paths = |names: &[&str]| -> Vec<PathBuf> {
        let values: Vec<_> = names.iter().filter_map(|name| variable(name)).collect();
        // A relative path would load code from wherever the program happens to run.
        (values.iter().flat_map(env::split_paths))
            .filter(|path| path.is_absolute())
            .collect()
    };
    let mut folders = Vec::new();
    for root in paths(&["CUDA_HOME", "CUDA_PATH", "CUDA_ROOT", "CONDA_PREFIX"]) {
        folders.extend(toolkit_folders(&root));
    }
    let mut prefixes = paths(&["VIRTUAL_ENV", "CONDA_PREFIX"]);
    prefixes.extend(paths(&["HOME"]).iter().map(|home| home.join(".local")));
    prefixes.extend(
        paths(&["PATH"])
            .iter()
            .filter_map(|bin| Some(bin.parent()?.to_owned())),
    );
    let mut sites = paths(&["PYTHONPATH"]);
    sites.extend(prefixes.iter().flat_map(|prefix| site_packages(prefix)));
    let wheels = ["nvidia/cu13", "nvidia/cuda_nvrtc"];
    let wheels = sites
        .iter()
        .flat_map(|site| wheels.map(|wheel| site.join(wheel)));
    folders.extend(
        wheels
            .flat_map(|wheel| toolkit_folders(&wheel))
            .filter(|at| at.is_dir()),
    );
    if cfg!(unix) {
        folders.extend(["/usr/local/cuda/lib64", "/opt/cuda/lib64"].map(PathBuf::from));
        let versioned = children(Path::new("/usr/local"), "cuda-");
        folders.extend(versioned.iter().map(|root| root.join("lib64")));
    }
    let mut seen = HashSet::new();
    folders.retain(|folder| seen.insert(folder.clone()));
    folders
}

fn toolkit_folders(root: &Path) -> Vec<PathBuf> {
    let names: &[&str] = match cfg!(windows) {
        true => &["bin", "bin/x64", "bin/x86_64", "Library/bin"],
        false => &["lib64", "lib"],
    };
    names.iter().map(|name| root.join(name)).collect()
}

fn site_packages(prefix: &Path) -> Vec<PathBuf> {
    let mut pythons = children(&prefix.join("lib"), "python3");
    pythons.push(prefix.join("Lib"));
    let names = ["site-packages", "dist-packages"];
    pythons
        .iter()
        .flat_map(|python| names.map(|name| python.join(name)))
        .collect()
}

/// The entries of `folder` whose names start with `prefix`, last name first.
fn children(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries
        .filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix))
        .map(|entry| entry.path())
        .collect();
    paths.sort_by(|a, b| b.cmp(a));
    paths
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    #[test]
    fn toolkits_conda_and_pip_are_searched_in_that_order() {
        let root = tempfile::tempdir().unwrap();
        let at = |path: &str| root.path().join(path);
        let expected = [
            at("toolkit/lib64"),
            at("conda/lib"),
            at("venv/lib/python3.12/site-packages/nvidia/cu13/lib"),
            at("python/lib/python3.9/dist-packages/nvidia/cuda_nvrtc/lib"),
        ];
        for folder in &expected {
            std::fs::create_dir_all(folder).unwrap();
        }
        let mut folders = install_folders(|name| match name {
            "CUDA_HOME" => Some(at("toolkit").into()),
            "CUDA_PATH" => Some("relative".into()),
            "CONDA_PREFIX" => Some(at("conda").into()),
            "VIRTUAL_ENV" => Some(at("venv").into()),
            "PATH" => Some(at("python/bin").into()),
            _ => None,
        });
        assert!(folders.iter().all(|folder| folder.is_absolute()));
        folders.retain(|folder| expected.contains(folder));
        assert_eq!(folders, expected);
    }
}
