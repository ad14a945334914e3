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
    /// Loaded without a copy: at an offset in the memory of the tensor in a slot.
    Tensor { slot: usize, offset: usize },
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
    #[inline]
    fn sizes(&self, shape: Shape) -> (usize, usize) {
        shape.within(self.height, self.columns.end - self.columns.start)
    }

    #[inline]
    pub fn bytes(&self, register: Register) -> &'a [u8] {
        let (rows, width) = self.sizes(register.shape);
        let (memory, offset) = match self.locations[register.id] {
            Location::File(offset) if offset < self.above_offset => (self.below, offset),
            Location::File(offset) => (self.above, offset - self.above_offset),
            Location::Tensor { slot, offset } => (self.tensors[slot], offset),
        };
        &memory[offset..offset + rows * width * register.size]
    }

    /// The window of a tile of this shape, in memory that begins at position `origin`.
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

    /// Runs a kernel over lanes of this shape. If `rows_matter`, it is handed each row as such.
    pub fn call(
        &self,
        kernel: &Kernel,
        out: &mut [u8],
        shape: Shape,
        operands: &[Register],
        rows_matter: bool,
    ) {
        let (rows, width) = self.sizes(shape);
        let operand_of = |register: Register| Operand {
            bytes: self.bytes(register),
            pitch: match register.shape {
                Shape::FULL => width,
                own => own.rows.into(),
            },
            uniform: register.shape != shape && !register.shape.columns,
        };
        let first = operand_of(operands[0]);
        let later = |at: usize| {
            operands
                .get(at)
                .map_or(first, |&register| operand_of(register))
        };
        // Unless an operand is repeated along one axis only, the tile is one long row.
        let alike = |operand: &Register| operand.shape == shape || operand.shape == Shape::SCALAR;
        let flat = !rows_matter && operands.iter().all(alike);
        kernel(&mut Call {
            out,
            rows: if flat { 1 } else { rows },
            width: if flat { rows * width } else { width },
            operands: [first, later(1), later(2)],
        });
    }
}
