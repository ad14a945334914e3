//! Machines that are not at hand, as stub libraries: their versions, GPUs and contexts.

#![cfg(target_os = "linux")]

mod warnings;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::{fs, thread};

use opforge::__private::runtime::cuda::Nvrtc;
use opforge::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use opforge::cudarc::driver::{CudaContext, result};
use opforge::{Counters, Device, Error, ops};
use tempfile::TempDir;

use super::child::{Child, answer};
use super::counting;
use super::subjects::{quotient, scale};

const WHEEL_12: &str = "venv/lib/python3.12/site-packages/nvidia/cuda_nvrtc/lib";
const WHEEL_13: &str = "venv/lib/python3.12/site-packages/nvidia/cu13/lib";

/// A folder in which `path` is the loader path, `toolkit` is `CUDA_HOME` and `venv` is active.
struct Machine(TempDir);

impl Machine {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn with_a_gpu(arch: u32, largest_cluster: u32) -> Self {
        let machine = Self::new();
        machine.driver(13000, arch, largest_cluster);
        machine.nvrtc("path", 13, 90);
        machine
    }

    fn build(&self, source: &str, file: &Path, flags: &[String]) -> PathBuf {
        let file = self.0.path().join(file);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        let source_file = self.0.path().join("stub.c");
        fs::write(&source_file, source).unwrap();
        let mut cc = Command::new("cc");
        cc.args(["-shared", "-fPIC", "-o"]).arg(&file);
        assert!(cc.arg(source_file).args(flags).status().unwrap().success());
        file
    }

    fn driver(&self, version: u32, arch: u32, largest_cluster: u32) {
        let flags = [
            format!("-DVERSION={version}"),
            format!("-DARCH={arch}"),
            format!("-DCLUSTER={largest_cluster}"),
        ];
        let file = Path::new("path/libcuda.so");
        self.build(include_str!("driver.c"), file, &flags);
    }

    /// A minor version of 90 is newer than any that the real machine has.
    fn nvrtc(&self, folder: &str, major: u32, minor: u32) -> PathBuf {
        let name = match major {
            11 => "libnvrtc.so.11.2".into(),
            _ => format!("libnvrtc.so.{major}"),
        };
        let flags = [
            format!("-DMAJOR={major}"),
            format!("-DMINOR={minor}"),
            format!("-Wl,-soname,{name}"),
        ];
        let file = Path::new(folder).join(name);
        let file = self.build(include_str!("nvrtc.c"), &file, &flags);
        if !folder.starts_with("venv") {
            _ = std::os::unix::fs::symlink(&file, file.with_file_name("libnvrtc.so"));
        }
        file
    }

    fn command(&self, child: &Child) -> Command {
        let mut command = child.bare_command("");
        for (variable, folder) in [
            ("LD_LIBRARY_PATH", "path"),
            ("CUDA_HOME", "toolkit"),
            ("VIRTUAL_ENV", "venv"),
        ] {
            command.env(variable, self.0.path().join(folder));
        }
        command
    }
}

fn child_that_names_its_compiler() -> Child {
    Child::doing(|_| Ok(Nvrtc::get()?.version.to_string()))
}

fn child_that_is_refused_its_gpu() -> Child {
    Child::doing(|_| match Device::best() {
        Err(Error::Setup(message)) => Ok(message),
        other => panic!("{other:?}"),
    })
}

#[track_caller]
fn assert_says(message: &str, words: &[&str]) {
    assert!(words.iter().all(|word| message.contains(word)), "{message}");
}

#[test]
fn an_old_or_broken_toolkit_does_not_hide_a_good_compiler() {
    let child = child_that_names_its_compiler();
    for folder in ["path", "toolkit/lib64"] {
        let machine = Machine::new();
        machine.nvrtc(WHEEL_13, 13, 90);
        let old = machine.nvrtc(folder, 11, 8);
        assert_eq!(answer(machine.command(&child)), "13.90");
        machine.build("int unrelated;", &old, &[]);
        assert_eq!(answer(machine.command(&child)), "13.90");
    }
}

#[test]
fn the_compiler_is_the_newest_that_the_driver_can_load() {
    let child = child_that_names_its_compiler();
    let machine = Machine::new();
    let oldest = machine.nvrtc("toolkit/lib64", 12, 1);
    machine.nvrtc(WHEEL_12, 12, 90);
    machine.nvrtc("path", 13, 90);
    for (driver, compiler) in [(12040, "12.90"), (13000, "13.90")] {
        machine.driver(driver, 90, 8);
        assert_eq!(answer(machine.command(&child)), compiler);
    }
    let mut command = machine.command(&child);
    command.env("OPFORGE_NVRTC", oldest);
    assert_eq!(answer(command), "12.1");
}

#[test]
fn a_compiler_that_does_not_fit_is_refused_with_its_version() {
    let child = child_that_is_refused_its_gpu();
    let machine = Machine::new();
    machine.driver(12040, 90, 8);
    for (major, words) in [(11, ["11.8", "too old"]), (13, ["NVRTC 13.8", "CUDA 12.4"])] {
        let mut command = machine.command(&child);
        command.env("OPFORGE_NVRTC", machine.nvrtc("toolkit/lib64", major, 8));
        assert_says(&answer(command), &words);
    }
}

#[test]
fn an_old_card_or_driver_is_refused_at_once() {
    let child = child_that_is_refused_its_gpu();
    let machine = Machine::with_a_gpu(70, 1);
    assert_says(&answer(machine.command(&child)), &["sm_70", "sm_75"]);
    machine.driver(11080, 75, 1);
    assert_says(&answer(machine.command(&child)), &["CUDA 11.8", "12"]);
}

#[test]
fn clusters_are_no_larger_than_the_driver_has_room_for() {
    let child = Child::doing(|_| {
        let x = opforge::Tensor::<f32>::zeros(&Device::cuda(0)?, &[64, 1 << 16])?;
        let call = ops::softmax::call(&x, 1);
        assert!(call.cuda_source()?.contains("__cluster_dims__(8"));
        Ok(format!("{:?}", call.run()?.shape()))
    });
    for room in [4, 0] {
        let machine = Machine::with_a_gpu(90, room);
        assert_eq!(answer(machine.command(&child)), "[64, 65536]");
    }
}

#[test]
fn new_streams_and_threads_share_a_plan_and_can_go() {
    let child = Child::doing(|_| {
        let call_on = |stream: Arc<_>| {
            let alive = Arc::downgrade(&stream);
            let device = Device::from_stream(stream)?;
            let ints = opforge::Tensor::from_slice(&device, &[1, 2], &[2])?;
            quotient(&ints, &ints)?;
            drop((ints, device));
            assert!(alive.upgrade().is_none());
            Ok::<_, Error>(())
        };
        for _ in 0..3 {
            let context = CudaContext::new(0)?;
            call_on(context.new_stream()?)?;
            call_on(context.default_stream())?;
            let thread = thread::spawn(move || call_on(context.per_thread_stream()));
            thread.join().unwrap()?;
        }
        assert_eq!(Counters::read().plans, 1);
        call_on(CudaContext::new(1)?.new_stream()?)?;
        Ok(Counters::read().plans.to_string())
    });
    assert_eq!(answer(Machine::with_a_gpu(90, 8).command(&child)), "2");
}

#[test]
fn the_threads_current_context_stays() {
    let child = Child::doing(|_| {
        let stream = CudaContext::new(1)?.new_stream()?;
        let mine = CudaContext::new(0)?;
        let check = |after: &str| {
            let current = result::ctx::get_current().unwrap();
            assert_eq!(current, Some(mine.cu_ctx()), "after {after}");
        };
        Device::cuda(1)?;
        check("opening a GPU");
        let device = Device::from_stream(stream)?;
        check("making a device");
        let x = counting(&device, &[3])?;
        check("an upload");
        let y = scale(&x, 2.0)?;
        check("a first call");
        y.to_vec()?;
        check("a download");
        drop((x, y));
        check("a tensor's drop");
        drop(device);
        check("a device's drop");
        Ok("stayed".into())
    });
    assert_eq!(answer(Machine::with_a_gpu(90, 8).command(&child)), "stayed");
}

#[test]
fn a_capture_leaves_nothing_behind() {
    let child = Child::doing(|_| {
        let device = Device::cuda(0)?;
        let stream = device.stream().unwrap();
        let free = || stream.context().mem_get_info().unwrap().0;
        let x = counting(&device, &[3])?;
        let mut older = scale(&x, 2.0)?;
        let at_rest = free();
        // Each round is another thread's, and drops the result of the one before.
        let round = |older| {
            stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
            let newer = scale(&x, 2.0)?;
            drop(older);
            let intruder = thread::scope(|scope| scope.spawn(|| scale(&x, 2.0)).join().unwrap());
            assert_says(&intruder.unwrap_err().to_string(), &["another thread"]);
            assert_eq!(free(), at_rest - 1);
            stream.end_capture(
                CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH,
            )?;
            scale(&x, 2.0)?;
            assert_eq!(free(), at_rest);
            Ok::<_, Error>(newer)
        };
        for _ in 0..3 {
            older = thread::scope(|scope| scope.spawn(|| round(older)).join().unwrap())?;
        }
        Ok("freed".into())
    });
    assert_eq!(answer(Machine::with_a_gpu(90, 8).command(&child)), "freed");
}
