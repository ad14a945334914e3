//! Splitting an axis into parts, of the output and of an input.

use opforge::{Device, Tensor, op};

/// Cuts an image into p×p patches, and flattens each.
///
/// `(GH, p)` says that the height is a product, and binds `GH`. `(y, x): (GH, GW)` takes an index
/// of the output apart, the last part fastest. `Element` ops move values of any type.
#[op]
fn patches<E: Element>(img: [E; [(GH, p), (GW, p)]], p: usize) -> [E; [GH * GW, p * p]] {
    |(y, x): (GH, GW), (i, j): (p, p)| img[[(y, i), (x, j)]]
}

fn main() -> opforge::Result<()> {
    let pixels: Vec<u8> = (0..16).collect();
    let img = Tensor::from_slice(&Device::best()?, &pixels, &[4, 4])?;
    let values = patches(&img, 2)?.to_vec()?;
    values.chunks(4).for_each(|patch| println!("{patch:?}"));
    assert_eq!(
        values,
        [0, 1, 4, 5, 2, 3, 6, 7, 8, 9, 12, 13, 10, 11, 14, 15]
    );

    // A product axis must divide exactly.
    println!("{}", patches(&img, 3).unwrap_err());
    Ok(())
}
