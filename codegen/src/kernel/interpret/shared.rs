//! A block's shared memory, which remembers enough of each access to tell a race.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use super::flow::Crew;
use super::signals::{Name, Progress, Signal};
use crate::ir::Value;
use crate::kernel::SharedArray;
use crate::target::WARP;

type Verdict<T = ()> = Result<T, &'static str>;

#[derive(Clone, Copy, PartialEq)]
enum Who {
    Thread(usize),
    /// Several threads of this warp.
    Warp(usize),
    Many,
}

impl Who {
    fn is_in_warp_of(self, thread: usize) -> bool {
        let warp = thread / WARP as usize;
        match self {
            Who::Thread(other) => other / WARP as usize == warp,
            Who::Warp(other) => other == warp,
            Who::Many => false,
        }
    }
}

/// How many barriers of each kind the block has passed.
#[derive(Clone, Copy, Default, PartialEq)]
struct Clock {
    barriers: u32,
    warp_barriers: u32,
}

#[derive(Clone, Copy, Default)]
struct Cell {
    value: Option<Value>,
    written: Option<(Who, Clock)>,
    read: Option<(Who, Clock)>,
    is_awaiting_copy: bool,
    /// How many times the block had published when this was written.
    publications: u32,
    /// The latest group of products that reads it, counting from 1.
    products: u32,
    /// Likewise the latest store.
    store: u32,
    /// The signal and the phase of the box that brought it.
    delivery: Option<(Name, u32)>,
    /// The crew that read it last, and how often that had arrived at a signal.
    reader: Option<(usize, u32)>,
}

#[derive(Default)]
pub struct Shared<'a> {
    arrays: &'a [SharedArray],
    /// The block's place among its peers.
    rank: usize,
    cells: Vec<Vec<Cell>>,
    signals: FxHashMap<Name, Signal>,
    has_ended: bool,
    now: Clock,
    /// The array, element and thread of each copy in flight, by group. The last group is open.
    copies: VecDeque<Vec<(usize, usize, usize)>>,
    publications: u32,
    /// How many groups of products have been issued, and how many of them awaited.
    pub issued: u32,
    pub awaited: u32,
    /// The publications and the awaited products that every thread knows of, through a barrier.
    known_publications: u32,
    known_awaited: u32,
    /// How many stores each warp has started, and how many of them it has awaited.
    pub stores: u32,
    awaited_stores: u32,
    /// The publications and the awaited stores that a whole warp knows of.
    known_in_warp: [u32; 2],
}

impl<'a> Shared<'a> {
    pub fn new(arrays: &'a [SharedArray], rank: usize) -> Self {
        let blank = |array: &SharedArray| vec![Cell::default(); array.len as usize];
        Shared {
            arrays,
            cells: arrays.iter().map(blank).collect(),
            rank,
            copies: VecDeque::from([Vec::new()]),
            ..Shared::default()
        }
    }

    pub fn barrier(&mut self) {
        self.now.barriers += 1;
        (self.known_publications, self.known_awaited) = (self.publications, self.awaited);
    }

    pub fn warp_barrier(&mut self) {
        self.now.warp_barriers += 1;
        self.known_in_warp = [self.publications, self.awaited_stores];
    }

    pub fn publish(&mut self) {
        self.publications += 1;
    }

    /// Whether nothing orders an earlier access before one by `thread`.
    fn races(&self, earlier: Option<(Who, Clock)>, thread: usize) -> bool {
        earlier.is_some_and(|(who, when)| {
            when.barriers == self.now.barriers
                && who != Who::Thread(thread)
                && !(who.is_in_warp_of(thread) && when != self.now)
        })
    }

    /// The value, unless nothing has been written there.
    pub fn read(
        &mut self,
        array: usize,
        at: usize,
        thread: usize,
        crew: &Crew,
    ) -> Verdict<Option<Value>> {
        let cell = self.cells[array][at];
        if cell.delivery.is_some() {
            let arrivals = crew.knowledge.of(Progress::Arrivals(crew.number));
            self.cells[array][at].reader = Some((crew.number, arrivals));
        }
        if cell.is_awaiting_copy
            || is_on_its_way(&cell, self.rank, crew)
            || self.races(cell.written, thread)
        {
            return Err("a read of shared memory races with a write");
        }
        let who = match cell.read {
            Some((others, _)) if self.races(cell.read, thread) => {
                match others.is_in_warp_of(thread) {
                    true => Who::Warp(thread / WARP as usize),
                    false => Who::Many,
                }
            }
            _ => Who::Thread(thread),
        };
        self.cells[array][at].read = Some((who, self.now));
        Ok(cell.value)
    }

    /// A read by the group of products that is being issued.
    pub fn read_for_product(&mut self, array: usize, at: usize, crew: &Crew) -> Verdict<Value> {
        let cell = self.cells[array].get_mut(at);
        let cell = cell.ok_or("a product reads outside shared memory")?;
        let is_unpublished =
            cell.delivery.is_none() && cell.publications >= self.known_publications;
        if cell.is_awaiting_copy || is_unpublished || is_on_its_way(cell, self.rank, crew) {
            return Err("a product reads what has not been published");
        }
        cell.products = self.issued;
        cell.value.ok_or("a product reads what nothing wrote")
    }

    fn claim(&self, cell: &Cell, thread: usize) -> Verdict {
        let is_busy = cell.is_awaiting_copy
            || cell.products > self.known_awaited
            || cell.store > self.known_in_warp[1]
            || cell.delivery.is_some();
        if is_busy || self.races(cell.written, thread) || self.races(cell.read, thread) {
            return Err("a write to shared memory races with another access");
        }
        Ok(())
    }

    pub fn write(&mut self, array: usize, at: usize, thread: usize, value: Value) -> Verdict {
        let size = self.arrays[array].dtype.size() as i64;
        let first = self.arrays[array].start + at as i64 * size;
        for (number, other) in self.arrays.iter().enumerate() {
            let unit = other.dtype.size() as i64;
            let [low, high] =
                [first, first + size - 1].map(|byte| (byte - other.start).div_euclid(unit));
            for covered in low.max(0)..=high.min(other.len - 1) {
                self.claim(&self.cells[number][covered as usize], thread)?;
                self.cells[number][covered as usize].value = None;
            }
        }
        let cell = &mut self.cells[array][at];
        (cell.value, cell.publications) = (Some(value), self.publications);
        cell.written = Some((Who::Thread(thread), self.now));
        Ok(())
    }

    /// Increments race with any other access, but not with each other.
    pub fn increment(&mut self, array: usize, at: usize, thread: usize) -> Verdict {
        let mut cell = self.cells[array][at];
        cell.written = cell.written.filter(|&(who, _)| who != Who::Many);
        self.claim(&cell, thread)?;
        let count = cell.value.ok_or("a count starts from nothing")?.int();
        cell.value = Some(Value::Int(count + 1));
        cell.written = Some((Who::Many, self.now));
        self.cells[array][at] = cell;
        Ok(())
    }

    pub fn start_copy(&mut self, array: usize, at: usize, thread: usize, value: Value) -> Verdict {
        self.write(array, at, thread, value)?;
        self.cells[array][at].is_awaiting_copy = true;
        let open = self.copies.len() - 1;
        self.copies[open].push((array, at, thread));
        Ok(())
    }

    pub fn commit_copies(&mut self) {
        self.copies.push_back(Vec::new());
    }

    /// A copy counts as its thread's write at the moment that it is awaited.
    pub fn await_copies(&mut self, pending: usize) {
        let done = (self.copies.len() - 1).saturating_sub(pending);
        for (array, at, thread) in self.copies.drain(..done).flatten() {
            let cell = &mut self.cells[array][at];
            cell.is_awaiting_copy = false;
            cell.written = Some((Who::Thread(thread), self.now));
            cell.publications = self.publications;
        }
    }

    pub fn prime(&mut self, array: usize, arrivals: i64) {
        let signal = Signal::new(arrivals, self.now.barriers);
        let names = (0..self.cells[array].len()).map(|at| (array, at));
        self.signals
            .extend(names.map(|name| (name, signal.clone())));
    }

    pub fn signal(&mut self, name: Name) -> Verdict<&mut Signal> {
        if self.has_ended {
            return Err("a block is signalled after its end");
        }
        let signal = self.signals.get_mut(&name);
        let signal = signal.filter(|signal| signal.primed < self.now.barriers);
        signal.ok_or("a signal is used before it is primed")
    }

    /// An element of a box that `crew` fetches. Boxes and threads do not write the same places.
    pub fn deliver(
        &mut self,
        (array, at): Name,
        value: Value,
        delivery: (Name, u32),
        crew: &Crew,
    ) -> Verdict {
        let (cell, known) = (&mut self.cells[array][at], &crew.knowledge);
        let is_read = cell.products > known.of(Progress::Products(self.rank))
            || (cell.reader).is_some_and(|(by, when)| when >= known.of(Progress::Arrivals(by)));
        if is_read || cell.written.is_some() || is_on_its_way(cell, self.rank, crew) {
            return Err("a box is fetched to where it races with another access");
        }
        (cell.value, cell.delivery) = (Some(value), Some(delivery));
        Ok(())
    }

    /// A read by the store that is being started.
    pub fn read_for_store(&mut self, array: usize, at: usize, thread: usize) -> Verdict<Value> {
        let cell = self.cells[array][at];
        if cell.publications >= self.known_in_warp[0] || self.races(cell.written, thread) {
            return Err("a store reads what has not been published");
        }
        self.cells[array][at].store = self.stores;
        cell.value.ok_or("a store reads what nothing wrote")
    }

    pub fn await_stores(&mut self, pending: u32) {
        let done = self.stores.saturating_sub(pending);
        self.awaited_stores = self.awaited_stores.max(done);
    }

    pub fn end(&mut self) -> Verdict {
        self.has_ended = true;
        match self.awaited_stores < self.stores {
            true => Err("a block ends while a store reads its shared memory"),
            false => Ok(()),
        }
    }
}

/// Whether a box brings the cell's value in a phase that `crew` has not seen end.
fn is_on_its_way(cell: &Cell, rank: usize, crew: &Crew) -> bool {
    let ended = |name| crew.knowledge.of(Progress::Phases(rank, name));
    (cell.delivery).is_some_and(|(name, phase)| phase >= ended(name))
}
