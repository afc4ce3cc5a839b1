//! Putting a checkpoint's tokenizer files together into one `tokenizer.json`, as `AutoTokenizer` does.

use std::collections::HashMap;

use anyhow::{Context, Result, bail};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::config::{AddedToken, Class, TokenizerConfig};
use crate::{
    TokenId,
    model::{
        ModelFiles,
        files::{MERGES, TOKENIZER, VOCAB},
        read_json, read_text,
    },
};

/// How Qwen2 splits a text into words.
const QWEN2_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
/// SentencePiece's mark for a space.
const SPACE_MARK: &str = "\u{2581}";

pub fn assemble(files: &ModelFiles) -> Result<Value> {
    let config = TokenizerConfig::read(files)?;
    let name = files.tokenizer_name()?;
    if !files.has(&name) {
        let mut json = from_vocab_and_merges(files, &config)?;
        let added = add_tokens(&mut json, &config)?;
        // Beside a `tokenizer.json`, `transformers` disregards these settings.
        json["post_processor"] = start_and_end_tokens(&config, &added);
        return Ok(json);
    }
    let path = files.path(&name);
    let mut json = Value::Object(read_json(&path)?);
    add_tokens(&mut json, &config).with_context(|| format!("cannot understand {}", path.display()))?;
    if config.class == Class::Llama && json["model"]["byte_fallback"] == true {
        set_llama_spacing(&mut json, &config);
    }
    Ok(json)
}

/// The two files hold only the BPE model. The class supplies the rest.
fn from_vocab_and_merges(files: &ModelFiles, config: &TokenizerConfig) -> Result<Value> {
    let byte_level = |use_regex: bool| {
        let add_prefix_space = config.flag("add_prefix_space").unwrap_or(false);
        json!({"type": "ByteLevel", "add_prefix_space": add_prefix_space, "trim_offsets": true, "use_regex": use_regex})
    };
    let (normalizer, pre_tokenizer) = match config.class {
        Class::Gpt2 => (Value::Null, byte_level(true)),
        Class::Qwen2 => {
            let words = json!({"type": "Split", "pattern": {"Regex": QWEN2_WORDS}, "behavior": "Isolated", "invert": false});
            (json!({"type": "NFC"}), json!({"type": "Sequence", "pretokenizers": [words, byte_level(false)]}))
        }
        _ => bail!(
            "{} does not exist, and Weft reads {VOCAB} and {MERGES} only for a tokenizer_class of GPT2Tokenizer or \
             Qwen2Tokenizer. Load the tokenizer with AutoTokenizer in transformers, and call save_pretrained",
            files.path(TOKENIZER).display()
        ),
    };
    let vocab: Map<String, Value> = read_json(&files.path(VOCAB))?;
    let merges = read_text(&files.path(MERGES))?;
    let merges: Vec<_> =
        merges.lines().filter(|line| !line.is_empty() && !line.starts_with("#version")).collect();
    let mut json = json!({
        "version": "1.0",
        "normalizer": normalizer,
        "pre_tokenizer": pre_tokenizer,
        "decoder": byte_level(true),
        "model": {"type": "BPE", "merges": merges},
    });
    json["model"]["vocab"] = vocab.into();
    Ok(json)
}

/// Adds the tokens that only the config has, and returns all added tokens.
///
/// A token keeps the id that it has in the vocabulary. Any other gets the next free one.
fn add_tokens(json: &mut Value, config: &TokenizerConfig) -> Result<Vec<AddedToken>> {
    let mut tokens = Option::<Vec<AddedToken>>::deserialize(&json["added_tokens"])?.unwrap_or_default();
    let Some(vocab) = json["model"]["vocab"].as_object() else {
        bail!("its model is {}, and Weft reads BPE tokenizers", json["model"]["type"]);
    };
    let mut next_id = tokens.iter().map(|token| token.id + 1).fold(vocab.len() as TokenId, TokenId::max);
    let mut positions: HashMap<_, _> = tokens.iter().map(|token| token.content.clone()).zip(0..).collect();

    let listed = config.added_tokens.iter().map(|token| (token.clone(), config.overrides_added_tokens));
    let special = config.special_tokens().into_iter().map(|content| {
        let token = AddedToken { content, special: true, ..AddedToken::default() };
        (token, false)
    });
    for (token, overrides) in listed.chain(special).filter(|(token, _)| !token.content.is_empty()) {
        match positions.get(&token.content) {
            Some(&position) if overrides => {
                let known: &mut AddedToken = &mut tokens[position];
                *known = AddedToken { id: known.id, ..token };
            }
            Some(_) => {}
            None => {
                let id =
                    vocab.get(&token.content).and_then(Value::as_u64).map_or(next_id, |id| id as TokenId);
                next_id = next_id.max(id + 1);
                positions.insert(token.content.clone(), tokens.len());
                tokens.push(AddedToken { id, ..token });
            }
        }
    }
    json["added_tokens"] = serde_json::to_value(&tokens)?;
    Ok(tokens)
}

/// The post-processor for `add_bos_token` and `add_eos_token`.
fn start_and_end_tokens(config: &TokenizerConfig, added: &[AddedToken]) -> Value {
    let named = config.named_tokens();
    let wanted = |name: &str| {
        let content = named.get(name).filter(|_| config.flag(&format!("add_{name}")) == Some(true))?;
        added.iter().find(|token| token.content == *content)
    };
    let ends = [wanted("bos_token"), wanted("eos_token")];
    let [start, end] =
        ends.map(|token| token.map(|token| json!({"SpecialToken": {"id": token.content, "type_id": 0}})));
    let sequence = |id| json!({"Sequence": {"id": id, "type_id": 0}});
    let single: Vec<_> = [start, Some(sequence("A")), end].into_iter().flatten().collect();
    let describe = |AddedToken { id, content, .. }: &AddedToken| {
        (content.clone(), json!({"id": content, "ids": [id], "tokens": [content]}))
    };
    json!({
        "type": "TemplateProcessing",
        "single": single,
        "pair": [sequence("A"), sequence("B")],
        "special_tokens": ends.into_iter().flatten().map(describe).collect::<Map<_, _>>(),
    })
}

/// `LlamaTokenizer` takes from the config, and not from `tokenizer.json`, where a space is put before text: at the
/// start, also after each special token (`legacy`), or nowhere.
fn set_llama_spacing(json: &mut Value, config: &TokenizerConfig) {
    let adds_space = config.flag("add_prefix_space").unwrap_or(true);
    let scheme = match (adds_space, config.flag("legacy")) {
        (false, _) => "never",
        (true, Some(true)) => "always",
        (true, _) => "first",
    };
    let mut decoders = vec![
        json!({"type": "Replace", "pattern": {"String": SPACE_MARK}, "content": " "}),
        json!({"type": "ByteFallback"}),
        json!({"type": "Fuse"}),
    ];
    decoders.extend(adds_space.then(|| json!({"type": "Strip", "content": " ", "start": 1, "stop": 0})));
    json["normalizer"] = Value::Null;
    json["pre_tokenizer"] =
        json!({"type": "Metaspace", "replacement": SPACE_MARK, "prepend_scheme": scheme, "split": false});
    json["decoder"] = json!({"type": "Sequence", "decoders": decoders});
}
