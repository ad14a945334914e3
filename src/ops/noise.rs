//! Random numbers that depend on their place alone, so that a gradient can draw them again.

use crate::op;

/// The number at place `counter` in the stream of `seed`: a multiple of 2^-24, uniform in `0..1`.
///
/// It is a function for other ops to call, and gives the same on every device. Any integers will do.
/// It is not fit for cryptography.
///
/// ```
/// use opforge::ops::random;
/// use opforge::{Device, Tensor, op};
///
/// /// Draws a class for each row, by the greatest of the logits plus Gumbel noise.
/// #[op]
/// fn draw<T: Float>(logits: [T; [R, V]], seed: [i64; []]) -> [i64; [R]] {
///     |r| argmax(0..V, |v| logits[[r, v]] - (-random(seed[[]], r * V + v).ln()).ln())
/// }
///
/// let cpu = Device::cpu();
/// let logits = Tensor::<f32>::zeros(&cpu, &[1000, 2])?;
/// let drawn = draw(&logits, &Tensor::from_slice(&cpu, &[7], &[])?)?.to_vec()?;
/// assert!((450..550).contains(&drawn.iter().sum::<i64>()));
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn random(seed: i64, counter: i64) -> real {
    // SplitMix64, started from its own mix of the seed.
    let shifted_in = |z, by| z ^ ((z >> by) & ((1 << (64 - by)) - 1));
    let mix = |z| {
        let z = shifted_in(z, 30).wrapping_mul(-0x40a7_b892_e31b_1a47);
        let z = shifted_in(z, 27).wrapping_mul(-0x6b2f_b644_ecce_ee15);
        shifted_in(z, 31)
    };
    let step = -0x61c8_8646_80b5_83eb;
    let state = mix(seed.wrapping_add(step)).wrapping_add(counter.wrapping_mul(step));
    ((mix(state) >> 40) & 0xff_ffff) as real / 16_777_216.0
}

/// Zeroes each element with probability `p`, which is from 0 to 1, and divides the others by `1 − p`.
///
/// No mask is stored: the gradient draws the same numbers again. The seed is a tensor, so a
/// captured graph can be given a new one. A `p` outside its range is a fault.
///
/// ```
/// use opforge::ops::dropout;
/// # use opforge::{Device, Tensor};
/// # let cpu = Device::cpu();
///
/// let x = Tensor::<f32>::from_slice(&cpu, &[1.0; 1000], &[10, 100])?;
/// let seed = Tensor::from_slice(&cpu, &[7], &[])?;
/// let y = dropout(&x, &seed, 0.5)?.to_vec()?;
/// assert!((900.0..1100.0).contains(&y.iter().sum::<f32>()));
/// assert_eq!(dropout::vjp(&x, &seed, 0.5, &x).x.run()?.to_vec()?, y);
/// # Ok::<(), opforge::Error>(())
/// ```
#[op]
pub fn dropout<T: Float>(x: [T; [..B]], seed: [i64; []], p: f64) -> [T; [..B]] {
    assert!(p >= 0.0 && p <= 1.0, "`p` must lie from 0 to 1");
    |..b| {
        if random(seed[[]], position(..b)) < p {
            0.0
        } else {
            x[[..b]] / (1.0 - p)
        }
    }
}
