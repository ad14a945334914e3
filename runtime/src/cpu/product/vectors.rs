//! The inner loops that decode packed weights, a few rows at a time.

use bytemuck::{cast_slice, cast_slice_mut, pod_read_unaligned};
use pulp::{Simd, WithSimd};

use super::format::{Bits, CODES, LANES, Piece};

/// Rows that are decoded together, each with sums of its own.
pub const ROWS: usize = 4;
/// The most vectors that take their dot products with one pass.
pub const VECTORS: usize = 4;

/// Some rows of a packed factor.
pub struct Rows<'a> {
    pub pieces: &'a [Piece],
    pub blocks: usize,
    /// For each source, the bytes from the start of each row on, and the stride of its blocks.
    pub sources: &'a [([&'a [u8]; ROWS], usize)],
    /// By number, row and block, with these strides for the first two.
    pub numbers: &'a [f32],
    pub strides: [usize; 2],
    pub table: Option<&'a [f32; CODES]>,
}

/// What becomes of the weights. Rows of terms lie a `pitch` apart.
pub enum Use<'a> {
    Store {
        panel: &'a mut [f32],
        pitch: usize,
    },
    /// The dot products with one vector, or with [`VECTORS`], by vector and then by row.
    Dot {
        vectors: [&'a [f32]; VECTORS],
        count: usize,
        sums: &'a mut [[f32; ROWS]; VECTORS],
    },
}

impl Rows<'_> {
    pub fn decode(&self, to: Use) {
        pulp::Arch::new().dispatch(Job(self, to));
    }

    #[inline(always)]
    fn dot<S: Simd, const COUNT: usize>(
        &self,
        simd: S,
        vectors: [&[f32]; VECTORS],
        to: &mut [[f32; ROWS]; VECTORS],
    ) {
        let terms = self.blocks * self.pieces.len() * LANES;
        let vectors: [&[f32]; COUNT] = std::array::from_fn(|at| &vectors[at][..terms]);
        let mut sums = [[simd.splat_f32s(0.0); ROWS]; COUNT];
        self.each_vector(
            simd,
            #[inline(always)]
            |term, weights| {
                for at in 0..COUNT {
                    // SAFETY: `each_vector` gives the first term of a vector that lies within `terms`.
                    let x = unsafe { vectors[at].get_unchecked(term..term + width::<S>()) };
                    let x = pod_read_unaligned(cast_slice(x));
                    for row in 0..ROWS {
                        sums[at][row] = simd.mul_add_f32s(weights[row], x, sums[at][row]);
                    }
                }
            },
        );
        for at in 0..COUNT {
            for row in 0..ROWS {
                to[at][row] = simd.reduce_sum_f32s(sums[at][row]);
            }
        }
    }

    /// Gives `take` each vector of terms: its first, and its weights in each row.
    #[inline(always)]
    fn each_vector<S: Simd>(&self, simd: S, mut take: impl FnMut(usize, [S::f32s; ROWS])) {
        for (number, piece) in self.pieces.iter().enumerate() {
            for lane in (0..LANES).step_by(width::<S>()) {
                let place = [number * LANES + lane, lane];
                match (self.table, piece.bits.len()) {
                    (Some(_), _) => self.along_blocks::<S, 0>(simd, piece, place, &mut take),
                    (None, 1) => self.along_blocks::<S, 1>(simd, piece, place, &mut take),
                    (None, _) => self.along_blocks::<S, 2>(simd, piece, place, &mut take),
                }
            }
        }
    }

    /// One vector of each block. Its codes are the sum of so many `FIELDS`, or with none are looked up.
    #[inline(always)]
    fn along_blocks<S: Simd, const FIELDS: usize>(
        &self,
        simd: S,
        piece: &Piece,
        [first, lane]: [usize; 2],
        take: &mut impl FnMut(usize, [S::f32s; ROWS]),
    ) {
        let (blocks, [per_number, per_row]) = (self.blocks, self.strides);
        let low = Field::new(simd, self, piece.bits[0], lane);
        let high = Field::new(simd, self, piece.bits[piece.bits.len() - 1], lane);
        let of_rows = |at: usize| {
            &self.numbers[piece.numbers[at] * per_number..][..(ROWS - 1) * per_row + blocks]
        };
        let numbers = [of_rows(0), of_rows(1), of_rows(2)];
        for block in 0..blocks {
            let mut weights = [simd.splat_f32s(0.0); ROWS];
            for (row, weights) in weights.iter_mut().enumerate() {
                // SAFETY: the slices were cut to so many rows and blocks just above, and in `Field::new`.
                let (scale, zero, offset, bytes) = unsafe {
                    let at = row * per_row + block;
                    let bytes = [low.bytes(row, block), high.bytes(row, block)];
                    (
                        *numbers[0].get_unchecked(at),
                        *numbers[1].get_unchecked(at),
                        *numbers[2].get_unchecked(at),
                        bytes,
                    )
                };
                let meanings = match FIELDS {
                    0 => self.looked_up::<S>(&piece.bits, bytes),
                    _ => simd.add_f32s(low.biased(simd, bytes[0]), simd.splat_f32s(zero)),
                };
                let meanings = match FIELDS {
                    2 => simd.add_f32s(
                        meanings,
                        simd.sub_f32s(high.biased(simd, bytes[1]), high.bias),
                    ),
                    _ => meanings,
                };
                *weights =
                    simd.mul_add_f32s(meanings, simd.splat_f32s(scale), simd.splat_f32s(offset));
            }
            take(first + block * self.pieces.len() * LANES, weights);
        }
    }

    #[inline(always)]
    fn looked_up<S: Simd>(&self, fields: &[Bits], bytes: [&[u8]; 2]) -> S::f32s {
        let (mut codes, mut meanings) = ([0_u8; LANES], [0.0; LANES]);
        for (bits, bytes) in fields.iter().zip(bytes) {
            for (code, &byte) in codes.iter_mut().zip(bytes) {
                *code |= (byte >> bits.shift & bits.mask as u8 ^ bits.flip as u8) << bits.weight;
            }
        }
        for lane in 0..width::<S>() {
            meanings[lane] = self
                .table
                .map_or(0.0, |table| table[usize::from(codes[lane])]);
        }
        pod_read_unaligned(cast_slice(&meanings[..width::<S>()]))
    }
}

const fn width<S: Simd>() -> usize {
    size_of::<S::f32s>() / size_of::<f32>()
}

/// Some bits of one vector of bytes in each block.
struct Field<'a, S: Simd> {
    rows: [&'a [u8]; ROWS],
    stride: usize,
    mask: S::u32s,
    exponent: S::u32s,
    bias: S::f32s,
}

impl<'a, S: Simd> Field<'a, S> {
    #[inline(always)]
    fn new(simd: S, of: &Rows<'a>, bits: Bits, lane: usize) -> Self {
        let (mut rows, stride) = of.sources[bits.source];
        for row in &mut rows {
            *row = &row[bits.first + lane..][..(of.blocks - 1) * stride + width::<S>()];
        }
        Field {
            rows,
            stride,
            mask: simd.splat_u32s(bits.mask << bits.shift),
            exponent: simd.splat_u32s(bits.bias().to_bits() | bits.flip << bits.shift),
            bias: simd.splat_f32s(bits.bias()),
        }
    }

    /// # Safety
    /// The block must be one of those that the field was made for.
    #[inline(always)]
    unsafe fn bytes(&self, row: usize, block: usize) -> &[u8] {
        let first = block * self.stride;
        // SAFETY: each row reaches to the end of the last block's vector.
        unsafe { self.rows[row].get_unchecked(first..first + width::<S>()) }
    }

    /// The fields as floats, each [`Bits::bias`] too large.
    #[inline(always)]
    fn biased(&self, simd: S, bytes: &[u8]) -> S::f32s {
        let mut words = [0_u32; LANES];
        for (word, &byte) in words.iter_mut().zip(bytes) {
            *word = byte.into();
        }
        let words = pod_read_unaligned(cast_slice(&words[..width::<S>()]));
        simd.transmute_f32s_u32s(simd.xor_u32s(simd.and_u32s(words, self.mask), self.exponent))
    }
}

struct Job<'a>(&'a Rows<'a>, Use<'a>);

impl WithSimd for Job<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        match self.1 {
            Use::Dot {
                vectors,
                count: 1,
                sums,
            } => self.0.dot::<S, 1>(simd, vectors, sums),
            Use::Dot { vectors, sums, .. } => self.0.dot::<S, VECTORS>(simd, vectors, sums),
            Use::Store { panel, pitch } => self.0.each_vector(
                simd,
                #[inline(always)]
                |term, weights| {
                    for (row, weights) in weights.iter().enumerate() {
                        let to = &mut panel[row * pitch + term..][..width::<S>()];
                        cast_slice_mut(to).copy_from_slice(bytemuck::bytes_of(weights));
                    }
                },
            ),
        }
    }
}
