//! The host's half of sampling: it turns a request and its history into a [`SampleRow`].
//!
//! All of its state follows from the request, the tokens so far and Mirostat's mu, so it can be resumed.

mod dry;
mod terms;

use std::sync::Arc;

use weft_core::{
    TokenId,
    request::{FieldError, Generation},
};

use self::{dry::DryState, terms::TermTable};
use crate::{
    executor::{Draw, Filter, Pick, SampleRow},
    guide::{Compiler, Guide, SharedGuide},
};

#[derive(Clone)]
pub struct Sampler {
    generation: Arc<Generation>,
    vocab_size: usize,
    allowed: Option<Arc<[u32]>>,
    /// If there is one, its masks include `allowed`.
    guide: Option<SharedGuide>,
    terms: TermTable,
    dry: Option<DryState>,
    mirostat_mu: Option<f32>,
}

impl Sampler {
    pub fn new(generation: Arc<Generation>, compiler: &Compiler) -> Result<Self, FieldError> {
        let Generation { sampling, prompt, progress, guidance, .. } = &*generation;
        let guide =
            guidance.as_ref().map(|guidance| Guide::new(&generation, guidance, compiler)).transpose()?;
        let mut sampler = Self {
            allowed: packed(&sampling.allowed_tokens, compiler.model().vocab_size),
            guide: guide.map(SharedGuide::new),
            terms: TermTable::new(sampling, prompt),
            dry: sampling.dry.as_ref().map(|dry| DryState::new(dry, compiler.tokenizer(), prompt)),
            mirostat_mu: sampling.mirostat.map(|mirostat| progress.mirostat_mu.unwrap_or(2.0 * mirostat.tau)),
            generation: generation.clone(),
            vocab_size: compiler.model().vocab_size,
        };
        for &token in &progress.generated {
            sampler.append(token);
        }
        Ok(sampler)
    }

    /// Records a token of the output.
    pub fn append(&mut self, token: TokenId) {
        self.terms.count_output(token);
        if let Some(dry) = &mut self.dry {
            dry.append(token);
        }
    }

    /// Tells the guide of a chosen token, and returns up to `limit` tokens that it then forces.
    pub fn guide(&self, chosen: Option<TokenId>, limit: usize) -> Vec<TokenId> {
        self.guide.as_ref().map(|guide| guide.advance(chosen, limit)).unwrap_or_default()
    }

    /// Why the guide allowed nothing in the last row, if it has failed.
    pub fn failure(&self) -> Option<String> {
        self.guide.as_ref()?.mask().err()
    }

    /// Moves Mirostat's mu after a draw.
    pub fn learn(&mut self, surprise: f32) {
        let sampling = &self.generation.sampling;
        if let (Some(mu), Some(mirostat)) = (&mut self.mirostat_mu, sampling.mirostat)
            && sampling.temperature > 0.0
        {
            *mu -= mirostat.eta * (surprise - mirostat.tau);
        }
    }

    pub fn mirostat_mu(&self) -> Option<f32> {
        self.mirostat_mu
    }

    /// The row that chooses the token after `history`, which is the prompt and the output so far.
    pub fn row(&self, history: &[TokenId]) -> SampleRow {
        let Generation { prompt, ending, logprobs, .. } = &*self.generation;
        let position = history.len() - prompt.len();
        let mut biases = self.dry.as_ref().map_or_else(Default::default, |dry| dry.biases(history));
        if position < ending.min_tokens {
            biases.extend(ending.final_tokens().map(|token| (token, f32::NEG_INFINITY)));
        }
        let nothing = |_| vec![0; self.vocab_size.div_ceil(32)].into();
        SampleRow {
            mask: self
                .guide
                .as_ref()
                .map(|guide| guide.mask().unwrap_or_else(nothing))
                .or_else(|| self.allowed.clone()),
            terms: self.terms.with_biases(biases),
            pick: self.pick(position),
            logprobs: *logprobs,
        }
    }

    /// The row that scores the request's continuations, if it has any.
    pub fn continuations_row(&self) -> SampleRow {
        let tokens = &self.generation.continuations;
        packed(tokens, self.vocab_size).map_or(SampleRow::UNUSED, |mask| SampleRow {
            mask: Some(mask),
            pick: Pick::Candidates(tokens.len()),
            ..SampleRow::UNUSED
        })
    }

    fn pick(&self, position: usize) -> Pick {
        let Generation { sampling, choice, .. } = &*self.generation;
        if sampling.temperature == 0.0 {
            return Pick::Best;
        }
        let filter = match (sampling.mirostat, self.mirostat_mu) {
            (Some(mirostat), Some(mu)) => Filter::Mirostat { mode: mirostat.mode, mu },
            _ => Filter::Truncation(sampling.truncation),
        };
        let noise_key = mix(mix(sampling.seed) ^ (u64::from(*choice) << 32 | position as u64));
        Pick::Draw(Draw { temperature: sampling.temperature, filter, noise_key })
    }
}

fn packed(tokens: &[TokenId], vocab_size: usize) -> Option<Arc<[u32]>> {
    (!tokens.is_empty()).then(|| {
        let mut words = vec![0; vocab_size.div_ceil(32)];
        for &token in tokens {
            words[token as usize / 32] |= 1 << (token % 32);
        }
        words.into()
    })
}

/// SplitMix64's output function. Changing it would change every seeded reply.
fn mix(value: u64) -> u64 {
    let value = value.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let value = (value ^ (value >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ (value >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ (value >> 31)
}
