//! Sums of weighted rows of memory, as in a stencil. Several terms are added while a sum is in registers.

use std::ops::Range;

use bytemuck::cast_slice;

use super::lanes::{each_lane, vectorized};

/// The most that wait to be added. Each may be a stream of its own from memory.
pub const MOST: usize = 16;

/// One term for each lane of a tile.
pub struct Tap {
    /// The id of its register.
    pub sum: usize,
    pub weight: f32,
    /// Its tensor, its first element there, and the pitch of its rows.
    pub slot: usize,
    pub first: usize,
    pub pitch: usize,
}

/// Adds the taps in order, to rows of `width` sums.
pub fn add(sums: &mut [f32], width: usize, taps: &[Tap], tensors: &[&[u8]]) {
    let mut terms = [(0.0, &[][..], 0); MOST];
    for taps in taps.chunks(MOST) {
        for (term, tap) in terms.iter_mut().zip(taps) {
            *term = (
                tap.weight,
                &cast_slice(tensors[tap.slot])[tap.first..],
                tap.pitch,
            );
        }
        let terms = &terms[..taps.len()];
        vectorized(
            #[inline(always)]
            || {
                let mut first = 0;
                while first < width {
                    // No strip is left narrower than a vector, unless the rows are.
                    let columns = first
                        ..first
                            + if (65..80).contains(&(width - first)) {
                                48
                            } else {
                                64.min(width - first)
                            };
                    first = columns.end;
                    match columns.len() {
                        49.. => strip::<16, 4, 2>(sums, width, columns, terms),
                        33.. => strip::<16, 3, 2>(sums, width, columns, terms),
                        16.. => strip::<16, 2, 4>(sums, width, columns, terms),
                        8.. => strip::<8, 2, 4>(sums, width, columns, terms),
                        4.. => strip::<4, 2, 4>(sums, width, columns, terms),
                        _ => strip::<1, 3, 1>(sums, width, columns, terms),
                    }
                }
            },
        );
    }
}

type Term<'a> = (f32, &'a [f32], usize);

/// Some columns of all rows, as `VECTORS` of `LANES`, and enough `ROWS` at a time to hide the latency.
#[inline(always)]
fn strip<const LANES: usize, const VECTORS: usize, const ROWS: usize>(
    sums: &mut [f32],
    width: usize,
    columns: Range<usize>,
    terms: &[Term],
) {
    let height = sums.len() / width;
    for row in (0..height - height % ROWS).step_by(ROWS) {
        block::<LANES, VECTORS, ROWS>(sums, width, row, &columns, terms);
    }
    for row in height - height % ROWS..height {
        block::<LANES, VECTORS, 1>(sums, width, row, &columns, terms);
    }
}

/// The last vectors end with the columns. Lanes that two of them have get the same sum in both.
#[inline(always)]
fn block<const LANES: usize, const VECTORS: usize, const ROWS: usize>(
    sums: &mut [f32],
    width: usize,
    first_row: usize,
    columns: &Range<usize>,
    terms: &[Term],
) {
    let (mut held, len) = ([[[0.0; LANES]; VECTORS]; ROWS], columns.len());
    assert!(len >= LANES);
    let place = |vector: usize| (vector * LANES).min(len - LANES);
    let start = |row: usize, pitch: usize| (first_row + row) * pitch + columns.start;
    for (row, held) in held.iter_mut().enumerate() {
        for (vector, held) in held.iter_mut().enumerate() {
            held.copy_from_slice(&sums[start(row, width) + place(vector)..][..LANES]);
        }
    }
    for &(weight, elements, pitch) in terms {
        for (row, held) in held.iter_mut().enumerate() {
            let elements = &elements[start(row, pitch)..][..len];
            each_lane!(
                held[vector] = {
                    let (mut sum, elements) = (held[vector], &elements[place(vector)..][..LANES]);
                    each_lane!(sum[lane] = elements[lane].mul_add(weight, sum[lane]));
                    sum
                }
            );
        }
    }
    for (row, held) in held.iter().enumerate() {
        for (vector, held) in held.iter().enumerate() {
            sums[start(row, width) + place(vector)..][..LANES].copy_from_slice(held);
        }
    }
}
