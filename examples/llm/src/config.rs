//! What `config.json` says of a model.

use std::f32::consts::TAU;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;

use crate::folder::read_json;

#[derive(Clone, Deserialize)]
pub struct Config {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    max_position_embeddings: usize,
    sliding_window: Option<usize>,
    pub rms_norm_eps: f64,
    #[serde(default)]
    pub tie_word_embeddings: bool,
    rope_theta: Option<f32>,
    #[serde(alias = "rope_parameters")]
    rope_scaling: Option<Rope>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Rope {
    #[serde(alias = "type")]
    rope_type: String,
    rope_theta: Option<f32>,
    factor: f32,
    low_freq_factor: f32,
    high_freq_factor: f32,
    original_max_position_embeddings: f32,
}

impl Config {
    pub fn read(path: &Path) -> Result<Self> {
        Self::of(read_json(path)?).with_context(|| path.display().to_string())
    }

    fn of(json: Value) -> Result<Self> {
        let kind = &json["model_type"];
        ensure!(
            kind == "llama" || kind == "mistral",
            "the architecture is {kind}, not \"llama\" or \"mistral\""
        );
        for (key, usual) in [
            ("hidden_act", "silu".into()),
            ("attention_bias", false.into()),
            ("mlp_bias", false.into()),
            ("quantization_config", Value::Null),
        ] {
            ensure!(
                json[key].is_null() || json[key] == usual,
                "`{key}` is {}, which this model has no op for",
                json[key]
            );
        }
        let config: Self = serde_json::from_value(json)?;
        let (heads, groups) = (config.num_attention_heads, config.key_heads());
        ensure!(
            heads > 0 && heads.is_multiple_of(groups),
            "{heads} heads cannot share {groups} keys"
        );
        config.frequencies()?;
        Ok(config)
    }

    pub fn key_heads(&self) -> usize {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads)
    }

    pub fn head_size(&self) -> usize {
        self.head_dim
            .unwrap_or(self.hidden_size / self.num_attention_heads)
    }

    /// The most tokens. Within a sliding window, every token sees all those before it.
    pub fn context(&self) -> usize {
        self.max_position_embeddings
            .min(self.sliding_window.unwrap_or(usize::MAX))
    }

    pub fn check_prompt(&self, tokens: usize) -> Result<()> {
        let context = self.context();
        ensure!(tokens > 0, "the prompt has no tokens");
        ensure!(
            tokens <= context,
            "the prompt has {tokens} tokens, but the model's context is {context}"
        );
        Ok(())
    }

    /// The angle by which each pair of features turns from one position to the next.
    pub fn frequencies(&self) -> Result<Vec<f32>> {
        let (rope, size) = (
            self.rope_scaling.clone().unwrap_or_default(),
            self.head_size(),
        );
        let theta = rope.rope_theta.or(self.rope_theta).unwrap_or(10_000.0);
        let frequency = |pair: usize| {
            let plain = theta.powf((2 * pair) as f32 / size as f32).recip();
            // Llama 3 slows the pairs that turn few times within its first context.
            let turns = rope.original_max_position_embeddings * plain / TAU;
            let kept =
                (turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor);
            let kept = match &*rope.rope_type {
                "" | "default" => return Ok(plain),
                "linear" => 0.0,
                "llama3" => kept.clamp(0.0, 1.0),
                other => bail!("the rotary scaling is \"{other}\", not \"linear\" or \"llama3\""),
            };
            Ok(plain * (kept + (1.0 - kept) / rope.factor))
        };
        (0..size / 2).map(frequency).collect()
    }
}
