//! Signals, and what a crew learns through them of the others' progress.

use rustc_hash::FxHashMap;

/// A signal's array and its place there.
pub type Name = (usize, usize);

/// A count that only grows.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Progress {
    /// The times that this crew has arrived at a signal.
    Arrivals(usize),
    /// The groups of products that the peer of this rank has awaited.
    Products(usize),
    /// The phases of a peer's signal that have ended.
    Phases(usize, Name),
}

/// A vector clock.
#[derive(Clone, Default)]
pub struct Knowledge(FxHashMap<Progress, u32>);

impl Knowledge {
    pub fn of(&self, progress: Progress) -> u32 {
        self.0.get(&progress).copied().unwrap_or(0)
    }

    pub fn learn(&mut self, progress: Progress, count: u32) {
        let known = self.0.entry(progress).or_insert(0);
        *known = count.max(*known);
    }

    pub fn join(&mut self, other: &Knowledge) {
        for (&progress, &count) in &other.0 {
            self.learn(progress, count);
        }
    }
}

#[derive(Clone, Default)]
pub struct Signal {
    /// How many phases have ended.
    pub phase: u32,
    /// What the arrivals in those phases knew.
    pub knowledge: Knowledge,
    /// The barriers that the block had passed when this was primed.
    pub primed: u32,
    arrivals: i64,
    /// The current phase's arrivals, what they knew, and the bytes that it still expects.
    arrived: i64,
    gathered: Knowledge,
    bytes: i64,
}

impl Signal {
    pub fn new(arrivals: i64, primed: u32) -> Signal {
        Signal {
            arrivals,
            primed,
            ..Signal::default()
        }
    }

    /// One arrival, which expects so many more bytes.
    pub fn arrive(&mut self, knowledge: &Knowledge, bytes: i64) {
        self.gathered.join(knowledge);
        self.arrived += 1;
        self.deliver(-bytes);
    }

    pub fn deliver(&mut self, bytes: i64) {
        self.bytes -= bytes;
        if self.arrived == self.arrivals && self.bytes == 0 {
            (self.phase, self.arrived) = (self.phase + 1, 0);
            self.knowledge = self.gathered.clone();
        }
    }
}
