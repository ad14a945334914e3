//! Counts the work of planning, so that an op too large to plan is refused at the same point on
//! every machine.
//!
//! A step is about one visit to a node. Past the limit, [`Graph::rebuild`](super::Graph::rebuild)
//! gives zeros and loops over tensors end early, so a pass soon returns. Its result is then dropped.

use std::cell::Cell;

/// The steps that binding may take, and that preparing may take again.
pub const MOST_STEPS: u64 = 1 << 24;
/// A new node or tensor counts for this many steps, so that the limit bounds memory too.
pub(super) const STEPS_TO_KEEP: usize = 24;
/// The evaluations of nodes that the large tables of one op may take together.
const TABLE_ALLOWANCE: u64 = 1 << 25;
/// A table of at most this many evaluations counts as ordinary steps.
const SMALL_TABLE: u64 = 1 << 17;
const EVALUATIONS_PER_STEP: u64 = 8;

thread_local! {
    static SPENT: Cell<u64> = const { Cell::new(0) };
    static LIMIT: Cell<u64> = const { Cell::new(u64::MAX) };
    static ALLOWANCE: Cell<u64> = const { Cell::new(u64::MAX) };
}

/// The work was past [`MOST_STEPS`].
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error(
    "planning is past the limit of {MOST_STEPS} steps, as the op has too many stages, branches or \
     derivatives: split it into several ops"
)]
pub struct TooMuchWork;

pub fn spend(steps: usize) {
    SPENT.set(SPENT.get() + steps as u64);
}

/// The steps that this thread has taken so far.
pub fn spent() -> u64 {
    SPENT.get()
}

pub fn is_exhausted() -> bool {
    SPENT.get() > LIMIT.get()
}

/// The items, for as long as the limit allows.
pub fn while_allowed<T>(items: impl IntoIterator<Item = T>) -> impl Iterator<Item = T> {
    items.into_iter().take_while(|_| !is_exhausted())
}

/// Pays for a table. False if the op's allowance does not cover it.
pub fn afford_table(evaluations: u64) -> bool {
    if evaluations <= SMALL_TABLE {
        spend((evaluations / EVALUATIONS_PER_STEP) as usize);
        return !is_exhausted();
    }
    let left = ALLOWANCE.get().checked_sub(evaluations);
    left.map(|left| ALLOWANCE.set(left)).is_some()
}

/// Runs `phase` for at most this many steps, and within any limit around it.
pub fn limited<T>(steps: u64, phase: impl FnOnce() -> T) -> Result<T, TooMuchWork> {
    struct Restore(u64, u64);
    impl Drop for Restore {
        fn drop(&mut self) {
            LIMIT.set(self.0);
            ALLOWANCE.set(self.1);
        }
    }
    let outer = Restore(LIMIT.get(), ALLOWANCE.replace(TABLE_ALLOWANCE));
    LIMIT.set(outer.0.min(spent() + steps));
    let result = phase();
    (!is_exhausted()).then_some(result).ok_or(TooMuchWork)
}

/// Runs work that only debug builds do, so that both builds refuse the same ops.
pub(super) fn uncounted<T>(work: impl FnOnce() -> T) -> T {
    let (spent, limit) = (spent(), LIMIT.replace(u64::MAX));
    let result = work();
    SPENT.set(spent);
    LIMIT.set(limit);
    result
}
