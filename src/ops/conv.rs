//! Convolutions. Each is a sum of products of two reads, which the compiler turns into a matrix
//! product with no column buffer.

use super::windows::{filters_per_group, window_count};
use crate::op;

/// The options of [`conv1d()`].
#[op]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Conv1d {
    /// The step from one window to the next.
    #[default(1)]
    pub stride: usize,
    /// The zeros before each axis, and after it too unless `pad_end` is set.
    #[default(0)]
    pub pad: usize,
    /// The zeros after each axis, for uneven padding.
    pub pad_end: Option<usize>,
    /// The step from one tap to the next.
    #[default(1)]
    pub dilation: usize,
    /// How many groups the channels form; each filter sees only its own.
    #[default(1)]
    pub groups: usize,
}

/// The options of [`conv2d()`] and [`deform_conv2d()`](super::deform_conv2d()).
/// Each pair is height, width.
#[op]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Conv2d {
    /// The step from one window to the next.
    #[default([1, 1])]
    pub stride: [usize; 2],
    /// The zeros before each axis, and after it too unless `pad_end` is set.
    #[default([0, 0])]
    pub pad: [usize; 2],
    /// The zeros after each axis, for uneven padding.
    pub pad_end: Option<[usize; 2]>,
    /// The step from one tap to the next.
    #[default([1, 1])]
    pub dilation: [usize; 2],
    /// How many groups the channels form; each filter sees only its own.
    #[default(1)]
    pub groups: usize,
}

/// The options of [`conv3d()`]. Each triple is depth, height, width.
#[op]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Conv3d {
    /// The step from one window to the next.
    #[default([1, 1, 1])]
    pub stride: [usize; 3],
    /// The zeros before each axis, and after it too unless `pad_end` is set.
    #[default([0, 0, 0])]
    pub pad: [usize; 3],
    /// The zeros after each axis, for uneven padding.
    pub pad_end: Option<[usize; 3]>,
    /// The step from one tap to the next.
    #[default([1, 1, 1])]
    pub dilation: [usize; 3],
    /// How many groups the channels form; each filter sees only its own.
    #[default(1)]
    pub groups: usize,
}

/// Slides `filters: [O, C / groups, K]` along `signal: [N, C, L]`, giving `[N, O, OL]`.
///
/// The formula and the rules are those of [`conv2d()`], on one axis.
///
/// ```
/// use opforge::ops::{Conv1d, conv1d};
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let signal = Tensor::<f32>::from_slice(&cpu, &[1.0, 2.0, 4.0], &[1, 1, 3])?;
/// let filters = Tensor::<f32>::from_slice(&cpu, &[-1.0, 1.0], &[1, 1, 2])?;
/// let out = conv1d(&signal, &filters, None, Conv1d::new().pad(1).pad_end(0))?;
/// assert_eq!(out.to_vec()?, [1.0, 1.0, 2.0]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn conv1d<T: Float>(
    signal: [T; [N, C, L]],
    filters: [T; [O, CG, K]],
    bias: Option<[T; [O]]>,
    #[options] options: Conv1d,
) -> [T; [N, O, OL]] {
    let Conv1d {
        stride,
        pad,
        pad_end,
        dilation,
        groups,
    } = options;
    let OG = filters_per_group(C, O, CG, groups);
    let OL = window_count(pad + L + pad_end.unwrap_or(pad), K, stride, dilation);
    |n, (g, o): (groups, OG), x| {
        let total = sum(0..CG, 0..K, |c, k| {
            let at = x * stride + k * dilation - pad;
            filters[[g * OG + o, c, k]] * signal.get([n, g * CG + c, at]).unwrap_or(0.0)
        });
        if let Some(bias) = bias {
            total + bias[[g * OG + o]]
        } else {
            total
        }
    }
}

/// Slides `filters: [O, C / groups, KH, KW]` over `img: [N, C, H, W]`, giving `[N, O, OH, OW]`.
///
/// `out[n, o, y, x] = bias[o] + Σ filters[o, c, i, j] · img[n, c₀ + c, y·stride + i·dilation − pad, …]`,
/// where `c₀` is the first channel of the group of `o`, and the image is 0 outside. The filters are
/// not flipped. The kernel must fit in the padded image, and `groups` must divide `C` and `O`.
///
/// ```
/// use opforge::ops::{Conv2d, conv2d};
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let img = Tensor::<f32>::from_slice(&cpu, &[1.0, 2.0, 3.0, 4.0], &[1, 1, 2, 2])?;
/// let filters = Tensor::<f32>::from_slice(&cpu, &[1.0; 4], &[1, 1, 2, 2])?;
/// let bias = Tensor::<f32>::from_slice(&cpu, &[0.5], &[1])?;
/// let out = conv2d(&img, &filters, Some(&bias), Conv2d::new().pad([0, 1]))?;
/// assert_eq!(out.to_vec()?, [4.5, 10.5, 6.5]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn conv2d<T: Float>(
    img: [T; [N, C, H, W]],
    filters: [T; [O, CG, KH, KW]],
    bias: Option<[T; [O]]>,
    #[options] options: Conv2d,
) -> [T; [N, O, OH, OW]] {
    let Conv2d {
        stride,
        pad,
        pad_end,
        dilation,
        groups,
    } = options;
    let OG = filters_per_group(C, O, CG, groups);
    let end = pad_end.unwrap_or(pad);
    let OH = window_count(pad[0] + H + end[0], KH, stride[0], dilation[0]);
    let OW = window_count(pad[1] + W + end[1], KW, stride[1], dilation[1]);
    |n, (g, o): (groups, OG), y, x| {
        let total = sum(0..CG, 0..KH, 0..KW, |c, i, j| {
            let row = y * stride[0] + i * dilation[0] - pad[0];
            let col = x * stride[1] + j * dilation[1] - pad[1];
            filters[[g * OG + o, c, i, j]] * img.get([n, g * CG + c, row, col]).unwrap_or(0.0)
        });
        if let Some(bias) = bias {
            total + bias[[g * OG + o]]
        } else {
            total
        }
    }
}

/// Slides `filters: [O, C / groups, KD, KH, KW]` through `volume: [N, C, D, H, W]`, giving
/// `[N, O, OD, OH, OW]`.
///
/// The formula and the rules are those of [`conv2d()`], on three axes.
///
/// ```
/// use opforge::ops::{Conv3d, conv3d};
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let volume = Tensor::<f32>::from_slice(&cpu, &[1.0, 2.0, 3.0, 4.0], &[1, 1, 2, 1, 2])?;
/// let filters = Tensor::<f32>::from_slice(&cpu, &[1.0, 10.0], &[1, 1, 2, 1, 1])?;
/// let out = conv3d(&volume, &filters, None, Conv3d::new())?;
/// assert_eq!(out.to_vec()?, [31.0, 42.0]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn conv3d<T: Float>(
    volume: [T; [N, C, D, H, W]],
    filters: [T; [O, CG, KD, KH, KW]],
    bias: Option<[T; [O]]>,
    #[options] options: Conv3d,
) -> [T; [N, O, OD, OH, OW]] {
    let Conv3d {
        stride,
        pad,
        pad_end,
        dilation,
        groups,
    } = options;
    let OG = filters_per_group(C, O, CG, groups);
    let end = pad_end.unwrap_or(pad);
    let OD = window_count(pad[0] + D + end[0], KD, stride[0], dilation[0]);
    let OH = window_count(pad[1] + H + end[1], KH, stride[1], dilation[1]);
    let OW = window_count(pad[2] + W + end[2], KW, stride[2], dilation[2]);
    let source = |axis, at, tap| at * stride[axis] + tap * dilation[axis] - pad[axis];
    |n, (g, o): (groups, OG), z, y, x| {
        let total = sum(0..CG, 0..KD, 0..KH, 0..KW, |c, h, i, j| {
            let (plane, row, col) = (source(0, z, h), source(1, y, i), source(2, x, j));
            let voxel = volume.get([n, g * CG + c, plane, row, col]).unwrap_or(0.0);
            filters[[g * OG + o, c, h, i, j]] * voxel
        });
        if let Some(bias) = bias {
            total + bias[[g * OG + o]]
        } else {
            total
        }
    }
}
