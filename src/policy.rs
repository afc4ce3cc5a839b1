//! The operator's files: presets and blocked phrases.

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::{Context, Result, ensure};
use weft_core::{
    model::{read_json, read_text},
    request::Presets,
};

const MAX_PHRASE_BYTES: usize = 1024;

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Policy")]
pub struct Policy {
    /// More sampling presets, as JSON like {"terse": {"temperature": 0.2, "top_k": 10}}.
    #[arg(long, value_name = "FILE")]
    presets: Option<PathBuf>,
    /// Phrases that replies must not contain, one on each line. A reply ends before one.
    #[arg(long, value_name = "FILE")]
    blocked_phrases: Option<PathBuf>,
}

impl Policy {
    pub fn presets(&self) -> Result<Presets> {
        let mut presets = Presets::default();
        if let Some(path) = &self.presets {
            for (name, preset) in read_json::<BTreeMap<String, _>>(path)? {
                presets
                    .insert(name.clone(), preset)
                    .with_context(|| format!("preset {name:?} in {}", path.display()))?;
            }
        }
        Ok(presets)
    }

    pub fn blocked_phrases(&self) -> Result<Vec<String>> {
        let Some(path) = &self.blocked_phrases else { return Ok(Vec::new()) };
        let text = read_text(path)?;
        // Text saved as UTF-16 without a byte-order mark would read as phrases that never match.
        ensure!(!text.contains('\0'), "{} is not UTF-8 text", path.display());
        let phrases = text.split(['\n', '\r']).map(str::trim).filter(|phrase| !phrase.is_empty());
        let check = |phrase: &str| {
            ensure!(
                phrase.len() <= MAX_PHRASE_BYTES,
                "{} has a line of over {MAX_PHRASE_BYTES} bytes",
                path.display()
            );
            Ok(phrase.into())
        };
        phrases.map(check).collect()
    }
}
