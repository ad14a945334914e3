//! Runs a stage's instructions on one tile after another.

mod compute;

use std::ops::Range;

use bytemuck::{bytes_of, cast_slice, cast_slice_mut};

use super::code::{Code, Instruction, PER_COLUMNS, PER_ROWS, PER_TILE, Register, SETUP, Walk};
use super::registers::{Location, Registers};
use super::taps::Tap;
use super::{Buffer, Failure};

/// What a stage reads.
#[derive(Clone, Copy)]
pub struct Arguments<'a> {
    /// The memory of each tensor that it loads from.
    pub tensors: &'a [&'a [u8]],
    pub ints: &'a [i64],
    pub reals: &'a [f64],
}

/// The part of a tensor's memory that one task writes.
pub struct Target<'a> {
    pub bytes: &'a mut [u8],
    /// The position in the tensor of the part's first element.
    pub origin: i64,
}

/// The stage's first report of a fault.
pub struct Raised(pub i64);

enum Stop {
    Raised(i64),
    /// The rows' counts differ so much that most of a loop's work would be masked out.
    Ragged,
}

/// The longest loop that is run for all rows without a look at how many of them need it.
const SHORT_LOOP: i64 = 32;

pub struct Machine<'a> {
    code: &'a Code,
    file: Buffer,
    locations: Vec<Location>,
    /// The rows of the current tile, which is none at first.
    rows: Range<usize>,
    columns: Range<usize>,
    /// How many values each variable of the rows takes.
    pub row_counts: Vec<usize>,
    /// The rows for which the outer variables have one value. No tile has rows of two such groups.
    pub group: usize,
    taps: Vec<Tap>,
}

impl<'a> Machine<'a> {
    pub fn new(code: &'a Code) -> Result<Machine<'a>, Failure> {
        Ok(Machine {
            code,
            file: Buffer::new(code.bytes)?,
            locations: code.offsets.iter().copied().map(Location::File).collect(),
            rows: 0..0,
            columns: 0..0,
            row_counts: Vec::new(),
            group: 1,
            taps: Vec::new(),
        })
    }

    /// Forgets all that earlier tiles computed, as other arguments require.
    pub fn reset(&mut self) {
        (self.rows, self.columns) = (0..0, 0..0);
    }

    pub fn run_tile(
        &mut self,
        rows: Range<usize>,
        columns: Range<usize>,
        arguments: &Arguments,
        target: &mut Target,
    ) -> Result<(), Raised> {
        let mut due = [true; 4];
        due[SETUP] =
            self.rows.is_empty() || self.rows.start / self.group != rows.start / self.group;
        due[PER_COLUMNS] = due[SETUP] || self.columns != columns;
        due[PER_ROWS] = self.rows != rows;
        (self.rows, self.columns) = (rows.clone(), columns.clone());
        for block in (SETUP..=PER_TILE).filter(|&block| due[block]) {
            match self.run(&self.code.blocks[block], arguments, target) {
                Ok(()) => {}
                Err(Stop::Raised(report)) => return Err(Raised(report)),
                Err(Stop::Ragged) => {
                    self.taps.clear();
                    let middle = rows.start.midpoint(rows.end);
                    self.run_tile(rows.start..middle, columns.clone(), arguments, target)?;
                    return self.run_tile(middle..rows.end, columns, arguments, target);
                }
            }
        }
        Ok(())
    }

    fn run(
        &mut self,
        block: &[Instruction],
        arguments: &Arguments,
        target: &mut Target,
    ) -> Result<(), Stop> {
        for instruction in block {
            match instruction {
                Instruction::Loop {
                    walk,
                    count,
                    extent,
                    body,
                } => {
                    let limit = self.limit(*count, *extent, arguments)?;
                    let outer_columns = self.columns.clone();
                    let step = match walk {
                        Walk::Serial(_) => 1,
                        Walk::Columns(width) => *width,
                    };
                    let outcome = (0..limit).step_by(step).try_for_each(|at| {
                        match walk {
                            Walk::Serial(position) => self.set(*position, bytes_of(&(at as i64))),
                            Walk::Columns(_) => self.columns = at..limit.min(at + step),
                        }
                        self.run(body, arguments, target)
                    });
                    self.columns = outer_columns;
                    outcome?;
                }
                Instruction::Every {
                    counter,
                    period,
                    body,
                } => {
                    let visits: &mut [i64] = cast_slice_mut(self.lanes_mut(*counter));
                    visits[0] += 1;
                    if visits[0] == *period {
                        visits[0] = 0;
                        self.run(body, arguments, target)?;
                    }
                }
                Instruction::Raise(reports) => {
                    let lanes = self.split(None, arguments).1.bytes(*reports);
                    if lanes.iter().fold(0, |any, byte| any | byte) != 0 {
                        let first = match reports.size {
                            1 => None,
                            _ => cast_slice(lanes)
                                .iter()
                                .copied()
                                .find(|&report| report != 0),
                        };
                        return Err(Stop::Raised(first.unwrap_or(0)));
                    }
                }
                Instruction::Apply {
                    out,
                    operands,
                    kernel,
                } => self.apply(*out, operands, kernel, arguments),
                _ => self.compute(instruction, arguments, target),
            }
        }
        Ok(())
    }

    /// How many steps a loop needs to serve every lane.
    fn limit(
        &mut self,
        count: Register,
        extent: i64,
        arguments: &Arguments,
    ) -> Result<usize, Stop> {
        let counts: &[i64] = cast_slice(self.split(None, arguments).1.bytes(count));
        let (mut limit, mut needed) = (0, 0_i64);
        for count in counts.iter().map(|&count| count.clamp(0, extent)) {
            (limit, needed) = (limit.max(count), needed.saturating_add(count));
        }
        let wasteful = limit > SHORT_LOOP && limit / 4 > needed / counts.len() as i64;
        if wasteful && count.shape.rows && self.rows.len() > 1 {
            return Err(Stop::Ragged);
        }
        Ok(limit as usize)
    }

    /// Where a register's lanes lie in the file.
    #[inline(always)]
    fn room(&self, register: Register) -> Range<usize> {
        let (rows, width) = register.shape.within(self.rows.len(), self.columns.len());
        let offset = self.code.offsets[register.id];
        offset..offset + rows * width * register.size
    }

    fn lanes_mut(&mut self, register: Register) -> &mut [u8] {
        let room = self.room(register);
        &mut self.file.bytes_mut()[room]
    }

    fn set(&mut self, scalar: Register, bytes: &[u8]) {
        self.lanes_mut(scalar).copy_from_slice(bytes);
    }

    /// The lanes of `out`, and all other registers.
    #[inline(always)]
    fn split<'s>(
        &'s mut self,
        out: Option<Register>,
        arguments: &Arguments<'s>,
    ) -> (&'s mut [u8], Registers<'s>) {
        let room = out.map_or(0..0, |out| self.room(out));
        let (below, rest) = self.file.bytes_mut().split_at_mut(room.start);
        let (lanes, above) = rest.split_at_mut(room.end - room.start);
        let registers = Registers {
            locations: &self.locations,
            tensors: arguments.tensors,
            below,
            above,
            above_offset: room.end,
            height: self.rows.end - self.rows.start,
            columns: &self.columns,
        };
        (lanes, registers)
    }
}
