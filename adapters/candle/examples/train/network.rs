//! A small network that finds a disc in a noisy picture, and its data.

use candle_core::backprop::GradStore;
use candle_core::{Device, Result, Tensor, Var};
use opforge::ops;
use opforge_candle::apply;

/// The ops that the network is made of.
pub trait Layers {
    /// A 3×3 convolution that keeps the size.
    fn conv(x: &Tensor, filters: &Tensor, bias: Option<&Tensor>, groups: usize) -> Result<Tensor>;
    /// The largest of each 2×2 block.
    fn pool(x: &Tensor) -> Result<Tensor>;
    /// Each pixel as a 2×2 block.
    fn upsample(x: &Tensor) -> Result<Tensor>;
}

pub struct Opforge;

impl Layers for Opforge {
    fn conv(x: &Tensor, filters: &Tensor, bias: Option<&Tensor>, groups: usize) -> Result<Tensor> {
        let options = ops::Conv2d::new().pad([1, 1]).groups(groups);
        apply::<ops::conv2d>((x, filters, bias, options))
    }

    fn pool(x: &Tensor) -> Result<Tensor> {
        apply::<ops::max_pool2d>((x, ops::MaxPool2d::new([2, 2])))
    }

    fn upsample(x: &Tensor) -> Result<Tensor> {
        apply::<ops::upsample_nearest>((x, 2, 1.0))
    }
}

/// A seeded generator, so that every run on every device sees the same numbers.
pub struct Random(pub u64);

impl Random {
    /// Uniform in -1..1.
    fn next(&mut self) -> f32 {
        self.0 = self
            .0
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1);
        (self.0 >> 40) as f32 / (1 << 23) as f32 - 1.0
    }

    pub fn tensor(&mut self, shape: &[usize], scale: f32, device: &Device) -> Result<Tensor> {
        let values = (0..shape.iter().product()).map(|_: usize| scale * self.next());
        Tensor::from_vec(values.collect(), shape, device)
    }

    /// Noisy pictures of discs, and the clean discs.
    pub fn batch(
        &mut self,
        count: usize,
        side: usize,
        device: &Device,
    ) -> Result<(Tensor, Tensor)> {
        let mut discs = Vec::new();
        for _ in 0..count {
            let [row, col, radius] =
                [0.5, 0.5, 0.25].map(|mean| side as f32 * mean * (1.0 + 0.4 * self.next()));
            let inside =
                |at: usize| ((at / side) as f32 - row).hypot((at % side) as f32 - col) < radius;
            discs.extend((0..side * side).map(|at| f32::from(inside(at))));
        }
        let discs = Tensor::from_vec(discs, (count, 1, side, side), device)?;
        Ok(((&discs + self.tensor(discs.dims(), 1.0, device)?)?, discs))
    }
}

pub struct Network {
    channels: usize,
    /// The filters and the bias of each convolution.
    pub convs: Vec<[Var; 2]>,
}

impl Network {
    pub fn new(channels: usize, random: &mut Random, device: &Device) -> Result<Self> {
        // The second convolution is depthwise.
        let sizes = [
            (channels, 1),
            (channels, 1),
            (channels, channels),
            (1, channels),
        ];
        let convs = sizes.into_iter().map(|(outputs, inputs)| {
            let filters = random.tensor(
                &[outputs, inputs, 3, 3],
                (3.0 / (9 * inputs) as f32).sqrt(),
                device,
            )?;
            let bias = random.tensor(&[outputs], 0.1, device)?;
            Ok([Var::from_tensor(&filters)?, Var::from_tensor(&bias)?])
        });
        Ok(Self {
            channels,
            convs: convs.collect::<Result<_>>()?,
        })
    }

    /// The mean squared error.
    pub fn loss<L: Layers>(&self, pictures: &Tensor, discs: &Tensor) -> Result<Tensor> {
        let conv = |place: usize, x: &Tensor, groups| {
            let [filters, bias] = &self.convs[place];
            L::conv(x, filters, Some(bias), groups)
        };
        let x = L::pool(&conv(0, pictures, 1)?.relu()?)?;
        let x = conv(1, &x, self.channels)?.relu()?;
        let x = L::upsample(&conv(2, &x, 1)?.relu()?)?;
        (conv(3, &x, 1)? - discs)?.sqr()?.mean_all()
    }

    /// One step of gradient descent.
    pub fn descend(&self, gradients: &GradStore, rate: f64) -> Result<()> {
        self.convs.iter().flatten().try_for_each(|weight| {
            let gradient = gradients
                .get(weight)
                .expect("the loss depends on every weight");
            weight.set(&(weight.detach() - (gradient.detach() * rate)?)?)
        })
    }
}
