//! From a prompt to a stream of tokens.

use anyhow::{Context, Result, ensure};
use opforge::cudarc::driver::CudaGraph;
use opforge::cudarc::driver::sys::CUgraphInstantiate_flags as Flags;
use opforge::cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
use opforge::{Float, Tensor};

use crate::model::{Cache, Model};
use crate::ops::sample;

/// The most tokens of a prompt that go through the model at once, which bounds the activations.
const CHUNK: usize = 4096;

#[derive(Clone, Copy, clap::Args)]
pub struct Sampling {
    /// Divides the logits. At 0, the likeliest token is always taken
    #[arg(long, default_value_t = 0.0)]
    pub temperature: f64,
    /// Draws from only this many of the likeliest tokens
    #[arg(long, default_value_t = 50)]
    pub top_k: usize,
    /// And of those, from the fewest that have this share of their probability
    #[arg(long, default_value_t = 0.95)]
    pub top_p: f64,
    /// One seed always gives one answer
    #[arg(long, default_value_t = 0)]
    pub seed: i64,
}

impl Sampling {
    pub const GREEDY: Self = Self {
        temperature: 0.0,
        top_k: 1,
        top_p: 1.0,
        seed: 0,
    };
}

/// An iterator over the tokens that follow a prompt.
pub struct Generation<'a, T> {
    /// One step on the latest token. It comes first, so that it goes before the memory that it uses.
    graph: Option<CudaGraph>,
    model: &'a Model<T>,
    sampling: Sampling,
    cache: Cache<T>,
    prompt: Vec<u32>,
    latest: Tensor<u32>,
    given: usize,
    most: usize,
}

impl<'a, T: Float> Generation<'a, T> {
    /// Gives `most` tokens, or as many as the model's context has room for.
    pub fn new(
        model: &'a Model<T>,
        prompt: &[u32],
        most: usize,
        sampling: Sampling,
    ) -> Result<Self> {
        let (len, context) = (prompt.len(), model.config.context());
        model.config.check_prompt(len)?;
        let Sampling {
            temperature,
            top_k,
            top_p,
            ..
        } = sampling;
        ensure!(
            temperature >= 0.0,
            "the temperature is {temperature}, but must be at least 0"
        );
        ensure!(top_k > 0, "top-k is 0, but must be at least 1");
        ensure!(
            (0.0..=1.0).contains(&top_p),
            "top-p is {top_p}, but must lie from 0 to 1"
        );
        let most = most.min(context - len + 1);
        Ok(Self {
            graph: None,
            model,
            sampling,
            cache: model.cache(len + most)?,
            prompt: prompt.to_vec(),
            latest: Tensor::zeros(model.device(), &[1])?,
            given: 0,
            most,
        })
    }

    /// Takes `tokens`, or else the latest, and draws the next in its place. The host sees none of it.
    fn step(&mut self, tokens: Option<&Tensor<u32>>) -> opforge::Result<()> {
        let tokens = tokens.unwrap_or(&self.latest);
        let (logits, count) = (
            self.model.logits(tokens, &mut self.cache)?,
            tokens.shape()[0],
        );
        let Sampling {
            temperature,
            top_k,
            top_p,
            seed,
        } = self.sampling;
        let k = if temperature == 0.0 {
            1
        } else {
            top_k.min(logits.shape()[1])
        };
        sample(
            &logits,
            &mut self.latest,
            &mut self.cache.start,
            count,
            k,
            top_p,
            temperature,
            seed,
        )
    }

    fn advance(&mut self) -> Result<u32> {
        let device = self.model.device();
        match (self.given, device.stream(), &self.graph) {
            (0, ..) => {
                for chunk in std::mem::take(&mut self.prompt).chunks(CHUNK) {
                    self.step(Some(&Tensor::from_slice(device, chunk, &[chunk.len()])?))?;
                }
            }
            // The first step on one token compiles its kernels, which a capture could not.
            (1, ..) | (_, None, _) => self.step(None)?,
            (.., Some(graph)) => graph.launch()?,
            (_, Some(stream), None) => {
                stream.begin_capture(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
                let captured = self.step(None);
                let graph =
                    stream.end_capture(Flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH);
                captured?;
                self.graph
                    .insert(graph?.context("nothing was captured")?)
                    .launch()?;
            }
        }
        Ok(self.latest.to_vec()?[0])
    }
}

impl<T: Float> Iterator for Generation<'_, T> {
    type Item = Result<u32>;

    fn next(&mut self) -> Option<Result<u32>> {
        let token = (self.given < self.most).then(|| self.advance())?;
        self.given = if token.is_ok() {
            self.given + 1
        } else {
            self.most
        };
        Some(token)
    }
}
