//! Random ops, with their gradients, on every executor against the oracle.
//!
//! `OPFORGE_TEST_SEEDS=1000..2000` runs other seeds, or more of them.

mod case;
mod executors;
mod generate;

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use opforge::Device;
use opforge_codegen::DType;

use case::Case;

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

/// The op of a seed and its gradient, in a float type that the seed chooses too.
fn op_and_gradient(seed: u64) -> [Case; 2] {
    let dtypes = [DType::F32, DType::F16, DType::F32, DType::F64, DType::BF16];
    let case = Case::new(seed, dtypes[seed as usize % dtypes.len()]);
    [case.gradient(), case]
}

#[test]
fn preparing_changes_no_result() {
    for_each_seed(0..80, |seed| {
        let case = Case::new(seed, DType::F64);
        case.check_prepared();
        case.gradient().check_prepared();
        if seed % 8 == 0 {
            case.gradient().gradient().check_prepared();
        }
    });
}

#[test]
fn gradients_are_adjoints() {
    for_each_seed(100..180, |seed| {
        let case = Case::new(seed, DType::F64);
        case.check_adjoint_identity();
        if seed % 4 == 0 {
            case.gradient().check_adjoint_identity();
        }
    });
}

#[test]
fn scheduled_kernels_match_the_oracle() {
    for_each_seed(200..240, |seed| {
        op_and_gradient(seed)
            .iter()
            .for_each(executors::check_kernels);
    });
}

#[test]
fn the_cpu_matches_the_oracle() {
    for_each_seed(300..380, |seed| {
        for case in op_and_gradient(seed) {
            executors::check_device(&case, &Device::cpu());
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn the_gpu_matches_the_oracle() {
    let device = Device::cuda(0).unwrap();
    for_each_seed(0..100, |seed| {
        for case in op_and_gradient(seed) {
            executors::check_device(&case, &device);
        }
    });
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_random_kernels() {
    for_each_seed(76..88, |seed| {
        op_and_gradient(seed)
            .iter()
            .for_each(executors::check_compiles);
    });
}
