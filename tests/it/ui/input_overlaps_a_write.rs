use opforge::{Device, Tensor, op};

#[op]
fn accumulate(total: &mut [f32; [L]], x: [f32; [L]]) {
    *total = |i| total[[i]] + x[[L - 1 - i]];
}

fn main() -> opforge::Result<()> {
    let mut x = Tensor::<f32>::zeros(&Device::cpu(), &[4])?;
    accumulate(&mut x, &x)
}
