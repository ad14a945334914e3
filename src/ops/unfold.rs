//! The pieces of convolution as a matrix product over unfolded windows.

use super::windows::window_count;
use crate::op;

/// The windows of [`im2col()`], [`col2im()`] and [`unfold_output()`]. Each pair is height, width.
#[op]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Window {
    /// The number of taps.
    pub kernel: [usize; 2],
    /// The step from one window to the next.
    #[default([1, 1])]
    pub stride: [usize; 2],
    /// The zeros on each side of the image.
    #[default([0, 0])]
    pub pad: [usize; 2],
    /// The step from one tap to the next.
    #[default([1, 1])]
    pub dilation: [usize; 2],
}

/// Unfolds every window of `img: [N, C, H, W]` into a column of `[N, C·KH·KW, OH·OW]`.
///
/// `out[n, (c, i, j), (y, x)] = img[n, c, y·stride + i·dilation − pad, x·stride + j·dilation − pad]`,
/// or 0 outside the image. The kernel must fit in the padded image. This is PyTorch's `unfold`.
///
/// ```
/// use opforge::ops::{Window, im2col};
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let img = Tensor::<f32>::from_slice(&cpu, &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0], &[1, 1, 2, 3])?;
/// let out = im2col(&img, Window::new([2, 2]))?;
/// assert_eq!(out.shape(), [1, 4, 2]);
/// assert_eq!(out.to_vec()?, [1.0, 2.0, 2.0, 3.0, 4.0, 5.0, 5.0, 6.0]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn im2col<T: Float>(
    img: [T; [N, C, H, W]],
    #[options] window: Window,
) -> [T; [N, C * KH * KW, OH * OW]] {
    let Window {
        kernel: [KH, KW],
        stride,
        pad,
        dilation,
    } = window;
    let OH = window_count(H + 2 * pad[0], KH, stride[0], dilation[0]);
    let OW = window_count(W + 2 * pad[1], KW, stride[1], dilation[1]);
    |n, (c, i, j): (C, KH, KW), (y, x): (OH, OW)| {
        let row = y * stride[0] + i * dilation[0] - pad[0];
        let col = x * stride[1] + j * dilation[1] - pad[1];
        img.get([n, c, row, col]).unwrap_or(0.0)
    }
}

/// Folds `cols: [N, C·KH·KW, OH·OW]` back into an image `[N, C, H, W]`, where `size` is `[H, W]`.
///
/// Each element is added to the pixel that [`im2col()`] would have read it from; those of the
/// padding are dropped. There must be one column per window. This is PyTorch's `fold`.
///
/// ```
/// use opforge::ops::{Window, col2im};
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let cols = Tensor::<f32>::from_slice(&cpu, &[1.0; 8], &[1, 4, 2])?;
/// let out = col2im(&cols, [2, 3], Window::new([2, 2]))?;
/// assert_eq!(out.to_vec()?, [1.0, 2.0, 1.0, 1.0, 2.0, 1.0]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn col2im<T: Float>(
    cols: [T; [N, (C, window.kernel[0], window.kernel[1]), L]],
    size: [usize; 2],
    #[options] window: Window,
) -> [T; [N, C, H, W]] {
    let Window {
        kernel: [KH, KW],
        stride,
        pad,
        dilation,
    } = window;
    let [H, W] = size;
    let OH = window_count(H + 2 * pad[0], KH, stride[0], dilation[0]);
    let OW = window_count(W + 2 * pad[1], KW, stride[1], dilation[1]);
    assert!(L == OH * OW, "there must be one column per window");
    scatter_sum(
        0..N,
        0..C,
        0..KH,
        0..KW,
        0..OH,
        0..OW,
        |n, c, i, j, y, x| {
            let row = y * stride[0] + i * dilation[0] - pad[0];
            let col = x * stride[1] + j * dilation[1] - pad[1];
            if 0 <= row && row < H && 0 <= col && col < W {
                Some(([n, c, row, col], cols[[n, (c, i, j), y * OW + x]]))
            } else {
                None
            }
        },
    )
}

/// For each kernel tap and image pixel, the element of a convolution's `output: [N, O, OH, OW]`
/// that they fed, as `[N, O, KH, KW, H, W]`, where `size` is `[H, W]`.
///
/// `out[n, o, i, j, y, x] = output[n, o, (y + pad − i·dilation) / stride, …]` where the divisions
/// are exact and in range, and 0 elsewhere. Multiplied by [`transpose_filters()`], it gives the
/// convolution's input gradient. `output` must have one element per window of such an image.
///
/// ```
/// use opforge::ops::{Window, unfold_output};
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let output = Tensor::<f32>::from_slice(&cpu, &[1.0, 2.0], &[1, 1, 1, 2])?;
/// let out = unfold_output(&output, [1, 3], Window::new([1, 2]))?;
/// assert_eq!(out.to_vec()?, [1.0, 2.0, 0.0, 0.0, 1.0, 2.0]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn unfold_output<T: Float>(
    output: [T; [N, O, OH, OW]],
    size: [usize; 2],
    #[options] window: Window,
) -> [T; [N, O, KH, KW, H, W]] {
    let Window {
        kernel: [KH, KW],
        stride,
        pad,
        dilation,
    } = window;
    let [H, W] = size;
    let rows = window_count(H + 2 * pad[0], KH, stride[0], dilation[0]);
    let cols = window_count(W + 2 * pad[1], KW, stride[1], dilation[1]);
    assert!(
        OH == rows && OW == cols,
        "the output must come from an image of this size"
    );
    |n, o, i, j, y, x| {
        let top = y + pad[0] - i * dilation[0];
        let left = x + pad[1] - j * dilation[1];
        if top % stride[0] == 0 && left % stride[1] == 0 {
            output
                .get([n, o, top / stride[0], left / stride[1]])
                .unwrap_or(0.0)
        } else {
            0.0
        }
    }
}

/// Swaps the channel axes of `filters: [O, C, KH, KW]`: `out[c, o, i, j] = filters[o, c, i, j]`.
///
/// ```
/// use opforge::ops::transpose_filters;
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let filters = Tensor::<f32>::from_slice(&cpu, &[1.0, 2.0, 3.0, 4.0], &[2, 2, 1, 1])?;
/// let out = transpose_filters(&filters)?;
/// assert_eq!(out.to_vec()?, [1.0, 3.0, 2.0, 4.0]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn transpose_filters<E: Element>(filters: [E; [O, C, KH, KW]]) -> [E; [C, O, KH, KW]] {
    |c, o, i, j| filters[[o, c, i, j]]
}

/// Sums per-image filter gradients `[N, C, O, KH, KW]` over the batch, and swaps their channel axes
/// back: `out[o, c, i, j] = Σₙ filters[n, c, o, i, j]`.
///
/// An empty batch gives zeros. `sum_transposed_filters::call(..).add_into(..)` accumulates into a
/// gradient, which may be a strided view.
///
/// ```
/// use opforge::ops::sum_transposed_filters;
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let values = [1.0, 2.0, 3.0, 4.0, 10.0, 20.0, 30.0, 40.0];
/// let filters = Tensor::<f32>::from_slice(&cpu, &values, &[2, 2, 2, 1, 1])?;
/// let out = sum_transposed_filters(&filters)?;
/// assert_eq!(out.to_vec()?, [11.0, 33.0, 22.0, 44.0]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn sum_transposed_filters<T: Float>(filters: [T; [N, C, O, KH, KW]]) -> [T; [O, C, KH, KW]] {
    |o, c, i, j| sum(0..N, |n| filters[[n, c, o, i, j]])
}
