//! Choosing the device and the kernels, and loading a model onto them.

use std::{num::NonZeroUsize, sync::Arc};

use anyhow::{Result, bail};
use indicatif::HumanBytes;
use tch::Device;
use weft_core::{blocks::BLOCK_TOKENS, cluster::Assignment, model::ModelFiles};
use weft_engine::LoadedModel;

use crate::{
    Dtype,
    memory::{self, Room, Sizing},
    model::{Checkpoint, ModelConfig},
    ops::{Ops, checks, reference::Reference},
    parallel::{Blueprint, Collective, Group, HeadShare, InMemory, Seat, Shard},
};

/// At this many rows a CPU's matrix products are at full speed, and more would only lengthen the step.
const CPU_PREFILL_CHUNK: usize = 256;

#[derive(Clone, Copy, Debug, clap::Args)]
#[command(next_help_heading = "Device")]
pub struct DeviceOptions {
    /// Where the model runs. auto takes the GPU if the machine has one.
    #[arg(long, default_value = "auto")]
    pub device: DeviceChoice,
    /// The format of the weights and the KV cache. auto takes the checkpoint's.
    #[arg(long, default_value = "auto")]
    pub dtype: DtypeChoice,
    /// CPU threads for each worker [default: an equal share of the cores]
    #[arg(long, value_name = "N")]
    pub threads: Option<NonZeroUsize>,
    /// The KV cache of each worker, or of each GPU [default: up to 4GiB on a CPU, the free memory on a GPU]
    #[arg(long, value_name = "SIZE", value_parser = |text: &str| parse_size::parse_size(text))]
    pub kv_cache: Option<u64>,
    /// tuned is fast, and on a CPU exactly reproducible. reference is plain libtorch.
    #[arg(long, default_value = "tuned")]
    pub kernels: Kernels,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum DeviceChoice {
    Auto,
    Cpu,
    Cuda,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum DtypeChoice {
    Auto,
    Bf16,
    F16,
    F32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Kernels {
    Tuned,
    Reference,
}

/// The devices of a process, divided among its workers.
pub struct Backend {
    options: DeviceOptions,
    threads: usize,
    host_memory: u64,
}

impl Backend {
    pub fn new(options: DeviceOptions, workers: usize) -> Result<Self> {
        if options.device == DeviceChoice::Cuda {
            bail!("--device cuda is not supported");
        }
        let cores = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
        let threads = options.threads.map_or((cores / workers).max(1), NonZeroUsize::get);
        Ok(Self { options, threads, host_memory: memory::available_on_host()? / workers as u64 })
    }

    pub fn load(&self, _worker: usize, files: &ModelFiles, assignment: &Assignment) -> Result<LoadedModel> {
        let (config, ranks) = (ModelConfig::read(files.config())?, assignment.tensor_parallel);
        config.check_ranks(ranks)?;
        let dtype = match self.options.dtype {
            DtypeChoice::Auto => config.dtype,
            DtypeChoice::Bf16 => Dtype::Bf16,
            DtypeChoice::F16 => Dtype::F16,
            DtypeChoice::F32 => Dtype::F32,
        };
        let sizing = Sizing { config: &config, dtype, room: Room::Host(self.host_memory) };
        let cache_blocks = sizing.cache_blocks(ranks, self.options.kv_cache)?;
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
        let blueprint = Blueprint { checkpoint, config, cache_blocks };
        let threads = move |shard: Shard| shard.of(self.threads).len().max(1);

        #[cfg(target_arch = "x86_64")]
        if self.options.kernels == Kernels::Tuned
            && let Some(&instructions) = crate::ops::cpu::InstructionSet::available().first()
        {
            tch::set_num_threads(1);
            let heads = blueprint.config.heads;
            return on_cpu(blueprint, ranks, |shard| {
                let threads = threads(shard);
                move || {
                    let ops = crate::ops::cpu::Cpu::new(instructions, dtype, threads);
                    checks::require(&ops, dtype, HeadShare::new(heads, shard).heads)?;
                    Ok(ops)
                }
            });
        }
        on_cpu(blueprint, ranks, |shard| {
            let threads = threads(shard);
            move || {
                tch::set_num_threads(threads as i32);
                Ok(Reference { device: Device::Cpu, dtype })
            }
        })
    }
}

fn on_cpu<O: Ops + 'static, Make>(
    blueprint: Blueprint,
    ranks: usize,
    make: impl Fn(Shard) -> Make,
) -> Result<LoadedModel>
where
    Make: FnOnce() -> Result<O> + Send + 'static,
{
    let (links, abort) = InMemory::connect(ranks);
    let abort = Arc::new(abort);
    let seats = Shard::all(ranks).zip(links).map(|(shard, link)| {
        let make = make(shard);
        Box::new(move || Ok((make()?, (ranks > 1).then(|| Box::new(link) as Box<dyn Collective>)))) as Seat<O>
    });
    let (cache_blocks, max_positions) = (blueprint.cache_blocks, blueprint.config.max_positions);
    let executor = Box::new(Group::load(blueprint, seats.collect(), abort.clone())?);
    Ok(LoadedModel {
        executor,
        cache_blocks,
        max_positions,
        prefill_chunk: CPU_PREFILL_CHUNK,
        abort: Box::new(move || abort()),
    })
}
