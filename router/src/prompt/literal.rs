//! Keeping a user's text as text.
//!
//! A template joins its own special tokens and the users' words into one string, in which they would look
//! alike. So before rendering, each spelling of a special token in a user's text is broken by a mark. The
//! mark is taken out again once the template's own tokens have been found.

use aho_corasick::{AhoCorasick, MatchKind};
use anyhow::Result;
use serde_json::Value;
use weft_core::{TokenId, model::Tokenizer};

/// A Unicode noncharacter. One in the user's text is doubled, and so survives.
pub const MARK: char = '\u{fdd0}';

pub struct SpecialTokens {
    spellings: AhoCorasick,
    ids: Vec<TokenId>,
}

impl SpecialTokens {
    pub fn new(tokenizer: &Tokenizer) -> Result<Self> {
        let ids: Vec<_> = tokenizer.special_tokens().collect();
        let spellings = ids.iter().map(|&id| tokenizer.spelling(id));
        Ok(Self {
            spellings: AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(spellings)?,
            ids,
        })
    }

    pub fn is_in(&self, text: &str) -> bool {
        self.spellings.is_match(text)
    }

    /// Escapes every string and key.
    pub fn escape_all(&self, value: Value) -> Value {
        match value {
            Value::String(text) => self.escape(&text).into(),
            Value::Array(items) => items.into_iter().map(|item| self.escape_all(item)).collect(),
            Value::Object(members) => members
                .into_iter()
                .map(|(key, member)| (self.escape(&key), self.escape_all(member)))
                .collect(),
            other => other,
        }
    }

    fn escape(&self, text: &str) -> String {
        let doubled = text.replace(MARK, &String::from_iter([MARK; 2]));
        let (mut escaped, mut rest) = (String::new(), doubled.as_str());
        // The search goes on just after the mark, since another spelling may begin inside this one.
        while let Some(found) = self.spellings.find(rest) {
            let (before, after) = rest.split_at(rest.ceil_char_boundary(found.start() + 1));
            escaped.push_str(before);
            escaped.push(MARK);
            rest = after;
        }
        escaped + rest
    }

    /// Encodes a template's output, into which only escaped text has gone.
    pub fn encode(&self, rendered: &str, tokenizer: &Tokenizer) -> Result<Vec<TokenId>> {
        if !rendered.contains(MARK) {
            return tokenizer.encode_markup(rendered);
        }
        let (mut tokens, mut done) = (Vec::new(), 0);
        for found in self.spellings.find_iter(rendered) {
            tokens.extend(tokenizer.encode_text(&unescape(&rendered[done..found.start()]))?);
            tokens.push(self.ids[found.pattern()]);
            done = found.end();
        }
        tokens.extend(tokenizer.encode_text(&unescape(&rendered[done..]))?);
        Ok(tokens)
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
        let special = SpecialTokens::new(&tokenizer).unwrap();
        proptest!(|(text in "(<s>|s><|<|>|s|é|\u{fdd0}){0,12}")| {
            let tokens = special.encode(&format!("<s> {} <s>", special.escape(&text)), &tokenizer).unwrap();
            let spaced = format!(" {text} ");
            let expected: Vec<_> = [256].into_iter().chain(spaced.bytes().map(TokenId::from)).chain([256]).collect();
            prop_assert_eq!(tokens, expected);
        });
    }
}
