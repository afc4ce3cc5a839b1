//! Loading a model onto GPUs: worker i takes the `--tp` cards from i x `--tp` on.

use std::sync::Arc;

use anyhow::{Result, ensure};
use weft_engine::LoadedModel;

use super::{DeviceChoice, DeviceOptions, Order, StepSizes, options::Kernels, start};
use crate::{
    gpu::{Card, Gpu, Libraries, Nccl, Stream},
    memory::{self, GPU_PREFILL_CHUNK, Room},
    ops::{Ops, checks, cuda::Cuda, reference::Reference},
    parallel::{Abort, Collective, InMemory, Seat, Shard},
};

/// A GPU's products are bound by reading the weights up to several times as many rows.
const CHEAP_TOKENS: usize = 32;

pub struct Gpus {
    libraries: &'static Libraries,
    cards: Vec<Card>,
    options: DeviceOptions,
    workers: usize,
}

/// Completes a rank's link to the others once its thread has a stream.
type Link = Box<dyn FnOnce(Stream) -> Box<dyn Collective> + Send>;

impl Gpus {
    pub fn new(cards: Vec<Card>, options: DeviceOptions, workers: usize) -> Result<Self> {
        let libraries = Libraries::load()?;
        let reason = match options.device {
            DeviceChoice::Auto => format!("the NVIDIA driver shows {}", cards.len()),
            _ => "--device cuda asks for it".to_owned(),
        };
        let kernels = if options.kernels == Kernels::Reference { "reference" } else { "tuned CUDA" };
        tracing::info!("running on GPUs, because {reason}, with the {kernels} kernels");
        Ok(Self { libraries, cards, options, workers })
    }

    pub fn inventory(&self) -> Result<weft_core::cluster::Devices> {
        Ok(weft_core::cluster::Devices::Gpus {
            count: if self.options.share_gpu { usize::MAX } else { self.cards.len() },
            memory_each: least_free(&self.cards)?,
        })
    }

    pub fn load(&self, worker: usize, order: Order) -> Result<LoadedModel> {
        let (dtype, model, cards) = (order.dtype, order.model.clone(), self.cards_of(worker, order.ranks)?);
        if self.options.kernels == Kernels::Reference {
            return self.load_with(order, cards, move |_, _, stream| {
                Ok(Reference { device: stream.location, dtype })
            });
        }
        // NCCL warns that capturing the collectives of several GPUs in one process can deadlock, and
        // libtorch's graphs on one card share state that is not made for several threads.
        let is_eager = self.options.no_graphs || order.ranks > 1 || self.options.share_gpu;
        let largest_graph = if is_eager { 0 } else { usize::MAX };
        self.load_with(order, cards, move |shard, card, stream| {
            let ops = Cuda::new(Gpu::new(card, stream, dtype)?, dtype, largest_graph);
            checks::require(&ops, dtype, &checks::Shape::for_model(&model, shard))?;
            Ok(ops)
        })
    }

    /// A card for each of a worker's ranks.
    fn cards_of(&self, worker: usize, ranks: usize) -> Result<Vec<Card>> {
        if self.options.share_gpu {
            return Ok(vec![self.cards[0].clone(); ranks]);
        }
        let (workers, found) = (self.workers, self.cards.len());
        ensure!(
            workers * ranks <= found,
            "--workers {workers} with --tp {ranks} needs {} GPUs, and the driver shows {found}; \
             --share-gpu puts all on one",
            workers * ranks
        );
        Ok(self.cards[worker * ranks..][..ranks].to_vec())
    }

    fn load_with<O: Ops + 'static>(
        &self,
        order: Order,
        cards: Vec<Card>,
        make: impl Fn(Shard, &Card, Stream) -> Result<O> + Clone + Send + 'static,
    ) -> Result<LoadedModel> {
        let blueprint = order.blueprint(self.room(&order, &cards)?)?;
        let (links, abort) = self.connect(&cards)?;
        let seats = Shard::all(order.ranks).zip(cards).zip(links).map(|((shard, card), link)| -> Seat<O> {
            tracing::info!("rank {} runs on {card}", shard.rank);
            let make = make.clone();
            Box::new(move || {
                let stream = card.enter()?;
                Ok((make(shard, &card, stream)?, link(stream)))
            })
        });
        start(
            blueprint,
            seats.collect(),
            abort,
            StepSizes { prefill_chunk: GPU_PREFILL_CHUNK, cheap_tokens: CHEAP_TOKENS },
        )
    }

    /// All ranks have the same number of blocks, so the fullest card decides.
    fn room(&self, order: &Order, cards: &[Card]) -> Result<Room> {
        let free = least_free(cards)?;
        let tenants = if self.options.share_gpu { self.workers * order.ranks } else { 1 };
        Ok(Room::EachGpu(
            (free / tenants as u64).saturating_sub(memory::gpu_workspace(&order.model, order.dtype)),
        ))
    }

    /// NCCL refuses two ranks on one card, and a lone rank has no use for it.
    fn connect(&self, cards: &[Card]) -> Result<(Vec<Link>, Arc<Abort>)> {
        if self.options.share_gpu || cards.len() == 1 {
            let (links, abort) = InMemory::connect(cards.len());
            let links = links.into_iter().map(|link| -> Link { Box::new(move |_| Box::new(link)) });
            return Ok((links.collect(), Abort::new(abort)));
        }
        let (members, abort) = self.libraries.connect(cards)?;
        let links = members
            .into_iter()
            .map(|member| -> Link { Box::new(move |stream| Box::new(Nccl { member, stream })) });
        Ok((links.collect(), Abort::new(abort)))
    }
}

fn least_free(cards: &[Card]) -> Result<u64> {
    cards.iter().try_fold(u64::MAX, |least, card| card.free_memory().map(|free| least.min(free)))
}
