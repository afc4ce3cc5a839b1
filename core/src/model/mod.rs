//! A checkpoint's files: where they come from, and what all but the weights say.

pub mod architecture;
mod files;
mod fingerprint;
mod hub;
mod metadata;
mod source;
mod templates;
pub mod tensors;
mod tokenizer;

use std::{fs, path::Path};

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;

pub use self::{
    files::ModelFiles,
    metadata::Metadata,
    source::{ModelSource, Weights},
    templates::{TEMPLATE_NAME, compile_template},
    tensors::Tensors,
    tokenizer::{AddedToken, MarkupEncoder, Segment, Tokenizer},
};

/// Reads a UTF-8 text file.
pub fn read_text(path: &Path) -> Result<String> {
    let text = fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(without_byte_order_mark(&text).to_owned())
}

/// Editors on Windows put a byte-order mark first, which is no part of the text.
pub(crate) fn without_byte_order_mark(text: &str) -> &str {
    text.trim_start_matches('\u{feff}')
}

/// Reads a JSON file. An error names the file and the place in it.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let text = read_text(path)?;
    anyhow::ensure!(
        !text.starts_with("version https://git-lfs"),
        "{} is a Git LFS pointer; run git lfs pull",
        path.display()
    );
    serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(&text))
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
