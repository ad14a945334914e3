//! Runs a stage's instructions on one tile after another.

use std::ops::Range;

use bytemuck::{bytes_of, cast_slice, cast_slice_mut};

use super::access::{self, Mask, Offsets, Window};
use super::code::{
    Address, Code, ColumnPart, Guard, Instruction, Memory, PER_COLUMNS, PER_ROWS, PER_TILE,
    Register, SETUP, Shape, Walk,
};
use super::lanes::{Call, Kernel, Operand, each_lane, vectorized};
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

/// The stage's condition held.
pub struct Raised;

enum Stop {
    Raised,
    /// The rows' counts differ so much that most of a loop's work would be masked out.
    Ragged,
}

/// The longest loop that is run for all rows without a look at how many of them need it.
pub const SHORT_LOOP: i64 = 32;

pub struct Machine<'a> {
    code: &'a Code,
    file: Buffer,
    /// The rows of the current tile, which is none at first.
    rows: Range<usize>,
    columns: Range<usize>,
}

/// The registers that an instruction may read while it writes to another.
struct Registers<'a> {
    offsets: &'a [usize],
    below: &'a [u8],
    above: &'a [u8],
    above_offset: usize,
    height: usize,
    columns: Range<usize>,
}

impl<'a> Registers<'a> {
    fn bytes(&self, register: Register) -> &'a [u8] {
        let (rows, width) = register.shape.within(self.height, self.width());
        let (offset, length) = (self.offsets[register.id], rows * width * register.size);
        match offset.checked_sub(self.above_offset) {
            Some(offset) => &self.above[offset..offset + length],
            None => &self.below[offset..offset + length],
        }
    }

    fn width(&self) -> usize {
        self.columns.end - self.columns.start
    }

    fn window(&self, address: &Address, shape: Shape, origin: i64) -> Window<'a> {
        let (rows, width) = shape.within(self.height, self.width());
        let (offsets, first) = match address.columns {
            ColumnPart::Stride(stride) => {
                let first = stride.wrapping_mul(self.columns.start as i64);
                (Offsets::Stride(stride), first)
            }
            ColumnPart::Table(table) => (Offsets::Table(cast_slice(self.bytes(table))), 0),
        };
        Window {
            rows,
            width,
            shift: first.wrapping_sub(origin),
            starts: cast_slice(self.bytes(address.rows)),
            offsets,
        }
    }

    fn mask(&self, guard: Option<&Guard>) -> Mask<'a> {
        let bytes = |register| self.bytes(register);
        Mask {
            rows: guard.and_then(|guard| guard.rows).map_or(&[1], bytes),
            columns: guard.and_then(|guard| guard.columns).map(bytes),
            fill: guard.map_or(bytes_of(&0_u64), |guard| bytes(guard.fill)),
        }
    }
}

impl<'a> Machine<'a> {
    pub fn new(code: &'a Code) -> Result<Machine<'a>, Failure> {
        Ok(Machine {
            code,
            file: Buffer::zeroed(code.bytes)?,
            rows: 0..0,
            columns: 0..0,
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
        arguments: Arguments,
        target: &mut Target,
    ) -> Result<(), Raised> {
        let mut due = [true; 4];
        due[SETUP] = self.rows.is_empty();
        due[PER_COLUMNS] = self.columns != columns;
        due[PER_ROWS] = self.rows != rows;
        (self.rows, self.columns) = (rows.clone(), columns.clone());
        for block in (SETUP..=PER_TILE).filter(|&block| due[block]) {
            match self.run(&self.code.blocks[block], arguments, target) {
                Ok(()) => {}
                Err(Stop::Raised) => return Err(Raised),
                Err(Stop::Ragged) => {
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
        arguments: Arguments,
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
                    let limit = self.limit(*count, *extent)?;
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
                    let visits: &mut [i64] = cast_slice_mut(self.split(*counter).0);
                    visits[0] += 1;
                    if visits[0] == *period {
                        visits[0] = 0;
                        self.run(body, arguments, target)?;
                    }
                }
                Instruction::Raise(condition) => {
                    if self.split(*condition).0.contains(&1) {
                        return Err(Stop::Raised);
                    }
                }
                _ => self.compute(instruction, arguments, target),
            }
        }
        Ok(())
    }

    /// How many steps a loop needs to serve every lane.
    fn limit(&mut self, count: Register, extent: i64) -> Result<usize, Stop> {
        let counts: &[i64] = cast_slice(self.split(count).0);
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

    /// The lanes of `out`, and all other registers.
    fn split(&mut self, out: Register) -> (&mut [u8], Registers<'_>) {
        let (height, columns) = (self.rows.end - self.rows.start, self.columns.clone());
        let (rows, width) = out.shape.within(height, columns.end - columns.start);
        let (offset, length) = (self.code.offsets[out.id], rows * width * out.size);
        let (below, rest) = self.file.bytes_mut().split_at_mut(offset);
        let (lanes, above) = rest.split_at_mut(length);
        let registers = Registers {
            offsets: &self.code.offsets,
            below,
            above,
            above_offset: offset + length,
            height,
            columns,
        };
        (lanes, registers)
    }

    fn set(&mut self, scalar: Register, bytes: &[u8]) {
        self.split(scalar).0.copy_from_slice(bytes);
    }

    /// Runs an instruction that has no bearing on which runs next.
    fn compute(&mut self, instruction: &Instruction, arguments: Arguments, target: &mut Target) {
        let memory_of = |memory: &Memory| match *memory {
            Memory::Read { slot, bytes } => (&arguments.tensors[slot][..bytes], 0),
            Memory::Target => (&*target.bytes, target.origin),
        };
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
                let axis = if out.shape.rows {
                    &self.rows
                } else {
                    &self.columns
                };
                let first = axis.start;
                count_off(cast_slice_mut(self.split(*out).0), first, *divisor, *extent);
            }
            Instruction::Apply {
                out,
                operands,
                kernel,
            } => self.apply(*out, operands, kernel),
            Instruction::Fold {
                out,
                operand,
                kernel,
            } => {
                let (out, registers) = self.split(*out);
                let (rows, width) = operand.shape.within(registers.height, registers.width());
                let operand = Operand {
                    bytes: registers.bytes(*operand),
                    pitch: width,
                    uniform: false,
                };
                kernel(Call {
                    out,
                    rows,
                    width,
                    operands: [operand; 3],
                });
            }
            Instruction::Gather {
                out,
                memory,
                positions,
            } => {
                let (memory, origin) = memory_of(memory);
                let (lanes, registers) = self.split(*out);
                let positions: &[i64] = cast_slice(registers.bytes(*positions));
                let window = Window {
                    rows: 1,
                    width: positions.len(),
                    shift: -origin,
                    starts: &[0],
                    offsets: Offsets::Table(positions),
                };
                access::load(out.size, lanes, memory, &window, &registers.mask(None));
            }
            Instruction::Load {
                out,
                memory,
                address,
                guard,
            } => {
                let (memory, origin) = memory_of(memory);
                let (lanes, registers) = self.split(*out);
                let window = registers.window(address, out.shape, origin);
                let mask = registers.mask(guard.as_ref());
                access::load(out.size, lanes, memory, &window, &mask);
            }
            Instruction::Store { tile, address } => {
                let (lanes, registers) = self.split(*tile);
                let window = registers.window(address, tile.shape, target.origin);
                access::store(tile.size, lanes, target.bytes, &window);
            }
            Instruction::Loop { .. } | Instruction::Every { .. } | Instruction::Raise(_) => {
                unreachable!("`run` handles control flow")
            }
        }
    }

    fn apply(&mut self, out: Register, operands: &[Register], kernel: &Kernel) {
        let shape = out.shape;
        let (out, registers) = self.split(out);
        let (rows, width) = shape.within(registers.height, registers.width());
        // Unless an operand is repeated along one axis only, the tile is one long row.
        let alike = |operand: &Register| operand.shape == shape || operand.shape == Shape::SCALAR;
        let flat = operands.iter().all(alike);
        let operand_of = |register: Register| Operand {
            bytes: registers.bytes(register),
            pitch: match register.shape {
                Shape::FULL => width,
                own => own.rows.into(),
            },
            uniform: register.shape != shape && !register.shape.columns,
        };
        let mut lanes = [operand_of(operands[0]); 3];
        for (lanes, &register) in lanes.iter_mut().zip(operands).skip(1) {
            *lanes = operand_of(register);
        }
        kernel(Call {
            out,
            rows: if flat { 1 } else { rows },
            width: if flat { rows * width } else { width },
            operands: lanes,
        });
    }
}

/// Fills `out` with `position / divisor % extent`, for the positions from `first` on.
fn count_off(out: &mut [i64], first: usize, divisor: usize, extent: usize) {
    let mut value = first / divisor % extent;
    if divisor == 1 && out.len() <= extent - value {
        return vectorized(
            #[inline(always)]
            move || each_lane!(out[at] = (value + at) as i64),
        );
    }
    let mut left = divisor - first % divisor;
    for lane in out {
        *lane = value as i64;
        left -= 1;
        if left == 0 {
            (left, value) = (divisor, if value + 1 == extent { 0 } else { value + 1 });
        }
    }
}
