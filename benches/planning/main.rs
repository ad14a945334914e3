//! The time, memory and steps that planning takes, for ops that are hard to plan. It needs no GPU.
//!
//! `cargo bench --bench planning -- normalising` runs the inputs with that in their name.

mod inputs;

use std::process::Command;
use std::time::Instant;
use std::{env, fs};

use opforge::__private::codegen::ir::work;
use opforge::__private::runtime::threads::on_large_stack;

use inputs::{Input, chain, lookup, plan_for_cpu, plan_for_gpu, ragged};

/// Names the one input that a child process measures, so that the peak of its memory is its own.
const ONLY: &str = "OPFORGE_BENCH_INPUT";

fn all() -> Vec<(String, Input)> {
    let mut all = Vec::new();
    for (index, targets, len) in [
        ("i / 3 % 256", 256, 1 << 20),
        ("i / 2 % 4", 4, 100_003),
        ("i % 1000 / 7 % 13", 13, 1_000_003),
        ("(i / 3).min(255)", 256, 1 << 20),
        ("i * i % 1009", 1009, 1 << 20),
    ] {
        all.push((format!("x[[{index}]], {len}"), lookup(index, targets, len)));
    }
    let scatter = "scatter_sum(0..1048576, |j| ([j / 3 % 256], x[[j]]))";
    all.push((
        "scatter".into(),
        Input::new(&[1 << 20], &[256], scatter).order(0),
    ));
    all.push(("range from data".into(), ragged(256, "x[[i, t % 8]]")));
    let huge = "|i| sum(0..1 << 62, |j| x.get([i + j]).unwrap_or(0.0))";
    all.push(("range of 2^62".into(), Input::new(&[100], &[100], huge)));

    let wide = |stages| {
        let stage = "|n, c| t[[n, c]] / sum(0..4096, |k| t[[n, k]])";
        chain([4096, 4096], stages, |_| stage.into())
    };
    let mut family = |name: &str, input: &dyn Fn(usize) -> Input, sizes: &[usize]| {
        all.extend(
            sizes
                .iter()
                .map(|&size| (format!("{name}, {size}"), input(size))),
        );
    };
    family("normalising stages", &inputs::normalising, &[64, 640]);
    family("wide normalising stages", &wide, &[16, 64]);
    family("Sinkhorn stages", &inputs::sinkhorn, &[40, 400]);
    family("softmax stages", &inputs::softmaxes, &[40, 400]);
    family("residual stages", &inputs::residual, &[40, 400]);
    family("stencil stages", &inputs::stencil, &[40, 400]);
    family("recurrence stages", &inputs::recurrence, &[40, 400]);
    family("else-if arms", &inputs::else_ifs, &[40, 400]);
    family("match arms", &inputs::matches, &[40, 400]);
    let derivative = |order| inputs::softmaxes(1).order(order);
    family("softmax derivative", &derivative, &[3, 4, 5, 6, 7, 10]);
    all
}

fn timed<T>(run: impl FnOnce() -> T) -> (T, String) {
    let (start, steps) = (Instant::now(), work::spent());
    let result = run();
    let (time, steps) = (start.elapsed().as_secs_f64(), work::spent() - steps);
    (result, format!("{:.0} ({})", time * 1e3, steps / 1000))
}

fn measure(name: &str, input: &Input) {
    let (program, preparing) = timed(|| input.prepare());
    let rest = match program {
        Err(_) => "refused | refused | ".to_owned(),
        Ok(program) => {
            let (_, cpu) = timed(|| plan_for_cpu(&program));
            let (plan, gpu) = timed(|| plan_for_gpu(&program));
            let kernels = plan.map_or_else(|why| why, |plan| plan.launches.len().to_string());
            format!("{cpu} | {gpu} | {kernels}")
        }
    };
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
    let peak = peak.and_then(|text| text.trim_end_matches("kB").trim().parse::<u64>().ok());
    let peak = peak.map_or("?".into(), |kib| (kib / 1024).to_string());
    println!("| {name} | {preparing} | {rest} | {peak} |");
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    if let Ok(only) = env::var(ONLY) {
        let (name, input) = all().swap_remove(only.parse()?);
        return Ok(on_large_stack(|| {
            measure(&name, &input);
            Ok(())
        })?);
    }
    let filter = env::args().skip(1).find(|arg| !arg.starts_with('-'));
    println!("Milliseconds, and in brackets thousands of steps.\n");
    println!("| Input | Binding and preparing | CPU plan | GPU plan | Kernels | Peak MiB |");
    println!("|---|---|---|---|---|---|");
    for (place, (name, _)) in all().iter().enumerate() {
        if filter.as_ref().is_none_or(|part| name.contains(part)) {
            let mut child = Command::new(env::current_exe()?);
            if !child.env(ONLY, place.to_string()).status()?.success() {
                return Err(format!("planning `{name}` aborted").into());
            }
        }
    }
    Ok(())
}
