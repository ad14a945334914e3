//! Runs a stage's instructions on one tile after another.

use std::ops::Range;

use bytemuck::{bytes_of, cast_slice, cast_slice_mut};

use super::code::{
    Code, Instruction, Memory, PER_COLUMNS, PER_ROWS, PER_TILE, Places, Register, SETUP, STRETCH,
    Shape, Stretches, Walk,
};
use super::lanes::{Kernel, each_lane, vectorized};
use super::moves::{self, with_bits};
use super::registers::{Location, Registers};
use super::taps::{self, Tap};
use super::{Buffer, Failure, transpose};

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

/// From this length a row is worth a call of its own.
const LONG_ROW: usize = 128;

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

    #[inline(always)]
    fn apply(
        &mut self,
        out: Register,
        operands: &[Register],
        kernel: &Kernel,
        arguments: &Arguments,
    ) {
        let (lanes, registers) = self.split(Some(out), arguments);
        registers.call(kernel, lanes, out.shape, operands, false);
    }

    /// Adds the taps that wait for `sum`. Those of a sum around it come before them.
    fn settle(&mut self, sum: Register, arguments: &Arguments) {
        let first = self
            .taps
            .iter()
            .rposition(|tap| tap.sum != sum.id)
            .map_or(0, |other| other + 1);
        let (room, width) = (self.room(sum), self.columns.len());
        taps::add(
            cast_slice_mut(&mut self.file.bytes_mut()[room]),
            width,
            &self.taps[first..],
            arguments.tensors,
        );
        self.taps.truncate(first);
    }

    /// Runs an instruction that has no bearing on which runs next.
    fn compute(&mut self, instruction: &Instruction, arguments: &Arguments, target: &mut Target) {
        match instruction {
            Instruction::Constant(out, bytes) => self.set(*out, bytes),
            Instruction::IntArg(out, at) => self.set(*out, bytes_of(&arguments.ints[*at])),
            Instruction::RealArg(out, at) => match (arguments.reals[*at], out.size) {
                (real, 4) => self.set(*out, bytes_of(&(real as f32))),
                (real, _) => self.set(*out, bytes_of(&real)),
            },
            Instruction::Coordinate {
                out,
                divisor,
                extent,
            } => {
                let first = self.columns.start;
                count_off(
                    cast_slice_mut(self.lanes_mut(*out)),
                    first,
                    *divisor,
                    *extent,
                );
            }
            Instruction::RowCoordinate(out, place) => {
                let (first, counts) = (self.rows.start, &self.row_counts[*place..]);
                let (count, divisor) = (counts[0], counts[1..].iter().product());
                count_off(cast_slice_mut(self.lanes_mut(*out)), first, divisor, count);
            }
            Instruction::Apply {
                out,
                operands,
                kernel,
            } => self.apply(*out, operands, kernel, arguments),
            Instruction::Tap {
                sum,
                weight,
                run,
                kernel,
            } => {
                let Location::Tensor {
                    slot,
                    offset,
                    pitch,
                } = self.locations[run.id]
                else {
                    return self.apply(*sum, &[*weight, *run], kernel, arguments);
                };
                let weight = cast_slice(self.split(None, arguments).1.bytes(*weight))[0];
                let (sum, first) = (*sum, offset / size_of::<f32>());
                self.taps.push(Tap {
                    sum: sum.id,
                    weight,
                    slot,
                    first,
                    pitch,
                });
                if self.taps.len() >= taps::MOST {
                    self.settle(sum, arguments);
                }
            }
            Instruction::Settle(sum) => self.settle(*sum, arguments),
            Instruction::Fold {
                out,
                operands,
                kernel,
            } => {
                let (lanes, registers) = self.split(Some(*out), arguments);
                let shape = Shape {
                    columns: true,
                    ..out.shape
                };
                registers.call(kernel, lanes, shape, operands, true);
            }
            Instruction::Gather {
                out,
                memory,
                positions,
            } => {
                let (memory, origin) = target.or_read(*memory, arguments);
                let (lanes, registers) = self.split(Some(*out), arguments);
                let window = registers.listed(*positions, origin);
                moves::load(out.size, lanes, memory, &window, &registers.mask(None));
            }
            Instruction::Load {
                out,
                memory,
                address,
                guard,
            } => {
                let (bytes, origin) = target.or_read(*memory, arguments);
                let in_file = Location::File(self.code.offsets[out.id]);
                let allows_gaps = !self.code.is_dense[out.id];
                let (lanes, registers) = self.split(Some(*out), arguments);
                let window = registers.window(address, out.shape, origin);
                self.locations[out.id] = if let (Memory::Read { slot, .. }, None) = (*memory, guard)
                    && let Some((even, pitch)) = window.even(out.size, bytes)
                    && (pitch == window.width || allows_gaps)
                {
                    Location::Tensor {
                        slot,
                        offset: even.start,
                        pitch,
                    }
                } else {
                    moves::load(
                        out.size,
                        lanes,
                        bytes,
                        &window,
                        &registers.mask(guard.as_ref()),
                    );
                    in_file
                };
            }
            Instruction::Store {
                tile,
                address,
                producer,
            } => {
                let registers = self.split(None, arguments).1;
                let window = registers.window(address, tile.shape, target.origin);
                let dense = window.dense(tile.size, target.bytes);
                match (producer, dense) {
                    (Some(producer), Some(dense)) => {
                        return produce(producer, &registers, &mut target.bytes[dense]);
                    }
                    (None, Some(dense)) => {
                        return target.bytes[dense].copy_from_slice(registers.bytes(*tile));
                    }
                    (Some(producer), None) => {
                        if let Instruction::Apply {
                            operands, kernel, ..
                        } = &**producer
                            && window.width >= LONG_ROW
                            && let Some((even, pitch)) = window.even(tile.size, target.bytes)
                        {
                            let rows = target.bytes[even].chunks_mut(pitch * tile.size);
                            return registers.call_by_rows(kernel, rows, *tile, operands);
                        }
                        self.compute(producer, arguments, target);
                    }
                    (None, None) => {}
                }
                let registers = self.split(None, arguments).1;
                let window = registers.window(address, tile.shape, target.origin);
                moves::store(tile.size, registers.bytes(*tile), target.bytes, &window);
            }
            Instruction::LoadAhead {
                out,
                memory,
                stretches,
            } => {
                self.load_ahead(
                    *out,
                    target.or_read(*memory, arguments).0,
                    stretches,
                    arguments,
                );
            }
            Instruction::StoreBehind {
                tile,
                stretches,
                last_step,
            } => {
                self.store_behind(*tile, stretches, *last_step, arguments, target);
            }
            Instruction::Add {
                tile,
                dtype,
                places,
            } => {
                let registers = self.split(None, arguments).1;
                let window = match places {
                    Places::Separable(address) => {
                        registers.window(address, tile.shape, target.origin)
                    }
                    Places::Listed(positions) => registers.listed(*positions, target.origin),
                };
                moves::add(*dtype, registers.bytes(*tile), target.bytes, &window);
            }
            Instruction::Loop { .. } | Instruction::Every { .. } | Instruction::Raise(_) => {
                unreachable!("`run` handles control flow")
            }
        }
    }

    /// The step, and which part of the buffer is for it.
    fn place_in(&mut self, stretches: &Stretches) -> (i64, usize) {
        let step = cast_slice::<u8, i64>(self.lanes_mut(stretches.step))[0];
        let within = step as usize % STRETCH;
        (
            step,
            if stretches.stride > 0 {
                within
            } else {
                STRETCH - 1 - within
            },
        )
    }

    fn load_ahead(
        &mut self,
        out: Register,
        memory: &[u8],
        stretches: &Stretches,
        arguments: &Arguments,
    ) {
        let ((step, place), rows) = (self.place_in(stretches), self.rows.len());
        if step % STRETCH as i64 == 0 {
            let (buffer, registers) = self.split(Some(stretches.buffer), arguments);
            let positions: &[i64] = cast_slice(registers.bytes(stretches.positions));
            let start = |row: usize| positions[row].wrapping_sub(place as i64);
            with_bits!(out.size, T => transpose::read::<T>(cast_slice_mut(buffer), rows, cast_slice(memory), &start));
        }
        self.locations[out.id] =
            Location::File(self.code.offsets[stretches.buffer.id] + place * rows * out.size);
    }

    fn store_behind(
        &mut self,
        tile: Register,
        stretches: &Stretches,
        last_step: i64,
        arguments: &Arguments,
        target: &mut Target,
    ) {
        let ((step, place), rows) = (self.place_in(stretches), self.rows.len());
        let (buffer, registers) = self.split(Some(stretches.buffer), arguments);
        let (lanes, held) = (registers.bytes(tile), step as usize % STRETCH + 1);
        buffer[place * lanes.len()..][..lanes.len()].copy_from_slice(lanes);
        if held < STRETCH && step < last_step {
            return;
        }
        let lowest = if stretches.stride > 0 { 0 } else { place };
        let positions: &[i64] = cast_slice(registers.bytes(stretches.positions));
        with_bits!(tile.size, T => {
            let (buffer, memory) = (cast_slice::<u8, T>(buffer), cast_slice_mut::<u8, T>(target.bytes));
            for (row, position) in positions.iter().enumerate() {
                let stretch = &mut memory[(position - target.origin) as usize + lowest - place..][..held];
                transpose::write_column(stretch, &buffer[lowest * rows + row..], rows, |to, lane| *to = lane);
            }
        });
    }
}

impl Target<'_> {
    /// The bytes of some memory, and the position at which they begin.
    fn or_read<'s>(&'s self, memory: Memory, arguments: &Arguments<'s>) -> (&'s [u8], i64) {
        match memory {
            Memory::Read { slot, bytes } => (at_most(arguments.tensors[slot], bytes), 0),
            Memory::Target => (self.bytes, self.origin),
        }
    }
}

/// A tensor with lengths may be shorter than the longest of its class.
fn at_most(memory: &[u8], bytes: usize) -> &[u8] {
    memory.get(..bytes).unwrap_or(memory)
}

/// Runs a store's producer with `lanes` in the place of its register.
fn produce(producer: &Instruction, registers: &Registers, lanes: &mut [u8]) {
    match producer {
        Instruction::Apply {
            out,
            operands,
            kernel,
        } => {
            registers.call(kernel, lanes, out.shape, operands, false);
        }
        Instruction::Load {
            out,
            memory: Memory::Read { slot, bytes },
            address,
            guard,
        } => {
            let (window, mask) = (
                registers.window(address, out.shape, 0),
                registers.mask(guard.as_ref()),
            );
            moves::load(
                out.size,
                lanes,
                at_most(registers.tensors[*slot], *bytes),
                &window,
                &mask,
            );
        }
        _ => unreachable!("only kernels and loads are made producers"),
    }
}

/// Fills `out` with `position / divisor % extent`, for the positions from `first` on.
fn count_off(mut out: &mut [i64], first: usize, divisor: usize, extent: usize) {
    let (mut value, mut repeats) = (first / divisor % extent, divisor - first % divisor);
    vectorized(
        #[inline(always)]
        move || {
            while !out.is_empty() {
                let count = out.len().min(if divisor == 1 {
                    extent - value
                } else {
                    repeats
                });
                let (run, rest) = out.split_at_mut(count);
                if divisor == 1 {
                    each_lane!(run[at] = (value + at) as i64);
                    value = 0;
                } else {
                    run.fill(value as i64);
                    (value, repeats) = (if value + 1 == extent { 0 } else { value + 1 }, divisor);
                }
                out = rest;
            }
        },
    );
}
