//! Ops that write in place. They have no gradients.

use crate::op;

/// The options of [`adamw()`].
#[op]
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct AdamW {
    /// The learning rate.
    #[default(0.001)]
    pub rate: f64,
    /// How much of each of the two moments a step keeps.
    #[default([0.9, 0.999])]
    pub betas: [f64; 2],
    /// Added to the root of the second moment.
    #[default(1e-8)]
    pub eps: f64,
    /// A step scales the weights by `1 − rate · weight_decay`.
    #[default(0.01)]
    pub weight_decay: f64,
}

/// Puts row `n` of `rows` into row `slots[n]` of `cache`, and touches no other.
///
/// A negative slot is skipped, and of rows with one slot the last wins. A slot past the end is a
/// fault; the other rows are still written.
///
/// ```
/// use opforge::ops::write_rows;
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let mut cache = Tensor::<f32>::zeros(&cpu, &[3, 2])?;
/// let rows = Tensor::from_slice(&cpu, &[1.0, 2.0, 3.0, 4.0], &[2, 2])?;
/// let slots = Tensor::<i64>::from_slice(&cpu, &[2, -1], &[2])?;
/// write_rows(&mut cache, &rows, &slots)?;
/// assert_eq!(cache.to_vec()?, [0.0, 0.0, 0.0, 0.0, 1.0, 2.0]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn write_rows<E: Element, I: Int>(
    cache: &mut [E; [S, ..D]],
    rows: [E; [N, ..D]],
    slots: [I; [N]],
) {
    cache.assign(0..N, ..D, |n, ..d| {
        if slots[[n]] >= 0 {
            Some(([slots[[n]], ..d], rows[[n, ..d]]))
        } else {
            None
        }
    });
}

/// One step of AdamW on `weights`, and on the moments `mean` and `square`, which start as zeros.
///
/// `step` counts from 1. A new one never causes a recompile, but a captured graph keeps its own.
///
/// ```
/// use opforge::ops::{AdamW, adamw};
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let mut weights = Tensor::<f32>::from_slice(&cpu, &[1.0, 1.0], &[2])?;
/// let gradient = Tensor::from_slice(&cpu, &[4.0, -4.0], &[2])?;
/// let mut mean = Tensor::<f32>::zeros(&cpu, &[2])?;
/// let mut square = Tensor::<f32>::zeros(&cpu, &[2])?;
/// let options = AdamW::new().rate(0.25).weight_decay(0.0);
/// adamw(&mut weights, &gradient, &mut mean, &mut square, 1, options)?;
/// assert!((weights.to_vec()?[0] - 0.75).abs() < 1e-5);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op(dynamic(step))]
pub fn adamw<T: Float, M: Float>(
    weights: &mut [T; [..B]],
    gradient: [T; [..B]],
    mean: &mut [M; [..B]],
    square: &mut [M; [..B]],
    step: usize,
    #[options] options: AdamW,
) {
    assert!(step >= 1, "`step` counts from 1");
    let AdamW {
        rate,
        betas,
        eps,
        weight_decay,
    } = options;
    *mean = |..b| betas[0] * mean[[..b]] + (1.0 - betas[0]) * gradient[[..b]];
    *square = |..b| betas[1] * square[[..b]] + (1.0 - betas[1]) * gradient[[..b]] * gradient[[..b]];
    // 1 − beta^step, which keeps its digits for a beta near 1.
    let filled = |beta: f64| -(step as real * beta.ln()).exp_m1();
    let (pace, scale) = (rate / filled(betas[0]), filled(betas[1]).sqrt().recip());
    *weights = |..b| {
        let kept = (1.0 - rate * weight_decay) * weights[[..b]];
        kept - pace * mean[[..b]] / (square[[..b]].sqrt() * scale + eps)
    };
}
