//! Timing the best-rated schedules of convolutions and of matrix products, for `fit.py`.

use opforge::__private::codegen::plan::{Plan, Request};
use opforge::Device;
use serde_json::{Value, json};

use crate::case::{Measurable, case};
use crate::rows::{Row, rows};
use crate::subject::Tuning;
use crate::timing::SETS;
use crate::{Options, Result, conv, failure, in_parallel};

/// A schedule that is rated this many times slower than the best is not timed.
const HOPELESS: f64 = 4.0;

type Candidates = (Box<dyn Measurable>, Vec<(Tuning, Plan, Result<()>)>);

/// A row's best-rated tiles, and then its best-rated loops, each loaded and compared with the CPU.
fn candidates(device: &Device, row: &Row, most: usize) -> Result<Candidates> {
    let mut case = case(device, row, SETS)?;
    case.expect_cpu()?;
    let first = Tuning {
        choice: Some(0),
        ..Tuning::default()
    };
    let ranks = (0..case.plan(first)?.choices.min(most)).chain([Request::UNTILED]);
    let mut candidates = Vec::new();
    for choice in ranks.map(Some) {
        let tuning = Tuning {
            choice,
            ..Tuning::default()
        };
        let plan = case.plan(tuning)?;
        let cycles = |plan: &Plan| plan.ratings.iter().map(|each| each.cycles).sum::<f64>();
        let is_far_worse = |best: &(_, Plan, _)| cycles(&plan) > HOPELESS * cycles(&best.1);
        if !candidates.first().is_some_and(is_far_worse) {
            candidates.push((tuning, plan, case.check(tuning)));
        }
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
        times.push(case.time(tuning, 3)?);
        timed.push(
            json!({"choice": tuning.choice, "us": times.last(), "kernels": plan.ratings, "explanation": plan.explanation}),
        );
    }
    println!("{row:44} {:1} {times:?}", row.text("gradient"));
    result["candidates"] = json!(timed);
    Ok(result)
}

/// Each of a convolution's three products.
pub fn convolutions(device: &Device, options: &Options) -> Result<Vec<Value>> {
    let backward = |gradient| ("backward", Some(gradient));
    let passes = [("forward", None), backward("x"), backward("w")];
    let [suite, others] = ["conv", "conv-other"].map(|suite| conv::rows(suite, &passes, options));
    sweep(device, &[suite?, others?].concat(), 12)
}

pub fn products(device: &Device, options: &Options) -> Result<Vec<Value>> {
    let each_gradient = |row: Row| match row.text("pass") {
        "forward" => vec![row],
        _ => Vec::from(["x", "w"].map(|name| {
            let mut row = row.clone();
            row.0["gradient"] = json!(name);
            row
        })),
    };
    let rows = rows("products", options)?
        .into_iter()
        .flat_map(each_gradient);
    sweep(device, &Vec::from_iter(rows), 24)
}

fn sweep(device: &Device, rows: &[Row], most: usize) -> Result<Vec<Value>> {
    let workers = std::thread::available_parallelism()?.get();
    let mut results = Vec::new();
    for batch in rows.chunks(48) {
        let prepared = in_parallel(batch, workers, |row| Ok(candidates(device, row, most)))?;
        for (row, prepared) in batch.iter().zip(prepared) {
            let result = prepared.and_then(|candidates| race(row, candidates));
            results.push(result.unwrap_or_else(|error| failure(row, &error)));
        }
    }
    Ok(results)
}
