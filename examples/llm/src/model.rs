//! The weights, and one step through them.

use anyhow::{Result, ensure};
use opforge::{AsView, Device, Float, Tensor};

use crate::Config;
use crate::ops::{
    attend, copy, embed, gate, noise, norm, project, project_and_gate, project4, quantize,
    turn_and_store, turns,
};

/// The positions in one page of the cache.
const PAGE: usize = 64;

/// Gives the tensor that Hugging Face's Llama calls by a name. It must have the shape given.
pub type Source<'a, T> = &'a mut dyn FnMut(&str, &[usize]) -> Result<Tensor<T>>;

/// Random weights, which serve for timing.
pub fn made_up<T: Float>(device: &Device) -> impl FnMut(&str, &[usize]) -> Result<Tensor<T>> {
    let mut seed = 0;
    move |_, shape| {
        seed += 1;
        Ok(noise::call(shape.iter().product(), seed)
            .on(device)
            .run()?
            .reshape(shape)?)
    }
}

enum Matrix<T> {
    Whole(Tensor<T>),
    Packed(Tensor<u8>, Tensor<T>, Tensor<u8>),
}

impl<T: Float> Matrix<T> {
    fn packed(weight: &Tensor<T>) -> Result<Self> {
        let group = 1 << weight.shape()[1].trailing_zeros().clamp(1, 7);
        let (codes, scales, zeros) = quantize(weight, group)?;
        Ok(Self::Packed(codes, scales, zeros))
    }

    fn times(&self, x: &dyn AsView<T>, onto: Option<&dyn AsView<T>>) -> opforge::Result<Tensor<T>> {
        match self {
            Self::Whole(weight) => project(x, weight, onto),
            Self::Packed(codes, scales, zeros) => project4(x, codes, scales, zeros, onto),
        }
    }

    fn gated(&self, x: &Tensor<T>) -> opforge::Result<Tensor<T>> {
        match self {
            Self::Whole(weight) => project_and_gate(x, weight),
            Self::Packed(..) => gate(&self.times(x, None)?),
        }
    }

    fn bytes(&self) -> usize {
        let len = |shape: &[usize]| shape.iter().product::<usize>();
        match self {
            Self::Whole(weight) => len(weight.shape()) * size_of::<T>(),
            Self::Packed(codes, scales, _) => {
                len(codes.shape()) + len(scales.shape()) * (size_of::<T>() + 1)
            }
        }
    }
}

struct Layer<T> {
    attention_gain: Tensor<T>,
    heads: Matrix<T>,
    out: Matrix<T>,
    mlp_gain: Tensor<T>,
    gate_and_up: Matrix<T>,
    down: Matrix<T>,
}

pub struct Model<T> {
    pub config: Config,
    embedding: Tensor<T>,
    layers: Vec<Layer<T>>,
    last_gain: Tensor<T>,
    /// `None` if it is the embedding.
    unembedding: Option<Matrix<T>>,
    frequencies: Tensor<f32>,
}

/// What one sequence keeps between steps.
pub struct Cache<T> {
    /// The keys and the values of each layer.
    layers: Vec<[Tensor<T>; 2]>,
    /// The page of each [`PAGE`] positions. A server would share the pages out among its sequences.
    pages: Tensor<u32>,
    /// How many positions are filled. It stays on the device, so that a graph can move it.
    pub start: Tensor<u32>,
}

impl<T: Float> Model<T> {
    pub fn new(
        device: &Device,
        config: Config,
        source: Source<T>,
        four_bits: bool,
    ) -> Result<Self> {
        let (width, inner, vocabulary) = (
            config.hidden_size,
            config.intermediate_size,
            config.vocab_size,
        );
        let [queries, keys] = [config.num_attention_heads, config.key_heads()]
            .map(|heads| heads * config.head_size());
        // Matrices that multiply the same input are stacked, and so take one kernel.
        let mut stack = |prefix: &str, parts: &[(&str, usize)], columns: &[usize]| {
            let rows = parts.iter().map(|part| part.1).sum();
            let (mut whole, mut first) = (None, 0);
            for &(name, len) in parts {
                let (name, shape) = (format!("{prefix}{name}.weight"), [&[len], columns].concat());
                let part = source(&name, &shape)?;
                ensure!(
                    part.shape() == shape,
                    "`{name}` has shape {:?}, but the config gives {shape:?}",
                    part.shape()
                );
                let whole = match &mut whole {
                    Some(whole) => whole,
                    none => none.insert(Tensor::zeros(device, &[&[rows], columns].concat())?),
                };
                copy::call(&part).run_into(&mut whole.view_mut().narrow(0, first, len)?)?;
                first += len;
            }
            anyhow::Ok(whole.expect("a stack has a part"))
        };
        let matrix = |weight| {
            if four_bits {
                Matrix::packed(&weight)
            } else {
                Ok(Matrix::Whole(weight))
            }
        };
        let mut layers = Vec::new();
        for layer in 0..config.num_hidden_layers {
            let (at, attention, mlp) = &(
                format!("model.layers.{layer}."),
                format!("model.layers.{layer}.self_attn."),
                format!("model.layers.{layer}.mlp."),
            );
            layers.push(Layer {
                attention_gain: stack(at, &[("input_layernorm", width)], &[])?,
                heads: matrix(stack(
                    attention,
                    &[("q_proj", queries), ("k_proj", keys), ("v_proj", keys)],
                    &[width],
                )?)?,
                out: matrix(stack(attention, &[("o_proj", width)], &[queries])?)?,
                mlp_gain: stack(at, &[("post_attention_layernorm", width)], &[])?,
                gate_and_up: matrix(stack(
                    mlp,
                    &[("gate_proj", inner), ("up_proj", inner)],
                    &[width],
                )?)?,
                down: matrix(stack(mlp, &[("down_proj", width)], &[inner])?)?,
            });
        }
        let embedding = stack("model.", &[("embed_tokens", vocabulary)], &[width])?;
        let unembedding = match config.tie_word_embeddings {
            true => four_bits.then(|| Matrix::packed(&embedding)).transpose()?,
            false => Some(matrix(stack("", &[("lm_head", vocabulary)], &[width])?)?),
        };
        Ok(Self {
            last_gain: stack("model.", &[("norm", width)], &[])?,
            frequencies: Tensor::from_vec(
                device,
                config.frequencies()?,
                &[config.head_size() / 2],
            )?,
            config,
            embedding,
            layers,
            unembedding,
        })
    }

    pub fn device(&self) -> &Device {
        self.embedding.device()
    }

    /// The bytes of the matrices, all of which each step reads.
    pub fn bytes(&self) -> usize {
        let matrices = self
            .layers
            .iter()
            .flat_map(|layer| [&layer.heads, &layer.out, &layer.gate_and_up, &layer.down]);
        let tied = self.config.vocab_size * self.config.hidden_size * size_of::<T>();
        matrices.map(Matrix::bytes).sum::<usize>()
            + self.unembedding.as_ref().map_or(tied, Matrix::bytes)
    }

    /// An empty cache with room for so many `positions`. Few sizes occur, so runs share their kernels.
    pub fn cache(&self, positions: usize) -> Result<Cache<T>> {
        let (device, count) = (self.device(), positions.div_ceil(PAGE).next_power_of_two());
        let zeros = || {
            Tensor::zeros(
                device,
                &[
                    count,
                    PAGE,
                    self.config.key_heads(),
                    self.config.head_size(),
                ],
            )
        };
        Ok(Cache {
            layers: self
                .layers
                .iter()
                .map(|_| Ok([zeros()?, zeros()?]))
                .collect::<Result<_>>()?,
            pages: Tensor::from_vec(device, (0..count as u32).rev().collect(), &[count])?,
            start: Tensor::zeros(device, &[])?,
        })
    }

    /// Stores `tokens` in the cache from its `start`, and gives the logits of the token after them.
    pub fn logits(&self, tokens: &Tensor<u32>, cache: &mut Cache<T>) -> opforge::Result<Tensor<T>> {
        let (
            Cache {
                layers,
                pages,
                start,
            },
            eps,
        ) = (cache, self.config.rms_norm_eps);
        let mut x = embed(&self.embedding, tokens)?;
        let turns = turns(start, &self.frequencies, tokens.shape()[0])?;
        for (layer, [keys, values]) in self.layers.iter().zip(layers) {
            let heads = layer
                .heads
                .times(&norm(&x, &layer.attention_gain, eps)?, None)?;
            let queries = turn_and_store(&heads, &turns, keys, values, pages, start)?;
            let attended = attend(&queries, keys, values, pages, start)?;
            x = layer.out.times(&attended, Some(&x))?;
            let inner = layer.gate_and_up.gated(&norm(&x, &layer.mlp_gain, eps)?)?;
            x = layer.down.times(&inner, Some(&x))?;
        }
        let last = x.view().narrow(0, tokens.shape()[0] - 1, 1)?;
        let last = norm(&last, &self.last_gain, eps)?;
        match &self.unembedding {
            Some(matrix) => matrix.times(&last, None),
            None => project(&last, &self.embedding, None),
        }
    }
}
