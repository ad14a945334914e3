//! Sums and maxima over ranges, and several outputs.

use opforge::{Device, Tensor, op};

/// `..B` stands for any number of axes. A reduction is computed once for each value of the indices
/// that it mentions: here once a row, though it is written inside the formula for one element.
#[op]
fn softmax<T: Float>(x: [T; [..B, D]]) -> [T; [..B, D]] {
    |..b, d| {
        let peak = max(0..D, |k| x[[..b, k]]);
        (x[[..b, d]] - peak).exp() / sum(0..D, |k| (x[[..b, k]] - peak).exp())
    }
}

/// The total of each run of `x`, and the place of its largest element. The ranges come from data.
#[op]
fn runs<T: Float>(x: [T; [L]], bounds: [i32; [R, 2]]) -> ([T; [R]], [i64; [R]]) {
    (
        |r| sum(bounds[[r, 0]]..bounds[[r, 1]], |i| x[[i]]),
        |r| argmax(bounds[[r, 0]]..bounds[[r, 1]], |i| x[[i]]),
    )
}

fn main() -> opforge::Result<()> {
    let device = Device::best()?;
    let logits = Tensor::from_slice(&device, &[1000.0, 1000.0 + 3.0_f64.ln()], &[2])?;
    let shares = softmax(&logits)?.to_vec()?;
    println!("softmax: {shares:.3?}");
    assert!((shares[0] - 0.25).abs() < 1e-9 && (shares[1] - 0.75).abs() < 1e-9);

    let x = Tensor::from_slice(&device, &[3.0_f32, 1.0, 4.0, 1.0, 5.0], &[5])?;
    let bounds = Tensor::from_slice(&device, &[0, 2, 2, 5], &[2, 2])?;
    let (totals, places) = runs(&x, &bounds)?;
    let (totals, places) = (totals.to_vec()?, places.to_vec()?);
    println!("totals: {totals:?}, places within each run: {places:?}");
    assert_eq!((totals, places), (vec![4.0, 10.0], vec![0, 2]));
    Ok(())
}
