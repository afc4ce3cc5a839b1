//! The frequencies of rotary position embeddings.
//!
//! They are rounded to f32 at the same points as in `transformers`. A last-place difference would be
//! multiplied by the position.

use std::f32::consts::TAU;

use anyhow::{Context, Result, bail};
use serde::Deserialize;

/// `rope_scaling`, or its newer spelling `rope_parameters`.
#[derive(Default, Deserialize)]
pub struct RopeParameters {
    rope_type: Option<String>,
    r#type: Option<String>,
    rope_theta: Option<f32>,
    factor: Option<f32>,
    low_freq_factor: Option<f32>,
    high_freq_factor: Option<f32>,
    original_max_position_embeddings: Option<f32>,
}

impl RopeParameters {
    pub fn frequencies(&self, outer_theta: Option<f32>, head_size: usize) -> Result<Vec<f32>> {
        let theta = self.rope_theta.or(outer_theta).unwrap_or(10_000.0);
        let plain = (0..head_size / 2).map(|pair| 1.0 / theta.powf((2 * pair) as f32 / head_size as f32));
        let needed = |value: Option<f32>, name| value.with_context(|| format!("rope_scaling has no {name}"));
        match self.rope_type.as_deref().or(self.r#type.as_deref()).unwrap_or("default") {
            "default" => Ok(plain.collect()),
            "linear" => {
                let factor = needed(self.factor, "factor")?;
                Ok(plain.map(|frequency| frequency / factor).collect())
            }
            "llama3" => {
                let factor = needed(self.factor, "factor")?;
                let low = needed(self.low_freq_factor, "low_freq_factor")?;
                let high = needed(self.high_freq_factor, "high_freq_factor")?;
                let original =
                    needed(self.original_max_position_embeddings, "original_max_position_embeddings")?;
                // Slow rotations are stretched, fast ones kept, and those between blended.
                let scale = |frequency: f32| {
                    let kept = ((original / (TAU / frequency) - low) / (high - low)).clamp(0.0, 1.0);
                    (1.0 - kept) * frequency / factor + kept * frequency
                };
                Ok(plain.map(scale).collect())
            }
            other => bail!("its rope type is {other}, and Weft supports default, linear and llama3"),
        }
    }
}
