//! A step's plan as one vector of integers, which reaches the device in one copy.

use std::ops::Range;

use tch::Tensor;
use weft_core::blocks::Pool;
use weft_engine::executor::{Chunk, StepPlan};

use super::Spans;

/// Flash attention reads a packed copy of its keys and values. Unless one sequence alone is longer, a call
/// gets at most so many.
pub const FLASH_KEYS: usize = 1 << 17;

/// The vectors have an entry for each row. A row of padding has position -1 and slot -1.
pub struct Batch {
    pub rows: usize,
    pub tokens: Tensor,
    pub positions: Tensor,
    /// For each pool.
    pub places: [Places; 2],
    /// The tables of both pools.
    pub blocks: Tensor,
    /// None if every row is one.
    pub outputs: Option<Tensor>,
}

pub struct Places {
    pub slots: Tensor,
    /// Where the row's block table starts in `blocks`.
    pub table_starts: Tensor,
    /// They cover the first rows. The paged kernel takes the rest.
    pub flash_calls: Vec<FlashCall>,
}

pub struct FlashCall {
    pub rows: Range<usize>,
    /// The slots of all that its sequences see.
    pub slots: Tensor,
    pub spans: Spans,
}

/// Appends vectors to `words`, and gives the views of `buffer` that will hold them.
struct Packer<'a> {
    words: Vec<i32>,
    buffer: &'a Tensor,
}

impl Batch {
    /// The size of a buffer that is enough for [`Batch::pack`].
    pub fn most_words(plan: &StepPlan, rows: usize, flash: bool) -> usize {
        let prompts = flash_chunks(plan, flash).iter().map(|chunk| chunk.positions().end + 4);
        7 * rows + 2 * prompts.sum::<usize>() + plan.blocks.len() + plan.windowed_blocks.len()
    }

    /// The batch that `buffer` holds once the words are copied to its start.
    ///
    /// If every token is an output and `flash` is off, the views depend on `rows` alone, which is what lets a
    /// graph be replayed.
    pub fn pack(plan: &StepPlan, rows: usize, flash: bool, buffer: &Tensor) -> (Self, Vec<i32>) {
        let mut packer = Packer { words: Vec::new(), buffer };
        let tokens = packer.padded(plan.tokens.iter().map(|&token| token as usize), rows, 0);
        for carried in &plan.carried {
            packer.words[carried.index] = -1 - carried.row as i32;
        }
        let batch = Self {
            rows,
            tokens,
            positions: packer.padded(plan.positions(), rows, -1),
            places: Pool::ALL.map(|pool| packer.places(plan, pool, rows, flash)),
            outputs: (plan.outputs.len() < plan.tokens.len())
                .then(|| packer.push(plan.outputs.iter().copied())),
            blocks: buffer.slice(0, packer.words.len() as i64, None, 1),
        };
        packer.words.extend(plan.blocks.iter().chain(&plan.windowed_blocks).map(|&block| block as i32));
        (batch, packer.words)
    }
}

/// Whether every token wants its logits, as in a step of decodes and their drafts.
pub fn is_decode(plan: &StepPlan) -> bool {
    plan.outputs.len() == plan.tokens.len()
}

/// The chunks up to the last that has several tokens.
fn flash_chunks(plan: &StepPlan, flash: bool) -> &[Chunk] {
    let last = plan.chunks.iter().rposition(|chunk| flash && chunk.tokens.len() > 1);
    &plan.chunks[..last.map_or(0, |last| last + 1)]
}

impl Packer<'_> {
    fn push(&mut self, values: impl Iterator<Item = usize>) -> Tensor {
        self.padded(values, 0, 0)
    }

    fn padded(&mut self, values: impl Iterator<Item = usize>, length: usize, padding: i32) -> Tensor {
        let start = self.words.len();
        self.words.extend(values.map(|value| value as i32));
        self.words.resize(self.words.len().max(start + length), padding);
        self.buffer.narrow(0, start as i64, (self.words.len() - start) as i64)
    }

    fn starts(&mut self, lengths: impl Iterator<Item = usize>) -> Tensor {
        self.push([0].into_iter().chain(lengths).scan(0, |start, length| {
            *start += length;
            Some(*start)
        }))
    }

    fn places(&mut self, plan: &StepPlan, pool: Pool, rows: usize, flash: bool) -> Places {
        let nothing = StepPlan::default();
        let (plan, window, earlier) = match (pool, plan.window) {
            (Pool::Full, _) => (plan, None, 0),
            (Pool::Windowed, None) => (&nothing, None, 0),
            (Pool::Windowed, window) => (plan, window, plan.blocks.len()),
        };
        let table_starts = plan
            .chunks
            .iter()
            .flat_map(|chunk| chunk.tokens.clone().map(move |_| earlier + chunk.blocks.start));
        Places {
            slots: self.padded(plan.slots(pool), rows, -1),
            table_starts: self.padded(table_starts, rows, 0),
            flash_calls: self.flash_calls(plan, window, flash_chunks(plan, flash)),
        }
    }

    fn flash_calls(
        &mut self,
        plan: &StepPlan,
        window: Option<usize>,
        mut chunks: &[Chunk],
    ) -> Vec<FlashCall> {
        let mut calls = Vec::new();
        while !chunks.is_empty() {
            let mut keys = 0;
            let fitting = chunks.iter().take_while(|chunk| {
                keys += chunk.visible(window).len();
                keys <= FLASH_KEYS
            });
            let (taken, rest) = chunks.split_at(fitting.count().max(1));
            calls.push(self.flash_call(plan, window, taken));
            chunks = rest;
        }
        calls
    }

    fn flash_call(&mut self, plan: &StepPlan, window: Option<usize>, chunks: &[Chunk]) -> FlashCall {
        let queries = chunks.iter().map(|chunk| chunk.tokens.len());
        let keys = chunks.iter().map(|chunk| chunk.visible(window).len());
        FlashCall {
            rows: chunks[0].tokens.start..chunks[chunks.len() - 1].tokens.end,
            slots: self.push(
                chunks.iter().flat_map(|chunk| plan.slots_of(chunk, Pool::of(window), chunk.visible(window))),
            ),
            spans: Spans {
                query_starts: self.starts(queries.clone()),
                key_starts: self.starts(keys.clone()),
                most_queries: queries.max().unwrap_or(0),
                most_keys: keys.max().unwrap_or(0),
            },
        }
    }
}
