//! Losses. Each gives one value for each label, for the caller to add up or weigh.

use crate::op;

/// The options of [`cross_entropy()`] and [`linear_cross_entropy()`].
#[op]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CrossEntropy {
    /// A label that gives a loss of 0, and no gradient.
    #[default(-100)]
    pub ignore_index: i64,
}

/// The loss of each row of `logits: [.., V]` for its label: `ln Σ exp(logits[v]) − logits[label]`.
///
/// Any other label out of range than the ignored one is a fault.
///
/// ```
/// use opforge::ops::{CrossEntropy, cross_entropy};
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let logits = Tensor::<f32>::from_slice(&cpu, &[0.0, 1000.0, 5.0, 7.0], &[2, 2])?;
/// let labels = Tensor::<i64>::from_slice(&cpu, &[0, -100], &[2])?;
/// let losses = cross_entropy(&logits, &labels, CrossEntropy::new())?;
/// assert_eq!(losses.to_vec()?, [1000.0, 0.0]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn cross_entropy<T: Float, I: Int>(
    logits: [T; [..B, V]],
    labels: [I; [..B]],
    #[options] options: CrossEntropy,
) -> [T; [..B]] {
    |..b| {
        let label = labels[[..b]];
        let peak = detach(max(0..V, |v| logits[[..b, v]]));
        let total = sum(0..V, |v| (logits[[..b, v]] - peak).exp());
        if label == options.ignore_index {
            0.0
        } else {
            total.ln() - (logits[[..b, label]] - peak)
        }
    }
}

/// [`cross_entropy()`] of the logits that [`linear()`](super::linear()) gives for `x: [.., K]` and
/// `weight: [V, K]`. The logits are never rounded to `T`.
///
/// ```
/// use opforge::ops::{CrossEntropy, linear_cross_entropy};
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let x = Tensor::<f32>::from_slice(&cpu, &[10.0], &[1, 1])?;
/// let weight = Tensor::<f32>::from_slice(&cpu, &[100.0, 0.0], &[2, 1])?;
/// let labels = Tensor::<i64>::from_slice(&cpu, &[1], &[1])?;
/// let losses = linear_cross_entropy(&x, &weight, &labels, CrossEntropy::new())?;
/// assert_eq!(losses.to_vec()?, [1000.0]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn linear_cross_entropy<T: Float, I: Int>(
    x: [T; [..B, K]],
    weight: [T; [V, K]],
    labels: [I; [..B]],
    #[options] options: CrossEntropy,
) -> [T; [..B]] {
    |..b| {
        let label = labels[[..b]];
        let logit = |v| sum(0..K, |k| x[[..b, k]] * weight[[v, k]]);
        let peak = detach(max(0..V, |v| logit(v)));
        let total = sum(0..V, |v| (logit(v) - peak).exp());
        if label == options.ignore_index {
            0.0
        } else {
            total.ln() - (logit(label) - peak)
        }
    }
}
