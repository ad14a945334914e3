//! Matrix products.

use crate::op;

/// Maps the last axis of `x: [.., K]` through `weight: [N, K]`, giving `[.., N]`.
///
/// `out[.., n] = Σ x[.., k] · weight[n, k] + bias[n]`. The sum is kept in at least `f32`, and is
/// rounded once, with the bias.
///
/// ```
/// use opforge::ops::linear;
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let x = Tensor::<f32>::from_slice(&cpu, &[1.0, 2.0], &[1, 2])?;
/// let weight = Tensor::<f32>::from_slice(&cpu, &[1.0, 0.0, 1.0, 1.0, 0.0, 3.0], &[3, 2])?;
/// let bias = Tensor::<f32>::from_slice(&cpu, &[10.0, 20.0, 30.0], &[3])?;
/// assert_eq!(linear(&x, &weight, Some(&bias))?.to_vec()?, [11.0, 23.0, 36.0]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn linear<T: Float>(
    x: [T; [..B, K]],
    weight: [T; [N, K]],
    bias: Option<[T; [N]]>,
) -> [T; [..B, N]] {
    |..b, n| {
        let total = sum(0..K, |k| x[[..b, k]] * weight[[n, k]]);
        if let Some(bias) = bias {
            total + bias[[n]]
        } else {
            total
        }
    }
}

/// [`linear()`] with the matrix of `weight: [E, N, K]` that each row chooses.
///
/// `chosen` starts with the leading axes of `x`, and any further axes are several choices for one
/// row. So `x: [M, K]` and `chosen: [M, J]` give `[M, J, N]`, and so do `x: [M, J, K]` and the same
/// `chosen`. A choice outside `0..E` is a fault.
///
/// ```
/// use opforge::ops::expert_linear;
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let x = Tensor::<f32>::from_slice(&cpu, &[1.0, 2.0, 3.0, 4.0], &[2, 2])?;
/// let weight = Tensor::<f32>::from_slice(&cpu, &[1.0, 1.0, 10.0, 0.0], &[2, 1, 2])?;
/// let chosen = Tensor::<i64>::from_slice(&cpu, &[1, 0], &[2])?;
/// assert_eq!(expert_linear(&x, &weight, &chosen)?.to_vec()?, [10.0, 7.0]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn expert_linear<T: Float, I: Int>(
    x: [T; [..A, K]],
    weight: [T; [E, N, K]],
    chosen: [I; [..A, ..J]],
) -> [T; [..A, ..J, N]] {
    |..a, ..j, n| sum(0..K, |k| x[[..a, k]] * weight[[chosen[[..a, ..j]], n, k]])
}

/// Multiplies each matrix of `a: [.., M, K]` by one of `b: [.., K, N]`, giving `[.., M, N]`.
///
/// The batch axes of `b` must be the last of those of `a`, and `b` is shared along any others. To
/// share either factor along another axis, pass a view whose stride there is 0.
///
/// ```
/// use opforge::ops::matmul;
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let a = Tensor::<f32>::from_slice(&cpu, &[1.0, 2.0, 3.0, 4.0], &[2, 1, 2])?;
/// let b = Tensor::<f32>::from_slice(&cpu, &[1.0, 10.0], &[2, 1])?;
/// let out = matmul(&a, &b)?;
/// assert_eq!(out.shape(), [2, 1, 1]);
/// assert_eq!(out.to_vec()?, [21.0, 43.0]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn matmul<T: Float>(a: [T; [..A, M, K]], b: [T; [..B, K, N]]) -> [T; [..A, M, N]] {
    batched_product(b, a)
}

/// `b` comes first, since its rank says where the batch axes of `a` part.
#[op]
fn batched_product<T: Float>(
    b: [T; [..B, K, N]],
    a: [T; [..A, ..B, M, K]],
) -> [T; [..A, ..B, M, N]] {
    |..own, ..both, m, n| sum(0..K, |k| a[[..own, ..both, m, k]] * b[[..both, k, n]])
}
