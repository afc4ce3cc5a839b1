//! The tokenizer, as llguidance needs it.

use std::sync::Arc;

use llguidance::toktrie::{TokRxInfo, TokTrie, TokenizerEnv};
use weft_core::{TokenId, model::Tokenizer, request::ModelLimits};

pub struct Vocabulary {
    tokenizer: Arc<Tokenizer>,
    trie: TokTrie,
}

impl Vocabulary {
    /// The model must have an end-of-sequence token.
    pub fn new(tokenizer: Arc<Tokenizer>, model: &ModelLimits) -> Self {
        let mut pieces = tokenizer.pieces().to_vec();
        pieces.resize(model.vocab_size, Vec::new());
        for (piece, token) in pieces.iter_mut().zip(0..) {
            // The byte 0xFF is never text, and llguidance would take its token for the mark of special ones.
            if tokenizer.text_bytes(token).contains(&TokTrie::SPECIAL_TOKEN_MARKER) {
                piece.clear();
            } else if model.eos_tokens.contains(&token) && !tokenizer.is_special(token) {
                piece.insert(0, TokTrie::SPECIAL_TOKEN_MARKER);
            }
        }
        let info = TokRxInfo::new(model.vocab_size as u32, model.eos_tokens[0]);
        Self { tokenizer, trie: TokTrie::from(&info, &pieces).with_eos_tokens(&model.eos_tokens) }
    }
}

impl TokenizerEnv for Vocabulary {
    fn tok_trie(&self) -> &TokTrie {
        &self.trie
    }

    /// The tokenizer's own spelling, unless that changes the text, as normalising does.
    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<TokenId> {
        self.trie.tokenize_with_greedy_fallback(bytes, |text| {
            let is_known = |token: &TokenId| (*token as usize) < self.trie.vocab_size();
            let is_faithful = |tokens: &Vec<TokenId>| {
                tokens.iter().all(is_known)
                    && tokens.iter().flat_map(|&token| self.trie.token(token)).eq(text.as_bytes())
            };
            let own = self.tokenizer.encode_continuation(text, false).ok().filter(is_faithful);
            own.unwrap_or_else(|| self.trie.greedy_tokenize(text.as_bytes()))
        })
    }
}
