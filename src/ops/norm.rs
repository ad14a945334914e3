//! Norms of `[N, C, ..]` tensors, with a weight and a bias for each channel.

use crate::op;

/// Normalises each channel of `x: [N, C, ..]`, and also gives the mean and the variance that it used.
///
/// Those are the batch's own, as in training, unless `mean` and `variance` are given. The batch's
/// variance divides by the count of a channel's elements; PyTorch's running one is kept with one less.
///
/// ```
/// use opforge::ops::batch_norm;
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let x = Tensor::<f32>::from_slice(&cpu, &[1.0, 5.0], &[2, 1])?;
/// let (y, mean, variance) = batch_norm(&x, None, None, None, None, 0.0)?;
/// assert_eq!([y.to_vec()?, mean.to_vec()?, variance.to_vec()?].concat(), [-1.0, 1.0, 3.0, 4.0]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn batch_norm<T: Float>(
    x: [T; [N, C, ..S]],
    weight: Option<[T; [C]]>,
    bias: Option<[T; [C]]>,
    mean: Option<[T; [C]]>,
    variance: Option<[T; [C]]>,
    eps: f64,
) -> ([T; [N, C, ..S]], [T; [C]], [T; [C]]) {
    assert!(
        mean.is_some() == variance.is_some(),
        "`mean` and `variance` go together"
    );
    let count: [real; []] = || sum(0..N, ..S, |n, ..s| 1) as real;
    let centre: [real; [C]] = |c| {
        if let Some(mean) = mean {
            mean[[c]]
        } else {
            sum(0..N, ..S, |n, ..s| x[[n, c, ..s]]) / count[[]]
        }
    };
    let spread: [real; [C]] = |c| {
        if let Some(variance) = variance {
            variance[[c]]
        } else {
            sum(0..N, ..S, |n, ..s| (x[[n, c, ..s]] - centre[[c]]).powi(2)) / count[[]]
        }
    };
    let unit: [real; [N, C, ..S]] =
        |n, c, ..s| (x[[n, c, ..s]] - centre[[c]]) / (spread[[c]] + eps).sqrt();
    (
        |n, c, ..s| {
            let scaled = if let Some(weight) = weight {
                unit[[n, c, ..s]] * weight[[c]]
            } else {
                unit[[n, c, ..s]]
            };
            if let Some(bias) = bias {
                scaled + bias[[c]]
            } else {
                scaled
            }
        },
        |c| centre[[c]],
        |c| spread[[c]],
    )
}

/// Normalises each of `groups` equal groups of channels, in each sample of `x: [N, C, ..]`.
///
/// ```
/// use opforge::ops::group_norm;
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let x = Tensor::<f32>::from_slice(&cpu, &[1.0, 5.0, 4.0, 2.0], &[1, 4])?;
/// assert_eq!(group_norm(&x, None, None, 2, 0.0)?.to_vec()?, [-1.0, 1.0, 1.0, -1.0]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn group_norm<T: Float>(
    x: [T; [N, (groups, P), ..S]],
    weight: Option<[T; [groups * P]]>,
    bias: Option<[T; [groups * P]]>,
    groups: usize,
    eps: f64,
) -> [T; [N, groups * P, ..S]] {
    |n, (g, p): (groups, P), ..s| {
        let count = sum(0..P, ..S, |q, ..t| 1) as real;
        let mean = sum(0..P, ..S, |q, ..t| x[[n, (g, q), ..t]]) / count;
        let variance = sum(0..P, ..S, |q, ..t| (x[[n, (g, q), ..t]] - mean).powi(2)) / count;
        let unit = (x[[n, (g, p), ..s]] - mean) / (variance + eps).sqrt();
        let scaled = if let Some(weight) = weight {
            unit * weight[[g * P + p]]
        } else {
            unit
        };
        if let Some(bias) = bias {
            scaled + bias[[g * P + p]]
        } else {
            scaled
        }
    }
}

/// Normalises each channel of each sample of `x: [N, C, ..]`. It keeps no running statistics.
///
/// ```
/// use opforge::ops::instance_norm;
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let x = Tensor::<f32>::from_slice(&cpu, &[1.0, 5.0, 4.0, 2.0], &[1, 2, 2])?;
/// assert_eq!(instance_norm(&x, None, None, 0.0)?.to_vec()?, [-1.0, 1.0, 1.0, -1.0]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn instance_norm<T: Float>(
    x: [T; [N, C, ..S]],
    weight: Option<[T; [C]]>,
    bias: Option<[T; [C]]>,
    eps: f64,
) -> [T; [N, C, ..S]] {
    group_norm(x, weight, bias, C, eps)
}
