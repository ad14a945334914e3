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
/// /// The seed is a tensor, so a captured graph can be given a new one.
/// #[op]
/// fn drop_out<T: Float>(x: [T; [R, D]], seed: [i64; []], p: f64) -> [T; [R, D]] {
///     |r, d| if random(seed[[]], r * D + d) < p { 0.0 } else { x[[r, d]] / (1.0 - p) }
/// }
///
/// let cpu = Device::cpu();
/// let x = Tensor::<f32>::from_slice(&cpu, &[1.0; 1000], &[10, 100])?;
/// let seed = Tensor::from_slice(&cpu, &[7], &[])?;
/// let y = drop_out(&x, &seed, 0.5)?.to_vec()?;
/// assert!((900.0..1100.0).contains(&y.iter().sum::<f32>()));
/// assert_eq!(drop_out::vjp(&x, &seed, 0.5, &x).x.run()?.to_vec()?, y);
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
