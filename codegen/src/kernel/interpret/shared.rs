//! A block's shared memory, which remembers enough of each access to tell a race.

use std::collections::VecDeque;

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
}

pub struct Shared<'a> {
    arrays: &'a [SharedArray],
    cells: Vec<Vec<Cell>>,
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
}

impl<'a> Shared<'a> {
    pub fn new(arrays: &'a [SharedArray]) -> Self {
        let blank = |array: &SharedArray| vec![Cell::default(); array.len as usize];
        Shared {
            arrays,
            cells: arrays.iter().map(blank).collect(),
            now: Clock::default(),
            copies: VecDeque::from([Vec::new()]),
            publications: 0,
            issued: 0,
            awaited: 0,
            known_publications: 0,
            known_awaited: 0,
        }
    }

    pub fn barrier(&mut self) {
        self.now.barriers += 1;
        (self.known_publications, self.known_awaited) = (self.publications, self.awaited);
    }

    pub fn warp_barrier(&mut self) {
        self.now.warp_barriers += 1;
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
    pub fn read(&mut self, array: usize, at: usize, thread: usize) -> Verdict<Option<Value>> {
        let cell = self.cells[array][at];
        if cell.is_awaiting_copy || self.races(cell.written, thread) {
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
    pub fn read_for_product(&mut self, array: usize, at: usize) -> Verdict<Value> {
        let cell = self.cells[array].get_mut(at);
        let cell = cell.ok_or("a product reads outside shared memory")?;
        if cell.is_awaiting_copy || cell.publications >= self.known_publications {
            return Err("a product reads what has not been published");
        }
        cell.products = self.issued;
        cell.value.ok_or("a product reads what nothing wrote")
    }

    fn claim(&self, cell: &Cell, thread: usize) -> Verdict {
        let is_busy = cell.is_awaiting_copy || cell.products > self.known_awaited;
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
}
