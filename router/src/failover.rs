//! A stream that outlives its worker.
//!
//! The router keeps the request, the tokens so far and Mirostat's mu. When a worker is lost or drains,
//! another replays them and goes on, and the reader sees no seam.

use std::{sync::Arc, time::Duration};

use async_stream::try_stream;
use futures::stream::BoxStream;
use opentelemetry::{
    KeyValue,
    global::BoxedSpan,
    trace::{SpanBuilder, SpanKind},
};
use tokio_util::sync::CancellationToken;
use tonic::{Code, Request, Status, Streaming, metadata::MetadataMap};
use weft_core::{
    request::FieldError,
    telemetry::{
        WORKER, error_type,
        spans::{Parent, mark_failed},
    },
};
use weft_proto::{
    internal::v1::{RunEvent, RunRequest},
    v1::FinishReason,
};

use crate::{
    routing::{Lease, Link, Pool, Prompt},
    telemetry::{Call, Handover},
};

/// A request that kills every worker it meets is stopped at this many.
const MAX_WORKERS_LOST: usize = 3;
/// How long a stream waits for a worker when none is left, as while a spare loads the model.
const WORKER_PATIENCE: Duration = Duration::from_secs(60);

pub type Events = BoxStream<'static, Result<RunEvent, Status>>;

pub struct Resumable {
    pub call: Arc<Call>,
    /// What a worker needs to go on from here.
    pub run: RunRequest,
    pub prompt: Prompt,
    pub pool: Arc<Pool>,
    pub giving_up: CancellationToken,
}

/// One worker's part of a stream.
struct Attempt {
    events: Option<Streaming<RunEvent>>,
    is_decoding: bool,
    /// Beams can't be resumed, so they are held until all have come, and else searched again.
    beams: Vec<RunEvent>,
    span: BoxedSpan,
}

/// Why a worker's part of a stream ended.
enum Turn {
    Event(RunEvent),
    Complete,
    /// The worker drains, and this one takes over.
    Moved(Lease),
    Lost(Status),
    GivenUp,
}

impl Resumable {
    pub fn events(mut self, mut lease: Lease) -> Events {
        let is_beam_search = self.run.sampling.as_ref().is_some_and(|sampling| sampling.use_beam_search);
        Box::pin(try_stream! {
            let (mut avoided, mut lost) = (Vec::new(), 0);
            loop {
                let mut attempt = self.attempt(&lease);
                let status = loop {
                    match self.next_turn(&lease.link, &mut attempt).await {
                        Turn::Event(event) if event.score.is_some() && is_beam_search => attempt.beams.push(event),
                        Turn::Event(event) => {
                            if !event.tokens.is_empty() && !std::mem::replace(&mut attempt.is_decoding, true) {
                                lease.begin_decoding();
                            }
                            let is_last = event.finish_reason() != FinishReason::Unspecified;
                            self.record(&event);
                            yield event;
                            if is_last {
                                return;
                            }
                        }
                        Turn::Complete if !attempt.beams.is_empty() => {
                            for beam in attempt.beams.drain(..) {
                                yield beam;
                            }
                            return;
                        }
                        Turn::Complete => break Status::unavailable("the stream ended early"),
                        Turn::Lost(status) => break status,
                        Turn::Moved(other) => {
                            drop((attempt, self.call.begin_failover(Handover::Drained, self.run.generated.len())));
                            (attempt, lease) = (self.attempt(&other), other);
                        }
                        Turn::GivenUp => {
                            yield RunEvent { finish_reason: FinishReason::Cancelled.into(), ..RunEvent::default() };
                            return;
                        }
                    }
                };
                mark_failed(&mut attempt.span, error_type(status.code()));
                avoided.push(lease.link.clone());
                drop((attempt, lease));
                lease = self.recover(status, &avoided, &mut lost).await?;
            }
        })
    }

    fn attempt(&self, lease: &Lease) -> Attempt {
        let span = SpanBuilder::from_name("attempt").with_kind(SpanKind::Client);
        let span =
            self.call.trace.start(span.with_attributes([KeyValue::new(WORKER, lease.link.id.clone())]));
        Attempt { events: None, is_decoding: false, beams: Vec::new(), span }
    }

    async fn next_turn(&self, link: &Link, attempt: &mut Attempt) -> Turn {
        let next_event = async {
            if attempt.events.is_none() {
                let headers = MetadataMap::from_headers(Parent::of(&attempt.span).to_headers());
                let request = Request::from_parts(headers, Default::default(), self.run.clone());
                attempt.events = Some(link.client.clone().run(request).await?.into_inner());
            }
            attempt.events.as_mut().expect("it was just opened").message().await
        };
        // While no other worker can take the stream, a draining one goes on with it.
        let successor = async {
            link.draining.cancelled().await;
            self.pool.dispatch_eventually(&self.prompt, &[]).await
        };
        tokio::select! {
            biased;
            () = self.giving_up.cancelled() => Turn::GivenUp,
            lease = successor => Turn::Moved(lease),
            event = next_event => match event {
                Ok(Some(event)) => Turn::Event(event),
                Ok(None) => Turn::Complete,
                Err(status) => Turn::Lost(status),
            },
        }
    }

    fn record(&mut self, event: &RunEvent) {
        self.run.generated.extend(&event.tokens);
        self.run.first_scored += event.prompt_logprobs.len() as u32;
        self.run.mirostat_mu = event.mirostat_mu.or(self.run.mirostat_mu);
    }

    /// The worker to go on with after a failure, or the error for the caller.
    async fn recover(
        &self,
        status: Status,
        avoided: &[Arc<Link>],
        lost: &mut usize,
    ) -> Result<Lease, Status> {
        let handover = match status.code() {
            Code::InvalidArgument | Code::ResourceExhausted => return Err(refusal(&status)),
            // The worker had unloaded the model before the request arrived, so the request did it no harm.
            Code::FailedPrecondition => Handover::Drained,
            _ => {
                *lost += 1;
                Handover::Lost
            }
        };
        let _until_another_is_found = self.call.begin_failover(handover, self.run.generated.len());
        let worker = avoided.last().map(|link| link.id.as_str());
        tracing::warn!(
            request = self.call.id,
            trace_id = self.call.trace.trace_id(),
            worker,
            tokens = self.run.generated.len(),
            "lost a stream: {}",
            status.message()
        );
        if *lost >= MAX_WORKERS_LOST {
            return Err(Status::aborted(format!(
                "{MAX_WORKERS_LOST} workers failed during this request, so it is given up"
            )));
        }
        let waiting =
            self.giving_up.run_until_cancelled(self.pool.dispatch_eventually(&self.prompt, avoided));
        let lease = tokio::time::timeout(WORKER_PATIENCE, waiting).await.ok().flatten();
        lease.ok_or_else(|| {
            Status::unavailable("the worker stopped before the reply was complete, and no other took over")
        })
    }
}

/// A worker's refusal, without the headers of its connection.
fn refusal(status: &Status) -> Status {
    FieldError::restated(status, FieldError::field_of(status).as_deref())
}
