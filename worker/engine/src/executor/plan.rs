//! The input of one forward pass.

use std::ops::Range;

use weft_core::{
    TokenId,
    blocks::{BLOCK_TOKENS, Pool, first_visible},
};

/// An index into one pool of the KV cache, the same in each of its layers and on every rank.
pub type BlockId = u32;

/// A flat batch of tokens: first the chunks of prompts, then from each decoding sequence a token and its draft.
///
/// A chunk may attend to a block that another chunk of the same plan fills. So each layer must write
/// the keys and values of all tokens before it attends for any.
#[derive(Clone, Debug, Default)]
pub struct StepPlan {
    pub tokens: Vec<TokenId>,
    pub chunks: Vec<Chunk>,
    /// The chunks' block tables, one after another.
    pub blocks: Vec<BlockId>,
    /// How far the model's windowed layers see, if it has any.
    pub window: Option<usize>,
    /// Their tables, laid out as `blocks` is. Entries behind a chunk's window mean nothing.
    pub windowed_blocks: Vec<BlockId>,
    /// Indices into `tokens` whose logits are wanted, ascending.
    pub outputs: Vec<usize>,
    pub carried: Vec<CarriedToken>,
    /// For each pool. To be made before anything is written.
    pub copies: [Vec<BlockCopy>; 2],
}

/// Consecutive tokens of one sequence.
#[derive(Clone, Debug)]
pub struct Chunk {
    /// Its part of [`StepPlan::tokens`].
    pub tokens: Range<usize>,
    /// The position of its first token in the sequence.
    pub position: usize,
    /// Its part of [`StepPlan::blocks`], which covers the sequence up to the chunk's last token.
    pub blocks: Range<usize>,
}

/// A token that the host has not seen yet. Only an executor whose samples are pending meets these.
#[derive(Clone, Copy, Debug)]
pub struct CarriedToken {
    /// Where it goes in [`StepPlan::tokens`].
    pub index: usize,
    /// The row of the previous `sample` call that chooses it.
    pub row: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct BlockCopy {
    pub from: BlockId,
    pub to: BlockId,
}

impl Chunk {
    pub fn positions(&self) -> Range<usize> {
        self.position..self.position + self.tokens.len()
    }

    /// The positions that any of its tokens attends to.
    pub fn visible(&self, window: Option<usize>) -> Range<usize> {
        first_visible(self.position, window)..self.positions().end
    }
}

impl StepPlan {
    /// Appends tokens that begin at `position` of the sequence held in `blocks`. The last `outputs` of
    /// them get logits.
    pub fn push(&mut self, tokens: &[TokenId], position: usize, blocks: &[BlockId], outputs: usize) {
        let (first_token, first_block) = (self.tokens.len(), self.blocks.len());
        self.tokens.extend(tokens);
        self.blocks.extend(&blocks[..(position + tokens.len()).div_ceil(BLOCK_TOKENS)]);
        self.outputs.extend(self.tokens.len() - outputs..self.tokens.len());
        self.chunks.push(Chunk {
            tokens: first_token..self.tokens.len(),
            position,
            blocks: first_block..self.blocks.len(),
        });
    }

    /// Gives the last chunk its table in the windowed pool.
    pub fn push_windowed(&mut self, blocks: &[BlockId]) {
        self.windowed_blocks.extend(&blocks[..self.blocks.len() - self.windowed_blocks.len()]);
    }

    /// The window of each pool that the model has.
    pub fn windows(&self) -> impl Iterator<Item = Option<usize>> {
        [None].into_iter().chain(self.window.map(Some))
    }

    pub fn blocks_in(&self, pool: Pool) -> &[BlockId] {
        match pool {
            Pool::Full => &self.blocks,
            Pool::Windowed => &self.windowed_blocks,
        }
    }

    /// Each token's position in its sequence.
    pub fn positions(&self) -> impl Iterator<Item = usize> {
        self.chunks.iter().flat_map(Chunk::positions)
    }

    /// Each token's place in the cache, counted in tokens.
    pub fn slots(&self, pool: Pool) -> impl Iterator<Item = usize> {
        self.chunks.iter().flat_map(move |chunk| self.slots_of(chunk, pool, chunk.positions()))
    }

    /// The places in the cache of some positions of a chunk's sequence.
    pub fn slots_of(
        &self,
        chunk: &Chunk,
        pool: Pool,
        positions: Range<usize>,
    ) -> impl Iterator<Item = usize> {
        let table = &self.blocks_in(pool)[chunk.blocks.clone()];
        positions.map(|at| table[at / BLOCK_TOKENS] as usize * BLOCK_TOKENS + at % BLOCK_TOKENS)
    }
}
