//! Encoding a prompt in which some spellings of a token are markup and others are only text.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Result, anyhow};
use serde_json::value::{RawValue, to_raw_value};
use tokenizers::EncodeOptions;

use super::{Tokenizer, config::AddedToken, encode};
use crate::TokenId;

/// A Unicode noncharacter. It surrounds the aliases, each of which also holds a random number.
const FENCE: char = '\u{fdd1}';

pub enum Segment {
    Text(String),
    Markup(TokenId),
}

/// A copy of a tokenizer that knows its markup tokens only by aliases, so that their real spellings are text.
///
/// The whole prompt is still encoded at once. Encoding each stretch of text alone would put SentencePiece's
/// leading space before every one, and would not let a token strip the whitespace beside it.
pub struct MarkupEncoder {
    encoder: tokenizers::Tokenizer,
    aliases: HashMap<TokenId, String>,
    /// The real id for each id of an added token in the copy.
    real_ids: HashMap<TokenId, TokenId>,
}

impl MarkupEncoder {
    pub fn new(tokenizer: &Tokenizer, markup: &[TokenId]) -> Result<Self> {
        let nonce = rand::random::<u64>();
        let aliases: HashMap<_, _> =
            markup.iter().map(|&id| (id, format!("{FENCE}{nonce:x}.{id}{FENCE}"))).collect();
        let rename = |token: &AddedToken| match aliases.get(&token.id) {
            Some(alias) => {
                AddedToken { content: alias.clone(), single_word: false, normalized: false, ..token.clone() }
            }
            None => token.clone(),
        };
        let renamed: Vec<_> = tokenizer.added_tokens.iter().map(rename).collect();
        // The vocabulary, which is nearly all of the text, is copied without being parsed.
        let mut parts: BTreeMap<&str, &RawValue> = serde_json::from_str(&tokenizer.json)?;
        let added_tokens = to_raw_value(&renamed)?;
        parts.insert("added_tokens", &added_tokens);
        parts.insert("post_processor", RawValue::NULL);
        let encoder =
            tokenizers::from_str(&serde_json::to_string(&parts)?).map_err(|error| anyhow!(error))?;
        let real_ids = renamed
            .iter()
            .filter_map(|token| Some((encoder.token_to_id(&token.content)?, token.id)))
            .collect();
        Ok(Self { encoder, aliases, real_ids })
    }

    /// Every markup segment must be one of the tokens that this encoder was made for.
    pub fn encode(&self, segments: &[Segment]) -> Result<Vec<TokenId>> {
        let spellings = segments.iter().map(|segment| match segment {
            Segment::Text(text) => text.as_str(),
            Segment::Markup(id) => self.aliases[id].as_str(),
        });
        let text: String = spellings.collect();
        let tokens = encode(&self.encoder, &text, EncodeOptions::no_specials())?;
        Ok(tokens.into_iter().map(|id| self.real_ids.get(&id).copied().unwrap_or(id)).collect())
    }
}
