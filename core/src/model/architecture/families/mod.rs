//! The model families. Each maps a config, and the names of its tensors, onto layers.

mod gemma3;
mod gemma4;
mod gpt_oss;
mod llama;
mod mistral;
mod qwen;
mod smollm3;

use anyhow::{Result, bail, ensure};
use serde_json::Value;

use super::{
    Architecture,
    config::{Config, text_part},
};

struct Family {
    architectures: &'static [&'static str],
    /// Of the text model.
    model_types: &'static [&'static str],
    /// What `transformers` takes for the fields that a file may leave out.
    defaults: fn() -> Value,
    quantisation: Option<&'static str>,
    describe: fn(&Config) -> Result<Architecture>,
}

const FAMILIES: [Family; 9] = [
    llama::LLAMA,
    smollm3::SMOLLM3,
    mistral::MISTRAL,
    qwen::QWEN2,
    qwen::QWEN3,
    qwen::QWEN3_MOE,
    gemma3::GEMMA3,
    gemma4::GEMMA4,
    gpt_oss::GPT_OSS,
];

pub(super) fn describe(file: Value) -> Result<Architecture> {
    let family = find(&file)?;
    let config = Config::new(&file, (family.defaults)());
    if let Some(quantization) = config.optional::<Value>("quantization_config")? {
        let method = &quantization["quant_method"];
        ensure!(
            family.quantisation.is_some_and(|supported| method == supported),
            "its weights are quantised ({method}), and Weft reads bf16, f16, f32 and gpt-oss's mxfp4"
        );
    }
    (family.describe)(&config)
}

fn find(file: &Value) -> Result<&'static Family> {
    let (text, architecture) = (text_part(file), file["architectures"][0].as_str());
    let model_type = text["model_type"].as_str();
    let of_type = |family: &Family| model_type.is_some_and(|name| family.model_types.contains(&name));
    let found = FAMILIES
        .iter()
        .find(|family| architecture.map_or(of_type(family), |name| family.architectures.contains(&name)));
    // A multimodal architecture can hold any text model.
    let is_nested = !std::ptr::eq(text, file);
    let what = match (found, architecture, model_type) {
        (Some(family), _, Some(other)) if is_nested && !of_type(family) => {
            format!("its text model is {other}")
        }
        (Some(family), ..) => return Ok(family),
        (None, Some(other), _) | (None, None, Some(other)) => format!("its architecture is {other}"),
        (None, None, None) => "it names no architecture".into(),
    };
    bail!("{what}, and Weft supports {}", FAMILIES.map(|family| family.architectures).concat().join(", "))
}
