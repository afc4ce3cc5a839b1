//! Loading a model onto the CPU, whose threads and memory the workers share equally.

use std::num::NonZeroUsize;

use anyhow::Result;
use weft_engine::LoadedModel;

use super::{DeviceOptions, Order, StepSizes, options::Kernels, start};
#[cfg(target_arch = "x86_64")]
use crate::ops::cpu::{Cpu, InstructionSet};
use crate::{
    memory::{self, Room},
    ops::{Ops, reference::Reference},
    parallel::{Abort, InMemory, Seat, Shard},
};

/// At 256 rows a CPU's matrix products are at full speed, and more would only lengthen the step. One tile of
/// rows is multiplied about as fast as the weights arrive from memory.
const STEP_SIZES: StepSizes = StepSizes { prefill_chunk: 256, cheap_tokens: 6 };

pub struct Cpus {
    threads: usize,
    memory: u64,
    /// None for the reference kernels.
    #[cfg(target_arch = "x86_64")]
    instructions: Option<InstructionSet>,
}

impl Cpus {
    pub fn new(reason: &str, options: DeviceOptions, workers: usize) -> Result<Self> {
        let cores = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
        let cpus = Self {
            threads: options.threads.map_or((cores / workers).max(1), NonZeroUsize::get),
            memory: memory::available_on_host()? / workers as u64,
            #[cfg(target_arch = "x86_64")]
            instructions: match options.kernels {
                Kernels::Tuned => InstructionSet::available().first().copied(),
                Kernels::Avx2 => InstructionSet::available().into_iter().find(|set| set.is_avx2()),
                Kernels::Reference => None,
            },
        };
        let kernels = match options.kernels {
            Kernels::Tuned | Kernels::Avx2 => {
                "the reference kernels, since none are tuned for this processor".to_owned()
            }
            Kernels::Reference => "the reference kernels".to_owned(),
        };
        #[cfg(target_arch = "x86_64")]
        let kernels = cpus.instructions.map_or(kernels, |set| format!("the kernels tuned for {set}"));
        tracing::info!("running on the CPU, because {reason}, with {kernels}");
        Ok(cpus)
    }

    pub fn inventory(&self) -> weft_core::cluster::Devices {
        weft_core::cluster::Devices::Cpu { memory: self.memory }
    }

    pub fn load(&self, order: Order) -> Result<LoadedModel> {
        let dtype = order.dtype;
        #[cfg(target_arch = "x86_64")]
        if let Some(instructions) = self.instructions {
            tch::set_num_threads(1);
            let model = order.model.clone();
            return self.load_with(order, move |shard, threads| {
                let ops = Cpu::new(instructions, dtype, threads);
                crate::ops::checks::require(
                    &ops,
                    dtype,
                    &crate::ops::checks::Shape::for_model(&model, shard),
                )?;
                Ok(ops)
            });
        }
        self.load_with(order, move |_, threads| {
            tch::set_num_threads(threads as i32);
            Ok(Reference { device: tch::Device::Cpu, dtype })
        })
    }

    fn load_with<O: Ops + 'static>(
        &self,
        order: Order,
        make: impl Fn(Shard, usize) -> Result<O> + Clone + Send + 'static,
    ) -> Result<LoadedModel> {
        let (links, abort) = InMemory::connect(order.ranks);
        let seats = Shard::all(order.ranks).zip(links).map(|(shard, link)| -> Seat<O> {
            let threads = shard.of(self.threads).len().max(1);
            let make = make.clone();
            Box::new(move || Ok((make(shard, threads)?, Box::new(link))))
        });
        start(order.blueprint(Room::Host(self.memory))?, seats.collect(), Abort::new(abort), STEP_SIZES)
    }
}
