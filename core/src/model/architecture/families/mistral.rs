//! Mistral: Llama with a window, if it has one.

use serde_json::json;

use super::{Family, llama};
use crate::model::architecture::Attention;

pub const MISTRAL: Family = Family {
    architectures: &["MistralForCausalLM", "MinistralForCausalLM", "Mistral3ForConditionalGeneration"],
    model_types: &["mistral", "ministral"],
    defaults: || {
        json!({
            "vocab_size": 32_000, "hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32,
            "num_attention_heads": 32, "num_key_value_heads": 8, "hidden_act": "silu",
            "max_position_embeddings": 131_072, "sliding_window": 4096,
        })
    },
    quantisation: None,
    describe: |config| {
        let has_window = config.optional::<usize>("sliding_window")?.is_some();
        let (windowed, feed) = (config.windowed_layers(|_| has_window)?, llama::dense(config, false)?);
        let layer =
            |index: usize, plain| Ok((Attention { is_windowed: windowed[index], ..plain }, feed.clone()));
        llama::stack(config, config.activation("hidden_act")?, layer)
    },
};
