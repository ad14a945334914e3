//! GPU benchmarks: `cargo bench --bench gpu -- SUITE OUT.json [--only OP]... [--seeds A..B | --rows FILE] [--generic] [--pause]`.
//!
//! | Suite | What it times |
//! |---|---|
//! | `memory`, `awkward`, `hard`, `assorted`, `lookup` | Those rows of `workloads.json`, each checked against the CPU first |
//! | `generated` | One op for each seed, likewise, with a list of those furthest from the floor |
//! | `predicted` | Nothing: it gives that list by the cost model, with no GPU |
//! | `scaling` | The `memory` rows with ten times the batch |
//! | `lengths` | Ops with `dynamic`, beside the same ops without it |
//! | `sweep`, `generated-sweep` | The best-rated schedules of each kernel of the first four, and of the generated ops, for `fit.py` |
//! | `conv`, `conv-other` | Those rows, checked too: NCHW, channels-last, and `im2col` with cuBLAS |
//! | `conv-sweep`, `product-sweep` | The best-rated schedules of both sets of convolutions, and of matrix products |
//!
//! `--rows` gives a JSON list of rows with a `source`, as in the output, in place of the generated ones.
//! `--generic` makes constants parameters. `--pause` waits for a line of input before timing, so
//! that suites can compile and check side by side. `score.py` compares the output with `peers.py`'s.

mod case;
mod classic;
mod conv;
mod data;
mod generate;
mod lengths;
mod predict;
mod rows;
mod subject;
mod suite;
mod sweep;
mod tiles;
mod timing;

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use opforge::Device;
use opforge::cudarc::driver::sys::CUdevice_attribute;
use serde_json::{Value, json};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const USAGE: &str =
    "usage: gpu SUITE OUT.json [--only OP]... [--seeds A..B | --rows FILE] [--generic] [--pause]";

struct Options {
    only: Vec<String>,
    seeds: std::ops::Range<u64>,
    rows: Option<String>,
    generic: bool,
    pause: bool,
}

impl Options {
    fn await_turn(&self) -> Result<()> {
        if self.pause {
            println!("Ready to time. Press Enter when the GPU is idle.");
            std::io::stdin().read_line(&mut String::new())?;
        }
        Ok(())
    }
}

fn failure(row: &rows::Row, error: &dyn std::fmt::Display) -> Value {
    println!("FAILED {row}: {error}");
    json!({"failed": format!("{row}: {error}")})
}

/// The results of `work` on each item, in order, from up to `threads` threads.
fn in_parallel<T: Sync, R: Send>(
    items: &[T],
    threads: usize,
    work: impl Fn(&T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let next = AtomicUsize::new(0);
    let results = Mutex::new(BTreeMap::new());
    std::thread::scope(|scope| {
        for _ in 0..threads {
            scope.spawn(|| {
                let take = || Some(next.fetch_add(1, Ordering::Relaxed));
                for at in std::iter::from_fn(take).take_while(|&at| at < items.len()) {
                    let result = work(&items[at]);
                    results.lock().expect("no thread panics").insert(at, result);
                }
            });
        }
    });
    results
        .into_inner()
        .expect("no thread panics")
        .into_values()
        .collect()
}

fn run() -> Result<()> {
    let mut words = std::env::args().skip(1).filter(|word| word != "--bench");
    let (suite, out) = words.next().zip(words.next()).ok_or(USAGE)?;
    let mut options = Options {
        only: Vec::new(),
        seeds: 0..100,
        rows: None,
        generic: false,
        pause: false,
    };
    while let Some(flag) = words.next() {
        match flag.as_str() {
            "--only" => options.only.push(words.next().ok_or(USAGE)?),
            "--seeds" => {
                let range = words.next().ok_or(USAGE)?;
                let (first, end) = range.split_once("..").ok_or(USAGE)?;
                options.seeds = first.parse()?..end.parse()?;
            }
            "--rows" => options.rows = Some(words.next().ok_or(USAGE)?),
            "--generic" => options.generic = true,
            "--pause" => options.pause = true,
            _ => return Err(USAGE.into()),
        }
    }
    if suite == "predicted" {
        return Ok(std::fs::write(
            out,
            json!({"rows": predict::run(&options)?}).to_string(),
        )?);
    }
    let device = Device::cuda(0)?;
    // SAFETY: all work is on one stream. A capture cannot wait for events from outside it.
    unsafe { timing::stream(&device)?.context().disable_event_tracking() };
    let rows = match suite.as_str() {
        "memory" | "awkward" | "hard" | "assorted" | "lookup" | "generated" => {
            suite::checked(&device, &suite, &options)?
        }
        "conv" | "conv-other" => conv::run(&device, &suite, &options)?,
        "conv-sweep" => tiles::convolutions(&device, &options)?,
        "product-sweep" => tiles::products(&device, &options)?,
        "lengths" => lengths::run(&device, &options)?,
        "scaling" => suite::scaling(&device, &options)?,
        "sweep" => sweep::run(
            &device,
            &["memory", "awkward", "hard", "assorted"],
            &options,
        )?,
        "generated-sweep" => sweep::run(&device, &["generated"], &options)?,
        _ => return Err(USAGE.into()),
    };
    let context = timing::stream(&device)?.context();
    let (name, copy_speed) = (context.name()?, timing::copy_bytes_per_us(&device)?);
    println!("{name}: a copy moves {:.0} GB/s", copy_speed / 1e3);
    let multiprocessors =
        context.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
    let report = json!({"device": name, "multiprocessors": multiprocessors, "copy_gb_per_s": (copy_speed / 1e3).round(), "rows": rows});
    std::fs::write(out, report.to_string())?;
    match rows.iter().filter(|row| row["failed"].is_string()).count() {
        0 => Ok(()),
        failed => Err(format!("{failed} rows failed").into()),
    }
}

fn main() -> ExitCode {
    let outcome = run().inspect_err(|error| eprintln!("{error}"));
    outcome.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
