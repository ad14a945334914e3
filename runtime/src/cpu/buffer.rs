//! Memory for temporaries and registers.

use std::cell::RefCell;

use bytemuck::allocation::try_zeroed_vec;
use bytemuck::{cast_slice, cast_slice_mut};

use super::Failure;
use super::code::ALIGNMENT;

/// The most that a thread keeps for its next buffers: new pages take longer to get than to fill.
const SPARE_WORDS: usize = (64 << 20) / 8;
const SPARE_BUFFERS: usize = 16;

thread_local! {
    /// The latest last.
    static SPARE: RefCell<Vec<Vec<u64>>> = const { RefCell::new(Vec::new()) };
}

/// Bytes that start on a cache line.
pub struct Buffer {
    words: Vec<u64>,
    start: usize,
    len: usize,
}

impl Buffer {
    /// It may hold anything.
    pub fn new(len: usize) -> Result<Buffer, Failure> {
        // Asking the allocator for the alignment would make it clear the memory by writing to it.
        let count = len.div_ceil(8) + ALIGNMENT / 8;
        let spare = SPARE.try_with(|spare| {
            let mut spare = spare.borrow_mut();
            let fits = |words: &Vec<u64>| (count..2 * count).contains(&words.len());
            spare.iter().rposition(fits).map(|at| spare.remove(at))
        });
        let words = spare.ok().flatten().or_else(|| try_zeroed_vec(count).ok());
        let words = words.ok_or(Failure::OutOfMemory(len))?;
        let start = words.as_ptr().addr().wrapping_neg() % ALIGNMENT;
        let mut buffer = Buffer { words, start, len };
        if cfg!(debug_assertions) {
            // As NaNs, these show any use of what nothing wrote.
            buffer.bytes_mut().fill(u8::MAX);
        }
        Ok(buffer)
    }

    pub fn zeroed(len: usize) -> Result<Buffer, Failure> {
        let mut buffer = Buffer::new(len)?;
        buffer.bytes_mut().fill(0);
        Ok(buffer)
    }

    pub fn bytes(&self) -> &[u8] {
        &cast_slice(&self.words)[self.start..self.start + self.len]
    }

    #[inline]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut cast_slice_mut(&mut self.words)[self.start..self.start + self.len]
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let words = std::mem::take(&mut self.words);
        if words.len() > SPARE_WORDS {
            return;
        }
        // A thread that is ending keeps nothing.
        _ = SPARE.try_with(|spare| {
            let mut spare = spare.borrow_mut();
            spare.push(words);
            while spare.len() > SPARE_BUFFERS
                || spare.iter().map(Vec::len).sum::<usize>() > SPARE_WORDS
            {
                spare.remove(0);
            }
        });
    }
}
