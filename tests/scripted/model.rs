//! A model that recites: it tries to write whatever stands between « and » in its prompt.
//!
//! Once a mask has pushed it off that script, it tries to close what is open. Tests make it stubborn in
//! other ways with `logit_bias`.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use anyhow::{Result, ensure};
use tch::Tensor;
use tokio::sync::Mutex;
use weft_compute::{
    Dtype,
    ops::{
        Ops,
        cpu::{Cpu, InstructionSet},
    },
};
use weft_core::blocks::Pool;
use weft_core::{TokenId, blocks::BLOCK_TOKENS, model::Tokenizer};
use weft_engine::executor::{Executor, SampleRow, Samples, StepPlan};

/// Scripts with an effect of their own.
pub const BROKEN: &str = "(not a number)";
pub const SLOW: TokenId = 1;
pub const POISON: TokenId = 4;
/// A step that begins with this token waits for the gate.
pub const HELD: TokenId = 5;

pub const CACHE_BLOCKS: usize = 1 << 16;

const ON_SCRIPT: f32 = 30.0;
const CLOSERS: [&str; 5] = ["}", "]", "\"", "0", "e"];

pub struct Reciter {
    tokenizer: Tokenizer,
    by_spelling: HashMap<Vec<u8>, TokenId>,
    eos: TokenId,
    ops: Cpu,
    overlaps: bool,
    cache: Vec<TokenId>,
    logits: Vec<f32>,
    chosen: Vec<TokenId>,
    computed: Arc<AtomicUsize>,
    fail_at: Arc<AtomicUsize>,
    gate: Arc<Mutex<()>>,
}

impl Reciter {
    pub fn new(
        tokenizer: Tokenizer,
        eos: TokenId,
        overlaps: bool,
        (computed, fail_at): (Arc<AtomicUsize>, Arc<AtomicUsize>),
        gate: Arc<Mutex<()>>,
    ) -> Self {
        let tokens = 0..tokenizer.pieces().len() as TokenId;
        let by_spelling = tokens.map(|token| (tokenizer.spelling(token).to_vec(), token)).collect();
        let ops = Cpu::new(InstructionSet::available()[0], Dtype::F32, 1);
        let (cache, logits, chosen) = (vec![0; CACHE_BLOCKS * BLOCK_TOKENS], Vec::new(), Vec::new());
        Self { tokenizer, by_spelling, eos, ops, overlaps, cache, logits, chosen, computed, fail_at, gate }
    }

    fn predict(&self, context: &[u8]) -> Vec<f32> {
        let mut logits = vec![0.0; self.tokenizer.pieces().len()];
        logits[self.eos as usize] = 10.0;
        for (closer, rank) in CLOSERS.iter().zip(1..) {
            logits[self.by_spelling[closer.as_bytes()] as usize] = 10.0 - rank as f32;
        }
        let Some((script, written)) = after(context, "«").and_then(|rest| Some((rest, after(rest, "»")?)))
        else {
            return logits;
        };
        let script = &script[..script.len() - written.len() - "»".len()];
        if script == BROKEN.as_bytes() {
            logits[0] = f32::NAN;
        }
        // Longer tokens are preferred, but any that keeps to the script will do.
        let rest = script.strip_prefix(after(written, "assistant").unwrap_or(written)).unwrap_or_default();
        for length in 1..=rest.len().min(40) {
            if let Some(&token) = self.by_spelling.get(&rest[..length]) {
                logits[token as usize] = ON_SCRIPT + length as f32;
            }
        }
        logits
    }
}

fn after<'a>(text: &'a [u8], marker: &str) -> Option<&'a [u8]> {
    Some(&text[text.windows(marker.len()).position(|window| window == marker.as_bytes())? + marker.len()..])
}

impl Executor for Reciter {
    fn forward(&mut self, plan: &StepPlan) -> Result<()> {
        let before = self.computed.fetch_add(plan.tokens.len(), Ordering::Relaxed);
        ensure!(
            !(before..before + plan.tokens.len()).contains(&self.fail_at.load(Ordering::Relaxed)),
            "failing as told"
        );
        ensure!(!plan.tokens.starts_with(&[POISON; 2]), "poisoned");
        if plan.tokens.starts_with(&[HELD]) {
            drop(self.gate.blocking_lock());
        }
        if plan.tokens.contains(&SLOW) {
            std::thread::sleep(Duration::from_millis(20));
        }
        let mut tokens = plan.tokens.clone();
        plan.carried.iter().for_each(|carried| tokens[carried.index] = self.chosen[carried.row]);
        for copy in &plan.copies[0] {
            let [from, to] = [copy.from, copy.to].map(|block| block as usize * BLOCK_TOKENS);
            self.cache.copy_within(from..from + BLOCK_TOKENS, to);
        }
        plan.slots(Pool::Full).zip(tokens).for_each(|(slot, token)| self.cache[slot] = token);
        self.logits.clear();
        for chunk in &plan.chunks {
            for output in plan.outputs.iter().filter(|output| chunk.tokens.contains(output)) {
                let slots =
                    plan.slots_of(chunk, Pool::Full, 0..chunk.position + output - chunk.tokens.start + 1);
                let context: Vec<_> =
                    slots.flat_map(|slot| self.tokenizer.spelling(self.cache[slot])).copied().collect();
                self.logits.extend(self.predict(&context));
            }
        }
        Ok(())
    }

    fn sample(&mut self, rows: &[SampleRow]) -> Result<Samples> {
        let logits = self.ops.rows(&Tensor::from_slice(&self.logits).view([rows.len() as i64, -1]));
        let samples = self.ops.sample(&logits, rows)?.wait()?;
        self.chosen = samples.iter().map(|sample| sample.as_ref().map_or(0, |sample| sample.token)).collect();
        Ok(if self.overlaps { Samples::Pending(Box::new(|| Ok(samples))) } else { Samples::Ready(samples) })
    }
}
