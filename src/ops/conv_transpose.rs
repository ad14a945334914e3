//! Transposed convolutions, written as gathers.

use super::windows::{group_size, kernel_span};
use crate::op;

/// The options of [`conv_transpose1d()`].
#[op]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ConvTranspose1d {
    /// The step in the output from one input element to the next.
    #[default(1)]
    pub stride: usize,
    /// How much is cut from the start of each axis, and from its end unless `pad_end` is set.
    #[default(0)]
    pub pad: usize,
    /// How much is cut from the end of each axis, for uneven padding.
    pub pad_end: Option<usize>,
    /// How much is added at the end of each axis; less than the stride or the dilation.
    #[default(0)]
    pub output_padding: usize,
    /// The step from one tap to the next.
    #[default(1)]
    pub dilation: usize,
    /// How many groups the channels form; each feeds only its own outputs.
    #[default(1)]
    pub groups: usize,
}

/// The options of [`conv_transpose2d()`]. Each pair is height, width.
#[op]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ConvTranspose2d {
    /// The step in the output from one input element to the next.
    #[default([1, 1])]
    pub stride: [usize; 2],
    /// How much is cut from the start of each axis, and from its end unless `pad_end` is set.
    #[default([0, 0])]
    pub pad: [usize; 2],
    /// How much is cut from the end of each axis, for uneven padding.
    pub pad_end: Option<[usize; 2]>,
    /// How much is added at the end of each axis; less than the stride or the dilation.
    #[default([0, 0])]
    pub output_padding: [usize; 2],
    /// The step from one tap to the next.
    #[default([1, 1])]
    pub dilation: [usize; 2],
    /// How many groups the channels form; each feeds only its own outputs.
    #[default(1)]
    pub groups: usize,
}

/// The length of an output axis; `cut` is the padding at both ends together.
#[op]
fn spread_len(
    len: i64,
    kernel: i64,
    stride: i64,
    dilation: i64,
    cut: i64,
    output_padding: i64,
) -> i64 {
    let span = kernel_span(kernel, stride, dilation);
    assert!(len > 0, "the image must not be empty");
    assert!(
        output_padding < stride.max(dilation),
        "output_padding must be less than the stride or the dilation"
    );
    let uncut = (len - 1) * stride + span + output_padding;
    assert!(cut < uncut, "the padding must leave some of the output");
    uncut - cut
}

/// The adjoint of [`conv1d()`](super::conv1d()): spreads `signal: [N, C, L]` through
/// `filters: [C, O / groups, K]`, giving `[N, O, OL]`.
///
/// The formula and the rules are those of [`conv_transpose2d()`], on one axis.
///
/// ```
/// use opforge::ops::{ConvTranspose1d, conv_transpose1d};
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let signal = Tensor::<f32>::from_slice(&cpu, &[1.0, 10.0], &[1, 1, 2])?;
/// let filters = Tensor::<f32>::from_slice(&cpu, &[1.0, 2.0, 3.0], &[1, 1, 3])?;
/// let out = conv_transpose1d(&signal, &filters, None, ConvTranspose1d::new().stride(2))?;
/// assert_eq!(out.to_vec()?, [1.0, 2.0, 13.0, 20.0, 30.0]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn conv_transpose1d<T: Float>(
    signal: [T; [N, C, L]],
    filters: [T; [C, OG, K]],
    bias: Option<[T; [options.groups * OG]]>,
    #[options] options: ConvTranspose1d,
) -> [T; [N, groups * OG, OL]] {
    let ConvTranspose1d {
        stride,
        pad,
        pad_end,
        output_padding,
        dilation,
        groups,
    } = options;
    let CG = group_size(C, groups);
    let cut = pad + pad_end.unwrap_or(pad);
    let OL = spread_len(L, K, stride, dilation, cut, output_padding);
    |n, (g, o): (groups, OG), x| {
        let total = sum(0..CG, 0..K, |c, k| {
            let start = x + pad - k * dilation;
            if start % stride == 0 {
                let sample = signal.get([n, g * CG + c, start / stride]).unwrap_or(0.0);
                filters[[g * CG + c, o, k]] * sample
            } else {
                0.0
            }
        });
        if let Some(bias) = bias {
            total + bias[[g * OG + o]]
        } else {
            total
        }
    }
}

/// The adjoint of [`conv2d()`](super::conv2d()): spreads `img: [N, C, H, W]` through
/// `filters: [C, O / groups, KH, KW]`, giving `[N, O, OH, OW]`.
///
/// Each `img[n, c, y, x] · filters[c, o, i, j]` is added at `y·stride + i·dilation − pad, …` of
/// output `o` of the group of `c`, on top of `bias`. So
/// `OH = (H − 1)·stride + (KH − 1)·dilation + 1 + output_padding − pad − pad_end`, which must be
/// positive. `groups` must divide `C`.
///
/// ```
/// use opforge::ops::{ConvTranspose2d, conv_transpose2d};
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let img = Tensor::<f32>::from_slice(&cpu, &[1.0, 10.0], &[1, 1, 1, 2])?;
/// let filters = Tensor::<f32>::from_slice(&cpu, &[1.0, 2.0, 3.0, 4.0], &[1, 1, 2, 2])?;
/// let out = conv_transpose2d(&img, &filters, None, ConvTranspose2d::new().stride([2, 2]))?;
/// assert_eq!(out.to_vec()?, [1.0, 2.0, 10.0, 20.0, 3.0, 4.0, 30.0, 40.0]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn conv_transpose2d<T: Float>(
    img: [T; [N, C, H, W]],
    filters: [T; [C, OG, KH, KW]],
    bias: Option<[T; [options.groups * OG]]>,
    #[options] options: ConvTranspose2d,
) -> [T; [N, groups * OG, OH, OW]] {
    let ConvTranspose2d {
        stride: [sh, sw],
        pad,
        pad_end,
        output_padding,
        dilation: [dh, dw],
        groups,
    } = options;
    let CG = group_size(C, groups);
    let end = pad_end.unwrap_or(pad);
    let OH = spread_len(H, KH, sh, dh, pad[0] + end[0], output_padding[0]);
    let OW = spread_len(W, KW, sw, dw, pad[1] + end[1], output_padding[1]);
    |n, (g, o): (groups, OG), y, x| {
        let total = sum(0..CG, 0..KH, 0..KW, |c, i, j| {
            let top = y + pad[0] - i * dh;
            let left = x + pad[1] - j * dw;
            if top % sh == 0 && left % sw == 0 {
                let pixel = img.get([n, g * CG + c, top / sh, left / sw]).unwrap_or(0.0);
                filters[[g * CG + c, o, i, j]] * pixel
            } else {
                0.0
            }
        });
        if let Some(bias) = bias {
            total + bias[[g * OG + o]]
        } else {
            total
        }
    }
}
