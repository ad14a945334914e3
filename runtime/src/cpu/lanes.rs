//! The inner loops: one operation applied to every lane of a tile.
//!
//! The loops index with `while`, which unlike iterators is also quick in a debug build.

use bytemuck::{Pod, bytes_of, cast_slice, cast_slice_mut};

/// The lanes of a register, as a kernel reads them.
#[derive(Clone, Copy)]
pub struct Operand<'a> {
    pub bytes: &'a [u8],
    /// Lanes from the start of one row to the start of the next.
    pub pitch: usize,
    /// Whether each row is one lane, which stands for all of its columns.
    pub uniform: bool,
}

/// One application of a kernel to `rows` rows of `width` lanes.
pub struct Call<'a> {
    pub out: &'a mut [u8],
    pub rows: usize,
    pub width: usize,
    pub operands: [Operand<'a>; 3],
}

pub type Kernel = Box<dyn Fn(&mut Call) + Send + Sync>;

/// Runs `body` compiled for the widest vectors that this CPU has.
#[inline(always)]
pub fn vectorized(body: impl FnOnce()) {
    // A debug build vectorises nothing, so more copies of each loop would only cost compile time.
    #[cfg(debug_assertions)]
    body();
    #[cfg(not(debug_assertions))]
    pulp::Arch::new().dispatch(body);
}

/// Sets each lane of `$out` to `$value`, in which `$at` is the lane's position.
macro_rules! each_lane {
    ($out:ident[$at:ident] = $value:expr) => {{
        let (mut $at, count) = (0, $out.len());
        while $at < count {
            $out[$at] = $value;
            $at += 1;
        }
    }};
}
pub(super) use each_lane;

/// `out = f(a)`, where `a` has the shape of `out`.
pub fn unary<A: Pod, R: Pod>(f: impl Fn(A) -> R + Copy + Send + Sync + 'static) -> Kernel {
    update(
        #[inline(always)]
        move |_, a| f(a),
    )
}

/// `out = f(out, a)`, where `a` has the shape of `out`.
pub fn update<A: Pod, R: Pod>(f: impl Fn(R, A) -> R + Copy + Send + Sync + 'static) -> Kernel {
    Box::new(move |call| {
        let out: &mut [R] = cast_slice_mut(call.out);
        let (width, pitch) = (call.width, call.operands[0].pitch);
        let a: &[A] = cast_slice(call.operands[0].bytes);
        vectorized(
            #[inline(always)]
            move || {
                for (row, out) in out.chunks_exact_mut(width).enumerate() {
                    let a = &a[row * pitch..][..out.len()];
                    each_lane!(out[at] = f(out[at], a[at]));
                }
            },
        );
    })
}

/// `out = f(a, b)`.
pub fn binary<A: Pod, R: Pod>(f: impl Fn(A, A) -> R + Copy + Send + Sync + 'static) -> Kernel {
    combine(
        #[inline(always)]
        move |_, a, b| f(a, b),
    )
}

/// `out = f(out, a, b)`, where at most one of `a` and `b` is uniform.
pub fn combine<A: Pod, R: Pod>(f: impl Fn(R, A, A) -> R + Copy + Send + Sync + 'static) -> Kernel {
    Box::new(move |call| {
        let (rows, width, [left, right, _]) = (call.rows, call.width, call.operands);
        let out: &mut [R] = cast_slice_mut(call.out);
        let (a, b): (&[A], &[A]) = (cast_slice(left.bytes), cast_slice(right.bytes));
        let is_per_row = |one: Operand, other: Operand| {
            one.uniform && one.pitch == 1 && !other.uniform && other.pitch == width
        };
        let per_row =
            (is_per_row(left, right).then_some(a)).or(is_per_row(right, left).then_some(b));
        vectorized(
            #[inline(always)]
            move || {
                let mut next = 0;
                while next < rows {
                    // Rows whose uniform operand is the same are one long row.
                    let row = next;
                    next += 1;
                    if let Some(lanes) = per_row {
                        while next < rows && bytes_of(&lanes[next]) == bytes_of(&lanes[row]) {
                            next += 1;
                        }
                    }
                    let out = &mut out[row * width..next * width];
                    let (a, b, width) =
                        (&a[row * left.pitch..], &b[row * right.pitch..], out.len());
                    if left.uniform {
                        let (a, b) = (a[0], &b[..width]);
                        each_lane!(out[at] = f(out[at], a, b[at]));
                    } else if right.uniform {
                        let (a, b) = (&a[..width], b[0]);
                        each_lane!(out[at] = f(out[at], a[at], b));
                    } else {
                        let (a, b) = (&a[..width], &b[..width]);
                        each_lane!(out[at] = f(out[at], a[at], b[at]));
                    }
                }
            },
        );
    })
}

/// `out = f(a, b, c)` a lane at a time, for operations that vectors would not speed up. Operands
/// that the call lacks repeat the first.
pub fn scalar<A: Pod, R: Pod>(f: impl Fn([A; 3]) -> R + Send + Sync + 'static) -> Kernel {
    Box::new(move |call| scalar_loop(call, &f))
}

fn scalar_loop<A: Pod, R: Pod>(call: &mut Call, f: &dyn Fn([A; 3]) -> R) {
    let out: &mut [R] = cast_slice_mut(call.out);
    for row in 0..call.rows {
        let [(a, a_step), (b, b_step), (c, c_step)] = call.operands.map(|operand| {
            let lanes: &[A] = &cast_slice(operand.bytes)[row * operand.pitch..];
            (lanes, usize::from(!operand.uniform))
        });
        let out = &mut out[row * call.width..][..call.width];
        each_lane!(out[at] = f([a[at * a_step], b[at * b_step], c[at * c_step]]));
    }
}

/// `out = a`, repeated along the axes that `a` lacks.
pub fn broadcast(size: usize) -> Kernel {
    match size {
        1 => Box::new(broadcast_lanes::<u8>),
        2 => Box::new(broadcast_lanes::<u16>),
        4 => Box::new(broadcast_lanes::<u32>),
        _ => Box::new(broadcast_lanes::<u64>),
    }
}

fn broadcast_lanes<T: Pod>(call: &mut Call) {
    let (width, from) = (call.width, call.operands[0]);
    let (out, lanes): (&mut [T], &[T]) = (cast_slice_mut(call.out), cast_slice(from.bytes));
    vectorized(
        #[inline(always)]
        move || {
            for (row, out) in out.chunks_exact_mut(width).enumerate() {
                repeat(out, &lanes[row * from.pitch..], from.uniform);
            }
        },
    );
}

#[inline(always)]
fn repeat<T: Pod>(out: &mut [T], lanes: &[T], uniform: bool) {
    if uniform {
        let lane = lanes[0];
        each_lane!(out[at] = lane);
    } else {
        out.copy_from_slice(&lanes[..out.len()]);
    }
}

/// `out = if a { b } else { c }`, on reals or integers of `size` bytes.
pub fn select(size: usize) -> Kernel {
    match size {
        4 => Box::new(select_lanes::<u32>),
        _ => Box::new(select_lanes::<u64>),
    }
}

fn select_lanes<T: Pod>(call: &mut Call) {
    let (rows, width, [condition, then, otherwise]) = (call.rows, call.width, call.operands);
    let out: &mut [T] = cast_slice_mut(call.out);
    let (a, b): (&[T], &[T]) = (cast_slice(then.bytes), cast_slice(otherwise.bytes));
    let pick = |holds: u8, a: T, b: T| std::hint::select_unpredictable(holds != 0, a, b);
    vectorized(
        #[inline(always)]
        move || {
            for row in 0..rows {
                let out = &mut out[row * width..][..width];
                let holds = &condition.bytes[row * condition.pitch..];
                let (a, b) = (&a[row * then.pitch..], &b[row * otherwise.pitch..]);
                if condition.uniform {
                    match holds[0] {
                        0 => repeat(out, b, otherwise.uniform),
                        _ => repeat(out, a, then.uniform),
                    }
                    continue;
                }
                let (holds, first_a, first_b) = (&holds[..width], a[0], b[0]);
                match (then.uniform, otherwise.uniform) {
                    (true, true) => each_lane!(out[at] = pick(holds[at], first_a, first_b)),
                    (true, false) => {
                        let b = &b[..width];
                        each_lane!(out[at] = pick(holds[at], first_a, b[at]));
                    }
                    (false, true) => {
                        let a = &a[..width];
                        each_lane!(out[at] = pick(holds[at], a[at], first_b));
                    }
                    (false, false) => {
                        let (a, b) = (&a[..width], &b[..width]);
                        each_lane!(out[at] = pick(holds[at], a[at], b[at]));
                    }
                }
            }
        },
    );
}

/// `out = if a { b } else { out }`, on lanes of `size` bytes.
pub fn overwrite(size: usize) -> Kernel {
    match size {
        1 => Box::new(overwrite_lanes::<u8>),
        4 => Box::new(overwrite_lanes::<u32>),
        _ => Box::new(overwrite_lanes::<u64>),
    }
}

fn overwrite_lanes<T: Pod>(call: &mut Call) {
    let (width, [condition, from, _]) = (call.width, call.operands);
    let (out, lanes): (&mut [T], &[T]) = (cast_slice_mut(call.out), cast_slice(from.bytes));
    let pick = |holds: u8, a: T, b: T| std::hint::select_unpredictable(holds != 0, a, b);
    vectorized(
        #[inline(always)]
        move || {
            for (row, out) in out.chunks_exact_mut(width).enumerate() {
                let (holds, lanes) = (
                    &condition.bytes[row * condition.pitch..],
                    &lanes[row * from.pitch..],
                );
                if condition.uniform {
                    if holds[0] != 0 {
                        repeat(out, lanes, from.uniform);
                    }
                } else if from.uniform {
                    let (holds, lane) = (&holds[..out.len()], lanes[0]);
                    each_lane!(out[at] = pick(holds[at], lane, out[at]));
                } else {
                    let (holds, lanes) = (&holds[..out.len()], &lanes[..out.len()]);
                    each_lane!(out[at] = pick(holds[at], lanes[at], out[at]));
                }
            }
        },
    );
}

/// `out = f(out, row of a)`, where `out` has one lane for each row.
pub fn fold<A: Pod, R: Pod>(f: impl Fn(R, &[A]) -> R + Copy + Send + Sync + 'static) -> Kernel {
    Box::new(move |call| {
        let (width, pitch) = (call.width, call.operands[0].pitch);
        let (out, a): (&mut [R], &[A]) =
            (cast_slice_mut(call.out), cast_slice(call.operands[0].bytes));
        vectorized(
            #[inline(always)]
            move || each_lane!(out[row] = f(out[row], &a[row * pitch..][..width])),
        );
    })
}

/// Gives `finish` each row's lane of `out`, and what [`interleaved`] makes of its `a` and `b`, of which neither
/// is uniform. It takes several rows at a time, as memory serves several streams faster than one.
pub fn fold_together<A: Pod + Send + Sync, R: Pod>(
    identity: A,
    step: impl Fn(A, A, A) -> A + Copy + Send + Sync + 'static,
    combine: impl Fn(A, A) -> A + Copy + Send + Sync + 'static,
    finish: impl Fn(R, A) -> R + Copy + Send + Sync + 'static,
) -> Kernel {
    const ROWS: usize = 4;
    Box::new(move |call| {
        let (width, [left, right, _]) = (call.width, call.operands);
        let out: &mut [R] = cast_slice_mut(call.out);
        let (a, b): (&[A], &[A]) = (cast_slice(left.bytes), cast_slice(right.bytes));
        let (apart, pair) = (out.len() / ROWS, |row: usize| {
            [
                &a[row * left.pitch..][..width],
                &b[row * right.pitch..][..width],
            ]
        });
        vectorized(
            #[inline(always)]
            move || {
                for row in 0..apart {
                    let pairs = [
                        pair(row),
                        pair(row + apart),
                        pair(row + 2 * apart),
                        pair(row + 3 * apart),
                    ];
                    for (at, found) in interleaved::<A, ROWS>(pairs, identity, step, combine)
                        .into_iter()
                        .enumerate()
                    {
                        out[row + at * apart] = finish(out[row + at * apart], found);
                    }
                }
                for (row, out) in out.iter_mut().enumerate().skip(ROWS * apart) {
                    *out = finish(*out, interleaved([pair(row)], identity, step, combine)[0]);
                }
            },
        );
    })
}

/// Takes each row's pairs of lanes into chains by `step`, and combines those by `f`, in an order that
/// depends on the number of lanes alone, whatever the vector width.
#[inline(always)]
pub fn interleaved<T: Copy, const ROWS: usize>(
    rows: [[&[T]; 2]; ROWS],
    identity: T,
    step: impl Fn(T, T, T) -> T,
    f: impl Fn(T, T) -> T,
) -> [T; ROWS] {
    // The compiler unrolls loops of up to 16 lanes, and so keeps those in registers.
    let (mut low, mut high, width) = (
        [[identity; 16]; ROWS],
        [[identity; 16]; ROWS],
        rows[0][0].len(),
    );
    let take = std::convert::identity(
        #[inline(always)]
        |mut chains: [T; 16], [a, b]: [&[T]; 2], first: usize| {
            let (a, b) = (&a[first..first + 16], &b[first..first + 16]);
            each_lane!(chains[at] = step(chains[at], a[at], b[at]));
            chains
        },
    );
    let mut first = 0;
    while first + 32 <= width {
        each_lane!(low[row] = take(low[row], rows[row], first));
        each_lane!(high[row] = take(high[row], rows[row], first + 16));
        first += 32;
    }
    if first + 16 <= width {
        each_lane!(low[row] = take(low[row], rows[row], first));
        first += 16;
    }
    let mut totals = [identity; ROWS];
    each_lane!(
        totals[row] = {
            let (mut wide, mut narrow, mut four) = (low[row], [identity; 8], [identity; 4]);
            each_lane!(wide[at] = f(wide[at], high[row][at]));
            each_lane!(narrow[at] = f(wide[at], wide[at + 8]));
            let ((eight_a, a), (eight_b, b)) = (
                rows[row][0][first..].as_chunks::<8>(),
                rows[row][1][first..].as_chunks::<8>(),
            );
            if let ([a], [b]) = (eight_a, eight_b) {
                each_lane!(narrow[at] = step(narrow[at], a[at], b[at]));
            }
            each_lane!(four[at] = f(narrow[at], narrow[at + 4]));
            let mut total = f(f(four[0], four[2]), f(four[1], four[3]));
            for (&a, &b) in a.iter().zip(b) {
                total = step(total, a, b);
            }
            total
        }
    );
    totals
}
