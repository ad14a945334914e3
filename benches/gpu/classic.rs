//! Timing the pipeline of `examples/unfold_gemm.rs`, whose column buffer convolution does without.

#[path = "../../examples/unfold_gemm/pipeline.rs"]
mod pipeline;

use opforge::ops::{Conv2d, Window, conv2d};
use opforge::{Device, Tensor, View, f16};
use pipeline::{Buffer, Multiplied, Pipeline};

use crate::Result;
use crate::data::{op, random};
use crate::rows::{Row, sizes};
use crate::timing::{SETS, replay_us};

/// Few, since one call can take tens of milliseconds.
const REPLAYS: usize = 1;

/// Microseconds for each call, once the results are seen to be those of `conv2d`.
pub fn time(device: &Device, row: &Row) -> Result<f64> {
    match row.text("dtype") {
        "f16" => time_as::<f16>(device, row),
        _ => time_as::<f32>(device, row),
    }
}

fn time_as<T: Multiplied>(device: &Device, row: &Row) -> Result<f64> {
    let size = |key: &str| row.0[key].as_u64().unwrap_or(1) as usize;
    let [kernel, stride, pad, dilation] =
        ["kernel", "stride", "pad", "dilation"].map(|key| [size(key); 2]);
    let window = Window::new(kernel).stride(stride).pad(pad);
    let options = Conv2d::new().stride(stride).pad(pad);
    let options = options.dilation(dilation).groups(size("groups"));
    let tf32 = row.text("dtype") == "tf32";
    let pipeline = Pipeline::new(device, window.dilation(dilation), size("groups"), tf32)?;

    let shapes = [&row.0["x"], &row.0["tensors"]["w"]].map(sizes);
    let img: Tensor<T> = random(device, &shapes[0], 0)?;
    let filters: Tensor<T> = random(device, &shapes[1], 1)?;
    let shape = conv2d::call(&img, &filters, None, options).shape()?;
    let out: Tensor<T> = random(device, &shape, 2)?;
    let copied = |_| {
        let [img, filters, out] = [&img, &filters, &out].map(Buffer::copy_of);
        Ok((img?, filters?, out?))
    };
    let sets: Vec<_> = (0..SETS).map(copied).collect::<Result<_>>()?;
    let backward = row.text("pass") == "backward";
    let run = |set: usize| -> Result<Vec<Buffer<T>>> {
        let (img, filters, out) = &sets[set];
        Ok(match backward {
            true => pipeline.backward(img, filters, out)?.into(),
            false => vec![pipeline.forward(img, filters)?],
        })
    };

    let gradients = conv2d::vjp(&img, &filters, None, options, &out);
    let expected = match backward {
        true => vec![gradients.img.run()?, gradients.filters.run()?],
        false => vec![conv2d(&img, &filters, None, options)?],
    };
    for (got, expected) in run(0)?.iter().zip(&expected) {
        agree(got.view()?, expected.view())?;
    }
    replay_us(device, REPLAYS, |set| run(set).map(drop))
}

fn agree<T: Multiplied>(got: View<T>, expected: View<T>) -> Result<()> {
    let flat = [got.shape().iter().product()];
    let (got, expected) = (got.reshape(&flat)?, expected.reshape(&flat)?);
    let compare = op("worst_error")?;
    let arguments = compare.arguments().tensor("got", &got);
    let call = arguments
        .tensor("expected", &expected)
        .set("least_normal", f32::MIN_POSITIVE)
        .call::<Tensor<f32>>()?;
    match call.run()?.to_vec()?[0] {
        ..1e-2 => Ok(()),
        error => Err(format!("the classic pipeline is off by {error}").into()),
    }
}
