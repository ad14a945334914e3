//! Convolution: the rows that `peers.py conv` times.

use std::time::Instant;

use opforge::__private::runtime::cuda::{Nvrtc, Origin};
use opforge::Device;
use serde_json::{Value, json};

use crate::case::case;
use crate::rows::{Row, sizes};
use crate::subject::Tuning;
use crate::timing::{REPLAYS, SETS, architecture};
use crate::{Options, Result, classic, failure, in_parallel};

/// Rows are checked this many at a time, since the CPU's part is the slow one.
const CHECKS_AT_ONCE: usize = 6;

/// A row for each workload, dtype and setting in `passes`. `--only` takes a dtype or a position.
pub fn rows(suite: &str, passes: &[(&str, Option<&str>)], options: &Options) -> Result<Vec<Row>> {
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
