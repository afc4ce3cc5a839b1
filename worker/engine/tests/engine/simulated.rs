//! A model whose every token depends on all that it reads back from the cache, so that a wrong, stale
//! or shared block shows in the output.

use std::{
    cell::Cell,
    collections::HashMap,
    hash::{DefaultHasher, Hash, Hasher},
    rc::Rc,
};

use anyhow::Result;
use weft_core::{
    TokenId,
    blocks::{BLOCK_TOKENS, Pool},
};
use weft_engine::{
    CacheSize,
    executor::{Executor, Filter, Pick, Ranked, Sample, SampleRow, Samples, StepPlan},
};

pub const VOCAB_SIZE: u32 = 48;

pub struct Simulated {
    /// Whether samples stay pending, as a GPU's do.
    overlaps: bool,
    size: CacheSize,
    /// For each slot, a hash of the sequence up to it.
    cache: HashMap<usize, u64>,
    /// The same for the windowed pool.
    windowed: HashMap<usize, u64>,
    logits: Vec<u64>,
    chosen: Vec<TokenId>,
    pub computed: Rc<Cell<usize>>,
    /// In any one step.
    pub most_chunks: Rc<Cell<usize>>,
}

impl Simulated {
    pub fn new(size: CacheSize, overlaps: bool) -> Self {
        let (cache, windowed, logits, chosen, computed, most_chunks) = Default::default();
        Self { overlaps, size, cache, windowed, logits, chosen, computed, most_chunks }
    }

    /// Writes the windowed pool as the full one was written. Then every chunk must see the same in both.
    fn check_windows(&mut self, plan: &StepPlan) {
        for (full, windowed) in plan.slots(Pool::Full).zip(plan.slots(Pool::Windowed)) {
            assert!(windowed < self.size.windowed_blocks * BLOCK_TOKENS);
            self.windowed.insert(windowed, self.cache[&full]);
        }
        for chunk in &plan.chunks {
            let seen = |pool| plan.slots_of(chunk, pool, chunk.visible(plan.window));
            assert!(
                seen(Pool::Full)
                    .zip(seen(Pool::Windowed))
                    .all(|(full, own)| self.cache[&full] == self.windowed[&own])
            );
        }
    }
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

impl Executor for Simulated {
    fn forward(&mut self, plan: &StepPlan) -> Result<()> {
        self.computed.set(self.computed.get() + plan.tokens.len());
        self.most_chunks.set(self.most_chunks.get().max(plan.chunks.len()));
        let mut tokens = plan.tokens.clone();
        plan.carried.iter().for_each(|carried| tokens[carried.index] = self.chosen[carried.row]);
        for (cache, copies) in [&mut self.cache, &mut self.windowed].into_iter().zip(&plan.copies) {
            for (copy, offset) in
                copies.iter().flat_map(|copy| (0..BLOCK_TOKENS).map(move |offset| (copy, offset)))
            {
                let [from, to] = [copy.from, copy.to].map(|block| block as usize * BLOCK_TOKENS + offset);
                cache.insert(to, cache.get(&from).copied().unwrap_or(0));
            }
        }
        let mut states = Vec::new();
        for chunk in &plan.chunks {
            let mut state = plan
                .slots_of(chunk, Pool::Full, 0..chunk.position)
                .fold(0, |state, slot| hash((state, self.cache[&slot])));
            for (slot, token) in
                plan.slots_of(chunk, Pool::Full, chunk.positions()).zip(&tokens[chunk.tokens.clone()])
            {
                assert!(slot < self.size.blocks * BLOCK_TOKENS);
                self.cache.insert(slot, hash((state, token)));
                state = hash((state, self.cache[&slot]));
                states.push(state);
            }
        }
        if self.size.window.is_some() {
            self.check_windows(plan);
        }
        self.logits = plan.outputs.iter().map(|&index| states[index]).collect();
        Ok(())
    }

    fn sample(&mut self, rows: &[SampleRow]) -> Result<Samples> {
        assert_eq!(rows.len(), self.logits.len());
        let samples: Vec<_> = rows.iter().zip(&self.logits).map(|(row, &state)| sample(row, state)).collect();
        self.chosen = samples.iter().map(|sample| sample.token).collect();
        let samples = samples.into_iter().map(Ok).collect();
        Ok(if self.overlaps { Samples::Pending(Box::new(|| Ok(samples))) } else { Samples::Ready(samples) })
    }
}

fn sample(row: &SampleRow, state: u64) -> Sample {
    let logprob = |token: TokenId| -((hash((state, token)) % 10_000) as f32) / 1000.0;
    let noise = match row.pick {
        Pick::Draw(draw) => Some((
            draw.noise_key,
            if let Filter::Mirostat { mu, .. } = draw.filter { mu.to_bits() } else { 0 },
        )),
        _ => None,
    };
    let score = |token: TokenId| {
        let term = row.terms.iter().find(|term| term.token == token);
        let jitter = noise.map_or(0.0, |noise| (hash((noise, token)) % 1000) as f32 / 300.0);
        term.map_or(logprob(token), |term| term.apply(logprob(token))) + jitter
    };
    let mut ranked: Vec<_> = (0..VOCAB_SIZE).map(|token| (score(token), token)).collect();
    ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
    let token = if let Pick::Given(token) = row.pick { token } else { ranked[0].1 };
    let count = if let Pick::Candidates(count) = row.pick { count } else { 0 };
    let candidates =
        ranked.iter().take(count).map(|&(_, token)| Ranked { token, logprob: logprob(token) }).collect();
    Sample { token, logprob: logprob(token), surprise: -logprob(token), top: Vec::new(), candidates }
}
