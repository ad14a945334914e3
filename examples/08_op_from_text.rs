//! An op that arrives as text at run time. This needs opforge's `text` feature.

use opforge::text::Op;
use opforge::{Device, Tensor};

const SOURCE: &str = "
#[op]
fn moving_mean<T: Float>(x: [T; [L]], width: usize) -> [T; [L - width + 1]] {
    |i| sum(0..width, |k| x[[i + k]]) / width as real
}";

fn main() -> opforge::Result<()> {
    let op = Op::parse(SOURCE, "moving_mean")?;
    let x = Tensor::from_slice(&Device::best()?, &[2.0_f32, 4.0, 8.0], &[3])?;
    let arguments = op.arguments().tensor("x", &x).set("width", 2);
    let means: Tensor<f32> = arguments.call()?.run()?;
    println!("means: {:?}", means.to_vec()?);
    assert_eq!(means.to_vec()?, [3.0, 6.0]);

    let gradient: Tensor<f32> = arguments.cotangent(0, &means).gradients(&["x"])?.run()?;
    assert_eq!(gradient.to_vec()?, [1.5, 4.5, 3.0]);

    // Text gets the same checks as the macro, with a line and column.
    let mistaken = SOURCE.replace(" as real", "");
    println!("{}", Op::parse(&mistaken, "moving_mean").unwrap_err());
    Ok(())
}
