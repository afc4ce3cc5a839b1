//! Each kernel against its reference, and proof that the comparison notices mistakes.

use proptest::prelude::*;
use tch::{Kind, Tensor};
use weft_compute::{
    Dtype,
    ops::{
        Heads, Ops, Scoring,
        checks::{self, Shape},
        cuda::{Cuda, FLASH_KEYS, kernels},
        reference::{Reference, TensorCache},
    },
};
use weft_core::blocks::BLOCK_TOKENS;
use weft_engine::executor::StepPlan;

use crate::{
    host::Host,
    process::{KernelProcess, declarations},
};

fn assert_agreement(dtype: Dtype, shape: &Shape) -> crate::host::Tally {
    let host = Host::new(dtype);
    let tally = host.tally.clone();
    for check in checks::compare(&Cuda::new(host, dtype, 0), dtype, shape).unwrap() {
        assert!(check.passed(), "{} is off by {} in {dtype} on {shape:?}", check.kernel, check.error);
    }
    tally
}

#[test]
fn the_start_up_check_passes_in_every_dtype() {
    for (dtype, size) in [(Dtype::Bf16, 128), (Dtype::F16, 64), (Dtype::F32, 16)] {
        let shape = Shape::small(Heads { query: 8, key: 2, size });
        checks::require(&Cuda::new(Host::new(dtype), dtype, 0), dtype, &[shape]).unwrap();
    }
}

#[test]
fn the_doctors_shapes_pass_and_reach_every_kernel() {
    let (dtype, host) = (Dtype::Bf16, Host::new(Dtype::Bf16));
    let tally = host.tally.clone();
    checks::require(&Cuda::new(host, dtype, 0), dtype, &Shape::of_all_kinds()).unwrap();
    let source = kernels::source(dtype);
    let unused = declarations(&source).into_iter().map(|(name, _)| name).filter(|name| tally.of(name) == 0);
    // Tokens are carried only from one step of a model to the next.
    assert_eq!(Vec::from_iter(unused), ["carry_tokens"]);
}

#[test]
fn prompts_go_to_flash_attention_only_where_it_takes_them() {
    for (dtype, size, flash) in [
        (Dtype::Bf16, 256, true),
        (Dtype::Bf16, 512, false),
        (Dtype::F16, 6, false),
        (Dtype::F32, 256, false),
    ] {
        let heads = Heads { query: 2, key: 1, size };
        let shape = Shape { sequences: vec![(3, 1), (5, 4), (17, 1)], outputs: 40, ..Shape::small(heads) };
        assert_eq!(assert_agreement(dtype, &shape).of("flash attention") > 0, flash, "{dtype} {size}");
    }
}

#[test]
fn long_contexts_are_split_and_large_batches_are_not() {
    let heads = Heads { query: 3, key: 1, size: 8 };
    let merges = |sequences| {
        let shape = Shape { sequences, outputs: 40, ..Shape::small(heads) };
        assert_agreement(Dtype::Bf16, &shape).of("merge_splits")
    };
    assert_eq!(merges(vec![(2100, 1), (63, 1), (64, 1)]), 2);
    assert_eq!(merges(vec![(0, 1); 270]), 0);
}

/// Seventeen prompts continue one long cached prefix, which is more keys than one call may copy.
#[test]
fn prompts_on_long_contexts_are_divided_among_flash_calls() {
    fn attend(ops: &impl Ops<Rows = Tensor, Cache = TensorCache>, heads: Heads) -> Tensor {
        let cached = FLASH_KEYS / 16;
        let (shared, own) = ((cached / BLOCK_TOKENS) as u32, 17);
        let mut plan = StepPlan::default();
        for block in shared..shared + own {
            plan.push(&[0, 1], cached, &Vec::from_iter((0..shared).chain([block])), 1);
        }
        let wave = |count: usize| Tensor::arange(count as i64, tch::kind::FLOAT_CPU).sin() * 3.0;
        let [keys, values] = [1.0, -0.5].map(|scale| {
            let slots = (shared + own) as usize * BLOCK_TOKENS;
            (wave(slots * heads.size) * scale).view([-1, 1, heads.size as i64]).to_kind(Kind::Half)
        });
        let qkv = ops.rows(&wave(plan.tokens.len() * heads.qkv_width()).view([-1, heads.qkv_width() as i64]));
        let cache = TensorCache { heads, window: None, keys, values };
        ops.step(&plan, None, &mut |batch| {
            Ok(Some(ops.attention(&qkv, &cache, Scoring { scale: 0.35, sinks: None }, batch)))
        })
        .unwrap()
        .unwrap()
    }
    let (dtype, heads, host) = (Dtype::F16, Heads { query: 2, key: 1, size: 8 }, Host::new(Dtype::F16));
    let tally = host.tally.clone();
    let tuned = attend(&Cuda::new(host, dtype, 0), heads);
    assert!(tuned.allclose(&attend(&Reference { device: tch::Device::Cpu, dtype }, heads), 0.0, 5e-3, false));
    assert_eq!(tally.of("flash attention"), 2);
}

fn odd_shapes() -> impl Strategy<Value = Shape> {
    let size =
        prop_oneof![(1..40usize).prop_map(|pairs| 2 * pairs), (1..13usize).prop_map(|packs| 8 * packs)];
    let heads =
        (1..4usize, 1..7usize, size).prop_map(|(key, group, size)| Heads { query: key * group, key, size });
    let sequences = prop::collection::vec((0..80usize, prop_oneof![Just(1), 1..20usize]), 1..4);
    let features = (prop::option::of(1..50usize), prop::bool::weighted(0.3), prop_oneof![Just(0), 1..5usize]);
    (heads, features, 1..2500usize, 8..300usize, sequences, any::<u64>()).prop_map(
        |(heads, (window, has_sinks, experts), inputs, outputs, sequences, seed)| Shape {
            heads,
            window,
            has_sinks,
            experts,
            inputs,
            outputs,
            sequences,
            seed,
        },
    )
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 18,
        max_shrink_iters: 20,
        failure_persistence: None,
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        ..ProptestConfig::default()
    })]

    #[test]
    fn kernels_agree_with_the_reference_on_odd_shapes(
        dtype in prop::sample::select(&Dtype::ALL[..]),
        shape in odd_shapes(),
    ) {
        assert_agreement(dtype, &shape);
    }
}

/// What the start-up check says of kernels in which `right` has become `wrong`.
fn verdict_on(right: &str, wrong: &str) -> String {
    let (dtype, heads) = (Dtype::Bf16, Heads { query: 4, key: 2, size: 16 });
    let source = kernels::source(dtype);
    assert_eq!(source.matches(right).count(), 1);
    let host = Host::on(KernelProcess::start(&source.replace(right, wrong), "-O0"));
    format!("{:#}", checks::require(&Cuda::new(host, dtype, 0), dtype, &[Shape::small(heads)]).unwrap_err())
}

#[test]
fn a_planted_wrong_index_is_refused_by_name() {
    let verdict = verdict_on("key_head = blockIdx.y / tiles,", "key_head = blockIdx.y / tiles / 2,");
    assert!(
        verdict.contains("kernel for attention disagrees") && verdict.contains("--kernels reference"),
        "{verdict}"
    );
}

#[test]
fn a_planted_overrun_is_caught_by_the_sanitizer() {
    let verdict = verdict_on("at < width; at += gridDim.y", "at <= width; at += gridDim.y");
    assert!(
        verdict.contains("gated_activation failed") && verdict.contains("heap-buffer-overflow"),
        "{verdict}"
    );
}

#[test]
fn a_planted_missing_barrier_is_refused_by_name() {
    let verdict =
        verdict_on("peaks[q][team] = peak[q];\n  }\n  __syncthreads();", "peaks[q][team] = peak[q];\n  }");
    assert!(verdict.contains("kernel for attention disagrees"), "{verdict}");
}
