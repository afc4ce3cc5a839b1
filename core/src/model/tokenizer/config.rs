//! What `tokenizer_config.json`, and the two files that came before it, say about a tokenizer.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::{
    TokenId,
    model::{
        ModelFiles,
        files::{ADDED_TOKENS, SPECIAL_TOKENS_MAP, TOKENIZER_CONFIG},
        read_json,
    },
};

const ADDED_TOKENS_KEY: &str = "added_tokens_decoder";

/// The tokenizer classes of `transformers` that bring settings of their own.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Class {
    Gemma,
    Gpt2,
    Llama,
    Qwen2,
    /// Any class that takes `tokenizer.json` as it is.
    Generic,
}

/// A token that is found in a text before the rest is split, as `tokenizer.json` writes it.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct AddedToken {
    pub id: TokenId,
    pub content: String,
    pub single_word: bool,
    pub lstrip: bool,
    pub rstrip: bool,
    pub normalized: bool,
    pub special: bool,
}

pub struct TokenizerConfig {
    pub class: Class,
    pub settings: Map<String, Value>,
    /// In the order of their ids.
    pub added_tokens: Vec<AddedToken>,
    /// Whether `added_tokens` are from `added_tokens_decoder`, which outranks `tokenizer.json`.
    pub overrides_added_tokens: bool,
}

impl TokenizerConfig {
    pub fn read(files: &ModelFiles) -> Result<Self> {
        let mut settings: Map<String, Value> = files.read_optional(TOKENIZER_CONFIG)?;
        let class = Class::of(&settings, &read_json(files.config())?);
        let Some(by_id) = settings.remove(ADDED_TOKENS_KEY) else {
            settings.extend(files.read_optional::<Map<String, Value>>(SPECIAL_TOKENS_MAP)?);
            let mut config =
                Self { class, settings, added_tokens: Vec::new(), overrides_added_tokens: false };
            config.added_tokens = config.read_added_tokens_file(files)?;
            return Ok(config);
        };
        let by_id: BTreeMap<TokenId, AddedToken> = serde_json::from_value(by_id).with_context(|| {
            format!("cannot understand {ADDED_TOKENS_KEY} in {}", files.path(TOKENIZER_CONFIG).display())
        })?;
        Ok(Self {
            class,
            settings,
            added_tokens: by_id.into_values().collect(),
            overrides_added_tokens: true,
        })
    }

    fn read_added_tokens_file(&self, files: &ModelFiles) -> Result<Vec<AddedToken>> {
        let ids: BTreeMap<String, TokenId> = files.read_optional(ADDED_TOKENS)?;
        let special_tokens = self.special_tokens();
        let describe = |(content, id)| {
            let special = special_tokens.contains(&content);
            AddedToken { id, content, special, normalized: !special, ..AddedToken::default() }
        };
        let mut tokens: Vec<_> = ids.into_iter().map(describe).collect();
        tokens.sort_by_key(|token| token.id);
        Ok(tokens)
    }

    pub fn flag(&self, name: &str) -> Option<bool> {
        self.settings.get(name)?.as_bool()
    }

    /// `bos_token` and its like, and the model's own such as `image_token`.
    pub fn named_tokens(&self) -> BTreeMap<String, String> {
        let defaults =
            self.class.default_tokens().iter().filter(|(name, _)| !self.settings.contains_key(*name));
        let mut tokens: BTreeMap<_, _> = defaults.map(|&(name, text)| (name.into(), text.into())).collect();
        let own = self.settings.iter().filter(|(name, _)| name.ends_with("_token"));
        let extra = ["model_specific_special_tokens", "extra_special_tokens"]
            .into_iter()
            .filter_map(|key| self.settings.get(key)?.as_object())
            .flatten();
        tokens.extend(own.chain(extra).filter_map(|(name, token)| Some((name.clone(), text_of(token)?))));
        tokens
    }

    /// The named tokens and the listed ones, in the order in which `transformers` gives ids to those that lack one.
    pub fn special_tokens(&self) -> Vec<String> {
        let mut named = self.named_tokens();
        let standard =
            ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];
        let mut tokens: Vec<_> = standard.into_iter().filter_map(|name| named.remove(name)).collect();
        tokens.extend(named.into_values());
        for key in ["extra_special_tokens", "additional_special_tokens"] {
            let listed = self.settings.get(key).and_then(Value::as_array);
            tokens.extend(listed.into_iter().flatten().filter_map(text_of));
        }
        tokens
    }
}

/// A token is written as its text, or as an object with `content`.
fn text_of(token: &Value) -> Option<String> {
    token.as_str().or(token["content"].as_str()).map(String::from)
}

impl Class {
    fn of(settings: &Map<String, Value>, model_config: &Value) -> Self {
        let declared = settings.get("tokenizer_class").unwrap_or(&model_config["tokenizer_class"]).as_str();
        match (declared.map(|name| name.trim_end_matches("Fast")), model_config["model_type"].as_str()) {
            // AutoTokenizer disregards the class that these declare.
            (_, Some("mistral" | "ministral" | "mistral3")) => Self::Generic,
            (Some("GemmaTokenizer"), _) | (None, Some("gemma3" | "gemma3_text")) => Self::Gemma,
            (Some("GPT2Tokenizer"), _) => Self::Gpt2,
            (Some("LlamaTokenizer"), Some("llama")) => Self::Llama,
            (Some("Qwen2Tokenizer"), _) | (None, Some("qwen2" | "qwen3" | "qwen3_moe")) => Self::Qwen2,
            _ => Self::Generic,
        }
    }

    /// The named tokens of a checkpoint whose config does not mention them.
    fn default_tokens(self) -> &'static [(&'static str, &'static str)] {
        const END_OF_TEXT: &str = "<|endoftext|>";
        match self {
            Self::Gemma => &[
                ("bos_token", "<bos>"),
                ("eos_token", "<eos>"),
                ("unk_token", "<unk>"),
                ("pad_token", "<pad>"),
                ("mask_token", "<mask>"),
            ],
            Self::Gpt2 => {
                &[("bos_token", END_OF_TEXT), ("eos_token", END_OF_TEXT), ("unk_token", END_OF_TEXT)]
            }
            Self::Llama => &[("bos_token", "<s>"), ("eos_token", "</s>"), ("unk_token", "<unk>")],
            Self::Qwen2 => {
                &[("eos_token", END_OF_TEXT), ("unk_token", END_OF_TEXT), ("pad_token", END_OF_TEXT)]
            }
            Self::Generic => &[],
        }
    }
}
