//! gpt-oss: experts in every layer, attention sinks, a short window in every other layer, and biases throughout.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::{Family, llama};
use crate::model::architecture::{
    Activation, Architecture, Attention, Experts, Feed, MXFP4_GROUP, Router, Storage, config::Config,
};

pub const GPT_OSS: Family = Family {
    architectures: &["GptOssForCausalLM"],
    model_types: &["gpt_oss"],
    // The published files name no dtype, and hold bf16.
    defaults: || {
        json!({
            "vocab_size": 201_088, "hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 36,
            "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "attention_bias": true,
            "num_local_experts": 128, "num_experts_per_tok": 4, "swiglu_alpha": 1.702, "swiglu_limit": 7.0,
            "max_position_embeddings": 131_072, "sliding_window": 128, "rms_norm_eps": 1e-5, "torch_dtype": "bfloat16",
            "rope_theta": 150_000,
            "rope_parameters": {"rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096},
        })
    },
    quantisation: Some("mxfp4"),
    describe,
};

fn describe(config: &Config) -> Result<Architecture> {
    let is_quantised = config.optional::<Value>("quantization_config")?.is_some();
    for name in ["hidden_size", "intermediate_size"] {
        let size: usize = config.get(name)?;
        ensure!(
            !is_quantised || size.is_multiple_of(MXFP4_GROUP),
            "{name} is {size}, and mxfp4 needs a multiple of {MXFP4_GROUP}"
        );
    }
    let (count, chosen) = config.experts("num_local_experts", "num_experts_per_tok")?;
    let feed = Feed::Experts(Experts {
        name: "mlp.experts",
        storage: if is_quantised { Storage::Mxfp4 } else { Storage::ByInput },
        count,
        chosen,
        width: config.width("intermediate_size")?,
        has_bias: true,
        router: Router { name: "mlp.router", renormalizes: true, input_scale: None, expert_scales: None },
    });
    let (windowed, has_bias) =
        (config.windowed_layers(|index| index.is_multiple_of(2))?, config.flag("attention_bias")?);
    let limit = config.get("swiglu_limit")?;
    ensure!(limit > 0.0, "swiglu_limit is {limit}, and must be above 0");
    llama::stack(config, Activation::Clamped { slope: config.get("swiglu_alpha")?, limit }, |index, plain| {
        let attention = Attention {
            is_windowed: windowed[index],
            has_input_bias: has_bias,
            has_output_bias: has_bias,
            has_sinks: true,
            ..plain
        };
        Ok((attention, feed.clone()))
    })
}
