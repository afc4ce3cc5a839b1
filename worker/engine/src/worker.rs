//! A worker's life: it registers, loads what the controller assigns, and serves it.

use std::sync::Arc;

use anyhow::{Context, Result};
use tokio::{net::TcpListener, sync::watch};
use tokio_util::sync::CancellationToken;
use weft_core::{
    cluster::{Assignment, Registration, Store, WorkerId, WorkerRecord, WorkerState},
    model::{Metadata, ModelFiles, Tokenizer, Weights},
    net,
};
use weft_proto::internal::v1::worker_server::WorkerServer;

use crate::{
    Compiler, EngineOptions, LoadedModel,
    service::{Serving, WorkerService},
    thread::EngineThread,
};

/// Puts a model on a worker's devices.
pub type Loader = Arc<dyn Fn(&ModelFiles, &Assignment) -> Result<LoadedModel> + Send + Sync>;

pub struct Worker {
    pub id: WorkerId,
    pub store: Store,
    pub loader: Loader,
    pub options: EngineOptions,
}

type ServingSlot = watch::Sender<Option<Arc<Serving>>>;

impl Worker {
    /// Serves until the engine fails. The process must then end: a half-dead group of ranks can't recover.
    pub async fn run(self, listener: TcpListener) -> Result<()> {
        let record = WorkerRecord { address: listener.local_addr()?.to_string(), state: WorkerState::Idle };
        let registration = self.store.register(self.id.clone(), record);
        let (slot, serving) = watch::channel(None);
        // A request carries its prompt and, when resumed, its reply.
        let service = WorkerServer::new(WorkerService { serving })
            .max_decoding_message_size(2 * net::MAX_MESSAGE_BYTES);
        let server = tonic::transport::Server::builder()
            .max_concurrent_streams(u32::MAX)
            // Routers cancel streams in bursts, which is no attack.
            .http2_max_pending_accept_reset_streams(Some(usize::MAX))
            .serve_with_incoming(service, net::incoming(listener));
        tokio::select! {
            served = server => served.context("the worker's gRPC server failed"),
            error = self.follow_assignments(&registration, &slot) => {
                Err(error.context(format!("worker {} failed", self.id)))
            }
        }
    }

    async fn follow_assignments(&self, registration: &Registration, slot: &ServingSlot) -> anyhow::Error {
        let mut cluster = self.store.watch();
        loop {
            let assignment = cluster.borrow_and_update().assignments.get(&self.id).cloned();
            let reassigned =
                cluster.wait_for(|cluster| cluster.assignments.get(&self.id) != assignment.as_ref());
            tokio::select! {
                _ = async { reassigned.await.is_ok() } => drop(slot.send_replace(None)),
                error = self.hold(assignment.as_ref(), registration, slot) => return error,
            }
        }
    }

    /// Returns only if a loaded model's engine fails. A failed load is reported in the worker's record.
    async fn hold(
        &self,
        assignment: Option<&Assignment>,
        registration: &Registration,
        slot: &ServingSlot,
    ) -> anyhow::Error {
        let Some(assignment) = assignment else {
            registration.set_state(WorkerState::Idle);
            return std::future::pending().await;
        };
        registration.set_state(WorkerState::Loading(assignment.clone()));
        match self.load(assignment).await {
            Ok((mut engine, serving)) => {
                let _cut_streams_off = serving.stopped.clone().drop_guard();
                slot.send_replace(Some(Arc::new(serving)));
                registration.set_state(WorkerState::Ready(assignment.clone(), engine.capacity));
                engine.failure().await
            }
            Err(error) => {
                registration.set_state(WorkerState::Failed(assignment.clone(), format!("{error:#}")));
                std::future::pending().await
            }
        }
    }

    async fn load(&self, assignment: &Assignment) -> Result<(EngineThread, Serving)> {
        let files = assignment.source.fetch(Weights::Needed).await?;
        let load = {
            let (loader, files, assignment) = (self.loader.clone(), files.clone(), assignment.clone());
            move || loader(&files, &assignment)
        };
        let text = tokio::task::spawn_blocking(move || {
            let tokenizer = Tokenizer::read(&files)?;
            anyhow::Ok((Metadata::read(&files, &tokenizer)?, tokenizer))
        });
        let engine = EngineThread::spawn(load, self.options).await?;
        let (metadata, tokenizer) = text.await??;
        let serving = Serving {
            revision: assignment.source.revision.clone(),
            compiler: Compiler::new(Arc::new(tokenizer), metadata.limits(engine.capacity.context_length)),
            inbox: engine.inbox.clone(),
            stopped: CancellationToken::new(),
        };
        Ok((engine, serving))
    }
}
