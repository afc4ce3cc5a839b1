//! Paged attention, the same for prefill and decode.
//!
//! A query's scores over its whole context are computed first, then their softmax, then the weighted
//! values. Nothing is rescaled on the way, and a sum over shared pages simply goes on over a sequence's own.
//! So the result can't depend on how the work was cut, or on who shares a prefix.

use std::ops::Range;

use weft_core::blocks::{self, BLOCK_TOKENS, first_visible};

use super::{
    Cpu, InstructionSet,
    batch::{Batch, Group, Run},
    cache::Cache,
    lanes::{self, LANES},
    pool::{Disjoint, Pool},
    product::{Multiplier, Operand, Panels, Target},
    rows::Rows,
};
use crate::ops::Scoring;

/// The scores that are held at once stay in the second-level cache.
const SCORE_BYTES: usize = 128 << 10;
/// But with fewer tiles than this, reading the pages again would cost more than the scores' misses.
const FEWEST_TILES: usize = 4;
/// A task on so many bytes of keys is worth dividing among the threads.
const DIVISIBLE_BYTES: usize = 48 << 10;

struct Attention<'a> {
    instructions: InstructionSet,
    multiplier: Multiplier,
    qkv: &'a Rows,
    cache: &'a Cache,
    scoring: Scoring<'a, Vec<f32>>,
    batch: &'a Batch,
    output: Disjoint<'a, f32>,
    output_stride: usize,
}

/// Some of a group's queries for a key head. They are numbered by run, by token, and then by query head.
struct Task {
    group: Group,
    queries: Range<usize>,
    /// The most that any of them attends to.
    pages: usize,
}

struct Query {
    row: usize,
    head: usize,
    /// Its part of a row of scores.
    visible: Range<usize>,
}

/// Pages that some of a task's queries attend to.
struct Stretch {
    queries: Range<usize>,
    /// How many pages come before them in a row of scores.
    first: usize,
    pages: Vec<usize>,
}

pub fn attend(cpu: &Cpu, qkv: &Rows, cache: &Cache, scoring: Scoring<Vec<f32>>, batch: &Batch) -> Rows {
    let heads = cache.heads;
    let mut output = Rows::new(qkv.count(), heads.query_width());
    let attention = Attention {
        instructions: cpu.instructions,
        multiplier: Multiplier::new(cpu.instructions, cache.dtype),
        qkv,
        cache,
        scoring,
        batch,
        output_stride: output.stride(),
        output: Disjoint::new(output.values_mut()),
    };
    let tasks = attention.tasks();
    let compute = |index: usize, pool: Option<&Pool>| {
        attention.compute(&tasks[index % tasks.len()], index / tasks.len(), pool)
    };
    // Tasks that don't go evenly into the threads are each done by all, if they are few and large.
    let (count, threads) = (heads.key * tasks.len(), cpu.pool.threads());
    let is_large =
        |task: &Task| task.pages * BLOCK_TOKENS * heads.size * cache.dtype.bytes() >= DIVISIBLE_BYTES;
    let divided = if count < 4 * threads && tasks.iter().all(is_large) { count % threads } else { 0 };
    cpu.pool.run(count - divided, |index| compute(index, None));
    (count - divided..count).for_each(|index| compute(index, Some(&cpu.pool)));
    output
}

impl Attention<'_> {
    /// The blocks of its table that a run attends to.
    fn blocks_of(&self, run: &Run) -> Range<usize> {
        first_visible(run.positions.start, self.cache.window) / BLOCK_TOKENS
            ..run.positions.end.div_ceil(BLOCK_TOKENS)
    }

    /// The tasks for one key head.
    fn tasks(&self) -> Vec<Task> {
        let (mut tasks, tile_rows) = (Vec::new(), self.multiplier.tile_rows);
        let mut divide = |group: Group| {
            let runs = &self.batch.runs[group.runs.clone()];
            let tokens: usize = runs.iter().map(|run| run.positions.len()).sum();
            let pages = runs.iter().map(|run| self.blocks_of(run).len()).max().unwrap_or(1);
            let count = tokens * self.cache.heads.group_size();
            let most = (SCORE_BYTES / (pages * LANES * size_of::<f32>()) / tile_rows)
                .clamp(FEWEST_TILES, 2 * FEWEST_TILES)
                * tile_rows;
            let each = count.div_ceil(count.div_ceil(most)).next_multiple_of(tile_rows);
            let task =
                |first: usize| Task { group: group.clone(), queries: first..count.min(first + each), pages };
            tasks.extend((0..count).step_by(each).map(task));
        };
        match self.cache.window {
            None => self.batch.groups.iter().cloned().for_each(divide),
            Some(_) => (0..self.batch.runs.len())
                .for_each(|run| divide(Group { runs: run..run + 1, shared_blocks: 0 })),
        }
        tasks
    }

    /// A task's queries, and their stretches with the shared one first.
    fn lay_out(&self, task: &Task, key_head: usize) -> (Vec<Query>, Vec<Stretch>) {
        let (group_size, window, shared) =
            (self.cache.heads.group_size(), self.cache.window, task.group.shared_blocks);
        let runs = &self.batch.runs[task.group.runs.clone()];
        let pages = |run: &Run, part: Range<usize>| {
            let table = &self.batch.table(run, blocks::Pool::of(window))[part];
            table.iter().map(|&block| self.cache.page_offset(block, key_head)).collect()
        };
        let (mut queries, mut stretches) = (Vec::with_capacity(task.queries.len()), Vec::new());
        if shared > 0 {
            stretches.push(Stretch {
                queries: 0..task.queries.len(),
                first: 0,
                pages: pages(&runs[0], 0..shared),
            });
        }
        let mut before = 0;
        for run in runs {
            let count = run.positions.len() * group_size;
            let own =
                task.queries.start.saturating_sub(before)..task.queries.end.saturating_sub(before).min(count);
            before += count;
            if own.is_empty() {
                continue;
            }
            let blocks = self.blocks_of(run);
            let (numbers, origin) = (queries.len()..queries.len() + own.len(), blocks.start * BLOCK_TOKENS);
            stretches.push(Stretch {
                queries: numbers,
                first: shared,
                pages: pages(run, blocks.start + shared..blocks.end),
            });
            queries.extend(own.map(|query| {
                let (token, head) = (query / group_size, key_head * group_size + query % group_size);
                let position = run.positions.start + token;
                Query {
                    row: run.first_row + token,
                    head,
                    visible: first_visible(position, window) - origin..position + 1 - origin,
                }
            }));
        }
        (queries, stretches)
    }

    fn compute(&self, task: &Task, key_head: usize, pool: Option<&Pool>) {
        let (size, bytes) = (self.cache.heads.size, self.cache.bytes());
        let (queries, stretches) = self.lay_out(task, key_head);
        let mut vectors = Rows::new(queries.len(), size);
        for (index, query) in queries.iter().enumerate() {
            vectors.row_mut(index).copy_from_slice(&self.qkv.row(query.row)[query.head * size..][..size]);
        }

        // An odd number of lines to a row keeps the rows out of each other's cache sets.
        let mut scores = Rows::new(queries.len(), (task.pages | 1) * LANES);
        let operand = self.multiplier.operand(vectors.values(), vectors.stride());
        for Stretch { queries, first, pages } in &stretches {
            let keys =
                Panels { bytes, offsets: pages, segment_offsets: &[0], segment_depth: size, first_depth: 0 };
            self.multiply(&operand, queries, keys, &mut scores, *first, pool);
        }
        let mut totals = Vec::with_capacity(queries.len());
        self.instructions.run(
            #[inline(always)]
            || {
                for (index, query) in queries.iter().enumerate() {
                    let sink = self.scoring.sinks.map(|sinks| sinks[query.head]);
                    let scores = &mut scores.row_mut(index)[..query.visible.end.next_multiple_of(LANES)];
                    totals.push(exponentiate(scores, query.visible.clone(), self.scoring.scale, sink));
                }
            },
        );

        let operand = self.multiplier.operand(scores.values(), scores.stride());
        for Stretch { queries, first, pages } in &stretches {
            let offsets = &self.cache.value_offsets;
            let values = Panels {
                bytes,
                offsets,
                segment_offsets: pages,
                segment_depth: LANES,
                first_depth: first * LANES,
            };
            self.multiply(&operand, queries, values, &mut vectors, 0, pool);
        }
        for (index, query) in queries.iter().enumerate() {
            // SAFETY: each head of each token belongs to one task.
            let output =
                unsafe { self.output.part(query.row * self.output_stride + query.head * size, size) };
            let scale = 1.0 / totals[index];
            output.iter_mut().zip(vectors.row(index)).for_each(|(output, sum)| *output = sum * scale);
        }
    }

    /// The results go into the same rows, after `skipped` panels' worth of columns.
    fn multiply(
        &self,
        operand: &Operand,
        rows: &Range<usize>,
        panels: Panels,
        results: &mut Rows,
        skipped: usize,
        pool: Option<&Pool>,
    ) {
        let (stride, multiplier, count) = (results.stride(), self.multiplier, panels.offsets.len());
        assert!((skipped + count) * LANES <= stride);
        let (results, each) =
            (Disjoint::new(results.values_mut()), count.div_ceil(pool.map_or(1, Pool::threads)));
        let part = |index: usize| {
            let offsets = &panels.offsets[index * each..count.min((index + 1) * each)];
            let target = Target::within(&results, stride, rows, skipped + index * each, offsets.len());
            // SAFETY: the results are borrowed exclusively, and each part has panels of its own.
            unsafe { multiplier.multiply(operand, rows.clone(), Panels { offsets, ..panels }, target) };
        };
        match pool {
            Some(pool) => pool.run(count.div_ceil(each), part),
            None => part(0),
        }
    }
}

/// Turns the visible scores into softmax numerators and the others into zeros, and returns the denominator.
#[inline(always)]
fn exponentiate(scores: &mut [f32], visible: Range<usize>, scale: f32, sink: Option<f32>) -> f32 {
    scores[..visible.start].fill(f32::NEG_INFINITY);
    scores[visible.end..].fill(f32::NEG_INFINITY);
    let shift = -lanes::peak(scores) * scale;
    for score in &mut *scores {
        *score = lanes::exp(score.mul_add(scale, shift));
    }
    lanes::sum(scores) + sink.map_or(0.0, |sink| (sink + shift).exp())
}
