//! The reasoning before a constrained payload, as a state machine over tokens.
//!
//! The worker runs it to know what may come next, and the router to know what each token was. Both
//! replay the same tokens, so they always agree on where the payload starts.

use std::{collections::VecDeque, sync::Arc};

use weft_proto::internal::v1 as wire;

use crate::TokenId;

#[derive(Clone)]
pub struct Prelude {
    plan: Arc<wire::Prelude>,
    /// Markup that must come before `stage` begins.
    scripted: VecDeque<TokenId>,
    stage: Stage,
    closing: Watch,
    reasoned: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// The model decides whether to reason.
    Fork,
    Reasoning,
    Payload,
}

/// Watches a stream of tokens for a marker.
#[derive(Clone, Default)]
pub struct Watch {
    matched: usize,
}

impl Prelude {
    pub fn new(plan: Arc<wire::Prelude>) -> Self {
        let (opening, stage) =
            if plan.is_optional { (&[][..], Stage::Fork) } else { (&plan.opening[..], Stage::Reasoning) };
        let scripted = plan.lead.iter().chain(opening).copied().collect();
        Self { plan, scripted, stage, closing: Watch::default(), reasoned: 0 }
    }

    pub fn plan(&self) -> &wire::Prelude {
        &self.plan
    }

    /// The stage that the next token belongs to. None if it is scripted markup.
    pub fn stage(&self) -> Option<Stage> {
        self.scripted.is_empty().then_some(self.stage)
    }

    /// Takes a token, and returns the stage that it belonged to. The closing counts as reasoning.
    pub fn push(&mut self, token: TokenId) -> Option<Stage> {
        if self.scripted.pop_front().is_some() {
            return None;
        }
        match self.stage {
            Stage::Fork => {
                let reasons = self.plan.opening.first() == Some(&token);
                let (script, stage) = if reasons {
                    (&self.plan.opening, Stage::Reasoning)
                } else {
                    (&self.plan.bypass, Stage::Payload)
                };
                self.stage = stage;
                self.scripted.extend(script.iter().skip(1));
                script.is_empty().then_some(Stage::Payload)
            }
            Stage::Reasoning => {
                self.reasoned += 1;
                if self.closing.push(&self.plan.closing, token) {
                    self.stage = Stage::Payload;
                    self.scripted.extend(&self.plan.after);
                }
                Some(Stage::Reasoning)
            }
            Stage::Payload => Some(Stage::Payload),
        }
    }

    /// How many of the latest tokens are, or may turn out to be, the closing.
    pub fn closing_tokens(&self) -> usize {
        if self.stage == Stage::Payload { self.plan.closing.len() } else { self.closing.matched }
    }

    /// The tokens that must come next, if the prelude may take `room` more.
    pub fn forced(&self, room: usize) -> Vec<TokenId> {
        if self.stage() != Some(Stage::Reasoning) {
            return self.scripted.iter().copied().collect();
        }
        let rest = &self.plan.closing[self.closing.matched..];
        let is_spent = self.plan.budget.is_some_and(|budget| self.reasoned >= budget as usize);
        if is_spent || rest.len() + self.plan.after.len() >= room { rest.to_vec() } else { Vec::new() }
    }
}

impl Watch {
    /// Whether the token completes the marker. The watch then starts afresh.
    pub fn push(&mut self, marker: &[TokenId], token: TokenId) -> bool {
        let seen = &marker[..self.matched];
        let continues = |&kept: &usize| marker.get(kept) == Some(&token) && seen.ends_with(&marker[..kept]);
        let matched = (0..=self.matched).rev().find(continues).map_or(0, |kept| kept + 1);
        let is_complete = matched > 0 && matched == marker.len();
        self.matched = if is_complete { 0 } else { matched };
        is_complete
    }

    /// The token that would complete the marker now, if there is one.
    pub fn completing(&self, marker: &[TokenId]) -> Option<TokenId> {
        marker.last().copied().filter(|_| self.matched + 1 == marker.len())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_watch_finds_the_first_occurrence_even_after_false_starts(
            marker in prop::collection::vec(0..2u32, 1..5),
            stream in prop::collection::vec(0..2u32, 0..30),
        ) {
            let mut watch = Watch::default();
            let end = stream.windows(marker.len()).position(|window| window == marker).map(|at| at + marker.len() - 1);
            prop_assert_eq!(stream.iter().position(|&token| watch.push(&marker, token)), end);
        }
    }
}
