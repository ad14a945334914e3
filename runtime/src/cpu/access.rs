//! Moves tiles between tensors and registers. Elements move as bits, so only their size matters.

use std::ops::Range;

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use super::lanes::{each_lane, vectorized};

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
}

/// Reads a tile of elements of `size` bytes. An element outside `memory` reads as 0.
pub fn load(size: usize, out: &mut [u8], memory: &[u8], window: &Window, mask: &Mask) {
    match size {
        1 => load_as::<u8>(out, memory, window, mask),
        2 => load_as::<u16>(cast_slice_mut(out), cast_slice(memory), window, mask),
        4 => load_as::<u32>(cast_slice_mut(out), cast_slice(memory), window, mask),
        _ => load_as::<u64>(cast_slice_mut(out), cast_slice(memory), window, mask),
    }
}

fn load_as<T: Pod>(out: &mut [T], memory: &[T], window: &Window, mask: &Mask) {
    let (width, fill) = (window.width, cast_slice::<u8, T>(mask.fill)[0]);
    let open = mask.columns.map_or(0..width, span_of_true);
    let holes = mask
        .columns
        .filter(|holds| holds[open.clone()].contains(&0));
    let run = match window.offsets {
        Offsets::Table(table) if window.rows > 1 => longest_run(&table[open.clone()]),
        _ => 0..0,
    };
    vectorized(
        #[inline(always)]
        move || {
            let mut previous = None;
            for row in 0..window.rows {
                let (done, out) = out[..(row + 1) * width].split_at_mut(row * width);
                let start = window.start(row);
                if of_row(mask.rows, row) == 0 {
                    each_lane!(out[at] = fill);
                    previous = None;
                    continue;
                }
                if previous.replace(start) == Some(start) {
                    out.copy_from_slice(&done[done.len() - width..]);
                    continue;
                }
                out[..open.start].fill(fill);
                out[open.end..].fill(fill);
                let inner = &mut out[open.clone()];
                match window.offsets {
                    Offsets::Stride(stride) => {
                        let first = start.wrapping_add(stride.wrapping_mul(open.start as i64));
                        read_strided(inner, memory, first, stride);
                    }
                    Offsets::Table(table) => {
                        read_listed(inner, memory, start, &table[open.clone()], run.clone());
                    }
                }
                if let Some(holds) = holes {
                    each_lane!(out[at] = if holds[at] == 0 { fill } else { out[at] });
                }
            }
        },
    );
}

fn span_of_true(holds: &[u8]) -> Range<usize> {
    let end = holds.iter().rposition(|&lane| lane != 0);
    let start = holds.iter().position(|&lane| lane != 0);
    start.unwrap_or(0)..end.map_or(0, |last| last + 1)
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
fn element<T: Pod>(memory: &[T], position: i64) -> T {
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
        out.copy_from_slice(&from[..count]);
    } else if stride == 2 && 2 * count <= from.len() {
        let pairs = &from.as_chunks::<2>().0[..count];
        each_lane!(out[at] = pairs[at][0]);
    } else {
        each_lane!(out[at] = element(memory, first.wrapping_add(stride.wrapping_mul(at as i64))));
    }
}

#[inline(always)]
fn read_listed<T: Pod>(out: &mut [T], memory: &[T], start: i64, table: &[i64], run: Range<usize>) {
    for part in [0..run.start, run.end..out.len()] {
        let (out, table) = (&mut out[part.clone()], &table[part]);
        each_lane!(out[at] = element(memory, start.wrapping_add(table[at])));
    }
    if !run.is_empty() {
        let first = start.wrapping_add(table[run.start]);
        read_strided(&mut out[run], memory, first, 1);
    }
}

/// Writes a tile of elements of `size` bytes, all of which lie within `memory`.
pub fn store(size: usize, tile: &[u8], memory: &mut [u8], window: &Window) {
    match size {
        1 => store_as::<u8>(tile, memory, window),
        2 => store_as::<u16>(cast_slice(tile), cast_slice_mut(memory), window),
        4 => store_as::<u32>(cast_slice(tile), cast_slice_mut(memory), window),
        _ => store_as::<u64>(cast_slice(tile), cast_slice_mut(memory), window),
    }
}

fn store_as<T: Pod>(tile: &[T], memory: &mut [T], window: &Window) {
    let (rows, width) = (window.rows, window.width);
    // Rows ascend in memory and do not overlap, so the two ends show whether there is a gap.
    if matches!(window.offsets, Offsets::Stride(1))
        && window.start(rows - 1) - window.start(0) == ((rows - 1) * width) as i64
    {
        return memory[window.start(0) as usize..][..tile.len()].copy_from_slice(tile);
    }
    for (row, lanes) in tile.chunks_exact(width).enumerate() {
        let start = window.start(row);
        match window.offsets {
            Offsets::Stride(1) => memory[start as usize..][..width].copy_from_slice(lanes),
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
