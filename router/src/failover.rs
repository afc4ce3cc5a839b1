//! A stream that outlives its worker.
//!
//! The router keeps the request, the tokens so far and Mirostat's mu. When a worker is lost or drains,
//! another replays them and goes on, and the reader sees no seam.

use std::{sync::Arc, time::Duration};

use async_stream::try_stream;
use futures::stream::BoxStream;
use tokio_util::sync::CancellationToken;
use tonic::{Code, Status, Streaming};
use weft_core::request::FieldError;
use weft_proto::{
    internal::v1::{RunEvent, RunRequest},
    v1::FinishReason,
};

use crate::routing::{Lease, Link, Pool, Prompt};

/// A request that kills every worker it meets is stopped at this many.
const MAX_WORKERS_LOST: usize = 3;
/// How long a stream waits for a worker when none is left, as while a spare loads the model.
const WORKER_PATIENCE: Duration = Duration::from_secs(60);

pub type Events = BoxStream<'static, Result<RunEvent, Status>>;

pub struct Resumable {
    pub request_id: String,
    /// What a worker needs to go on from here.
    pub run: RunRequest,
    pub prompt: Prompt,
    pub pool: Arc<Pool>,
    pub giving_up: CancellationToken,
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
                let (mut stream, mut is_decoding) = (None, false);
                // Beams can't be resumed, so they are held until all have come, and else searched again.
                let mut beams = Vec::new();
                let status = loop {
                    match self.next_turn(&lease.link, &mut stream).await {
                        Turn::Event(event) if event.score.is_some() && is_beam_search => beams.push(event),
                        Turn::Event(event) => {
                            if !event.tokens.is_empty() && !std::mem::replace(&mut is_decoding, true) {
                                lease.begin_decoding();
                            }
                            let is_last = event.finish_reason() != FinishReason::Unspecified;
                            self.record(&event);
                            yield event;
                            if is_last {
                                return;
                            }
                        }
                        Turn::Complete if !beams.is_empty() => {
                            for beam in beams {
                                yield beam;
                            }
                            return;
                        }
                        Turn::Complete => break Status::unavailable("the stream ended early"),
                        Turn::Lost(status) => break status,
                        Turn::Moved(other) => (lease, stream, is_decoding, beams) = (other, None, false, Vec::new()),
                        Turn::GivenUp => {
                            yield RunEvent { finish_reason: FinishReason::Cancelled.into(), ..RunEvent::default() };
                            return;
                        }
                    }
                };
                avoided.push(lease.link.clone());
                drop(lease);
                lease = self.recover(status, &avoided, &mut lost).await?;
            }
        })
    }

    async fn next_turn(&self, link: &Link, stream: &mut Option<Streaming<RunEvent>>) -> Turn {
        let next_event = async {
            if stream.is_none() {
                *stream = Some(link.client.clone().run(self.run.clone()).await?.into_inner());
            }
            stream.as_mut().expect("it was just opened").message().await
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
        match status.code() {
            Code::InvalidArgument | Code::ResourceExhausted => return Err(refusal(&status)),
            // The worker had unloaded the model before the request arrived, so the request did it no harm.
            Code::FailedPrecondition => {}
            _ => *lost += 1,
        }
        let worker = avoided.last().map(|link| link.id.as_str());
        tracing::warn!(
            request = self.request_id,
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
    let mut refusal = Status::new(status.code(), status.message());
    if let Some(field) = status.metadata().get_bin(FieldError::METADATA_KEY) {
        refusal.metadata_mut().insert_bin(FieldError::METADATA_KEY, field.clone());
    }
    refusal
}
