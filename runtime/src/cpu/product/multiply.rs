//! The inner loop of a matrix product. One factor is read as vectors, and the other an element at a time.

use bytemuck::{Pod, bytes_of, cast_slice, cast_slice_mut, pod_read_unaligned};
use pulp::{Simd, WithSimd};

/// Lines whose sums are in registers together.
pub const LINES: usize = 6;
/// The most lanes of any vector.
pub const LANES: usize = 16;

pub trait Real: Pod + std::ops::Add<Output = Self> {
    type Vector<S: Simd>: Pod;
    fn splat<S: Simd>(self, simd: S) -> Self::Vector<S>;
    fn mul_add<S: Simd>(
        simd: S,
        a: Self::Vector<S>,
        b: Self::Vector<S>,
        c: Self::Vector<S>,
    ) -> Self::Vector<S>;
    fn plus<S: Simd>(simd: S, a: Self::Vector<S>, b: Self::Vector<S>) -> Self::Vector<S>;
    fn whole(self) -> i64;
}

macro_rules! real {
    ($real:ty, $vector:ident, $splat:ident, $mul_add:ident, $add:ident) => {
        impl Real for $real {
            type Vector<S: Simd> = S::$vector;

            #[inline(always)]
            fn splat<S: Simd>(self, simd: S) -> S::$vector {
                simd.$splat(self)
            }

            #[inline(always)]
            fn mul_add<S: Simd>(
                simd: S,
                a: S::$vector,
                b: S::$vector,
                c: S::$vector,
            ) -> S::$vector {
                simd.$mul_add(a, b, c)
            }

            #[inline(always)]
            fn plus<S: Simd>(simd: S, a: S::$vector, b: S::$vector) -> S::$vector {
                simd.$add(a, b)
            }

            #[inline(always)]
            fn whole(self) -> i64 {
                self as i64
            }
        }
    };
}
real!(f32, f32s, splat_f32s, mul_add_e_f32s, add_f32s);
real!(f64, f64s, splat_f64s, mul_add_e_f64s, add_f64s);

/// A block whose elements lie at `origin`, plus their line's offset, plus their term's.
#[derive(Clone, Copy)]
pub struct Scalars<'a> {
    pub bytes: &'a [u8],
    pub origin: isize,
    pub lines: &'a [isize],
    pub terms: &'a [isize],
}

/// The sum for each line and lane. Each takes its terms in order, whatever the width of a vector.
pub struct Multiplication<'a, F> {
    pub scalars: Scalars<'a>,
    /// So many lanes of each term, and the pitch of the terms, which is a multiple of [`LANES`].
    pub vectors: &'a [F],
    pub lanes: usize,
    pub pitch: usize,
    /// At the same pitch, with room for a multiple of [`LINES`].
    pub sums: &'a mut [F],
    /// Add to the sums so far.
    pub add: bool,
}

impl<F: Real> Multiplication<'_, F> {
    pub fn run(self) {
        let Scalars {
            bytes,
            origin,
            lines,
            terms,
        } = self.scalars;
        let least = |offsets: &[isize]| offsets.iter().copied().min().unwrap_or(0);
        let most = |offsets: &[isize]| offsets.iter().copied().max().unwrap_or(0);
        let len = cast_slice::<u8, F>(bytes).len() as isize;
        assert!(
            origin + least(lines) + least(terms) >= 0 && origin + most(lines) + most(terms) < len
        );
        assert!(
            self.lanes.next_multiple_of(LANES) <= self.pitch
                && terms.len() * self.pitch <= self.vectors.len()
        );
        pulp::Arch::new().dispatch(self);
    }

    /// The sums of [`LINES`] lines from `line`, in so many vectors from `lane`.
    #[inline(always)]
    fn tile<S: Simd, const VECTORS: usize>(&mut self, simd: S, line: usize, lane: usize) {
        let Scalars {
            bytes,
            origin,
            lines,
            terms,
        } = self.scalars;
        let (width, elements) = (width::<S, F>(), bytes.as_ptr().cast::<F>());
        let starts: [_; LINES] = std::array::from_fn(|at| {
            elements.wrapping_offset(origin + lines[(line + at).min(lines.len() - 1)])
        });
        let mut vectors = self.vectors.as_ptr().wrapping_add(lane);
        let mut sums = [[F::zeroed().splat(simd); VECTORS]; LINES];
        for &term in terms {
            // SAFETY: these vectors end within the pitch, and `run` asserted that every term has that.
            let factors = unsafe { vectors.cast::<[F::Vector<S>; VECTORS]>().read_unaligned() };
            let mut at = 0;
            while at < LINES {
                // SAFETY: `run` asserted that the memory is aligned, and holds every line's every term.
                let (scalar, mut vector) =
                    (unsafe { *starts[at].wrapping_offset(term) }.splat(simd), 0);
                while vector < VECTORS {
                    sums[at][vector] = F::mul_add(simd, scalar, factors[vector], sums[at][vector]);
                    vector += 1;
                }
                at += 1;
            }
            vectors = vectors.wrapping_add(self.pitch);
        }
        for (at, sums) in sums.into_iter().enumerate() {
            let held = &mut self.sums[(line + at) * self.pitch + lane..][..VECTORS * width];
            for (held, sum) in held.chunks_exact_mut(width).zip(sums) {
                let held: &mut [u8] = cast_slice_mut(held);
                let sum = if self.add {
                    F::plus(simd, pod_read_unaligned(held), sum)
                } else {
                    sum
                };
                held.copy_from_slice(bytes_of(&sum));
            }
        }
    }
}

const fn width<S: Simd, F: Real>() -> usize {
    size_of::<F::Vector<S>>() / size_of::<F>()
}

impl<F: Real> WithSimd for Multiplication<'_, F> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(mut self, simd: S) {
        let (width, most) = (width::<S, F>(), if S::REGISTER_COUNT >= 32 { 4 } else { 2 });
        for line in (0..self.scalars.lines.len()).step_by(LINES) {
            for lane in (0..self.lanes).step_by(most * width) {
                match (self.lanes - lane).div_ceil(width).min(most) {
                    1 => self.tile::<S, 1>(simd, line, lane),
                    2 => self.tile::<S, 2>(simd, line, lane),
                    3 => self.tile::<S, 3>(simd, line, lane),
                    _ => self.tile::<S, 4>(simd, line, lane),
                }
            }
        }
    }
}
