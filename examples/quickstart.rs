//! Declares im2col, and runs it and its derived gradient on the GPU if there is one, else the CPU.

use opforge::{Device, Tensor, op};

/// Unfolds every k×k window of an image into a column.
#[op]
pub fn im2col<T: Float>(
    img: [T; [N, C, H, W]],
    k: usize,
    stride: usize,
    pad: usize,
) -> [T; [N, C * k * k, OH * OW]] {
    let OH = (H + 2 * pad - k) / stride + 1;
    let OW = (W + 2 * pad - k) / stride + 1;
    |n, (c, i, j): (C, k, k), (y, x): (OH, OW)| {
        img.get([n, c, y * stride + i - pad, x * stride + j - pad])
            .unwrap_or(0.0)
    }
}

fn main() -> opforge::Result<()> {
    let device = Device::best()?;
    println!("Running on {device}.");

    let pixels: Vec<f32> = (1..=9).map(|pixel| pixel as f32).collect();
    let img = Tensor::from_slice(&device, &pixels, &[1, 1, 3, 3])?;
    let cols = im2col(&img, 2, 1, 0)?;
    println!("\nThe 2×2 windows of a 3×3 image, one in each column:");
    let values = cols.to_vec()?;
    values.chunks(4).for_each(|row| println!("  {row:?}"));
    assert_eq!(values[12..], [5.0, 6.0, 8.0, 9.0]);

    let ones = Tensor::from_slice(&device, &[1.0; 16], cols.shape())?;
    let gradient = im2col::vjp(&img, 2, 1, 0, &ones).img.run()?.to_vec()?;
    println!("\nThe gradient of their sum, which counts the windows over each pixel:");
    gradient.chunks(3).for_each(|row| println!("  {row:?}"));
    assert_eq!(gradient, [1.0, 2.0, 1.0, 2.0, 4.0, 2.0, 1.0, 2.0, 1.0]);
    Ok(())
}
