//! Where a reply may end.

use std::sync::Arc;

use weft_core::{TokenId, model::Tokenizer, prelude::Watch};
use weft_proto::internal::v1 as wire;

#[derive(Clone)]
pub struct Boundary {
    plan: Arc<wire::Boundary>,
    tokenizer: Arc<Tokenizer>,
    answer: Answer,
    /// Watches for the closing inside an envelope, and for the opening outside.
    envelope_marker: Watch,
    is_inside_envelope: bool,
    envelopes: u32,
}

#[derive(Clone)]
enum Answer {
    BeforeDelimiter(Watch),
    Blank,
    Begun,
}

impl Boundary {
    pub fn new(plan: wire::Boundary, tokenizer: Arc<Tokenizer>) -> Self {
        Self {
            plan: Arc::new(plan),
            tokenizer,
            answer: Answer::BeforeDelimiter(Watch::default()),
            envelope_marker: Watch::default(),
            is_inside_envelope: false,
            envelopes: 0,
        }
    }

    pub fn push(&mut self, token: TokenId) {
        let marker = if self.is_inside_envelope { &self.plan.closing } else { &self.plan.opening };
        if self.envelope_marker.push(marker, token) {
            self.is_inside_envelope = !self.is_inside_envelope;
            self.envelopes += u32::from(self.is_inside_envelope);
        }
        match &mut self.answer {
            Answer::BeforeDelimiter(watch) => {
                if watch.push(&self.plan.delimiter, token) {
                    self.answer = Answer::Blank;
                }
            }
            Answer::Blank if String::from_utf8_lossy(self.tokenizer.text_bytes(token)).trim().is_empty() => {}
            Answer::Blank | Answer::Begun => self.answer = Answer::Begun,
        }
    }

    pub fn may_end(&self) -> bool {
        !self.is_inside_envelope && (self.envelopes > 0 || matches!(self.answer, Answer::Begun))
    }

    /// The token that would open one envelope too many.
    pub fn forbidden_opening(&self) -> Option<TokenId> {
        let is_full = !self.is_inside_envelope && self.envelopes >= self.plan.max_envelopes;
        self.envelope_marker.completing(&self.plan.opening).filter(|_| is_full)
    }
}
