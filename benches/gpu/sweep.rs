//! Timing the likeliest schedules of each kernel of many rows, with what the cost model counted for each.

use std::collections::BTreeMap;

use opforge::__private::codegen::plan::Plan;
use opforge::Device;
use serde_json::{Value, json};

use crate::case::{Measurable, case};
use crate::rows::{Row, rows};
use crate::subject::Tuning;
use crate::{Options, Result, in_parallel};

/// How many of a kernel's best-rated schedules are timed.
const BEST_RATED: usize = 7;
/// The most schedules of a row that are rated. They are taken at even intervals.
const MOST_RATED: usize = 96;
/// A shorter kernel is timed too coarsely.
const SHORTEST_US: f64 = 12.0;
/// What the events around a kernel add to its time.
const MARKS_US: f64 = 2.0;

type Prepared = (Box<dyn Measurable>, Vec<(Tuning, Plan)>);

/// The launches that are long enough, each with a name that it has in all plans of its row.
fn long_launches(plan: &Plan) -> impl Iterator<Item = (usize, String)> {
    let is_long =
        |&at: &usize| plan.microseconds[at] >= SHORTEST_US && plan.ratings[at].warps > 0.0;
    let name = |at: usize| {
        (
            at,
            format!("{} from {} bytes", plan.labels[at], plan.ratings[at].bytes),
        )
    };
    (0..plan.launches.len()).filter(is_long).map(name)
}

/// The chooser's own pick and the plans with well-rated kernels, each compiled and checked.
fn prepare(device: &Device, row: &Row) -> Result<Prepared> {
    let mut case = case(device, row, 1)?;
    let choices = case.plan(Tuning::default())?.choices;
    let taken = choices.min(MOST_RATED);
    let ranks = (0..taken).map(|step| Some(step * choices / taken));
    let (mut plans, mut rated) = (Vec::new(), BTreeMap::<String, BTreeMap<u64, usize>>::new());
    for choice in [None].into_iter().chain(ranks) {
        let tuning = Tuning {
            choice,
            generic: false,
        };
        let plan = case.plan(tuning)?;
        for (at, name) in long_launches(&plan) {
            // A kernel that only a poor choice makes long has nothing to teach.
            if choice.is_none() || rated.contains_key(&name) {
                let cycles = plan.ratings[at].cycles as u64;
                rated
                    .entry(name)
                    .or_default()
                    .entry(cycles)
                    .or_insert(plans.len());
            }
        }
        plans.push(Some((tuning, plan)));
    }
    let best = rated
        .values()
        .flat_map(|by_time| by_time.values().take(BEST_RATED));
    let plans = Vec::from_iter(
        [&0].into_iter()
            .chain(best)
            .filter_map(|&at| plans[at].take()),
    );
    case.expect_own(Tuning::default())?;
    for &(tuning, _) in &plans {
        case.check(tuning)
            .map_err(|error| format!("{error} with choice {:?}", tuning.choice))?;
    }
    Ok((case, plans))
}

/// An entry for each long kernel of the row.
fn measure(row: &Row, (mut case, plans): Prepared) -> Result<Vec<Value>> {
    let mut kernels = BTreeMap::<String, Vec<Value>>::new();
    for (tuning, plan) in plans {
        let profile = case.profile(tuning)?;
        let times = Vec::from_iter(
            profile
                .lines()
                .filter_map(|line| line.split_whitespace().next()?.parse::<f64>().ok()),
        );
        for (at, name) in long_launches(&plan) {
            let timed = json!({"choice": tuning.choice, "us": times[at] - MARKS_US, "kernels": [plan.ratings[at]]
            });
            if tuning.choice.is_none() || kernels.contains_key(&name) {
                kernels.entry(name).or_default().push(timed);
            }
        }
    }
    println!("{row}");
    let [op, x, dtype, pass] = ["op", "x", "dtype", "pass"].map(|key| &row.0[key]);
    let entry = |candidates| json!({"op": op, "x": x, "dtype": dtype, "pass": pass, "candidates": candidates});
    Ok(kernels.into_values().map(entry).collect())
}

pub fn run(device: &Device, suites: &[&str], options: &Options) -> Result<Vec<Value>> {
    let all = suites.iter().map(|suite| rows(suite, options));
    let all = all.collect::<Result<Vec<_>>>()?.concat();
    let workers = std::thread::available_parallelism()?.get();
    let mut results = Vec::new();
    for batch in all.chunks(64) {
        // One wrong schedule should not cost the measurements of all the others.
        let prepared = in_parallel(batch, workers, |row| Ok(prepare(device, row)))?;
        for (row, prepared) in batch.iter().zip(prepared) {
            let measured = prepared.and_then(|prepared| measure(row, prepared));
            results.extend(measured.unwrap_or_else(|error| {
                println!("FAILED {error}");
                vec![json!({"failed": error.to_string()})]
            }));
        }
    }
    Ok(results)
}
