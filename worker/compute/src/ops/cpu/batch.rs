//! A step's tokens, cut at the borders of cache blocks and grouped by the blocks that they share.

use std::ops::Range;

use weft_core::blocks::{BLOCK_TOKENS, Pool};
use weft_engine::executor::{BlockId, StepPlan};

/// A shorter common prefix saves less than it costs to treat it apart.
const FEWEST_SHARED_BLOCKS: usize = 4;
/// A run of more tokens than this fills the product's tiles by itself.
const SHORT_RUN: usize = 4;

pub struct Batch {
    pub plan: StepPlan,
    /// In no particular order.
    pub runs: Vec<Run>,
    /// They cover the runs.
    pub groups: Vec<Group>,
}

/// Consecutive tokens that go into one block. No two runs of a step share theirs.
pub struct Run {
    pub first_row: usize,
    pub positions: Range<usize>,
    /// The part of the plan's blocks that holds the sequence up to and including this run.
    table: Range<usize>,
}

/// Runs whose tables in the full pool begin with the same blocks, which attention then reads once for all.
#[derive(Clone)]
pub struct Group {
    pub runs: Range<usize>,
    /// 0 for a group of one.
    pub shared_blocks: usize,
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
        let groups = group(&mut runs, &plan.blocks);
        Self { plan: plan.clone(), runs, groups }
    }

    /// The blocks of a run's sequence. The last is its own.
    pub fn table(&self, run: &Run, pool: Pool) -> &[BlockId] {
        &self.plan.blocks_in(pool)[run.table.clone()]
    }
}

/// Sorts the short runs by their tables, which makes neighbours of those that share the most.
fn group(runs: &mut [Run], blocks: &[BlockId]) -> Vec<Group> {
    let earlier = |run: &Run| {
        if run.positions.len() <= SHORT_RUN { &blocks[run.table.start..run.table.end - 1] } else { &[] }
    };
    runs.sort_by(|a, b| earlier(a).cmp(earlier(b)));
    let mut groups: Vec<Group> = Vec::new();
    for (index, run) in runs.iter().enumerate() {
        if let Some(last) = groups.last_mut() {
            let common =
                earlier(&runs[index - 1]).iter().zip(earlier(run)).take_while(|(a, b)| a == b).count();
            let shared = if last.runs.len() == 1 { common } else { common.min(last.shared_blocks) };
            // Joining must not cost the group more reads than it saves the run.
            if shared >= FEWEST_SHARED_BLOCKS
                && shared * last.runs.len() >= last.shared_blocks * (last.runs.len() - 1)
            {
                (last.runs.end, last.shared_blocks) = (index + 1, shared);
                continue;
            }
        }
        groups.push(Group { runs: index..index + 1, shared_blocks: 0 });
    }
    groups
}
