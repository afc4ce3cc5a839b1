//! The tokens that are still in a draw, and the truncations that thin them out.

use weft_core::{TokenId, request::Truncation};

use super::{
    select::{self, scan},
    tail_free,
};
use crate::ops::{
    cpu::lanes::{self, LANES},
    noise,
};

/// A lower tempered logit has a weight of zero.
const LOWEST_LOGIT: f32 = -1e4;

/// In the order of their ids.
#[derive(Default)]
pub struct Field {
    pub(super) tokens: Vec<TokenId>,
    /// After temperature, with the best at 0.
    logits: Vec<f32>,
    /// Probabilities, with the best at 1.
    weights: Vec<f32>,
}

impl Field {
    #[inline(always)]
    pub fn truncate(&mut self, logits: &[f32], peak: f32, coldness: f32, truncation: Truncation) {
        let Truncation { top_k, top_p, min_p, tail_free, typical_p } = truncation;
        let min_p_floor = min_p.map_or(f32::MIN, f32::ln);
        match (top_k, top_p) {
            (Some(k), _) => {
                self.enter_best(logits, peak, coldness, k);
                if let Some(p) = top_p {
                    self.keep_nearest(0.0, p * lanes::sum(&self.weights));
                }
            }
            (None, Some(p)) => {
                // All tokens below this floor together have less than the mass that top-p cuts off.
                let total = super::log_total(logits, peak, coldness).exp();
                self.enter_above(
                    logits,
                    peak,
                    coldness,
                    ((1.0 - p) * total / logits.len() as f32 / 2.0).ln().min(0.0),
                );
                self.keep_nearest(0.0, p * total);
            }
            (None, None) => self.enter_above(logits, peak, coldness, min_p_floor),
        }
        if min_p.is_some() && (top_k, top_p) != (None, None) {
            self.keep(
                #[inline(always)]
                |logit| logit >= min_p_floor,
            );
        }
        if let Some(mass) = tail_free {
            let floor = tail_free::floor(&self.logits, &self.weights, mass);
            self.keep(
                #[inline(always)]
                |logit| logit >= floor,
            );
        }
        if let Some(p) = typical_p {
            // A token's surprise is as far from the entropy as its logit is from the mean logit.
            let total = lanes::sum(&self.weights);
            let moment = lanes::sum_by(
                &self.logits,
                #[inline(always)]
                |logit| logit.max(LOWEST_LOGIT) * lanes::exp(logit),
            );
            self.keep_nearest(moment / total, p * total);
        }
    }

    /// Starts with the tokens whose tempered logit reaches a finite floor.
    #[inline(always)]
    pub fn enter_above(&mut self, logits: &[f32], peak: f32, coldness: f32, floor: f32) {
        self.tokens.resize(logits.len(), 0);
        self.logits.resize(logits.len(), 0.0);
        let (tokens, tempered, mut count) = (self.tokens.as_mut_slice(), self.logits.as_mut_slice(), 0);
        scan(
            logits,
            #[inline(always)]
            |logit| (logit - peak) * coldness >= floor,
            #[inline(always)]
            |index| {
                (tokens[count], tempered[count]) = (index as TokenId, (logits[index] - peak) * coldness);
                count += 1;
            },
        );
        self.tokens.truncate(count);
        self.logits.truncate(count);
        self.weigh();
    }

    /// Starts with the k best tokens, and those that tie with the last.
    #[inline(always)]
    pub fn enter_best(&mut self, logits: &[f32], peak: f32, coldness: f32, k: usize) {
        let floor = (select::floor_of_best(logits, k) - peak) * coldness;
        self.enter_above(logits, peak, coldness, floor.max(f32::MIN));
        if self.tokens.len() > k {
            // The weights are recomputed anyway, so their room serves for the selection.
            self.weights.copy_from_slice(&self.logits);
            let floor = select::kth_best(&mut self.weights, k);
            self.keep(
                #[inline(always)]
                |logit| logit >= floor,
            );
        }
    }

    /// Keeps the tokens whose logits are nearest `centre`, until their weights reach `mass`.
    #[inline(always)]
    fn keep_nearest(&mut self, centre: f32, mass: f32) {
        let reach = select::distance_holding(
            &self.logits,
            &self.weights,
            #[inline(always)]
            |logit| (logit - centre).abs(),
            mass,
        );
        self.keep(
            #[inline(always)]
            |logit| (logit - centre).abs() <= reach,
        );
    }

    #[inline(always)]
    fn keep(&mut self, passes: impl Fn(f32) -> bool) {
        let (tokens, logits, mut count) = (self.tokens.as_mut_slice(), self.logits.as_mut_slice(), 0);
        for index in 0..logits.len() {
            let logit = logits[index];
            (tokens[count], logits[count]) = (tokens[index], logit);
            count += usize::from(passes(logit));
        }
        self.tokens.truncate(count);
        self.logits.truncate(count);
        self.weigh();
    }

    #[inline(always)]
    fn weigh(&mut self) {
        self.weights.resize(self.logits.len(), 0.0);
        for (weight, &logit) in self.weights.iter_mut().zip(&self.logits) {
            *weight = lanes::exp(logit);
        }
    }

    /// The token with the most weight per waiting time. Few can beat the leader, and only they need a logarithm.
    #[inline(always)]
    pub fn race(&self, noise_key: u64) -> TokenId {
        let (mut leader, mut best) = (self.tokens[0], 0.0);
        for (tokens, weights) in self.tokens.chunks(8 * LANES).zip(self.weights.chunks(8 * LANES)) {
            let mut contested = false;
            for (&token, &weight) in tokens.iter().zip(weights) {
                contested |= weight > best * noise::uniform(noise_key, token);
            }
            if !contested {
                continue;
            }
            for (&token, &weight) in tokens.iter().zip(weights) {
                let uniform = noise::uniform(noise_key, token);
                if weight > best * uniform && weight / noise::waiting_time(uniform) > best {
                    (leader, best) = (token, weight / noise::waiting_time(uniform));
                }
            }
        }
        leader
    }
}
