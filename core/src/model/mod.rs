//! A checkpoint's files: where they come from, and what all but the weights say.

pub mod architecture;
mod hub;
mod metadata;
mod source;
mod tokenizer;

use std::{fs, path::Path};

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;

pub use self::{
    metadata::Metadata,
    source::{ModelFiles, ModelSource, Weights},
    tokenizer::Tokenizer,
};

/// Reads a text file. Editors on Windows put a byte-order mark first, which is no part of the text.
pub fn read_text(path: &Path) -> Result<String> {
    let text = fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

/// Reads a JSON file. An error names the file and the place in it.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(&read_text(path)?))
        .with_context(|| format!("cannot understand {}", path.display()))
}

/// Reads an operator's blocked phrases, one on each line.
pub fn read_phrases(path: &Path) -> Result<Vec<String>> {
    let text = read_text(path)?;
    // Text saved as UTF-16 without a byte-order mark would read as phrases that never match.
    anyhow::ensure!(!text.contains('\0'), "{} is not UTF-8 text", path.display());
    let phrases: Vec<_> = text
        .split(['\n', '\r'])
        .map(str::trim)
        .filter(|phrase| !phrase.is_empty())
        .map(String::from)
        .collect();
    crate::request::check_blocked_phrases(&phrases)
        .with_context(|| format!("cannot use {}", path.display()))?;
    Ok(phrases)
}
