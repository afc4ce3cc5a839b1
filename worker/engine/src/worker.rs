//! A worker's life: it registers, loads what the controller assigns, serves it, and drains.

use std::{convert::Infallible, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow};
use opentelemetry::KeyValue;
use tokio::{net::TcpListener, sync::watch};
use tokio_util::sync::CancellationToken;
use tonic::service::interceptor::InterceptedService;
use tonic_health::{ServingStatus, server::HealthReporter};
use weft_core::{
    cluster::{
        Assignment, Cluster, Devices, Key, Labels, Registration, Store, WorkerId, WorkerRecord, WorkerState,
    },
    model::{Metadata, ModelFiles, Tokenizer, Weights},
    net,
    security::{ClusterAccess, ServerTls},
    telemetry::{MODEL, WORKER},
};
use weft_proto::internal::v1::worker_server::{SERVICE_NAME, WorkerServer};

use crate::{
    Compiler, EngineOptions, LoadedModel,
    service::{Serving, WorkerService},
    telemetry,
    thread::EngineThread,
};

/// How long streams that no other worker can take get to finish.
const DRAIN_PATIENCE: Duration = Duration::from_secs(30);
/// Routers hear of a successor just before its predecessor is released, and need this long to connect to it.
const HANDOVER: Duration = Duration::from_secs(1);
/// The wait after a failed load doubles from the first of these to the second.
const LOAD_BACKOFF: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(300));
/// Time for the last events to leave the process.
const FLUSH: Duration = Duration::from_millis(200);

/// Puts a model on a worker's devices.
pub type Loader = Arc<dyn Fn(&ModelFiles, &Assignment) -> Result<LoadedModel> + Send + Sync>;

pub struct Worker {
    pub id: WorkerId,
    pub store: Store,
    pub loader: Loader,
    pub options: EngineOptions,
    pub devices: Devices,
    pub zone: String,
    pub labels: Labels,
    /// The host and port at which routers reach it, if not those that it listens on.
    pub advertised: Option<String>,
    pub access: ClusterAccess,
    pub tls: ServerTls,
}

/// A running worker.
struct Life {
    worker: Worker,
    record: WorkerRecord,
    registration: Registration,
    health: HealthReporter,
    serving: watch::Sender<Option<Arc<Serving>>>,
    engine: Option<EngineThread>,
}

impl Worker {
    /// A worker on this machine's CPU, with no zone, labels or credentials.
    pub fn new(id: WorkerId, store: Store, loader: Loader) -> Self {
        let (options, zone, labels, advertised, access, tls) = Default::default();
        Self {
            id,
            store,
            loader,
            options,
            devices: Devices::Cpu { memory: u64::MAX },
            zone,
            labels,
            advertised,
            access,
            tls,
        }
    }

    /// Serves until `stop`, and then drains. If the engine fails the process must end: a half-dead group
    /// of ranks can't recover.
    pub async fn run(self, listener: TcpListener, stop: CancellationToken) -> Result<()> {
        let (listening, incarnation) = (listener.local_addr()?, rand::random());
        let (serving, watched) = watch::channel(None);
        telemetry::observe(&watched);
        // A request carries its prompt and, when resumed, its reply.
        let service = WorkerServer::new(WorkerService { incarnation, serving: watched })
            .max_decoding_message_size(2 * net::MAX_MESSAGE_BYTES);
        let (health, health_service) = tonic_health::server::health_reporter();
        let server = (self.tls.grpc_server()?.max_concurrent_streams(u32::MAX))
            // Routers cancel streams in bursts, which is no attack.
            .http2_max_pending_accept_reset_streams(Some(usize::MAX))
            .http2_max_local_error_reset_streams(None)
            .add_service(health_service)
            .add_service(InterceptedService::new(service, self.access.guard(listening)?))
            .serve_with_incoming(net::incoming(listener));

        let record = WorkerRecord {
            incarnation,
            url: format!(
                "{}://{}",
                self.tls.scheme(),
                self.advertised.clone().unwrap_or_else(|| listening.to_string())
            ),
            token_check: self.access.token_check(),
            devices: self.devices,
            zone: self.zone.clone(),
            labels: self.labels.clone(),
            state: WorkerState::Idle,
            failures: Vec::new(),
            is_leaving: false,
        };
        let registration = self.store.register(Key::Worker(&self.id), &record);
        let life = Life { worker: self, record, registration, health, serving, engine: None };
        tokio::select! {
            served = server => served.context("the worker's gRPC server failed"),
            outcome = life.run(stop) => outcome,
        }
    }
}

impl Life {
    async fn run(mut self, stop: CancellationToken) -> Result<()> {
        let outcome = match stop.run_until_cancelled(self.obey()).await {
            Some(Err(error)) => Err(error.context(format!("worker {} failed", self.worker.id))),
            None => {
                self.record.is_leaving = true;
                self.registration.update(&self.record);
                self.unload().await
            }
        };
        self.cut_streams_off();
        tokio::join!(self.registration.withdraw(), tokio::time::sleep(FLUSH));
        outcome
    }

    async fn obey(&mut self) -> Result<Infallible> {
        let (id, incarnation, mut cluster) =
            (self.worker.id.clone(), self.record.incarnation, self.worker.store.watch());
        let owner = |cluster: &Cluster| cluster.workers.get(&id).map(|record| record.incarnation);
        cluster.wait_for(|cluster| owner(cluster) == Some(incarnation)).await?;
        let (mut held, serving) = (None, self.serving.subscribe());
        loop {
            let is_usurped = |cluster: &Cluster| owner(cluster).is_some_and(|owner| owner != incarnation);
            let next_order = async {
                let is_news = |cluster: &Cluster| {
                    is_usurped(cluster) || cluster.assignments.get(&id).is_some_and(|new| *new != held)
                };
                // An order that is taken back during the handover costs no reload.
                let cluster = loop {
                    cluster.wait_for(is_news).await?;
                    if serving.borrow().is_some() {
                        tokio::time::sleep(HANDOVER).await;
                    }
                    let latest = cluster.borrow();
                    if is_news(&latest) {
                        break latest;
                    }
                };
                if is_usurped(&cluster) {
                    Err(anyhow!("another worker has registered with its --id"))
                } else {
                    Ok(cluster.assignments[&id].clone())
                }
            };
            held = tokio::select! {
                order = next_order => order?,
                error = self.hold(held.as_ref()) => return Err(error),
            };
            self.unload().await?;
        }
    }

    /// The health is for orchestrators, so that they stop no further worker while this one lacks its model.
    async fn report(&mut self, state: WorkerState) {
        let health = match state {
            WorkerState::Idle | WorkerState::Ready(..) => ServingStatus::Serving,
            WorkerState::Loading(_) | WorkerState::Failed(..) => ServingStatus::NotServing,
        };
        self.record.set_state(state);
        self.registration.update(&self.record);
        self.health.set_service_status(SERVICE_NAME, health).await;
    }

    /// Returns only if a loaded model's engine fails. A failed load shows in the record, and is tried again.
    async fn hold(&mut self, assignment: Option<&Assignment>) -> anyhow::Error {
        let Some(assignment) = assignment else {
            self.report(WorkerState::Idle).await;
            return std::future::pending().await;
        };
        self.report(WorkerState::Loading(assignment.clone())).await;
        let mut backoff = LOAD_BACKOFF.0;
        let (engine, serving) = loop {
            let reason = match self.load(assignment).await {
                Ok(loaded) => break loaded,
                Err(error) => format!("{error:#}"),
            };
            self.report(WorkerState::Failed(assignment.clone(), reason.clone())).await;
            tokio::time::sleep(backoff).await;
            // Only now, since `weft serve` gives up at the first failure, and says why itself.
            tracing::warn!(model = assignment.model, "loading failed, and is tried again: {reason}");
            backoff = LOAD_BACKOFF.1.min(2 * backoff);
        };
        self.serving.send_replace(Some(Arc::new(serving)));
        let capacity = self.engine.insert(engine).capacity;
        self.report(WorkerState::Ready(assignment.clone(), capacity)).await;
        self.engine.as_mut().expect("it was just loaded").failure().await
    }

    async fn load(&self, assignment: &Assignment) -> Result<(EngineThread, Serving)> {
        let files = assignment.source.fetch(Weights::Needed).await?;
        let load = {
            let (loader, files, assignment) = (self.worker.loader.clone(), files.clone(), assignment.clone());
            move || loader(&files, &assignment)
        };
        let text = tokio::task::spawn_blocking(move || {
            let tokenizer = Tokenizer::read(&files)?;
            anyhow::Ok((Metadata::read(&files, &tokenizer)?, tokenizer))
        });
        let engine = EngineThread::spawn(load, self.worker.options).await?;
        let (metadata, tokenizer) = text.await??;
        let serving = Serving {
            revision: assignment.source.revision.clone(),
            compiler: Compiler::new(Arc::new(tokenizer), metadata.limits(engine.capacity.context_length)),
            inbox: engine.inbox.clone(),
            feed: engine.feed.clone(),
            pulse: engine.pulse.clone(),
            labels: [(MODEL, &assignment.model), (WORKER, &self.worker.id)]
                .map(|(key, value)| KeyValue::new(key, Arc::<str>::from(value.as_str()))),
            open_streams: Default::default(),
            draining: CancellationToken::new(),
            stopped: CancellationToken::new(),
        };
        Ok((engine, serving))
    }

    /// Sends the routers away, waits for the streams that stay, and frees the model's memory.
    async fn unload(&mut self) -> Result<()> {
        let Some((serving, engine)) = self.serving.borrow().clone().zip(self.engine.as_mut()) else {
            return Ok(());
        };
        tracing::info!("draining {} streams", serving.open_streams.len());
        serving.draining.cancel();
        serving.open_streams.close();
        tokio::select! {
            _ = tokio::time::timeout(DRAIN_PATIENCE, serving.open_streams.wait()) => drop(serving),
            error = engine.failure() => return Err(error),
        }
        self.cut_streams_off();
        match self.engine.take() {
            Some(engine) => engine.stop().await,
            None => Ok(()),
        }
    }

    fn cut_streams_off(&self) {
        if let Some(serving) = self.serving.send_replace(None) {
            serving.stopped.cancel();
        }
    }
}
