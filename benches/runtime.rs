//! What the runtime costs on a GPU: a warm call, a first call, many sizes, and memory under load.
//!
//! `cargo bench --bench runtime [-- warm first threads sizes]`.
//! `benches/runtime_peer.py` times PyTorch's warm call.

use std::error::Error;
use std::process::Command;
use std::thread;
use std::time::Instant;

use opforge::cudarc::driver::{CudaContext, LaunchConfig, PushKernelArg};
use opforge::cudarc::nvrtc::compile_ptx;
use opforge::ops::{self, leaky_relu};
use opforge::{Call, Counters, Device, Tensor, op};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const LEN: usize = 1024;

const BARE_KERNEL: &str = r#"
extern "C" __global__ void leaky_relu(const float* x, float* y, float slope) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    y[i] = x[i] > 0 ? x[i] : slope * x[i];
}"#;

const PARTS: [&str; 4] = ["warm", "first", "threads", "sizes"];
/// Set in the processes that time first calls, to where their kernels come from.
const ORIGIN: &str = "OPFORGE_BENCH_ORIGIN";

fn main() -> Result<()> {
    let device = Device::cuda(0)?;
    if let Ok(origin) = std::env::var(ORIGIN) {
        return first_calls(&device, &origin);
    }
    println!("{}", CudaContext::new(0)?.name()?);
    let mut parts: Vec<_> = std::env::args().skip(1).collect();
    parts.retain(|part| part != "--bench");
    if parts.is_empty() {
        parts.extend(PARTS.map(String::from));
    }
    parts.iter().try_for_each(|part| match part.as_str() {
        "warm" => warm_call(&device),
        "first" => fresh_processes(),
        "threads" => million_calls(&device),
        "sizes" => many_sizes(&device),
        _ => Err(format!("`{part}` is not one of {PARTS:?}").into()),
    })
}

/// One process fills an empty disk cache, and another reads it.
fn fresh_processes() -> Result<()> {
    let cache = tempfile::tempdir()?;
    for origin in ["compiled", "from the disk cache"] {
        let mut fresh = Command::new(std::env::current_exe()?);
        fresh
            .env(ORIGIN, origin)
            .env("OPFORGE_CACHE_DIR", cache.path());
        // The driver keeps a cache of NVRTC's work too.
        fresh.env("CUDA_CACHE_DISABLE", "1");
        assert!(fresh.env_remove("OPFORGE_CACHE_MB").status()?.success());
    }
    Ok(())
}

fn im2col(img: &dyn opforge::AsView<f32>) -> Call<'_, Tensor<f32>> {
    ops::im2col::call(img, ops::Window::new([3, 3]).pad([1, 1]))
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
    im2col(&img).run()?;

    let [mut bare, mut ours, mut unfold] = [const { Vec::new() }; 3];
    let wait = || Ok(device.synchronize()?);
    for _ in 0..9 {
        bare.push(time_calls(
            || bare_call().map(drop),
            || Ok(stream.synchronize()?),
        )?);
        ours.push(time_calls(|| Ok(leaky_relu(&x, 0.5).map(drop)?), wait)?);
        unfold.push(time_calls(|| Ok(im2col(&img).run().map(drop)?), wait)?);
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

/// Milliseconds from the call to its finished result.
fn time_first(device: &Device, call: Call<Tensor<f32>>) -> Result<f64> {
    device.synchronize()?;
    let start = Instant::now();
    call.run()?;
    device.synchronize()?;
    Ok(start.elapsed().as_secs_f64() * 1e3)
}

/// The process's very first call; then for each op the median of the first calls at three sizes.
fn first_calls(device: &Device, origin: &str) -> Result<()> {
    let zeros = |shape: &[usize]| Tensor::<f32>::zeros(device, shape);
    // Growing the pool is no part of compiling.
    drop(zeros(&[1 << 25])?);
    let first = time_first(device, im2col(&zeros(&[8, 64, 48, 48])?))?;
    println!("first call, {origin}:\n  im2col, as the process's first: {first:.1} ms");

    let names = [
        "leaky_relu",
        "im2col",
        "softmax",
        "max_pool2d backward",
        "conv2d",
    ];
    let mut times = names.map(|_| Vec::new());
    let (pool, filters) = (ops::MaxPool2d::new([2, 2]), zeros(&[64, 64, 3, 3])?);
    for side in [56, 28, 64] {
        let (img, half) = (
            zeros(&[8, 64, side, side])?,
            zeros(&[8, 64, side / 2, side / 2])?,
        );
        let calls = [
            leaky_relu::call(&img, 0.5),
            im2col(&img),
            ops::softmax::call(&img, -1),
            ops::max_pool2d::vjp(&img, pool, &half).img,
            ops::conv2d::call(&img, &filters, None, ops::Conv2d::new().pad([1, 1])),
        ];
        for (times, call) in times.iter_mut().zip(calls) {
            times.push(time_first(device, call)?);
        }
    }
    for (name, times) in names.into_iter().zip(times) {
        println!("  {name}: {:.1} ms", median(times));
    }
    let counters = Counters::read();
    println!(
        "  {} kernels compiled, {} read",
        counters.compiles, counters.disk_hits
    );
    Ok(())
}

/// Every pair from 40 heights and 25 widths, shuffled.
fn many_sizes(device: &Device) -> Result<()> {
    let kernels = |counters: Counters| counters.compiles + counters.disk_hits;
    let (before, start) = (kernels(Counters::read()), Instant::now());
    for at in (0..1000).map(|at| at * 383 % 1000) {
        let shape = [1, 3, 100 + 7 * (at / 25), 120 + 11 * (at % 25)];
        im2col(&Tensor::zeros(device, &shape)?).run()?;
    }
    device.synchronize()?;
    println!(
        "1,000 image sizes through im2col: {} kernels, {:.1} s",
        kernels(Counters::read()) - before,
        start.elapsed().as_secs_f64()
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
