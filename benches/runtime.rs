//! What the runtime costs on a GPU: a warm call, a first call, and memory under load.
//!
//! `cargo bench --bench runtime`; `benches/runtime_peer.py` times PyTorch's warm call.

use std::error::Error;
use std::process::Command;
use std::thread;
use std::time::Instant;

use opforge::cudarc::driver::{CudaContext, LaunchConfig, PushKernelArg};
use opforge::cudarc::nvrtc::compile_ptx;
use opforge::{Counters, Device, Tensor, op};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const LEN: usize = 1024;

#[op]
fn leaky_relu<T: Float>(x: [T; [..B]], slope: f32) -> [T; [..B]] {
    |..b| {
        if x[[..b]] > 0.0 {
            x[[..b]]
        } else {
            slope * x[[..b]]
        }
    }
}

#[op]
fn im2col<T: Float>(img: [T; [N, C, H, W]], k: usize, pad: usize) -> [T; [N, C * k * k, OH * OW]] {
    let OH = H + 2 * pad - k + 1;
    let OW = W + 2 * pad - k + 1;
    |n, (c, i, j): (C, k, k), (y, x): (OH, OW)| {
        img.get([n, c, y + i - pad, x + j - pad]).unwrap_or(0.0)
    }
}

const BARE_KERNEL: &str = r#"
extern "C" __global__ void leaky_relu(const float* x, float* y, float slope) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    y[i] = x[i] > 0 ? x[i] : slope * x[i];
}"#;

fn main() -> Result<()> {
    let device = Device::cuda(0)?;
    if let Some(label) = std::env::args()
        .skip_while(|arg| arg != "--first-call")
        .nth(1)
    {
        return first_calls(&device, &label);
    }
    println!("{}", CudaContext::new(0)?.name()?);
    warm_call(&device)?;
    let cache = tempfile::tempdir()?;
    for label in ["first call, compiled", "first call, from the disk cache"] {
        let mut fresh = Command::new(std::env::current_exe()?);
        fresh
            .args(["--first-call", label])
            .env("OPFORGE_CACHE_DIR", cache.path());
        assert!(fresh.env_remove("OPFORGE_CACHE_MB").status()?.success());
    }
    million_calls(&device)
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Microseconds for each of many calls, with one wait at the end.
fn time_calls(mut call: impl FnMut() -> Result<()>, wait: impl Fn() -> Result<()>) -> Result<f64> {
    const CALLS: u32 = 10_000;
    let start = Instant::now();
    (0..CALLS).try_for_each(|_| call())?;
    wait()?;
    Ok(start.elapsed().as_secs_f64() * 1e6 / f64::from(CALLS))
}

/// Both sides allocate a result, launch one kernel and free the result.
fn warm_call(device: &Device) -> Result<()> {
    let context = CudaContext::new(0)?;
    // SAFETY: this context object is used with one stream only.
    unsafe { context.disable_event_tracking() };
    let stream = context.new_stream()?;
    let kernel = context
        .load_module(compile_ptx(BARE_KERNEL)?)?
        .load_function("leaky_relu")?;
    let input = stream.clone_htod(&[-2.0_f32; LEN])?;
    let config = LaunchConfig {
        grid_dim: (LEN as u32 / 256, 1, 1),
        block_dim: (256, 1, 1),
        shared_mem_bytes: 0,
    };
    // SAFETY: the kernel takes these three arguments, and writes all `LEN` elements.
    let bare_call = || unsafe {
        let mut out = stream.alloc::<f32>(LEN)?;
        stream
            .launch_builder(&kernel)
            .arg(&input)
            .arg(&mut out)
            .arg(&0.5_f32)
            .launch(config)?;
        Result::Ok(out)
    };
    let x = Tensor::from_slice(device, &[-2.0_f32; LEN], &[LEN])?;
    assert_eq!(
        leaky_relu(&x, 0.5)?.to_vec()?,
        stream.clone_dtoh(&bare_call()?)?
    );
    let img = x.view().reshape(&[1, 4, 16, 16])?;
    im2col(&img, 3, 1)?;

    let [mut bare, mut ours, mut unfold] = [const { Vec::new() }; 3];
    let wait = || Ok(device.synchronize()?);
    for _ in 0..9 {
        bare.push(time_calls(
            || bare_call().map(drop),
            || Ok(stream.synchronize()?),
        )?);
        ours.push(time_calls(|| Ok(leaky_relu(&x, 0.5).map(drop)?), wait)?);
        unfold.push(time_calls(|| Ok(im2col(&img, 3, 1).map(drop)?), wait)?);
    }
    let [bare, ours, unfold] = [bare, ours, unfold].map(median);
    println!("warm call, bare cudarc: {bare:.2} µs");
    println!(
        "warm call, leaky_relu: {ours:.2} µs, {:.2}× bare",
        ours / bare
    );
    println!(
        "warm call, im2col: {unfold:.2} µs, {:.2}× bare",
        unfold / bare
    );
    Ok(())
}

/// From the call to its finished result, for a process's first kernel and then for five more.
fn first_calls(device: &Device, label: &str) -> Result<()> {
    let mut times = Vec::new();
    for side in [56, 28, 32, 40, 48, 64] {
        let img = Tensor::<f32>::zeros(device, &[8, 64, side, side])?;
        let call = im2col::call(&img, 3, 1);
        // Growing the pool is no part of compiling.
        drop(Tensor::<f32>::zeros(device, &[8, 64 * 9, side * side])?);
        device.synchronize()?;
        let start = Instant::now();
        call.run()?;
        device.synchronize()?;
        times.push(start.elapsed().as_secs_f64() * 1e3);
    }
    let Counters {
        compiles,
        disk_hits,
        ..
    } = Counters::read();
    let (first, later) = (times.remove(0), median(times));
    println!(
        "{label}: {later:.1} ms; the process's first, {first:.1} ms ({compiles} compiled, {disk_hits} read)"
    );
    Ok(())
}

/// MiB in use: resident on the host, and on the whole device.
fn memory(device: &Device) -> Result<(f64, f64)> {
    device.synchronize()?;
    let status = std::fs::read_to_string("/proc/self/status")?;
    let resident = status
        .split_whitespace()
        .skip_while(|&word| word != "VmRSS:")
        .nth(1);
    let kib: f64 = resident.ok_or("no resident size")?.parse()?;
    let (free, total) = device
        .stream()
        .ok_or("no stream")?
        .context()
        .mem_get_info()?;
    Ok((kib / 1024.0, (total - free) as f64 / f64::from(1 << 20)))
}

/// Each thread feeds every result to its next call, so that one wrong call shows at the end.
fn load(device: &Device, calls_per_thread: usize) -> Result<()> {
    #[op]
    fn step(x: [i64; [L]]) -> [i64; [L]] {
        |i| (x[[i]] & 0xffff_ffff) + i
    }
    let work = |first: i64| -> Result<()> {
        let mut x = Tensor::from_slice(device, &[first; LEN], &[LEN])?;
        for _ in 0..calls_per_thread {
            x = step(&x)?;
        }
        let expected = (0..LEN).map(|i| first + (i * calls_per_thread) as i64);
        assert!(x.to_vec()?.into_iter().eq(expected));
        Ok(())
    };
    thread::scope(|scope| {
        let threads: Vec<_> = (0..8)
            .map(|first| scope.spawn(move || work(first)))
            .collect();
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().expect("a result was wrong"))
    })
}

fn million_calls(device: &Device) -> Result<()> {
    load(device, 5_000)?;
    let (before, start) = (memory(device)?, Instant::now());
    load(device, 125_000)?;
    let (seconds, after) = (start.elapsed().as_secs_f64(), memory(device)?);
    println!("a million calls from 8 threads: {seconds:.1} s, all right");
    println!(
        "  host memory: {:.1} MiB before, {:.1} after",
        before.0, after.0
    );
    println!(
        "  device memory: {:.1} MiB before, {:.1} after",
        before.1, after.1
    );
    Ok(())
}
