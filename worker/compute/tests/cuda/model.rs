//! A whole model, stepped as the engine steps it: graph buckets, padding, carried tokens and several ranks.

use tch::Device;
use weft_compute::{
    Dtype,
    model::{Checkpoint, ModelConfig},
    ops::{Heads, Ops, checks::agree, cuda::Cuda, reference::Reference},
    parallel::{Abort, Blueprint, Group, InMemory, Seat},
};
use weft_engine::executor::{CarriedToken, Executor, Pick, SampleRow, Sampled, Samples, StepPlan};

use crate::host::{Host, Tally};

const HEADS: Heads = Heads { query: 6, key: 2, size: 8 };
const BLOCKS_EACH: usize = 3;
/// For each sequence: the step at which it arrives, its prompt's length, and the tokens that it generates.
/// The decode steps have 5, 4, 4, 3, 3, 2, 1 and 1 rows, in blocks that fill up on the way.
const SEQUENCES: [(usize, usize, usize); 6] =
    [(0, 14, 10), (0, 1, 2), (0, 30, 8), (0, 3, 4), (0, 9, 2), (2, 15, 5)];
const STEPS: usize = 10;

fn group<O: Ops + 'static>(ranks: usize, make: impl Fn() -> O + Clone + Send + 'static) -> Group<O> {
    let config = ModelConfig {
        vocab_size: 101,
        hidden_size: 40,
        intermediate_size: 56,
        layers: 2,
        heads: HEADS,
        max_positions: 64,
        norm_epsilon: 1e-5,
        rotary_frequencies: vec![1.0, 0.3, 0.1, 0.03],
        tied_embeddings: false,
        dtype: Dtype::F32,
    };
    let (links, abort) = InMemory::connect(ranks);
    let seats = links.into_iter().map(|link| -> Seat<O> {
        let make = make.clone();
        Box::new(move || Ok((make(), Box::new(link))))
    });
    let blueprint =
        Blueprint { checkpoint: Checkpoint::Random, config, cache_blocks: SEQUENCES.len() * BLOCKS_EACH };
    Group::load(blueprint, seats.collect(), Abort::new(abort)).unwrap()
}

fn on_kernels(dtype: Dtype, ranks: usize, largest_graph: usize) -> (Vec<Sampled>, Tally) {
    let tally = Tally::default();
    let shared = tally.clone();
    let make = move || {
        let mut host = Host::new(dtype);
        host.tally = shared.clone();
        Cuda::new(host, dtype, HEADS, largest_graph)
    };
    (generate(group(ranks, make)), tally)
}

/// Every step's samples. Where they are pending, the next step is planned without them.
fn generate(mut executor: impl Executor) -> Vec<Sampled> {
    let (mut all, mut previous, mut previous_rows) = (Vec::new(), Samples::Ready(Vec::new()), Vec::new());
    for step in 0..STEPS {
        let mut rows: Vec<_> = (0..SEQUENCES.len())
            .filter(|&at| (SEQUENCES[at].0..SEQUENCES[at].0 + SEQUENCES[at].2).contains(&step))
            .collect();
        // Prompts go first, and the decodes change places at every step.
        rows.sort_by_key(|&at| (SEQUENCES[at].0 != step, (at + step) % 3));
        let mut plan = StepPlan::default();
        for &sequence in &rows {
            let (arrival, prompt, _) = SEQUENCES[sequence];
            let blocks = Vec::from_iter((0..BLOCKS_EACH).map(|at| (at * SEQUENCES.len() + sequence) as u32));
            let Some(row) = previous_rows.iter().position(|&other| other == sequence) else {
                plan.push(
                    &Vec::from_iter((0..prompt).map(|at| (7 * at + 13 * sequence) as u32 % 101)),
                    0,
                    &blocks,
                    1,
                );
                continue;
            };
            let token = if let Samples::Ready(samples) = &previous {
                samples[row].as_ref().unwrap().token
            } else {
                plan.carried.push(CarriedToken { index: plan.tokens.len(), row });
                0
            };
            plan.push(&[token], prompt + step - arrival - 1, &blocks, 1);
        }
        executor.forward(&plan).unwrap();
        all.extend(previous.wait().unwrap());
        let greedy = SampleRow { pick: Pick::Best, logprobs: Some(step % 3), ..SampleRow::UNUSED };
        (previous, previous_rows) = (executor.sample(&vec![greedy; rows.len()]).unwrap(), rows);
    }
    all.extend(previous.wait().unwrap());
    assert_eq!(all.len(), SEQUENCES.iter().map(|sequence| sequence.2).sum::<usize>());
    all
}

fn assert_same(got: &[Sampled], expected: &[Sampled]) {
    for (got, expected) in got.iter().zip(expected) {
        assert!(expected.is_ok() && agree(got, expected), "{got:?}, not {expected:?}");
    }
}

fn on_reference() -> Vec<Sampled> {
    generate(group(1, || Reference { device: Device::Cpu, dtype: Dtype::F32 }))
}

#[test]
fn replayed_graphs_generate_what_the_reference_does() {
    let (samples, tally) = on_kernels(Dtype::F32, 1, 8);
    assert_same(&samples, &on_reference());
    assert_eq!((tally.of("capture"), tally.of("replay")), (4, STEPS - 2));
    assert_eq!((tally.of("carry_tokens"), tally.of("download")), (STEPS - 1, STEPS));
}

#[test]
fn graphs_change_nothing_beside_flash_attention_and_a_larger_batch_runs_without() {
    let ((eager, eager_tally), (graphs, tally)) =
        (on_kernels(Dtype::Bf16, 1, 0), on_kernels(Dtype::Bf16, 1, 4));
    assert_same(&graphs, &eager);
    assert_eq!((eager_tally.of("replay"), tally.of("replay")), (0, STEPS - 3));
    assert_eq!(tally.of("flash attention"), 4);
}

#[test]
fn carried_tokens_reach_every_rank() {
    for ranks in [2, 3] {
        assert_same(&on_kernels(Dtype::F32, ranks, 0).0, &on_reference());
    }
}
