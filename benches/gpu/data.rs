//! The declared ops, and random tensors made on the device.

use std::collections::HashMap;
use std::sync::Mutex;

use opforge::text::Op;
use opforge::{Device, Float, Tensor};

use crate::Result;

pub fn op(name: &str) -> Result<Op> {
    static PARSED: Mutex<Option<HashMap<String, Op>>> = Mutex::new(None);
    let mut parsed = PARSED.lock().map_err(|_| "another thread panicked")?;
    let parsed = parsed.get_or_insert_default();
    if !parsed.contains_key(name) {
        parsed.insert(name.into(), Op::parse(include_str!("../ops.txt"), name)?);
    }
    Ok(parsed[name].clone())
}

pub fn noise<T: Float>(
    device: &Device,
    centre: f32,
    shape: &[usize],
    seed: usize,
) -> Result<Tensor<T>> {
    let (noise, centre) = (op("noise")?, Tensor::from_slice(device, &[centre], &[])?);
    let arguments = noise.arguments().tensor("centre", &centre).dtype::<T>("T");
    let arguments = arguments
        .set("len", shape.iter().product::<usize>())
        .set("seed", seed);
    Ok(arguments.call::<Tensor<T>>()?.run()?.reshape(shape)?)
}

pub fn random<T: Float>(device: &Device, shape: &[usize], seed: usize) -> Result<Tensor<T>> {
    noise(device, 0.0, shape, seed)
}
