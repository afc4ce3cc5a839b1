//! A sequence's blocks in one pool.

use weft_core::blocks::{BLOCK_TOKENS, BlockHash, first_visible};

use super::cache::BlockPool;
use crate::executor::{BlockCopy, BlockId};

#[derive(Clone, Default)]
pub struct Table {
    /// One for each block of the sequence. The first `freed` are behind the window: not held, and never read.
    pub blocks: Vec<BlockId>,
    freed: usize,
}

/// The index of the first block that the token at `position` reads.
pub fn first_block(position: usize, pool: &BlockPool) -> usize {
    first_visible(position, pool.window) / BLOCK_TOKENS
}

impl Table {
    /// The cached blocks that a sequence needs to go on after `prefix`. It does not hold them yet.
    pub fn found(prefix: &[BlockHash], pool: &BlockPool) -> Self {
        let freed = first_block(prefix.len() * BLOCK_TOKENS, pool);
        Self { blocks: [vec![0; freed], pool.find(&prefix[freed..])].concat(), freed }
    }

    pub fn held(&self) -> &[BlockId] {
        &self.blocks[self.freed..]
    }

    pub fn holds(&self, index: usize) -> bool {
        index >= self.freed
    }

    /// How many of the pool's available blocks it would take to hold this table, grown to so many tokens.
    pub fn cost(&self, tokens: usize, pool: &BlockPool) -> usize {
        let held_by_others = self.held().iter().filter(|&&block| pool.holders(block) > 0).count();
        tokens.div_ceil(BLOCK_TOKENS) - self.freed - held_by_others
    }

    /// Makes room for so many tokens. None if the pool runs out.
    pub fn cover(&mut self, tokens: usize, pool: &mut BlockPool) -> Option<()> {
        while self.blocks.len() * BLOCK_TOKENS < tokens {
            self.blocks.push(pool.allocate()?);
        }
        Some(())
    }

    /// Lets go of the blocks that neither the token at `position` nor any later one reads.
    pub fn free_behind(&mut self, position: usize, pool: &mut BlockPool) {
        let first = first_block(position, pool);
        pool.release(&self.blocks[self.freed..first]);
        self.freed = first;
    }

    /// Beams share their parent's unfinished block, and all but the last to write take a copy.
    pub fn own_block_of(
        &mut self,
        position: usize,
        pool: &mut BlockPool,
        copies: &mut Vec<BlockCopy>,
    ) -> Option<()> {
        if let Some(block) = self.blocks.get_mut(position / BLOCK_TOKENS)
            && pool.holders(*block) > 1
        {
            let copy = BlockCopy { from: *block, to: pool.allocate()? };
            pool.release(&[copy.from]);
            *block = copy.to;
            copies.push(copy);
        }
        Some(())
    }
}
