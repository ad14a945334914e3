//! Tiles: matrices in registers or in shared memory, each with its layout.

use rustc_hash::FxHashMap;

use super::{Place, Space};
use crate::DType;
use crate::ir::{Graph, Id, IntOp};
use crate::target::{LINE_BYTES, Spread, VECTOR_BYTES};

/// A tile in registers.
#[derive(Clone, Debug)]
pub struct Registers {
    pub spread: Spread,
    /// One for each register of the spread.
    pub values: Vec<Id>,
}

impl Registers {
    pub fn filled(spread: Spread, value: Id) -> Registers {
        let values = vec![value; spread.len() as usize];
        Registers { spread, values }
    }

    /// Each register, by the place that it holds in the first thread. In any other thread, all
    /// places are shifted by one amount.
    pub fn by_place(&self) -> FxHashMap<[i64; 2], usize> {
        let placed = |register: usize| (self.spread.at(0, register as i64), register);
        (0..self.values.len()).map(placed).collect()
    }
}

/// The layout of a tile in shared memory, as lines that run along one axis.
///
/// A tile that is longer than a line is cut into panels, which follow one another. Neighbouring lines
/// avoid each other's banks by their pitch, or by permuting their 16-byte chunks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Lines {
    pub dtype: DType,
    pub size: [i64; 2],
    /// The axis that the lines run along.
    pub along: usize,
    /// The elements in a line, and from one line to the next.
    pub length: i64,
    pub pitch: i64,
    /// A chunk's place in its line is XORed with these multiples of the line's number in its panel,
    /// and of the panel's, modulo 8.
    pub swizzle: [i64; 2],
}

impl Lines {
    /// One panel, with `padding` elements between its lines.
    pub fn padded(dtype: DType, size: [i64; 2], along: usize, padding: i64) -> Lines {
        Lines {
            dtype,
            size,
            along,
            length: size[along],
            pitch: size[along] + padding,
            swizzle: [0, 0],
        }
    }

    /// The elements in sixteen bytes.
    pub fn chunk(&self) -> i64 {
        VECTOR_BYTES / self.dtype.size() as i64
    }

    /// The elements from one panel to the next.
    pub fn panel(&self) -> i64 {
        self.size[1 - self.along] * self.pitch
    }

    pub fn len(&self) -> i64 {
        self.size[self.along] / self.length * self.panel()
    }

    fn address(&self, g: &mut Graph, place: [Id; 2]) -> Id {
        let (along, across) = (place[self.along], place[1 - self.along]);
        let (panel, within) = match self.length == self.size[self.along] {
            true => (g.int(0), along),
            false => (g.div_by(along, self.length), g.mod_by(along, self.length)),
        };
        let line = g.linear(&[(panel, self.size[1 - self.along]), (across, 1)], 0);
        let turned = g.linear(&[(across, self.swizzle[0]), (panel, self.swizzle[1])], 0);
        let turn = g.mod_by(turned, 8);
        if g.is_zero(turn) {
            return g.linear(&[(line, self.pitch), (within, 1)], 0);
        }
        let chunk = self.chunk();
        let (number, in_chunk) = (g.div_by(within, chunk), g.mod_by(within, chunk));
        let number = g.int_op(IntOp::BitXor, number, turn);
        g.linear(&[(line, self.pitch), (number, chunk), (in_chunk, 1)], 0)
    }
}

/// Where the hardware puts a byte of swizzled lines: as [`Lines`] with a swizzle of `[1, 0]` do.
pub fn swizzled(byte: i64) -> i64 {
    byte ^ (byte / LINE_BYTES % 8 * VECTOR_BYTES)
}

/// A tile in shared memory.
#[derive(Clone, Copy, Debug)]
pub struct SharedTile {
    pub space: Space,
    /// Where it starts in its array.
    pub start: Id,
    pub lines: Lines,
}

impl SharedTile {
    /// The element at a row and a column, where `guard` holds.
    pub fn element_if(&self, g: &mut Graph, place: [Id; 2], guard: Id) -> Place {
        let within = self.lines.address(g, place);
        let address = g.add(self.start, within);
        Place::new(g, self.space, address, guard)
    }

    pub fn element(&self, g: &mut Graph, place: [Id; 2]) -> Place {
        let always = g.bool(true);
        self.element_if(g, place, always)
    }
}
