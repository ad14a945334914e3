//! What a block of a chain's kernel holds, and how it steps through the columns.

use std::fmt;

use crate::schedule::product::round_up;
use crate::target::{Engine, LINE_BYTES, Matrix, REGISTERS, THREAD_REGISTERS, VECTOR_BYTES, WARP};

/// A warp holds this many rows, whatever the engine.
pub const WARP_ROWS: i64 = 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Shape {
    pub matrix: Matrix,
    pub rows: i64,
    /// A step takes `parts` of so many columns. One part's products run while another is mapped.
    pub columns: i64,
    pub parts: i64,
    /// Whether the rows' factors stay in registers, and not in shared memory.
    pub rows_in_registers: bool,
    pub stages: i64,
    pub resident: i64,
    pub splits: i64,
    /// Whether the later rows have the longer spans, and so go first.
    pub is_reversed: bool,
    /// Whether the long tiles of all matrices go before the short ones of any.
    pub is_longest_first: bool,
}

impl Shape {
    pub fn threads(&self) -> i64 {
        self.rows / WARP_ROWS * WARP
    }

    /// Those that a thread may have.
    pub fn registers(&self) -> i64 {
        (REGISTERS / (self.threads() * self.resident) / 8 * 8).min(THREAD_REGISTERS)
    }

    pub fn step(&self) -> i64 {
        self.columns * self.parts
    }

    /// The elements of a line, which is also a piece of a long vector.
    pub fn line(&self) -> i64 {
        LINE_BYTES / self.matrix.element.size() as i64
    }

    /// The elements that a vector takes up in shared memory: whole lines.
    pub fn room(&self, len: i64) -> i64 {
        round_up(len, self.line())
    }

    /// From one vector to the next. Tensor cores swizzle the lines instead of padding them.
    pub fn pitch(&self, len: i64) -> i64 {
        let padding = VECTOR_BYTES * i64::from(self.matrix.engine == Engine::Scalar);
        self.room(len) + padding / self.matrix.element.size() as i64
    }

    /// The terms that an inner product takes on tensor cores, with zeros for padding.
    pub fn terms(&self, len: i64) -> i64 {
        round_up(len, 16)
    }

    /// The results that a row has room for.
    pub fn results(&self, len: i64) -> i64 {
        match self.matrix.engine {
            Engine::Wgmma => self.room(len),
            _ => self.terms(len),
        }
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place = if self.rows_in_registers {
            "registers"
        } else {
            "shared memory"
        };
        write!(
            f,
            "{} rows in {place}, {}×{} columns a step, split {} ways, {} stages, {} blocks at once",
            self.rows, self.parts, self.columns, self.splits, self.stages, self.resident,
        )
    }
}
