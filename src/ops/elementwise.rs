//! Ops that scale each element where it stands.

use crate::op;

/// Keeps the positive values of `x`, of any shape, and multiplies the rest by `slope`.
///
/// NaN stays NaN, and the gradient at zero is `slope`.
///
/// ```
/// use opforge::ops::leaky_relu;
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let x = Tensor::<f32>::from_slice(&cpu, &[-2.0, 0.0, 3.0], &[3])?;
/// let out = leaky_relu(&x, 0.25)?;
/// assert_eq!(out.to_vec()?, [-0.5, 0.0, 3.0]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn leaky_relu<T: Float>(x: [T; [..B]], slope: f64) -> [T; [..B]] {
    |..b| {
        let value = x[[..b]];
        if value > 0.0 { value } else { slope * value }
    }
}

/// Multiplies one box in each image of `img: [N, C, H, W]` by `scale`, and copies the rest.
///
/// A row of `bounds: [N, 6]` holds the first and last channel, row and column of the box. They count
/// from 1, and both ends are included. A box may reach past the image; a reversed one is empty.
///
/// ```
/// use opforge::ops::scale_sub_region;
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let img = Tensor::<f32>::from_slice(&cpu, &[1.0; 6], &[1, 1, 2, 3])?;
/// let bounds = Tensor::<i64>::from_slice(&cpu, &[1, 1, 2, 2, 2, 3], &[1, 6])?;
/// let out = scale_sub_region(&img, &bounds, 5.0)?;
/// assert_eq!(out.to_vec()?, [1.0, 1.0, 1.0, 1.0, 5.0, 5.0]);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn scale_sub_region<T: Float, I: Int>(
    img: [T; [N, C, H, W]],
    bounds: [I; [N, 6]],
    scale: f64,
) -> [T; [N, C, H, W]] {
    |n, c, y, x| {
        let within = |axis, i| bounds[[n, 2 * axis]] <= i + 1 && i < bounds[[n, 2 * axis + 1]];
        let value = img[[n, c, y, x]];
        if within(0, c) && within(1, y) && within(2, x) {
            scale * value
        } else {
            value
        }
    }
}
