//! Gemma 4: Gemma 3's layer, with wider heads where it sees everything. The large models may add experts
//! beside the dense block. The small ones have embeddings for each layer, and last layers that cache nothing.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use serde_json::{Map, Value, json};

use super::{Family, gemma3};
use crate::model::architecture::{
    Architecture, Attention, Branch, Experts, Feed, Heads, Layer, Router, Storage, config::Config,
};

pub const GEMMA4: Family = Family {
    architectures: &["Gemma4ForCausalLM", "Gemma4ForConditionalGeneration"],
    model_types: &["gemma4_text"],
    defaults: || {
        json!({
            "vocab_size": 262_144, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30,
            "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "global_head_dim": 512,
            "hidden_activation": "gelu_pytorch_tanh", "max_position_embeddings": 131_072, "tie_word_embeddings": true,
            "sliding_window": 512, "num_kv_shared_layers": 0,
            "hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262_144,
            "rope_parameters": {
                "sliding_attention": {"rope_theta": 1e4},
                "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
            },
        })
    },
    quantisation: None,
    describe,
};

fn describe(config: &Config) -> Result<Architecture> {
    config.only("use_bidirectional_attention", &["vision".into()])?;
    let mut windowed = config.windowed_layers(|index| !(index + 1).is_multiple_of(6))?;
    let count = windowed.len();
    windowed[count - 1] = false;
    let first_borrower = count.saturating_sub(config.get("num_kv_shared_layers")?);

    let (mut rotaries, mut layers) = (Vec::new(), Vec::<Layer>::new());
    for (index, &is_windowed) in windowed.iter().enumerate() {
        let heads = heads(config, index, is_windowed)?;
        let lends =
            |layer: &Layer| (layer.attention.is_windowed, layer.attention.heads) == (is_windowed, heads);
        let lender = || {
            layers[..first_borrower]
                .iter()
                .rposition(lends)
                .context("num_kv_shared_layers leaves no layer to share from")
        };
        let attention = Attention {
            norms_values: true,
            keys_are_values: !is_windowed && config.flag("attention_k_eq_v")?,
            borrows_from: (index >= first_borrower).then(lender).transpose()?,
            ..gemma3::attention(config, heads, is_windowed, 1.0, &mut rotaries)?
        };
        let is_doubled = index >= first_borrower && config.flag("use_double_wide_mlp")?;
        let dense = Feed::Dense {
            width: config.width("intermediate_size")? << u8::from(is_doubled),
            has_bias: false,
        };
        let mut layer = Layer { scale: Some("layer_scalar"), ..gemma3::layer(attention, dense) };
        if config.flag("enable_moe_block")? {
            layer.branches[0].output_norm = Some("post_feedforward_layernorm_1");
            layer.branches.push(experts(config)?);
        }
        layers.push(layer);
    }

    let model = gemma3::model(config, layers, rotaries)?;
    if config.optional::<usize>("hidden_size_per_layer_input")?.unwrap_or(0) == 0 {
        return Ok(model);
    }
    config.only("vocab_size_per_layer_input", &[model.vocab_size.into()])?;
    Ok(Architecture {
        layer_embedding_size: Some(config.size("hidden_size_per_layer_input", 1 << 17)?),
        ..model
    })
}

/// Newer files list each layer's own fields. Older ones have fields for all layers that are not windowed.
fn heads(config: &Config, index: usize, is_windowed: bool) -> Result<Heads> {
    let mut own = Map::new();
    if let Some(layers) = config.optional::<BTreeMap<String, Map<String, Value>>>("per_layer_config")? {
        own.extend(
            layers.into_iter().filter(|(key, _)| key.parse() == Ok(index)).flat_map(|(_, fields)| fields),
        );
    } else if !is_windowed {
        own.insert("head_dim".into(), config.get("global_head_dim")?);
        let keys = config.optional::<Value>("num_global_key_value_heads")?;
        if let (Some(keys), true) = (keys, config.flag("attention_k_eq_v")?) {
            own.insert("num_key_value_heads".into(), keys);
        }
    }
    if let Some(name) = own.keys().find(|name| !["head_dim", "num_key_value_heads"].contains(&name.as_str()))
    {
        bail!("per_layer_config has {name}, and Weft supports head_dim and num_key_value_heads there");
    }
    config.with(&own.into()).heads()
}

fn experts(config: &Config) -> Result<Branch> {
    let (count, chosen) = config.experts("num_experts", "top_k_experts")?;
    let router = Router {
        name: "router.proj",
        renormalizes: true,
        input_scale: Some("router.scale"),
        expert_scales: Some("router.per_expert_scale"),
    };
    let width = config.width("moe_intermediate_size")?;
    Ok(Branch {
        input_norm: "pre_feedforward_layernorm_2",
        feed: Feed::Experts(Experts {
            name: "experts",
            storage: Storage::ByOutput,
            count,
            chosen,
            width,
            has_bias: false,
            router,
        }),
        output_norm: Some("post_feedforward_layernorm_2"),
    })
}
