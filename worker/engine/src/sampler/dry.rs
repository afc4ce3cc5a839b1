//! DRY ("don't repeat yourself"): a penalty on each token that would extend a repeated run.

use std::sync::Arc;

use aho_corasick::{Anchored, automaton::Automaton, automaton::StateID, nfa::contiguous::NFA};
use rustc_hash::FxHashMap;
use weft_core::{TokenId, model::Tokenizer, request::Dry};

use crate::executor::Term;

#[derive(Clone)]
pub struct DryState {
    settings: Arc<Settings>,
    /// The breaker search's state after the history's bytes. Breakers are found across token borders.
    state: StateID,
    /// Tokens since the one that last completed a breaker.
    unbroken: usize,
}

struct Settings {
    dry: Dry,
    breakers: NFA,
    tokenizer: Arc<Tokenizer>,
}

impl DryState {
    pub fn new(dry: &Dry, tokenizer: &Arc<Tokenizer>, prompt: &[TokenId]) -> Self {
        let breakers = NFA::new(&dry.breakers).expect("breakers are limited in number and length");
        let state = breakers.start_state(Anchored::No).expect("an NFA supports unanchored search");
        let settings = Arc::new(Settings { dry: dry.clone(), breakers, tokenizer: tokenizer.clone() });
        let mut dry = Self { settings, state, unbroken: 0 };
        prompt.iter().for_each(|&token| dry.append(token));
        dry
    }

    pub fn append(&mut self, token: TokenId) {
        let (state, breaks) = self.after(token);
        self.state = state;
        self.unbroken = if breaks { 0 } else { self.unbroken + 1 };
    }

    /// The search's state after `token`, and whether the token completes a breaker.
    fn after(&self, token: TokenId) -> (StateID, bool) {
        let Settings { breakers, tokenizer, .. } = &*self.settings;
        tokenizer.spelling(token).iter().fold((self.state, false), |(state, breaks), &byte| {
            let state = breakers.next_state(Anchored::No, state, byte);
            (state, breaks || breakers.is_match(state))
        })
    }

    /// The negative bias of each token that would extend a run.
    pub fn biases(&self, history: &[TokenId]) -> FxHashMap<TokenId, f32> {
        let dry = &self.settings.dry;
        if self.unbroken < dry.allowed_length {
            return FxHashMap::default();
        }
        let window = &history[history.len().saturating_sub(dry.range)..];
        let mut longest = FxHashMap::<TokenId, usize>::default();
        for (shift, length) in suffix_matches(window).into_iter().enumerate() {
            if length >= dry.allowed_length {
                let run = longest.entry(window[window.len() - shift]).or_default();
                *run = length.min(self.unbroken).max(*run);
            }
        }
        let bias = |run: usize| {
            let growth = f64::from(dry.base).powf((run - dry.allowed_length) as f64);
            -(f64::from(dry.multiplier) * growth).min(Term::LIMIT.into()) as f32
        };
        let extending = longest.into_iter().filter(|&(token, _)| !self.after(token).1);
        extending.map(|(token, run)| (token, bias(run))).collect()
    }
}

/// For each shift above 0, how many of the last tokens also stand that much earlier.
///
/// This is the Z-algorithm on the reversed tokens, so it is linear even on a history that is one loop.
fn suffix_matches(tokens: &[TokenId]) -> Vec<usize> {
    let from_end = |index: usize| tokens[tokens.len() - 1 - index];
    let mut lengths = vec![0; tokens.len()];
    let mut known = 0..0;
    for shift in 1..tokens.len() {
        let mut length =
            if shift < known.end { lengths[shift - known.start].min(known.end - shift) } else { 0 };
        while shift + length < tokens.len() && from_end(length) == from_end(shift + length) {
            length += 1;
        }
        if shift + length > known.end {
            known = shift..shift + length;
        }
        lengths[shift] = length;
    }
    lengths
}

#[cfg(test)]
mod tests {
    use std::{collections::BTreeMap, sync::LazyLock};

    use proptest::prelude::*;

    use super::*;

    static BYTES: LazyLock<Arc<Tokenizer>> = LazyLock::new(|| Arc::new(Tokenizer::bytewise(&[])));

    fn biases(dry: &Dry, text: &str) -> BTreeMap<u8, f32> {
        let history: Vec<_> = text.bytes().map(TokenId::from).collect();
        let biases = DryState::new(dry, &BYTES, &history).biases(&history);
        biases.into_iter().map(|(token, bias)| (token as u8, bias)).collect()
    }

    /// The definition, spelled out in f64 with no regard for speed.
    fn plain(dry: &Dry, text: &str) -> BTreeMap<u8, f32> {
        let breaks = |text: &str| dry.breakers.iter().any(|breaker| text.ends_with(breaker));
        let start = text.len().saturating_sub(dry.range);
        let mut penalties = BTreeMap::<u8, f64>::new();
        for next in start..text.len() {
            let run = (1..=next - start)
                .take_while(|&length| {
                    text.ends_with(&text[next - length..next]) && !breaks(&text[..=text.len() - length])
                })
                .count();
            if run >= dry.allowed_length && !breaks(&format!("{text}{}", &text[next..=next])) {
                let penalty =
                    f64::from(dry.multiplier) * f64::from(dry.base).powf((run - dry.allowed_length) as f64);
                let worst = penalties.entry(text.as_bytes()[next]).or_default();
                *worst = worst.max(penalty);
            }
        }
        penalties.into_iter().map(|(byte, penalty)| (byte, -penalty as f32)).collect()
    }

    fn settings() -> Dry {
        Dry { multiplier: 0.5, base: 2.0, allowed_length: 2, breakers: Vec::new(), range: usize::MAX }
    }

    #[test]
    fn the_penalty_grows_with_the_run() {
        assert_eq!(biases(&settings(), "abcdX abcd"), [(b'X', -2.0)].into());
    }

    #[test]
    fn an_endless_loop_does_not_overflow() {
        assert_eq!(biases(&settings(), &"a".repeat(100_000)), [(b'a', -Term::LIMIT)].into());
    }

    proptest! {
        #[test]
        fn it_equals_the_plain_definition(
            text in "[ab]{0,20}[abc]{1,30}",
            breakers in prop::collection::vec("c|[abc]{2,4}", 0..3),
            allowed_length in 1..4usize,
            range in 1..70usize,
        ) {
            let dry = Dry { allowed_length, breakers, range, ..settings() };
            prop_assert_eq!(biases(&dry, &text), plain(&dry, &text));
        }
    }
}
