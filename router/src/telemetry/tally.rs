//! Following one stream's tokens on their way out, with no lock or clock for each.

use std::{sync::Arc, time::Instant};

use tonic::Code;
use weft_proto::v1::{Choice, FinishReason};

use super::Call;
use crate::reply::failure;

/// When dropped, it tells the call how far the stream came.
pub struct Tally {
    call: Arc<Call>,
    /// When the first tokens came, and how many they were.
    first: Option<(Instant, usize)>,
    tokens: usize,
    /// Until the stream ends in some other way, it counts as cancelled.
    outcome: Code,
}

impl Tally {
    pub fn new(call: Arc<Call>) -> Self {
        Self { call, first: None, tokens: 0, outcome: Code::Cancelled }
    }

    pub fn note(&mut self, piece: &Choice, tokens: usize) {
        if self.first.is_none() && tokens > 0 {
            self.first = Some((Instant::now(), tokens));
        }
        self.tokens += tokens;
        if piece.finish_reason() != FinishReason::Unspecified {
            self.outcome = failure(piece).map_or(Code::Ok, |status| status.code());
        }
        // Beams come whole, so the time between them says nothing.
        if piece.score.is_some() {
            self.first = None;
        }
    }

    pub fn note_failure(&mut self, code: Code) {
        self.outcome = code;
    }
}

impl Drop for Tally {
    fn drop(&mut self) {
        if self.outcome != Code::Ok {
            self.call.note_failure(self.outcome);
        }
        let timed = self.first.filter(|&(_, early)| self.outcome == Code::Ok && self.tokens > early);
        let time_per_token = timed.map(|(began, early)| began.elapsed() / (self.tokens - early) as u32);
        self.call.note_output(self.tokens, time_per_token);
    }
}
