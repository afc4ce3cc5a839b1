//! SmolLM3: Llama, with no rotary embedding in every fourth layer. Only those layers may have a window.

use anyhow::{Result, ensure};
use serde_json::json;

use super::{Family, llama};
use crate::model::architecture::{Architecture, Attention, config::Config};

pub const SMOLLM3: Family = Family {
    architectures: &["SmolLM3ForCausalLM"],
    model_types: &["smollm3"],
    defaults: || {
        json!({
            "vocab_size": 128_256, "hidden_size": 2048, "intermediate_size": 11_008, "num_hidden_layers": 36,
            "num_attention_heads": 16, "num_key_value_heads": 4, "hidden_act": "silu", "rope_theta": 2e6,
            "max_position_embeddings": 32_768, "no_rope_layer_interval": 4, "tie_word_embeddings": true,
        })
    },
    quantisation: None,
    describe,
};

fn describe(config: &Config) -> Result<Architecture> {
    let has_rotary = layers_with_rotary(config)?;
    let has_window =
        config.flag("use_sliding_window")? && config.optional::<usize>("sliding_window")?.is_some();
    let is_windowed = config.windowed_layers(|index| has_window && !has_rotary[index])?;
    let heads = config.heads()?;

    let mut model = llama::describe(config)?;
    // A rotary whose frequencies are all zero leaves queries and keys exactly as they are.
    model.rotaries.push(vec![0.0; heads.size / 2]);
    for (index, layer) in model.layers.iter_mut().enumerate() {
        layer.attention.is_windowed = is_windowed[index];
        if !has_rotary[index] {
            layer.attention.rotary = 1;
            layer.attention.scale = Attention::plain(heads).scale;
        }
    }
    config.model(model.layers, model.rotaries, model.activation)
}

/// Despite its name, `no_rope_layers` has a 1 for each layer that has a rotary.
fn layers_with_rotary(config: &Config) -> Result<Vec<bool>> {
    let count = config.layer_count()?;
    let Some(flags) = config.optional::<Vec<u8>>("no_rope_layers")? else {
        let interval = config.size("no_rope_layer_interval", 1 << 10)?;
        return Ok((1..=count).map(|number| !number.is_multiple_of(interval)).collect());
    };
    ensure!(flags.len() >= count, "no_rope_layers has {} entries for {count} layers", flags.len());
    Ok(flags.into_iter().map(|flag| flag != 0).collect())
}
