//! `config.json`, read into the sizes that the model and the memory estimate need.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;
use weft_core::{blocks::BLOCK_TOKENS, model::read_json};

use super::rope::RopeParameters;
use crate::{
    Dtype,
    ops::Heads,
    parallel::{HeadShare, Shard},
};

#[derive(Clone, Debug)]
pub struct ModelConfig {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub layers: usize,
    pub heads: Heads,
    pub max_positions: usize,
    pub norm_epsilon: f32,
    /// The rotary angle per position, for each pair of a head's dimensions.
    pub rotary_frequencies: Vec<f32>,
    pub tied_embeddings: bool,
    /// The format that the checkpoint says its weights have.
    pub dtype: Dtype,
}

#[derive(Deserialize)]
struct Family {
    model_type: Option<String>,
    architectures: Option<Vec<String>>,
    quantization_config: Option<Value>,
}

/// Absent fields mean what they mean to `transformers`.
#[derive(Deserialize)]
struct LlamaConfig {
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    max_position_embeddings: Option<usize>,
    rms_norm_eps: Option<f32>,
    hidden_act: Option<String>,
    attention_bias: Option<bool>,
    mlp_bias: Option<bool>,
    tie_word_embeddings: Option<bool>,
    rope_theta: Option<f32>,
    rope_scaling: Option<RopeParameters>,
    rope_parameters: Option<RopeParameters>,
    dtype: Option<String>,
    torch_dtype: Option<String>,
}

impl ModelConfig {
    pub fn read(path: &Path) -> Result<Self> {
        let unservable = || format!("cannot serve {}", path.display());
        read_json::<Family>(path)?.check().with_context(unservable)?;
        read_json::<LlamaConfig>(path)?.resolve().with_context(unservable)
    }

    pub fn check_ranks(&self, ranks: usize) -> Result<()> {
        let most = self.heads.query.min(self.intermediate_size).min(self.vocab_size);
        ensure!(ranks <= most, "--tp {ranks} is more than this model can be split into; the most is {most}");
        Ok(())
    }

    /// The size of one rank's weights.
    pub fn weight_bytes(&self, shard: Shard, dtype: Dtype) -> u64 {
        let heads = HeadShare::new(self.heads, shard).heads;
        let layer = heads.qkv_width() + heads.query_width() + 3 * shard.of(self.intermediate_size).len() + 2;
        let tables = if self.tied_embeddings { 1 } else { 2 } * shard.of(self.vocab_size).len();
        ((self.layers * layer + tables + 1) * self.hidden_size * dtype.bytes()) as u64
    }

    /// The size of one block of one rank's KV cache, in all layers.
    pub fn block_bytes(&self, shard: Shard, dtype: Dtype) -> u64 {
        let heads = HeadShare::new(self.heads, shard).heads;
        (self.layers * 2 * heads.key_width() * BLOCK_TOKENS * dtype.bytes()) as u64
    }
}

impl Family {
    fn check(&self) -> Result<()> {
        let architecture = self.architectures.iter().flatten().next().map(String::as_str);
        match (architecture, self.model_type.as_deref()) {
            (Some("LlamaForCausalLM"), _) | (None, Some("llama")) => {}
            (Some(other), _) | (None, Some(other)) => {
                bail!("its architecture is {other}, and Weft supports LlamaForCausalLM")
            }
            (None, None) => bail!("it names no architecture, and Weft supports LlamaForCausalLM"),
        }
        if let Some(quantization) = &self.quantization_config {
            bail!(
                "its weights are quantised ({}), and Weft reads bf16, f16 and f32",
                quantization["quant_method"]
            );
        }
        Ok(())
    }
}

impl LlamaConfig {
    fn resolve(self) -> Result<ModelConfig> {
        let activation = self.hidden_act.as_deref().unwrap_or("silu");
        ensure!(activation == "silu", "hidden_act is {activation}, and Weft supports silu");
        for (name, bias) in [("attention_bias", self.attention_bias), ("mlp_bias", self.mlp_bias)] {
            ensure!(bias != Some(true), "{name} is true, and Weft supports Llama without biases");
        }
        let (query, max_positions) = (self.num_attention_heads, self.max_position_embeddings.unwrap_or(2048));
        let heads = Heads {
            query,
            key: self.num_key_value_heads.unwrap_or(query),
            size: self.head_dim.unwrap_or(self.hidden_size / query.max(1)),
        };
        for (name, size, limit) in [
            ("vocab_size", self.vocab_size, 1 << 22),
            ("hidden_size", self.hidden_size, 1 << 17),
            ("intermediate_size", self.intermediate_size, 1 << 20),
            ("num_hidden_layers", self.num_hidden_layers, 1 << 10),
            ("num_attention_heads", heads.query, 1 << 10),
            ("num_key_value_heads", heads.key, heads.query),
            ("head_dim", heads.size, 1 << 9),
            ("max_position_embeddings", max_positions, 1 << 24),
        ] {
            ensure!((1..=limit).contains(&size), "{name} is {size}, and must be 1 to {limit}");
        }
        ensure!(query.is_multiple_of(heads.key), "{query} heads cannot form {} equal groups", heads.key);
        ensure!(heads.size.is_multiple_of(2), "head_dim is {}, and rotary embeddings need pairs", heads.size);

        let rope = self.rope_scaling.or(self.rope_parameters).unwrap_or_default();
        Ok(ModelConfig {
            vocab_size: self.vocab_size,
            hidden_size: self.hidden_size,
            intermediate_size: self.intermediate_size,
            layers: self.num_hidden_layers,
            heads,
            max_positions,
            norm_epsilon: self.rms_norm_eps.unwrap_or(1e-6),
            rotary_frequencies: rope.frequencies(self.rope_theta, heads.size)?,
            tied_embeddings: self.tie_word_embeddings.unwrap_or(false),
            dtype: match self.dtype.or(self.torch_dtype).as_deref() {
                Some("bfloat16") => Dtype::Bf16,
                Some("float16") => Dtype::F16,
                _ => Dtype::F32,
            },
        })
    }
}
