//! The workloads, and their prompts.

use clap::ValueEnum;
use rand::{rngs::StdRng, seq::IndexedRandom};
use serde_json::{Value, json};
use weft_proto::v1::{Ending, GenerateRequest, Sampling, Structure};

use crate::connection::message;

/// Words so common that, after a space, each is one token in the usual vocabularies.
const WORDS: &str = "time year people way day man thing woman life child world school state family student \
    group country problem hand part place case week company system program question work government number \
    night point home water room mother area money story fact month lot right study book eye job word \
    business issue side kind head house service friend father power hour game line end member law car city \
    name team minute idea body information back parent face level office door health person art war history \
    party result change morning reason research girl moment air teacher force education and of the in to with";

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Workload {
    /// 1 stream, 128 tokens in, 128 out, greedy.
    Single,
    /// 16 streams, 256 in, 128 out, sampled.
    Batch,
    /// 16 streams on a 1,500-token system prompt seen once before, 32 own tokens in, 64 out.
    Shared,
    /// 16 streams that each fill a six-field schema.
    Json,
    /// 2,048 tokens in, 1 out. It counts prompt tokens.
    Prefill,
}

pub struct Shape {
    pub streams: usize,
    pub shared_tokens: usize,
    pub input_tokens: usize,
    pub output_tokens: usize,
    pub sampling: Sampling,
    pub schema: Option<Value>,
}

impl Workload {
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    pub fn shape(self) -> Shape {
        let greedy = Sampling { temperature: Some(0.0), ..Sampling::default() };
        let sampled = Sampling { temperature: Some(0.8), top_p: Some(0.95), ..Sampling::default() };
        let (streams, shared_tokens, input_tokens, output_tokens, sampling) = match self {
            Self::Single => (1, 0, 128, 128, greedy),
            Self::Batch => (16, 0, 256, 128, sampled),
            Self::Shared => (16, 1500, 32, 64, sampled),
            Self::Json => (16, 0, 12, 128, sampled),
            Self::Prefill => (1, 0, 2048, 1, greedy),
        };
        let schema = (self == Self::Json).then(person_schema);
        Shape { streams, shared_tokens, input_tokens, output_tokens, sampling, schema }
    }
}

impl Shape {
    /// An untimed request that warms the server and shows it the shared prompt, and the timed ones.
    pub fn wave(&self, random: &mut StdRng) -> (GenerateRequest, Vec<GenerateRequest>) {
        let system = words(self.shared_tokens, random);
        let warm_up = self.request(&system, 8, 4, random);
        let timed =
            (0..self.streams).map(|_| self.request(&system, self.input_tokens, self.output_tokens, random));
        (warm_up, timed.collect())
    }

    fn request(
        &self,
        system: &str,
        input_tokens: usize,
        output_tokens: usize,
        random: &mut StdRng,
    ) -> GenerateRequest {
        let text = words(input_tokens, random);
        let mut generate = GenerateRequest {
            // With no seed: vLLM's CPU engine dies when a seeded prompt is split over steps.
            sampling: Some(self.sampling.clone()),
            ending: Some(Ending {
                max_tokens: Some(output_tokens as u32),
                ignore_eos: self.schema.is_none(),
                ..Ending::default()
            }),
            structure: Some(Structure {
                json: self.schema.as_ref().map(Value::to_string),
                ..Structure::default()
            }),
            ..GenerateRequest::default()
        };
        if self.schema.is_some() {
            generate.messages =
                vec![message("user", &format!("Describe in JSON a person who thinks about this:{text}."))];
        } else if system.is_empty() {
            generate.prompt = Some(text);
        } else {
            generate.messages = vec![message("system", system), message("user", &text)];
        }
        generate
    }
}

fn words(count: usize, random: &mut StdRng) -> String {
    let words: Vec<_> = WORDS.split(' ').collect();
    (0..count).filter_map(|_| words.choose(random)).flat_map(|word| [" ", word]).collect()
}

fn person_schema() -> Value {
    json!({
        "type": "object",
        "properties": {
            "name": {"type": "string", "maxLength": 24},
            "age": {"type": "integer", "minimum": 0, "maximum": 120},
            "city": {"type": "string", "maxLength": 24},
            "occupation": {"enum": ["teacher", "engineer", "nurse", "farmer", "artist"]},
            "married": {"type": "boolean"},
            "hobbies": {"type": "array", "items": {"type": "string", "maxLength": 24}, "minItems": 2, "maxItems": 3},
        },
        "required": ["name", "age", "city", "occupation", "married", "hobbies"],
        "additionalProperties": false,
    })
}
