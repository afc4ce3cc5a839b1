//! Tensor parallelism: how ranks run together, and add up their parts.

mod group;
mod in_memory;

use anyhow::Result;
use tch::Tensor;
pub use weft_core::model::architecture::Shard;

pub use self::{
    group::{Abort, Blueprint, Group, Seat},
    in_memory::InMemory,
};
use crate::ops::Ops;

/// One rank's link to the others. Every rank makes the same calls in the same order.
pub trait Collective {
    fn rank(&self) -> usize;

    /// Replaces a contiguous tensor by the sum of all ranks' tensors.
    fn sum(&self, tensor: &Tensor) -> Result<()>;

    /// On rank 0, all ranks' contiguous matrices, which have these widths.
    fn gather(&self, matrix: &Tensor, widths: &[usize]) -> Result<Option<Vec<Tensor>>>;
}

/// What a layer runs on.
pub struct Rank<O> {
    pub ops: O,
    pub shard: Shard,
    /// None if there are no other ranks.
    pub collective: Option<Box<dyn Collective>>,
}

impl<O: Ops> Rank<O> {
    pub fn sum(&self, mut rows: O::Rows) -> Result<O::Rows> {
        if let Some(collective) = &self.collective {
            self.ops.with_tensor(&mut rows, |tensor| collective.sum(tensor))?;
        }
        Ok(rows)
    }

    /// On rank 0, all ranks' columns side by side, which are `width` in all.
    pub fn gather(&self, mut rows: O::Rows, width: usize) -> Result<Option<O::Rows>> {
        let Some(collective) = &self.collective else { return Ok(Some(rows)) };
        let widths: Vec<_> = Shard::all(self.shard.ranks).map(|shard| shard.of(width).len()).collect();
        self.ops.with_tensor(&mut rows, |tensor| {
            Ok(collective.gather(tensor, &widths)?.map(|parts| self.ops.rows(&Tensor::cat(&parts, 1))))
        })
    }
}
