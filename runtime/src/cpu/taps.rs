//! Sums of weighted rows of memory, as in a stencil. Several terms are added while a sum is in registers.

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
                    first += match width - first {
                        64.. => strip::<16, 4, 2>(sums, width, first, terms),
                        48.. => strip::<16, 3, 2>(sums, width, first, terms),
                        16.. => strip::<16, 1, 4>(sums, width, first, terms),
                        8.. => strip::<8, 1, 4>(sums, width, first, terms),
                        4.. => strip::<4, 1, 4>(sums, width, first, terms),
                        _ => strip::<1, 1, 4>(sums, width, first, terms),
                    };
                }
            },
        );
    }
}

type Term<'a> = (f32, &'a [f32], usize);

/// So many `VECTORS` of `LANES` from column `first` of all rows, enough `ROWS` at a time to hide the latency.
#[inline(always)]
fn strip<const LANES: usize, const VECTORS: usize, const ROWS: usize>(
    sums: &mut [f32],
    width: usize,
    first: usize,
    terms: &[Term],
) -> usize {
    let height = sums.len() / width;
    for row in (0..height - height % ROWS).step_by(ROWS) {
        block::<LANES, VECTORS, ROWS>(sums, width, [row, first], terms);
    }
    for row in height - height % ROWS..height {
        block::<LANES, VECTORS, 1>(sums, width, [row, first], terms);
    }
    LANES * VECTORS
}

#[inline(always)]
fn block<const LANES: usize, const VECTORS: usize, const ROWS: usize>(
    sums: &mut [f32],
    width: usize,
    [row, first]: [usize; 2],
    terms: &[Term],
) {
    let mut held = [[[0.0; LANES]; VECTORS]; ROWS];
    for (at, held) in held.iter_mut().enumerate() {
        held.as_flattened_mut()
            .copy_from_slice(&sums[(row + at) * width + first..][..LANES * VECTORS]);
    }
    for &(weight, elements, pitch) in terms {
        for (at, held) in held.iter_mut().enumerate() {
            let start = (row + at) * pitch + first;
            let vectors = elements[start..start + LANES * VECTORS]
                .as_chunks::<LANES>()
                .0;
            each_lane!(
                held[vector] = {
                    let (mut sum, elements) = (held[vector], vectors[vector]);
                    each_lane!(sum[lane] = elements[lane].mul_add(weight, sum[lane]));
                    sum
                }
            );
        }
    }
    for (at, held) in held.iter().enumerate() {
        sums[(row + at) * width + first..][..LANES * VECTORS].copy_from_slice(held.as_flattened());
    }
}
