//! Sampling settings in their checked form. `proto/weft/v1/decoding.proto` says what each means.

use std::ops::Bound::{self, Excluded, Included, Unbounded};

use weft_proto::v1;

use super::field::{FieldError, check_count, check_strings, check_tokens, in_range, number};
use crate::TokenId;

const MAX_CHOICES: u32 = 128;
const MAX_BEAMS: u32 = 32;
const MAX_BIAS_ENTRIES: usize = 1024;

const POSITIVE: (Bound<f64>, Bound<f64>) = (Excluded(0.0), Unbounded);
const FRACTION: (Bound<f64>, Bound<f64>) = (Excluded(0.0), Included(1.0));

#[derive(Clone, Debug)]
pub struct Sampling {
    /// Empty if all tokens are allowed.
    pub allowed_tokens: Vec<TokenId>,
    pub bias: Vec<(TokenId, f32)>,
    pub dry: Option<Dry>,
    pub penalties: Penalties,
    /// 0 takes the best token.
    pub temperature: f32,
    pub truncation: Truncation,
    pub mirostat: Option<Mirostat>,
    pub seed: u64,
    pub choices: u32,
    pub beams: Option<Beams>,
}

#[derive(Clone, Debug)]
pub struct Dry {
    pub multiplier: f32,
    pub base: f32,
    pub allowed_length: usize,
    pub breakers: Vec<String>,
    /// How many of the latest tokens are searched.
    pub range: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Penalties {
    pub repetition: f32,
    pub presence: f32,
    pub frequency: f32,
}

/// The truncations, in the order in which they act. One that would keep every token is `None`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Truncation {
    pub top_k: Option<usize>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub tail_free: Option<f32>,
    pub typical_p: Option<f32>,
}

#[derive(Clone, Copy, Debug)]
pub struct Mirostat {
    pub mode: MirostatMode,
    pub tau: f32,
    pub eta: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MirostatMode {
    /// Mode 1: keeps the k best tokens, with k from mu and the fitted Zipf exponent.
    Zipf,
    /// Mode 2: keeps the tokens whose surprise is at most mu.
    Surprise,
}

#[derive(Clone, Copy, Debug)]
pub struct Beams {
    pub width: usize,
    pub length_penalty: f32,
}

impl Sampling {
    pub fn parse(fields: &v1::Sampling, vocab_size: usize) -> Result<Self, FieldError> {
        check_tokens("allowed_token_ids", &fields.allowed_token_ids, vocab_size)?;
        let sampling = Self {
            allowed_tokens: fields.allowed_token_ids.clone(),
            bias: parse_bias(fields, vocab_size)?,
            dry: Dry::parse(fields)?,
            penalties: Penalties {
                repetition: number("repetition_penalty", fields.repetition_penalty, POSITIVE)?.unwrap_or(1.0),
                presence: number("presence_penalty", fields.presence_penalty, -2.0..=2.0)?.unwrap_or(0.0),
                frequency: number("frequency_penalty", fields.frequency_penalty, -2.0..=2.0)?.unwrap_or(0.0),
            },
            temperature: number("temperature", fields.temperature, 0.0..)?.unwrap_or(1.0),
            truncation: Truncation::parse(fields, vocab_size)?,
            mirostat: Mirostat::parse(fields)?,
            seed: fields.seed() as u64,
            choices: in_range("n", fields.n.unwrap_or(1), 1..=MAX_CHOICES)?,
            beams: Beams::parse(fields)?,
        };
        sampling.check_conflicts()?;
        Ok(sampling)
    }

    fn check_conflicts(&self) -> Result<(), FieldError> {
        let truncation = self.truncation.first_field();
        if let (Some(field), Some(_)) = (truncation, self.mirostat) {
            return Err(FieldError::new(field, "cannot be used with mirostat_mode, which replaces it"));
        }
        let random = truncation
            .or(self.mirostat.map(|_| "mirostat_mode"))
            .or((self.temperature != 0.0 && self.temperature != 1.0).then_some("temperature"));
        if let (Some(field), Some(_)) = (random, self.beams) {
            return Err(FieldError::new(field, "cannot be used with beam search, which draws nothing"));
        }
        Ok(())
    }
}

fn parse_bias(fields: &v1::Sampling, vocab_size: usize) -> Result<Vec<(TokenId, f32)>, FieldError> {
    check_count("logit_bias", fields.logit_bias.len(), MAX_BIAS_ENTRIES)?;
    check_tokens("logit_bias", fields.logit_bias.keys(), vocab_size)?;
    let entries = fields.logit_bias.iter();
    entries.map(|(&token, &bias)| Ok((token, in_range("logit_bias", bias, -100.0..=100.0)? as f32))).collect()
}

impl Dry {
    fn parse(fields: &v1::Sampling) -> Result<Option<Self>, FieldError> {
        check_strings("dry_sequence_breakers", &fields.dry_sequence_breakers)?;
        let dry = Self {
            multiplier: number("dry_multiplier", fields.dry_multiplier, 0.0..)?.unwrap_or(0.0),
            base: number("dry_base", fields.dry_base, 1.0..)?.unwrap_or(1.75),
            allowed_length: in_range("dry_allowed_length", fields.dry_allowed_length.unwrap_or(2), 1..)?
                as usize,
            breakers: fields.dry_sequence_breakers.clone(),
            range: fields.dry_range.filter(|&range| range > 0).map_or(usize::MAX, |range| range as usize),
        };
        Ok((dry.multiplier > 0.0).then_some(dry))
    }
}

impl Truncation {
    fn parse(fields: &v1::Sampling, vocab_size: usize) -> Result<Self, FieldError> {
        let mass = |field, value| Ok(number(field, value, FRACTION)?.filter(|&mass| mass < 1.0));
        let top_k = fields.top_k.map(|k| in_range("top_k", k, 1..)).transpose()?;
        Ok(Self {
            top_k: top_k.map(|k| k as usize).filter(|&k| k < vocab_size),
            top_p: mass("top_p", fields.top_p)?,
            min_p: number("min_p", fields.min_p, FRACTION)?,
            tail_free: mass("tfs", fields.tfs)?,
            typical_p: mass("typical_p", fields.typical_p)?,
        })
    }

    fn first_field(&self) -> Option<&'static str> {
        (self.top_k.map(|_| "top_k"))
            .or(self.top_p.map(|_| "top_p"))
            .or(self.min_p.map(|_| "min_p"))
            .or(self.tail_free.map(|_| "tfs"))
            .or(self.typical_p.map(|_| "typical_p"))
    }
}

impl Mirostat {
    fn parse(fields: &v1::Sampling) -> Result<Option<Self>, FieldError> {
        let tau =
            number("mirostat_tau", fields.mirostat_tau, (Excluded(0.0), Included(100.0)))?.unwrap_or(5.0);
        let eta = number("mirostat_eta", fields.mirostat_eta, 0.0..=1.0)?.unwrap_or(0.1);
        let mode = match fields.mirostat_mode {
            None => return Ok(None),
            Some(1) => MirostatMode::Zipf,
            Some(2) => MirostatMode::Surprise,
            Some(other) => {
                return Err(FieldError::new("mirostat_mode", format!("must be 1 or 2, not {other}")));
            }
        };
        Ok(Some(Self { mode, tau, eta }))
    }
}

impl Beams {
    fn parse(fields: &v1::Sampling) -> Result<Option<Self>, FieldError> {
        let length_penalty = number("length_penalty", fields.length_penalty, -10.0..=10.0)?.unwrap_or(1.0);
        if fields.use_beam_search {
            let width = in_range("n", fields.n.unwrap_or(1), 1..=MAX_BEAMS)? as usize;
            Ok(Some(Self { width, length_penalty }))
        } else if length_penalty == 1.0 {
            Ok(None)
        } else {
            Err(FieldError::new("length_penalty", "only acts with use_beam_search"))
        }
    }
}
