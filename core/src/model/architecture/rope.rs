//! The frequencies of rotary position embeddings.
//!
//! They are rounded to f32 at the same points as in `transformers`. A last-place difference would be
//! multiplied by the position.

use std::f32::consts::TAU;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use super::config::{Config, MOST_POSITIONS};

/// `rope_scaling`, or its newer spelling `rope_parameters`.
#[derive(Default, Deserialize)]
pub struct Rope {
    rope_type: Option<String>,
    r#type: Option<String>,
    rope_theta: Option<f32>,
    factor: Option<f32>,
    partial_rotary_factor: Option<f64>,
    original_max_position_embeddings: Option<f32>,
    low_freq_factor: Option<f32>,
    high_freq_factor: Option<f32>,
    beta_fast: Option<f64>,
    beta_slow: Option<f64>,
    truncate: Option<bool>,
    attention_factor: Option<f32>,
    mscale: Option<f32>,
    mscale_all_dim: Option<f32>,
}

pub struct Rotary {
    pub frequencies: Vec<f32>,
    /// YaRN lengthens both queries and keys, which comes to this factor on the scores.
    pub score_factor: f32,
}

impl Config {
    /// The parameters, if all layers have the same.
    fn rope(&self) -> Result<Rope> {
        Ok(self.optional("rope_scaling")?.or(self.optional("rope_parameters")?).unwrap_or_default())
    }

    pub fn rotary(&self, head_size: usize) -> Result<Rotary> {
        self.rotary_of(self.rope()?, "rope_theta", head_size)
    }

    /// `theta` names the field that older files have in place of the parameters' own `rope_theta`.
    pub fn rotary_of(&self, rope: Rope, theta: &str, head_size: usize) -> Result<Rotary> {
        let theta = rope.rope_theta.or(self.optional(theta)?).unwrap_or(10_000.0);
        ensure!(theta > 0.0, "rope_theta is {theta}, and must be above 0");
        let original = rope.original_max_position_embeddings.or(self.optional("max_position_embeddings")?);
        let part = rope.partial_rotary_factor.or(self.optional("partial_rotary_factor")?);
        Rope { original_max_position_embeddings: original, partial_rotary_factor: part, ..rope }
            .resolve(theta, head_size)
    }

    /// The context that YaRN reaches. People add it to a config and leave `max_position_embeddings` alone.
    pub(super) fn stretched_positions(&self) -> Result<usize> {
        let rope = self.rope()?;
        let stretched =
            rope.factor.zip(rope.original_max_position_embeddings).filter(|_| rope.kind() == "yarn");
        Ok(stretched.map_or(0, |(factor, original)| ((factor * original) as usize).min(MOST_POSITIONS)))
    }
}

fn needed(value: Option<f32>, name: &str) -> Result<f32> {
    let value = value.with_context(|| format!("rope_scaling has no {name}"))?;
    ensure!(value > 0.0, "rope_scaling's {name} is {value}, and must be above 0");
    Ok(value)
}

impl Rope {
    fn kind(&self) -> &str {
        self.rope_type.as_deref().or(self.r#type.as_deref()).unwrap_or("default")
    }

    fn resolve(&self, theta: f32, head_size: usize) -> Result<Rotary> {
        let periods = (0..head_size / 2).map(|pair| theta.powf((2 * pair) as f32 / head_size as f32));
        let plain = periods.clone().map(|period| 1.0 / period);
        let part = self.partial_rotary_factor.unwrap_or(1.0);
        ensure!(
            part == 1.0 || self.kind() == "proportional",
            "partial_rotary_factor is {part}, which Weft supports with the rope type proportional"
        );
        let frequencies = match self.kind() {
            "default" => plain.collect(),
            "linear" => {
                let factor = needed(self.factor, "factor")?;
                plain.map(|frequency| frequency / factor).collect()
            }
            "proportional" => {
                let factor = needed(self.factor.or(Some(1.0)), "factor")?;
                let turning = (part * head_size as f64 / 2.0) as usize;
                plain
                    .zip(0..)
                    .map(|(frequency, pair)| if pair < turning { frequency / factor } else { 0.0 })
                    .collect()
            }
            "llama3" => {
                let factor = needed(self.factor, "factor")?;
                let low = needed(self.low_freq_factor, "low_freq_factor")?;
                let high = needed(self.high_freq_factor, "high_freq_factor")?;
                let original = self.original()?;
                // Slow rotations are stretched, fast ones kept, and those between blended.
                let scale = |frequency: f32| {
                    let kept = ((original / (TAU / frequency) - low) / (high - low)).clamp(0.0, 1.0);
                    (1.0 - kept) * frequency / factor + kept * frequency
                };
                plain.map(scale).collect()
            }
            "yarn" => return self.yarn(periods, theta, head_size),
            other => bail!(
                "its rope type is {other}, and Weft supports default, linear, llama3, proportional and yarn"
            ),
        };
        Ok(Rotary { frequencies, score_factor: 1.0 })
    }

    fn original(&self) -> Result<f32> {
        needed(self.original_max_position_embeddings, "original_max_position_embeddings")
    }

    /// Blends by the pair's index, between the pairs that turn `beta_fast` and `beta_slow` times in the
    /// original context.
    fn yarn(&self, periods: impl Iterator<Item = f32>, theta: f32, head_size: usize) -> Result<Rotary> {
        let (factor, original, size) =
            (needed(self.factor, "factor")?, f64::from(self.original()?), head_size as f64);
        let pair_turning = |turns: f64| {
            size * (original / (turns * std::f64::consts::TAU)).ln() / (2.0 * f64::from(theta).ln())
        };
        let (mut first, mut last) =
            (pair_turning(self.beta_fast.unwrap_or(32.0)), pair_turning(self.beta_slow.unwrap_or(1.0)));
        if self.truncate.unwrap_or(true) {
            (first, last) = (first.floor(), last.ceil());
        }
        let (first, last) = (first.max(0.0), last.min(size - 1.0));
        let span = if first == last { 0.001 } else { (last - first) as f32 };
        let blend = |(pair, period): (usize, f32)| {
            let kept = 1.0 - ((pair as f32 - first as f32) / span).clamp(0.0, 1.0);
            1.0 / (factor * period) * (1.0 - kept) + 1.0 / period * kept
        };

        let length = |weight: f32| 0.1 * weight * factor.max(1.0).ln() + 1.0;
        let weights = self.mscale.zip(self.mscale_all_dim).filter(|&(own, all)| own != 0.0 && all != 0.0);
        let lengthening = self
            .attention_factor
            .unwrap_or(weights.map_or(length(1.0), |(own, all)| length(own) / length(all)));
        Ok(Rotary {
            frequencies: periods.enumerate().map(blend).collect(),
            score_factor: lengthening * lengthening,
        })
    }
}
