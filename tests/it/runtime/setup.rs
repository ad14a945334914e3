//! Finding, and not finding, the CUDA libraries.

#![cfg(target_os = "linux")]

use std::fs;
use std::path::{Path, PathBuf};

use opforge::__private::Tune;
use opforge::__private::codegen::plan::Target;
use opforge::__private::runtime::cuda::Nvrtc;
use opforge::{Device, Error, Float, Result, Tensor, bf16, f16};

use super::assert_refused;
use super::child::{Child, answer};
use super::subjects::scale;

#[test]
fn with_no_card_the_best_device_is_the_cpu_and_cuda_is_an_error() {
    let child = Child::doing(|_| {
        assert!(matches!(Device::cuda(0), Err(Error::Setup(_))));
        Ok(Device::best()?.to_string())
    });
    let mut command = child.command("");
    command.env("CUDA_VISIBLE_DEVICES", "");
    assert_eq!(answer(command), "cpu");
}

#[test]
fn a_missing_compiler_is_an_error_with_the_places_tried() {
    let child = Child::doing(|_| {
        Ok(Nvrtc::get().map_or_else(|error| error.to_string(), |_| "installed".into()))
    });
    let toolkit = tempfile::tempdir().unwrap();
    let mut command = child.bare_command("");
    command.env("CUDA_HOME", toolkit.path());
    let message = answer(command);
    // A system-wide install cannot be hidden.
    let explained = [
        "loader path",
        toolkit.path().to_str().unwrap(),
        "pip install",
    ];
    assert!(
        message == "installed" || explained.iter().all(|word| message.contains(word)),
        "{message}"
    );
}

fn compile<T: Float>(arch: u32) -> Result<()> {
    let x = Tensor::<T>::zeros(&Device::cpu(), &[1000])?;
    let plan = scale::call(&x, 2.0).plan(Some(Target::typical(arch)))?;
    assert!(
        Nvrtc::get()?
            .image(&plan.launches[0], arch)?
            .0
            .starts_with(b"\x7fELF")
    );
    Ok(())
}

/// The file of the NVRTC that this process has open.
fn open_library() -> PathBuf {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    maps.split_whitespace()
        .find(|word| word.contains("/libnvrtc.so"))
        .unwrap()
        .into()
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_alone_off_the_loader_path_compiles_half_types() {
    let child = Child::doing(|_| {
        compile::<f16>(80)?;
        compile::<bf16>(80)?;
        Ok(Nvrtc::get()?.place.clone())
    });
    let version = Nvrtc::get().unwrap().version;
    let library = open_library();
    for (variable, folder) in [
        (
            "VIRTUAL_ENV",
            "lib/python3.12/site-packages/nvidia/cu13/lib",
        ),
        ("CONDA_PREFIX", "lib"),
        ("CUDA_HOME", "lib64"),
    ] {
        let root = tempfile::tempdir().unwrap();
        let folder = root.path().join(folder);
        fs::create_dir_all(&folder).unwrap();
        let builtins = format!("libnvrtc-builtins.so.{version}");
        std::os::unix::fs::symlink(library.with_file_name(&builtins), folder.join(&builtins))
            .unwrap();
        std::os::unix::fs::symlink(&library, folder.join(format!("libnvrtc.so.{}", version.0)))
            .unwrap();
        let mut command = child.bare_command("");
        command.env(variable, root.path());
        let place = answer(command);
        assert!(
            Path::new(&place).starts_with(&folder) || place.contains("loader path"),
            "{place}"
        );
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_for_every_architecture_that_it_knows() -> Result<()> {
    let mut known = Nvrtc::get()?
        .architectures
        .iter()
        .filter(|arch| (75..=120).contains(*arch));
    assert!(known.clone().count() >= 5);
    known.try_for_each(|&arch| compile::<bf16>(arch))
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_that_is_not_there_is_an_error() {
    Device::cuda(0).unwrap();
    assert_refused(Device::cuda(999), &["no GPU 999"]);
}
