//! Random ops, with their gradients, on every executor against an independent reference.
//!
//! `OPFORGE_TEST_SEEDS=1000..2000` runs other seeds, or more of them.

mod case;
mod census;
mod data;
mod executors;
mod generate;
mod reference;
mod rng;

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use opforge::Device;

use case::Case;

const PREPARED: Range<u64> = 100..180;
const SCHEDULED: Range<u64> = 50..100;
const SAVING: Range<u64> = 400..460;
const ON_THE_CPU: Range<u64> = 200..350;
const WITH_LENGTHS: Range<u64> = 505..527;
const WITH_STATE: Range<u64> = 100_000..100_064;

/// Runs `check` on every core, and names all the seeds that fail.
fn for_each_seed(default: Range<u64>, check: impl Fn(u64) + Sync) {
    let seeds = std::env::var("OPFORGE_TEST_SEEDS").map_or(default, |range| {
        let (start, end) = range.split_once("..").expect("a range, such as 0..100");
        start.parse().unwrap()..end.parse().unwrap()
    });
    let next = AtomicU64::new(seeds.start);
    let work = || {
        let taken = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        let fails = |&seed: &u64| {
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| check(seed))).is_err()
        };
        Vec::from_iter(taken.take_while(|seed| seeds.contains(seed)).filter(fails))
    };
    let failed: Vec<u64> = std::thread::scope(|scope| {
        let threads = std::thread::available_parallelism().unwrap().get();
        let workers: Vec<_> = (0..threads).map(|_| scope.spawn(work)).collect();
        let results = workers.into_iter().map(|worker| worker.join().unwrap());
        results.flatten().collect()
    });
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
}

/// The op of a seed, its gradient, and now and then the gradient of that.
fn cases(seed: u64) -> Vec<Case> {
    Case::with_derivatives(seed, if seed.is_multiple_of(8) { 2 } else { 1 })
}

#[test]
fn prepared_programs_are_within_bounds() {
    for_each_seed(PREPARED, |seed| {
        cases(seed).iter().for_each(Case::check_prepared)
    });
}

#[test]
fn scheduled_kernels_are_within_bounds() {
    for_each_seed(SCHEDULED, |seed| {
        (Case::with_derivatives(seed, 1).iter()).for_each(executors::check_kernels);
    });
}

#[test]
fn the_cpu_is_within_bounds() {
    for_each_seed(ON_THE_CPU, |seed| {
        for case in cases(seed) {
            executors::check_device(&case, &Device::cpu(), 1);
        }
    });
}

#[test]
fn so_are_both_with_every_size_passed_at_launch() {
    for_each_seed(WITH_LENGTHS, |seed| {
        let cases = Case::with_derivatives(seed, 1).into_iter();
        let cases = Vec::from_iter(cases.map(Case::with_lengths));
        for case in &cases {
            executors::check_device(case, &Device::cpu(), 1);
            executors::check_kernels(case);
        }
        executors::check_step(&cases[0], &cases[1], &Device::cpu());
    });
}

#[test]
fn so_are_scans_sorts_and_changes() {
    for_each_seed(WITH_STATE, |seed| {
        let cases = cases(seed);
        for case in &cases {
            executors::check_device(case, &Device::cpu(), 1);
        }
        executors::check_step(&cases[0], &cases[1], &Device::cpu());
        if seed.is_multiple_of(3) {
            cases[..2].iter().for_each(executors::check_kernels);
        }
    });
}

#[test]
fn steps_with_saved_values_are_within_bounds() {
    let values = AtomicU64::new(0);
    for_each_seed(SAVING, |seed| {
        let cases = Case::with_derivatives(seed, 1);
        let count = executors::check_step(&cases[0], &cases[1], &Device::cpu());
        values.fetch_add(count as u64, Ordering::Relaxed);
    });
    assert!(values.into_inner() >= 20);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_steps_with_saved_values_are_within_bounds() {
    let device = crate::runtime::own_stream().unwrap();
    for_each_seed(SAVING, |seed| {
        let cases = Case::with_derivatives(seed, 1);
        executors::check_step(&cases[0], &cases[1], &device);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn the_gpu_is_within_bounds() {
    let device = crate::runtime::own_stream().unwrap();
    for seeds in [50..150, WITH_STATE] {
        for_each_seed(seeds, |seed| {
            for case in Case::with_derivatives(seed, 1) {
                executors::check_device(&case, &device, 2);
            }
        });
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_random_kernels() {
    for_each_seed(76..88, |seed| {
        (Case::with_derivatives(seed, 1).iter()).for_each(executors::check_compiles);
    });
}
