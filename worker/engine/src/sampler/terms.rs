//! Bias and the three penalties, kept up to date token by token.

use rustc_hash::FxHashMap;
use weft_core::{
    TokenId,
    request::{Penalties, Sampling},
};

use crate::executor::Term;

#[derive(Clone)]
pub struct TermTable {
    penalties: Penalties,
    terms: Vec<Term>,
    entries: FxHashMap<TokenId, Entry>,
}

#[derive(Clone, Copy)]
struct Entry {
    term: usize,
    times_generated: u32,
}

impl TermTable {
    pub fn new(sampling: &Sampling, prompt: &[TokenId]) -> Self {
        let penalties = sampling.penalties;
        let mut table = Self { penalties, terms: Vec::new(), entries: FxHashMap::default() };
        for &(token, bias) in &sampling.bias {
            table.entry(token).1.bias = bias;
        }
        if penalties.repetition != 1.0 {
            for &token in prompt {
                table.entry(token).1.repetition = penalties.repetition;
            }
        }
        table
    }

    pub fn count_output(&mut self, token: TokenId) {
        let Penalties { repetition, presence, frequency } = self.penalties;
        if (repetition, presence, frequency) == (1.0, 0.0, 0.0) {
            return;
        }
        let (entry, term) = self.entry(token);
        entry.times_generated += 1;
        term.repetition = repetition;
        term.penalty = presence + frequency * entry.times_generated as f32;
    }

    /// The terms, with biases added that hold for one step only.
    pub fn with_biases(&self, biases: FxHashMap<TokenId, f32>) -> Vec<Term> {
        let mut terms = self.terms.clone();
        for (token, bias) in biases {
            match self.entries.get(&token) {
                Some(entry) => terms[entry.term].bias += bias,
                None => terms.push(Term { bias, ..Term::neutral(token) }),
            }
        }
        terms
    }

    fn entry(&mut self, token: TokenId) -> (&mut Entry, &mut Term) {
        let entry = self.entries.entry(token).or_insert_with(|| {
            self.terms.push(Term::neutral(token));
            Entry { term: self.terms.len() - 1, times_generated: 0 }
        });
        let term = &mut self.terms[entry.term];
        (entry, term)
    }
}
