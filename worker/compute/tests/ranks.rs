//! Groups that must not start, and groups that must not hang.

use std::{
    cell::Cell,
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};

use anyhow::Result;
use tch::{Device, Tensor};
use weft_compute::{
    Dtype,
    memory::{self, Room, Sizing},
    model::Checkpoint,
    ops::{Heads, reference::Reference},
    parallel::{Abort, Blueprint, Collective, Group, InMemory, Seat},
};
use weft_core::{
    blocks::{BLOCK_TOKENS, Pool},
    model::architecture::{Architecture, Shard},
};
use weft_engine::{
    CacheSize,
    executor::{Executor, SampleRow, StepPlan},
};

const DEADLINE: Duration = Duration::from_secs(30);

fn llama(hidden_size: usize, intermediate_size: usize, layers: usize, heads: Heads) -> Architecture {
    let config = serde_json::json!({
        "model_type": "llama", "vocab_size": 16 * hidden_size, "hidden_size": hidden_size,
        "intermediate_size": intermediate_size, "num_hidden_layers": layers, "max_position_embeddings": 8192,
        "num_attention_heads": heads.query, "num_key_value_heads": heads.key, "head_dim": heads.size,
    });
    Architecture::from_config(config).unwrap()
}

/// A link that does something else instead of its third sum, in the middle of the first step.
struct Faulty {
    link: InMemory,
    sums: Cell<usize>,
    fault: Box<dyn Fn() -> Result<()>>,
}

impl Collective for Faulty {
    fn rank(&self) -> usize {
        self.link.rank()
    }

    fn sum(&self, tensor: &Tensor) -> Result<()> {
        if self.sums.replace(self.sums.get() + 1) == 2 { (self.fault)() } else { self.link.sum(tensor) }
    }

    fn gather(&self, matrix: &Tensor, widths: &[usize]) -> Result<Option<Vec<Tensor>>> {
        self.link.gather(matrix, widths)
    }
}

fn first_step(seats: Vec<Seat<Reference>>, abort: Arc<Abort>) -> Result<Group<Reference>> {
    let model = llama(8, 12, 2, Heads { query: 3, key: 3, size: 4 });
    let mut group = Group::load(
        Blueprint { checkpoint: Checkpoint::Random, model, cache: CacheSize::plain(1) },
        seats,
        abort,
    )?;
    let mut plan = StepPlan::default();
    plan.push(&[1, 2, 3], 0, &[0], 1);
    group.forward(&plan)?;
    Ok(group)
}

/// Runs one step on three ranks, of which rank 1 is faulty, and reports how it ends.
fn step_with(fault: impl Fn() -> Result<()> + Send + 'static) -> (mpsc::Receiver<Result<()>>, Arc<Abort>) {
    let (links, abort) = InMemory::connect(3);
    let (abort, mut fault) = (Abort::new(abort), Some(fault));
    let seats = links.into_iter().map(|link| -> Seat<Reference> {
        let fault = fault.take_if(|_| link.rank() == 1);
        Box::new(move || {
            let link: Box<dyn Collective> = match fault {
                Some(fault) => Box::new(Faulty { link, sums: Cell::new(0), fault: Box::new(fault) }),
                None => Box::new(link),
            };
            Ok((Reference { device: Device::Cpu, dtype: Dtype::F32 }, link))
        })
    });
    let (seats, (report, outcome), shared) = (seats.collect(), mpsc::channel(), abort.clone());
    thread::spawn(move || report.send(first_step(seats, shared).map(drop)));
    (outcome, abort)
}

#[test]
fn a_rank_that_panics_or_fails_ends_the_step() {
    for fault in [|| panic!("planted"), || Err(anyhow::anyhow!("planted"))] {
        let error = step_with(fault).0.recv_timeout(DEADLINE).expect("the step hangs").unwrap_err();
        assert!(error.to_string().contains("rank"), "{error}");
    }
}

#[test]
fn a_step_whose_rank_stalls_ends_when_the_watchdog_aborts_it() {
    let ((report_stall, stalled), (_release, released)) = (mpsc::channel(), mpsc::channel::<()>());
    let (outcome, abort) = step_with(move || {
        report_stall.send(())?;
        Ok(released.recv()?)
    });
    stalled.recv_timeout(DEADLINE).unwrap();
    assert!(outcome.try_recv().is_err());
    abort.raise();
    let error = outcome.recv_timeout(DEADLINE).expect("the step hangs").unwrap_err();
    assert!(error.to_string().contains("rank"), "{error}");
}

#[test]
fn a_step_that_finishes_after_an_abort_gives_no_tokens() {
    let ops = Reference { device: Device::Cpu, dtype: Dtype::F32 };
    let (link, abort) = (InMemory::connect(1).0.remove(0), Abort::new(|| {}));
    let seat: Seat<Reference> = Box::new(move || Ok((ops, Box::new(link))));
    let mut group = first_step(vec![seat], abort.clone()).unwrap();
    assert!(group.sample(&[SampleRow::UNUSED]).is_ok());
    abort.raise();
    assert!(group.sample(&[SampleRow::UNUSED]).is_err());
}

#[test]
fn ranks_that_meet_wait_for_the_last() {
    let (mut links, _) = InMemory::connect(3);
    let (last, (report, left)) = (links.remove(0), mpsc::channel());
    for link in links {
        let report = report.clone();
        thread::spawn(move || report.send((link.meet(), link)));
    }
    assert!(left.recv_timeout(Duration::from_millis(200)).is_err());
    last.meet().unwrap();
    assert!([(); 2].map(|()| left.recv_timeout(DEADLINE).unwrap()).iter().all(|(met, _)| met.is_ok()));
}

#[test]
fn a_cache_of_any_size_keeps_to_its_bytes_and_has_room_for_a_whole_context() {
    for model_type in ["gemma3_text", "mistral"] {
        let config =
            serde_json::json!({"model_type": model_type, "sliding_window": 500, "num_hidden_layers": 7});
        let (model, dtype) = (Architecture::from_config(config).unwrap(), Dtype::Bf16);
        let block = Pool::ALL.map(|pool| model.block_bytes(pool, Shard { rank: 0, ranks: 1 }, dtype));
        for bytes in (3..1500).map(|thirds| thirds * (block[0] + block[1]) / 3 + 1) {
            let sizing = Sizing { model: &model, dtype, room: Room::Host(1 << 40) };
            let CacheSize { blocks, windowed_blocks, .. } = sizing.cache(1, Some(bytes)).unwrap();
            assert!(blocks as u64 * block[0] + windowed_blocks as u64 * block[1] <= bytes);
            assert!(windowed_blocks >= blocks.min(1524 / BLOCK_TOKENS), "{model_type}, {bytes} bytes");
        }
    }
}

#[test]
fn a_model_that_is_too_large_names_the_sizes_and_the_tp_that_would_fit() {
    let model = llama(8192, 28_672, 80, Heads { query: 64, key: 8, size: 128 });
    let blocks = |gibibytes: u64, ranks| {
        let room =
            Room::EachGpu((gibibytes << 30).saturating_sub(memory::gpu_workspace(&model, Dtype::Bf16)));
        Sizing { model: &model, dtype: Dtype::Bf16, room }
            .cache(ranks, None)
            .map(|cache| cache.blocks)
            .map_err(|e| e.to_string())
    };
    let refusal = blocks(79, 1).unwrap_err();
    assert!(
        refusal.contains("weights take 131.50 GiB") && refusal.ends_with("--tp 2 would fit"),
        "{refusal}"
    );
    assert!(blocks(40, 2).unwrap_err().ends_with("--tp 4 would fit"));
    assert!(blocks(6, 1).unwrap_err().contains("at any --tp"));
    // At --tp 2 a block takes 2.5 MiB, and the cache takes all that is left.
    assert_eq!(blocks(84, 2).unwrap() - blocks(79, 2).unwrap(), 2048);
}
