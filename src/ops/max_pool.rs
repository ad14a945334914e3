//! Max pooling, and its partial inverse.

use super::windows::{kernel_span, pool_count};
use crate::op;

/// The options of [`max_pool1d()`].
#[op]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MaxPool1d {
    /// The number of taps.
    pub kernel: usize,
    /// The step from one window to the next; the kernel's size unless it is set.
    pub stride: Option<usize>,
    /// The padding at both ends of each axis; at most half of the kernel.
    #[default(0)]
    pub pad: usize,
    /// The step from one tap to the next.
    #[default(1)]
    pub dilation: usize,
    /// Whether a last window may overhang the padded input.
    #[default(false)]
    pub ceil_mode: bool,
}

/// The options of [`max_pool2d()`]. Each pair is height, width.
#[op]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MaxPool2d {
    /// The number of taps.
    pub kernel: [usize; 2],
    /// The step from one window to the next; the kernel's size unless it is set.
    pub stride: Option<[usize; 2]>,
    /// The padding at both ends of each axis; at most half of the kernel.
    #[default([0, 0])]
    pub pad: [usize; 2],
    /// The step from one tap to the next.
    #[default([1, 1])]
    pub dilation: [usize; 2],
    /// Whether a last window may overhang the padded input.
    #[default(false)]
    pub ceil_mode: bool,
}

/// The options of [`max_pool3d()`]. Each triple is depth, height, width.
#[op]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MaxPool3d {
    /// The number of taps.
    pub kernel: [usize; 3],
    /// The step from one window to the next; the kernel's size unless it is set.
    pub stride: Option<[usize; 3]>,
    /// The padding at both ends of each axis; at most half of the kernel.
    #[default([0, 0, 0])]
    pub pad: [usize; 3],
    /// The step from one tap to the next.
    #[default([1, 1, 1])]
    pub dilation: [usize; 3],
    /// Whether a last window may overhang the padded input.
    #[default(false)]
    pub ceil_mode: bool,
}

/// Where a winning `tap` lies on its axis. Padding wins only a window that is all minus infinity,
/// and then yields to the first tap inside.
#[op]
fn winner(window: i64, tap: i64, stride: i64, pad: i64, dilation: i64) -> i64 {
    let start = window * stride - pad;
    start + tap.max((-start).div_ceil(dilation)) * dilation
}

/// The largest value in each window of `signal: [.., L]`; see [`max_pool2d()`] for the rules.
///
/// ```
/// use opforge::ops::{MaxPool1d, max_pool1d};
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let signal = Tensor::<f32>::from_slice(&cpu, &[1.0, 3.0, 2.0, 0.0, 4.0], &[5])?;
/// let out = max_pool1d(&signal, MaxPool1d::new(2).ceil_mode(true))?;
/// assert_eq!(out.to_vec()?, [3.0, 2.0, 4.0]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn max_pool1d<T: Float>(signal: [T; [..B, L]], #[options] pool: MaxPool1d) -> [T; [..B, OL]] {
    let MaxPool1d {
        kernel,
        pad,
        dilation,
        ceil_mode,
        ..
    } = pool;
    let stride = pool.stride.unwrap_or(kernel);
    let OL = pool_count(L, kernel, stride, pad, dilation, ceil_mode);
    |..b, x| {
        max(0..kernel, |k| {
            signal
                .get([..b, x * stride + k * dilation - pad])
                .unwrap_or(NEG_INFINITY)
        })
    }
}

/// [`max_pool1d()`], and the place of each value along the axis.
///
/// ```
/// use opforge::ops::{MaxPool1d, max_pool1d_with_indices};
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let signal = Tensor::<f32>::from_slice(&cpu, &[1.0, 3.0, 2.0, 2.0], &[4])?;
/// let (out, indices) = max_pool1d_with_indices(&signal, MaxPool1d::new(2))?;
/// assert_eq!(out.to_vec()?, [3.0, 2.0]);
/// assert_eq!(indices.to_vec()?, [1, 2]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn max_pool1d_with_indices<T: Float>(
    signal: [T; [..B, L]],
    #[options] pool: MaxPool1d,
) -> ([T; [..B, OL]], [i64; [..B, OL]]) {
    let values: [T; [..B, OL]] = max_pool1d(signal, pool);
    let MaxPool1d {
        kernel,
        pad,
        dilation,
        ..
    } = pool;
    let stride = pool.stride.unwrap_or(kernel);
    (values, |..b, x| {
        let tap = argmax(0..kernel, |k| {
            signal
                .get([..b, x * stride + k * dilation - pad])
                .unwrap_or(NEG_INFINITY)
        });
        winner(x, tap, stride, pad, dilation)
    })
}

/// The largest value in each window of `img: [.., H, W]`, giving `[.., OH, OW]`.
///
/// `out[.., y, x] = max img[.., y·stride + i·dilation − pad, …]`, with minus infinity as padding.
/// The first of equal values takes the whole gradient. NaN propagates; of several NaNs the first
/// wins, where in PyTorch the last does. A padded window that is all minus infinity may pass no
/// gradient.
///
/// ```
/// use opforge::ops::{MaxPool2d, max_pool2d};
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let img = Tensor::<f32>::from_slice(&cpu, &[1.0, 5.0, 2.0, 4.0, 3.0, 6.0], &[2, 3])?;
/// let out = max_pool2d(&img, MaxPool2d::new([2, 2]).stride([1, 1]))?;
/// assert_eq!(out.to_vec()?, [5.0, 6.0]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn max_pool2d<T: Float>(
    img: [T; [..B, H, W]],
    #[options] pool: MaxPool2d,
) -> [T; [..B, OH, OW]] {
    let MaxPool2d {
        kernel,
        pad,
        dilation,
        ceil_mode,
        ..
    } = pool;
    let stride = pool.stride.unwrap_or(kernel);
    let count = |a, len| pool_count(len, kernel[a], stride[a], pad[a], dilation[a], ceil_mode);
    let (OH, OW) = (count(0, H), count(1, W));
    let source = |a, window, tap| window * stride[a] + tap * dilation[a] - pad[a];
    |..b, y, x| {
        max(0..kernel[0], 0..kernel[1], |i, j| {
            img.get([..b, source(0, y, i), source(1, x, j)])
                .unwrap_or(NEG_INFINITY)
        })
    }
}

/// [`max_pool2d()`], and the place `row·W + column` of each value.
///
/// ```
/// use opforge::ops::{MaxPool2d, max_pool2d_with_indices};
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let img = Tensor::<f32>::from_slice(&cpu, &[1.0, 2.0, 7.0, 3.0], &[2, 2])?;
/// let (out, indices) = max_pool2d_with_indices(&img, MaxPool2d::new([2, 2]))?;
/// assert_eq!(out.to_vec()?, [7.0]);
/// assert_eq!(indices.to_vec()?, [2]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn max_pool2d_with_indices<T: Float>(
    img: [T; [..B, H, W]],
    #[options] pool: MaxPool2d,
) -> ([T; [..B, OH, OW]], [i64; [..B, OH, OW]]) {
    let values: [T; [..B, OH, OW]] = max_pool2d(img, pool);
    let MaxPool2d {
        kernel,
        pad,
        dilation,
        ..
    } = pool;
    let stride = pool.stride.unwrap_or(kernel);
    let source = |a, window, tap| window * stride[a] + tap * dilation[a] - pad[a];
    let place = |a, window, tap| winner(window, tap, stride[a], pad[a], dilation[a]);
    (values, |..b, y, x| {
        let tap = argmax(0..kernel[0], 0..kernel[1], |i, j| {
            img.get([..b, source(0, y, i), source(1, x, j)])
                .unwrap_or(NEG_INFINITY)
        });
        let (i, j) = split(tap, [_, kernel[1]]);
        place(0, y, i) * W + place(1, x, j)
    })
}

/// The largest value in each window of `volume: [.., D, H, W]`; see [`max_pool2d()`] for the rules.
///
/// ```
/// use opforge::ops::{MaxPool3d, max_pool3d};
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let volume = Tensor::<f32>::from_slice(&cpu, &[1.0, 4.0, 3.0, 2.0], &[2, 1, 2])?;
/// let out = max_pool3d(&volume, MaxPool3d::new([2, 1, 1]))?;
/// assert_eq!(out.to_vec()?, [3.0, 4.0]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn max_pool3d<T: Float>(
    volume: [T; [..B, D, H, W]],
    #[options] pool: MaxPool3d,
) -> [T; [..B, OD, OH, OW]] {
    let MaxPool3d {
        kernel,
        pad,
        dilation,
        ceil_mode,
        ..
    } = pool;
    let stride = pool.stride.unwrap_or(kernel);
    let count = |a, len| pool_count(len, kernel[a], stride[a], pad[a], dilation[a], ceil_mode);
    let (OD, OH, OW) = (count(0, D), count(1, H), count(2, W));
    let source = |a, window, tap| window * stride[a] + tap * dilation[a] - pad[a];
    |..b, z, y, x| {
        max(0..kernel[0], 0..kernel[1], 0..kernel[2], |h, i, j| {
            let (plane, row, col) = (source(0, z, h), source(1, y, i), source(2, x, j));
            volume.get([..b, plane, row, col]).unwrap_or(NEG_INFINITY)
        })
    }
}

/// [`max_pool3d()`], and the place `(plane·H + row)·W + column` of each value.
///
/// ```
/// use opforge::ops::{MaxPool3d, max_pool3d_with_indices};
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let volume = Tensor::<f32>::from_slice(&cpu, &[1.0, 4.0, 3.0, 2.0], &[2, 1, 2])?;
/// let (out, indices) = max_pool3d_with_indices(&volume, MaxPool3d::new([2, 1, 1]))?;
/// assert_eq!(out.to_vec()?, [3.0, 4.0]);
/// assert_eq!(indices.to_vec()?, [2, 1]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn max_pool3d_with_indices<T: Float>(
    volume: [T; [..B, D, H, W]],
    #[options] pool: MaxPool3d,
) -> ([T; [..B, OD, OH, OW]], [i64; [..B, OD, OH, OW]]) {
    let values: [T; [..B, OD, OH, OW]] = max_pool3d(volume, pool);
    let MaxPool3d {
        kernel,
        pad,
        dilation,
        ..
    } = pool;
    let stride = pool.stride.unwrap_or(kernel);
    let source = |a, window, tap| window * stride[a] + tap * dilation[a] - pad[a];
    let place = |a, window, tap| winner(window, tap, stride[a], pad[a], dilation[a]);
    (values, |..b, z, y, x| {
        let tap = argmax(0..kernel[0], 0..kernel[1], 0..kernel[2], |h, i, j| {
            let (plane, row, col) = (source(0, z, h), source(1, y, i), source(2, x, j));
            volume.get([..b, plane, row, col]).unwrap_or(NEG_INFINITY)
        });
        let (h, i, j) = split(tap, [_, kernel[1], kernel[2]]);
        (place(0, z, h) * H + place(1, y, i)) * W + place(2, x, j)
    })
}

/// Puts the `values: [.., OH, OW]` of [`max_pool2d_with_indices()`] back at their `indices`, in
/// zeros of `[.., H, W]`, where `size` is `[H, W]` and `pool` is what the pooling took.
///
/// Unlike in PyTorch, an index outside its own window is a fault, and values that share an index
/// are averaged. Pooling gives those equal values, so only the gradient differs: they share it,
/// where PyTorch gives all of it to each.
///
/// ```
/// use opforge::ops::{MaxPool2d, max_unpool2d};
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let values = Tensor::<f32>::from_slice(&cpu, &[7.0], &[1, 1])?;
/// let indices = Tensor::<i64>::from_slice(&cpu, &[2], &[1, 1])?;
/// let out = max_unpool2d(&values, &indices, [2, 2], MaxPool2d::new([2, 2]))?;
/// assert_eq!(out.to_vec()?, [0.0, 0.0, 7.0, 0.0]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn max_unpool2d<T: Float, I: Int>(
    values: [T; [..B, OH, OW]],
    indices: [I; [..B, OH, OW]],
    size: [usize; 2],
    #[options] pool: MaxPool2d,
) -> [T; [..B, H, W]] {
    let [H, W] = size;
    assert!(H > 0 && W > 0, "the size must be positive");
    let MaxPool2d {
        kernel,
        pad,
        dilation,
        ..
    } = pool;
    let stride = pool.stride.unwrap_or(kernel);
    let span = |a| kernel_span(kernel[a], stride[a], dilation[a]);
    let covers = |a, window, at| {
        let start = window * stride[a] - pad[a];
        start <= at && at < start + span(a)
    };
    let checked: [T; [..B, OH, OW]] = |..b, y, x| {
        let index = indices[[..b, y, x]];
        let (row, col) = split(index.clamp(0, H * W - 1), [H, W]);
        assert!(
            row * W + col == index && covers(0, y, row) && covers(1, x, col),
            "an index must lie in the image, within its own window"
        );
        values[[..b, y, x]]
    };
    let (KH, KW) = (span(0).div_ceil(stride[0]), span(1).div_ceil(stride[1]));
    |..b, y, x| {
        let (last_row, last_col) = ((y + pad[0]) / stride[0], (x + pad[1]) / stride[1]);
        let chose =
            |i, j| indices.get([..b, last_row - i, last_col - j]).unwrap_or(-1) == y * W + x;
        let value = |i, j| {
            checked
                .get([..b, last_row - i, last_col - j])
                .unwrap_or(0.0)
        };
        let total = sum(
            0..KH,
            0..KW,
            |i, j| if chose(i, j) { value(i, j) } else { 0.0 },
        );
        total / sum(0..KH, 0..KW, |i, j| chose(i, j) as i64).max(1) as real
    }
}
