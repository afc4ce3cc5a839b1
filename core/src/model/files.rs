//! The files of a checkpoint, and which of them counts when it has several that could.
//!
//! The rules are those of `transformers` 5.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Component, Path, PathBuf},
};

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;

use super::read_json;

pub(super) const CONFIG: &str = "config.json";
pub(super) const GENERATION_CONFIG: &str = "generation_config.json";
pub(super) const TOKENIZER: &str = "tokenizer.json";
pub(super) const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
/// These two hold what `tokenizer_config.json` lacked before it had `added_tokens_decoder`.
pub(super) const SPECIAL_TOKENS_MAP: &str = "special_tokens_map.json";
pub(super) const ADDED_TOKENS: &str = "added_tokens.json";
/// These two describe a byte-level tokenizer that has no `tokenizer.json`.
pub(super) const VOCAB: &str = "vocab.json";
pub(super) const MERGES: &str = "merges.txt";
pub(super) const CHAT_TEMPLATE: &str = "chat_template.jinja";
pub(super) const DEFAULT_TEMPLATE: &str = "additional_chat_templates/default.jinja";
pub(super) const TOOL_USE_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";
/// Where multimodal checkpoints have kept their template.
pub(super) const CHAT_TEMPLATE_JSON: &str = "chat_template.json";
const WEIGHTS: &str = "model.safetensors";
const WEIGHTS_INDEX: &str = "model.safetensors.index.json";
const INDEX_SUFFIX: &str = ".safetensors.index.json";

/// The files that are read if they are there, besides the config, the tokenizer's vocabulary and the weights.
pub(super) const OPTIONAL_FILES: [&str; 8] = [
    GENERATION_CONFIG,
    TOKENIZER_CONFIG,
    SPECIAL_TOKENS_MAP,
    ADDED_TOKENS,
    CHAT_TEMPLATE,
    DEFAULT_TEMPLATE,
    TOOL_USE_TEMPLATE,
    CHAT_TEMPLATE_JSON,
];

/// A checkpoint on this machine's disk.
#[derive(Clone, Debug)]
pub struct ModelFiles {
    folder: PathBuf,
    /// The model's description, which is `config.json` unless the user named another file.
    config: PathBuf,
}

impl ModelFiles {
    /// The checkpoint in a folder, or beside a config file.
    pub fn at(path: &Path) -> Self {
        match path.parent().filter(|_| path.is_file()) {
            Some(folder) => Self { folder: folder.into(), config: path.into() },
            None => Self { folder: path.into(), config: path.join(CONFIG) },
        }
    }

    pub fn config(&self) -> &Path {
        &self.config
    }

    pub(super) fn path(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.path(name).is_file()
    }

    /// Reads a JSON file. One that is not there counts as empty.
    pub(super) fn read_optional<T: DeserializeOwned + Default>(&self, name: &str) -> Result<T> {
        if self.has(name) { read_json(&self.path(name)) } else { Ok(T::default()) }
    }

    /// `tokenizer.json`, unless the tokenizer's config lists versions like `tokenizer.4.0.0.json` to replace it.
    pub(super) fn tokenizer_name(&self) -> Result<String> {
        let config: Value = self.read_optional(TOKENIZER_CONFIG)?;
        let versions =
            config["fast_tokenizer_files"].as_array().into_iter().flatten().filter_map(Value::as_str);
        let newest = versions.filter(|name| name.starts_with("tokenizer.") && *name != TOKENIZER).max();
        self.inside(newest.unwrap_or(TOKENIZER), TOKENIZER_CONFIG)
    }

    /// The files with the tokenizer's vocabulary. There are none if Weft can read none of the checkpoint's.
    pub(super) fn vocabulary_names(&self) -> Result<Vec<String>> {
        let layouts = [vec![self.tokenizer_name()?], vec![VOCAB.into(), MERGES.into()]];
        Ok(layouts.into_iter().find(|names| names.iter().all(|name| self.has(name))).unwrap_or_default())
    }

    /// The files that may hold the weights or be their index. The first that exists counts.
    pub(super) fn weight_candidates(&self) -> Result<Vec<String>> {
        let config: Value = read_json(&self.config)?;
        let Some(name) = config["transformers_weights"].as_str() else {
            return Ok(vec![WEIGHTS.into(), WEIGHTS_INDEX.into()]);
        };
        ensure!(
            name.ends_with(".safetensors") || is_index(name),
            "{} has transformers_weights {name:?}, which is neither a safetensors file nor an index of them",
            self.config.display()
        );
        Ok(vec![self.inside(name, CONFIG)?])
    }

    /// The safetensors files that one of the candidates stands for. An index must be on disk.
    pub(super) fn shard_names(&self, candidate: &str) -> Result<Vec<String>> {
        #[derive(Deserialize)]
        struct Index {
            weight_map: BTreeMap<String, String>,
        }
        if !is_index(candidate) {
            return Ok(vec![candidate.into()]);
        }
        let names: BTreeSet<_> =
            read_json::<Index>(&self.path(candidate))?.weight_map.into_values().collect();
        names.iter().map(|name| self.inside(name, candidate)).collect()
    }

    /// The safetensors files, all of which exist.
    pub fn weights(&self) -> Result<Vec<PathBuf>> {
        let folder = self.folder.display();
        let candidates = self.weight_candidates()?;
        let Some(found) = candidates.iter().find(|name| self.has(name)) else {
            bail!("{folder} has no {}", missing_weights(&candidates));
        };
        let locate = |name: String| {
            ensure!(self.has(&name), "{folder} has no {name}, which {found} lists");
            Ok(self.path(&name))
        };
        self.shard_names(found)?.into_iter().map(locate).collect()
    }

    /// Checks that a name which one file gives for another leads nowhere but into the checkpoint's folder.
    fn inside(&self, name: &str, given_by: &str) -> Result<String> {
        let is_inside =
            Path::new(name).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        ensure!(is_inside, "{} names {name:?}, which is outside its folder", self.path(given_by).display());
        Ok(name.trim_start_matches("./").into())
    }
}

pub(super) fn is_index(name: &str) -> bool {
    name.ends_with(INDEX_SUFFIX)
}

/// Completes "MODEL has no ...".
pub(super) fn missing_weights(candidates: &[String]) -> String {
    format!(
        "{}. Weft reads only safetensors weights; to convert others, such as pytorch_model.bin, load the model in \
         transformers and call save_pretrained",
        candidates.join(" or ")
    )
}
