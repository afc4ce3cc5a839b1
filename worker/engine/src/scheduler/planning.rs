//! Planning one step: make room for the running sequences, spend the prefill budget, then add the decodes.

use std::{cmp::Reverse, collections::VecDeque};

use weft_core::{TokenId, blocks::BLOCK_TOKENS};

use super::{Scheduler, SequenceId};
use crate::{
    executor::{CarriedToken, StepPlan},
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
    /// The draft token that they follow, if they are a guess's.
    pub after_draft: Option<TokenId>,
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
        step.plan.window = self.limits.cache.window;
        self.grow_running(&mut step.plan);
        self.plan_prefill(&mut step);
        let prefill_tokens = step.plan.tokens.len();
        let decodes =
            self.running.iter().filter(|&id| self.get(*id).pending() == 1 && !step.planned.contains(id));
        // Beams fork without being admitted, so more may run than a step has room for. They then take turns.
        let decodes: Vec<_> = decodes.copied().take(self.limits.max_sequences).collect();
        let mut room = self.limits.cheap_tokens.saturating_sub(prefill_tokens + decodes.len());
        for &id in &decodes {
            let (sequence, pools) = self.with_pools(id);
            sequence.fit_draft(room, pools);
            room -= sequence.draft.len();
            self.plan_chunk(id, 1, &mut step);
        }
        let drafted = step.plan.tokens.len() - prefill_tokens - decodes.len();
        self.has_drafted = drafted > 0;
        self.totals.drafted_tokens += drafted as u64;
        self.totals.prefill_tokens += prefill_tokens as u64;
        self.totals.decode_tokens += decodes.len() as u64;
        (step.plan, step.outputs)
    }

    /// Gives each running sequence blocks for its new tokens, at the cost of those of least standing.
    fn grow_running(&mut self, plan: &mut StepPlan) {
        self.running.sort_by_cached_key(|id| Reverse(self.sequences[id].standing()));
        let mut index = 0;
        while let Some(&id) = self.running.get(index) {
            let chunk = self.limits.prefill_chunk;
            let (sequence, pools) = self.with_pools(id);
            if sequence.grow(pools, chunk, &mut plan.copies).is_some() {
                index += 1;
            } else {
                self.preempt(self.running[self.running.len() - 1]);
            }
        }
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
            if sequence.tables.is_empty() {
                continue;
            }
            let until_outputs = sequence.next_output - sequence.computed;
            let length = (sequence.pending())
                .min(self.limits.prefill_chunk - step.plan.tokens.len())
                .min(until_outputs + MAX_PREFILL_OUTPUTS - step.outputs.len());
            self.get_mut(id).draft.clear();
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
            let (prefix, chunk) = (sequence.cached_prefix(&self.pools), self.limits.prefill_chunk);
            if sequence.fits(&prefix, &self.pools, chunk) && self.running.len() < self.limits.max_sequences {
                self.waiting.remove(&(sequence.due(), id));
                self.running.push(id);
                self.totals.cached_tokens += (prefix[0].blocks.len() * BLOCK_TOKENS) as u64;
                let (sequence, pools) = self.with_pools(id);
                sequence.take_blocks(prefix, pools, chunk);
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
        let (sequence, pools) = self.with_pools(id);
        let (start, end) = (sequence.computed, sequence.computed + length);
        let tokens = if sequence.awaits_token() {
            step.plan.carried.push(CarriedToken { index: step.plan.tokens.len(), row: sequence.latest_row });
            &[0]
        } else {
            &sequence.tokens[start..end]
        };
        let wanted = sequence.next_output..end;
        step.plan.push(
            &[tokens, &sequence.draft].concat(),
            start,
            &sequence.tables[0].blocks,
            wanted.len() + sequence.draft.len(),
        );
        if let Some(windowed) = sequence.tables.get(1) {
            step.plan.push_windowed(&windowed.blocks);
        }
        let guesses = sequence.draft.drain(..).map(Some).zip(end..);
        for (after_draft, position) in wanted.map(|position| (None, position)).chain(guesses) {
            sequence.latest_row = step.outputs.len();
            step.outputs.push(Output {
                job: sequence.job,
                sequence: id,
                predicts: position + 1,
                after_draft,
            });
        }
        sequence.next_output = sequence.next_output.max(end);
        sequence.computed = end;
        sequence.publish(pools);
    }
}
