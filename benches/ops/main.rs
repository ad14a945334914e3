//! Checks or times batches of calls of the standard ops, for `bench.py` beside this file.

mod batch;
mod check;
// The method of timing is that of the other GPU benchmarks, which use more of these modules.
#[allow(dead_code)]
#[path = "../gpu/data.rs"]
mod data;
#[allow(dead_code)]
#[path = "../gpu/timing.rs"]
mod timing;

use std::fs;
use std::path::Path;
use std::process::ExitCode;

use opforge::__private::runtime::call::RawCall;
use opforge::__private::runtime::raw::RawTensor;
use opforge::__private::runtime::threads;
use opforge::Device;
use serde_json::{Value, json};

use batch::{Batch, Loaded};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const USAGE: &str = "usage: ops check|time cpu|cuda FOLDER; see benches/ops/bench.py";

fn run_into(pass: &RawCall, results: &mut [RawTensor]) -> Result<()> {
    let mut views: Vec<_> = results.iter_mut().map(RawTensor::view_mut).collect();
    Ok(pass.run_into(&mut views, false)?)
}

/// Plans and compiles a call. Gives the explanation of each pass.
fn warm(batch: &Batch, call: &Value, device: &Device) -> Result<Vec<String>> {
    let loaded = batch.load(call, device, 0)?;
    let explain = |pass: &RawCall| {
        run_into(pass, &mut pass.run()?)?;
        Ok(pass.plan(None)?.explanation)
    };
    loaded.passes()?.iter().map(explain).collect()
}

/// Microseconds for the outputs, and for all the gradients together.
fn time(batch: &Batch, call: &Value, device: &Device) -> Result<Vec<f64>> {
    let sets = (0..timing::SETS).map(|set| batch.load(call, device, set));
    let sets = sets.collect::<Result<Vec<_>>>()?;
    let sets: Vec<_> = sets.iter().map(Loaded::passes).collect::<Result<_>>()?;
    let mut times = Vec::new();
    for pass in 0..sets[0].len() {
        let results = sets.iter().map(|passes| passes[pass].run());
        let mut results = results.collect::<opforge::Result<Vec<_>>>()?;
        times.push(timing::replay_us(device, timing::REPLAYS, |set| {
            run_into(&sets[set][pass], &mut results[set])
        })?);
    }
    device.synchronize()?;
    Ok(times)
}

fn run() -> Result<()> {
    let words = std::env::args().skip(1).filter(|word| word != "--bench");
    let [mode, device, folder] = &words.collect::<Vec<_>>()[..] else {
        return Err(USAGE.into());
    };
    let device = &match device.as_str() {
        "cuda" => Device::cuda(0)?,
        _ => Device::cpu(),
    };
    let folder = Path::new(folder);
    let batch = &Batch::read(folder)?;
    let reported = |result: Result<Value>| {
        device.take_fault();
        result.unwrap_or_else(|error| json!({"error": error.to_string()}))
    };
    let calls = &batch.calls;
    let reports: Vec<Value> = match mode.as_str() {
        "check" => threads::map(calls, |call| {
            Ok(reported(check::check(batch, call, device)))
        })?,
        "time" => {
            let plans = threads::map(calls, |call| Ok(warm(batch, call, device)))?;
            let timed = |(call, plans): (_, Result<_>)| {
                Ok(json!({"plans": plans?, "times": time(batch, call, device)?}))
            };
            calls.iter().zip(plans).map(timed).map(reported).collect()
        }
        _ => return Err(USAGE.into()),
    };
    let reports = Value::from(reports).to_string();
    Ok(fs::write(folder.join("results.json"), reports)?)
}

fn main() -> ExitCode {
    let outcome = run().inspect_err(|error| eprintln!("{error}"));
    outcome.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
