//! `weft serve`: every role in one process, on the in-memory store.

use std::{num::NonZeroUsize, sync::Arc};

use anyhow::{Result, anyhow};
use tokio::{
    signal::unix::{SignalKind, signal},
    task::JoinSet,
};
use tokio_util::sync::CancellationToken;
use weft_compute::{Backend, DeviceOptions};
use weft_core::{
    cluster::{ModelSpec, Store, WorkerState},
    model::ModelSource,
    net,
};
use weft_engine::{EngineOptions, Worker};
use weft_router::Router;

use crate::policy::Policy;

#[derive(Debug, clap::Args)]
pub struct Serve {
    /// A Hugging Face id, or a folder with config.json, tokenizer.json and safetensors weights.
    model: String,
    /// The name that requests use [default: MODEL as given]
    #[arg(long)]
    name: Option<String>,
    /// How many workers hold a copy of the model.
    #[arg(long, value_name = "N", default_value = "1")]
    workers: NonZeroUsize,
    /// How many ranks each worker splits the model over: GPUs, or groups of CPU threads.
    #[arg(long, value_name = "N", default_value = "1")]
    tp: NonZeroUsize,
    /// Makes up the weights, for sizing and benchmarks. MODEL may then be just a config.json.
    #[arg(long)]
    random_weights: bool,
    /// The address to listen on. Weft checks no credentials, so whoever reaches it can use it.
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port of the OpenAI-compatible API; 0 picks a free one.
    #[arg(long, value_name = "PORT", default_value_t = 8000)]
    http_port: u16,
    /// The port of the gRPC API; 0 picks a free one.
    #[arg(long, value_name = "PORT", default_value_t = 50051)]
    grpc_port: u16,
    #[command(flatten)]
    device: DeviceOptions,
    #[command(flatten)]
    engine: EngineOptions,
    #[command(flatten)]
    policy: Policy,
}

impl Serve {
    pub async fn run(self) -> Result<()> {
        // What can be wrong without a download is found first.
        let (presets, blocked_phrases) = (self.policy.presets()?, self.policy.blocked_phrases()?);
        let http = net::listen(&self.host, self.http_port, "--http-port").await?;
        let grpc = net::listen(&self.host, self.grpc_port, "--grpc-port").await?;
        let (http_address, grpc_address) = (http.local_addr()?, grpc.local_addr()?);
        let backend = Arc::new(Backend::new(self.device, self.workers.get())?);

        let name = self.name.unwrap_or_else(|| self.model.clone());
        let source = ModelSource::pin(&self.model, self.random_weights).await?;
        let spec = ModelSpec {
            source,
            replicas: self.workers.get(),
            tensor_parallel: self.tp.get(),
            blocked_phrases,
        };
        let store = Store::default();
        store.put_model(name.clone(), spec);
        tokio::spawn(weft_controller::run(store.clone()));

        let mut roles = JoinSet::new();
        for index in 0..self.workers.get() {
            let backend = backend.clone();
            let worker = Worker {
                id: format!("worker-{index}"),
                store: store.clone(),
                loader: Arc::new(move |files, assignment| backend.load(index, files, assignment)),
                options: self.engine,
            };
            roles.spawn(worker.run(net::listen("127.0.0.1", 0, "").await?));
        }
        let (router, stop) = (Router::new(&store, presets), CancellationToken::new());
        let mut readiness = router.readiness();
        roles.spawn(router.serve(http, grpc, stop.clone()));

        let lifetime = async {
            tokio::select! {
                loaded = readiness.wait_for(&name, self.workers.get()) => loaded?,
                reason = first_failed_load(&store) => return Err(reason),
            }
            let (mut terminate, mut interrupt) =
                (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
            println!("Serving {name}\n  OpenAI  http://{http_address}/v1\n  gRPC    {grpc_address}");
            let mut signalled =
                async || tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} };
            signalled().await;
            tracing::info!("finishing the open replies; signal again to stop at once");
            stop.cancel();
            signalled().await;
            Ok(())
        };
        let outcome = tokio::select! {
            outcome = lifetime => return outcome,
            Some(outcome) = roles.join_next() => outcome?,
        };
        // If a worker failed, the router gets a moment to tell its clients.
        stop.cancel();
        let _ =
            tokio::time::timeout(FAREWELL, async { outcome.is_err() && roles.join_next().await.is_some() })
                .await;
        outcome
    }
}

const FAREWELL: std::time::Duration = std::time::Duration::from_secs(2);

async fn first_failed_load(store: &Store) -> anyhow::Error {
    let mut cluster = store.watch();
    loop {
        for worker in cluster.borrow_and_update().workers.values() {
            if let WorkerState::Failed(_, reason) = &worker.state {
                return anyhow!("{reason}");
            }
        }
        if let Err(closed) = cluster.changed().await {
            return closed.into();
        }
    }
}
