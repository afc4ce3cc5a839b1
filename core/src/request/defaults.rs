//! Where the value of an unset sampling field comes from.

use std::collections::BTreeMap;

use prost::Message;
use weft_proto::v1::Sampling;

use super::FieldError;

/// Means unset. A reply that falls back to greedy chat reports it, because sending any other seed back
/// would ask for sampling, and so not repeat the reply.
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
        super::Sampling::parse(&preset, usize::MAX)?;
        self.0.insert(name, preset);
        Ok(())
    }

    fn get(&self, name: &str) -> Result<&Sampling, FieldError> {
        self.0.get(name).ok_or_else(|| {
            let known = self.0.keys().map(String::as_str).collect::<Vec<_>>().join(", ");
            FieldError::new("preset", format!("must be one of {known}"))
        })
    }
}

/// Fills unset fields from the preset and then from what the checkpoint recommends.
pub fn fill_defaults(
    mut request: Sampling,
    presets: &Presets,
    recommended: &Sampling,
    is_free_chat: bool,
) -> Result<Sampling, FieldError> {
    request.seed.take_if(|seed| *seed == NO_SEED);
    let falls_back_to_chat = is_free_chat && *recommended == Sampling::default() && !wants_search(&request);
    let named = request.preset.as_deref().or(falls_back_to_chat.then_some("chat"));
    let preset = named.map(|name| presets.get(name)).transpose()?.cloned().unwrap_or_default();
    let mut chosen = layered(preset, request);
    if falls_back_to_chat && chosen.temperature == Some(0.0) {
        chosen.seed = Some(NO_SEED);
    }
    // A checkpoint's recommendations are for sampling, which beam search does not do.
    Ok(if chosen.use_beam_search { chosen } else { layered(recommended.clone(), chosen) })
}

/// Whether the caller shows that it wants something other than one greedy reply.
fn wants_search(request: &Sampling) -> bool {
    request.temperature() > 0.0
        || truncates(request)
        || request.mirostat_mode.is_some()
        || request.seed.is_some()
        || request.n() > 1
        || request.use_beam_search
}

fn truncates(fields: &Sampling) -> bool {
    fields.top_k.is_some() || [fields.top_p, fields.min_p, fields.tfs, fields.typical_p] != [None; 4]
}

fn layered(mut under: Sampling, over: Sampling) -> Sampling {
    // Mirostat and the truncations exclude each other, so the upper layer's kind displaces the lower's.
    if over.mirostat_mode.is_some() {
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

    fn filled(request: Value, recommended: Value, is_chat: bool) -> Sampling {
        let filled = fill_defaults(sampling(request), &Presets::default(), &sampling(recommended), is_chat);
        Sampling { preset: None, ..filled.unwrap() }
    }

    #[test]
    fn a_field_beats_the_preset_which_beats_the_checkpoint() {
        assert_eq!(
            filled(json!({"preset": "precise", "top_k": 3}), json!({"temperature": 0.6, "min_p": 0.1}), true),
            sampling(
                json!({"temperature": 0.3, "top_p": 0.95, "top_k": 3, "min_p": 0.1, "repetition_penalty": 1.05})
            )
        );
    }

    #[test]
    fn only_plain_chat_on_a_silent_checkpoint_gets_the_chat_preset() {
        let chat = sampling(json!({"temperature": 0.0, "repetition_penalty": 1.1, "seed": NO_SEED}));
        assert_eq!(filled(json!({"seed": NO_SEED}), json!({}), true), chat);
        assert_eq!(filled(json!({}), json!({}), true), chat);
        assert_eq!(filled(json!({"temperature": 0.0}), json!({}), true), chat);
        assert_eq!(filled(json!({}), json!({}), false), Sampling::default());
        assert_eq!(filled(json!({}), json!({"top_k": 5}), true), sampling(json!({"top_k": 5})));
        for wish in [json!({"temperature": 0.1}), json!({"tfs": 0.9}), json!({"seed": 0}), json!({"n": 2})] {
            assert_eq!(filled(wish.clone(), json!({}), true), sampling(wish));
        }
    }

    #[test]
    fn mirostat_displaces_recommended_truncations() {
        assert_eq!(
            filled(json!({"mirostat_mode": 2}), json!({"temperature": 0.6, "top_p": 0.9}), true),
            sampling(json!({"mirostat_mode": 2, "temperature": 0.6}))
        );
    }
}
