//! Ops that move elements without changing them.

use crate::op;

/// What [`pad2d()`] puts around an image.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PadMode {
    /// One value.
    Constant,
    /// The mirror image, without repeating the edge. It must be narrower than the image.
    Reflect,
    /// The nearest pixel of the edge.
    Replicate,
    /// The other side of the image. It may be as wide as the image.
    Circular,
}

/// The options of [`pad2d()`]. A negative amount crops.
#[op]
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Pad2d {
    /// The rows to add above and below.
    #[default([0, 0])]
    pub rows: [i64; 2],
    /// The columns to add left and right.
    #[default([0, 0])]
    pub cols: [i64; 2],
    /// What fills them.
    #[default(PadMode::Constant)]
    pub mode: PadMode,
    /// The value for [`PadMode::Constant`].
    #[default(0.0)]
    pub value: f64,
}

/// The options of [`roll()`].
#[op]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Roll {
    /// How many places the elements move toward the end; any amount, of either sign.
    pub shift: i64,
    /// The axis that they move along.
    #[default(-1)]
    pub axis: i64,
}

/// The length of an axis with its padding.
#[op]
fn padded_len(len: i64, pad: [i64; 2], mode: PadMode) -> i64 {
    let (widest, kept) = (pad[0].max(pad[1]), len + pad[0].min(0) + pad[1].min(0));
    let padded = pad[0] + len + pad[1];
    match mode {
        PadMode::Constant => {
            assert!(kept >= 0, "the cropping must not exceed the image");
            padded
        }
        PadMode::Reflect => {
            assert!(widest < len, "the padding must be narrower than the image");
            assert!(len > 0, "the image must not be empty");
            padded
        }
        PadMode::Replicate => {
            assert!(len > 0, "the image must not be empty");
            padded
        }
        PadMode::Circular => {
            assert!(
                widest.max(0) <= kept,
                "the padding must not wrap more than once"
            );
            padded
        }
    }
}

/// The pixel that place `i` of a padded axis copies; outside `0..len` for a constant.
#[op]
fn padded_source(i: i64, len: i64, pad: [i64; 2], mode: PadMode) -> i64 {
    let at = i - pad[0];
    match mode {
        PadMode::Constant => at,
        PadMode::Reflect => len - 1 - (len - 1 - at.abs()).abs(),
        PadMode::Replicate => at.clamp(0, len - 1),
        PadMode::Circular => {
            let first = (-pad[0]).max(0);
            first + (at - first) % (len - first + pad[1].min(0))
        }
    }
}

/// Extends or crops `img: [.., H, W]` on all four sides: `out[.., y, x] = img[.., y − above, x − left]`,
/// and outside the image what the [`PadMode`] says.
///
/// Circular padding wraps what the cropping leaves; the other modes see the whole image.
///
/// ```
/// use opforge::ops::{Pad2d, PadMode, pad2d};
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let img = Tensor::<f32>::from_slice(&cpu, &[1.0, 2.0, 3.0], &[1, 3])?;
/// let out = pad2d(&img, Pad2d::new().cols([2, 1]).mode(PadMode::Reflect))?;
/// assert_eq!(out.to_vec()?, [3.0, 2.0, 1.0, 2.0, 3.0, 2.0]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn pad2d<T: Float>(img: [T; [..B, H, W]], #[options] options: Pad2d) -> [T; [..B, OH, OW]] {
    let Pad2d {
        rows,
        cols,
        mode,
        value,
    } = options;
    let (OH, OW) = (padded_len(H, rows, mode), padded_len(W, cols, mode));
    assert!(
        OH > 0 || OW > 0 || mode == PadMode::Constant || mode == PadMode::Circular,
        "the cropping must leave some rows or some columns"
    );
    |..b, y, x| {
        let (row, col) = (
            padded_source(y, H, rows, mode),
            padded_source(x, W, cols, mode),
        );
        if mode == PadMode::Constant {
            img.get([..b, row, col]).unwrap_or(value)
        } else {
            img[[..b, row, col]]
        }
    }
}

/// Spreads each run of `r²` channels of `img: [.., C·r², H, W]` over a block of pixels, giving
/// `[.., C, H·r, W·r]`.
///
/// `out[.., c, y·r + i, x·r + j] = img[.., (c·r + i)·r + j, y, x]`. The channels must fill whole
/// blocks.
///
/// ```
/// use opforge::ops::pixel_shuffle;
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let values = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0];
/// let img = Tensor::<f32>::from_slice(&cpu, &values, &[4, 1, 2])?;
/// let out = pixel_shuffle(&img, 2)?;
/// assert_eq!(out.to_vec()?, [1.0, 3.0, 2.0, 4.0, 5.0, 7.0, 6.0, 8.0]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn pixel_shuffle<E: Element>(
    img: [E; [..B, (C, r, r), H, W]],
    r: usize,
) -> [E; [..B, C, H * r, W * r]] {
    |..b, c, (y, i): (H, r), (x, j): (W, r)| img[[..b, (c, i, j), y, x]]
}

/// The inverse of [`pixel_shuffle()`]: turns `img: [.., C, H·r, W·r]` into `[.., C·r², H, W]`.
///
/// `r` must divide the height and the width.
///
/// ```
/// use opforge::ops::pixel_unshuffle;
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let values = [1.0, 3.0, 2.0, 4.0, 5.0, 7.0, 6.0, 8.0];
/// let img = Tensor::<f32>::from_slice(&cpu, &values, &[1, 2, 4])?;
/// let out = pixel_unshuffle(&img, 2)?;
/// assert_eq!(out.to_vec()?, [1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn pixel_unshuffle<E: Element>(
    img: [E; [..B, C, (H, r), (W, r)]],
    r: usize,
) -> [E; [..B, C * r * r, H, W]] {
    |..b, (c, i, j): (C, r, r), y, x| img[[..b, c, (y, i), (x, j)]]
}

/// Deals out the channels of `x: [N, groups·K, ..]` from each group in turn.
///
/// `out[n, k·groups + g, ..] = x[n, g·K + k, ..]`. `groups` must divide the channels.
///
/// ```
/// use opforge::ops::channel_shuffle;
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let x = Tensor::<f32>::from_slice(&cpu, &[1.0, 2.0, 3.0, 4.0], &[1, 4, 1])?;
/// let out = channel_shuffle(&x, 2)?;
/// assert_eq!(out.to_vec()?, [1.0, 3.0, 2.0, 4.0]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn channel_shuffle<E: Element>(
    x: [E; [N, (groups, K), ..S]],
    groups: usize,
) -> [E; [N, K * groups, ..S]] {
    |n, (k, g): (K, groups), ..s| x[[n, (g, k), ..s]]
}

/// Rotates one axis of `x`, of length `L`: `out[.., i, ..] = x[.., (i − shift) mod L, ..]`.
///
/// To roll several axes, chain the calls inside an op of your own, where they fuse.
///
/// ```
/// use opforge::ops::{Roll, roll};
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let x = Tensor::<f32>::from_slice(&cpu, &[1.0, 2.0, 3.0, 4.0], &[4])?;
/// let out = roll(&x, Roll::new(1).axis(0))?;
/// assert_eq!(out.to_vec()?, [4.0, 1.0, 2.0, 3.0]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn roll<E: Element>(
    x: [E; [..A[options.axis], L, ..B]],
    #[options] options: Roll,
) -> [E; [..A, L, ..B]] {
    |..a, i, ..b| x[[..a, (i - options.shift % L) % L, ..b]]
}

/// Reverses one axis of `x`, of length `L`: `out[.., i, ..] = x[.., L − 1 − i, ..]`.
///
/// To flip several axes, chain the calls inside an op of your own, where they fuse.
///
/// ```
/// use opforge::ops::flip;
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let x = Tensor::<f32>::from_slice(&cpu, &[1.0, 2.0, 3.0, 4.0], &[2, 2])?;
/// let out = flip(&x, -1)?;
/// assert_eq!(out.to_vec()?, [2.0, 1.0, 4.0, 3.0]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn flip<E: Element>(x: [E; [..A[axis], L, ..B]], axis: i64) -> [E; [..A, L, ..B]] {
    |..a, i, ..b| x[[..a, L - 1 - i, ..b]]
}
