//! Timing many candidate schedules of many rows, with what the cost model counted for each.

use opforge::__private::codegen::plan::Plan;
use opforge::__private::runtime::cuda::Nvrtc;
use opforge::Device;
use serde_json::{Value, json};

use crate::case::{Measurable, case};
use crate::rows::{Row, rows, sizes};
use crate::subject::Tuning;
use crate::timing::{SETS, architecture};
use crate::{Options, Result, in_parallel};

/// The most candidates that are timed for one row; they are taken at even intervals.
const MOST_CANDIDATES: usize = 32;

/// Other shapes of an op whose only input is `x`: a row a little longer, and short rows in a long batch.
fn variants(row: &Row) -> Vec<Row> {
    let x = sizes(&row.0["x"]);
    let is_tied = row.0["patch"].is_number() || row.text("op") == "causal_softmax";
    if x.len() < 3 || row.inputs().len() > 1 || is_tied {
        return Vec::new();
    }
    let last = x.len() - 1;
    let shortened = row.resized(last, |width| (width / 4).max(4));
    vec![
        row.resized(last, |width| {
            width + 1 + usize::from(row.0["paired"] == true)
        }),
        shortened.resized(0, |batch| 3 * batch),
    ]
}

type Prepared = (Box<dyn Measurable>, Vec<(Tuning, Plan)>);

/// The chooser's own pick and the candidates, compiled into the disk cache.
fn prepare(device: &Device, row: &Row) -> Result<Prepared> {
    let mut case = case(device, row, SETS)?;
    let choices = case.plan(Tuning::default())?.choices;
    let taken = choices.min(MOST_CANDIDATES);
    let ranks = (0..taken).map(|step| Some(step * choices / taken));
    let mut plans = Vec::new();
    for choice in [None].into_iter().chain(ranks) {
        let tuning = Tuning {
            choice,
            generic: false,
        };
        let plan = case.plan(tuning)?;
        for launch in &plan.launches {
            Nvrtc::get()?.image(launch, architecture(device)?)?;
        }
        plans.push((tuning, plan));
    }
    Ok((case, plans))
}

fn measure(row: &Row, (mut case, plans): Prepared) -> Result<Value> {
    case.expect_own(Tuning::default())?;
    let (mut candidates, mut times) = (Vec::new(), Vec::new());
    for (tuning, plan) in plans {
        case.check(tuning)
            .map_err(|error| format!("{error} with choice {:?}", tuning.choice))?;
        let time = case.time(tuning, 1)?;
        candidates.push(json!({
            "choice": tuning.choice,
            "us": time,
            "kernels": plan.ratings,
            "explanation": plan.explanation,
        }));
        times.push(time);
    }
    let best = times.iter().copied().fold(f64::INFINITY, f64::min);
    println!(
        "{row:60} chosen {:7.1} µs, best {best:7.1} of {}",
        times[0],
        times.len()
    );
    let mut result = row.0.clone();
    result["candidates"] = json!(candidates);
    Ok(result)
}

pub fn run(device: &Device, options: &Options) -> Result<Vec<Value>> {
    let suites = ["memory", "awkward", "hard", "assorted"].map(|suite| rows(suite, options));
    let mut all = suites.into_iter().collect::<Result<Vec<_>>>()?.concat();
    // Every third variant: the rows come in fours, so each dtype and pass gets its turn.
    all.extend(all.clone().iter().flat_map(variants).step_by(3));
    let workers = std::thread::available_parallelism()?.get();
    let mut results = Vec::new();
    for batch in all.chunks(32) {
        // One wrong schedule should not cost the measurements of all the others.
        let prepared = in_parallel(batch, workers, |row| Ok(prepare(device, row)))?;
        for (row, prepared) in batch.iter().zip(prepared) {
            let measured = prepared.and_then(|prepared| measure(row, prepared));
            results.push(measured.unwrap_or_else(|error| {
                println!("FAILED {error}");
                json!({"failed": error.to_string()})
            }));
        }
    }
    Ok(results)
}
