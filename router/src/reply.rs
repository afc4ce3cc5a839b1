//! Running a prepared request on a worker, and streaming its choices back.

use std::sync::Arc;

use async_stream::try_stream;
use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use opentelemetry::{
    KeyValue,
    trace::{Span, SpanBuilder},
};
use tonic::Status;
use weft_core::{
    blocks::BlockHash,
    cluster::WorkerId,
    telemetry::{WORKER, spans::count},
};
use weft_proto::{
    internal::v1::{RunEvent, RunRequest},
    v1::{Choice, FinishReason, GenerateResponse, Usage},
};

use crate::{
    Router,
    caller::Caller,
    catalog::{Model, unavailable},
    failover::{Events, Resumable},
    output::{ChoiceWriter, TextRules, spelled},
    request::Prepared,
    routing::{Lease, Prompt},
    telemetry::Tally,
};

/// A reply that a worker has begun. Dropping it cancels the work.
pub struct Reply {
    pub worker: WorkerId,
    /// The first piece has all the prompt's logprobs.
    pub pieces: BoxStream<'static, Result<GenerateResponse, Status>>,
}

/// What one event adds to a reply.
struct Addition {
    choice: Choice,
    generated: usize,
}

/// A choice's failure, for replies that have no finish reason to express it with.
pub fn failure(choice: &Choice) -> Option<Status> {
    match choice.finish_reason() {
        FinishReason::Error => Some(Status::internal(choice.error())),
        FinishReason::Cancelled => {
            Some(Status::unavailable("the server shut down before the reply was complete"))
        }
        _ => None,
    }
}

impl Reply {
    pub async fn whole(self) -> Result<GenerateResponse, Status> {
        let join = async |mut whole: GenerateResponse, piece| {
            whole.append(piece);
            Ok(whole)
        };
        self.pieces.try_fold(GenerateResponse::default(), join).await
    }
}

impl Router {
    /// Returns once the first token is there, so that a refusal comes before the first byte of a stream.
    pub(crate) async fn start(&self, caller: &Caller, request: Prepared) -> Result<Reply, Status> {
        let (id, seed) = (caller.call.id.clone(), request.seed());
        let Prepared { model, run, choices, is_beam_search, rules } = request;
        let busy = |_| Status::resource_exhausted("the router has reached --max-streams; try again");
        let permit = self.streams.clone().try_acquire_many_owned(choices).map_err(busy)?;
        let (prompt, lease) = route(caller, &model, &run)?;
        let (worker, predicted_tokens) = (lease.link.id.clone(), lease.predicted_tokens());

        // Each choice is a stream of its own. The worker's prefix cache makes them share the prompt.
        let (streams, choices_per_stream) = if is_beam_search { (1, choices) } else { (choices, 1) };
        let siblings: Vec<_> = (1..streams).map(|_| lease.sibling()).collect();
        let resumable = |(lease, choice)| {
            let prompt_logprobs = run.prompt_logprobs.filter(|_| choice == 0);
            let run = RunRequest { choice, prompt_logprobs, salt: caller.tenant.salt.clone(), ..run.clone() };
            let (pool, giving_up) = (model.pool.clone(), self.giving_up.clone());
            Resumable { call: caller.call.clone(), run, prompt: prompt.clone(), pool, giving_up }
                .events(lease)
        };
        // The others start after the first has its first token, and so find the prompt cached.
        let mut streams: Vec<_> = [lease].into_iter().chain(siblings).zip(0..).map(resumable).collect();
        let mut first = first_output(&mut streams[0]).await?;

        let scores = std::mem::take(&mut first.prompt_logprobs);
        let mut prompt_logprobs = scores.into_iter().map(|score| spelled(score, &model.tokenizer)).collect();
        let mut usage = Usage {
            prompt_tokens: run.prompt.len() as u32,
            cached_tokens: first.cached_tokens,
            completion_tokens: 0,
        };
        caller.call.note_prompt(usage, predicted_tokens);
        if !first.tokens.is_empty() {
            caller.call.note_first_token();
        }
        let mut first = Some(Ok(first));
        let additions = streams.into_iter().zip(0..).map(|(events, index)| {
            let events = stream::iter(first.take()).chain(events).boxed();
            write_choices(
                events,
                index..index + choices_per_stream,
                rules.clone(),
                Tally::new(caller.call.clone()),
            )
        });
        let name = model.name.clone();
        let pieces = stream::select_all(additions).map_ok(move |Addition { choice, generated }| {
            let _held_until_the_reply_is_dropped = &permit;
            usage.completion_tokens += generated as u32;
            GenerateResponse {
                id: id.clone(),
                model: name.clone(),
                seed,
                choices: vec![choice],
                usage: Some(usage),
                prompt_logprobs: std::mem::take(&mut prompt_logprobs),
            }
        });
        Ok(Reply { worker, pieces: pieces.boxed() })
    }
}

fn route(
    Caller { call, tenant }: &Caller,
    model: &Model,
    run: &RunRequest,
) -> Result<(Prompt, Lease), Status> {
    let mut span = call.trace.start(SpanBuilder::from_name("route"));
    let prompt = Prompt::new(BlockHash::root(&run.revision, &tenant.salt), &run.prompt);
    let lease = model.pool.dispatch(&prompt, &[]).ok_or_else(|| unavailable(&model.name))?;
    let (worker, prompt_tokens) = (&lease.link.id, run.prompt.len());
    tracing::debug!(request = call.id, trace_id = call.trace.trace_id(), worker, prompt_tokens, "dispatched");
    span.set_attributes([
        KeyValue::new(WORKER, worker.clone()),
        count("weft.predicted_tokens", lease.predicted_tokens()),
    ]);
    Ok((prompt, lease))
}

fn worker_lost() -> Status {
    Status::unavailable("the worker stopped before the reply was complete")
}

/// The first event with a token or an ending, carrying the prompt logprobs of all events before it.
async fn first_output(events: &mut Events) -> Result<RunEvent, Status> {
    let mut prompt_logprobs = Vec::new();
    loop {
        let mut event = events.try_next().await?.ok_or_else(worker_lost)?;
        prompt_logprobs.append(&mut event.prompt_logprobs);
        if !event.tokens.is_empty() || event.finish_reason() != FinishReason::Unspecified {
            return Ok(RunEvent { prompt_logprobs, ..event });
        }
    }
}

/// Writes the choices that a stream holds one after another: one, or the beams of a search.
fn write_choices(
    mut events: Events,
    indices: std::ops::Range<u32>,
    rules: Arc<TextRules>,
    mut tally: Tally,
) -> BoxStream<'static, Result<Addition, Status>> {
    Box::pin(try_stream! {
        for index in indices.clone() {
            let mut writer = ChoiceWriter::new(rules.clone(), index);
            loop {
                let event = match events.try_next().await.inspect_err(|status| tally.note_failure(status.code()))? {
                    Some(event) => event,
                    // A search that few tokens are open to may find fewer beams than its width.
                    None if index > indices.start => return,
                    None => Err(worker_lost())?,
                };
                let before = writer.generated();
                let choice = Choice { index, ..writer.write(event) };
                let is_finished = choice.finish_reason() != FinishReason::Unspecified;
                let generated = writer.generated() - before;
                tally.note(&choice, generated);
                yield Addition { choice, generated };
                if is_finished {
                    break;
                }
            }
        }
    })
}
