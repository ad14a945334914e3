//! The classic convolution, forward and backward, from `im2col`, its kin and cuBLAS.
//!
//! `conv2d` gives the same results with no column buffer, and is checked against here. This needs
//! a GPU, and `libcublas.so` on the loader path.

#[path = "unfold_gemm/pipeline.rs"]
mod pipeline;

use opforge::ops::{Conv2d, Window, conv2d};
use opforge::{Device, Tensor};
use pipeline::{Buffer, Pipeline};

fn main() -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
    let device = Device::cuda(0)?;
    let waves = |shape: &[usize]| {
        let values = (0..shape.iter().product()).map(|at: usize| (at as f32 * 0.37).sin());
        Tensor::from_slice(&device, &values.collect::<Vec<_>>(), shape)
    };
    let (img, filters) = (waves(&[4, 16, 21, 19])?, waves(&[24, 8, 3, 3])?);
    let options = Conv2d::new().stride([2, 1]).pad([1, 1]).groups(2);
    let out = conv2d(&img, &filters, None, options)?;
    let grad_out = waves(out.shape())?;
    let gradients = conv2d::vjp(&img, &filters, None, options, &grad_out);
    let expected = [out, gradients.img.run()?, gradients.filters.run()?];

    let window = Window::new([3, 3]).stride([2, 1]).pad([1, 1]);
    let pipeline = Pipeline::new(&device, window, 2, false)?;
    let (img, filters) = (Buffer::copy_of(&img)?, Buffer::copy_of(&filters)?);
    let out = pipeline.forward(&img, &filters)?;
    let [grad_img, grad_filters] =
        pipeline.backward(&img, &filters, &Buffer::copy_of(&grad_out)?)?;

    let results = [
        ("output", out),
        ("image gradient", grad_img),
        ("filter gradient", grad_filters),
    ];
    for ((name, got), expected) in results.iter().zip(&expected) {
        let got = got.view()?;
        assert_eq!(got.shape(), expected.shape());
        let pairs = got.to_vec()?.into_iter().zip(expected.to_vec()?);
        let errors: Vec<f32> = pairs
            .map(|(got, expected)| (got - expected).abs())
            .collect();
        assert!(errors.iter().all(|&error| error < 1e-3));
        let worst = errors.into_iter().fold(0.0, f32::max);
        println!("{name} {:?}: within {worst:e} of conv2d's", got.shape());
    }
    Ok(())
}
