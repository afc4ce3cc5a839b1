//! The sampler as its definition reads: sort the vocabulary, then cut.

use std::f64::consts::LN_2;

use tch::{Kind, Tensor};
use weft_core::{
    TokenId,
    request::{MirostatMode, Truncation},
};
use weft_engine::executor::{Draw, Filter, Pick, Ranked, Sample, SampleFault, SampleRow, Sampled, Term};

use crate::ops::{noise, zipf};

pub fn sample(logits: &Tensor, row: &SampleRow) -> Sampled {
    if let (Pick::Given(token), None) = (row.pick, row.logprobs) {
        return Ok(Sample { token, ..Sample::default() });
    }
    peak(logits)?;
    let logprobs = logits.log_softmax(0, None);
    let logprob = |token: TokenId| logprobs.double_value(&[token.into()]) as f32;
    let best = |scores: &Tensor, count: usize| {
        let tokens = if count == 0 { Vec::new() } else { Sorted::new(scores).first(count).tokens() };
        tokens.into_iter().map(|token| Ranked { token, logprob: logprob(token) }).collect()
    };

    let mut sample = Sample::default();
    match row.pick {
        Pick::Given(token) => sample.token = token,
        Pick::Candidates(count) => sample.candidates = best(&adjusted(&logprobs, row), count),
        Pick::Best => {
            let logits = adjusted(logits, row);
            peak(&logits)?;
            sample.token = logits.argmax(0, false).int64_value(&[]) as TokenId;
        }
        Pick::Draw(draw) => {
            let tempered = tempered(&adjusted(logits, row), draw.temperature)?;
            sample.token = filtered(&tempered, draw.filter).race(draw.noise_key);
            if let Filter::Mirostat { .. } = draw.filter {
                sample.surprise =
                    -(tempered.log_softmax(0, None).double_value(&[sample.token.into()]) / LN_2) as f32;
            }
        }
    }
    if let Some(count) = row.logprobs {
        (sample.logprob, sample.top) = (logprob(sample.token), best(logits, count));
    }
    Ok(sample)
}

/// The tokens that a draw can yield.
pub fn survivors(logits: &Tensor, draw: Draw) -> Result<Vec<TokenId>, SampleFault> {
    Ok(filtered(&tempered(logits, draw.temperature)?, draw.filter).tokens())
}

fn peak(logits: &Tensor) -> Result<f64, SampleFault> {
    match logits.max().double_value(&[]) {
        f64::NEG_INFINITY => Err(SampleFault::NothingAllowed),
        peak if peak.is_finite() => Ok(peak),
        _ => Err(SampleFault::NotANumber),
    }
}

fn adjusted(logits: &Tensor, row: &SampleRow) -> Tensor {
    let mut logits = logits.copy();
    if let Some(mask) = &row.mask {
        let forbidden: Vec<_> =
            (0..logits.numel()).map(|token| mask[token / 32] >> (token % 32) & 1 == 0).collect();
        logits = logits.masked_fill(&Tensor::from_slice(&forbidden).to(logits.device()), f64::NEG_INFINITY);
    }
    let device = logits.device();
    let column = |field: fn(&Term) -> f32| {
        Tensor::from_slice(&row.terms.iter().map(field).collect::<Vec<_>>()).to(device)
    };
    let tokens = column(|term| term.token as f32).to_kind(Kind::Int64);
    let (biased, repetition) =
        (logits.index_select(0, &tokens) + column(|term| term.bias), column(|term| term.repetition));
    let repeated = (&biased / &repetition).where_self(&biased.gt(0.0), &(&biased * &repetition));
    let limited =
        (repeated - column(|term| term.penalty)).clamp(-f64::from(Term::LIMIT), f64::from(Term::LIMIT));
    logits.index_copy(0, &tokens, &biased.where_self(&biased.isneginf(), &limited))
}

/// The peak goes first, so that a tiny temperature can't overflow.
fn tempered(logits: &Tensor, temperature: f32) -> Result<Tensor, SampleFault> {
    Ok((logits - peak(logits)?) / f64::from(temperature))
}

fn filtered(logits: &Tensor, filter: Filter) -> Sorted {
    let sorted = Sorted::new(logits);
    match filter {
        Filter::Truncation(truncation) => sorted.truncated(truncation),
        Filter::Mirostat { mode: MirostatMode::Zipf, mu } => {
            let best = Vec::try_from(sorted.first(zipf::FITTED_TOKENS).logits).expect("logits are a vector");
            sorted.through(zipf::top_k(&best, mu, logits.numel()) as i64 - 1)
        }
        Filter::Mirostat { mode: MirostatMode::Surprise, mu } => {
            sorted.through(count(&sorted.probabilities().log2().ge(-f64::from(mu))) - 1)
        }
    }
}

/// The tokens that are still in, best first and by id on a tie.
struct Sorted {
    logits: Tensor,
    tokens: Tensor,
}

impl Sorted {
    fn new(logits: &Tensor) -> Self {
        let (logits, tokens) = logits.sort_stable(true, 0, true);
        let allowed = count(&logits.isfinite());
        Self { logits, tokens }.first(allowed as usize)
    }

    fn tokens(&self) -> Vec<TokenId> {
        let tokens: Vec<i64> = Vec::try_from(&self.tokens).expect("tokens are a vector");
        tokens.into_iter().map(|token| token as TokenId).collect()
    }

    fn first(&self, count: usize) -> Self {
        let cut = |tensor: &Tensor| tensor.slice(0, 0, count as i64, 1);
        Self { logits: cut(&self.logits), tokens: cut(&self.tokens) }
    }

    /// Keeps the tokens up to the one at `last`, at least the first, and those that tie with it.
    fn through(&self, last: i64) -> Self {
        let last = last.clamp(0, self.logits.numel() as i64 - 1);
        self.first(count(&self.logits.ge_tensor(&self.logits.get(last))) as usize)
    }

    fn probabilities(&self) -> Tensor {
        self.logits.softmax(0, Kind::Double)
    }

    fn truncated(mut self, Truncation { top_k, top_p, min_p, tail_free, typical_p }: Truncation) -> Self {
        if let Some(k) = top_k {
            self = self.through(k as i64 - 1);
        }
        if let Some(mass) = top_p {
            self = self.through(count(&self.probabilities().cumsum(0, None).lt(f64::from(mass))));
        }
        if let Some(fraction) = min_p {
            self = self.through(count(&self.logits.exp().ge(f64::from(fraction))) - 1);
        }
        if let Some(mass) = tail_free.filter(|_| self.logits.numel() > 2) {
            let curvature = self.probabilities().diff::<Tensor>(2, 0, None, None).abs();
            self = self.through(count(
                &curvature.cumsum(0, None).le_tensor(&(curvature.sum(None) * f64::from(mass))),
            ));
        }
        match typical_p {
            Some(mass) => self.typical(mass),
            None => self,
        }
    }

    fn typical(&self, mass: f32) -> Self {
        let (probabilities, surprises) = (self.probabilities(), -self.logits.log_softmax(0, Kind::Double));
        let distances = (&surprises - (&probabilities * &surprises).sum(None)).abs();
        let (nearest, order) = distances.sort(0, false);
        let last = count(&probabilities.index_select(0, &order).cumsum(0, None).lt(f64::from(mass)));
        let kept = distances.le_tensor(&nearest.get(last.min(order.numel() as i64 - 1)));
        Self { logits: self.logits.masked_select(&kept), tokens: self.tokens.masked_select(&kept) }
    }

    fn race(&self, noise_key: u64) -> TokenId {
        let tokens = self.tokens();
        let uniform: Vec<_> = tokens.iter().map(|&token| noise::uniform(noise_key, token)).collect();
        let times = -(-Tensor::from_slice(&uniform).to(self.logits.device())).log1p();
        tokens[(&self.logits - times.log()).argmax(0, false).int64_value(&[]) as usize]
    }
}

fn count(flags: &Tensor) -> i64 {
    flags.sum(Kind::Int64).int64_value(&[])
}
