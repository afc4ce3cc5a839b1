//! Choosing the device and the kernels, and loading a model onto them.

mod cpus;
mod gpus;
mod options;

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use indicatif::HumanBytes;
use weft_core::{
    blocks::BLOCK_TOKENS,
    cluster::{self, Assignment},
    model::ModelFiles,
};
use weft_engine::LoadedModel;

pub use self::options::{DeviceChoice, DeviceOptions};
use self::{cpus::Cpus, gpus::Gpus};
use crate::{
    Dtype,
    gpu::{self, Discovery},
    memory::{Room, Sizing},
    model::{Checkpoint, ModelConfig},
    ops::Ops,
    parallel::{Abort, Blueprint, Group, Seat, Shard},
};

/// The devices of a process, divided among its workers.
pub struct Backend {
    options: DeviceOptions,
    devices: Devices,
}

enum Devices {
    Cpus(Cpus),
    Gpus(Gpus),
}

/// A model that a worker is to load.
struct Order<'a> {
    files: &'a ModelFiles,
    assignment: &'a Assignment,
    config: ModelConfig,
    dtype: Dtype,
    ranks: usize,
    kv_cache: Option<u64>,
}

impl DeviceChoice {
    /// The GPUs to run on, or the reason for running on the CPU.
    pub fn resolve(self) -> Result<Discovery> {
        if self == Self::Cpu {
            return Ok(Discovery::None("--device cpu asks for it"));
        }
        match gpu::discover().context(UNUSABLE_GPU)? {
            Discovery::None(reason) if self == Self::Cuda => bail!("--device cuda needs a GPU, and {reason}"),
            found => Ok(found),
        }
    }
}

const UNUSABLE_GPU: &str = "this machine's GPU is unusable (--device cpu serves without it)";

impl Backend {
    pub fn new(options: DeviceOptions, workers: usize) -> Result<Self> {
        let devices = match options.device.resolve()? {
            Discovery::Cards(cards) => {
                Devices::Gpus(Gpus::new(cards, options, workers).context(UNUSABLE_GPU)?)
            }
            Discovery::None(reason) => Devices::Cpus(Cpus::new(reason, options, workers)?),
        };
        Ok(Self { options, devices })
    }

    /// What a worker tells the controller of its devices.
    pub fn inventory(&self) -> Result<cluster::Devices> {
        match &self.devices {
            Devices::Cpus(cpus) => Ok(cpus.inventory()),
            Devices::Gpus(gpus) => gpus.inventory(),
        }
    }

    /// Rank 0 stays on the calling thread.
    pub fn load(&self, worker: usize, files: &ModelFiles, assignment: &Assignment) -> Result<LoadedModel> {
        let (config, ranks) = (ModelConfig::read(files.config())?, assignment.tensor_parallel);
        config.check_ranks(ranks)?;
        let dtype = self.options.dtype.or(config.dtype);
        let order = Order { files, assignment, config, dtype, ranks, kv_cache: self.options.kv_cache };
        match &self.devices {
            Devices::Cpus(cpus) => cpus.load(order),
            Devices::Gpus(gpus) => gpus.load(worker, order),
        }
    }
}

impl Order<'_> {
    /// Sizes the cache for the room, and opens the weights.
    fn blueprint(&self, room: Room) -> Result<Blueprint> {
        let &Self { files, assignment, ref config, dtype, ranks, kv_cache } = self;
        let cache_blocks = Sizing { config, dtype, room }.cache_blocks(ranks, kv_cache)?;
        let checkpoint = if assignment.source.random_weights {
            Checkpoint::Random
        } else {
            Checkpoint::open(&files.weights()?)?
        };
        let weights: Vec<_> = Shard::all(ranks)
            .map(|shard| HumanBytes(config.weight_bytes(shard, dtype)).to_string())
            .collect();
        tracing::info!(
            "loading {} in {dtype}: {} of weights, and a cache of {} tokens",
            assignment.model,
            weights.join(" + "),
            cache_blocks * BLOCK_TOKENS
        );
        Ok(Blueprint { checkpoint, config: config.clone(), cache_blocks })
    }
}

fn start<O: Ops + 'static>(
    blueprint: Blueprint,
    seats: Vec<Seat<O>>,
    abort: Arc<Abort>,
    prefill_chunk: usize,
) -> Result<LoadedModel> {
    Ok(LoadedModel {
        cache_blocks: blueprint.cache_blocks,
        max_positions: blueprint.config.max_positions,
        prefill_chunk,
        executor: Box::new(Group::load(blueprint, seats, abort.clone()).inspect_err(|_| abort.raise())?),
        abort: Box::new(move || abort.raise()),
    })
}
