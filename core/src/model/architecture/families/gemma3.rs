//! Gemma 3: norms before and after each half, and windowed layers with a rotary of their own.

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::json;

use super::{Family, llama};
use crate::model::architecture::{
    Architecture, Attention, Branch, Feed, Heads, Layer,
    config::Config,
    rope::{Rope, Rotary},
};

pub const GEMMA3: Family = Family {
    architectures: &["Gemma3ForCausalLM", "Gemma3ForConditionalGeneration"],
    model_types: &["gemma3_text"],
    defaults: || {
        json!({
            "vocab_size": 262_208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
            "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256,
            "hidden_activation": "gelu_pytorch_tanh", "max_position_embeddings": 131_072, "tie_word_embeddings": true,
            "sliding_window": 4096, "sliding_window_pattern": 6, "rope_theta": 1e6, "rope_local_base_freq": 1e4,
        })
    },
    quantisation: None,
    describe,
};

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Ropes {
    full_attention: Option<Rope>,
    sliding_attention: Option<Rope>,
}

fn describe(config: &Config) -> Result<Architecture> {
    config.only("use_bidirectional_attention", &[false.into()])?;
    let (heads, pattern) = (config.heads()?, config.size("sliding_window_pattern", 1 << 10)?);
    let scale = config.get::<f32>("query_pre_attn_scalar")?.powf(-0.5);
    ensure!(scale.is_finite(), "query_pre_attn_scalar must be above 0");
    let (mut rotaries, mut layers) = (Vec::new(), Vec::new());
    for is_windowed in config.windowed_layers(|index| !(index + 1).is_multiple_of(pattern))? {
        let attention = attention(config, heads, is_windowed, scale, &mut rotaries)?;
        layers.push(layer(attention, llama::dense(config, false)?));
    }
    Ok(Architecture { norm_offset: 1.0, ..model(config, layers, rotaries)? })
}

/// Adds the layer's rotary to `rotaries`, unless it is among them.
pub fn attention(
    config: &Config,
    heads: Heads,
    is_windowed: bool,
    scale: f32,
    rotaries: &mut Vec<Vec<f32>>,
) -> Result<Attention> {
    let ropes: Ropes = config.optional("rope_parameters")?.unwrap_or_default();
    let (rope, theta) = if is_windowed {
        (ropes.sliding_attention, "rope_local_base_freq")
    } else {
        (config.optional("rope_scaling")?.or(ropes.full_attention), "rope_theta")
    };
    let Rotary { frequencies, score_factor } =
        config.rotary_of(rope.unwrap_or_default(), theta, heads.size)?;
    let rotary = rotaries.iter().position(|known| *known == frequencies).unwrap_or_else(|| {
        rotaries.push(frequencies);
        rotaries.len() - 1
    });
    let has_bias = config.flag("attention_bias")?;
    Ok(Attention {
        rotary,
        scale: scale * score_factor,
        is_windowed,
        has_input_bias: has_bias,
        has_output_bias: has_bias,
        norms_heads: true,
        ..Attention::plain(heads)
    })
}

pub fn layer(attention: Attention, feed: Feed) -> Layer {
    Layer {
        attention,
        attention_output_norm: Some("post_attention_layernorm"),
        branches: vec![Branch { input_norm: "pre_feedforward_layernorm", feed, output_norm: None }],
        branches_output_norm: Some("post_feedforward_layernorm"),
        scale: None,
    }
}

pub fn model(config: &Config, layers: Vec<Layer>, rotaries: Vec<Vec<f32>>) -> Result<Architecture> {
    config.only("attn_logit_softcapping", &[])?;
    let model = config.model(layers, rotaries, config.activation("hidden_activation")?)?;
    let logit_cap = config.optional("final_logit_softcapping")?;
    ensure!(logit_cap.is_none_or(|cap| cap > 0.0), "final_logit_softcapping must be above 0");
    Ok(Architecture { embedding_scale: (model.hidden_size as f32).sqrt(), logit_cap, ..model })
}
