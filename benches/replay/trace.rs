//! Request traces in Mooncake's format, and making them large enough for many workers.

use std::{fs, path::Path};

use anyhow::Result;
use serde::Deserialize;
use weft_core::TokenId;

/// Each of a trace's `hash_ids` stands for so many tokens.
const TOKENS_PER_ID: usize = 512;

#[derive(Deserialize)]
pub struct Request {
    /// In milliseconds.
    timestamp: f64,
    input_length: usize,
    output_length: usize,
    hash_ids: Vec<TokenId>,
}

/// A trace, played several times at once by copies that share nothing.
pub struct Load<'a> {
    pub requests: &'a [Request],
    pub copies: usize,
    /// One simulated token stands for so many real ones, which keeps a thousand workers within memory.
    pub grain: usize,
}

pub struct Arrival<'a> {
    pub seconds: f64,
    request: &'a Request,
    first_id: TokenId,
}

pub fn read(path: &Path) -> Result<Vec<Request>> {
    fs::read_to_string(path)?.lines().map(|line| Ok(serde_json::from_str(line)?)).collect()
}

impl<'a> Load<'a> {
    pub fn seconds(&self) -> f64 {
        self.requests.last().map_or(0.0, |last| last.timestamp / 1e3)
    }

    /// Real prompt tokens a second, in one copy.
    pub fn prompt_rate(&self) -> f64 {
        self.requests.iter().map(|request| request.input_length).sum::<usize>() as f64 / self.seconds()
    }

    pub fn arrivals(&self) -> Vec<Arrival<'a>> {
        let ids = self.requests.iter().flat_map(|request| &request.hash_ids).max().map_or(0, |id| id + 1);
        let copy = |copy: usize| {
            // The copies are staggered, or their bursts would all fall together.
            let delay = copy as f64 * 7.3 % 60.0;
            self.requests.iter().map(move |request| Arrival {
                seconds: request.timestamp / 1e3 + delay,
                request,
                first_id: copy as TokenId * ids,
            })
        };
        let mut arrivals: Vec<_> = (0..self.copies).flat_map(copy).collect();
        arrivals.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
        arrivals
    }
}

impl Arrival<'_> {
    pub fn prompt(&self, grain: usize) -> Vec<TokenId> {
        let tokens = self
            .request
            .hash_ids
            .iter()
            .flat_map(|id| std::iter::repeat_n(self.first_id + id, TOKENS_PER_ID / grain));
        tokens.take(self.request.input_length.div_ceil(grain)).collect()
    }

    pub fn reply_tokens(&self, grain: usize) -> u32 {
        self.request.output_length.div_ceil(grain).max(1) as u32
    }
}
