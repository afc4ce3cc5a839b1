//! Planning one step: make room for the running sequences, spend the prefill budget, then add the decodes.

use std::{cmp::Reverse, collections::VecDeque};

use weft_core::blocks::BLOCK_TOKENS;

use super::{Scheduler, SequenceId};
use crate::{
    executor::{BlockCopy, CarriedToken, StepPlan},
    jobs::JobId,
};

/// Scoring a prompt needs a row of logits for each token, and a row is as large as the vocabulary.
const MAX_PREFILL_OUTPUTS: usize = 256;

/// Whom a row of logits is for.
#[derive(Clone, Copy, Debug)]
pub struct Output {
    pub job: JobId,
    pub sequence: SequenceId,
    /// The index in the sequence of the token that these logits predict.
    pub predicts: usize,
}

#[derive(Default)]
struct Step {
    plan: StepPlan,
    outputs: Vec<Output>,
    /// Sequences that have a chunk in the plan, and so can't be preempted.
    planned: Vec<SequenceId>,
}

impl Scheduler {
    /// Plans the next step, and counts it as done. The plan is empty if nothing can run.
    pub fn plan(&mut self) -> (StepPlan, Vec<Output>) {
        let mut step = Step::default();
        self.grow_running(&mut step.plan);
        self.plan_prefill(&mut step);
        let prefill_tokens = step.plan.tokens.len();
        for id in self.running.clone() {
            if self.get(id).pending() == 1 && !step.planned.contains(&id) {
                self.plan_chunk(id, 1, &mut step);
            }
        }
        self.totals.prefill_tokens += prefill_tokens as u64;
        self.totals.decode_tokens += (step.plan.tokens.len() - prefill_tokens) as u64;
        (step.plan, step.outputs)
    }

    /// Gives each running sequence blocks for its new tokens, at the cost of those of least standing.
    fn grow_running(&mut self, plan: &mut StepPlan) {
        self.running.sort_by_cached_key(|id| Reverse(self.sequences[id].standing()));
        let mut index = 0;
        while let Some(&id) = self.running.get(index) {
            if self.grow(id, plan).is_some() {
                index += 1;
            } else {
                self.preempt(self.running[self.running.len() - 1]);
            }
        }
    }

    fn grow(&mut self, id: SequenceId, plan: &mut StepPlan) -> Option<()> {
        let (sequence, pool) = self.with_pool(id);
        if sequence.pending() == 0 {
            return Some(());
        }
        // Beams share their parent's unfinished block, and all but the last to write take a copy.
        if let Some(block) = sequence.blocks.get_mut(sequence.computed / BLOCK_TOKENS)
            && pool.holders(*block) > 1
        {
            let copy = BlockCopy { from: *block, to: pool.allocate()? };
            pool.release(&[copy.from]);
            *block = copy.to;
            plan.copies.push(copy);
        }
        while sequence.blocks.len() * BLOCK_TOKENS < sequence.computed + sequence.pending() {
            sequence.blocks.push(pool.allocate()?);
        }
        Some(())
    }

    /// Serves unfinished prompts and the queue in the order in which they are due.
    ///
    /// A sequence is admitted only when its first chunk is planned, after the chunks before it have
    /// published their blocks. That is how requests that arrive together compute their prefix once.
    fn plan_prefill(&mut self, step: &mut Step) {
        let unfinished = self.running.iter().filter(|&&id| self.get(id).pending() > 1);
        let mut unfinished: VecDeque<_> = unfinished.map(|&id| (self.get(id).due(), id)).collect();
        unfinished.make_contiguous().sort();
        let mut may_admit = true;
        while step.plan.tokens.len() < self.limits.prefill_chunk && step.outputs.len() < MAX_PREFILL_OUTPUTS {
            let head =
                self.queue_head().filter(|head| may_admit && unfinished.front().is_none_or(|u| head < u));
            let Some((_, id)) = head.or_else(|| unfinished.pop_front()) else { break };
            if head.is_some() {
                may_admit = self.admit(id, &step.planned);
            }
            let sequence = self.get(id);
            if sequence.blocks.is_empty() {
                continue;
            }
            let until_outputs = sequence.next_output - sequence.computed;
            let length = (sequence.pending())
                .min(self.limits.prefill_chunk - step.plan.tokens.len())
                .min(until_outputs + MAX_PREFILL_OUTPUTS - step.outputs.len());
            self.plan_chunk(id, length, step);
            step.planned.push(id);
        }
    }

    fn queue_head(&self) -> Option<(std::time::Instant, SequenceId)> {
        self.waiting.iter().copied().find(|&(_, id)| !self.get(id).paused && !self.get(id).awaits_token())
    }

    /// Starts a waiting sequence if there is room, or if paused or lower-priority ones can give it.
    fn admit(&mut self, id: SequenceId, planned: &[SequenceId]) -> bool {
        loop {
            let sequence = self.get(id);
            let prefix = sequence.cached_prefix(&self.pool);
            let held_by_others = prefix.iter().filter(|&&block| self.pool.holders(block) > 0).count();
            let needed = sequence.tokens.len().div_ceil(BLOCK_TOKENS) - held_by_others;
            if needed <= self.pool.available() && self.running.len() < self.limits.max_sequences {
                self.waiting.remove(&(sequence.due(), id));
                self.running.push(id);
                self.totals.cached_tokens += (prefix.len() * BLOCK_TOKENS) as u64;
                let (sequence, pool) = self.with_pool(id);
                sequence.take_blocks(prefix, pool);
                return true;
            }
            // A victim that is due earlier would come straight back to the head of the queue.
            let yields = |other: &&SequenceId| {
                let victim = self.get(**other);
                let outranked = victim.priority < sequence.priority && victim.due() > sequence.due();
                (victim.paused || outranked) && !planned.contains(other)
            };
            match self.running.iter().filter(yields).min_by_key(|&&other| self.get(other).standing()) {
                Some(&victim) => self.preempt(victim),
                None => return false,
            }
        }
    }

    fn plan_chunk(&mut self, id: SequenceId, length: usize, step: &mut Step) {
        let (sequence, pool) = self.with_pool(id);
        let (start, end) = (sequence.computed, sequence.computed + length);
        let tokens = if sequence.awaits_token() {
            step.plan.carried.push(CarriedToken { index: step.plan.tokens.len(), row: sequence.latest_row });
            &[0]
        } else {
            &sequence.tokens[start..end]
        };
        let wanted = sequence.next_output..end;
        step.plan.push(tokens, start, &sequence.blocks, wanted.len());
        for position in wanted {
            sequence.latest_row = step.outputs.len();
            step.outputs.push(Output { job: sequence.job, sequence: id, predicts: position + 1 });
        }
        sequence.next_output = sequence.next_output.max(end);
        sequence.computed = end;
        sequence.publish(pool);
    }
}
