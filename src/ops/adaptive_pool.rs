//! Pooling to a given size.

use crate::op;

/// The most pixels that any of `bins` bins has on an axis of `len`. Running every bin over that
/// many, with a guard, gives the compiler a fixed window.
#[op]
fn widest_bin(len: i64, bins: i64) -> i64 {
    assert!(len > 0, "a pooled axis must not be empty");
    if bins == 0 {
        1
    } else if len % bins == 0 {
        len / bins
    } else {
        (len.div_ceil(bins) + 1).min(len)
    }
}

#[op]
fn bin_len(bin: i64, len: i64, bins: i64) -> i64 {
    ((bin + 1) * len).div_ceil(bins) - bin * len / bins
}

/// The mean of each bin of `img: [.., H, W]`, giving `[.., OH, OW]`, where `size` is `[OH, OW]`.
///
/// Bin `y` has the rows from `⌊y·H / OH⌋` up to `⌈(y + 1)·H / OH⌉`, and columns likewise, so bins may
/// overlap. The image must not be empty.
///
/// ```
/// use opforge::ops::adaptive_avg_pool2d;
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let img = Tensor::<f32>::from_slice(&cpu, &[1.0, 3.0, 7.0], &[1, 3])?;
/// let out = adaptive_avg_pool2d(&img, [1, 2])?;
/// assert_eq!(out.to_vec()?, [2.0, 5.0]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn adaptive_avg_pool2d<T: Float>(
    img: [T; [..B, H, W]],
    size: [usize; 2],
) -> [T; [..B, OH, OW]] {
    let [OH, OW] = size;
    let (KH, KW) = (widest_bin(H, OH), widest_bin(W, OW));
    |..b, y, x| {
        let (rows, cols) = (bin_len(y, H, OH), bin_len(x, W, OW));
        let total = sum(0..KH, 0..KW, |i, j| {
            if i < rows && j < cols {
                img[[..b, y * H / OH + i, x * W / OW + j]]
            } else {
                0.0
            }
        });
        total / (rows * cols) as real
    }
}

/// The largest value in each bin of `img: [.., H, W]`, giving `[.., OH, OW]`.
///
/// The bins are those of [`adaptive_avg_pool2d()`]; ties and NaN are as in
/// [`max_pool2d()`](super::max_pool2d()).
///
/// ```
/// use opforge::ops::adaptive_max_pool2d;
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let img = Tensor::<f32>::from_slice(&cpu, &[1.0, 3.0, 7.0], &[1, 3])?;
/// let out = adaptive_max_pool2d(&img, [1, 2])?;
/// assert_eq!(out.to_vec()?, [3.0, 7.0]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn adaptive_max_pool2d<T: Float>(
    img: [T; [..B, H, W]],
    size: [usize; 2],
) -> [T; [..B, OH, OW]] {
    let [OH, OW] = size;
    let (KH, KW) = (widest_bin(H, OH), widest_bin(W, OW));
    |..b, y, x| {
        max(0..KH, 0..KW, |i, j| {
            let inside = i < bin_len(y, H, OH) && j < bin_len(x, W, OW);
            if inside {
                img[[..b, y * H / OH + i, x * W / OW + j]]
            } else {
                NEG_INFINITY
            }
        })
    }
}

/// [`adaptive_max_pool2d()`], and the place `row·W + column` of each value.
///
/// ```
/// use opforge::ops::adaptive_max_pool2d_with_indices;
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let img = Tensor::<f32>::from_slice(&cpu, &[1.0, 3.0, 7.0], &[1, 3])?;
/// let (out, indices) = adaptive_max_pool2d_with_indices(&img, [1, 2])?;
/// assert_eq!(out.to_vec()?, [3.0, 7.0]);
/// assert_eq!(indices.to_vec()?, [1, 2]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn adaptive_max_pool2d_with_indices<T: Float>(
    img: [T; [..B, H, W]],
    size: [usize; 2],
) -> ([T; [..B, OH, OW]], [i64; [..B, OH, OW]]) {
    let values: [T; [..B, OH, OW]] = adaptive_max_pool2d(img, size);
    let (KH, KW) = (widest_bin(H, OH), widest_bin(W, OW));
    (values, |..b, y, x| {
        let (top, left) = (y * H / OH, x * W / OW);
        let tap = argmax(0..KH, 0..KW, |i, j| {
            let inside = i < bin_len(y, H, OH) && j < bin_len(x, W, OW);
            if inside {
                img[[..b, top + i, left + j]]
            } else {
                NEG_INFINITY
            }
        });
        (top + tap / KW) * W + left + tap % KW
    })
}
