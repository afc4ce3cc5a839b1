//! Options, spelled as the tokenizer would spell them.
//!
//! A mask that only looks at bytes lets a model enter an option through a fragment such as its first
//! letter, whose probability belongs to quite other words. So options are followed token by token.

use std::{collections::BTreeMap, sync::Arc};

use llguidance::{
    Matcher,
    toktrie::{SimpleVob, TokEnv},
};
use weft_core::TokenId;

/// Options with their tokens, sorted by those, so that the options below a path are one range.
pub struct Options {
    spelled: Vec<Vec<TokenId>>,
}

/// A place in the options: the tokens so far.
#[derive(Clone)]
pub struct Path {
    options: Arc<Options>,
    below: std::ops::Range<usize>,
    depth: usize,
}

/// Keeps the enums and keys of a JSON grammar to their own spelling.
#[derive(Clone)]
pub struct StringGuard {
    strings: Arc<Strings>,
    /// The place since the last quote, while it follows some string's spelling, and its bytes.
    place: Option<(Path, Vec<u8>)>,
}

struct Strings {
    start: Path,
    /// Each with its closing quote.
    quoted: Vec<Vec<u8>>,
    quote: Vec<TokenId>,
    vocabulary: TokEnv,
}

impl Path {
    pub fn start(options: impl IntoIterator<Item = Vec<TokenId>>) -> Self {
        let mut spelled: Vec<_> = options.into_iter().collect();
        spelled.sort();
        spelled.dedup();
        Self { below: 0..spelled.len(), options: Arc::new(Options { spelled }), depth: 0 }
    }

    /// What is left of each option that is still possible.
    fn rests(&self) -> impl DoubleEndedIterator<Item = &[TokenId]> {
        self.options.spelled[self.below.clone()].iter().map(|tokens| &tokens[self.depth..])
    }

    /// None if no option goes on with the token.
    pub fn after(&self, token: TokenId) -> Option<Self> {
        let below = &self.options.spelled[self.below.clone()];
        let before = |limit: TokenId| {
            self.below.start + below.partition_point(|tokens| tokens.get(self.depth) < Some(&limit))
        };
        let below = before(token)..before(token + 1);
        (!below.is_empty()).then(|| Self { options: self.options.clone(), below, depth: self.depth + 1 })
    }

    pub fn next_tokens(&self) -> impl Iterator<Item = TokenId> {
        self.rests().filter_map(|rest| rest.first().copied())
    }

    pub fn is_at_an_end(&self) -> bool {
        self.rests().next().is_some_and(<[_]>::is_empty)
    }

    /// The tokens that all remaining options go on with.
    pub fn shared(&self) -> Vec<TokenId> {
        let (first, last) =
            (self.rests().next().unwrap_or_default(), self.rests().next_back().unwrap_or_default());
        first.iter().zip(last).take_while(|(a, b)| a == b).map(|(&token, _)| token).collect()
    }
}

impl StringGuard {
    pub fn new(contents: &[String], vocabulary: TokEnv) -> Self {
        let mut quoted: Vec<_> = contents.iter().map(|content| format!("{content}\"").into_bytes()).collect();
        quoted.sort();
        let start = Path::start(contents.iter().map(|content| vocabulary.tokenize(content)));
        Self {
            strings: Arc::new(Strings { start, quoted, quote: vocabulary.tokenize("\""), vocabulary }),
            place: None,
        }
    }

    /// Any quote may open a string. Where it doesn't, `narrow` finds no option and leaves the mask alone.
    pub fn push(&mut self, token: TokenId) {
        let bytes = self.strings.vocabulary.tok_trie().token(token);
        let followed =
            self.place.take().and_then(|(path, text)| Some((path.after(token)?, [&text, bytes].concat())));
        self.place =
            followed.or_else(|| bytes.ends_with(b"\"").then(|| (self.strings.start.clone(), Vec::new())));
    }

    /// If the grammar offers only known strings here, keeps just the tokens that spell one properly.
    pub fn narrow(&self, mask: &mut SimpleVob, matcher: &mut Matcher) {
        let Some((path, text)) = &self.place else { return };
        let trie = self.strings.vocabulary.tok_trie();
        if !mask.iter().all(|token| self.strings.could_be(&[text, trie.token(token)].concat())) {
            return;
        }
        // The strings are those of the whole grammar, so it has to say which of them belong here.
        let mut proper = BTreeMap::new();
        for rest in path.rests() {
            let next = rest.first().copied();
            if next.is_none_or(|token| mask.is_allowed(token)) && proper.get(&next) != Some(&true) {
                let closed = [rest, &self.strings.quote].concat();
                proper
                    .insert(next, matcher.validate_tokens(&closed).is_ok_and(|valid| valid == closed.len()));
            }
        }
        if proper.values().any(|&is_proper| is_proper) {
            let is_proper = |next| proper.get(&next) == Some(&true);
            for token in mask.to_list() {
                // A token that begins with a quote may also go on with a string, after a backslash.
                let closes = is_proper(None) && trie.token(token).starts_with(b"\"");
                mask.set(token as usize, closes || is_proper(Some(token)));
            }
        }
    }
}

impl Strings {
    /// Whether the bytes are the start of a known string, or a whole one and what follows it.
    fn could_be(&self, bytes: &[u8]) -> bool {
        let next = self.quoted.partition_point(|string| string.as_slice() < bytes);
        self.quoted.get(next).is_some_and(|string| string.starts_with(bytes))
            || next.checked_sub(1).is_some_and(|previous| bytes.starts_with(&self.quoted[previous]))
    }
}
