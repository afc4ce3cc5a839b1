//! A step's tokens, cut at the borders of cache blocks.

use std::ops::Range;

use weft_core::blocks::BLOCK_TOKENS;
use weft_engine::executor::{BlockId, StepPlan};

pub struct Batch {
    pub plan: StepPlan,
    pub runs: Vec<Run>,
}

/// Consecutive tokens that go into one block. No two runs of a step share theirs.
pub struct Run {
    pub first_row: usize,
    pub positions: Range<usize>,
    /// The part of the plan's blocks that holds the sequence up to and including this run.
    table: Range<usize>,
}

impl Batch {
    pub fn new(plan: &StepPlan) -> Self {
        assert!(plan.carried.is_empty(), "samples on the CPU are never pending");
        let mut runs = Vec::new();
        for chunk in &plan.chunks {
            let Range { start, end } = chunk.positions();
            for block in start / BLOCK_TOKENS..end.div_ceil(BLOCK_TOKENS) {
                let positions = start.max(block * BLOCK_TOKENS)..end.min((block + 1) * BLOCK_TOKENS);
                let table = chunk.blocks.start..chunk.blocks.start + block + 1;
                runs.push(Run { first_row: chunk.tokens.start + positions.start - start, positions, table });
            }
        }
        Self { plan: plan.clone(), runs }
    }

    /// The blocks that a run attends to. The last is its own.
    pub fn table(&self, run: &Run) -> &[BlockId] {
        &self.plan.blocks[run.table.clone()]
    }
}
