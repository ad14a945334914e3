//! Sorting and selecting. Equal values keep their order, −0 equals 0, and NaN is the greatest.

use crate::op;

/// The values in order along `axis`, and the place that each came from. The sort is stable.
///
/// ```
/// use opforge::ops::sort;
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let x = Tensor::<f32>::from_slice(&cpu, &[2.0, 1.0, 2.0, 0.0], &[4])?;
/// let (values, places) = sort(&x, 0, false)?;
/// assert_eq!(values.to_vec()?, [0.0, 1.0, 2.0, 2.0]);
/// assert_eq!(places.to_vec()?, [3, 1, 0, 2]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn sort<T: Float>(
    x: [T; [..A[axis], L, ..B]],
    axis: i64,
    descending: bool,
) -> ([T; [..A, L, ..B]], [i64; [..A, L, ..B]]) {
    let places: [i64; [..A, L, ..B]] = |..a, i, ..b| {
        let key = |j| x[[..a, j, ..b]];
        if descending {
            argsort_desc(0..L, |j| key(j))[i]
        } else {
            argsort(0..L, |j| key(j))[i]
        }
    };
    (|..a, i, ..b| x[[..a, places[[..a, i, ..b]], ..b]], places)
}

/// The `k` greatest values along `axis`, from the greatest down, and their places. Of equals the
/// first comes first, and NaN is the greatest.
///
/// ```
/// use opforge::ops::topk;
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let x = Tensor::<f32>::from_slice(&cpu, &[2.0, 5.0, 2.0, 0.0], &[4])?;
/// let (values, places) = topk(&x, 2, -1)?;
/// assert_eq!(values.to_vec()?, [5.0, 2.0]);
/// assert_eq!(places.to_vec()?, [1, 0]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn topk<T: Float>(
    x: [T; [..A[axis], L, ..B]],
    k: usize,
    axis: i64,
) -> ([T; [..A, k, ..B]], [i64; [..A, k, ..B]]) {
    assert!(k <= L, "`k` is larger than the axis");
    let places: [i64; [..A, k, ..B]] = |..a, i, ..b| argsort_desc(0..L, |j| x[[..a, j, ..b]])[i];
    (|..a, i, ..b| x[[..a, places[[..a, i, ..b]], ..b]], places)
}
