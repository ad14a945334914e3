//! Moves a block whose columns are stretches of memory. Each cache line of those is used up at once.

use std::array::from_fn;

use bytemuck::Pod;

use super::moves::element;

/// Lines that are in use together. They may all fall in one set of the cache.
const TOGETHER: usize = 8;

/// Fills rows of `width` lanes. `start` gives each column's position; outside `memory` it reads as 0.
#[inline(never)]
pub fn read<T: Pod>(out: &mut [T], width: usize, memory: &[T], start: &dyn Fn(usize) -> i64) {
    let rows = out.len() / width;
    let stretch = |column: usize| memory.get(start(column) as usize..)?.get(..rows);
    for first in (0..width).step_by(TOGETHER) {
        let columns: [_; TOGETHER] =
            from_fn(|at| (first + at < width).then(|| stretch(first + at)).flatten());
        if columns.iter().all(Option::is_some) {
            let columns = columns.map(|column| &column.unwrap_or_default()[..rows]);
            for row in 0..rows {
                let lanes: [T; TOGETHER] = from_fn(|at| columns[at][row]);
                out[row * width + first..][..TOGETHER].copy_from_slice(&lanes);
            }
            continue;
        }
        for column in first..width.min(first + TOGETHER) {
            let start = start(column);
            for row in 0..rows {
                out[row * width + column] = element(memory, start.wrapping_add(row as i64));
            }
        }
    }
}

/// Writes one column of rows that lie a `pitch` apart.
#[inline(always)]
pub fn write_column<T: Copy, R>(out: &mut [R], rows: &[T], pitch: usize, put: impl Fn(&mut R, T)) {
    for (to, row) in out.iter_mut().zip(rows.chunks(pitch)) {
        put(to, row[0]);
    }
}
