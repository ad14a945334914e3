//! Moves a block of sums to memory whose disjoint blocks several threads write at once.

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::Pod;

use crate::cpu::lanes::{each_lane, vectorized};
use crate::cpu::transpose::write_column;

/// Lines that are turned into columns together, and stay in the first-level cache meanwhile.
const TOGETHER: usize = 32;

pub struct Shared<'a> {
    first: *mut u8,
    len: usize,
    borrow: PhantomData<&'a mut [u8]>,
}

// SAFETY: the memory is borrowed exclusively, and a `Block` is the only way to it.
unsafe impl Sync for Shared<'_> {}

impl<'a> Shared<'a> {
    pub fn new(memory: &'a mut [u8]) -> Self {
        Shared {
            first: memory.as_mut_ptr(),
            len: memory.len(),
            borrow: PhantomData,
        }
    }

    /// The elements at `origin`, plus an offset of the `lines`, plus one of the `lanes`.
    ///
    /// # Safety
    /// No other block may have any of them while this one lives.
    pub unsafe fn block<'b>(
        &'b self,
        origin: isize,
        [lines, lanes]: [&'b [isize]; 2],
    ) -> Block<'b> {
        Block {
            memory: self,
            origin,
            lines,
            lanes,
        }
    }
}

pub struct Block<'a> {
    memory: &'a Shared<'a>,
    origin: isize,
    lines: &'a [isize],
    lanes: &'a [isize],
}

/// The stretches of `offsets` that rise by one, each no longer than `most`.
fn runs(offsets: &[isize], most: usize) -> Vec<Range<usize>> {
    let (runs, mut first) = (offsets.chunk_by(|&a, &b| a + 1 == b), 0);
    let place = |run: &[isize]| {
        first += run.len();
        first - run.len()..first
    };
    runs.flat_map(|run| run.chunks(most)).map(place).collect()
}

impl Block<'_> {
    /// So many elements from that of a line and a lane, which must follow on within the block.
    #[inline(always)]
    fn run<T: Pod>(&mut self, line: usize, lane: usize, len: usize) -> &mut [T] {
        let (first, at) = (
            self.memory.first.cast::<T>(),
            self.origin + self.lines[line] + self.lanes[lane],
        );
        assert!(
            at >= 0 && at as usize + len <= self.memory.len / size_of::<T>() && first.is_aligned()
        );
        // SAFETY: they lie within the memory, as just asserted, and the block has them to itself.
        unsafe { std::slice::from_raw_parts_mut(first.offset(at), len) }
    }

    pub fn element(&mut self, line: usize, lane: usize) -> &mut f32 {
        &mut self.run(line, lane, 1)[0]
    }

    /// Gives each element its one of `sums`, whose lines lie a `pitch` apart.
    pub fn put<F: Copy, T: Pod>(
        &mut self,
        sums: &[F],
        pitch: usize,
        put: impl Fn(T, F) -> T + Copy,
    ) {
        let (along, across) = (runs(self.lanes, usize::MAX), runs(self.lines, TOGETHER));
        let (lines, lanes) = (self.lines.len(), self.lanes.len());
        if along.len() * lines > across.len() * lanes && 2 * along.len() > lanes {
            for run in across {
                for lane in 0..lanes {
                    let out = self.run(run.start, lane, run.len());
                    write_column(out, &sums[run.start * pitch + lane..], pitch, |to, sum| {
                        *to = put(*to, sum)
                    });
                }
            }
            return;
        }
        vectorized(
            #[inline(always)]
            || {
                for line in 0..lines {
                    for run in &along {
                        let out = self.run(line, run.start, run.len());
                        let sums = &sums[line * pitch + run.start..][..out.len()];
                        each_lane!(out[at] = put(out[at], sums[at]));
                    }
                }
            },
        );
    }
}
