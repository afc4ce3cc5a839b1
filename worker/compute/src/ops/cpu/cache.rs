//! One layer's KV cache, laid out as the panels that attention multiplies by.
//!
//! Each block has a page for each key head. A page starts with the keys: one panel whose columns are the
//! 16 tokens and whose depth is the head's dimensions. The values follow: a panel for each 16 dimensions,
//! whose depth is the tokens.

use weft_core::blocks::{BLOCK_TOKENS, Pool};
use weft_engine::executor::{BlockCopy, BlockId};

use super::{
    Cpu,
    batch::{Batch, Run},
    element::{Element, with_element},
    lanes::LANES,
    pages::Pages,
    pool::Disjoint,
    rows::Rows,
};
use crate::{Dtype, ops::Heads};

const _: () = assert!(BLOCK_TOKENS == LANES, "a block's keys are one panel");
const VALUE_PANEL: usize = BLOCK_TOKENS * LANES;

pub struct Cache {
    pub heads: Heads,
    pub window: Option<usize>,
    pub dtype: Dtype,
    pages: Pages,
    /// In elements.
    page_length: usize,
    /// The bytes from a page's start to each of its value panels.
    pub value_offsets: Vec<usize>,
}

impl Cache {
    pub fn new(heads: Heads, window: Option<usize>, blocks: usize, dtype: Dtype) -> Self {
        let (key_length, value_panels) = (heads.size * BLOCK_TOKENS, heads.size.div_ceil(LANES));
        let page_length = key_length + value_panels * VALUE_PANEL;
        let value_offsets =
            (0..value_panels).map(|panel| (key_length + panel * VALUE_PANEL) * dtype.bytes()).collect();
        Self {
            heads,
            window,
            dtype,
            pages: Pages::new(blocks * heads.key * page_length * dtype.bytes()),
            page_length,
            value_offsets,
        }
    }

    pub fn bytes(&self) -> &[u8] {
        self.pages.bytes()
    }

    /// Where a page starts in [`Self::bytes`].
    pub fn page_offset(&self, block: BlockId, head: usize) -> usize {
        (block as usize * self.heads.key + head) * self.page_length * self.dtype.bytes()
    }

    pub fn copy_block(&mut self, BlockCopy { from, to }: BlockCopy) {
        let (source, target) =
            (self.page_offset(from, 0)..self.page_offset(from + 1, 0), self.page_offset(to, 0));
        self.pages.bytes_mut().copy_within(source, target);
    }

    pub fn write(&mut self, cpu: &Cpu, qkv: &Rows, batch: &Batch) {
        let (instructions, heads, pool) = (cpu.instructions, self.heads, Pool::of(self.window));
        let block_length = heads.key * self.page_length;
        with_element!(self.dtype, E => {
            let elements = Disjoint::new(bytemuck::cast_slice_mut::<u8, E>(self.pages.bytes_mut()));
            cpu.pool.run(batch.runs.len(), |index| {
                let run = &batch.runs[index];
                let id = batch.table(run, pool)[run.positions.start / BLOCK_TOKENS];
                // SAFETY: no two runs of a step share a block.
                let block = unsafe { elements.part(id as usize * block_length, block_length) };
                instructions.run(#[inline(always)] || write_run(block, heads, qkv, run));
            });
        });
    }
}

#[inline(always)]
fn write_run<E: Element>(block: &mut [E], heads: Heads, qkv: &Rows, run: &Run) {
    // Attention multiplies the values of unwritten tokens by zero, so they must not be a former owner's NaN.
    if run.positions.start.is_multiple_of(BLOCK_TOKENS) {
        block.fill(E::zeroed());
    }
    for (head, page) in block.chunks_exact_mut(block.len() / heads.key).enumerate() {
        let (keys, values) = page.split_at_mut(heads.size * BLOCK_TOKENS);
        for (position, row) in run.positions.clone().zip(run.first_row..) {
            let (token, key) =
                (position % BLOCK_TOKENS, &qkv.row(row)[heads.query_width() + head * heads.size..]);
            for (places, pair) in
                keys.as_chunks_mut::<{ 2 * LANES }>().0.iter_mut().zip(key.as_chunks::<2>().0)
            {
                (places[E::place(0, token)], places[E::place(1, token)]) =
                    (E::narrow(pair[0]), E::narrow(pair[1]));
            }
            let value = &key[heads.key_width()..][..heads.size];
            for (panel, dimensions) in
                values.as_chunks_mut::<VALUE_PANEL>().0.iter_mut().zip(value.chunks(LANES))
            {
                for (column, &value) in dimensions.iter().enumerate() {
                    panel[E::place(token, column)] = E::narrow(value);
                }
            }
        }
    }
}
