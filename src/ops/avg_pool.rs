//! Average pooling.

use super::windows::pool_count;
use crate::op;

/// The options of [`avg_pool1d()`].
#[op]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct AvgPool1d {
    /// The number of taps.
    pub kernel: usize,
    /// The step from one window to the next; the kernel's size unless it is set.
    pub stride: Option<usize>,
    /// The padding at both ends of each axis; at most half of the kernel.
    #[default(0)]
    pub pad: usize,
    /// Whether a last window may overhang the padded input.
    #[default(false)]
    pub ceil_mode: bool,
    /// Whether the padding counts in the divisor.
    #[default(true)]
    pub count_include_pad: bool,
}

/// The options of [`avg_pool2d()`]. Each pair is height, width.
#[op]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct AvgPool2d {
    /// The number of taps.
    pub kernel: [usize; 2],
    /// The step from one window to the next; the kernel's size unless it is set.
    pub stride: Option<[usize; 2]>,
    /// The padding at both ends of each axis; at most half of the kernel.
    #[default([0, 0])]
    pub pad: [usize; 2],
    /// Whether a last window may overhang the padded input.
    #[default(false)]
    pub ceil_mode: bool,
    /// Whether the padding counts in the divisor.
    #[default(true)]
    pub count_include_pad: bool,
}

/// The options of [`avg_pool3d()`]. Each triple is depth, height, width.
#[op]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct AvgPool3d {
    /// The number of taps.
    pub kernel: [usize; 3],
    /// The step from one window to the next; the kernel's size unless it is set.
    pub stride: Option<[usize; 3]>,
    /// The padding at both ends of each axis; at most half of the kernel.
    #[default([0, 0, 0])]
    pub pad: [usize; 3],
    /// Whether a last window may overhang the padded input.
    #[default(false)]
    pub ceil_mode: bool,
    /// Whether the padding counts in the divisor.
    #[default(true)]
    pub count_include_pad: bool,
}

/// How many taps of the window from `start` count in the divisor. Those past the padding never do.
#[op]
fn taps_counted(start: i64, kernel: i64, len: i64, pad: i64, count_include_pad: bool) -> i64 {
    let margin = if count_include_pad { pad } else { 0 };
    (start + kernel).min(len + margin) - start.max(-margin)
}

/// The mean of each window of `signal: [.., L]`; see [`avg_pool2d()`] for the rules.
///
/// ```
/// use opforge::ops::{AvgPool1d, avg_pool1d};
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let signal = Tensor::<f32>::from_slice(&cpu, &[1.0, 3.0, 8.0], &[3])?;
/// let out = avg_pool1d(&signal, AvgPool1d::new(2).ceil_mode(true))?;
/// assert_eq!(out.to_vec()?, [2.0, 8.0]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn avg_pool1d<T: Float>(signal: [T; [..B, L]], #[options] pool: AvgPool1d) -> [T; [..B, OL]] {
    let AvgPool1d {
        kernel,
        pad,
        ceil_mode,
        count_include_pad,
        ..
    } = pool;
    let stride = pool.stride.unwrap_or(kernel);
    let OL = pool_count(L, kernel, stride, pad, 1, ceil_mode);
    |..b, x| {
        let start = x * stride - pad;
        let total = sum(0..kernel, |k| signal.get([..b, start + k]).unwrap_or(0.0));
        total / taps_counted(start, kernel, L, pad, count_include_pad) as real
    }
}

/// The mean of each window of `img: [.., H, W]`, giving `[.., OH, OW]`.
///
/// `out[.., y, x] = Σ img[.., y·stride + i − pad, …] / count`, with zeros as padding. The count is
/// that of the taps within the padded image, or within the image itself without
/// `count_include_pad`.
///
/// ```
/// use opforge::ops::{AvgPool2d, avg_pool2d};
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let img = Tensor::<f32>::from_slice(&cpu, &[1.0, 2.0, 3.0, 6.0], &[2, 2])?;
/// let pool = AvgPool2d::new([2, 2]).pad([0, 1]).count_include_pad(false);
/// let out = avg_pool2d(&img, pool)?;
/// assert_eq!(out.to_vec()?, [2.0, 4.0]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn avg_pool2d<T: Float>(
    img: [T; [..B, H, W]],
    #[options] pool: AvgPool2d,
) -> [T; [..B, OH, OW]] {
    let AvgPool2d {
        kernel,
        pad,
        ceil_mode,
        count_include_pad,
        ..
    } = pool;
    let stride = pool.stride.unwrap_or(kernel);
    let count = |a, len| pool_count(len, kernel[a], stride[a], pad[a], 1, ceil_mode);
    let (OH, OW) = (count(0, H), count(1, W));
    let taps = |a, start, len| taps_counted(start, kernel[a], len, pad[a], count_include_pad);
    |..b, y, x| {
        let (top, left) = (y * stride[0] - pad[0], x * stride[1] - pad[1]);
        let total = sum(0..kernel[0], 0..kernel[1], |i, j| {
            img.get([..b, top + i, left + j]).unwrap_or(0.0)
        });
        total / (taps(0, top, H) * taps(1, left, W)) as real
    }
}

/// The mean of each window of `volume: [.., D, H, W]`; see [`avg_pool2d()`] for the rules.
///
/// As in PyTorch, the kernel must fit in the volume even without the padding.
///
/// ```
/// use opforge::ops::{AvgPool3d, avg_pool3d};
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let volume = Tensor::<f32>::from_slice(&cpu, &[1.0, 4.0, 3.0, 2.0], &[2, 1, 2])?;
/// let out = avg_pool3d(&volume, AvgPool3d::new([2, 1, 1]))?;
/// assert_eq!(out.to_vec()?, [2.0, 3.0]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn avg_pool3d<T: Float>(
    volume: [T; [..B, D, H, W]],
    #[options] pool: AvgPool3d,
) -> [T; [..B, OD, OH, OW]] {
    let AvgPool3d {
        kernel,
        pad,
        ceil_mode,
        count_include_pad,
        ..
    } = pool;
    assert!(
        kernel[0] <= D && kernel[1] <= H && kernel[2] <= W,
        "the kernel must fit in the volume without its padding"
    );
    let stride = pool.stride.unwrap_or(kernel);
    let count = |a, len| pool_count(len, kernel[a], stride[a], pad[a], 1, ceil_mode);
    let (OD, OH, OW) = (count(0, D), count(1, H), count(2, W));
    let start = |a, window| window * stride[a] - pad[a];
    let taps = |a, start, len| taps_counted(start, kernel[a], len, pad[a], count_include_pad);
    |..b, z, y, x| {
        let (front, top, left) = (start(0, z), start(1, y), start(2, x));
        let total = sum(0..kernel[0], 0..kernel[1], 0..kernel[2], |h, i, j| {
            volume
                .get([..b, front + h, top + i, left + j])
                .unwrap_or(0.0)
        });
        total / (taps(0, front, D) * taps(1, top, H) * taps(2, left, W)) as real
    }
}
