//! Times the f32 rows of a suite on the CPU, at batch 2.
//!
//! `cargo bench --bench cpu -- OUT.json [SUITE] [--backward] [--only OP]`, then
//! `benches/cpu_peers.py OUT.json` times PyTorch on the same rows and checks our results against
//! its own. Each figure is the median wall time of a call, allocation included, in microseconds.

use std::time::{Duration, Instant};

use opforge::text::Op;
use opforge::{Device, Tensor};
use serde_json::{Value, json};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const BATCH: usize = 2;
/// Each row is timed for this long, and at least `FEWEST_CALLS` times.
const BUDGET: Duration = Duration::from_millis(150);
const FEWEST_CALLS: usize = 5;

/// The same values as `ramp` in the peer script.
fn ramp(shape: &[usize]) -> Result<Tensor<f32>> {
    let values = (0..shape.iter().product()).map(|at: usize| (at * 37 % 101) as f32 / 25.0 - 2.0);
    let values: Vec<f32> = values.collect();
    Ok(Tensor::from_slice(&Device::cpu(), &values, shape)?)
}

/// A sum of squares that also depends on where each element is.
fn checksum(values: &[f32]) -> f64 {
    let weighted = |(at, &value): (usize, &f32)| (at % 7 + 1) as f64 * f64::from(value).powi(2);
    values.iter().enumerate().map(weighted).sum()
}

/// The median time of the row's call, and the checksum of its result.
fn measure(row: &Value, backward: bool) -> Result<(f64, f64)> {
    let name = row["op"].as_str().ok_or("a row has no op")?;
    let op = Op::parse(include_str!("ops.txt"), name)?;
    let shape: Vec<usize> = serde_json::from_value(row["x"].clone())?;
    let mut tensors = vec![("x", ramp(&shape)?)];
    for (name, shape) in row["tensors"].as_object().into_iter().flatten() {
        tensors.push((
            name,
            ramp(&serde_json::from_value::<Vec<_>>(shape.clone())?)?,
        ));
    }
    let bounds: Option<Vec<i32>> = serde_json::from_value(row["bounds"].clone())?;
    let bounds =
        bounds.map(|one| Tensor::from_slice(&Device::cpu(), &one.repeat(BATCH), &[BATCH, 6]));
    let bounds = bounds.transpose()?;

    let mut arguments = op.arguments();
    for (name, tensor) in &tensors {
        arguments = arguments.tensor(name, tensor);
    }
    for param in op.decl().params() {
        arguments = match (param.name.as_str(), &row[&param.name], &bounds) {
            ("bounds", _, Some(bounds)) => arguments.tensor("bounds", bounds),
            ("x", ..) | (_, Value::Null, _) => arguments,
            (name, value, _) => arguments.set(name, value.to_string().trim_matches(['[', ']'])),
        };
    }
    let forward = arguments.call::<Tensor<f32>>()?;
    let cotangent = backward.then(|| ramp(&forward.shape()?)).transpose()?;
    let call = match &cotangent {
        Some(cotangent) => arguments.cotangent(0, cotangent).gradients(&["x"])?,
        None => forward,
    };

    let checksum = checksum(&call.run()?.to_vec()?);
    let (mut times, began) = (Vec::new(), Instant::now());
    while times.len() < FEWEST_CALLS || began.elapsed() < BUDGET {
        let start = Instant::now();
        call.run()?;
        times.push(start.elapsed());
    }
    times.sort();
    Ok((times[times.len() / 2].as_secs_f64() * 1e6, checksum))
}

fn main() -> Result<()> {
    let (mut positional, mut only, mut backward) = (Vec::new(), Vec::new(), false);
    let mut args = std::env::args().skip(1);
    while let Some(arg) = args.next() {
        match arg.as_str() {
            "--bench" => {}
            "--backward" => backward = true,
            "--only" => only.push(args.next().ok_or("--only needs an op")?),
            _ => positional.push(arg),
        }
    }
    let suite = positional.get(1).map_or("memory", String::as_str);
    let mut workloads: Value = serde_json::from_str(include_str!("workloads.json"))?;
    let rows = workloads[suite].as_array_mut();
    let rows = rows.ok_or("there is no such suite")?;
    rows.retain(|row| only.is_empty() || only.iter().any(|op| row["op"] == **op));
    for row in &mut *rows {
        row["x"][0] = json!(BATCH);
        let (time, checksum) = measure(row, backward)?;
        println!(
            "{:<26}{:<20}{time:9.0} µs",
            row["op"].to_string(),
            row["x"].to_string()
        );
        row["pass"] = json!(if backward { "backward" } else { "forward" });
        (row["opforge"], row["checksum"]) = (json!(time), json!(checksum));
    }
    if let Some(path) = positional.first() {
        std::fs::write(path, serde_json::to_string(rows)?)?;
    }
    Ok(())
}
