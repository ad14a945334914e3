//! Trains a small image network in candle, whose convolution, pooling and upsampling are opforge's.
//!
//! `cargo run --release -p opforge-candle --example train [--features cuda] [-- FIRST_STEP]`
//!
//! It fails unless the loss falls. Given a path, it also saves the first step's data, weights and
//! gradients there, for `check_gradients.py` to compare with PyTorch's.

mod network;

use std::collections::HashMap;

use candle_core::backprop::GradStore;
use candle_core::{Device, Result, Tensor, bail};
use indicatif::{ProgressBar, ProgressStyle};

use network::{Network, Opforge, Random};

const STEPS: u64 = 200;

fn main() -> Result<()> {
    let device = Device::cuda_if_available(0)?;
    let mut random = Random(1);
    let network = Network::new(8, &mut random, &device)?;
    let (test_pictures, test_discs) = random.batch(16, 32, &device)?;
    let test_loss = || {
        network
            .loss::<Opforge>(&test_pictures, &test_discs)?
            .to_scalar::<f32>()
    };
    let before = test_loss()?;

    let style = ProgressStyle::with_template("{bar:40} step {pos}/{len}, loss {msg}");
    let progress = ProgressBar::new(STEPS).with_style(style.expect("the template is valid"));
    for step in 0..STEPS {
        let (pictures, discs) = random.batch(16, 32, &device)?;
        let loss = network.loss::<Opforge>(&pictures, &discs)?;
        let gradients = loss.backward()?;
        if let (0, Some(path)) = (step, std::env::args().nth(1)) {
            save_step(&path, &network, [pictures, discs], &gradients)?;
        }
        network.descend(&gradients, 0.05)?;
        progress.set_message(format!("{:.4}", loss.to_scalar::<f32>()?));
        progress.inc(1);
    }
    progress.finish();

    let after = test_loss()?;
    println!(
        "On {:?}, the loss on unseen pictures went from {before:.4} to {after:.4}.",
        device.location()
    );
    if after.is_nan() || after > before / 3.0 {
        bail!("the loss did not fall to a third");
    }
    Ok(())
}

fn save_step(
    path: &str,
    network: &Network,
    [pictures, discs]: [Tensor; 2],
    gradients: &GradStore,
) -> Result<()> {
    let mut tensors = HashMap::from([
        ("pictures".to_owned(), pictures),
        ("discs".to_owned(), discs),
    ]);
    for (place, conv) in network.convs.iter().enumerate() {
        for (name, weight) in ["filters", "bias"].into_iter().zip(conv) {
            let gradient = gradients
                .get(weight)
                .expect("the loss depends on every weight");
            tensors.insert(format!("{name}{place}"), weight.detach());
            tensors.insert(format!("grad_{name}{place}"), gradient.clone());
        }
    }
    candle_core::safetensors::save(&tensors, path)
}
