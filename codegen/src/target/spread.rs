//! The layout of a tile in registers: which thread, and which of its registers, holds each element.

use crate::ir::{Graph, Id};

/// One digit of a thread's or a register's number, and how far each unit of it moves in the tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Digit {
    size: i64,
    axis: usize,
    /// 0 where the threads that differ in this digit hold the same elements.
    step: i64,
}

/// The numbers of threads and of registers in mixed radix, the fastest digit first.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Spread {
    threads: Vec<Digit>,
    registers: Vec<Digit>,
}

impl Spread {
    /// `size` times as many threads, each set `step` further along `axis` than the last.
    pub fn over_threads(mut self, axis: usize, size: i64, step: i64) -> Spread {
        self.threads.push(Digit { size, axis, step });
        self
    }

    /// `size` times as many registers, each set `step` further along `axis` than the last.
    pub fn over_registers(mut self, axis: usize, size: i64, step: i64) -> Spread {
        self.registers.push(Digit { size, axis, step });
        self
    }

    /// The tile of one column in which each thread holds the places along `axis` that it does here.
    pub fn along(&self, axis: usize) -> Spread {
        let project = |digit: &Digit| Digit {
            size: digit.size,
            axis: 0,
            step: if digit.axis == axis { digit.step } else { 0 },
        };
        let own = self.registers.iter().filter(|digit| digit.axis == axis);
        Spread {
            threads: self.threads.iter().map(project).collect(),
            registers: own.map(project).collect(),
        }
    }

    /// How many elements one thread holds.
    pub fn len(&self) -> i64 {
        self.registers.iter().map(|digit| digit.size).product()
    }

    /// The row and the column that a thread's register holds.
    pub fn at(&self, thread: i64, register: i64) -> [i64; 2] {
        let mut place = [0; 2];
        for (digits, mut number) in [(&self.threads, thread), (&self.registers, register)] {
            for digit in digits {
                place[digit.axis] += number % digit.size * digit.step;
                number /= digit.size;
            }
        }
        place
    }

    /// [`Spread::at`], as expressions.
    pub fn place(&self, g: &mut Graph, thread: Id, register: Id) -> [Id; 2] {
        let mut terms = [Vec::new(), Vec::new()];
        for (digits, mut number) in [(&self.threads, thread), (&self.registers, register)] {
            for digit in digits {
                terms[digit.axis].push((g.mod_by(number, digit.size), digit.step));
                number = g.div_by(number, digit.size);
            }
        }
        terms.map(|terms| g.linear(&terms, 0))
    }
}
