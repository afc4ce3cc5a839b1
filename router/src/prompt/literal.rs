//! Keeping a user's text as text.
//!
//! A template joins its own markup and the users' words into one string, in which they would look alike. So before
//! rendering, each spelling of a markup token in a user's text is broken by a mark. The mark is taken out again once
//! the template's own tokens have been found.

use std::{collections::BTreeSet, sync::Arc};

use aho_corasick::{AhoCorasick, MatchKind};
use anyhow::Result;
use serde_json::Value;
use weft_core::{
    TokenId,
    model::{AddedToken, MarkupEncoder, Segment, Tokenizer},
};

/// A Unicode noncharacter. One in the user's text is doubled, and so survives.
pub const MARK: char = '\u{fdd0}';

/// What models write within their own turn, around reasoning and calls. Clients send it back in that turn's content,
/// where templates look for it. None of it begins or ends a turn.
const ASSISTANT_TAGS: [&str; 14] = [
    "<think>",
    "</think>",
    "[THINK]",
    "[/THINK]",
    "<|channel>",
    "<channel|>",
    "<tool_call>",
    "</tool_call>",
    "<minimax:tool_call>",
    "</minimax:tool_call>",
    "<arg_key>",
    "</arg_key>",
    "<arg_value>",
    "</arg_value>",
];

/// The tokens that only a template may write: the special ones, and the other added tokens that it uses.
pub struct Markup {
    tokenizer: Arc<Tokenizer>,
    encoder: MarkupEncoder,
    spellings: AhoCorasick,
    ids: Vec<TokenId>,
    /// A template that edits a caller's text could make a spelling out of something else: SmolLM3's deletes `/think`
    /// from within `<|im_/thinkend|>`. For such a template, these characters begin spellings, and each gets a mark.
    openers: BTreeSet<char>,
}

impl Markup {
    pub fn new(tokenizer: Arc<Tokenizer>, is_used: impl Fn(&str) -> bool, edits_text: bool) -> Result<Self> {
        // Tokenizers also add runs of whitespace, words and single characters, which are text wherever they stand.
        let is_tag = |text: &str| {
            text.chars().count() > 1 && text.contains(|c: char| !c.is_alphanumeric() && !c.is_whitespace())
        };
        let is_markup =
            |token: &&AddedToken| token.special || is_tag(&token.content) && is_used(&token.content);
        let tokens: Vec<_> = tokenizer.added_tokens().iter().filter(is_markup).collect();
        let ids: Vec<_> = tokens.iter().map(|token| token.id).collect();
        let spellings = tokens.iter().map(|token| &token.content);
        let first_characters = spellings.clone().filter_map(|spelling| spelling.chars().next());
        Ok(Self {
            openers: first_characters.filter(|first| edits_text && !first.is_alphanumeric()).collect(),
            spellings: AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(spellings)?,
            encoder: MarkupEncoder::new(&tokenizer, &ids)?,
            ids,
            tokenizer,
        })
    }

    pub fn is_in(&self, text: &str) -> bool {
        self.spellings.is_match(text)
    }

    /// Escapes a message, except for the assistant's own tags in the assistant's content.
    pub fn escape_message(&self, mut message: Value) -> Value {
        let kept: &[_] = if message["role"] == "assistant" { &ASSISTANT_TAGS } else { &[] };
        let content = self.escape_value(message["content"].take(), kept);
        let mut escaped = self.escape_all(message);
        escaped["content"] = content;
        escaped
    }

    /// Escapes every string and key.
    pub fn escape_all(&self, value: Value) -> Value {
        self.escape_value(value, &[])
    }

    fn escape_value(&self, value: Value, kept: &[&str]) -> Value {
        match value {
            Value::String(text) => self.escape(&text, kept).into(),
            Value::Array(items) => items.into_iter().map(|item| self.escape_value(item, kept)).collect(),
            Value::Object(members) => members
                .into_iter()
                .map(|(key, member)| (self.escape(&key, kept), self.escape_value(member, kept)))
                .collect(),
            other => other,
        }
    }

    fn escape(&self, text: &str, kept: &[&str]) -> String {
        let mut doubled = text.replace(MARK, &String::from_iter([MARK; 2]));
        for &opener in self.openers.iter().filter(|_| kept.is_empty()) {
            doubled = doubled.replace(opener, &String::from_iter([opener, MARK]));
        }
        let mut escaped = String::new();
        let mut rest = doubled.as_str();
        while let Some(found) = self.spellings.find(rest) {
            // The search goes on just after the mark, since another spelling may begin inside this one. A tag that
            // is kept has the mark behind it: a template may cut the tag out, and so join two halves of a spelling.
            let is_kept = kept.contains(&&rest[found.range()]);
            let cut = if is_kept { found.end() } else { rest.ceil_char_boundary(found.start() + 1) };
            escaped.push_str(&rest[..cut]);
            rest = &rest[cut..];
            if !is_kept || rest.starts_with(|next: char| !next.is_whitespace()) {
                escaped.push(MARK);
            }
        }
        escaped + rest
    }

    /// Encodes a template's output, into which only escaped text has gone.
    pub fn encode(&self, rendered: &str) -> Result<Vec<TokenId>> {
        if !rendered.contains(MARK) {
            return self.tokenizer.encode_markup(rendered);
        }
        let mut segments = Vec::new();
        let mut done = 0;
        for found in self.spellings.find_iter(rendered) {
            segments.push(Segment::Text(unescape(&rendered[done..found.start()])));
            segments.push(Segment::Markup(self.ids[found.pattern()]));
            done = found.end();
        }
        segments.push(Segment::Text(unescape(&rendered[done..])));
        self.encoder.encode(&segments)
    }
}

fn unescape(text: &str) -> String {
    let pieces: Vec<_> =
        text.split(&String::from_iter([MARK; 2])).map(|piece| piece.replace(MARK, "")).collect();
    pieces.join(&MARK.to_string())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn only_the_template_makes_special_tokens() {
        let tokenizer = Tokenizer::bytewise(&["<s>", "s><"]);
        let tokenizer = Arc::new(tokenizer);
        let markups =
            [false, true].map(|edits_text| Markup::new(tokenizer.clone(), |_| false, edits_text).unwrap());
        proptest!(|(text in "(<s>|s><|<|>|s|é|\u{fdd0}){0,12}", edits_text: bool)| {
            let markup = &markups[usize::from(edits_text)];
            let tokens = markup.encode(&format!("<s> {} <s>", markup.escape(&text, &[]))).unwrap();
            let spaced = format!(" {text} ");
            let expected: Vec<_> = [256].into_iter().chain(spaced.bytes().map(TokenId::from)).chain([256]).collect();
            prop_assert_eq!(tokens, expected);
        });
    }
}
