//! The input of one forward pass.

use std::ops::Range;

use weft_core::{TokenId, blocks::BLOCK_TOKENS};

/// An index into the KV cache, the same in every layer and on every rank.
pub type BlockId = u32;

/// A flat batch of tokens: first the chunks of prompts, then one token from each decoding sequence.
///
/// A chunk may attend to a block that another chunk of the same plan fills. So each layer must write
/// the keys and values of all tokens before it attends for any.
#[derive(Clone, Debug, Default)]
pub struct StepPlan {
    pub tokens: Vec<TokenId>,
    pub chunks: Vec<Chunk>,
    /// The chunks' block tables, one after another.
    pub blocks: Vec<BlockId>,
    /// Indices into `tokens` whose logits are wanted, ascending.
    pub outputs: Vec<usize>,
    pub carried: Vec<CarriedToken>,
    /// To be made before anything is written.
    pub copies: Vec<BlockCopy>,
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

    pub fn table(&self, chunk: &Chunk) -> &[BlockId] {
        &self.blocks[chunk.blocks.clone()]
    }

    /// Each token's position in its sequence.
    pub fn positions(&self) -> impl Iterator<Item = usize> {
        self.chunks.iter().flat_map(Chunk::positions)
    }

    /// Each token's place in the cache, counted in tokens.
    pub fn slots(&self) -> impl Iterator<Item = usize> {
        self.chunks.iter().flat_map(|chunk| self.slots_of(chunk, chunk.positions()))
    }

    /// The places in the cache of some positions of a chunk's sequence.
    pub fn slots_of(&self, chunk: &Chunk, positions: Range<usize>) -> impl Iterator<Item = usize> {
        let table = self.table(chunk);
        positions.map(|at| table[at / BLOCK_TOKENS] as usize * BLOCK_TOKENS + at % BLOCK_TOKENS)
    }
}
