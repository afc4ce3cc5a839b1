//! Llama, whose layer most other families vary.

use anyhow::Result;
use serde_json::json;

use super::Family;
use crate::model::architecture::{Activation, Architecture, Attention, Branch, Feed, Layer, config::Config};

pub const LLAMA: Family = Family {
    architectures: &["LlamaForCausalLM"],
    model_types: &["llama"],
    defaults: || json!({"hidden_act": "silu", "max_position_embeddings": 2048}),
    quantisation: None,
    describe,
};

pub fn describe(config: &Config) -> Result<Architecture> {
    let has_bias = config.flag("attention_bias")?;
    let feed = dense(config, config.flag("mlp_bias")?)?;
    let layer = |_, plain| {
        Ok((Attention { has_input_bias: has_bias, has_output_bias: has_bias, ..plain }, feed.clone()))
    };
    stack(config, config.activation("hidden_act")?, layer)
}

pub fn dense(config: &Config, has_bias: bool) -> Result<Feed> {
    Ok(Feed::Dense { width: config.width("intermediate_size")?, has_bias })
}

/// Layers with a norm before each half. `halves` varies Llama's attention for a layer, and gives its feed.
pub fn stack(
    config: &Config,
    activation: Activation,
    halves: impl Fn(usize, Attention) -> Result<(Attention, Feed)>,
) -> Result<Architecture> {
    let plain = Attention::plain(config.heads()?);
    let rotary = config.rotary(plain.heads.size)?;
    let layer = |index| {
        let (attention, feed) =
            halves(index, Attention { scale: plain.scale * rotary.score_factor, ..plain })?;
        Ok(Layer {
            attention,
            attention_output_norm: None,
            branches: vec![Branch { input_norm: "post_attention_layernorm", feed, output_norm: None }],
            branches_output_norm: None,
            scale: None,
        })
    };
    let layers = (0..config.layer_count()?).map(layer).collect::<Result<_>>()?;
    config.model(layers, vec![rotary.frequencies], activation)
}
