//! Convolution: the rows that `peers.py conv` times, and a sweep of their candidate schedules.

use std::time::Instant;

use opforge::__private::codegen::plan::{Plan, Request};
use opforge::__private::runtime::cuda::{Nvrtc, Origin};
use opforge::Device;
use serde_json::{Value, json};

use crate::case::{Measurable, case};
use crate::rows::{Row, sizes};
use crate::subject::Tuning;
use crate::timing::{REPLAYS, SETS, architecture};
use crate::{Options, Result, classic, failure, in_parallel};

/// Rows are checked this many at a time, since the CPU's part is the slow one.
const CHECKS_AT_ONCE: usize = 6;
/// How many of a row's best-rated schedules a sweep times.
const CANDIDATES: usize = 12;

/// A row for each workload, dtype and setting in `passes`. `--only` takes a dtype or a position.
fn rows(suite: &str, passes: &[(&str, Option<&str>)], options: &Options) -> Result<Vec<Row>> {
    let workloads: Value = serde_json::from_str(include_str!("../workloads.json"))?;
    let workloads = workloads[suite]
        .as_array()
        .ok_or("there is no such suite")?;
    let mut rows = Vec::new();
    for (position, workload) in workloads.iter().enumerate() {
        let size = |key: &str| workload[key].as_u64().unwrap_or(1) as usize;
        let channels = sizes(&workload["x"])[1] / size("groups");
        let filters = [size("filters"), channels, size("kernel"), size("kernel")];
        for dtype in ["f32", "tf32", "f16"] {
            let names = [dtype.into(), position.to_string()];
            if !options.only.iter().all(|only| names.contains(only)) {
                continue;
            }
            for (pass, gradient) in passes {
                let mut row = workload.clone();
                (row["op"], row["tensors"]) = (json!("conv2d"), json!({"w": filters}));
                (row["dtype"], row["pass"]) = (json!(dtype), json!(pass));
                row["gradient"] = json!(gradient);
                rows.push(Row(row));
            }
        }
    }
    Ok(rows)
}

fn channels_last(row: &Row) -> Row {
    let mut row = row.clone();
    row.0["channels_last"] = json!(true);
    row
}

/// Plans a row, compiles it and checks it against the CPU. Gives what that took.
fn prepare(device: &Device, row: &Row) -> Result<Value> {
    let mut case = case(device, row, 1)?;
    let started = Instant::now();
    let plan = case.plan(Tuning::default())?;
    let plan_ms = started.elapsed().as_millis() as u64;
    let mut compile_ms = Vec::new();
    for launch in &plan.launches {
        let started = Instant::now();
        if let (_, Origin::Compiled) = Nvrtc::get()?.image(launch, architecture(device)?)? {
            compile_ms.push(started.elapsed().as_millis() as u64);
        }
    }
    case.expect_cpu()?;
    case.check(Tuning::default())?;
    Ok(json!({
        "plan_ms": plan_ms,
        "compile_ms": compile_ms,
        "scratch_bytes": plan.scratch_bytes,
        "floor_bytes": plan.floor_bytes,
        "explanation": plan.explanation,
    }))
}

/// Times each row as NCHW, as channels-last, and through the classic pipeline.
pub fn run(device: &Device, suite: &str, options: &Options) -> Result<Vec<Value>> {
    let rows = rows(suite, &[("forward", None), ("backward", None)], options)?;
    let prepared = in_parallel(&rows, CHECKS_AT_ONCE, |row| {
        let both = || Ok([prepare(device, row)?, prepare(device, &channels_last(row))?]);
        Ok(both())
    })?;
    options.await_turn()?;
    let measure = |row: &Row, prepared: Result<[Value; 2]>| -> Result<Value> {
        let [plan, plan_nhwc] = prepared?;
        let time = |row: &Row| case(device, row, SETS)?.time(Tuning::default(), REPLAYS);
        let (ours, nhwc) = (time(row)?, time(&channels_last(row))?);
        let classic = classic::time(device, row)?;
        let scratch = plan["scratch_bytes"].as_f64().unwrap_or(0.0) / 1e6;
        println!(
            "{row:44} {ours:7.1} µs, channels-last {nhwc:7.1}, classic {classic:7.1}; \
             {scratch:5.1} MB of scratch"
        );
        let mut result = row.0.clone();
        // The peers' rows of this suite name no op.
        result.as_object_mut().map(|fields| fields.remove("op"));
        (result["opforge"], result["plan"]) = (json!(ours), plan);
        (result["opforge_nhwc"], result["plan_nhwc"]) = (json!(nhwc), plan_nhwc);
        result["classic"] = json!(classic);
        Ok(result)
    };
    let results = rows
        .iter()
        .zip(prepared)
        .map(|(row, prepared)| measure(row, prepared).unwrap_or_else(|error| failure(row, &error)));
    Ok(results.collect())
}

type Candidates = (Box<dyn Measurable>, Vec<(Tuning, Plan, Result<()>)>);

/// A row's best-rated tiles, and then its best-rated loops, each loaded and compared with the CPU.
fn candidates(device: &Device, row: &Row) -> Result<Candidates> {
    let mut case = case(device, row, SETS)?;
    case.expect_cpu()?;
    let first = Tuning {
        choice: Some(0),
        ..Tuning::default()
    };
    let ranks = (0..case.plan(first)?.choices.min(CANDIDATES)).chain([Request::UNTILED]);
    let mut candidates = Vec::new();
    for choice in ranks.map(Some) {
        let tuning = Tuning {
            choice,
            ..Tuning::default()
        };
        candidates.push((tuning, case.plan(tuning)?, case.check(tuning)));
    }
    Ok((case, candidates))
}

fn race(row: &Row, (mut case, candidates): Candidates) -> Result<Value> {
    let (mut result, mut timed, mut times) = (row.0.clone(), Vec::new(), Vec::new());
    for (tuning, plan, checked) in candidates {
        if let Err(error) = checked {
            let error = format!("{error}\n{}", plan.explanation);
            result["failed"] = failure(row, &error)["failed"].take();
        }
        times.push(case.time(tuning, 1)?);
        timed.push(
            json!({"choice": tuning.choice, "us": times.last(), "kernels": plan.ratings, "explanation": plan.explanation}),
        );
    }
    println!("{row:44} {:1} {times:?}", row.text("gradient"));
    result["candidates"] = json!(timed);
    Ok(result)
}

/// Times the candidates for each of a row's three products.
pub fn sweep(device: &Device, options: &Options) -> Result<Vec<Value>> {
    let backward = |gradient| ("backward", Some(gradient));
    let passes = [("forward", None), backward("x"), backward("w")];
    let workers = std::thread::available_parallelism()?.get();
    let mut results = Vec::new();
    let [suite, others] = ["conv", "conv-other"].map(|suite| rows(suite, &passes, options));
    for batch in [suite?, others?].concat().chunks(32) {
        let prepared = in_parallel(batch, workers, |row| Ok(candidates(device, row)))?;
        for (row, prepared) in batch.iter().zip(prepared) {
            let result = prepared.and_then(|candidates| race(row, candidates));
            results.push(result.unwrap_or_else(|error| failure(row, &error)));
        }
    }
    Ok(results)
}
