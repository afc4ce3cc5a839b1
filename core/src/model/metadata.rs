//! What a checkpoint's small JSON files say about prompting and ending.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use serde::Deserialize;
use weft_proto::v1::Sampling;

use super::{
    ModelFiles, Tokenizer, architecture::Architecture, files::GENERATION_CONFIG, read_json,
    templates::Templates, tokenizer::TokenizerConfig,
};
use crate::{TokenId, request};

/// Tokens with which Harmony and Gemma hand the turn over, whether or not the checkpoint lists them as EOS.
const TURN_ENDS: [&str; 3] = ["<|return|>", "<|call|>", "<|tool_response>"];

#[derive(Clone, Debug)]
pub struct Metadata {
    /// The number of logits, which may be above the number of tokens that have text.
    pub vocab_size: usize,
    pub eos_tokens: Vec<TokenId>,
    /// The sampling defaults of `generation_config.json`.
    pub recommended: Sampling,
    pub chat_template: Option<String>,
    /// The template for requests with tools, if the checkpoint has a separate one.
    pub tool_use_template: Option<String>,
    /// `bos_token` and its like, which templates use as variables.
    pub named_tokens: BTreeMap<String, String>,
}

/// Some configs write -1 for a token that the model does not have.
#[derive(Deserialize)]
#[serde(untagged, expecting = "a token id or a list of them")]
enum TokenIds {
    One(i64),
    Several(Vec<i64>),
}

#[derive(Deserialize)]
struct Config {
    vocab_size: Option<usize>,
    eos_token_id: Option<TokenIds>,
    text_config: Option<Box<Config>>,
}

#[derive(Deserialize)]
struct GenerationConfig {
    eos_token_id: Option<TokenIds>,
    do_sample: Option<bool>,
    temperature: Option<f64>,
    top_k: Option<i64>,
    top_p: Option<f64>,
    min_p: Option<f64>,
    typical_p: Option<f64>,
    repetition_penalty: Option<f64>,
}

impl Metadata {
    pub fn read(files: &ModelFiles, tokenizer: &Tokenizer) -> Result<Self> {
        let config: Config = read_json(files.config())?;
        let text_config = config.text_config.as_deref();
        // A file that leaves the size out relies on its family's default.
        let vocab_size = match text_config.unwrap_or(&config).vocab_size {
            Some(size) => size,
            None => Architecture::read(files.config())?.vocab_size,
        };
        // Older checkpoints keep their generation settings in the model's config.
        let generation_file =
            if files.has(GENERATION_CONFIG) { files.path(GENERATION_CONFIG) } else { files.config().into() };
        let generation: GenerationConfig = read_json(&generation_file)?;

        let recommended = generation.recommended();
        request::Sampling::parse(&recommended, vocab_size)
            .with_context(|| format!("cannot use {}", generation_file.display()))?;
        let named_tokens = TokenizerConfig::read(files)?.named_tokens();

        // Each of the three files may name an end-of-sequence token that the others lack.
        let mut eos_tokens = BTreeSet::new();
        let of_text = config.text_config.and_then(|text| text.eos_token_id);
        for ids in [config.eos_token_id, of_text, generation.eos_token_id].into_iter().flatten() {
            let ids = match ids {
                TokenIds::One(id) => vec![id],
                TokenIds::Several(ids) => ids,
            };
            eos_tokens.extend(ids.into_iter().filter_map(|id| TokenId::try_from(id).ok()));
        }
        eos_tokens.extend(named_tokens.get("eos_token").and_then(|text| tokenizer.token_id(text)));

        let Templates { default: chat_template, tool_use: tool_use_template } = Templates::read(files)?;
        let is_in_template =
            |end: &str| chat_template.iter().chain(&tool_use_template).any(|text| text.contains(end));
        let used = TURN_ENDS.iter().filter(|end| chat_template.is_none() || is_in_template(end));
        eos_tokens.extend(used.filter_map(|end| tokenizer.token_id(end)));
        eos_tokens.retain(|&token| (token as usize) < vocab_size);
        Ok(Self {
            vocab_size,
            eos_tokens: eos_tokens.into_iter().collect(),
            recommended,
            chat_template,
            tool_use_template,
            named_tokens,
        })
    }

    pub fn limits(&self, context_length: usize) -> request::ModelLimits {
        request::ModelLimits {
            vocab_size: self.vocab_size,
            context_length,
            eos_tokens: self.eos_tokens.clone(),
        }
    }
}

impl GenerationConfig {
    fn recommended(&self) -> Sampling {
        Sampling {
            temperature: if self.do_sample == Some(false) { Some(0.0) } else { self.temperature },
            top_k: self.top_k.filter(|&k| k > 0),
            top_p: self.top_p,
            min_p: self.min_p.filter(|&p| p > 0.0),
            typical_p: self.typical_p,
            repetition_penalty: self.repetition_penalty,
            ..Sampling::default()
        }
    }
}
