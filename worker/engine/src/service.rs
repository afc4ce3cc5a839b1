//! The gRPC service through which routers reach the engine.

use std::sync::{Arc, mpsc};

use futures::{StreamExt, stream::BoxStream};
use tokio::sync::{Semaphore, watch};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status};
use weft_core::{blocks::BlockHash, request::Generation};
use weft_proto::internal::v1::{RunEvent, RunRequest, worker_server};

use crate::{Compiler, Submission};

/// Grammars are compiled one at a time, so that a flood of them takes one core at most from running streams.
static COMPILING: Semaphore = Semaphore::const_new(1);

/// The model that a worker holds now.
pub(crate) struct Serving {
    pub revision: String,
    pub compiler: Compiler,
    pub inbox: mpsc::Sender<Submission>,
    /// Cuts the streams off when the engine is gone, which a stuck engine can't do itself.
    pub stopped: CancellationToken,
}

pub(crate) struct WorkerService {
    pub serving: watch::Receiver<Option<Arc<Serving>>>,
}

#[tonic::async_trait]
impl worker_server::Worker for WorkerService {
    type RunStream = BoxStream<'static, Result<RunEvent, Status>>;

    async fn run(&self, request: Request<RunRequest>) -> Result<Response<Self::RunStream>, Status> {
        let request = request.into_inner();
        let serving = self.serving.borrow().clone().filter(|serving| serving.revision == request.revision);
        let serving = serving.ok_or_else(|| Status::unavailable("the worker does not hold this model"))?;

        let generation = Generation::parse(&request, serving.compiler.model())?;

        let must_compile =
            generation.guidance.as_ref().is_some_and(|guidance| serving.compiler.is_new(guidance));
        let prepare = {
            let serving = serving.clone();
            move || Submission::new(generation, BlockHash::root(&serving.revision), &serving.compiler)
        };
        let (submission, events) = if must_compile {
            // A client that leaves while it waits for its turn costs nothing.
            let turn = COMPILING.acquire().await;
            let compiled = tokio::task::spawn_blocking(move || (prepare(), drop(turn)).0).await;
            compiled.map_err(|_| Status::internal("preparing the request failed"))??
        } else {
            prepare()?
        };
        serving.inbox.send(submission).map_err(|_| Status::unavailable("the worker's engine has stopped"))?;
        let stopped = serving.stopped.clone().cancelled_owned();
        Ok(Response::new(ReceiverStream::new(events).take_until(stopped).boxed()))
    }
}
