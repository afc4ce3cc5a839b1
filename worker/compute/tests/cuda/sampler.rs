//! The sampler kernel against the reference, on rows that strain a search without a sort.

use rand::{Rng, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use tch::{Device, Tensor};
use weft_compute::{
    Dtype,
    ops::{Ops, checks::agree, cuda::Cuda, reference::Reference},
};
use weft_core::request::{MirostatMode, Truncation};
use weft_engine::executor::{Draw, Filter, Pick, SampleFault, SampleRow, Sampled, Term};

use crate::host::Host;

type Case = (Vec<f32>, SampleRow);

fn sample(ops: &impl Ops, cases: &[Case]) -> Vec<Sampled> {
    let (logits, rows): (Vec<_>, Vec<_>) = cases.iter().cloned().unzip();
    ops.sample(&ops.rows(&Tensor::from_slice2(&logits)), &rows).unwrap().wait().unwrap()
}

fn kernel(dtype: Dtype) -> Cuda<Host> {
    Cuda::new(Host::new(dtype), dtype, 0)
}

fn assert_agreement(dtype: Dtype, cases: &[Case]) -> Vec<Sampled> {
    let (got, expected) =
        (sample(&kernel(dtype), cases), sample(&Reference { device: Device::Cpu, dtype }, cases));
    for (index, ((got, expected), (logits, row))) in got.iter().zip(expected).zip(cases).enumerate() {
        assert!(
            agree(got, &expected),
            "row {index} of {}, {:?}: {got:?}, not {expected:?}",
            logits.len(),
            row.pick
        );
    }
    got
}

/// Peaked, broad, nearly flat, or full of ties.
fn random_logits(vocab_size: usize, random: &mut StdRng) -> Vec<f32> {
    let (spread, tied) = (*[12.0, 4.0, 1.0, 0.01].choose(random).unwrap(), random.random_ratio(1, 5));
    let bell = |_| (0..3).map(|_| random.random_range(-1.0..1.0f32)).sum::<f32>() * spread;
    (0..vocab_size).map(bell).map(|logit| if tied { logit.round() } else { logit }).collect()
}

fn random_truncation(vocab_size: usize, random: &mut StdRng) -> Truncation {
    let mut fraction = || random.random_ratio(2, 5).then(|| random.random_range(0.01..1.0f32));
    Truncation {
        top_k: fraction().map(|fraction| (1.2 * vocab_size as f32).powf(fraction) as usize),
        top_p: fraction(),
        min_p: fraction().map(|fraction| fraction.powi(3)),
        tail_free: fraction(),
        typical_p: fraction(),
    }
}

fn draw(temperature: f32, filter: Filter, noise_key: u64) -> SampleRow {
    SampleRow { pick: Pick::Draw(Draw { temperature, filter, noise_key }), ..SampleRow::UNUSED }
}

fn random_case(vocab_size: usize, random: &mut StdRng) -> Case {
    let filter = match random.random_range(0..6) {
        0 => Filter::Mirostat { mode: MirostatMode::Zipf, mu: random.random_range(-2.0..14.0) },
        1 => Filter::Mirostat { mode: MirostatMode::Surprise, mu: random.random_range(-2.0..20.0) },
        _ => Filter::Truncation(random_truncation(vocab_size, random)),
    };
    let temperature = *[1e-9, 0.3, 0.8, 1.0, 2.0, 50.0].choose(random).unwrap();
    let pick = match random.random_range(0..10) {
        0 => Pick::Given(random.random_range(0..vocab_size as u32)),
        1 => Pick::Best,
        2 => Pick::Candidates(random.random_range(0..40)),
        _ => draw(temperature, filter, random.random()).pick,
    };
    let allowed = *[None, None, Some(0.5), Some((4.0 / vocab_size as f64).min(1.0))].choose(random).unwrap();
    let mask = allowed.map(|share| {
        let mut word = |_| (0..32).fold(0, |word, bit| word | u32::from(random.random_bool(share)) << bit);
        (0..vocab_size.div_ceil(32)).map(&mut word).collect()
    });
    let termed =
        (0..vocab_size as u32).step_by(random.random_range(1..50)).take(random.random_range(0..2) * 3000);
    let term = |token| Term {
        token,
        bias: if random.random_ratio(1, 8) { f32::NEG_INFINITY } else { random.random_range(-4.0..4.0) },
        repetition: random.random_range(0.5..2.0),
        penalty: if random.random_ratio(1, 50) { f32::MAX } else { random.random_range(-2.0..2.0) },
    };
    let terms = termed.map(term).collect();
    let logprobs = random.random_ratio(1, 3).then(|| random.random_range(0..=20));
    (random_logits(vocab_size, random), SampleRow { mask, terms, pick, logprobs })
}

fn random_cases(count: usize, vocab_size: usize) -> Vec<Case> {
    let mut random = StdRng::seed_from_u64(vocab_size as u64);
    (0..count).map(|_| random_case(vocab_size, &mut random)).collect()
}

#[test]
fn mixed_batches_agree_on_small_vocabularies() {
    for (vocab_size, dtype) in [1, 2, 3, 31, 33, 257, 1000].into_iter().zip(Dtype::ALL.into_iter().cycle()) {
        assert_agreement(dtype, &random_cases(300, vocab_size));
    }
}

#[test]
fn mixed_batches_agree_on_real_vocabularies() {
    assert_agreement(Dtype::F32, &random_cases(24, 49_152));
    assert_agreement(Dtype::Bf16, &random_cases(12, 128_256));
}

/// At a huge temperature the draw is nearly uniform over what top-k leaves, so a wrong cut can't hide.
#[test]
fn top_k_keeps_exactly_the_best_and_their_ties() {
    let mut logits: Vec<f32> = (0..700).map(|token| -(token % 350) as f32).collect();
    logits[9] = f32::NEG_INFINITY;
    let filter = Filter::Truncation(Truncation { top_k: Some(5), ..Truncation::default() });
    let cases: Vec<_> = (0..120).map(|key| (logits.clone(), draw(1e6, filter, key))).collect();
    let drawn = assert_agreement(Dtype::F32, &cases).into_iter().map(|sample| sample.unwrap().token);
    assert!(std::collections::BTreeSet::from_iter(drawn).into_iter().eq([0, 1, 2, 350, 351, 352]));
}

#[test]
fn extreme_settings_agree() {
    let none = Truncation::default();
    let truncations = [0.0, f32::MIN_POSITIVE, 1.0].map(Some).into_iter().flat_map(|edge| {
        [
            Truncation { top_p: edge, ..none },
            Truncation { min_p: edge, ..none },
            Truncation { tail_free: edge, ..none },
            Truncation { typical_p: edge, top_k: Some(usize::MAX >> 1), ..none },
        ]
    });
    let mirostats = [MirostatMode::Zipf, MirostatMode::Surprise]
        .into_iter()
        .flat_map(|mode| [-1e30, 0.0, 1e30].map(|mu| Filter::Mirostat { mode, mu }));
    let mut random = StdRng::seed_from_u64(1);
    let mut cases = Vec::new();
    for filter in truncations.map(Filter::Truncation).chain(mirostats) {
        for temperature in [f32::MIN_POSITIVE, 1.0, 100.0] {
            cases.push((vec![-0.0; 90], draw(temperature, filter, random.random())));
            cases.push((random_logits(90, &mut random), draw(temperature, filter, random.random())));
        }
    }
    assert_agreement(Dtype::F32, &cases);
}

#[test]
fn a_fault_stays_in_its_row() {
    let with = |logit| Vec::from_iter((0..100).map(|token| if token == 77 { logit } else { 0.0 }));
    let sampled = draw(1.0, Filter::Truncation(Truncation::default()), 0);
    let masked = SampleRow { mask: Some([0; 4].into()), ..sampled.clone() };
    let cases = [
        (with(f32::NAN), sampled.clone()),
        (with(30.0), sampled.clone()),
        (with(f32::INFINITY), SampleRow::given(3, Some(2))),
        (vec![f32::NEG_INFINITY; 100], sampled),
        (with(1.0), masked),
        (with(f32::NAN), SampleRow::given(5, None)),
    ];
    use SampleFault::{NotANumber, NothingAllowed};
    for dtype in Dtype::ALL {
        let tokens = assert_agreement(dtype, &cases).into_iter().map(|row| row.map(|sample| sample.token));
        assert!(tokens.eq([
            Err(NotANumber),
            Ok(77),
            Err(NotANumber),
            Err(NothingAllowed),
            Err(NothingAllowed),
            Ok(5)
        ]));
    }
}

#[test]
fn a_row_gives_the_same_bits_alone_and_in_any_batch() {
    let (ops, cases) = (kernel(Dtype::Bf16), random_cases(41, 900));
    let alone = cases.chunks(1).flat_map(|case| sample(&ops, case));
    assert_eq!(Vec::from_iter(alone), sample(&ops, &cases));
}
