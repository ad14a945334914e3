//! Memory for temporaries and registers.

use bytemuck::allocation::try_zeroed_vec;
use bytemuck::{cast_slice, cast_slice_mut};

use super::Failure;
use super::code::ALIGNMENT;

/// Bytes that start on a cache line.
pub struct Buffer {
    words: Vec<u64>,
    start: usize,
    len: usize,
}

impl Buffer {
    pub fn zeroed(len: usize) -> Result<Buffer, Failure> {
        // Asking the allocator for the alignment would make it clear the memory by writing to it.
        let words = try_zeroed_vec::<u64>(len.div_ceil(8) + ALIGNMENT / 8);
        let words = words.map_err(|()| Failure::OutOfMemory(len))?;
        let start = words.as_ptr().addr().wrapping_neg() % ALIGNMENT;
        Ok(Buffer { words, start, len })
    }

    pub fn bytes(&self) -> &[u8] {
        &cast_slice(&self.words)[self.start..self.start + self.len]
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut cast_slice_mut(&mut self.words)[self.start..self.start + self.len]
    }
}
