//! The sampler on the CPU. It never sorts the vocabulary, and a row pays only for what it asks for.

mod field;
mod select;
mod tail_free;

use std::{cell::RefCell, f32::consts::LN_2};

use weft_core::{TokenId, request::MirostatMode};
use weft_engine::executor::{Draw, Filter, Pick, Ranked, Sample, SampleFault, SampleRow, Sampled};

use self::field::Field;
use super::{InstructionSet, lanes};
use crate::ops::zipf;

thread_local! {
    static SCRATCH: RefCell<(Vec<f32>, Field)> = RefCell::default();
}

pub fn sample(instructions: InstructionSet, logits: &[f32], row: &SampleRow) -> Sampled {
    if let (Pick::Given(token), None) = (row.pick, row.logprobs) {
        return Ok(Sample { token, ..Sample::default() });
    }
    SCRATCH.with_borrow_mut(|(adjusted, field)| {
        instructions.run(
            #[inline(always)]
            || sample_with(logits, row, adjusted, field),
        )
    })
}

#[inline(always)]
fn sample_with(logits: &[f32], row: &SampleRow, adjusted: &mut Vec<f32>, field: &mut Field) -> Sampled {
    let own_peak = checked_peak(logits)?;
    let is_beam = matches!(row.pick, Pick::Candidates(_));
    let log_total = if is_beam || row.logprobs.is_some() { log_total(logits, own_peak, 1.0) } else { 0.0 };
    let ranked = |token: TokenId| Ranked { token, logprob: logits[token as usize] - own_peak - log_total };

    let (scores, peak) = if is_beam || row.mask.is_some() || !row.terms.is_empty() {
        adjusted.clear();
        adjusted.extend_from_slice(logits);
        if is_beam {
            adjusted.iter_mut().for_each(|logit| *logit = *logit - own_peak - log_total);
        }
        adjust(adjusted, row);
        (adjusted.as_slice(), checked_peak(adjusted))
    } else {
        (logits, Ok(own_peak))
    };

    let mut sample = Sample::default();
    match row.pick {
        Pick::Given(token) => sample.token = token,
        Pick::Best => sample.token = select::first_at_least(scores, peak?),
        Pick::Draw(settings) => (sample.token, sample.surprise) = draw(scores, peak?, settings, field),
        Pick::Candidates(count) => {
            sample.candidates = select::best(scores, count).into_iter().map(ranked).collect()
        }
    }
    if let Some(count) = row.logprobs {
        sample.logprob = ranked(sample.token).logprob;
        sample.top = select::best(logits, count).into_iter().map(ranked).collect();
    }
    Ok(sample)
}

#[inline(always)]
fn checked_peak(logits: &[f32]) -> Result<f32, SampleFault> {
    match lanes::peak(logits) {
        f32::NEG_INFINITY => Err(SampleFault::NothingAllowed),
        peak if peak.is_finite() => Ok(peak),
        _ => Err(SampleFault::NotANumber),
    }
}

/// The logarithm of the softmax's denominator, with the best token's numerator at 1.
#[inline(always)]
fn log_total(logits: &[f32], peak: f32, coldness: f32) -> f32 {
    lanes::sum_by(
        logits,
        #[inline(always)]
        |logit| lanes::exp((logit - peak) * coldness),
    )
    .ln()
}

#[inline(always)]
fn adjust(logits: &mut [f32], row: &SampleRow) {
    if let Some(mask) = &row.mask {
        for (logits, &word) in logits.chunks_mut(32).zip(mask.iter()) {
            for (bit, logit) in logits.iter_mut().enumerate() {
                *logit = if word >> bit & 1 == 1 { *logit } else { f32::NEG_INFINITY };
            }
        }
    }
    for term in &row.terms {
        logits[term.token as usize] = term.apply(logits[term.token as usize]);
    }
}

/// The drawn token, and for Mirostat its surprise.
#[inline(always)]
fn draw(logits: &[f32], peak: f32, settings: Draw, field: &mut Field) -> (TokenId, f32) {
    let coldness = 1.0 / settings.temperature;
    let log_total = filter(logits, peak, coldness, settings.filter, field);
    let token = field.race(settings.noise_key);
    (
        token,
        log_total.map_or(0.0, |log_total| (log_total - (logits[token as usize] - peak) * coldness) / LN_2),
    )
}

/// Leaves the survivors in `field`. For Mirostat, returns the [`log_total`] of all tokens.
#[inline(always)]
fn filter(logits: &[f32], peak: f32, coldness: f32, filter: Filter, field: &mut Field) -> Option<f32> {
    let (mode, mu) = match filter {
        Filter::Truncation(truncation) => {
            field.truncate(logits, peak, coldness, truncation);
            return None;
        }
        Filter::Mirostat { mode, mu } => (mode, mu),
    };
    let log_total = log_total(logits, peak, coldness);
    match mode {
        MirostatMode::Zipf => {
            let best = select::best(logits, zipf::FITTED_TOKENS).into_iter();
            let tempered = best
                .map(|token| (logits[token as usize] - peak) * coldness)
                .filter(|logit| logit.is_finite());
            field.enter_best(
                logits,
                peak,
                coldness,
                zipf::top_k(&tempered.collect::<Vec<_>>(), mu, logits.len()),
            );
        }
        MirostatMode::Surprise => field.enter_above(logits, peak, coldness, (log_total - mu * LN_2).min(0.0)),
    }
    Some(log_total)
}

/// The tokens that a draw can yield, in the order of their ids.
pub fn survivors(
    instructions: InstructionSet,
    logits: &[f32],
    draw: Draw,
) -> Result<Vec<TokenId>, SampleFault> {
    let (peak, mut field) = (checked_peak(logits)?, Field::default());
    instructions.run(
        #[inline(always)]
        || filter(logits, peak, 1.0 / draw.temperature, draw.filter, &mut field),
    );
    Ok(field.tokens)
}

#[cfg(test)]
mod tests;
