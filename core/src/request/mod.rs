//! A request, checked once into types that inner code can trust.

mod ask;
mod defaults;
mod field;
mod sampling;

use weft_proto::{
    internal::v1::{Guidance, RunRequest},
    v1,
};

pub use self::{
    ask::{answers_json, questions_from_json},
    defaults::{Presets, fill_defaults, refuse_off_values},
    field::{FieldError, check_blocked_phrases, check_count, check_strings, check_tokens, in_range, number},
    sampling::{Beams, Dry, Mirostat, MirostatMode, Penalties, Sampling, Truncation},
};
use crate::TokenId;

const MAX_TOP_LOGPROBS: u32 = 20;
const MAX_STOP_TOKENS: usize = 64;
const MAX_CONTINUATIONS: usize = 1024;

/// What a request is checked against.
#[derive(Clone, Debug)]
pub struct ModelLimits {
    pub vocab_size: usize,
    /// The most tokens that a prompt and its reply may have together.
    pub context_length: usize,
    pub eos_tokens: Vec<TokenId>,
}

/// One stream's work, as a worker runs it.
#[derive(Clone, Debug)]
pub struct Generation {
    pub prompt: Vec<TokenId>,
    pub sampling: Sampling,
    pub ending: Ending,
    /// Which of the request's choices this is.
    pub choice: u32,
    /// How many alternatives each generated token comes with, if logprobs are wanted.
    pub logprobs: Option<usize>,
    pub scoring: Option<Scoring>,
    /// Tokens that get logprobs as the one after the prompt. If there are any, nothing is generated.
    pub continuations: Vec<TokenId>,
    pub priority: Priority,
    pub progress: Progress,
    pub guidance: Option<Guidance>,
}

/// The ways of ending that show in tokens. Stop strings show in text, so the router matches them.
#[derive(Clone, Debug)]
pub struct Ending {
    /// Already cut to what the context has room for.
    pub max_tokens: usize,
    pub min_tokens: usize,
    pub stop_tokens: Vec<TokenId>,
    /// Empty with `ignore_eos`.
    pub eos_tokens: Vec<TokenId>,
}

/// Which prompt tokens get logprobs.
#[derive(Clone, Copy, Debug)]
pub struct Scoring {
    /// At least 1, since nothing predicts the first token.
    pub first_token: usize,
    pub alternatives: usize,
}

/// How far a resumed stream had come.
#[derive(Clone, Debug, Default)]
pub struct Progress {
    pub generated: Vec<TokenId>,
    pub mirostat_mu: Option<f32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    Low,
    Normal,
    High,
    Critical,
}

impl Generation {
    /// Checks every field. The router calls this to refuse early, and the worker to get its types.
    pub fn parse(request: &RunRequest, model: &ModelLimits) -> Result<Self, FieldError> {
        if request.prompt.is_empty() {
            return Err(FieldError::new("prompt", "is empty, and the model needs at least one token"));
        }
        check_tokens("prompt", &request.prompt, model.vocab_size)?;
        check_tokens("generated", &request.generated, model.vocab_size)?;
        let sampling = Sampling::parse(&request.sampling.clone().unwrap_or_default(), model.vocab_size)?;
        let ending = Ending::parse(&request.ending.clone().unwrap_or_default(), request.prompt.len(), model)?;
        if sampling.beams.is_some() {
            check_beam_search(request, &ending)?;
        }
        if let Some(guidance) = &request.guidance {
            check_guidance(guidance, &ending, model)?;
        }
        if request.generated.len() >= ending.max_tokens.max(1) {
            return Err(FieldError::new("generated", "already reaches max_tokens"));
        }
        check_continuations(&request.continuations, &ending, model)?;
        let scoring = alternatives("prompt_logprobs", request.prompt_logprobs)?.map(|alternatives| {
            let first = in_range("first_token", request.first_scored as usize, 1..=request.prompt.len())?;
            Ok(Scoring { first_token: first, alternatives })
        });
        Ok(Self {
            prompt: request.prompt.clone(),
            sampling,
            ending,
            choice: request.choice,
            guidance: request.guidance.clone(),
            logprobs: alternatives("logprobs", request.logprobs)?,
            scoring: scoring.transpose()?,
            continuations: request.continuations.clone(),
            priority: Priority::parse(request.priority)?,
            progress: Progress { generated: request.generated.clone(), mirostat_mu: request.mirostat_mu },
        })
    }
}

/// Checks how many top logprobs a request asks for.
pub fn alternatives(field: &'static str, count: Option<u32>) -> Result<Option<usize>, FieldError> {
    count.map(|count| Ok(in_range(field, count, 0..=MAX_TOP_LOGPROBS)? as usize)).transpose()
}

fn check_continuations(tokens: &[TokenId], ending: &Ending, model: &ModelLimits) -> Result<(), FieldError> {
    if !tokens.is_empty() && ending.max_tokens > 0 {
        return Err(FieldError::new("continuations", "need max_tokens to be 0"));
    }
    check_count("continuations", tokens.len(), MAX_CONTINUATIONS)?;
    check_tokens("continuations", tokens, model.vocab_size)
}

fn check_beam_search(request: &RunRequest, ending: &Ending) -> Result<(), FieldError> {
    if request.ending.as_ref().is_some_and(|ending| !ending.stop.is_empty()) {
        return Err(FieldError::new("stop", "cannot be used with beam search; stop_token_ids can"));
    }
    if ending.max_tokens == 0 {
        return Err(FieldError::new("max_tokens", "must be at least 1 with beam search"));
    }
    Ok(())
}

fn check_guidance(guidance: &Guidance, ending: &Ending, model: &ModelLimits) -> Result<(), FieldError> {
    let prelude =
        guidance.prelude.iter().flat_map(|p| [&p.lead, &p.opening, &p.bypass, &p.closing, &p.after]);
    let boundary = guidance.boundary.iter().flat_map(|b| [&b.delimiter, &b.opening, &b.closing]);
    let tokens = prelude.chain(boundary).chain([&guidance.control_tokens, &guidance.end_tokens]).flatten();
    check_tokens("structured_output_start", tokens, model.vocab_size)?;
    if guidance.payload.is_none() {
        return Ok(());
    }
    let conflict = |field| {
        Err(FieldError::new(field, "cannot be used with a constraint, which decides where the reply ends"))
    };
    if model.eos_tokens.is_empty() {
        Err(FieldError::new(&guidance.field, "needs a model that has an end-of-sequence token"))
    } else if ending.eos_tokens.is_empty() {
        conflict("ignore_eos")
    } else if ending.min_tokens > 0 {
        conflict("min_tokens")
    } else {
        Ok(())
    }
}

impl Ending {
    fn parse(ending: &v1::Ending, prompt_tokens: usize, model: &ModelLimits) -> Result<Self, FieldError> {
        let wanted = ending.max_tokens.map_or(usize::MAX, |max| max as usize);
        if prompt_tokens + wanted.min(1) > model.context_length {
            return Err(FieldError::prompt_too_long(prompt_tokens, model.context_length));
        }
        check_strings("stop", &ending.stop)?;
        check_count("stop_token_ids", ending.stop_token_ids.len(), MAX_STOP_TOKENS)?;
        check_tokens("stop_token_ids", &ending.stop_token_ids, model.vocab_size)?;
        let min_tokens = ending.min_tokens() as usize;
        if min_tokens > wanted {
            return Err(FieldError::new(
                "min_tokens",
                format!("is {min_tokens}, above max_tokens ({wanted})"),
            ));
        }
        Ok(Self {
            max_tokens: wanted.min(model.context_length - prompt_tokens),
            min_tokens,
            stop_tokens: ending.stop_token_ids.clone(),
            eos_tokens: if ending.ignore_eos { Vec::new() } else { model.eos_tokens.clone() },
        })
    }

    /// Every token that ends the reply.
    pub fn final_tokens(&self) -> impl Iterator<Item = TokenId> {
        self.eos_tokens.iter().chain(&self.stop_tokens).copied()
    }

    /// Why the reply ends if `token` brings it to `length` tokens.
    pub fn reason(&self, token: TokenId, length: usize) -> Option<v1::FinishReason> {
        if self.stop_tokens.contains(&token) {
            Some(v1::FinishReason::Stop)
        } else if self.eos_tokens.contains(&token) {
            Some(v1::FinishReason::Eos)
        } else {
            (length >= self.max_tokens).then_some(v1::FinishReason::Length)
        }
    }
}

impl Priority {
    fn parse(number: i32) -> Result<Self, FieldError> {
        match v1::Priority::try_from(number) {
            Ok(v1::Priority::Low) => Ok(Self::Low),
            Ok(v1::Priority::Unspecified | v1::Priority::Normal) => Ok(Self::Normal),
            Ok(v1::Priority::High) => Ok(Self::High),
            Ok(v1::Priority::Critical) => Ok(Self::Critical),
            Err(_) => Err(FieldError::new("priority", format!("has no level {number}"))),
        }
    }
}
