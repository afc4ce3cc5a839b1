//! Running a prepared request on a worker, and streaming its choices back.

use std::sync::Arc;

use async_stream::try_stream;
use futures::{
    StreamExt, TryStreamExt,
    future::try_join_all,
    stream::{self, BoxStream},
};
use tokio_util::sync::CancellationToken;
use tonic::{Code, Status};
use weft_core::{cluster::WorkerId, request::FieldError};
use weft_proto::{
    internal::v1::{RunEvent, RunRequest},
    v1::{Choice, FinishReason, GenerateResponse, Usage},
};

use crate::{
    Router,
    output::{ChoiceWriter, TextRules, spelled},
    request::Prepared,
    routing::Lease,
};

type Events = BoxStream<'static, Result<RunEvent, Status>>;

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

pub fn new_request_id() -> String {
    format!("{:032x}", rand::random::<u128>())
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
    pub(crate) async fn start(&self, id: String, request: Prepared) -> Result<Reply, Status> {
        let seed = request.seed();
        let Prepared { model, run, choices, is_beam_search, rules } = request;
        let hashes: Vec<_> = model.root.chain(&run.prompt).collect();
        let lease = model.pool.dispatch(&hashes, run.prompt.len()).ok_or_else(|| model.unavailable())?;
        tracing::debug!(
            request = id,
            worker = lease.worker.id,
            prompt_tokens = run.prompt.len(),
            "dispatched"
        );

        // Each choice is a stream of its own. The worker's prefix cache makes them share the prompt.
        let (streams, choices_per_stream) = if is_beam_search { (1, choices) } else { (choices, 1) };
        let runs = (0..streams).map(|choice| {
            let prompt_logprobs = run.prompt_logprobs.filter(|_| choice == 0);
            open(
                RunRequest { choice, prompt_logprobs, ..run.clone() },
                lease.decoding(),
                self.giving_up.clone(),
            )
        });
        let mut streams = try_join_all(runs).await?;
        let mut first = first_output(&mut streams[0]).await?;

        let scores = std::mem::take(&mut first.prompt_logprobs);
        let mut prompt_logprobs = scores.into_iter().map(|score| spelled(score, &model.tokenizer)).collect();
        let mut usage = Usage {
            prompt_tokens: run.prompt.len() as u32,
            cached_tokens: first.cached_tokens,
            completion_tokens: 0,
        };
        let mut first = Some(Ok(first));
        let additions = streams.into_iter().zip(0..).map(|(events, index)| {
            let events = stream::iter(first.take()).chain(events).boxed();
            write_choices(events, index..index + choices_per_stream, rules.clone())
        });
        let name = model.name.clone();
        let pieces = stream::select_all(additions).map_ok(move |Addition { choice, generated }| {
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
        Ok(Reply { worker: lease.worker.id.clone(), pieces: pieces.boxed() })
    }
}

/// Opens one stream on a worker. It holds its lease until it is dropped.
async fn open(run: RunRequest, lease: Lease, giving_up: CancellationToken) -> Result<Events, Status> {
    let events =
        lease.worker.client.clone().run(run).await.map_err(|status| blame(&lease, status))?.into_inner();
    let events =
        events.map_err(move |status| blame(&lease, status)).take_until(giving_up.clone().cancelled_owned());
    let cancelled = RunEvent { finish_reason: FinishReason::Cancelled.into(), ..RunEvent::default() };
    let farewell = stream::once(async move { giving_up.is_cancelled().then_some(Ok(cancelled)) });
    Ok(events.chain(farewell.filter_map(std::future::ready)).boxed())
}

/// A worker's refusals reach the caller as they are. Anything else means that the worker is gone.
fn blame(lease: &Lease, status: Status) -> Status {
    if matches!(status.code(), Code::InvalidArgument | Code::ResourceExhausted) {
        let mut refusal = Status::new(status.code(), status.message());
        if let Some(field) = status.metadata().get_bin(FieldError::METADATA_KEY) {
            refusal.metadata_mut().insert_bin(FieldError::METADATA_KEY, field.clone());
        }
        return refusal;
    }
    tracing::warn!(worker = lease.worker.id, %status, "lost a stream");
    worker_lost()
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
) -> BoxStream<'static, Result<Addition, Status>> {
    Box::pin(try_stream! {
        for index in indices.clone() {
            let mut writer = ChoiceWriter::new(rules.clone(), index);
            loop {
                let event = match events.try_next().await? {
                    Some(event) => event,
                    // A search that few tokens are open to may find fewer beams than its width.
                    None if index > indices.start => return,
                    None => Err(worker_lost())?,
                };
                let before = writer.generated();
                let choice = Choice { index, ..writer.write(event) };
                let is_finished = choice.finish_reason() != FinishReason::Unspecified;
                yield Addition { choice, generated: writer.generated() - before };
                if is_finished {
                    break;
                }
            }
        }
    })
}
