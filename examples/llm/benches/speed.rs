//! Times a model of random weights, and prints the figures as JSON. `compare.py` runs this.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;
use clap::Parser;
use opforge::{Counters, Device, Float, Tensor, bf16, op};
use opforge_llm::{Config, Generation, Model, Sampling, made_up};
use serde_json::{Value, json};

#[derive(Parser)]
struct Options {
    config: PathBuf,
    /// The length of the timed prompt
    #[arg(long, default_value_t = 4096)]
    prefill: usize,
    /// How many tokens are timed, after a prompt of 128
    #[arg(long, default_value_t = 256)]
    tokens: usize,
    /// How many tokens are generated to see that nothing is planned, and that memory stays flat
    #[arg(long, default_value_t = 4096)]
    soak: usize,
    #[arg(long, hide = true)]
    bench: bool,
}

#[op]
fn total(x: [f32; [R, L]]) -> [f32; [R]] {
    |r| sum(0..L, |i| x[[r, i]])
}

fn least_seconds(mut work: impl FnMut() -> Result<f64>) -> Result<f64> {
    (0..4).try_fold(f64::INFINITY, |least, _| Ok(least.min(work()?)))
}

/// Bytes a second, for a sum that only reads.
fn reading_speed(device: &Device) -> Result<f64> {
    let rows = if device.stream().is_some() {
        1 << 17
    } else {
        1 << 14
    };
    let x = Tensor::from_vec(device, vec![1.0_f32; rows << 13], &[rows, 1 << 13])?;
    let seconds = least_seconds(|| {
        let start = Instant::now();
        (0..8).try_for_each(|_| total(&x).map(drop))?;
        device.synchronize()?;
        Ok(start.elapsed().as_secs_f64() / 8.0)
    })?;
    Ok((rows << 15) as f64 / seconds)
}

/// What the process holds on the host, and what is in use on the device.
fn bytes_in_use(device: &Device) -> Result<[usize; 2]> {
    let pages = std::fs::read_to_string("/proc/self/statm")?;
    let resident: usize = pages.split(' ').nth(1).unwrap_or_default().parse()?;
    let memory = device
        .stream()
        .map(|stream| stream.context().mem_get_info())
        .transpose()?;
    Ok([resident * 4096, memory.map_or(0, |(free, all)| all - free)])
}

fn measure<T: Float>(options: &Options, device: &Device, four_bits: bool) -> Result<Value> {
    let model = Model::<T>::new(
        device,
        Config::read(&options.config)?,
        &mut made_up(device),
        four_bits,
    )?;
    let generate = |prompt: usize, most: usize| {
        Generation::new(
            &model,
            &Vec::from_iter((0..prompt as u32).map(|at| at % 100)),
            most,
            Sampling::GREEDY,
        )
    };
    let time = |tokens: &mut Generation<T>, count: usize| {
        device.synchronize()?;
        let start = Instant::now();
        tokens.take(count).try_for_each(|token| token.map(drop))?;
        anyhow::Ok(start.elapsed().as_secs_f64())
    };
    // The prompt, the step that compiles, and the step that is captured.
    const WARM_UP: usize = 3;
    let prefill = least_seconds(|| time(&mut generate(options.prefill, 1)?, 1))?;
    let decoding = least_seconds(|| {
        let mut tokens = generate(128, WARM_UP + options.tokens)?;
        time(&mut tokens, WARM_UP)?;
        time(&mut tokens, options.tokens)
    })?;
    let mut tokens = generate(128, WARM_UP + options.soak)?;
    time(&mut tokens, WARM_UP)?;
    let (counted, held) = (Counters::read(), bytes_in_use(device)?);
    let soak = time(&mut tokens, options.soak)?;
    let (counters, now) = (Counters::read(), bytes_in_use(device)?);
    Ok(json!({
        "weight_bytes": model.bytes(),
        "prefill_seconds": prefill,
        "tokens_a_second": options.tokens as f64 / decoding,
        "soak": {
            "tokens_a_second": options.soak as f64 / soak,
            "plans": counters.plans - counted.plans,
            "compiles": counters.compiles - counted.compiles,
            "host_bytes": [held[0], now[0]],
            "device_bytes": [held[1], now[1]],
        },
    }))
}

fn main() -> Result<()> {
    let (options, device) = (Options::parse(), Device::best()?);
    let measure = if device.stream().is_some() {
        measure::<bf16>
    } else {
        measure::<f32>
    };
    let figures = json!({
        "device": device.to_string(),
        "bytes_read_a_second": reading_speed(&device)?,
        "whole": measure(&options, &device, false)?,
        "four_bits": measure(&options, &device, true)?,
    });
    println!("{figures:#}");
    Ok(())
}
