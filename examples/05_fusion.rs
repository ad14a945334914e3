//! An op may call others. They fuse, so what passes between them need not touch memory.

use opforge::{Device, Tensor, op};

#[op]
fn upsample<T: Float>(img: [T; [H, W]], by: usize) -> [T; [H * by, W * by]] {
    |y, x| img[[y / by, x / by]]
}

/// An op on scalars is a helper that any op can use.
#[op]
fn leak(v: real, slope: real) -> real {
    if v > 0.0 { v } else { slope * v }
}

#[op]
fn upsample_and_activate<T: Float>(img: [T; [H, W]], slope: f64) -> [T; [H2, W2]] {
    let up: [T; [H2, W2]] = upsample(img, 2);
    |y, x| leak(up[[y, x]], slope)
}

fn main() -> opforge::Result<()> {
    let img = Tensor::from_slice(&Device::best()?, &[-4.0_f32, 2.0], &[1, 2])?;
    let call = upsample_and_activate::call(&img, 0.25);
    assert_eq!(call.run()?.to_vec()?, [-1.0, -1.0, 2.0, 2.0].repeat(2));
    println!("{}", call.explain()?);
    assert_eq!(call.cuda_source()?.matches("__global__").count(), 1);
    Ok(())
}
