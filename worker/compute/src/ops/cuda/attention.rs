//! Attention: libtorch's flash attention for prompts where it can, and the paged kernel for all else.

use tch::{Kind, Tensor};

use super::{
    Argument::{Float, Int, Null, Read, Write},
    Cuda, Device,
    batch::{Batch, FlashCall},
    kernels::{ATTENTION_THREADS, WARP, WIDE, WIDE_QUERIES},
};
use crate::{
    Dtype,
    ops::{
        Heads,
        reference::{TensorCache, split_heads},
    },
};

/// Keys are split until there are about so many blocks: four for each multiprocessor of an H100.
const BLOCKS_TO_FILL_A_GPU: usize = 528;
const MOST_SPLITS: usize = 32;

/// Whether libtorch's flash attention takes such heads.
pub fn flash_takes(dtype: Dtype, heads: Heads) -> bool {
    dtype != Dtype::F32 && heads.size.is_multiple_of(8) && heads.size <= 256
}

impl<D: Device> Cuda<D> {
    pub(super) fn attend(&self, qkv: &Tensor, cache: &TensorCache, batch: &Batch) -> Tensor {
        let output = self.empty_rows(batch.rows, cache.heads.query_width());
        for call in &batch.flash_calls {
            self.attend_flash(&output, qkv, cache, call);
        }
        let first_row = batch.flash_calls.last().map_or(0, |call| call.rows.end);
        if first_row < batch.rows {
            self.attend_paged(&output, qkv, cache, batch, first_row);
        }
        output
    }

    fn attend_flash(&self, output: &Tensor, qkv: &Tensor, cache: &TensorCache, call: &FlashCall) {
        let rows = |tensor: &Tensor| tensor.narrow(0, call.rows.start as i64, call.rows.len() as i64);
        let [queries, ..] = split_heads(qkv, cache.heads);
        let [keys, values] = [&cache.keys, &cache.values].map(|part| {
            let packed = self.gather_rows(&part.flatten(1, 2), 0, &call.slots);
            packed.view([-1, cache.heads.key as i64, cache.heads.size as i64])
        });
        let attended = self.device.flash_attention([&rows(&queries), &keys, &values], &call.spans);
        self.note(attended.map(|attended| rows(output).copy_(&attended.flatten(1, 2))));
    }

    fn attend_paged(&self, output: &Tensor, qkv: &Tensor, cache: &TensorCache, batch: &Batch, first: usize) {
        let (heads, rows) = (cache.heads, batch.rows - first);
        let is_wide = heads.size.is_multiple_of(WIDE) && heads.size <= WIDE * WARP;
        let (kernel, queries) = if is_wide { ("attend_wide", WIDE_QUERIES) } else { ("attend_any", 1) };
        let tiles = heads.key * heads.group_size().div_ceil(queries);
        // This can't depend on the contexts' lengths, which change under a captured graph.
        let splits = (BLOCKS_TO_FILL_A_GPU / (rows * tiles)).clamp(1, MOST_SPLITS);
        let partials = (splits > 1).then(|| {
            self.device.empty(&[rows, heads.query, splits, heads.size + 2].map(|n| n as i64), Kind::Float)
        });
        let arguments = [
            Write(output),
            partials.as_ref().map_or(Null, Write),
            Read(qkv),
            Read(&cache.keys),
            Read(&cache.values),
            Read(&batch.positions),
            Read(&batch.table_starts),
            Read(&batch.blocks),
            Int(first),
            Int(heads.query),
            Int(heads.key),
            Int(heads.size),
            Float(heads.scale()),
        ];
        self.launch(kernel, [rows, tiles, splits], ATTENTION_THREADS, &arguments);
        if let Some(partials) = &partials {
            let arguments = [
                Write(output),
                Read(partials),
                Read(&batch.positions),
                Int(first),
                Int(splits),
                Int(heads.size),
            ];
            self.launch("merge_splits", [rows, heads.query, 1], ATTENTION_THREADS, &arguments);
        }
    }
}
