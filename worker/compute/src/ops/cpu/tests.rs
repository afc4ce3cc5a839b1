use proptest::prelude::*;

use super::*;
use crate::ops::checks::{self, Shape};

fn shapes() -> impl Strategy<Value = Shape> {
    let heads = (1..4usize, 1..6usize, 1..45usize).prop_map(|(key, group, pairs)| Heads {
        query: key * group,
        key,
        size: 2 * pairs,
    });
    let sequences = prop::collection::vec((0..120usize, prop_oneof![Just(1usize), 1..40usize]), 1..5);
    let features = (prop::option::of(1..60usize), any::<bool>(), 0..9usize);
    (heads, features, 1..200usize, 1..300usize, sequences, any::<u64>()).prop_map(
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

fn setups() -> impl Strategy<Value = (InstructionSet, Dtype)> {
    (prop::sample::select(InstructionSet::available()), prop::sample::select(Dtype::ALL.to_vec()))
}

fn bits(mut rows: Rows) -> Vec<u32> {
    rows.with_tensor(|tensor| Vec::<f32>::try_from(tensor.flatten(0, 1)).unwrap())
        .into_iter()
        .map(f32::to_bits)
        .collect()
}

fn random(rows: usize, columns: usize) -> Tensor {
    Tensor::randn([rows as i64, columns as i64], (Kind::Float, tch::Device::Cpu))
}

/// Caches rows as the tokens of a plan, and returns their attention.
fn attend(cpu: &Cpu, cache: &mut Cache, qkv: &Tensor, mut plan: StepPlan) -> Vec<u32> {
    plan.windowed_blocks = plan.blocks.clone();
    let (batch, mut qkv) = (Batch::new(&plan), cpu.rows(qkv));
    cpu.rotary_cache_write(&mut qkv, &cpu.rotation(&vec![0.01; cache.heads.size / 2], &batch), cache, &batch);
    bits(cpu.attention(&qkv, cache, Scoring { scale: 0.2, sinks: None }, &batch))
}

fn plan_of(chunks: &[(Range<usize>, Vec<u32>)]) -> StepPlan {
    let mut plan = StepPlan::default();
    chunks
        .iter()
        .for_each(|(positions, blocks)| plan.push(&vec![0; positions.len()], positions.start, blocks, 0));
    plan
}

/// Attention of one sequence, computed so many tokens at a time in a cache that a NaN sequence has used.
fn attend_in_chunks(cpu: &Cpu, shape: &Shape, qkv: &Tensor, chunk: usize) -> Vec<u32> {
    let blocks: Vec<_> = (0..(qkv.size()[0] as u32).div_ceil(16)).rev().collect();
    let mut cache = cpu.cache(shape.heads, shape.window, blocks.len());
    let mut step = |qkv: &Tensor, start: usize| {
        attend(cpu, &mut cache, qkv, plan_of(&[(start..start + qkv.size()[0] as usize, blocks.clone())]))
    };
    step(&(qkv * f64::NAN), 0);
    qkv.split(chunk as i64, 0)
        .iter()
        .enumerate()
        .flat_map(|(index, part)| step(part, index * chunk))
        .collect()
}

#[test]
fn a_long_context_that_threads_divide_gives_what_one_thread_does() {
    let shape = Shape::small(Heads { query: 3, key: 1, size: 64 });
    let qkv = random(450, shape.heads.qkv_width());
    for instructions in InstructionSet::available() {
        let on = |threads, chunk| {
            attend_in_chunks(&Cpu::new(instructions, Dtype::Bf16, threads), &shape, &qkv, chunk)
        };
        assert!(on(1, 450) == on(3, 7));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 150, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn each_operation_agrees_with_its_reference((instructions, dtype) in setups(), shape in shapes(), threads in 1..4usize) {
        for check in checks::compare(&Cpu::new(instructions, dtype, threads), dtype, &shape).unwrap() {
            prop_assert!(check.passed(), "{} is off by {}", check.kernel, check.error);
        }
    }

    #[test]
    fn a_row_of_a_product_is_the_same_in_any_batch(
        (instructions, dtype) in setups(),
        (count, inputs, outputs) in (1..70usize, prop_oneof![1..100usize, 2000..2100usize], 1..100usize),
    ) {
        let (together, apart) = (Cpu::new(instructions, dtype, 3), Cpu::new(instructions, dtype, 1));
        let (input, weights) = (random(count, inputs), together.matrix(&random(outputs, inputs)));
        let each = input.split(1, 0).into_iter().flat_map(|row| bits(apart.linear(&apart.rows(&row), &weights)));
        prop_assert!(each.eq(bits(together.linear(&together.rows(&input), &weights))));
    }

    #[test]
    fn attention_is_the_same_however_it_is_chunked(
        (instructions, dtype) in setups(),
        shape in shapes(),
        (length, chunk) in (1..110usize, 1..20usize),
    ) {
        let qkv = random(length, shape.heads.qkv_width());
        let whole = attend_in_chunks(&Cpu::new(instructions, dtype, 2), &shape, &qkv, length);
        prop_assert!(whole.iter().all(|&bits| f32::from_bits(bits).is_finite()));
        prop_assert!(whole == attend_in_chunks(&Cpu::new(instructions, dtype, 1), &shape, &qkv, chunk));
    }

    /// Each sequence shares some of the first blocks, has one or two of its own, and ends in a short run.
    #[test]
    fn attention_is_the_same_beside_sequences_that_share_its_prefix(
        (instructions, dtype) in setups(),
        Shape { heads, .. } in shapes(),
        sequences in prop::collection::vec((3..9usize, 0..28usize, 1..4usize), 2..12),
    ) {
        let cpu = Cpu::new(instructions, dtype, 2);
        let mut cache = cpu.cache(heads, None, 32);
        attend(&cpu, &mut cache, &random(512, heads.qkv_width()), plan_of(&[(0..512, (0..32).collect())]));
        let chunks = sequences.iter().zip(0..).map(|(&(shared, cached, new), own)| {
            let start = 16 * shared + cached;
            (start..start + new, (0..shared as u32).chain([8 + 2 * own, 9 + 2 * own]).collect())
        });
        let (chunks, lengths) = (Vec::from_iter(chunks), Vec::from_iter(sequences.iter().map(|one| one.2 as i64)));
        let qkv = random(lengths.iter().sum::<i64>() as usize, heads.qkv_width());
        let together = attend(&cpu, &mut cache, &qkv, plan_of(&chunks));
        let apart = qkv.split_with_sizes(lengths, 0).into_iter().zip(chunks.chunks(1));
        prop_assert!(apart.flat_map(|(qkv, chunk)| attend(&cpu, &mut cache, &qkv, plan_of(chunk))).eq(together));
    }
}
