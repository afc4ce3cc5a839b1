//! The gRPC service through which routers reach the engine.

use std::sync::{Arc, mpsc};

use futures::{StreamExt, stream::BoxStream};
use tokio::sync::watch;
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status};
use weft_core::{
    blocks::BlockHash,
    model::Tokenizer,
    request::{Generation, ModelLimits},
};
use weft_proto::internal::v1::{RunEvent, RunRequest, worker_server};

use crate::Submission;

/// The model that a worker holds now.
pub(crate) struct Serving {
    pub revision: String,
    pub limits: ModelLimits,
    pub tokenizer: Arc<Tokenizer>,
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

        let generation = Generation::parse(&request, &serving.limits)?;
        let root = BlockHash::root(&serving.revision);
        let (submission, events) =
            Submission::new(generation, root, &serving.tokenizer, serving.limits.vocab_size);
        serving.inbox.send(submission).map_err(|_| Status::unavailable("the worker's engine has stopped"))?;
        let stopped = serving.stopped.clone().cancelled_owned();
        Ok(Response::new(ReceiverStream::new(events).take_until(stopped).boxed()))
    }
}
