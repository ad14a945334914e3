//! What the caches have done so far in this process.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

pub(crate) struct Counter(AtomicU64);

impl Counter {
    pub fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Relaxed);
    }

    fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

pub(crate) static WARM_CALLS: Counter = Counter(AtomicU64::new(0));
pub(crate) static BINDINGS: Counter = Counter(AtomicU64::new(0));
pub(crate) static PLANS: Counter = Counter(AtomicU64::new(0));
pub(crate) static MEMORY_HITS: Counter = Counter(AtomicU64::new(0));
pub(crate) static DISK_HITS: Counter = Counter(AtomicU64::new(0));
pub(crate) static COMPILES: Counter = Counter(AtomicU64::new(0));
pub(crate) static COMPILE_MICROS: Counter = Counter(AtomicU64::new(0));

/// Totals for the whole process, from [`Counters::read`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Calls that found their plan ready.
    pub warm_calls: u64,
    /// Times that a declaration was run to check a call, as its shapes or integers were new.
    pub bindings: u64,
    /// Calls that had to be planned, as their shapes, layouts or integers were new.
    pub plans: u64,
    /// Kernels that a new plan found already loaded.
    pub memory_hits: u64,
    /// Kernels read from the disk cache.
    pub disk_hits: u64,
    /// Kernels compiled by NVRTC.
    pub compiles: u64,
    /// Time spent in NVRTC, summed over threads.
    pub compile_time: Duration,
}

impl Counters {
    /// The totals so far.
    pub fn read() -> Self {
        Self {
            warm_calls: WARM_CALLS.get(),
            bindings: BINDINGS.get(),
            plans: PLANS.get(),
            memory_hits: MEMORY_HITS.get(),
            disk_hits: DISK_HITS.get(),
            compiles: COMPILES.get(),
            compile_time: Duration::from_micros(COMPILE_MICROS.get()),
        }
    }
}
