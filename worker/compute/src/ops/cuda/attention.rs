//! Attention: libtorch's flash attention for prompts where it can, and the paged kernel for all else.

use tch::{Kind, Tensor};
use weft_core::blocks::Pool;

use super::{
    Argument::{Float, Int, Null, Read, Write},
    Cuda, Device,
    batch::{Batch, FlashCall},
    dimensions,
    kernels::{ATTENTION_THREADS, LARGE_QUERIES, WARP, WIDE, WIDE_QUERIES},
};
use crate::{
    Dtype,
    ops::{
        Heads, Scoring,
        reference::{TensorCache, split_heads},
    },
};

/// Keys are split until there are about so many blocks: four for each multiprocessor of an H100.
const BLOCKS_TO_FILL_A_GPU: usize = 528;
const MOST_SPLITS: usize = 32;

/// Whether libtorch's flash attention takes such heads.
fn flash_takes(dtype: Dtype, heads: Heads) -> bool {
    dtype != Dtype::F32 && heads.size.is_multiple_of(8) && heads.size <= 256
}

impl<D: Device> Cuda<D> {
    pub(super) fn attend(
        &self,
        qkv: &Tensor,
        cache: &TensorCache,
        scoring: &Scoring<Tensor>,
        batch: &Batch,
    ) -> Tensor {
        let output = self.empty_rows(batch.rows, cache.heads.query_width());
        let mut first_row = 0;
        if flash_takes(self.plain.dtype, cache.heads) && scoring.sinks.is_none() {
            for call in &batch.places[Pool::of(cache.window) as usize].flash_calls {
                self.attend_flash(&output, qkv, cache, scoring.scale, call);
                first_row = call.rows.end;
            }
        }
        if first_row < batch.rows {
            self.attend_paged(&output, qkv, cache, scoring, batch, first_row);
        }
        output
    }

    fn attend_flash(&self, output: &Tensor, qkv: &Tensor, cache: &TensorCache, scale: f32, call: &FlashCall) {
        let rows = |tensor: &Tensor| tensor.narrow(0, call.rows.start as i64, call.rows.len() as i64);
        let [queries, ..] = split_heads(qkv, cache.heads);
        let [keys, values] = [&cache.keys, &cache.values].map(|part| {
            let packed = self.gather_rows(&part.flatten(1, 2), 0, &call.slots);
            packed.view([-1, cache.heads.key as i64, cache.heads.size as i64])
        });
        let attended =
            self.device.flash_attention([&rows(&queries), &keys, &values], &call.spans, cache.window, scale);
        self.note(attended.map(|attended| rows(output).copy_(&attended.flatten(1, 2))));
    }

    fn attend_paged(
        &self,
        output: &Tensor,
        qkv: &Tensor,
        cache: &TensorCache,
        scoring: &Scoring<Tensor>,
        batch: &Batch,
        first: usize,
    ) {
        let (heads, rows) = (cache.heads, batch.rows - first);
        let (sinks, window) = (scoring.sinks.map_or(Null, Read), Int(cache.window.unwrap_or(0)));
        let (kernel, queries) = match heads.size {
            size if !size.is_multiple_of(WIDE) => ("attend_any", 1),
            size if size <= WIDE * WARP => ("attend_wide", WIDE_QUERIES),
            _ => ("attend_large", LARGE_QUERIES),
        };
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
            sinks,
            Read(&batch.positions),
            Read(&batch.places[Pool::of(cache.window) as usize].table_starts),
            Read(&batch.blocks),
            Int(first),
            Int(dimensions(qkv).1),
            Int(heads.query),
            Int(heads.key),
            Int(heads.size),
            window,
            Float(scoring.scale),
        ];
        self.launch(kernel, [rows, tiles, splits], ATTENTION_THREADS, &arguments);
        if let Some(partials) = &partials {
            let arguments = [
                Write(output),
                Read(partials),
                sinks,
                Read(&batch.positions),
                Int(first),
                Int(splits),
                Int(heads.size),
                window,
            ];
            self.launch("merge_splits", [rows, heads.query, 1], ATTENTION_THREADS, &arguments);
        }
    }
}
