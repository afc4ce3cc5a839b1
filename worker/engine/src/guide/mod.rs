//! Which tokens may come next: constraints, the reasoning before them, and where a reply may end.
//!
//! A [`Guide`] is a function of its request and the tokens so far, so a resumed stream just replays them.

mod boundary;
mod compiler;
mod payload;
mod shared;
mod spelling;
mod vocabulary;

use std::sync::Arc;

use anyhow::Result;
use llguidance::toktrie::SimpleVob;
use weft_core::{
    TokenId,
    prelude::{Prelude, Stage},
    request::{FieldError, Generation},
};
use weft_proto::internal::v1::Guidance;

use self::{boundary::Boundary, payload::Payload};
pub use self::{compiler::Compiler, shared::SharedGuide};

/// Reasoning leaves the payload half of `max_tokens`, but within these bounds.
const PAYLOAD_RESERVE: (usize, usize) = (32, 1024);

#[derive(Clone)]
pub struct Guide {
    rules: Arc<Rules>,
    prelude: Option<Prelude>,
    payload: Payload,
    boundary: Option<Boundary>,
    generated: usize,
}

struct Rules {
    /// The tokens that are text.
    text: Arc<SimpleVob>,
    control_tokens: Vec<TokenId>,
    /// All that end the reply as EOS, and those of them that may follow the payload.
    eos_tokens: Vec<TokenId>,
    end_tokens: Vec<TokenId>,
    /// The request's `allowed_token_ids`, sorted. Empty if all are allowed.
    allowed: Vec<TokenId>,
    /// The prelude is over by this length.
    payload_from: usize,
}

impl Guide {
    /// Compiles the payload's grammar, which may take a while, and replays the tokens so far.
    pub fn new(
        generation: &Generation,
        guidance: &Guidance,
        compiler: &Compiler,
    ) -> Result<Self, FieldError> {
        let Generation { ending, sampling, progress, .. } = generation;
        let mut allowed = sampling.allowed_tokens.clone();
        allowed.sort_unstable();
        let reserve = (ending.max_tokens / 2).clamp(PAYLOAD_RESERVE.0, PAYLOAD_RESERVE.1);
        let rules = Rules {
            text: compiler.text_tokens(),
            control_tokens: guidance.control_tokens.clone(),
            eos_tokens: compiler.eos_tokens().to_vec(),
            end_tokens: if guidance.end_tokens.is_empty() {
                compiler.eos_tokens()
            } else {
                &guidance.end_tokens
            }
            .to_vec(),
            allowed,
            payload_from: ending.max_tokens.saturating_sub(reserve),
        };
        let mut guide = Self {
            rules: Arc::new(rules),
            prelude: guidance.prelude.clone().map(|plan| Prelude::new(Arc::new(plan))),
            payload: compiler
                .payload(guidance)
                .map_err(|problem| FieldError::new(&guidance.field, problem))?,
            boundary: guidance.boundary.clone().map(|plan| Boundary::new(plan, compiler.tokenizer().clone())),
            generated: 0,
        };
        for &token in &progress.generated {
            guide
                .push(token)
                .map_err(|error| FieldError::new("generated", format!("breaks the constraint: {error}")))?;
        }
        Ok(guide)
    }

    fn vocab_size(&self) -> usize {
        self.rules.text.len()
    }

    fn stage(&self) -> Option<Stage> {
        self.prelude.as_ref().map_or(Some(Stage::Payload), Prelude::stage)
    }

    pub fn push(&mut self, token: TokenId) -> Result<()> {
        self.generated += 1;
        if let Some(boundary) = &mut self.boundary {
            boundary.push(token);
        }
        match self.prelude.as_mut().map_or(Some(Stage::Payload), |prelude| prelude.push(token)) {
            Some(Stage::Payload) => self.payload.push(token),
            _ => Ok(()),
        }
    }

    fn forced_markup(&self) -> Vec<TokenId> {
        let room = self.rules.payload_from.saturating_sub(self.generated);
        self.prelude.as_ref().map(|prelude| prelude.forced(room)).unwrap_or_default()
    }

    /// Takes and returns the tokens that leave no choice, up to `limit`. The last may end the reply.
    pub fn take_forced(&mut self, limit: usize) -> Result<Vec<TokenId>> {
        let mut taken = Vec::new();
        loop {
            let in_payload = self.stage() == Some(Stage::Payload);
            let run = if in_payload { self.payload.forced() } else { self.forced_markup() };
            if run.is_empty() {
                if let [end] = self.rules.end_tokens[..]
                    && in_payload
                    && self.payload.is_complete()
                    && taken.len() < limit
                    && self.permits(end)
                {
                    taken.push(end);
                }
                return Ok(taken);
            }
            for token in run {
                // A forbidden token is left to the mask, which then finds nothing allowed.
                if taken.len() == limit || !self.permits(token) {
                    return Ok(taken);
                }
                self.push(token)?;
                taken.push(token);
            }
        }
    }

    fn permits(&self, token: TokenId) -> bool {
        let allowed = &self.rules.allowed;
        (allowed.is_empty() || allowed.binary_search(&token).is_ok())
            && self.forbidden().all(|other| other != token)
    }

    /// The tokens that the boundary rules out now.
    fn forbidden(&self) -> impl Iterator<Item = TokenId> {
        self.boundary.iter().flat_map(|boundary| {
            let endings = self.rules.eos_tokens.iter().copied().filter(|_| !boundary.may_end());
            endings.chain(boundary.forbidden_opening())
        })
    }

    pub fn mask(&mut self) -> Result<SimpleVob> {
        let rules = self.rules.clone();
        let only = |tokens: &[TokenId]| with(SimpleVob::alloc(rules.text.len()), tokens);
        let plan = self.prelude.as_ref().map(|prelude| prelude.plan());
        let mut mask = match (&self.forced_markup()[..], self.stage(), plan) {
            ([next, ..], ..) => only(&[*next]),
            (_, Some(Stage::Reasoning), Some(plan)) => with((*rules.text).clone(), &plan.closing),
            (_, Some(Stage::Fork), Some(plan)) => {
                match (plan.opening.first().copied(), plan.bypass.first()) {
                    (opening, Some(&bypass)) => with(only(&[bypass]), opening.as_slice()),
                    (opening, None) => with(self.payload_mask()?, opening.as_slice()),
                }
            }
            _ => self.payload_mask()?,
        };
        self.forbidden().for_each(|token| mask.disallow_token(token));
        if !rules.allowed.is_empty() {
            mask.and(&only(&rules.allowed));
        }
        Ok(mask)
    }

    fn payload_mask(&mut self) -> Result<SimpleVob> {
        let Rules { text, control_tokens, eos_tokens, end_tokens, .. } = &*self.rules;
        let (mut mask, may_end) = match self.payload.mask(text.len())? {
            Some(constrained) => constrained,
            None => (with((**text).clone(), control_tokens), true),
        };
        eos_tokens.iter().for_each(|&token| mask.set(token as usize, may_end && end_tokens.contains(&token)));
        Ok(mask)
    }
}

fn with(mut mask: SimpleVob, tokens: &[TokenId]) -> SimpleVob {
    tokens.iter().for_each(|&token| mask.allow_token(token));
    mask
}
