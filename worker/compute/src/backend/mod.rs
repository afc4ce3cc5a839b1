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
    model::{
        ModelFiles,
        architecture::{Architecture, Feed},
    },
};
use weft_engine::LoadedModel;

pub use self::options::{DeviceChoice, DeviceOptions};
use self::{cpus::Cpus, gpus::Gpus};
use crate::{
    Dtype,
    gpu::{self, Discovery},
    memory::{Room, Sizing},
    model::Checkpoint,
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
    model: Architecture,
    dtype: Dtype,
    ranks: usize,
    kv_cache: Option<u64>,
}

/// See the fields of [`LoadedModel`].
struct StepSizes {
    prefill_chunk: usize,
    cheap_tokens: usize,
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
        let (model, ranks) = (Architecture::read(files.config())?, assignment.tensor_parallel);
        model.check_ranks(ranks)?;
        let dtype = self.options.dtype.or(model.dtype);
        let model = Architecture { dtype, ..model };
        let order = Order { files, assignment, model, dtype, ranks, kv_cache: self.options.kv_cache };
        match &self.devices {
            Devices::Cpus(cpus) => cpus.load(order),
            Devices::Gpus(gpus) => gpus.load(worker, order),
        }
    }
}

impl Order<'_> {
    /// Sizes the cache for the room, and opens the weights.
    fn blueprint(&self, room: Room) -> Result<Blueprint> {
        let &Self { files, assignment, ref model, dtype, ranks, kv_cache } = self;
        let cache = Sizing { model, dtype, room }.cache(ranks, kv_cache)?;
        let checkpoint = if assignment.source.random_weights {
            Checkpoint::Random
        } else {
            Checkpoint::open(&files.weights()?)?
        };
        let weights: Vec<_> =
            Shard::all(ranks).map(|shard| HumanBytes(model.weight_bytes(shard, dtype)).to_string()).collect();
        tracing::info!(
            "loading {} in {dtype}: {} of weights, and a cache of {} tokens",
            assignment.model,
            weights.join(" + "),
            cache.blocks * BLOCK_TOKENS
        );
        Ok(Blueprint { checkpoint, model: model.clone(), cache })
    }
}

fn start<O: Ops + 'static>(
    blueprint: Blueprint,
    seats: Vec<Seat<O>>,
    abort: Arc<Abort>,
    StepSizes { prefill_chunk, cheap_tokens }: StepSizes,
) -> Result<LoadedModel> {
    // Each further token goes to other experts, whose weights then have to be read too.
    let has_experts = blueprint.model.feeds().any(|feed| matches!(feed, Feed::Experts(_)));
    Ok(LoadedModel {
        cheap_tokens: if has_experts { cheap_tokens / 2 } else { cheap_tokens },
        cache: blueprint.cache,
        max_positions: blueprint.model.max_positions,
        prefill_chunk,
        executor: Box::new(Group::load(blueprint, seats, abort.clone()).inspect_err(|_| abort.raise())?),
        abort: Box::new(move || abort.raise()),
    })
}
