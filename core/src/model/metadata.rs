//! What a checkpoint's small JSON files say about prompting and ending.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;
use weft_proto::v1::Sampling;

use super::{
    ModelFiles, Tokenizer,
    architecture::Architecture,
    read_json, read_text,
    source::{CHAT_TEMPLATE, CHAT_TEMPLATE_JSON, GENERATION_CONFIG, TOKENIZER_CONFIG},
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

#[derive(Deserialize)]
#[serde(untagged)]
enum TokenIds {
    One(TokenId),
    Several(Vec<TokenId>),
}

#[derive(Deserialize)]
struct Config {
    vocab_size: Option<usize>,
    eos_token_id: Option<TokenIds>,
    text_config: Option<Box<Config>>,
}

#[derive(Default, Deserialize)]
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
        let generation: GenerationConfig = read_optional(files, GENERATION_CONFIG)?;
        let tokenizer_config: BTreeMap<String, Value> = read_optional(files, TOKENIZER_CONFIG)?;

        let recommended = generation.recommended();
        request::Sampling::parse(&recommended, vocab_size)
            .with_context(|| format!("cannot use {}", files.path(GENERATION_CONFIG).display()))?;
        let named_tokens = named_tokens(&tokenizer_config);

        // Each of the three files may name an end-of-sequence token that the others lack.
        let mut eos_tokens = BTreeSet::new();
        let of_text = config.text_config.and_then(|text| text.eos_token_id);
        for ids in [config.eos_token_id, of_text, generation.eos_token_id].into_iter().flatten() {
            eos_tokens.extend(match ids {
                TokenIds::One(id) => vec![id],
                TokenIds::Several(ids) => ids,
            });
        }
        eos_tokens.extend(named_tokens.get("eos_token").and_then(|text| tokenizer.token_id(text)));

        let listed_tool_use = tokenizer_config.get("chat_template").and_then(|entry| {
            let named = entry.as_array()?.iter().find(|template| template["name"] == "tool_use")?;
            named["template"].as_str().map(String::from)
        });
        let template_file = files.path(CHAT_TEMPLATE);
        let chat_template = if template_file.exists() {
            Some(read_text(&template_file)?)
        } else {
            let of_processor: BTreeMap<String, Value> = read_optional(files, CHAT_TEMPLATE_JSON)?;
            [tokenizer_config, of_processor]
                .iter()
                .find_map(|file| default_template(file.get("chat_template")?))
        };
        let tool_use_template = listed_tool_use.filter(|_| !template_file.exists());
        let used = TURN_ENDS
            .iter()
            .filter(|end| chat_template.as_ref().is_none_or(|template| template.contains(**end)));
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

fn read_optional<T: DeserializeOwned + Default>(files: &ModelFiles, name: &str) -> Result<T> {
    let path = files.path(name);
    if path.exists() { read_json(&path) } else { Ok(T::default()) }
}

/// A token is written as its text, or as an object with `content`.
fn named_tokens(tokenizer_config: &BTreeMap<String, Value>) -> BTreeMap<String, String> {
    let tokens = tokenizer_config.iter().filter(|(name, _)| name.ends_with("_token"));
    tokens
        .filter_map(|(name, token)| {
            Some((name.clone(), token.as_str().or(token["content"].as_str())?.into()))
        })
        .collect()
}

/// `chat_template` is one template, or a list of named ones.
fn default_template(entry: &Value) -> Option<String> {
    let template = match entry.as_array() {
        Some(named) => &named.iter().find(|template| template["name"] == "default")?["template"],
        None => entry,
    };
    template.as_str().map(String::from)
}
