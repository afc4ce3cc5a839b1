//! The input and output of one sampler pass. The device keeps no state between passes.

use std::sync::Arc;

use weft_core::{
    TokenId,
    request::{MirostatMode, Truncation},
};

/// What to do with one row of logits.
#[derive(Clone, Debug)]
pub struct SampleRow {
    /// Bit `t % 32` of word `t / 32` is set if token `t` is allowed.
    pub mask: Option<Arc<[u32]>>,
    /// At most one for each token.
    pub terms: Vec<Term>,
    pub pick: Pick,
    /// If set, the model's own logprobs are wanted for the chosen token and this many best ones.
    pub logprobs: Option<usize>,
}

/// Bias, DRY and the penalties for one token.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Term {
    pub token: TokenId,
    /// Added first. Negative infinity forbids the token.
    pub bias: f32,
    /// Then divides a positive logit, or multiplies a negative one.
    pub repetition: f32,
    /// Subtracted last.
    pub penalty: f32,
}

#[derive(Clone, Copy, Debug)]
pub enum Pick {
    /// The token is known, so only logprobs are left to compute.
    Given(TokenId),
    /// The best token, with the lowest id on a tie.
    Best,
    Draw(Draw),
    /// So many best tokens, for beam search and continuations. Mask and terms act on logprobs instead of logits.
    Candidates(usize),
}

#[derive(Clone, Copy, Debug)]
pub struct Draw {
    /// Above 0.
    pub temperature: f32,
    pub filter: Filter,
    /// With a token's id, determines that token's Gumbel noise.
    pub noise_key: u64,
}

#[derive(Clone, Copy, Debug)]
pub enum Filter {
    Truncation(Truncation),
    Mirostat { mode: MirostatMode, mu: f32 },
}

pub type Sampled = Result<Sample, SampleFault>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sample {
    pub token: TokenId,
    /// The model's own, if logprobs were wanted.
    pub logprob: f32,
    /// With Mirostat: the token's surprise in bits, after temperature and before truncation.
    pub surprise: f32,
    /// The model's own best tokens, best first.
    pub top: Vec<Ranked>,
    /// With [`Pick::Candidates`]: ranked after mask and terms, each with the model's own logprob.
    pub candidates: Vec<Ranked>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Ranked {
    pub token: TokenId,
    pub logprob: f32,
}

/// Why one row has no token. It ends that row's request and no other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SampleFault {
    NotANumber,
    NothingAllowed,
}

impl SampleFault {
    pub fn message(self) -> &'static str {
        match self {
            Self::NotANumber => "the model's logits are not finite; with f16, try --dtype bf16",
            Self::NothingAllowed => "the request's restrictions leave no token that may come next",
        }
    }
}

impl SampleRow {
    /// A row whose result nobody waits for.
    pub const UNUSED: Self = Self::given(0, None);

    pub const fn given(token: TokenId, logprobs: Option<usize>) -> Self {
        Self { mask: None, terms: Vec::new(), pick: Pick::Given(token), logprobs }
    }
}

impl Term {
    /// Terms leave an allowed token's logit within this, so that no penalty can overflow into a ban.
    pub const LIMIT: f32 = 1e30;

    pub fn neutral(token: TokenId) -> Self {
        Self { token, bias: 0.0, repetition: 1.0, penalty: 0.0 }
    }

    pub fn apply(&self, logit: f32) -> f32 {
        let biased = logit + self.bias;
        if biased == f32::NEG_INFINITY {
            return biased;
        }
        let repeated = if biased > 0.0 { biased / self.repetition } else { biased * self.repetition };
        (repeated - self.penalty).clamp(-Self::LIMIT, Self::LIMIT)
    }
}
