//! Integers that are some of the bits of a word.

use super::{Graph, Id, IntOp, Interval, Node};
use crate::DType;

/// `((word >> shift) % 2^width ^ flip) + offset`
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Field<Word> {
    pub word: Word,
    pub shift: u32,
    pub width: u32,
    pub flip: u32,
    pub offset: i64,
}

impl<Word> Field<Word> {
    /// The element of `dtype` that starts at a `byte` of the word.
    pub fn of_element(word: Word, byte: usize, dtype: DType) -> Option<Self> {
        let field = Field {
            word,
            shift: 8 * byte as u32,
            width: 8 * dtype.size() as u32,
            flip: 0,
            offset: 0,
        };
        (!dtype.is_float() && dtype.size() <= 4).then(|| field.read_as(dtype))
    }

    /// `id` as a field of one that `leaf` knows.
    pub fn of(graph: &Graph, id: Id, leaf: &mut dyn FnMut(Id) -> Option<Self>) -> Option<Self> {
        let bits = |by: Id| {
            graph
                .as_int(by)
                .filter(|by| *by > 1 && by.count_ones() == 1)
                .map(i64::ilog2)
        };
        match *graph.node(id) {
            Node::IntOp(IntOp::Div, x, by) => Field::of(graph, x, leaf)?.high_bits(bits(by)?),
            Node::IntOp(IntOp::Mod, x, by) => Field::of(graph, x, leaf)?.low_bits(bits(by)?),
            Node::Wrap(dtype, x) => {
                let field = Field::of(graph, x, leaf)?;
                Some(field.low_bits(8 * dtype.size() as u32)?.read_as(dtype))
            }
            Node::IntOp(IntOp::BitXor, x, by) => {
                let (field, by) = (
                    Field::of(graph, x, leaf)?,
                    u32::try_from(graph.as_int(by)?).ok()?,
                );
                let (is_inside, flip) = (u64::from(by) >> field.width == 0, field.flip ^ by);
                (field.offset == 0 && is_inside).then_some(Field { flip, ..field })
            }
            _ => leaf(id),
        }
    }

    /// In two's complement, if `dtype` has a sign.
    fn read_as(self, dtype: DType) -> Self {
        let low = Interval::of(dtype).low;
        Field {
            flip: self.flip ^ low.unsigned_abs() as u32,
            offset: low,
            ..self
        }
    }

    pub fn low_bits(self, width: u32) -> Option<Self> {
        // An offset of half the range flips the highest bit.
        let unit = 1_i64 << width.checked_sub(1)?;
        (width <= self.width && self.offset % unit == 0).then(|| Field {
            flip: (self.flip ^ (self.offset & unit) as u32) & (u32::MAX >> (32 - width)),
            width,
            offset: 0,
            ..self
        })
    }

    fn high_bits(self, dropped: u32) -> Option<Self> {
        (dropped < self.width && self.offset % (1 << dropped) == 0).then(|| Field {
            shift: self.shift + dropped,
            width: self.width - dropped,
            flip: self.flip >> dropped,
            offset: self.offset >> dropped,
            word: self.word,
        })
    }
}
