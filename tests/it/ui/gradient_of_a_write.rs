use opforge::{Device, Tensor, op};

#[op]
fn double(x: &mut [f32; [L]]) {
    *x = |i| 2.0 * x[[i]];
}

fn main() -> opforge::Result<()> {
    let mut x = Tensor::<f32>::zeros(&Device::cpu(), &[4])?;
    double::vjp(&mut x);
    Ok(())
}
