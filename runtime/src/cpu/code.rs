//! The instructions that compute a tile.

use std::ops::BitOr;

use opforge_codegen::DType;

use super::allocate::Allocator;
use super::lanes::Kernel;

/// The axes of the tile along which a value varies. It has lanes along those alone.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Shape {
    pub columns: bool,
    pub rows: bool,
}

impl Shape {
    pub const SCALAR: Shape = Shape::new(false, false);
    pub const ROWS: Shape = Shape::new(true, false);
    pub const COLUMNS: Shape = Shape::new(false, true);
    pub const FULL: Shape = Shape::new(true, true);

    const fn new(rows: bool, columns: bool) -> Shape {
        Shape { rows, columns }
    }

    /// How many rows a value has in a tile of this size, and how many lanes in each.
    pub fn within(self, height: usize, width: usize) -> (usize, usize) {
        let rows = if self.rows { height } else { 1 };
        (rows, if self.columns { width } else { 1 })
    }
}

impl BitOr for Shape {
    type Output = Shape;

    fn bitor(self, other: Shape) -> Shape {
        Shape::new(self.rows || other.rows, self.columns || other.columns)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Register {
    pub id: usize,
    pub shape: Shape,
    /// Bytes in a lane.
    pub size: usize,
}

/// The position of each element of a tile, as a part for its row plus a part for its column.
#[derive(Clone, Copy)]
pub struct Address {
    pub rows: Register,
    pub columns: ColumnPart,
}

#[derive(Clone, Copy)]
pub enum ColumnPart {
    /// The column's position along the whole axis, times this.
    Stride(i64),
    Table(Register),
}

#[derive(Clone, Copy)]
pub enum Places {
    Separable(Address),
    /// A position for each lane.
    Listed(Register),
}

/// Where a load is to give `fill` and not an element.
#[derive(Clone, Copy)]
pub struct Guard {
    pub rows: Option<Register>,
    pub columns: Option<Register>,
    pub fill: Register,
}

/// The steps of a loop whose elements are moved together.
pub const STRETCH: usize = 16;

/// Each row walks along memory as a loop runs. It takes a cache line once, and not at every step.
#[derive(Clone, Copy)]
pub struct Stretches {
    /// The lanes of [`STRETCH`] steps.
    pub buffer: Register,
    pub step: Register,
    /// The position in each row at this step, and how far that moves with the next.
    pub positions: Register,
    pub stride: i64,
}

#[derive(Clone, Copy)]
pub enum Memory {
    /// A tensor by its position among those that the stage reads, and its length in bytes.
    Read { slot: usize, bytes: usize },
    /// The tensor that the stage writes.
    Target,
}

pub enum Instruction {
    Constant(Register, Vec<u8>),
    IntArg(Register, usize),
    RealArg(Register, usize),
    /// `position / divisor % extent`, for each position along the columns.
    Coordinate {
        out: Register,
        divisor: usize,
        extent: usize,
    },
    /// The value in each row of the variable at this place among those of the rows.
    RowCoordinate(Register, usize),
    Apply {
        out: Register,
        operands: Vec<Register>,
        kernel: Kernel,
    },
    /// Adds a scalar times `run` to a sum in `f32`: by `kernel`, or later if `run` was not copied.
    Tap {
        sum: Register,
        weight: Register,
        run: Register,
        kernel: Kernel,
    },
    /// Adds all taps that still wait for this sum.
    Settle(Register),
    /// Reduces each row of the operands into the lane of `out`.
    Fold {
        out: Register,
        operands: Vec<Register>,
        kernel: Kernel,
    },
    /// Reads the element at the position in each lane.
    Gather {
        out: Register,
        memory: Memory,
        positions: Register,
    },
    Load {
        out: Register,
        memory: Memory,
        address: Address,
        guard: Option<Guard>,
    },
    /// If `producer` is given it fills `tile` first, or the target itself where the two are alike.
    Store {
        tile: Register,
        address: Address,
        producer: Option<Box<Instruction>>,
    },
    LoadAhead {
        out: Register,
        memory: Memory,
        stretches: Stretches,
    },
    StoreBehind {
        tile: Register,
        stretches: Stretches,
        last_step: i64,
    },
    /// Adds each lane in turn to the target's element at its place, if the task has that element.
    Add {
        tile: Register,
        dtype: DType,
        places: Places,
    },
    /// Ends the stage if any lane reports a fault.
    Raise(Register),
    /// Runs `body` up to the largest count in the tile, which is at most `extent`.
    Loop {
        walk: Walk,
        count: Register,
        extent: i64,
        body: Vec<Instruction>,
    },
    /// Runs `body` each time that `counter` has counted `period` visits.
    Every {
        counter: Register,
        period: i64,
        body: Vec<Instruction>,
    },
}

/// How a loop takes the values of its variable.
#[derive(Clone, Copy)]
pub enum Walk {
    /// One at a time, in this scalar.
    Serial(Register),
    /// Up to this many at a time, as the columns of the tile.
    Columns(usize),
}

impl Instruction {
    /// The registers that the instruction itself reads or writes.
    pub fn registers(&self) -> Vec<Register> {
        let of_address = |address: &Address| match address.columns {
            ColumnPart::Stride(_) => vec![address.rows],
            ColumnPart::Table(table) => vec![address.rows, table],
        };
        match self {
            Self::Constant(out, _)
            | Self::IntArg(out, _)
            | Self::RowCoordinate(out, _)
            | Self::RealArg(out, _)
            | Self::Coordinate { out, .. } => vec![*out],
            Self::Apply { out, operands, .. } | Self::Fold { out, operands, .. } => {
                [&[*out], &operands[..]].concat()
            }
            Self::LoadAhead {
                out: lanes,
                stretches,
                ..
            }
            | Self::StoreBehind {
                tile: lanes,
                stretches,
                ..
            } => {
                vec![
                    *lanes,
                    stretches.buffer,
                    stretches.step,
                    stretches.positions,
                ]
            }
            Self::Add { tile, places, .. } => match places {
                Places::Separable(address) => [of_address(address), vec![*tile]].concat(),
                Places::Listed(positions) => vec![*tile, *positions],
            },
            Self::Gather { out, positions, .. } => vec![*out, *positions],
            Self::Load {
                out,
                address,
                guard,
                ..
            } => {
                let mut all = [of_address(address), vec![*out]].concat();
                if let Some(guard) = guard {
                    all.extend(
                        [guard.rows, guard.columns, Some(guard.fill)]
                            .iter()
                            .flatten(),
                    );
                }
                all
            }
            Self::Store {
                tile,
                address,
                producer,
            } => {
                let producer = producer.as_ref().map(|producer| producer.registers());
                [
                    of_address(address),
                    vec![*tile],
                    producer.unwrap_or_default(),
                ]
                .concat()
            }
            Self::Tap {
                sum, weight, run, ..
            } => vec![*sum, *weight, *run],
            Self::Raise(lanes) | Self::Settle(lanes) => vec![*lanes],
            Self::Loop { walk, count, .. } => match walk {
                Walk::Serial(position) => vec![*count, *position],
                Walk::Columns(_) => vec![*count],
            },
            Self::Every { counter, .. } => vec![*counter],
        }
    }

    pub fn body(&self) -> &[Instruction] {
        match self {
            Self::Loop { body, .. } | Self::Every { body, .. } => body,
            _ => &[],
        }
    }

    /// Visits the instruction and all that it holds.
    pub fn visit(&self, visit: &mut dyn FnMut(&Instruction)) {
        visit(self);
        self.body().iter().for_each(|inner| inner.visit(visit));
    }

    pub fn visit_registers(&self, visit: &mut dyn FnMut(Register)) {
        self.visit(&mut |each| each.registers().into_iter().for_each(&mut *visit));
    }

    /// The registers that it reads as one stretch of memory. Kernels take rows at any pitch.
    fn reads_densely(&self) -> Vec<Register> {
        match self {
            Self::Apply { .. } | Self::Fold { .. } | Self::Tap { .. } => Vec::new(),
            Self::Store {
                producer: Some(producer),
                ..
            } if let Self::Apply { operands, .. } = &**producer => {
                let mut own = self.registers();
                own.retain(|register| {
                    register.shape != Shape::FULL
                        || operands.iter().all(|each| each.id != register.id)
                });
                own
            }
            Self::Load { out, .. } => self
                .registers()
                .into_iter()
                .filter(|each| each.id != out.id)
                .collect(),
            _ => self.registers(),
        }
    }
}

/// Runs at first, and when the tile moves to another group of rows.
pub const SETUP: usize = 0;
/// Runs when the tile moves to other columns.
pub const PER_COLUMNS: usize = 1;
/// Runs when the tile moves to other rows.
pub const PER_ROWS: usize = 2;
/// Runs for each tile.
pub const PER_TILE: usize = 3;

/// Registers start on cache lines.
pub const ALIGNMENT: usize = 64;

pub struct Code {
    pub blocks: [Vec<Instruction>; 4],
    /// Where each register lies in the register file, by id.
    pub offsets: Vec<usize>,
    /// Whether a register's rows must follow on each other, by id.
    pub is_dense: Vec<bool>,
    /// The size of the register file.
    pub bytes: usize,
}

impl Code {
    /// The size of the register file, for tiles of this size.
    pub fn bytes_for(blocks: &[Vec<Instruction>; 4], height: usize, width: usize) -> usize {
        Allocator::of(blocks, height, width).bytes
    }

    /// Whether each value with rows and columns is a plain read of rows.
    pub fn only_reads_rows(blocks: &[Vec<Instruction>; 4]) -> bool {
        let mut only = true;
        for instruction in blocks.iter().flatten() {
            instruction.visit(&mut |each| {
                let is_read = matches!(
                    each,
                    Instruction::Load {
                        guard: None,
                        address: Address {
                            columns: ColumnPart::Stride(1),
                            ..
                        },
                        ..
                    }
                );
                only &= is_read
                    || each
                        .registers()
                        .first()
                        .is_none_or(|out| out.shape != Shape::FULL);
            });
        }
        only
    }

    /// A register for each instruction in a block and its loops, mostly the one that it writes.
    pub fn results(block: &[Instruction]) -> Vec<Register> {
        let mut results = Vec::new();
        for instruction in block {
            instruction.visit(&mut |each| results.extend(each.registers().first()));
        }
        results
    }

    /// Places the registers for tiles of at most this size.
    pub fn new(blocks: [Vec<Instruction>; 4], height: usize, width: usize) -> Code {
        let allocator = Allocator::of(&blocks, height, width);
        let offsets = allocator.offsets.iter().map(|offset| offset.unwrap_or(0));
        let mut is_dense = vec![false; offsets.len()];
        for instruction in blocks.iter().flatten() {
            instruction.visit(&mut |each| {
                each.reads_densely()
                    .iter()
                    .for_each(|read| is_dense[read.id] = true)
            });
        }
        Code {
            blocks,
            is_dense,
            offsets: offsets.collect(),
            bytes: allocator.bytes,
        }
    }
}
