//! `weft serve`: every role in one process, on the in-memory store.

use std::{num::NonZeroUsize, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Result, anyhow};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use weft_compute::{Backend, DeviceOptions};
use weft_controller::Controller;
use weft_core::{
    cluster::{Key, ModelSpec, Store, WorkerState, Write, check_name},
    model::{ModelSource, read_phrases},
    net,
    security::{ClusterAccess, Secret},
};
use weft_engine::{EngineOptions, Worker};

use super::router::FrontOptions;

/// How long the router gets to tell its clients that a worker has failed.
const FAREWELL: Duration = Duration::from_secs(2);

#[derive(Debug, clap::Args)]
pub struct Serve {
    /// A Hugging Face id, or a folder with config.json, tokenizer.json and safetensors weights.
    model: String,
    /// The name that requests use [default: MODEL as given]
    #[arg(long, value_parser = check_name)]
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
    /// Phrases that replies must not contain, one on each line. A reply ends before one.
    #[arg(long, value_name = "FILE", help_heading = "Policy")]
    blocked_phrases: Option<PathBuf>,
    /// The preset that fills the sampling fields which a request leaves unset, before the checkpoint's own advice.
    #[arg(long, value_name = "NAME", help_heading = "Policy")]
    default_preset: Option<String>,
    #[command(flatten)]
    front: FrontOptions,
    #[command(flatten)]
    device: DeviceOptions,
    #[command(flatten)]
    engine: EngineOptions,
}

impl Serve {
    pub async fn run(self) -> Result<()> {
        // What can be wrong without a download is found first.
        let blocked_phrases =
            self.blocked_phrases.as_deref().map(read_phrases).transpose()?.unwrap_or_default();
        let (front, replicas) = (self.front.open().await?, self.workers.get());
        front.presets.model_defaults(self.default_preset.as_deref(), &Default::default())?;
        let backend = Arc::new(Backend::new(self.device, replicas)?);

        let name = self.name.unwrap_or_else(|| self.model.clone());
        let source = ModelSource::pin(&self.model, self.random_weights).await?;
        let spec = ModelSpec {
            replicas,
            tensor_parallel: self.tp.get(),
            blocked_phrases,
            default_preset: self.default_preset,
            ..ModelSpec::new(source)
        };
        let store = Store::in_memory().await;
        store.commit(&[], &[Write::put(Key::Model(&name), &spec)]).await?;

        // Other users of this machine must not get round the router's keys through a worker's port.
        let access = ClusterAccess { cluster_token: Some(Secret::random()), tls_ca: None };
        let controller = Controller::new(store.clone(), "this process".into(), &access);
        tokio::spawn(async move { controller.run().await });
        let mut roles = JoinSet::new();
        for index in 0..replicas {
            // It reports no limits, so that a model which doesn't fit fails to load, with the sizes.
            let backend = backend.clone();
            let loader = Arc::new(move |files: &_, assignment: &_| backend.load(index, files, assignment));
            let worker = Worker {
                options: self.engine,
                access: access.clone(),
                ..Worker::new(format!("worker-{index}"), store.clone(), loader)
            };
            roles.spawn(worker.run(net::listen("127.0.0.1", 0, "").await?, CancellationToken::new()));
        }
        let (banner, stop) = (format!("Serving {name}\n{}", front.addresses), CancellationToken::new());
        let (router, serving) = front.start(&store, access, stop.clone());
        roles.spawn(serving);

        let mut readiness = router.readiness();
        tokio::select! {
            loaded = readiness.wait_for(&name, replicas) => loaded?,
            reason = first_failed_load(&store) => return Err(reason),
            Some(outcome) = roles.join_next() => return outcome?,
        }
        super::until_signalled(&stop, async {
            println!("{banner}");
            let outcome = roles.join_next().await.expect("roles were started")?;
            if outcome.is_err() {
                stop.cancel();
                router.give_up();
                let _ = tokio::time::timeout(FAREWELL, roles.join_next()).await;
            }
            outcome
        })
        .await
    }
}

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
