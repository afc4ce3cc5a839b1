//! Where the value of an unset sampling field comes from.

use std::collections::BTreeMap;

use prost::Message;
use weft_proto::v1::Sampling;

use super::FieldError;

/// Means unset, as it does in llama.cpp.
const NO_SEED: i64 = -1;

/// Named sets of sampling defaults.
#[derive(Clone, Debug)]
pub struct Presets(BTreeMap<String, Sampling>);

impl Default for Presets {
    fn default() -> Self {
        let greedy = Sampling { temperature: Some(0.0), ..Sampling::default() };
        let sampled = |temperature, top_p, top_k, repetition| Sampling {
            temperature: Some(temperature),
            top_p: Some(top_p),
            top_k: Some(top_k),
            repetition_penalty: Some(repetition),
            ..Sampling::default()
        };
        Self(BTreeMap::from([
            // Plain greedy chat falls into loops.
            ("chat".into(), Sampling { repetition_penalty: Some(1.1), ..greedy.clone() }),
            ("greedy".into(), greedy),
            ("creative".into(), sampled(1.2, 0.9, 50, 1.1)),
            ("precise".into(), sampled(0.3, 0.95, 20, 1.05)),
        ]))
    }
}

impl Presets {
    /// Adds an operator's preset, or replaces a built-in one.
    pub fn insert(&mut self, name: String, preset: Sampling) -> Result<(), FieldError> {
        if preset.preset.is_some() {
            return Err(FieldError::new("preset", "cannot be set inside a preset"));
        }
        super::Sampling::parse(&without_off_values(preset.clone()), usize::MAX)?;
        self.0.insert(name, preset);
        Ok(())
    }

    /// What a model's requests fall back to: its operator's preset, and then what its checkpoint recommends.
    pub fn model_defaults(
        &self,
        preset: Option<&str>,
        recommended: &Sampling,
    ) -> Result<Sampling, FieldError> {
        let preset = self.get(preset).map_err(|error| FieldError::new("default_preset", error.problem))?;
        Ok(over_sampling_advice(preset, recommended))
    }

    /// No name gives no defaults.
    fn get(&self, name: Option<&str>) -> Result<Sampling, FieldError> {
        let Some(name) = name else { return Ok(Sampling::default()) };
        self.0.get(name).cloned().ok_or_else(|| {
            let known = self.0.keys().map(String::as_str).collect::<Vec<_>>().join(", ");
            FieldError::new("preset", format!("must be one of {known}"))
        })
    }
}

/// Fills unset fields from the request's preset, and then from the model's defaults.
///
/// A value that means "off" outranks a default as any other does. It is unset only in the result.
pub fn fill_defaults(
    mut request: Sampling,
    presets: &Presets,
    of_model: &Sampling,
) -> Result<Sampling, FieldError> {
    request.seed.take_if(|seed| *seed == NO_SEED);
    let chosen = layered(presets.get(request.preset.as_deref())?, request);
    Ok(without_off_values(over_sampling_advice(chosen, of_model)))
}

/// gRPC has no values that mean "off", so this refuses them as out of range.
pub fn refuse_off_values(request: &Sampling) -> Result<(), FieldError> {
    let &Sampling { top_k, min_p, mirostat_mode, .. } = request;
    super::Sampling::parse(&Sampling { top_k, min_p, mirostat_mode, ..Sampling::default() }, 0).map(drop)
}

fn without_off_values(fields: Sampling) -> Sampling {
    Sampling {
        top_k: fields.top_k.filter(|k| ![0, -1].contains(k)),
        min_p: fields.min_p.filter(|&p| p != 0.0),
        mirostat_mode: fields.mirostat_mode.filter(|&mode| mode != 0),
        ..fields
    }
}

/// A model's defaults are for sampling, which beam search does not do.
fn over_sampling_advice(chosen: Sampling, advice: &Sampling) -> Sampling {
    if chosen.use_beam_search { chosen } else { layered(advice.clone(), chosen) }
}

/// Whether any truncation is set to a value that may drop a token.
fn truncates(fields: &Sampling) -> bool {
    let masses = [fields.top_p, fields.tfs, fields.typical_p];
    fields.top_k() > 0 || fields.min_p() > 0.0 || masses.into_iter().flatten().any(|mass| mass < 1.0)
}

fn layered(mut under: Sampling, over: Sampling) -> Sampling {
    // Mirostat and the truncations exclude each other, so the upper layer's kind displaces the lower's.
    if over.mirostat_mode() != 0 {
        (under.top_k, under.top_p, under.min_p, under.tfs, under.typical_p) = Default::default();
    } else if truncates(&over) {
        under.mirostat_mode = None;
    }
    // Merging would join lists, but a list that is given replaces the default one.
    if !over.allowed_token_ids.is_empty() {
        under.allowed_token_ids.clear();
    }
    if !over.dry_sequence_breakers.is_empty() {
        under.dry_sequence_breakers.clear();
    }
    under.merge(over.encode_to_vec().as_slice()).expect("a message decodes its own encoding");
    under
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn sampling(fields: Value) -> Sampling {
        serde_json::from_value(fields).unwrap()
    }

    fn filled(request: Value, default_preset: Option<&str>, recommended: Value) -> Sampling {
        let mut presets = Presets::default();
        presets.insert("even".into(), sampling(json!({"mirostat_mode": 2, "top_k": -1}))).unwrap();
        let of_model = presets.model_defaults(default_preset, &sampling(recommended)).unwrap();
        Sampling { preset: None, ..fill_defaults(sampling(request), &presets, &of_model).unwrap() }
    }

    #[test]
    fn a_field_beats_the_preset_which_beats_the_default_preset_which_beats_the_checkpoint() {
        let recommended = json!({"temperature": 0.6, "top_p": 0.5, "min_p": 0.1});
        assert_eq!(
            filled(json!({"preset": "greedy", "top_k": 3}), Some("precise"), recommended),
            sampling(
                json!({"temperature": 0.0, "top_p": 0.95, "top_k": 3, "min_p": 0.1, "repetition_penalty": 1.05})
            )
        );
    }

    #[test]
    fn nothing_applies_unasked_with_or_without_a_seed() {
        for request in [json!({}), json!({"temperature": 0.0}), json!({"temperature": 0.0, "seed": 1})] {
            assert_eq!(filled(request.clone(), None, json!({})), sampling(request));
        }
        assert_eq!(filled(json!({"seed": NO_SEED}), None, json!({})), Sampling::default());
    }

    #[test]
    fn off_beats_every_default() {
        let recommended = json!({"top_k": 20, "min_p": 0.1});
        for top_k in [0, -1] {
            let off = json!({"top_k": top_k, "min_p": 0.0, "mirostat_mode": 0});
            assert_eq!(filled(off.clone(), None, recommended.clone()), Sampling::default());
            assert_eq!(filled(off, Some("even"), recommended.clone()), Sampling::default());
        }
    }

    #[test]
    fn mirostat_and_truncations_displace_each_other_unless_they_are_off() {
        assert_eq!(
            filled(json!({"mirostat_mode": 2}), None, json!({"temperature": 0.6, "top_p": 0.9})),
            sampling(json!({"mirostat_mode": 2, "temperature": 0.6}))
        );
        assert_eq!(filled(json!({"top_k": 5}), Some("even"), json!({})), sampling(json!({"top_k": 5})));
        assert_eq!(
            filled(json!({"top_p": 1.0, "top_k": 0}), Some("even"), json!({})),
            sampling(json!({"top_p": 1.0, "mirostat_mode": 2}))
        );
    }
}
