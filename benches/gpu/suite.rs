//! Timing each row of a suite with the schedule that the chooser picks.

use std::time::Instant;

use opforge::__private::runtime::cuda::{Nvrtc, Origin};
use opforge::Device;
use serde_json::{Value, json};

use crate::case::case;
use crate::rows::{Row, rows};
use crate::subject::Tuning;
use crate::timing::{REPLAYS, SETS, architecture, copy_bytes_per_us};
use crate::{Options, Result, failure, in_parallel};

/// Rows are checked this many at a time, since the CPU's part is the slow one.
const CHECKS_AT_ONCE: usize = 6;

fn tuning(options: &Options) -> Tuning {
    Tuning {
        choice: None,
        generic: options.generic,
    }
}

/// Plans a row and compiles its kernels, and notes what that took.
fn compile(device: &Device, row: &Row, tuning: Tuning) -> Result<Row> {
    let mut case = case(device, row, 1)?;
    let started = Instant::now();
    let plan = case.plan(tuning)?;
    let mut row = row.clone();
    row.0["plan_ms"] = json!(started.elapsed().as_secs_f64() * 1e3);
    let mut compile_ms = Vec::new();
    for launch in &plan.launches {
        let started = Instant::now();
        if let (_, Origin::Compiled) = Nvrtc::get()?.image(launch, architecture(device)?)? {
            compile_ms.push(started.elapsed().as_millis() as u64);
        }
    }
    row.0["compile_ms"] = json!(compile_ms);
    row.0["scratch_bytes"] = json!(plan.scratch_bytes);
    row.0["floor_bytes"] = json!(plan.floor_bytes);
    row.0["explanation"] = json!(plan.explanation);
    Ok(row)
}

pub fn checked(device: &Device, suite: &str, options: &Options) -> Result<Vec<Value>> {
    let tuning = tuning(options);
    let rows = rows(suite, options)?;
    // One at a time, since the compiles are timed.
    let rows = in_parallel(&rows, 1, |row| compile(device, row, tuning))?;
    let checks = in_parallel(&rows, CHECKS_AT_ONCE, |row| {
        let mut case = case(device, row, 1)?;
        Ok(case.expect_cpu().and_then(|()| case.check(tuning)))
    })?;
    options.await_turn()?;
    let copy_speed = copy_bytes_per_us(device)?;
    let mut results = Vec::new();
    for (mut row, check) in rows.into_iter().zip(checks) {
        let measured = check.and_then(|()| {
            let mut case = case(device, &row, SETS)?;
            Ok((case.time(tuning, REPLAYS)?, case.profile(tuning)?))
        });
        let (time, profile) = match measured {
            Ok(measured) => measured,
            Err(error) => {
                // A fault stands until a wait has reported it.
                let error = device.synchronize().map_or_else(Into::into, |()| error);
                results.push(failure(&row, &error));
                continue;
            }
        };
        row.0["profile"] = json!(profile);
        let floor = row.0["floor_bytes"].as_f64().unwrap_or(0.0) / copy_speed;
        println!("{row:60} {time:8.1} µs {:4.0}%", 100.0 * floor / time);
        (row.0["opforge"], row.0["floor"]) = (json!(time), json!(floor));
        results.push(row.0);
    }
    summarise(&results);
    Ok(results)
}

/// Prints the tenth of the rows that are furthest from the floor, and the mean of all.
pub fn summarise(results: &[Value]) {
    let share = |row: &Value| {
        Some((
            100.0 * row["floor"].as_f64()? / row["opforge"].as_f64()?,
            Row(row.clone()),
        ))
    };
    let mut shares = Vec::from_iter(results.iter().filter_map(share));
    shares.sort_by(|a, b| a.0.total_cmp(&b.0));
    let furthest = &shares[..shares.len().div_ceil(10)];
    for (share, row) in furthest {
        println!("{row:60} {share:4.0}%");
    }
    let mean = (shares.iter().map(|each| each.0.ln()).sum::<f64>() / shares.len() as f64).exp();
    let tenth = furthest.last().map_or(mean, |each| each.0);
    println!(
        "{} rows: {mean:.1}% of the floor, and {tenth:.1}% at the tenth percentile",
        shares.len()
    );
}

/// These sizes are beyond a quick check on the CPU, so they are only timed.
pub fn scaling(device: &Device, options: &Options) -> Result<Vec<Value>> {
    let tuning = tuning(options);
    let rows = rows("memory", options)?;
    let larger = |row: &Row| row.resized(0, |batch| 10 * batch);
    in_parallel(&rows, CHECKS_AT_ONCE, |row| {
        compile(device, &larger(row), tuning)
    })?;
    options.await_turn()?;
    let mut results = Vec::new();
    for mut row in rows {
        let time = case(device, &row, SETS)?.time(tuning, 3)?;
        let growth = case(device, &larger(&row), SETS)?.time(tuning, 3)? / time;
        println!("{row:60} {time:8.1} µs, {growth:5.2} times that at ten times the size");
        (row.0["opforge"], row.0["growth"]) = (json!(time), json!(growth));
        results.push(row.0);
    }
    Ok(results)
}
