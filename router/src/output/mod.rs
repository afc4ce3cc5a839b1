//! From a worker's tokens to a choice: detokenize, look for stop strings, then parse.
//!
//! Bytes are held back while they may be half a character, or the start of a stop string or a blocked
//! phrase. A token's id and logprob are held with its bytes, or they would give a blocked phrase away.

mod detokenizer;
mod parser;
mod phrases;
mod stops;
#[cfg(test)]
mod tests;

use std::{collections::VecDeque, sync::Arc};

use weft_core::{TokenId, model::Tokenizer};
use weft_proto::{
    internal::v1::RunEvent,
    v1::{Choice, FinishReason, TokenLogprob},
};

use self::{detokenizer::Detokenizer, parser::Parser, stops::Stop};
pub use self::{
    parser::{Layout, Section},
    phrases::Phrases,
};

/// What all choices of a request share.
pub struct TextRules {
    pub tokenizer: Arc<Tokenizer>,
    pub layout: Arc<Layout>,
    pub stops: Option<Phrases>,
    pub blocked: Option<Arc<Phrases>>,
    pub include_stop: bool,
    pub min_tokens: usize,
    /// Whether the reply begins a text of its own, rather than continuing the prompt's.
    pub starts_text: bool,
    /// With a choice's index, makes the ids of its tool calls.
    pub call_seed: u64,
}

pub struct ChoiceWriter {
    rules: Arc<TextRules>,
    detokenizer: Detokenizer,
    parser: Parser,
    held_bytes: Vec<u8>,
    held_tokens: VecDeque<HeldToken>,
    /// The bytes before `held_bytes`.
    released: usize,
    generated: usize,
    piece: Choice,
}

struct HeldToken {
    id: TokenId,
    logprob: Option<TokenLogprob>,
    /// Where its bytes end, counted from the start of the reply.
    end: usize,
}

impl ChoiceWriter {
    pub fn new(rules: Arc<TextRules>, index: u32) -> Self {
        let (held_bytes, held_tokens, piece) = Default::default();
        let (detokenizer, parser) = (
            Detokenizer::new(rules.clone()),
            Parser::new(rules.layout.clone(), rules.call_seed ^ u64::from(index)),
        );
        Self { rules, detokenizer, parser, held_bytes, held_tokens, released: 0, generated: 0, piece }
    }

    /// How many tokens the choice has, counting those held back.
    pub fn generated(&self) -> usize {
        self.generated
    }

    /// What an event adds to the choice. After a piece with a finish reason there must be no more.
    pub fn write(&mut self, event: RunEvent) -> Choice {
        let reason = event.finish_reason();
        let mut logprobs = event.logprobs.into_iter();
        for (index, &token) in event.tokens.iter().enumerate() {
            let is_last = index + 1 == event.tokens.len();
            let is_silent = match reason {
                FinishReason::Eos => is_last,
                FinishReason::Stop => is_last && !self.rules.include_stop,
                _ => false,
            };
            if !self.append(token, logprobs.next(), is_silent) {
                return Choice { score: event.score, ..std::mem::take(&mut self.piece) };
            }
        }
        if reason == FinishReason::Unspecified {
            let settled = self.settled();
            self.release(settled);
            if self.parser.is_complete() {
                self.finish(0, FinishReason::Eos);
            }
        } else {
            self.detokenizer.decide(0, &mut self.held_bytes);
            self.finish(self.held_bytes.len(), reason);
            self.piece.stop_token_id = event.tokens.last().copied().filter(|_| reason == FinishReason::Stop);
        }
        Choice { score: event.score, error: event.error, ..std::mem::take(&mut self.piece) }
    }

    /// False if the token completes a phrase that ends the choice.
    fn append(&mut self, id: TokenId, logprob: Option<TokenLogprob>, is_silent: bool) -> bool {
        let rules = &*self.rules;
        let searched = self.held_bytes.len();
        if !is_silent {
            self.detokenizer.push(id, &mut self.held_bytes);
        }
        self.generated += 1;
        let logprob = logprob.map(|logprob| spelled(logprob, &rules.tokenizer));
        let end = self.released + self.held_bytes.len() + usize::from(self.detokenizer.is_undecided());
        self.held_tokens.push_back(HeldToken { id, logprob, end });

        let stop = rules.stops.as_ref().and_then(|stops| self.detokenizer.stop_watch.search(stops));
        let stop = stop.filter(|_| self.generated >= rules.min_tokens);
        // Even a phrase that ends after the stop counts, since this token's id would reveal it.
        let blocked = rules.blocked.as_ref().and_then(|blocked| blocked.find(&self.held_bytes, searched));
        match (blocked, stop) {
            (Some(blocked), stop) => {
                let before_stop = stop.map_or(usize::MAX, |stop| stop.place.start - self.released);
                self.release(blocked.start.min(before_stop));
                self.parser.finish(true, &mut self.piece);
                self.piece.set_finish_reason(FinishReason::ContentFilter);
            }
            (None, Some(stop)) => self.finish_at(stop),
            (None, None) => return true,
        }
        false
    }

    fn finish_at(&mut self, stop: Stop) {
        let before_stop = stop.place.start - self.released;
        let kept = match (self.rules.include_stop, stop.has_hidden_token) {
            (false, _) => before_stop,
            (true, false) => stop.place.end - self.released,
            (true, true) => {
                self.held_bytes.splice(before_stop.., stop.string.bytes());
                self.held_bytes.len()
            }
        };
        self.piece.stop_string = Some(stop.string);
        self.finish(kept, FinishReason::Stop);
    }

    /// How many of the held bytes no later token can change the fate of.
    fn settled(&mut self) -> usize {
        let last_invalid = self.held_bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_complete = str::from_utf8(last_invalid).is_err_and(|error| error.error_len().is_none());
        let whole_characters = self.held_bytes.len() - if may_complete { last_invalid.len() } else { 0 };
        let stop = self.rules.stops.as_ref().and_then(|stops| self.detokenizer.stop_watch.settle(stops));
        let blocked = self.rules.blocked.as_ref().map(|blocked| blocked.unsettled_from(&self.held_bytes));
        stop.map(|start| start - self.released).into_iter().chain(blocked).fold(whole_characters, usize::min)
    }

    fn finish(&mut self, bytes: usize, reason: FinishReason) {
        self.release(bytes);
        self.parser.finish(reason != FinishReason::Eos, &mut self.piece);
        self.release_tokens(usize::MAX);
        self.piece.set_finish_reason(reason);
    }

    fn release(&mut self, bytes: usize) {
        self.parser.push(self.held_bytes.drain(..bytes).as_slice(), &mut self.piece);
        self.released += bytes;
        self.release_tokens(self.released);
    }

    fn release_tokens(&mut self, up_to: usize) {
        while let Some(token) = self.held_tokens.pop_front_if(|token| token.end <= up_to) {
            self.piece.token_ids.push(token.id);
            self.piece.logprobs.extend(token.logprob);
        }
    }
}

/// Adds the text that a worker leaves out of its logprobs.
pub fn spelled(logprob: TokenLogprob, tokenizer: &Tokenizer) -> TokenLogprob {
    TokenLogprob {
        token: tokenizer.spelling(logprob.token_id).to_vec(),
        top: logprob.top.into_iter().map(|alternative| spelled(alternative, tokenizer)).collect(),
        ..logprob
    }
}
