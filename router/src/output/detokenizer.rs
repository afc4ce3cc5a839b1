//! From tokens to the bytes that stop strings and the parser see.

use std::{collections::VecDeque, sync::Arc};

use weft_core::{
    TokenId,
    prelude::{Prelude, Stage},
};

use super::{TextRules, stops::StopWatch};
use crate::protocol::PAYLOAD_CODE;

pub struct Detokenizer {
    rules: Arc<TextRules>,
    /// Until the payload starts.
    prelude: Option<Prelude>,
    /// Reasoning tokens that may yet turn out to be the closing.
    undecided: VecDeque<TokenId>,
    is_first: bool,
    /// How many bytes it has written.
    written: usize,
    pub stop_watch: StopWatch,
}

impl Detokenizer {
    pub fn new(rules: Arc<TextRules>) -> Self {
        Self {
            prelude: rules.layout.prelude.clone().map(Prelude::new),
            rules,
            undecided: VecDeque::new(),
            is_first: true,
            written: 0,
            stop_watch: StopWatch::default(),
        }
    }

    /// Appends what a token adds. A prelude's markup adds nothing but one code, where the payload starts.
    pub fn push(&mut self, token: TokenId, bytes: &mut Vec<u8>) {
        let Some(prelude) = &mut self.prelude else { return self.write(token, bytes) };
        let stage = prelude.push(token);
        let (closing, next_stage) = (prelude.closing_tokens(), prelude.stage());
        if stage == Some(Stage::Reasoning) {
            self.undecided.push_back(token);
            self.decide(closing, bytes);
            if next_stage != Some(Stage::Reasoning) {
                self.undecided.clear();
            }
        }
        if next_stage == Some(Stage::Payload) {
            self.prelude = None;
            bytes.push(PAYLOAD_CODE);
            self.note_written(&[PAYLOAD_CODE], None);
        }
        if stage == Some(Stage::Payload) {
            self.write(token, bytes);
        }
    }

    /// Writes all undecided tokens but the last `kept` as reasoning.
    pub fn decide(&mut self, kept: usize, bytes: &mut Vec<u8>) {
        while self.undecided.len() > kept
            && let Some(token) = self.undecided.pop_front()
        {
            self.write(token, bytes);
        }
    }

    pub fn is_undecided(&self) -> bool {
        !self.undecided.is_empty()
    }

    fn write(&mut self, token: TokenId, bytes: &mut Vec<u8>) {
        let TextRules { tokenizer, layout, starts_text, .. } = &*self.rules;
        let has_added_space = self.is_first && *starts_text && tokenizer.adds_leading_space();
        let skipped = has_added_space && tokenizer.text_bytes(token).starts_with(b" ");
        let before = bytes.len();
        bytes.extend(layout.protocol.coded_token(token, tokenizer).skip(skipped.into()));
        let special = tokenizer.is_special(token).then_some(token);
        self.note_written(&bytes[before..], special);
        self.is_first = false;
    }

    fn note_written(&mut self, bytes: &[u8], special: Option<TokenId>) {
        let place = self.written..self.written + bytes.len();
        self.written = place.end;
        match special {
            _ if self.rules.stops.is_none() => {}
            Some(token) => self.stop_watch.push_special(self.rules.tokenizer.spelling(token), place),
            None => self.stop_watch.push_text(bytes, place.start),
        }
    }
}
