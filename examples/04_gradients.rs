//! Every op has gradients, derived from its declaration.

use opforge::{Device, Tensor, op, testing, together};

#[op]
fn correlate<T: Float>(x: [T; [L]], taps: [T; [K]]) -> [T; [L - K + 1]] {
    |i| sum(0..K, |k| taps[[k]] * x[[i + k]])
}

/// Inside an op, `vjp` gives a gradient that can be differentiated again.
#[op]
fn curvature<T: Float>(x: [T; [L]]) -> [T; [L]] {
    let ones: [T; [L]] = |i| 1.0;
    let cube: [T; [L]] = |i| x[[i]] * x[[i]] * x[[i]];
    let slope: [T; [L]] = vjp(cube, x, ones);
    vjp(slope, x, ones)
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let device = Device::best()?;
    let x = Tensor::from_slice(&device, &[1.0_f32, 2.0, 3.0], &[3])?;
    let taps = Tensor::from_slice(&device, &[10.0, 1.0], &[2])?;
    let cotangent = Tensor::from_slice(&device, &[1.0, 1.0], &[2])?;

    // There is one lazy call for each input, and only what is run is computed.
    let gradients = correlate::vjp(&x, &taps, &cotangent);
    let mut of_taps = gradients.taps.run()?;
    assert_eq!(of_taps.to_vec()?, [3.0, 5.0]);
    gradients.taps.add_into(&mut of_taps)?;
    assert_eq!(of_taps.to_vec()?, [6.0, 10.0]);

    // Gradients that run together share their work.
    let (of_x, of_taps) = together((gradients.x, gradients.taps))?.run()?;
    println!(
        "of x: {:?}, of the taps: {:?}",
        of_x.to_vec()?,
        of_taps.to_vec()?
    );
    assert_eq!(of_x.to_vec()?, [10.0, 11.0, 1.0]);

    assert_eq!(curvature(&x)?.to_vec()?, [6.0, 12.0, 18.0]);

    // One call compares the GPU with the CPU, and the gradients with finite differences.
    println!("{:?}", testing::check(&correlate::call(&x, &taps))?);
    Ok(())
}
