//! Reading what opforge generates. This needs no GPU, and neither does `opforge emit`.

use opforge::{Device, Tensor, f16, op};

#[op]
fn halve<T: Float>(img: [T; [C, (H, 2), (W, 2)]]) -> [T; [C, H, W]] {
    |c, y, x| sum(0..2, 0..2, |i, j| img[[c, (y, i), (x, j)]]) / 4.0
}

fn main() -> opforge::Result<()> {
    let device = Device::best()?;
    let img = Tensor::<f16>::zeros(&device, &[64, 256, 256])?;
    let call = halve::call(&img);
    println!("{}", call.cuda_source()?);

    // The gradient of a read is a scatter, but it comes out as a gather: there are no atomics.
    let cotangent = Tensor::zeros(&device, &call.shape()?)?;
    let backward = halve::vjp(&img, &cotangent).img.cuda_source()?;
    println!("{backward}");
    assert!(backward.contains("__global__") && !backward.contains("atomic"));
    Ok(())
}
