//! Moves tiles between tensors and registers. Elements move as bits, so only their size matters.

use std::hint::select_unpredictable;
use std::ops::Range;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use opforge_codegen::DType;

use super::lanes::{each_lane, vectorized};
use super::transpose;

/// Where the elements of a tile lie: at `shift`, plus their row's start, plus their column's offset.
pub struct Window<'a> {
    pub rows: usize,
    pub width: usize,
    pub shift: i64,
    /// One for each row, or one for all.
    pub starts: &'a [i64],
    pub offsets: Offsets<'a>,
}

#[derive(Clone, Copy)]
pub enum Offsets<'a> {
    /// The column's position times this.
    Stride(i64),
    Table(&'a [i64]),
}

/// Which elements of a tile are read. The others take the value of `fill`.
pub struct Mask<'a> {
    /// One for each row, or one for all.
    pub rows: &'a [u8],
    pub columns: Option<&'a [u8]>,
    pub fill: &'a [u8],
}

/// Consecutive elements fewer than this are not worth a copy of their own.
const SHORTEST_RUN: usize = 16;

#[inline(always)]
fn of_row<T: Copy>(values: &[T], row: usize) -> T {
    values[if values.len() == 1 { 0 } else { row }]
}

impl Window<'_> {
    #[inline(always)]
    fn start(&self, row: usize) -> i64 {
        of_row(self.starts, row).wrapping_add(self.shift)
    }

    /// The bytes from the tile's first element to its last, and the pitch of its rows, if those are
    /// evenly spaced stretches of `memory`.
    #[inline]
    pub fn even(&self, size: usize, memory: &[u8]) -> Option<(Range<usize>, usize)> {
        (matches!(self.offsets, Offsets::Stride(1)) && self.starts.len() == self.rows)
            .then_some(())?;
        let pitch = match *self.starts {
            [first, second, ..] => second.wrapping_sub(first),
            _ => self.width as i64,
        };
        let pairs = self.starts.iter().zip(&self.starts[1..]);
        let uneven = pairs.fold(0, |uneven, (&start, &next)| {
            uneven | next.wrapping_sub(start) ^ pitch
        });
        let (start, pitch) = (
            usize::try_from(self.start(0)).ok()?,
            usize::try_from(pitch).ok()?,
        );
        let end = pitch
            .checked_mul(self.rows - 1)?
            .checked_add(start + self.width)?;
        (uneven == 0 && end <= memory.len() / size).then(|| (start * size..end * size, pitch))
    }

    /// The bytes that the tile covers, if it lies in `memory` as it would in a register.
    pub fn dense(&self, size: usize, memory: &[u8]) -> Option<Range<usize>> {
        let (bytes, pitch) = self.even(size, memory)?;
        (pitch == self.width).then_some(bytes)
    }
}

/// Evaluates `$body` with `$bits` naming the unsigned type of so many bytes.
macro_rules! with_bits {
    ($size:expr, $bits:ident => $body:expr) => {
        match $size {
            1 => {
                type $bits = u8;
                $body
            }
            2 => {
                type $bits = u16;
                $body
            }
            4 => {
                type $bits = u32;
                $body
            }
            _ => {
                type $bits = u64;
                $body
            }
        }
    };
}
pub(super) use with_bits;

/// Reads a tile of elements of `size` bytes. An element outside `memory` reads as 0.
pub fn load(size: usize, out: &mut [u8], memory: &[u8], window: &Window, mask: &Mask) {
    with_bits!(size, T => load_as::<T>(cast_slice_mut(out), cast_slice(memory), window, mask))
}

/// Reads whole rows and fills their closed columns afterwards, which is quicker than clipping each.
fn load_as<T: Pod>(out: &mut [T], memory: &[T], window: &Window, mask: &Mask) {
    let (width, fill) = (window.width, cast_slice::<u8, T>(mask.fill)[0]);
    match window.offsets {
        Offsets::Stride(stride) => read_strided_rows(out, memory, window, mask.rows, stride),
        Offsets::Table(table) => read_listed_rows(out, memory, window, mask.rows, table),
    }
    if mask.rows.contains(&0) {
        for (row, lanes) in out.chunks_exact_mut(width).enumerate() {
            if of_row(mask.rows, row) == 0 {
                lanes.fill(fill);
            }
        }
    }
    let Some(open) = mask.columns else { return };
    // Mostly the closed columns are a few at either end.
    let first = open
        .iter()
        .take(SHORTEST_RUN)
        .take_while(|&&open| open == 0)
        .count();
    let end = width
        - open[first..]
            .iter()
            .rev()
            .take(SHORTEST_RUN)
            .take_while(|&&open| open == 0)
            .count();
    if !open[first..end].contains(&0) {
        for column in (0..first).chain(end..width) {
            (out[column..].iter_mut().step_by(width)).for_each(|lane| *lane = fill);
        }
        return;
    }
    vectorized(
        #[inline(always)]
        move || {
            for lanes in out.chunks_exact_mut(open.len()) {
                each_lane!(lanes[at] = select_unpredictable(open[at] == 0, fill, lanes[at]));
            }
        },
    );
}

fn read_strided_rows<T: Pod>(
    out: &mut [T],
    memory: &[T],
    window: &Window,
    open: &[u8],
    stride: i64,
) {
    let (rows, width, starts, shift) = (window.rows, window.width, window.starts, window.shift);
    let pitch = stride.wrapping_mul(width as i64);
    vectorized(
        #[inline(always)]
        move || {
            let mut row = 0;
            while row < rows {
                let (first, start) = (row, of_row(starts, row));
                row += 1;
                if of_row(open, first) == 0 {
                    continue;
                }
                if stride.unsigned_abs() > 2 {
                    while row < starts.len() && starts[row].wrapping_sub(starts[row - 1]) == 1 {
                        row += 1;
                    }
                    if row - first >= 4 {
                        let column = |at: usize| {
                            start
                                .wrapping_add(shift)
                                .wrapping_add(stride.wrapping_mul(at as i64))
                        };
                        transpose::read(
                            &mut out[first * width..row * width],
                            width,
                            memory,
                            &column,
                        );
                        continue;
                    }
                    row = first + 1;
                }
                // Rows that follow on in memory are read as one.
                while row < starts.len() && starts[row].wrapping_sub(starts[row - 1]) == pitch {
                    row += 1;
                }
                let out = &mut out[first * width..row * width];
                read_strided(out, memory, start.wrapping_add(shift), stride);
            }
        },
    );
}

fn read_listed_rows<T: Pod>(
    out: &mut [T],
    memory: &[T],
    window: &Window,
    open: &[u8],
    table: &[i64],
) {
    let width = window.width;
    let run = if window.rows > 1 {
        longest_run(table)
    } else {
        0..0
    };
    let mut previous = None;
    for row in 0..window.rows {
        let (done, out) = out[..(row + 1) * width].split_at_mut(row * width);
        let start = window.start(row);
        if of_row(open, row) == 0 {
            previous = None;
        } else if previous.replace(start) == Some(start) {
            out.copy_from_slice(&done[done.len() - width..]);
        } else {
            read_listed(out, memory, start, table, run.clone());
        }
    }
}

/// The longest stretch of consecutive offsets, or an empty one if that is short.
fn longest_run(table: &[i64]) -> Range<usize> {
    let (mut longest, mut start) = (0..0, 0);
    for at in 1..=table.len() {
        if at == table.len() || table[at] != table[at - 1].wrapping_add(1) {
            if at - start >= SHORTEST_RUN.max(longest.len()) {
                longest = start..at;
            }
            start = at;
        }
    }
    longest
}

#[inline(always)]
pub fn element<T: Pod>(memory: &[T], position: i64) -> T {
    if (position as u64) < memory.len() as u64 {
        memory[position as usize]
    } else {
        T::zeroed()
    }
}

#[inline(always)]
fn read_strided<T: Pod>(out: &mut [T], memory: &[T], first: i64, stride: i64) {
    let count = out.len();
    let from = usize::try_from(first).ok().and_then(|at| memory.get(at..));
    let from = from.unwrap_or_default();
    if stride == 1 && count <= from.len() {
        copy(out, &from[..count]);
    } else if stride == 2 && 2 * count <= from.len() {
        let pairs = &from.as_chunks::<2>().0[..count];
        each_lane!(out[at] = pairs[at][0]);
    } else if stride == -1 && !from.is_empty() && count as i64 <= first + 1 {
        let from = &memory[first as usize + 1 - count..][..count];
        each_lane!(out[at] = from[count - 1 - at]);
    } else {
        read_apart(out, memory, first, stride);
    }
}

/// Kept out of the vectorised loops, since gather instructions are slower than plain reads.
#[inline(never)]
fn read_apart<T: Pod>(out: &mut [T], memory: &[T], first: i64, stride: i64) {
    each_lane!(out[at] = element(memory, first.wrapping_add(stride.wrapping_mul(at as i64))));
}

/// Copies a short row as two pieces of fixed length that overlap, which needs no call and no loop.
#[inline(always)]
fn copy<T: Pod>(out: &mut [T], from: &[T]) {
    #[inline(always)]
    fn ends<T: Pod, const N: usize>(out: &mut [T], from: &[T]) {
        let last = out.len() - N;
        out[..N].copy_from_slice(&from[..N]);
        out[last..][..N].copy_from_slice(&from[last..][..N]);
    }
    match out.len() {
        8..=16 => ends::<T, 8>(out, from),
        17..=32 => ends::<T, 16>(out, from),
        33..=64 => ends::<T, 32>(out, from),
        _ => out.copy_from_slice(from),
    }
}

#[inline(always)]
fn read_listed<T: Pod>(out: &mut [T], memory: &[T], start: i64, table: &[i64], run: Range<usize>) {
    for part in [0..run.start, run.end..out.len()] {
        look_up(&mut out[part.clone()], memory, start, &table[part]);
    }
    if !run.is_empty() {
        let first = start.wrapping_add(table[run.start]);
        read_strided(&mut out[run], memory, first, 1);
    }
}

/// Like [`read_apart`], it is kept out of the vectorised loops.
#[inline(never)]
fn look_up<T: Pod>(out: &mut [T], memory: &[T], start: i64, table: &[i64]) {
    let table = &table[..out.len()];
    each_lane!(out[at] = element(memory, start.wrapping_add(table[at])));
}

/// Writes a tile of elements of `size` bytes, all of which lie within `memory`.
pub fn store(size: usize, tile: &[u8], memory: &mut [u8], window: &Window) {
    with_bits!(size, T => store_as::<T>(cast_slice(tile), cast_slice_mut(memory), window))
}

fn store_as<T: Pod>(tile: &[T], memory: &mut [T], window: &Window) {
    let width = window.width;
    for (row, lanes) in tile.chunks_exact(width).enumerate() {
        let start = window.start(row);
        match window.offsets {
            Offsets::Stride(1) => copy(&mut memory[start as usize..][..width], lanes),
            Offsets::Stride(stride) => {
                for (at, &lane) in lanes.iter().enumerate() {
                    memory[(start + stride * at as i64) as usize] = lane;
                }
            }
            Offsets::Table(table) => {
                for (offset, &lane) in table.iter().zip(lanes) {
                    memory[(start + offset) as usize] = lane;
                }
            }
        }
    }
}

/// Adds each lane in turn to its element, if that lies within `memory`.
pub fn add(dtype: DType, tile: &[u8], memory: &mut [u8], window: &Window) {
    match dtype {
        DType::F32 => add_as(
            cast_slice(tile),
            cast_slice_mut(memory),
            window,
            |a: f32, b| a + b,
        ),
        DType::F64 => add_as(
            cast_slice(tile),
            cast_slice_mut(memory),
            window,
            |a: f64, b| a + b,
        ),
        _ => add_as(
            cast_slice(tile),
            cast_slice_mut(memory),
            window,
            i64::wrapping_add,
        ),
    }
}

fn add_as<T: Pod>(tile: &[T], memory: &mut [T], window: &Window, plus: impl Fn(T, T) -> T) {
    let add = |memory: &mut [T], position: i64, lane: T| {
        if let Some(sum) = memory.get_mut(position as usize) {
            *sum = plus(*sum, lane);
        }
    };
    vectorized(
        #[inline(always)]
        || {
            for (row, lanes) in tile.chunks_exact(window.width).enumerate() {
                let start = window.start(row);
                match window.offsets {
                    Offsets::Stride(1) => {
                        let ends = [0, memory.len() as i64].map(|end| end.saturating_sub(start));
                        let [first, end] =
                            ends.map(|end| end.clamp(0, lanes.len() as i64) as usize);
                        if first < end {
                            let lanes = &lanes[first..end];
                            let sums =
                                &mut memory[(start + first as i64) as usize..][..lanes.len()];
                            each_lane!(sums[at] = plus(sums[at], lanes[at]));
                        }
                    }
                    Offsets::Stride(stride) => {
                        for (at, &lane) in (0..).zip(lanes) {
                            add(memory, start.wrapping_add(stride.wrapping_mul(at)), lane);
                        }
                    }
                    Offsets::Table(table) => {
                        for (&offset, &lane) in table.iter().zip(lanes) {
                            add(memory, start.wrapping_add(offset), lane);
                        }
                    }
                }
            }
        },
    );
}
