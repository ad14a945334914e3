//! opforge's ops beside candle's own, on candle's tensors and through candle's autograd.
//!
//! `cargo bench -p opforge-candle --features cuda`. Without the feature, or with `-- cpu`, it times
//! the CPU.

#[path = "../examples/train/network.rs"]
mod network;
mod timing;

use candle_core::{Device, Result, Tensor, Var};

use network::{Layers, Network, Opforge, Random};

struct Candle;

impl Layers for Candle {
    fn conv(x: &Tensor, filters: &Tensor, bias: Option<&Tensor>, groups: usize) -> Result<Tensor> {
        let y = x.conv2d(filters, 1, 1, 1, groups)?;
        match bias {
            Some(bias) => y.broadcast_add(&bias.reshape(((), 1, 1))?),
            None => Ok(y),
        }
    }

    fn pool(x: &Tensor) -> Result<Tensor> {
        x.max_pool2d(2)
    }

    fn upsample(x: &Tensor) -> Result<Tensor> {
        x.upsample_nearest2d(2 * x.dim(2)?, 2 * x.dim(3)?)
    }
}

fn row(
    name: &str,
    device: &Device,
    candle: &dyn Fn() -> Result<Tensor>,
    ours: &dyn Fn() -> Result<Tensor>,
) -> Result<()> {
    timing::row(name, device, 1e-3, candle, ours)
}

/// All the gradients of the sum of `y`; gives that of `of`.
fn backward(y: &Tensor, of: &Var) -> Result<Tensor> {
    Ok(y.backward()?.remove(of).expect("`y` depends on it"))
}

/// The weights stay as they are, so that both sides compute the same loss.
fn train_step<L: Layers>(
    network: &Network,
    (pictures, discs): &(Tensor, Tensor),
) -> Result<Tensor> {
    let loss = network.loss::<L>(pictures, discs)?;
    network.descend(&loss.backward()?, 0.0)?;
    Ok(loss)
}

fn main() -> Result<()> {
    let device = &match std::env::args().any(|arg| arg == "cpu") {
        true => Device::Cpu,
        false => Device::cuda_if_available(0)?,
    };
    let batch = if device.is_cpu() { 2 } else { 32 };
    let mut random = Random(1);
    let x = Var::from_tensor(&random.tensor(&[batch, 64, 56, 56], 1.0, device)?)?;
    let depthwise = Var::from_tensor(&random.tensor(&[64, 1, 3, 3], 1.0, device)?)?;
    let dense = random.tensor(&[64, 64, 3, 3], 1.0, device)?;
    println!("{:?}, f32 {:?}", device.location(), x.dims());
    println!("| | candle, ms | opforge, ms | speed-up |\n|---|---|---|---|");

    row(
        "3×3 convolution, forward",
        device,
        &|| Candle::conv(&x, &dense, None, 1),
        &|| Opforge::conv(&x, &dense, None, 1),
    )?;
    let theirs = || Candle::conv(&x, &depthwise, None, 64);
    let ours = || Opforge::conv(&x, &depthwise, None, 64);
    row("depthwise 3×3, forward", device, &theirs, &ours)?;
    let (theirs, ours) = (theirs()?, ours()?);
    row(
        "depthwise 3×3, backward",
        device,
        &|| backward(&theirs, &depthwise),
        &|| backward(&ours, &depthwise),
    )?;
    let (theirs, ours) = (Candle::upsample(&x)?, Opforge::upsample(&x)?);
    row(
        "nearest ×2, backward",
        device,
        &|| backward(&theirs, &x),
        &|| backward(&ours, &x),
    )?;

    let network = Network::new(8, &mut random, device)?;
    let data = random.batch(16, 32, device)?;
    row(
        "a step of the training example",
        device,
        &|| train_step::<Candle>(&network, &data),
        &|| train_step::<Opforge>(&network, &data),
    )
}
