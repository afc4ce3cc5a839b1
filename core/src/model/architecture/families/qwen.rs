//! Qwen2 and 2.5 bias their queries, keys and values. Qwen3 norms its heads instead, and may have experts.

use anyhow::Result;
use serde_json::{Value, json};

use super::{Family, llama};
use crate::model::architecture::{Architecture, Attention, Experts, Feed, Router, Storage, config::Config};

pub const QWEN2: Family = Family {
    architectures: &["Qwen2ForCausalLM"],
    model_types: &["qwen2"],
    defaults: || defaults(json!({"max_window_layers": 28})),
    quantisation: None,
    describe: |config| {
        stack(config, |plain| Attention { has_input_bias: true, ..plain }, |_| llama::dense(config, false))
    },
};

pub const QWEN3: Family = Family {
    architectures: &["Qwen3ForCausalLM"],
    model_types: &["qwen3"],
    defaults: || defaults(json!({"max_window_layers": 28, "head_dim": 128})),
    quantisation: None,
    describe: |config| qwen3(config, |_| llama::dense(config, false)),
};

pub const QWEN3_MOE: Family = Family {
    architectures: &["Qwen3MoeForCausalLM"],
    model_types: &["qwen3_moe"],
    defaults: || {
        defaults(json!({
            "num_key_value_heads": 4, "decoder_sparse_step": 1, "moe_intermediate_size": 768, "num_experts": 128,
            "num_experts_per_tok": 8,
        }))
    },
    quantisation: None,
    // Its window, if it is switched on, holds for every layer.
    describe: |config| {
        qwen3(&config.with(&json!({"max_window_layers": 0})), |index| sparse_or_dense(config, index))
    },
};

fn defaults(mut own: Value) -> Value {
    own["hidden_act"] = "silu".into();
    own["max_position_embeddings"] = 32_768.into();
    own["sliding_window"] = 4096.into();
    own
}

fn stack(
    config: &Config,
    attention: impl Fn(Attention) -> Attention,
    feed: impl Fn(usize) -> Result<Feed>,
) -> Result<Architecture> {
    let has_window =
        config.flag("use_sliding_window")? && config.optional::<usize>("sliding_window")?.is_some();
    let first_windowed: usize = config.get("max_window_layers")?;
    let windowed = config.windowed_layers(|index| has_window && index >= first_windowed)?;
    let layer = |index: usize, plain| {
        Ok((attention(Attention { is_windowed: windowed[index], ..plain }), feed(index)?))
    };
    llama::stack(config, config.activation("hidden_act")?, layer)
}

fn qwen3(config: &Config, feed: impl Fn(usize) -> Result<Feed>) -> Result<Architecture> {
    let has_bias = config.flag("attention_bias")?;
    stack(
        config,
        |plain| Attention { norms_heads: true, has_input_bias: has_bias, has_output_bias: has_bias, ..plain },
        feed,
    )
}

fn sparse_or_dense(config: &Config, index: usize) -> Result<Feed> {
    let dense_layers: Vec<usize> = config.optional("mlp_only_layers")?.unwrap_or_default();
    if dense_layers.contains(&index)
        || !(index + 1).is_multiple_of(config.size("decoder_sparse_step", 1 << 10)?)
    {
        return llama::dense(config, false);
    }
    let has_newer_name = config.optional::<usize>("num_local_experts")?.is_some();
    let (count, chosen) = config
        .experts(if has_newer_name { "num_local_experts" } else { "num_experts" }, "num_experts_per_tok")?;
    Ok(Feed::Experts(Experts {
        name: "mlp.experts",
        storage: Storage::ByOutput,
        count,
        chosen,
        width: config.width("moe_intermediate_size")?,
        has_bias: false,
        router: Router {
            name: "mlp.gate",
            renormalizes: config.flag("norm_topk_prob")?,
            input_scale: None,
            expert_scales: None,
        },
    }))
}
