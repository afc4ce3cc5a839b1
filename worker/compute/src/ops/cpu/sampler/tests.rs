use rand::{Rng, SeedableRng, rngs::StdRng};
use tch::Tensor;
use weft_core::request::Truncation;
use weft_engine::executor::Term;

use super::*;
use crate::ops::reference;

const NONE: Truncation =
    Truncation { top_k: None, top_p: None, min_p: None, tail_free: None, typical_p: None };

fn best_instructions() -> InstructionSet {
    InstructionSet::available()[0]
}

fn settings(filter: Filter) -> Draw {
    Draw { temperature: 1.0, filter, noise_key: 0 }
}

fn pick(logits: &[f32], pick: Pick) -> Sampled {
    sample(best_instructions(), logits, &SampleRow { pick, ..SampleRow::UNUSED })
}

/// Logits from nearly flat to sharply peaked, with their probabilities best first.
fn distributions() -> impl Iterator<Item = (Vec<f32>, Vec<f64>)> {
    (0..120).map(|seed| {
        let random = &mut StdRng::seed_from_u64(seed);
        let (size, spread) = ([3, 50, 700, 9000][seed as usize % 4], random.random_range(0.05..3.0f32));
        let logits: Vec<f32> = (0..size).map(|_| -random.random::<f32>().max(1e-9).ln() * spread).collect();
        let total: f64 = logits.iter().map(|&logit| f64::from(logit).exp()).sum();
        let mut probabilities: Vec<_> = logits.iter().map(|&logit| f64::from(logit).exp() / total).collect();
        probabilities.sort_by(|a, b| b.total_cmp(a));
        (logits, probabilities)
    })
}

/// Both forms keep the `count` best tokens. Rounding may move a cut through a flat tail by a few.
fn assert_keeps(logits: &[f32], filter: Filter, count: usize) {
    let tuned = survivors(best_instructions(), logits, settings(filter)).unwrap();
    for kept in [tuned, reference::survivors(&Tensor::from_slice(logits), settings(filter)).unwrap()] {
        assert!(kept.len().abs_diff(count) <= count / 200, "{filter:?} keeps {}, not {count}", kept.len());
        let lowest = kept.iter().map(|&token| logits[token as usize]).fold(f32::MAX, f32::min);
        assert_eq!(logits.iter().filter(|&&logit| logit >= lowest).count(), kept.len());
    }
}

#[test]
fn tail_free_equals_its_plain_form() {
    for ((logits, sorted), mass) in distributions().zip([0.3, 0.8, 0.95].into_iter().cycle()) {
        let second: Vec<_> = sorted.windows(3).map(|p| (p[0] - 2.0 * p[1] + p[2]).abs()).collect();
        let passes = |&end: &usize| second[..end].iter().sum::<f64>() / second.iter().sum::<f64>() > mass;
        let count = (1..=second.len()).collect::<Vec<_>>().partition_point(|end| !passes(end)) + 1;
        assert_keeps(&logits, Filter::Truncation(Truncation { tail_free: Some(mass as f32), ..NONE }), count);
    }
}

#[test]
fn mirostat_equals_its_plain_form() {
    for ((logits, sorted), mu) in distributions().zip([-1.0, 2.0, 5.0, 8.0, 12.0].into_iter().cycle()) {
        let unsurprising = sorted.iter().filter(|p| -p.log2() <= mu).count().max(1);
        assert_keeps(&logits, Filter::Mirostat { mode: MirostatMode::Surprise, mu: mu as f32 }, unsurprising);

        let steps = (1..sorted.len().min(100))
            .map(|i| (((i + 1) as f64 / i as f64).ln(), (sorted[i - 1] / sorted[i]).ln()));
        let s = steps.clone().map(|(t, b)| t * b).sum::<f64>() / steps.map(|(t, _)| t * t).sum::<f64>();
        let k = ((s - 1.0) * 2f64.powf(mu) / (1.0 - (sorted.len() as f64).powf(1.0 - s))).powf(1.0 / s);
        let filter = Filter::Mirostat { mode: MirostatMode::Zipf, mu: mu as f32 };
        assert_keeps(&logits, filter, (k.round() as usize).clamp(1, sorted.len()));

        let drawn = pick(&logits, Pick::Draw(settings(filter))).unwrap();
        let rank = logits.iter().filter(|&&logit| logit > logits[drawn.token as usize]).count();
        assert!((f64::from(drawn.surprise) + sorted[rank].log2()).abs() < 1e-3);
    }
}

#[test]
fn draws_follow_the_stated_distribution() {
    const DRAWS: usize = 60_000;
    let random = &mut StdRng::seed_from_u64(7);
    let logits: Vec<f32> = (0..300).map(|_| random.random_range(-2.0..2.0)).collect();
    let truncations = [
        NONE,
        Truncation { top_k: Some(20), ..NONE },
        Truncation { typical_p: Some(0.6), top_p: Some(0.9), ..NONE },
    ];
    for (truncation, temperature) in truncations.into_iter().zip([1.0, 0.5, 1.7]) {
        let draw = Draw { temperature, ..settings(Filter::Truncation(truncation)) };
        let mut counts = vec![0.0; logits.len()];
        for _ in 0..DRAWS {
            counts[pick(&logits, Pick::Draw(Draw { noise_key: random.random(), ..draw })).unwrap().token
                as usize] += 1.0;
        }
        let kept = reference::survivors(&Tensor::from_slice(&logits), draw).unwrap();
        let weight = |&token: &TokenId| f64::from(logits[token as usize] / temperature).exp();
        let per_weight = DRAWS as f64 / kept.iter().map(weight).sum::<f64>();
        let terms = kept.iter().map(|token| {
            (counts[*token as usize] - weight(token) * per_weight).powi(2) / (weight(token) * per_weight)
        });
        let (chi_square, freedom) = (terms.sum::<f64>(), kept.len() as f64 - 1.0);
        assert_eq!(kept.iter().map(|&token| counts[token as usize]).sum::<f64>(), DRAWS as f64);
        assert!(
            (chi_square - freedom).abs() < 3.5 * (2.0 * freedom).sqrt(),
            "{chi_square} on {freedom} degrees"
        );
    }
}

#[test]
fn every_tiny_temperature_takes_the_best_token() {
    let truncations = [
        NONE,
        Truncation {
            top_k: Some(2),
            top_p: Some(0.9),
            min_p: Some(0.1),
            tail_free: Some(0.9),
            typical_p: Some(0.9),
        },
    ];
    let mirostats =
        [MirostatMode::Zipf, MirostatMode::Surprise].map(|mode| Filter::Mirostat { mode, mu: 10.0 });
    for filter in truncations.map(Filter::Truncation).into_iter().chain(mirostats) {
        for (decade, noise_key) in (2..=30).flat_map(|decade| (0..20).map(move |key| (decade, key))) {
            let draw = Draw { temperature: 10f32.powi(-decade), filter, noise_key };
            let drawn = pick(&[30.0, 29.0, -5.0], Pick::Draw(draw)).unwrap();
            assert_eq!((drawn.token, drawn.surprise), (0, 0.0));
        }
    }
}

#[test]
fn ties_go_to_the_lowest_id_and_top_k_keeps_them_all() {
    let logits = [1.0, 3.0, 2.0, 3.0, 2.0];
    assert_eq!(pick(&logits, Pick::Best).unwrap().token, 1);
    let top_3 = settings(Filter::Truncation(Truncation { top_k: Some(3), ..NONE }));
    assert_eq!(survivors(best_instructions(), &logits, top_3).unwrap(), [1, 2, 3, 4]);
}

#[test]
fn a_row_without_a_usable_token_is_a_fault() {
    assert_eq!(pick(&[0.0, f32::NAN], Pick::Best), Err(SampleFault::NotANumber));
    assert_eq!(pick(&[0.0, f32::INFINITY], Pick::Best), Err(SampleFault::NotANumber));
    let terms = vec![Term { bias: f32::NEG_INFINITY, ..Term::neutral(1) }];
    let row = SampleRow { mask: Some([0b10].into()), terms, pick: Pick::Best, logprobs: None };
    assert_eq!(sample(best_instructions(), &[0.0, 1.0], &row), Err(SampleFault::NothingAllowed));
}
