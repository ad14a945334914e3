//! The ops of sequence models.

use crate::op;

/// The options of [`rope()`] and [`rope_at()`].
#[op]
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Rope {
    /// The position of the first token. A new one never causes a recompile.
    #[default(0)]
    pub offset: usize,
    /// The base of the wavelengths.
    #[default(10000.0)]
    pub theta: f64,
    /// Whether a pair is two neighbouring features, rather than one from each half.
    #[default(false)]
    pub interleaved: bool,
}

/// The options of [`causal_conv1d()`].
#[op]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CausalConv1d {
    /// Whether the result goes through SiLU, `v · sigmoid(v)`.
    #[default(false)]
    pub silu: bool,
}

/// Turns `x` into probabilities along `axis`: `out[i] = exp(x[i]) / Σₖ exp(x[k])`.
///
/// Large values do not overflow, and minus infinity gives 0. A line that holds NaN or plus infinity,
/// or only minus infinity, gives NaN.
///
/// ```
/// use opforge::ops::softmax;
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let x = Tensor::<f32>::from_slice(&cpu, &[0.0, 0.0, 1000.0, 0.0], &[2, 2])?;
/// let out = softmax(&x, -1)?;
/// assert_eq!(out.to_vec()?, [0.5, 0.5, 1.0, 0.0]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn softmax<T: Float>(x: [T; [..A[axis], L, ..B]], axis: i64) -> [T; [..A, L, ..B]] {
    |..a, i, ..b| {
        // The peak cancels out, so it needs no gradient.
        let peak = detach(max(0..L, |k| x[[..a, k, ..b]]));
        let weight = |k| (x[[..a, k, ..b]] - peak).exp();
        weight(i) / sum(0..L, |k| weight(k))
    }
}

/// The logarithm of [`softmax()`], with its rules: `out[i] = x[i] − ln Σₖ exp(x[k])`.
///
/// It stays finite where the probability itself would round to 0.
///
/// ```
/// use opforge::ops::log_softmax;
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let x = Tensor::<f32>::from_slice(&cpu, &[1000.0, 0.0], &[2])?;
/// let out = log_softmax(&x, 0)?;
/// assert_eq!(out.to_vec()?, [0.0, -1000.0]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn log_softmax<T: Float>(x: [T; [..A[axis], L, ..B]], axis: i64) -> [T; [..A, L, ..B]] {
    |..a, i, ..b| {
        let peak = detach(max(0..L, |k| x[[..a, k, ..b]]));
        let shifted = |k| x[[..a, k, ..b]] - peak;
        shifted(i) - sum(0..L, |k| shifted(k).exp()).ln()
    }
}

/// Normalises each row of `x: [.., D]`: `out = (x − mean) / √(variance + eps) · weight + bias`.
///
/// The variance divides by `D`. A constant row gives the bias, however large it is. To normalise
/// over several axes, reshape them into one.
///
/// ```
/// use opforge::ops::layer_norm;
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let x = Tensor::<f32>::from_slice(&cpu, &[1.0, 5.0], &[1, 2])?;
/// let bias = Tensor::<f32>::from_slice(&cpu, &[10.0, 20.0], &[2])?;
/// let out = layer_norm(&x, None, Some(&bias), 0.0)?;
/// assert_eq!(out.to_vec()?, [9.0, 21.0]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn layer_norm<T: Float>(
    x: [T; [..B, D]],
    weight: Option<[T; [D]]>,
    bias: Option<[T; [D]]>,
    eps: f64,
) -> [T; [..B, D]] {
    // A rounded mean can be further from a row's elements than they are from each other. So they
    // are measured from a pivot, and what is left of their mean is taken off after that.
    let pivot: [real; [..B]] = |..b| {
        let first = x.get([..b, 0]).unwrap_or(0.0);
        let mean = sum(0..D, |k| x[[..b, k]]) / D as real;
        let gap = (mean - first).abs();
        let is_apart = first.abs() / 65536.0 < gap && gap < INFINITY;
        detach(if is_apart { mean } else { first })
    };
    |..b, d| {
        let offset = |k| x[[..b, k]] - pivot[[..b]];
        let rest = sum(0..D, |k| offset(k)) / D as real;
        let variance = sum(0..D, |k| offset(k).powi(2)) / D as real - rest * rest;
        let scale = 1.0 / (variance + eps).sqrt();
        let unit = offset(d) * scale - rest * scale;
        let scaled = if let Some(weight) = weight {
            unit * weight[[d]]
        } else {
            unit
        };
        if let Some(bias) = bias {
            scaled + bias[[d]]
        } else {
            scaled
        }
    }
}

/// Divides each row of `x: [.., D]` by its root mean square: `out = x / √(mean(x²) + eps) · weight`.
///
/// The squares of `f16` and `bf16` are taken in `f32`. To normalise over several axes, reshape them
/// into one.
///
/// ```
/// use opforge::ops::rms_norm;
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let x = Tensor::<f32>::from_slice(&cpu, &[4.0, -4.0], &[1, 2])?;
/// let weight = Tensor::<f32>::from_slice(&cpu, &[1.0, 3.0], &[2])?;
/// let out = rms_norm(&x, Some(&weight), 0.0)?;
/// assert_eq!(out.to_vec()?, [1.0, -3.0]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn rms_norm<T: Float>(x: [T; [..B, D]], weight: Option<[T; [D]]>, eps: f64) -> [T; [..B, D]] {
    |..b, d| {
        let mean_square = sum(0..D, |k| x[[..b, k]].powi(2)) / D as real;
        let unit = x[[..b, d]] * (1.0 / (mean_square + eps).sqrt());
        if let Some(weight) = weight {
            unit * weight[[d]]
        } else {
            unit
        }
    }
}

/// Rotary position embedding: turns each pair of features of `x: [.., L, D]` by an angle that grows
/// with the token's position.
///
/// Pair `p` of token `t` turns by `(offset + t) · theta^(−2p / D)`, so that `(a, b)` becomes
/// `(a·cos − b·sin, b·cos + a·sin)`. It is features `p` and `p + D/2`, or `2p` and `2p + 1` if
/// `interleaved`. `D` must be even. Angles are `f32` unless `x` is `f64`.
///
/// ```
/// use opforge::ops::{Rope, rope};
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let x = Tensor::<f32>::from_slice(&cpu, &[1.0, 0.0], &[1, 2])?;
/// let out = rope(&x, Rope::new().offset(1))?;
/// assert!((out.to_vec()?[1] - 1.0_f32.sin()).abs() < 1e-6);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op(dynamic(offset))]
pub fn rope<T: Float>(x: [T; [..B, L, D]], #[options] options: Rope) -> [T; [..B, L, D]] {
    let positions: [i64; [L]] = |t| options.offset + t;
    turned(positions, x, options)
}

/// As [`rope()`], with each token at `offset` plus its entry in `positions`.
///
/// `positions` is `[L]`, or also has the first axes of `x`: `[B, L]` for `x: [B, H, L, D]`.
///
/// ```
/// use opforge::ops::{Rope, rope_at};
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let x = Tensor::<f32>::from_slice(&cpu, &[1.0, 0.0, 1.0, 0.0], &[2, 2])?;
/// let positions = Tensor::<i32>::from_slice(&cpu, &[7, 0], &[2])?;
/// let out = rope_at(&x, &positions, Rope::new())?.to_vec()?;
/// assert!((out[1] - 7.0_f32.sin()).abs() < 1e-6 && out[3] == 0.0);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op(dynamic(offset))]
pub fn rope_at<T: Float, I: Int>(
    x: [T; [..B, L, D]],
    positions: [I; [..A, L]],
    #[options] options: Rope,
) -> [T; [..B, L, D]] {
    let shifted: [i64; [..A, L]] = |..a, t| options.offset + positions[[..a, t]];
    turned(shifted, x, options)
}

#[op]
fn turned<T: Float>(
    positions: [i64; [..A, L]],
    x: [T; [..A, ..B, L, D]],
    #[options] options: Rope,
) -> [T; [..A, ..B, L, D]] {
    assert!(D % 2 == 0, "the features must form pairs");
    let (P, two) = (D / 2, 2);
    let angle = |position, p| position as real * options.theta.powf(-(p as real) / P as real);
    let cos: [real; [..A, L, P]] = |..a, t, p| angle(positions[[..a, t]], p).cos();
    let sin: [real; [..A, L, P]] = |..a, t, p| angle(positions[[..a, t]], p).sin();
    let turn = |part, own, partner, cos, sin| {
        let signed = if part == 0 { -partner } else { partner };
        own * cos + signed * sin
    };
    if options.interleaved {
        |..a, ..b, t, (p, part): (P, two)| {
            let feature = |part| x[[..a, ..b, t, 2 * p + part]];
            turn(
                part,
                feature(part),
                feature(1 - part),
                cos[[..a, t, p]],
                sin[[..a, t, p]],
            )
        }
    } else {
        |..a, ..b, t, (part, p): (two, P)| {
            let feature = |part| x[[..a, ..b, t, part * P + p]];
            turn(
                part,
                feature(part),
                feature(1 - part),
                cos[[..a, t, p]],
                sin[[..a, t, p]],
            )
        }
    }
}

#[op]
fn silu(value: real) -> real {
    value * value.sigmoid()
}

/// Gates the second half of each row of `x: [.., 2·D]` by the first, giving `[.., D]`.
///
/// `out[d] = silu(x[d]) · x[D + d]`, where `silu(v) = v · sigmoid(v)`. The rows' length must be even.
///
/// ```
/// use opforge::ops::swiglu;
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let x = Tensor::<f32>::from_slice(&cpu, &[0.0, 100.0, 5.0, 2.0], &[1, 4])?;
/// let out = swiglu(&x)?;
/// assert_eq!(out.to_vec()?, [0.0, 200.0]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn swiglu<T: Float>(x: [T; [..B, (2, D)]]) -> [T; [..B, D]] {
    |..b, d| silu(x[[..b, (0, d)]]) * x[[..b, (1, d)]]
}

/// Convolves each channel of `x: [N, C, L]` with its own filter of `filters: [C, K]`, looking only
/// back in time.
///
/// `out[n, c, t] = bias[c] + Σₖ filters[c, k] · x[n, c, t + k − (K − 1)]`, with zeros before the
/// start, so the last tap meets the present. The filters must not be empty.
///
/// ```
/// use opforge::ops::{CausalConv1d, causal_conv1d};
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let x = Tensor::<f32>::from_slice(&cpu, &[1.0, 2.0, 3.0], &[1, 1, 3])?;
/// let filters = Tensor::<f32>::from_slice(&cpu, &[10.0, 1.0], &[1, 2])?;
/// let out = causal_conv1d(&x, &filters, None, CausalConv1d::new())?;
/// assert_eq!(out.to_vec()?, [1.0, 12.0, 23.0]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn causal_conv1d<T: Float>(
    x: [T; [N, C, L]],
    filters: [T; [C, K]],
    bias: Option<[T; [C]]>,
    #[options] options: CausalConv1d,
) -> [T; [N, C, L]] {
    assert!(K > 0, "the kernel must not be empty");
    |n, c, t| {
        let total = sum(0..K, |k| {
            filters[[c, k]] * x.get([n, c, t + k - (K - 1)]).unwrap_or(0.0)
        });
        let total = if let Some(bias) = bias {
            total + bias[[c]]
        } else {
            total
        };
        if options.silu { silu(total) } else { total }
    }
}
