//! An op is a shape, and a formula for the element at each index.

use opforge::{Device, Tensor, op};

/// The difference between each element and the one before it.
///
/// `R` and `L` take their values from the tensor at each call. `get` may read outside a tensor.
#[op]
fn difference<T: Float>(x: [T; [R, L]]) -> [T; [R, L]] {
    |r, i| x[[r, i]] - x.get([r, i - 1]).unwrap_or(0.0)
}

fn main() -> opforge::Result<()> {
    let device = Device::best()?;
    let x = Tensor::from_slice(&device, &[1.0_f32, 4.0, 9.0, 2.0, 4.0, 8.0], &[2, 3])?;
    let along_rows = difference(&x)?.to_vec()?;
    println!("along rows:    {along_rows:?}");
    assert_eq!(along_rows, [1.0, 3.0, 5.0, 2.0, 2.0, 4.0]);

    // An op takes any view, so the same declaration works down the columns with no copy.
    let down_columns = difference(&x.view().permute(&[1, 0])?)?.to_vec()?;
    println!("down columns:  {down_columns:?}");
    assert_eq!(down_columns, [1.0, 1.0, 4.0, 0.0, 9.0, -1.0]);

    // A shape that does not fit is an error before anything runs.
    let error = difference(&x.view().reshape(&[6])?).unwrap_err();
    println!("with one axis: {error}");
    Ok(())
}
