//! Finds and opens the driver and NVRTC before cudarc asks for them, as it panics on a miss.
//!
//! cudarc opens a library by name alone. A library that is already open answers to its name,
//! wherever its file is, so opening it here by path is what lets cudarc find it.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use cudarc::driver::sys::CUDA_VERSION;
use libloading::Library;

use crate::{Error, Result};

const DRIVER_NAMES: &[&str] = match cfg!(windows) {
    true => &["nvcuda.dll"],
    false => &["libcuda.so", "libcuda.so.1"],
};

/// In cudarc's order. A build for CUDA 12 never tries 13.
const NVRTC_NAMES: &[&str] = match (cfg!(windows), CUDA_VERSION >= 13000) {
    (true, true) => &["nvrtc64_130_0.dll"],
    (true, false) => &["nvrtc64_120_0.dll"],
    (false, true) => &["libnvrtc.so", "libnvrtc.so.13", "libnvrtc.so.12"],
    (false, false) => &["libnvrtc.so", "libnvrtc.so.12"],
};

/// Keeps a library open for the life of the process.
fn open(path: impl AsRef<Path>) -> bool {
    // SAFETY: only NVIDIA's libraries are named here, whose initialisers have no preconditions.
    let library = unsafe { Library::new(path.as_ref().as_os_str()) };
    library.map(std::mem::forget).is_ok()
}

pub fn open_driver() -> Result<()> {
    static FOUND: LazyLock<bool> = LazyLock::new(|| DRIVER_NAMES.iter().any(open));
    if *FOUND {
        return Ok(());
    }
    Err(Error::Setup(format!(
        "no NVIDIA driver was found: tried {} on the loader path. Install the driver, or give \
         this container access to the GPU",
        DRIVER_NAMES.join(" and ")
    )))
}

/// Opens NVRTC, and says where it was.
pub fn open_nvrtc() -> Result<String> {
    if let Some(name) = NVRTC_NAMES.iter().find(|name| open(name)) {
        return Ok(format!("{name} on the loader path"));
    }
    let folders = install_folders(|name| env::var_os(name));
    for folder in &folders {
        let mut files = NVRTC_NAMES.iter().map(|name| folder.join(name));
        if let Some(file) = files.find(|file| open(file)) {
            // NVRTC opens its builtins by name at the first compile, and a wheel has no RUNPATH.
            for prefix in ["libnvrtc-builtins.so", "nvrtc-builtins64"] {
                for builtins in children(folder, prefix) {
                    open(builtins);
                }
            }
            return Ok(file.display().to_string());
        }
    }
    let places: String = folders
        .iter()
        .map(|at| format!(", {}", at.display()))
        .collect();
    Err(Error::Setup(format!(
        "NVRTC was not found: tried {} on the loader path{places}. Install it with \
         `pip install nvidia-cuda-nvrtc` (for a CUDA 12 driver, `nvidia-cuda-nvrtc-cu12`), or \
         set CUDA_HOME to a CUDA toolkit",
        NVRTC_NAMES.join(", ")
    )))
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
    let mut seen = std::collections::HashSet::new();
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
