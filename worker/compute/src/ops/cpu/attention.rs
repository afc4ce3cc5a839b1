//! Paged attention, the same for prefill and decode.
//!
//! A query's scores over its whole context are computed first, then their softmax, then the weighted
//! values. Nothing is rescaled on the way, so the result can't depend on how the work was cut.

use std::ops::Range;

use super::{
    Cpu, InstructionSet,
    batch::{Batch, Run},
    cache::Cache,
    lanes::{self, LANES},
    pool::Disjoint,
    product::{Multiplier, Panels, Target},
    rows::Rows,
};

/// The scores that are held at once stay in the second-level cache.
const SCORE_BYTES: usize = 128 << 10;

struct Attention<'a> {
    instructions: InstructionSet,
    multiplier: Multiplier,
    qkv: &'a Rows,
    cache: &'a Cache,
    output: Disjoint<'a, f32>,
    output_stride: usize,
}

pub fn attend(cpu: &Cpu, qkv: &Rows, cache: &Cache, batch: &Batch) -> Rows {
    let heads = cache.heads;
    let mut output = Rows::new(qkv.count(), heads.query_width());
    let attention = Attention {
        instructions: cpu.instructions,
        multiplier: Multiplier::new(cpu.instructions, cache.dtype),
        qkv,
        cache,
        output_stride: output.stride(),
        output: Disjoint::new(output.values_mut()),
    };
    // A thread's neighbouring tasks have one key head, and so read the same pages if they share a prefix.
    cpu.pool.run(heads.key * batch.runs.len(), |task| {
        let (key_head, run) = (task / batch.runs.len(), &batch.runs[task % batch.runs.len()]);
        let pages: Vec<_> =
            batch.table(run).iter().map(|&block| cache.page_offset(block, key_head)).collect();
        let queries = run.positions.len() * heads.group_size();
        let tile_rows = attention.multiplier.tile_rows;
        let at_once = (SCORE_BYTES / (pages.len() * LANES * size_of::<f32>()) / tile_rows).max(1) * tile_rows;
        for first in (0..queries).step_by(at_once) {
            attention.compute(run, key_head, &pages, first..queries.min(first + at_once));
        }
    });
    output
}

impl Attention<'_> {
    /// A run's queries for one key head are numbered by token, and then by query head within the group.
    fn compute(&self, run: &Run, key_head: usize, pages: &[usize], queries: Range<usize>) {
        let (heads, bytes) = (self.cache.heads, self.cache.bytes());
        let token_of = |query: usize| query / heads.group_size();
        let column_of =
            |query: usize| (key_head * heads.group_size() + query % heads.group_size()) * heads.size;

        let mut vectors = Rows::new(queries.len(), heads.size);
        for (index, query) in queries.clone().enumerate() {
            let source = &self.qkv.row(run.first_row + token_of(query))[column_of(query)..][..heads.size];
            vectors.row_mut(index).copy_from_slice(source);
        }
        // An odd number of lines to a row keeps the rows out of each other's cache sets.
        let mut scores = Rows::new(queries.len(), (pages.len() | 1) * LANES);
        let keys = Panels { bytes, offsets: pages, segment_offsets: &[0], segment_depth: heads.size };
        self.multiply(&vectors, keys, &mut scores);

        let mut totals = Vec::with_capacity(queries.len());
        self.instructions.run(
            #[inline(always)]
            || {
                for (index, query) in queries.clone().enumerate() {
                    let visible = run.positions.start + token_of(query) + 1;
                    totals.push(exponentiate(
                        &mut scores.row_mut(index)[..pages.len() * LANES],
                        visible,
                        heads.scale(),
                    ));
                }
            },
        );

        let values = Panels {
            bytes,
            offsets: &self.cache.value_offsets,
            segment_offsets: pages,
            segment_depth: LANES,
        };
        self.multiply(&scores, values, &mut vectors);
        for (index, query) in queries.enumerate() {
            let start = (run.first_row + token_of(query)) * self.output_stride + column_of(query);
            // SAFETY: each head of each token belongs to one task.
            let output = unsafe { self.output.part(start, heads.size) };
            let scale = 1.0 / totals[index];
            output.iter_mut().zip(vectors.row(index)).for_each(|(output, sum)| *output = sum * scale);
        }
    }

    fn multiply(&self, rows: &Rows, panels: Panels, results: &mut Rows) {
        assert!(rows.count() == results.count() && panels.offsets.len() * LANES <= results.stride());
        let target = Target { stride: results.stride(), start: results.values_mut().as_mut_ptr() };
        let operand = self.multiplier.operand(rows.values(), rows.stride());
        // SAFETY: the results have room, as asserted, and are borrowed exclusively.
        unsafe { self.multiplier.multiply(&operand, 0..rows.count(), panels, target) };
    }
}

/// Turns the visible scores into softmax numerators and the others into zeros, and returns their sum.
#[inline(always)]
fn exponentiate(scores: &mut [f32], visible: usize, scale: f32) -> f32 {
    scores[visible..].fill(f32::NEG_INFINITY);
    let shift = -lanes::peak(scores) * scale;
    for score in &mut *scores {
        *score = lanes::exp(score.mul_add(scale, shift));
    }
    lanes::sum(scores)
}
