//! The tuned operations for NVIDIA GPUs: libtorch's memory and matrix products, and fused kernels between.
//!
//! A step only queues work. The host first waits when it wants the samples, and by then it has queued the
//! next step, whose tokens are carried over on the device.

mod attention;
mod batch;
mod device;
mod experts;
mod graphs;
pub mod kernels;
mod sampler;

use std::{cell::RefCell, ops::Range};

use anyhow::{Context, Result};
use tch::{Kind, Tensor};
use weft_core::{blocks::Pool, model::architecture::Activation};
use weft_engine::executor::{BlockCopy, SampleRow, Samples, StepPlan};

use self::{
    Argument::{Float, Int, Null, Read, Write},
    batch::Batch,
    experts::Routes,
    graphs::Captured,
    kernels::{ROW_THREADS, WARP, WIDE},
};
pub use self::{
    batch::FLASH_KEYS,
    device::{Argument, Device, Download, Launch, Spans},
    graphs::{BUCKETS, MOST_DECODES},
};
use super::{
    Adjustment, Expert, Forward, GELU, Heads, Ops, Routing, Scoring,
    reference::{self, Reference, TensorBank, TensorCache},
};
use crate::{Dtype, parallel::Collective};

pub struct Cuda<D: Device> {
    /// Largest first.
    graphs: RefCell<Vec<Captured<D>>>,
    device: D,
    plain: Reference,
    largest_graph: usize,
    /// The last sampler pass's results.
    last_samples: RefCell<Option<Tensor>>,
    /// Most operations can't return an error, so the first one waits here for the end of the step.
    failure: RefCell<Option<anyhow::Error>>,
}

fn dimensions(rows: &Tensor) -> (usize, usize) {
    let (count, width) = rows.size2().expect("rows are a matrix");
    (count as usize, width as usize)
}

impl<D: Device> Cuda<D> {
    /// Decode steps of up to `largest_graph` rows will be graphs.
    pub fn new(device: D, dtype: Dtype, largest_graph: usize) -> Self {
        Self {
            graphs: RefCell::default(),
            plain: Reference { device: device.location(), dtype },
            device,
            largest_graph,
            last_samples: RefCell::default(),
            failure: RefCell::default(),
        }
    }

    fn note(&self, outcome: Result<()>) {
        if let Err(error) = outcome {
            self.failure.borrow_mut().get_or_insert(error);
        }
    }

    fn failure(&self) -> Result<()> {
        self.failure.take().map_or(Ok(()), Err)
    }

    fn launch(&self, kernel: &'static str, grid: [usize; 3], threads: usize, arguments: &[Argument]) {
        let launched = self.device.launch(Launch { kernel, grid, threads, arguments });
        self.note(launched.with_context(|| format!("the kernel {kernel} failed")));
    }

    /// Launches at least `threads` threads for each row.
    fn launch_rows(&self, kernel: &'static str, rows: usize, threads: usize, arguments: &[Argument]) {
        self.launch(kernel, [rows, threads.div_ceil(ROW_THREADS), 1], ROW_THREADS, arguments);
    }

    fn empty_rows(&self, count: usize, width: usize) -> Tensor {
        self.device.empty(&[count as i64, width as i64], crate::kind(self.plain.dtype))
    }

    /// Rows of a table that begins at id `first`, and zeros for ids outside it.
    fn gather_rows(&self, table: &Tensor, first: usize, ids: &Tensor) -> Tensor {
        let (count, width) = dimensions(table);
        let output = self.empty_rows(ids.numel(), width);
        let arguments = [Write(&output), Read(table), Read(ids), Int(first), Int(count), Int(width)];
        self.launch_rows("gather_rows", ids.numel(), ROW_THREADS, &arguments);
        output
    }

    /// Puts a plan into `buffer`, padded to `rows`, and fills in its carried tokens.
    fn upload(
        &self,
        plan: &StepPlan,
        rows: usize,
        flash: bool,
        buffer: &Tensor,
        collective: Option<&dyn Collective>,
    ) -> Result<Batch> {
        let (mut batch, words) = Batch::pack(plan, rows, flash, buffer);
        self.device.upload(&words, buffer)?;
        if plan.carried.is_empty() {
            return Ok(batch);
        }
        if collective.is_none_or(|collective| collective.rank() == 0) {
            let results = self.last_samples.borrow();
            let results = results.as_ref().context("the step carries tokens, but nothing was sampled")?;
            let arguments = [Write(&batch.tokens), Read(results), Int(rows), Int(dimensions(results).1)];
            self.launch_rows("carry_tokens", 1, rows, &arguments);
        } else {
            // The other ranks get rank 0's tokens by adding zeros to them.
            let _ = batch.tokens.zero_();
        }
        collective.map_or(Ok(()), |collective| collective.sum(&batch.tokens))?;
        Ok(batch)
    }
}

impl<D: Device> Ops for Cuda<D> {
    type Rows = Tensor;
    type Matrix = Tensor;
    type Vector = Tensor;
    type Cache = TensorCache;
    type Bank = TensorBank;
    type Routes = Routes;
    type Batch = Batch;

    fn matrix(&self, weights: &Tensor) -> Tensor {
        self.plain.matrix(weights)
    }

    fn vector(&self, values: &Tensor) -> Tensor {
        self.plain.vector(values)
    }

    fn bank(&self, experts: &[Expert]) -> TensorBank {
        self.plain.bank(experts)
    }

    fn cache(&self, heads: Heads, window: Option<usize>, blocks: usize) -> TensorCache {
        TensorCache::new(heads, window, blocks, |shape| {
            self.device.empty(shape, crate::kind(self.plain.dtype))
        })
    }

    fn rows(&self, values: &Tensor) -> Tensor {
        self.plain.rows(values)
    }

    fn with_tensor<T>(&self, rows: &mut Tensor, borrower: impl FnOnce(&Tensor) -> T) -> T {
        borrower(rows)
    }

    fn prepare(&self, forward: &mut Forward<Self>) -> Result<()> {
        self.graphs.replace(self.capture_buckets(forward)?);
        Ok(())
    }

    fn step(
        &self,
        plan: &StepPlan,
        collective: Option<&dyn Collective>,
        forward: &mut Forward<Self>,
    ) -> Result<Option<Tensor>> {
        let logits = if let Some(captured) = self.graphs.borrow().iter().rfind(|graph| graph.takes(plan)) {
            self.upload(plan, captured.rows, false, &captured.buffer, collective)?;
            Some(captured.replay(&self.device, plan)?)
        } else {
            // Flash attention copies whole contexts, which a few draft tokens would not repay.
            let has_prompts = !batch::is_decode(plan) || plan.tokens.len() > MOST_DECODES;
            let (rows, flash) = (plan.tokens.len(), has_prompts && self.plain.dtype != Dtype::F32);
            let buffer = self.device.empty(&[Batch::most_words(plan, rows, flash) as i64], Kind::Int);
            forward(&self.upload(plan, rows, flash, &buffer, collective)?)?
        };
        self.failure().map(|()| logits)
    }

    fn copy_blocks<'a>(&self, caches: impl Iterator<Item = &'a mut TensorCache>, copies: &[BlockCopy]) {
        let words: Vec<_> = copies.iter().flat_map(|copy| [copy.from as i32, copy.to as i32]).collect();
        let pairs = self.device.empty(&[words.len() as i64], Kind::Int);
        self.note(self.device.upload(&words, &pairs).map(|()| {
            let pairs = pairs.to_kind(Kind::Int64).view([-1, 2]);
            reference::copy_blocks(caches, &pairs.select(1, 0), &pairs.select(1, 1));
        }));
    }

    fn embed(&self, table: &Tensor, tokens: Range<usize>, batch: &Batch) -> Tensor {
        self.gather_rows(table, tokens.start, &batch.tokens)
    }

    fn rotation(&self, frequencies: &Tensor, batch: &Batch) -> Tensor {
        let pairs = frequencies.numel();
        let output = self.device.empty(&[batch.rows as i64, 2 * pairs as i64], Kind::Float);
        let arguments = [Write(&output), Read(frequencies), Read(&batch.positions), Int(pairs)];
        self.launch_rows("rotation", batch.rows, pairs, &arguments);
        output
    }

    fn outputs(&self, rows: Tensor, batch: &Batch) -> Option<Tensor> {
        match &batch.outputs {
            Some(outputs) => (outputs.numel() > 0).then(|| self.gather_rows(&rows, 0, outputs)),
            None => Some(rows),
        }
    }

    fn linear(&self, input: &Tensor, weights: &Tensor) -> Tensor {
        self.device.linear(input, weights)
    }

    fn add_norm(
        &self,
        residual: &mut Tensor,
        delta: Option<&Tensor>,
        weight: &Tensor,
        epsilon: f32,
    ) -> Tensor {
        let (count, width) = dimensions(residual);
        let output = self.empty_rows(count, width);
        let arguments = [
            Write(&output),
            Write(residual),
            delta.map_or(Null, Read),
            Read(weight),
            Int(width),
            Float(epsilon),
        ];
        self.launch_rows("add_norm", count, ROW_THREADS, &arguments);
        output
    }

    fn adjust(&self, rows: &mut Tensor, Adjustment { added, bias, factor, cap }: Adjustment<Self>) {
        let (count, width) = dimensions(rows);
        let arguments = [
            Write(rows),
            added.map_or(Null, Read),
            bias.map_or(Null, Read),
            Int(width),
            Float(factor),
            Float(cap.unwrap_or(0.0)),
        ];
        self.launch_rows("adjust_rows", count, width, &arguments);
    }

    fn norm_heads(&self, qkv: &mut Tensor, weights: &Tensor, head_size: usize, epsilon: f32) {
        let (count, width) = dimensions(qkv);
        let arguments = [Write(qkv), Read(weights), Int(width), Int(head_size), Float(epsilon)];
        self.launch("norm_heads", [count, weights.numel() / head_size, 1], WARP, &arguments);
    }

    fn rotary_cache_write(
        &self,
        qkv: &mut Tensor,
        rotation: &Tensor,
        cache: &mut TensorCache,
        batch: &Batch,
    ) {
        let width = dimensions(qkv).1;
        let arguments = [
            Write(qkv),
            Write(&cache.keys),
            Write(&cache.values),
            Read(rotation),
            Read(&batch.places[Pool::of(cache.window) as usize].slots),
            Int(cache.heads.query),
            Int((width / cache.heads.size - cache.heads.query) / 2),
            Int(cache.heads.size),
        ];
        self.launch_rows("rotary_cache_write", batch.rows, width / 2, &arguments);
    }

    fn attention(
        &self,
        qkv: &Tensor,
        cache: &TensorCache,
        scoring: Scoring<Tensor>,
        batch: &Batch,
    ) -> Tensor {
        self.attend(qkv, cache, &scoring, batch)
    }

    fn gated_activation(&self, gates: &Tensor, ups: Option<&Tensor>, activation: Activation) -> Tensor {
        let (count, width) = ups.map_or((dimensions(gates).0, dimensions(gates).1 / 2), dimensions);
        let output = self.empty_rows(count, width);
        let [slope, cubic, limit, offset] = match activation {
            Activation::Silu => [1.0, 0.0, f32::INFINITY, 0.0],
            Activation::Gelu => [GELU.0, GELU.1, f32::INFINITY, 0.0],
            Activation::Clamped { slope, limit } => [slope, 0.0, limit, 1.0],
        }
        .map(Float);
        let arguments =
            [Write(&output), Read(gates), ups.map_or(Null, Read), Int(width), slope, cubic, limit, offset];
        self.launch_rows("gated_activation", count, width.div_ceil(WIDE), &arguments);
        output
    }

    fn route(&self, logits: &Tensor, routing: Routing<Tensor>) -> Routes {
        self.choose_experts(logits, routing)
    }

    fn dispatch(&self, rows: &Tensor, routes: &Routes) -> Tensor {
        self.gather_rows(rows, 0, &routes.token_of_row)
    }

    fn expert_linear(&self, input: &Tensor, bank: &TensorBank, routes: &Routes) -> Tensor {
        self.multiply_experts(input, bank, routes)
    }

    fn combine(&self, rows: &Tensor, routes: &Routes) -> Tensor {
        self.combine_experts(rows, routes)
    }

    fn sample(&self, logits: &Tensor, rows: &[SampleRow]) -> Result<Samples> {
        self.start_sampling(logits, rows)
    }
}
