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
    (heads, 1..200usize, 1..300usize, sequences, any::<u64>()).prop_map(
        |(heads, inputs, outputs, sequences, seed)| Shape { heads, inputs, outputs, sequences, seed },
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

/// Attention of one sequence, computed so many tokens at a time in a cache that a NaN sequence has used.
fn attend_in_chunks(cpu: &Cpu, heads: Heads, qkv: &Tensor, chunk: usize) -> Vec<u32> {
    let length = qkv.size()[0] as usize;
    let blocks: Vec<_> = (0..length.div_ceil(16) as u32).rev().collect();
    let mut cache = cpu.cache(heads, blocks.len());
    let mut step = |qkv: &Tensor, start: usize| {
        let mut plan = StepPlan::default();
        plan.push(&vec![0; qkv.size()[0] as usize], start, &blocks, 0);
        let (batch, mut qkv) = (Batch::new(&plan), cpu.rows(qkv));
        cpu.rotary_cache_write(
            &mut qkv,
            &cpu.rotation(&vec![0.01; heads.size / 2], &batch),
            &mut cache,
            &batch,
        );
        bits(cpu.attention(&qkv, &cache, &batch))
    };
    step(&(qkv * f64::NAN), 0);
    qkv.split(chunk as i64, 0)
        .iter()
        .enumerate()
        .flat_map(|(index, part)| step(part, index * chunk))
        .collect()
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
        Shape { heads, .. } in shapes(),
        (length, chunk) in (1..110usize, 1..20usize),
    ) {
        let qkv = random(length, heads.qkv_width());
        let whole = attend_in_chunks(&Cpu::new(instructions, dtype, 2), heads, &qkv, length);
        prop_assert!(whole.iter().all(|&bits| f32::from_bits(bits).is_finite()));
        prop_assert!(whole == attend_in_chunks(&Cpu::new(instructions, dtype, 1), heads, &qkv, chunk));
    }
}
