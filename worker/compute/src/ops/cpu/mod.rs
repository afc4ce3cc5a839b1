//! The tuned operations for x86-64.
//!
//! Activations are f32; weights and the KV cache have the model's dtype. Every output element is summed
//! in one order, which depends on neither the batch nor the threads, so results are exactly reproducible.

mod attention;
mod batch;
mod cache;
mod element;
mod experts;
mod instructions;
mod lanes;
mod matrix;
mod pages;
mod pool;
mod product;
mod rows;
mod rowwise;
mod sampler;
#[cfg(test)]
mod tests;

use std::{cell::RefCell, ops::Range};

use anyhow::Result;
use tch::{Kind, Tensor};
use weft_core::model::architecture::Activation;
use weft_engine::executor::{BlockCopy, SampleRow, Samples, StepPlan};

use self::{
    batch::Batch,
    cache::Cache,
    experts::{Bank, Routes},
    matrix::Matrix,
    pages::Arena,
    pool::Pool,
    rows::Rows,
};
pub use self::{instructions::InstructionSet, sampler::survivors};
use super::{Adjustment, Expert, Forward, Heads, Ops, Routing, Scoring};
use crate::{Dtype, parallel::Collective};

pub struct Cpu {
    instructions: InstructionSet,
    dtype: Dtype,
    pool: Pool,
    weights: RefCell<Arena>,
}

impl Cpu {
    pub fn new(instructions: InstructionSet, dtype: Dtype, threads: usize) -> Self {
        Self { instructions, dtype, pool: Pool::new(threads), weights: RefCell::default() }
    }
}

impl Ops for Cpu {
    type Rows = Rows;
    type Matrix = Matrix;
    type Vector = Vec<f32>;
    type Cache = Cache;
    type Bank = Bank;
    type Routes = Routes;
    type Batch = Batch;

    fn matrix(&self, weights: &Tensor) -> Matrix {
        Matrix::pack(self, weights)
    }

    fn vector(&self, values: &Tensor) -> Vec<f32> {
        Vec::try_from(values.to_kind(Kind::Float).contiguous()).expect("a vector has one dimension")
    }

    fn bank(&self, experts: &[Expert]) -> Bank {
        Bank::pack(self, experts)
    }

    fn cache(&self, heads: Heads, window: Option<usize>, blocks: usize) -> Cache {
        Cache::new(heads, window, blocks, self.dtype)
    }

    fn rows(&self, values: &Tensor) -> Rows {
        Rows::from_tensor(values)
    }

    fn with_tensor<T>(&self, rows: &mut Rows, borrower: impl FnOnce(&Tensor) -> T) -> T {
        rows.with_tensor(borrower)
    }

    fn step(
        &self,
        plan: &StepPlan,
        _: Option<&dyn Collective>,
        forward: &mut Forward<Self>,
    ) -> Result<Option<Rows>> {
        forward(&Batch::new(plan))
    }

    fn copy_blocks<'a>(&self, caches: impl Iterator<Item = &'a mut Cache>, copies: &[BlockCopy]) {
        for cache in caches {
            copies.iter().for_each(|&copy| cache.copy_block(copy));
        }
    }

    fn embed(&self, table: &Matrix, tokens: Range<usize>, batch: &Batch) -> Rows {
        let (mut rows, dtype) = (Rows::new(batch.plan.tokens.len(), table.inputs()), self.dtype);
        rows.fill(&self.pool, |index, row| match batch.plan.tokens[index] as usize {
            token if tokens.contains(&token) => table.read_row(dtype, token - tokens.start, row),
            _ => row.fill(0.0),
        });
        rows
    }

    fn rotation(&self, frequencies: &Vec<f32>, batch: &Batch) -> Rows {
        let positions: Vec<_> = batch.plan.positions().collect();
        let mut rows = Rows::new(positions.len(), 2 * frequencies.len());
        rows.fill(&self.pool, |index, row| {
            let (cosines, sines) = row.split_at_mut(frequencies.len());
            for (pair, frequency) in frequencies.iter().enumerate() {
                (sines[pair], cosines[pair]) = (positions[index] as f32 * frequency).sin_cos();
            }
        });
        rows
    }

    fn outputs(&self, rows: Rows, batch: &Batch) -> Option<Rows> {
        let outputs = &batch.plan.outputs;
        if outputs.len() == rows.count() {
            return Some(rows);
        }
        let mut selected = Rows::new(outputs.len(), rows.width());
        selected.fill(&self.pool, |index, row| row.copy_from_slice(rows.row(outputs[index])));
        (!outputs.is_empty()).then_some(selected)
    }

    fn linear(&self, input: &Rows, weights: &Matrix) -> Rows {
        matrix::apply(self, input, [(weights, 0..input.count())].into_iter())
    }

    fn add_norm(&self, residual: &mut Rows, delta: Option<&Rows>, weight: &Vec<f32>, epsilon: f32) -> Rows {
        rowwise::add_norm(self, residual, delta, weight, epsilon)
    }

    fn adjust(&self, rows: &mut Rows, adjustment: Adjustment<Self>) {
        rowwise::adjust(self, rows, adjustment);
    }

    fn norm_heads(&self, qkv: &mut Rows, weights: &Vec<f32>, head_size: usize, epsilon: f32) {
        rowwise::norm_heads(self, qkv, weights, head_size, epsilon);
    }

    fn rotary_cache_write(&self, qkv: &mut Rows, rotation: &Rows, cache: &mut Cache, batch: &Batch) {
        rowwise::rotate(self, qkv, rotation, cache.heads);
        if qkv.width() > cache.heads.query_width() {
            cache.write(self, qkv, batch);
        }
    }

    fn attention(&self, qkv: &Rows, cache: &Cache, scoring: Scoring<Vec<f32>>, batch: &Batch) -> Rows {
        attention::attend(self, qkv, cache, scoring, batch)
    }

    fn gated_activation(&self, gates: &Rows, ups: Option<&Rows>, activation: Activation) -> Rows {
        rowwise::gated_activation(self, gates, ups, activation)
    }

    fn route(&self, logits: &Rows, routing: Routing<Vec<f32>>) -> Routes {
        Routes::new(logits, routing)
    }

    fn dispatch(&self, rows: &Rows, routes: &Routes) -> Rows {
        routes.dispatch(self, rows)
    }

    fn expert_linear(&self, input: &Rows, bank: &Bank, routes: &Routes) -> Rows {
        bank.apply(self, input, routes)
    }

    fn combine(&self, rows: &Rows, routes: &Routes) -> Rows {
        routes.combine(self, rows)
    }

    fn sample(&self, logits: &Rows, rows: &[SampleRow]) -> Result<Samples> {
        let instructions = self.instructions;
        let sample = |index| sampler::sample(instructions, logits.row(index), &rows[index]);
        Ok(Samples::Ready(self.pool.map(rows.len(), sample)))
    }
}
