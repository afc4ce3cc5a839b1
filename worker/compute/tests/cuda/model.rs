//! A whole model, stepped as the engine steps it: graph buckets, padding, carried tokens and several ranks.

use serde_json::{Value, json};
use tch::Device;
use weft_compute::{
    Dtype,
    model::Checkpoint,
    ops::{Ops, checks::agree, cuda::Cuda, reference::Reference},
    parallel::{Abort, Blueprint, Group, InMemory, Seat},
};
use weft_core::model::architecture::Architecture;
use weft_engine::{
    CacheSize,
    executor::{CarriedToken, Executor, Pick, SampleRow, Sampled, Samples, StepPlan},
};

use crate::host::{Host, Tally};

const WINDOW: usize = 11;
const BLOCKS_EACH: usize = 3;
/// For each sequence: the step at which it arrives, its prompt's length, and the tokens that it generates.
/// The decode steps have 5, 4, 4, 3, 3, 2, 1 and 1 rows, in blocks that fill up on the way.
const SEQUENCES: [(usize, usize, usize); 6] =
    [(0, 14, 10), (0, 1, 2), (0, 30, 8), (0, 3, 4), (0, 9, 2), (2, 15, 5)];
const STEPS: usize = 10;

fn llama() -> Value {
    json!({
        "model_type": "llama", "vocab_size": 101, "hidden_size": 40, "intermediate_size": 56, "num_hidden_layers": 2,
        "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 8, "rope_theta": 100,
    })
}

fn group<O: Ops + 'static>(
    config: &Value,
    ranks: usize,
    make: impl Fn() -> O + Clone + Send + 'static,
) -> Group<O> {
    let (model, blocks) = (Architecture::from_config(config.clone()).unwrap(), SEQUENCES.len() * BLOCKS_EACH);
    let cache = CacheSize { blocks, window: model.window, windowed_blocks: blocks };
    let (links, abort) = InMemory::connect(ranks);
    let seats = links.into_iter().map(|link| -> Seat<O> {
        let make = make.clone();
        Box::new(move || Ok((make(), Box::new(link))))
    });
    let blueprint = Blueprint { checkpoint: Checkpoint::Random, model, cache };
    Group::load(blueprint, seats.collect(), Abort::new(abort)).unwrap()
}

fn on_kernels(config: &Value, dtype: Dtype, ranks: usize, largest_graph: usize) -> (Vec<Sampled>, Tally) {
    let tally = Tally::default();
    let shared = tally.clone();
    let make = move || {
        let mut host = Host::new(dtype);
        host.tally = shared.clone();
        Cuda::new(host, dtype, largest_graph)
    };
    (generate(group(config, ranks, make)), tally)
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
        let last_block = (SEQUENCES.len() * BLOCKS_EACH - 1) as u32;
        (plan.window, plan.windowed_blocks) =
            (Some(WINDOW), plan.blocks.iter().map(|block| last_block - block).collect());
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

fn on_reference(config: &Value) -> Vec<Sampled> {
    generate(group(config, 1, || Reference { device: Device::Cpu, dtype: Dtype::F32 }))
}

#[test]
fn replayed_graphs_generate_what_the_reference_does() {
    let (samples, tally) = on_kernels(&llama(), Dtype::F32, 1, 8);
    assert_same(&samples, &on_reference(&llama()));
    assert_eq!((tally.of("capture"), tally.of("replay")), (4, STEPS - 2));
    assert_eq!((tally.of("carry_tokens"), tally.of("download")), (STEPS - 1, STEPS));
}

#[test]
fn graphs_change_nothing_beside_flash_attention_and_a_larger_batch_runs_without() {
    let ((eager, eager_tally), (graphs, tally)) =
        (on_kernels(&llama(), Dtype::Bf16, 1, 0), on_kernels(&llama(), Dtype::Bf16, 1, 4));
    assert_same(&graphs, &eager);
    assert_eq!((eager_tally.of("replay"), tally.of("replay")), (0, STEPS - 3));
    assert_eq!(tally.of("flash attention"), 4);
}

/// Between them, these two have every kind of layer.
#[test]
fn windows_sinks_and_experts_replay_in_graphs() {
    let gpt_oss = json!({
        "model_type": "gpt_oss", "hidden_size": 32, "intermediate_size": 32, "num_local_experts": 3,
        "num_experts_per_tok": 2, "quantization_config": {"quant_method": "mxfp4"},
    });
    let gemma = json!({
        "model_type": "gemma4_text", "num_hidden_layers": 3, "num_kv_shared_layers": 1, "global_head_dim": 16,
        "layer_types": ["sliding_attention", "full_attention", "full_attention"], "final_logit_softcapping": 3,
        "hidden_size": 16, "hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": 101, "intermediate_size": 8,
        "enable_moe_block": true, "num_experts": 2, "top_k_experts": 1, "moe_intermediate_size": 4,
    });
    for own in [gpt_oss, gemma] {
        let mut config = llama();
        config.as_object_mut().unwrap().extend(own.as_object().unwrap().clone());
        (config["sliding_window"], config["num_attention_heads"]) = (WINDOW.into(), 2.into());
        let (samples, tally) = on_kernels(&config, Dtype::F32, 1, 2);
        assert_same(&samples, &on_reference(&config));
        assert_eq!(tally.of("replay"), 3);
    }
}

#[test]
fn carried_tokens_reach_every_rank() {
    for ranks in [2, 3] {
        assert_same(&on_kernels(&llama(), Dtype::F32, ranks, 0).0, &on_reference(&llama()));
    }
}
