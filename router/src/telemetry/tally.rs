//! Following a reply's pieces on their way out, with no lock or clock for each token.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Instant,
};

use futures::{Stream, StreamExt};
use tonic::{Code, Status};
use weft_proto::v1::GenerateResponse;

use super::Call;
use crate::reply::failure;

/// Passes the pieces on, and when dropped tells the call how far they came.
pub struct Tally<Pieces> {
    pieces: Pieces,
    call: Arc<Call>,
    /// How many choices come a token at a time. None for beams, which come whole.
    streamed_choices: Option<u32>,
    first_token: Option<Instant>,
    tokens: u32,
    /// None while more may come.
    outcome: Option<Code>,
}

impl<Pieces> Tally<Pieces> {
    /// It is made when the first output is there, since a call with several prompts reads none until then.
    pub fn new(pieces: Pieces, call: Arc<Call>, has_token: bool, streamed_choices: Option<u32>) -> Self {
        let first_token = has_token.then(Instant::now).inspect(|&now| call.note_first_token(now));
        Self { pieces, call, streamed_choices, first_token, tokens: 0, outcome: None }
    }
}

impl<Pieces: Stream<Item = Result<GenerateResponse, Status>> + Unpin> Stream for Tally<Pieces> {
    type Item = Pieces::Item;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Self::Item>> {
        let piece = ready!(self.pieces.poll_next_unpin(context));
        let outcome = match &piece {
            Some(Ok(piece)) => {
                self.tokens = piece.usage.map_or(0, |usage| usage.completion_tokens);
                piece.choices.iter().find_map(failure).map(|status| status.code())
            }
            Some(Err(status)) => Some(status.code()),
            None => Some(Code::Ok),
        };
        self.outcome = self.outcome.or(outcome);
        Poll::Ready(piece)
    }
}

impl<Pieces> Drop for Tally<Pieces> {
    fn drop(&mut self) {
        let outcome = self.outcome.unwrap_or(Code::Cancelled);
        if outcome != Code::Ok {
            self.call.note_failure(outcome);
        }
        let time_per_token = (self.first_token.zip(self.streamed_choices))
            .filter(|&(_, choices)| outcome == Code::Ok && self.tokens > choices)
            .map(|(first, choices)| first.elapsed() * choices / (self.tokens - choices));
        self.call.note_output(self.tokens as usize, time_per_token);
    }
}
