//! The gRPC service through which routers reach the engine.

use std::sync::{Arc, mpsc};

use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use opentelemetry::KeyValue;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tonic::{Request, Response, Status};
use weft_core::{blocks::BlockHash, cluster::Incarnation, request::Generation, telemetry::spans::Parent};
use weft_proto::internal::v1::{CacheEvent, RunEvent, RunRequest, WatchRequest, worker_server};

use crate::{
    CacheFeed, Compiler, Submission,
    telemetry::{Compilation, Stages},
    thread::Pulse,
};

/// Grammars are compiled one at a time, so that a flood of them takes one core at most from running streams.
static COMPILING: Semaphore = Semaphore::const_new(1);

/// The model that a worker holds now.
pub(crate) struct Serving {
    pub revision: String,
    pub compiler: Compiler,
    pub inbox: mpsc::Sender<Submission>,
    pub feed: CacheFeed,
    pub pulse: Arc<Mutex<Pulse>>,
    /// The model and the worker, for metrics.
    pub labels: [KeyValue; 2],
    pub open_streams: TaskTracker,
    /// Ends the routers' watches, which tells them to move their streams elsewhere.
    pub draining: CancellationToken,
    /// Cuts the streams off when the engine is gone, which a stuck engine can't do itself.
    pub stopped: CancellationToken,
}

pub(crate) struct WorkerService {
    pub incarnation: Incarnation,
    pub serving: watch::Receiver<Option<Arc<Serving>>>,
}

impl WorkerService {
    fn serving(&self, revision: &str) -> Result<Arc<Serving>, Status> {
        let serving = self.serving.borrow().clone().filter(|serving| serving.revision == revision);
        serving.ok_or_else(|| Status::failed_precondition("the worker does not hold this model"))
    }
}

#[tonic::async_trait]
impl worker_server::Worker for WorkerService {
    type RunStream = BoxStream<'static, Result<RunEvent, Status>>;
    type WatchStream = BoxStream<'static, Result<CacheEvent, Status>>;

    async fn run(&self, request: Request<RunRequest>) -> Result<Response<Self::RunStream>, Status> {
        let (headers, _, request) = request.into_parts();
        let trace = Parent::from_headers(&headers.into_headers());
        let serving = self.serving(&request.revision)?;
        let open = serving.open_streams.token();
        let generation = Generation::parse(&request, serving.compiler.model())?;
        let must_compile =
            generation.guidance.as_ref().is_some_and(|guidance| serving.compiler.is_new(guidance));
        let prepare = {
            let serving = serving.clone();
            move || {
                Submission::new(
                    generation,
                    BlockHash::root(&serving.revision, &request.salt),
                    &serving.compiler,
                )
            }
        };
        let (submission, events) = if must_compile {
            let _compilation = Compilation::begin(&trace, &serving.labels);
            // A client that leaves while it waits for its turn costs nothing.
            let turn = COMPILING.acquire().await;
            let compiled = tokio::task::spawn_blocking(move || (prepare(), drop(turn)).0).await;
            compiled.map_err(|_| Status::internal("preparing the request failed"))??
        } else {
            prepare()?
        };
        let mut stages = Stages::begin(trace, serving.labels.clone(), submission.timeline());
        serving.inbox.send(submission).map_err(|_| stopped())?;

        // A stream that is cut off ends in an error, so that a router can tell it from one that is complete.
        let is_stopped = serving.stopped.clone();
        let events = ReceiverStream::new(events).take_until(is_stopped.clone().cancelled_owned());
        let farewell =
            stream::once(async move { (is_stopped.is_cancelled().then(|| Err(stopped())), drop(open)).0 });
        let events = events.chain(farewell.filter_map(std::future::ready));
        Ok(Response::new(events.inspect(move |event| stages.note(event)).boxed()))
    }

    async fn watch(&self, request: Request<WatchRequest>) -> Result<Response<Self::WatchStream>, Status> {
        let WatchRequest { revision, incarnation } = request.into_inner();
        let serving = self.serving(&revision)?;
        if incarnation != self.incarnation || serving.draining.is_cancelled() {
            return Err(Status::failed_precondition(
                "the worker is draining, or another process has its address",
            ));
        }
        // Only a drain ends the watch cleanly. Routers move streams off a draining worker without counting it
        // as lost, so a crash that looked like one would let a request go on to kill every worker.
        let draining = serving.draining.clone();
        let events = (serving.feed.subscribe().map(Ok))
            .take_until(draining.clone().cancelled_owned())
            .take_until(serving.stopped.clone().cancelled_owned());
        let farewell = stream::once(async move { (!draining.is_cancelled()).then(|| Err(stopped())) });
        Ok(Response::new(events.chain(farewell.filter_map(std::future::ready)).boxed()))
    }
}

fn stopped() -> Status {
    Status::unavailable("the worker's engine has stopped")
}
