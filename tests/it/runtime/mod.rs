//! The runtime: layouts, caches, set-up, threads, streams, graphs and faults.

/// Makes each function two tests: `name::cpu`, and `name::gpu` on a stream of its own.
macro_rules! on_both_devices {
    ($(fn $name:ident($device:ident) $body:block)*) => {$(
        mod $name {
            use super::*;

            fn test($device: &Device) -> Result<()> $body

            #[test]
            fn cpu() -> Result<()> {
                test(&Device::cpu())
            }

            #[test]
            #[ignore = "needs a GPU"]
            fn gpu() -> Result<()> {
                test(&own_stream()?)
            }
        }
    )*};
}

mod calls;
mod checking;
pub mod child;
mod command;
mod disk_cache;
mod faults;
mod graphs;
mod layouts;
mod names;
mod recompiles;
mod setup;
mod streams;
mod stubs;
mod subjects;
mod text;

use opforge::{Device, Result, Tensor};

/// GPU 0 on a new stream, so that a test's faults and captures reach no other test.
pub fn own_stream() -> Result<Device> {
    let shared = Device::cuda(0)?;
    Device::from_stream(shared.stream().unwrap().context().new_stream()?)
}

/// 0, 1, 2 and so on.
fn counting(device: &Device, shape: &[usize]) -> Result<Tensor<f32>> {
    let values: Vec<_> = (0..shape.iter().product())
        .map(|at: usize| at as f32)
        .collect();
    Tensor::from_slice(device, &values, shape)
}

/// Fixed values whose sums depend on their order.
fn ragged(device: &Device, shape: &[usize]) -> Result<Tensor<f32>> {
    let values: Vec<_> = (0..shape.iter().product())
        .map(|at: usize| (at as f32 * 0.37).sin())
        .collect();
    Tensor::from_slice(device, &values, shape)
}

fn bits(tensor: &Tensor<f32>) -> Result<Vec<u32>> {
    Ok(tensor.to_vec()?.into_iter().map(f32::to_bits).collect())
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T>, words: &[&str]) {
    let message = result.unwrap_err().to_string();
    for word in words {
        assert!(message.contains(word), "`{word}` is not in: {message}");
    }
}
