//! Where the lanes of each register are while a tile is computed.

use std::ops::Range;

use bytemuck::{bytes_of, cast_slice};

use super::code::{Address, ColumnPart, Guard, Register, Shape};
use super::lanes::{Call, Kernel, Operand};
use super::moves::{Mask, Offsets, Window};

#[derive(Clone, Copy)]
pub enum Location {
    /// At this offset in the register file.
    File(usize),
    /// Loaded without a copy: at an offset in the memory of the tensor in a slot, with so many lanes
    /// from one row to the next.
    Tensor {
        slot: usize,
        offset: usize,
        pitch: usize,
    },
}

/// The registers that an instruction may read while it writes to another.
pub struct Registers<'a> {
    pub locations: &'a [Location],
    pub tensors: &'a [&'a [u8]],
    /// The register file on either side of what is written.
    pub below: &'a [u8],
    pub above: &'a [u8],
    pub above_offset: usize,
    pub height: usize,
    pub columns: &'a Range<usize>,
}

impl<'a> Registers<'a> {
    #[inline(always)]
    fn sizes(&self, shape: Shape) -> (usize, usize) {
        shape.within(self.height, self.columns.end - self.columns.start)
    }

    #[inline(always)]
    pub fn bytes(&self, register: Register) -> &'a [u8] {
        self.rows(register).0
    }

    /// The bytes from the first lane to the last, and the pitch of the rows.
    #[inline(always)]
    fn rows(&self, register: Register) -> (&'a [u8], usize) {
        let (rows, width) = self.sizes(register.shape);
        let (memory, offset, pitch) = match self.locations[register.id] {
            Location::File(offset) if offset < self.above_offset => (self.below, offset, width),
            Location::File(offset) => (self.above, offset - self.above_offset, width),
            Location::Tensor {
                slot,
                offset,
                pitch,
            } => (self.tensors[slot], offset, pitch),
        };
        (
            &memory[offset..][..((rows - 1) * pitch + width) * register.size],
            pitch,
        )
    }

    /// The window of a tile of this shape, in memory that begins at position `origin`.
    #[inline(always)]
    pub fn window(&self, address: &Address, shape: Shape, origin: i64) -> Window<'a> {
        let (rows, width) = self.sizes(shape);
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

    pub fn mask(&self, guard: Option<&Guard>) -> Mask<'a> {
        let bytes = |register| self.bytes(register);
        Mask {
            rows: guard.and_then(|guard| guard.rows).map_or(&[1], bytes),
            columns: guard.and_then(|guard| guard.columns).map(bytes),
            fill: guard.map_or(bytes_of(&0_u64), |guard| bytes(guard.fill)),
        }
    }

    /// A register, as a kernel over lanes of this shape reads it.
    #[inline(always)]
    fn operand(&self, register: Register, shape: Shape) -> Operand<'a> {
        let (bytes, pitch) = self.rows(register);
        Operand {
            bytes,
            pitch: if register.shape.rows { pitch } else { 0 },
            uniform: register.shape != shape && !register.shape.columns,
        }
    }

    /// Runs a kernel over lanes of this shape. If `rows_matter`, it is handed each row as such.
    #[inline(always)]
    pub fn call(
        &self,
        kernel: &Kernel,
        out: &mut [u8],
        shape: Shape,
        operands: &[Register],
        rows_matter: bool,
    ) {
        let (rows, width) = self.sizes(shape);
        let first = self.operand(operands[0], shape);
        let (second, third) = match *operands {
            [_, second] => (self.operand(second, shape), first),
            [_, second, third] => (self.operand(second, shape), self.operand(third, shape)),
            _ => (first, first),
        };
        // Unless an operand has gaps, or is repeated along one axis only, the tile is one long row.
        let follows_on =
            |operand: Operand| operand.pitch == if operand.uniform { 0 } else { width };
        let flat = !rows_matter && follows_on(first) && follows_on(second) && follows_on(third);
        kernel(&mut Call {
            out,
            rows: if flat { 1 } else { rows },
            width: if flat { rows * width } else { width },
            operands: [first, second, third],
        });
    }

    /// Likewise into the start of each of some `rows`, which stand for those of `tile`.
    pub fn call_by_rows<'b>(
        &self,
        kernel: &Kernel,
        rows: impl Iterator<Item = &'b mut [u8]>,
        tile: Register,
        operands: &[Register],
    ) {
        let register = |at: usize| *operands.get(at).unwrap_or(&operands[0]);
        let mut call = Call {
            out: &mut [],
            rows: 1,
            width: self.columns.len(),
            operands: [0, 1, 2].map(|at| self.operand(register(at), tile.shape)),
        };
        for out in rows {
            call.out = &mut out[..call.width * tile.size];
            kernel(&mut call);
            for (at, operand) in call.operands.iter_mut().enumerate() {
                operand.bytes = operand
                    .bytes
                    .get(operand.pitch * register(at).size..)
                    .unwrap_or_default();
            }
        }
    }

    /// The window of one long row, with a position for each lane.
    pub fn listed(&self, positions: Register, origin: i64) -> Window<'a> {
        let positions: &[i64] = cast_slice(self.bytes(positions));
        Window {
            rows: 1,
            width: positions.len(),
            shift: -origin,
            starts: &[0],
            offsets: Offsets::Table(positions),
        }
    }
}
