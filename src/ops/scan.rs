//! Running results along an axis. Each takes one pass, and so does its gradient.

use crate::op;

/// The running sum along `axis`: `out[i] = x[0] + … + x[i]`.
///
/// ```
/// use opforge::ops::cumsum;
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let x = Tensor::<f32>::from_slice(&cpu, &[1.0, 2.0, 3.0], &[3])?;
/// assert_eq!(cumsum(&x, 0)?.to_vec()?, [1.0, 3.0, 6.0]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn cumsum<T: Float>(x: [T; [..A[axis], L, ..B]], axis: i64) -> [T; [..A, L, ..B]] {
    |..a, i, ..b| sum(0..i + 1, |j| x[[..a, j, ..b]])
}

/// The running product along `axis`. Its gradient divides by nothing, and so is right at zeros.
///
/// ```
/// use opforge::ops::cumprod;
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let x = Tensor::<f32>::from_slice(&cpu, &[2.0, 0.0, 3.0], &[3])?;
/// assert_eq!(cumprod(&x, 0)?.to_vec()?, [2.0, 0.0, 0.0]);
/// assert_eq!(cumprod::vjp(&x, 0, &x).x.run()?.to_vec()?, [2.0, 18.0, 0.0]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn cumprod<T: Float>(x: [T; [..A[axis], L, ..B]], axis: i64) -> [T; [..A, L, ..B]] {
    |..a, i, ..b| product(0..i + 1, |j| x[[..a, j, ..b]])
}

/// The running maximum along `axis`, and its place. NaN propagates.
///
/// Of equals the first wins, as in every op here; in PyTorch's `cummax` the last does.
///
/// ```
/// use opforge::ops::cummax;
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let x = Tensor::<f32>::from_slice(&cpu, &[1.0, 3.0, 2.0, 3.0], &[4])?;
/// let (values, places) = cummax(&x, 0)?;
/// assert_eq!(values.to_vec()?, [1.0, 3.0, 3.0, 3.0]);
/// assert_eq!(places.to_vec()?, [0, 1, 1, 1]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn cummax<T: Float>(
    x: [T; [..A[axis], L, ..B]],
    axis: i64,
) -> ([T; [..A, L, ..B]], [i64; [..A, L, ..B]]) {
    (
        |..a, i, ..b| max(0..i + 1, |j| x[[..a, j, ..b]]),
        |..a, i, ..b| argmax(0..i + 1, |j| x[[..a, j, ..b]]),
    )
}

/// `out[i] = gate[i] · out[i − 1] + x[i]` along `axis`, starting from `first`, or else from 0.
///
/// ```
/// use opforge::ops::linear_recurrence;
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let x = Tensor::<f32>::from_slice(&cpu, &[4.0, 2.0, 1.0], &[3])?;
/// let gate = Tensor::<f32>::from_slice(&cpu, &[0.5; 3], &[3])?;
/// assert_eq!(linear_recurrence(&x, &gate, None, 0)?.to_vec()?, [4.0, 4.0, 3.0]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn linear_recurrence<T: Float>(
    x: [T; [..A[axis], L, ..B]],
    gate: [T; [..A, L, ..B]],
    first: Option<[T; [..A, ..B]]>,
    axis: i64,
) -> [T; [..A, L, ..B]] {
    |..a, i, ..b| {
        let start = if let Some(first) = first {
            first[[..a, ..b]]
        } else {
            0.0
        };
        fold(0..i + 1, start, |h, t| {
            gate[[..a, t, ..b]] * h + x[[..a, t, ..b]]
        })
    }
}

/// The state-space layer of Mamba, on `x: [B, L, D]`, with `N` states for each of the `D` channels.
///
/// At each token a state becomes `exp(step · a) · h + step · b · x`, from 0 at the start. The result
/// is the sum of `c · h` over the channel's states, plus `skip · x`. `step` is used as it is given.
///
/// ```
/// use opforge::ops::selective_scan;
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let x = Tensor::<f32>::from_slice(&cpu, &[1.0, 2.0], &[1, 2, 1])?;
/// let ones = Tensor::<f32>::from_slice(&cpu, &[1.0; 2], &[1, 2, 1])?;
/// let a = Tensor::<f32>::zeros(&cpu, &[1, 1])?;
/// let out = selective_scan(&x, &ones, &a, &ones, &ones, None)?;
/// assert_eq!(out.to_vec()?, [1.0, 3.0]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn selective_scan<T: Float, W: Float>(
    x: [T; [B, L, D]],
    step: [T; [B, L, D]],
    a: [W; [D, N]],
    b: [T; [B, L, N]],
    c: [T; [B, L, N]],
    skip: Option<[W; [D]]>,
) -> [T; [B, L, D]] {
    |r, l, d| {
        let state = |n| {
            fold(0..l + 1, 0.0, |h, t| {
                let dt = step[[r, t, d]];
                (dt * a[[d, n]]).exp() * h + dt * x[[r, t, d]] * b[[r, t, n]]
            })
        };
        let y = sum(0..N, |n| c[[r, l, n]] * state(n));
        if let Some(skip) = skip {
            y + skip[[d]] * x[[r, l, d]]
        } else {
            y
        }
    }
}
