//! A ring of stages in shared memory, which one role fills and others read.
//!
//! Each role counts its own *turn*, modulo two laps. That gives the stage, and the parity of the
//! phase in which the stage is full.

use super::builder::{Builder, Carried};
use crate::DType;
use crate::ir::{Id, Interval};
use crate::kernel::{Bulk, Place, Space, Statement};

pub struct Ring {
    stages: i64,
    /// A signal of each kind for each stage.
    full: Space,
    free: Space,
}

impl Ring {
    /// A stage is free once so many `warps`, of all peers, have said so. A barrier must follow.
    pub fn new(b: &mut Builder, stages: i64, warps: i64) -> Ring {
        let [full, free] = [1, warps].map(|arrivals| {
            let signals = b.shared(DType::I64, stages);
            b.push(Statement::Bulk(Bulk::Prime { signals, arrivals }));
            signals
        });
        Ring { stages, full, free }
    }

    pub fn start(&self, b: &mut Builder) -> Carried {
        self.carried(b.g.int(0))
    }

    pub fn carried(&self, initial: Id) -> Carried {
        let range = Interval::new(0, 2 * self.stages - 1);
        Carried { initial, range }
    }

    pub fn next(&self, b: &mut Builder, turn: Id) -> Id {
        let next = b.g.offset(turn, 1);
        b.g.mod_by(next, 2 * self.stages)
    }

    fn signal(&self, b: &mut Builder, signals: Space, turn: Id) -> Place {
        let (stage, always) = (b.g.mod_by(turn, self.stages), b.g.bool(true));
        Place::new(&mut b.g, signals, stage, always)
    }

    /// In the first lap, each stage counts as freed in the lap before.
    fn await_free(&self, b: &mut Builder, turn: Id) {
        let (signal, lap) = (
            self.signal(b, self.free, turn),
            b.g.div_by(turn, self.stages),
        );
        let parity = b.g.linear(&[(lap, -1)], 1);
        b.push(Statement::Bulk(Bulk::Await { signal, parity }));
    }

    /// Waits for the turn's stage to be free, and gives it with the signal that `bytes` must come to.
    pub fn acquire(&self, b: &mut Builder, turn: Id, bytes: i64) -> (Id, Place) {
        self.await_free(b, turn);
        let signal = self.signal(b, self.full, turn);
        b.push(Statement::Bulk(Bulk::Expect { signal, bytes }));
        (b.g.mod_by(turn, self.stages), signal)
    }

    /// A block must outlast its peers' arrivals at its signals.
    pub fn await_all_free(&self, b: &mut Builder, turn: Id) {
        let stages = b.g.int(self.stages);
        b.fold(stages, 1, &[self.carried(turn)], |b, _, state| {
            self.await_free(b, state[0]);
            vec![self.next(b, state[0])]
        });
    }

    /// Waits for the turn's stage to be full, and gives it.
    pub fn await_full(&self, b: &mut Builder, turn: Id) -> Id {
        let (signal, parity) = (
            self.signal(b, self.full, turn),
            b.g.div_by(turn, self.stages),
        );
        b.push(Statement::Bulk(Bulk::Await { signal, parity }));
        b.g.mod_by(turn, self.stages)
    }

    pub fn free(&self, b: &mut Builder, turn: Id) {
        let signal = self.signal(b, self.free, turn);
        b.push(Statement::Bulk(Bulk::Arrive(signal)));
    }

    /// Frees the stage before the turn's, unless no stages have been `taken`.
    pub fn free_last_if_any(&self, b: &mut Builder, turn: Id, taken: Id) {
        let (last, guard) = (b.g.offset(turn, self.stages - 1), b.g.at_least(taken, 1));
        let signal = self.signal(b, self.free, last);
        b.push(Statement::Bulk(Bulk::Arrive(Place { guard, ..signal })));
    }
}
