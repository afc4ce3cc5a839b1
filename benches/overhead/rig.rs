//! A router and a worker whose model costs nothing, each on a thread of its own.

use std::{fs, path::Path, sync::Arc, time::Duration};

use anyhow::Result;
use tokio::runtime::{Builder, Runtime};
use tokio_util::sync::CancellationToken;
use weft_controller::Controller;
use weft_core::{
    cluster::{Key, ModelSpec, Store, Write},
    model::{ModelSource, Weights},
    net,
};
use weft_engine::{
    CacheSize, EngineOptions, LoadedModel, Worker,
    executor::{Executor, Pick, Sample, SampleRow, Samples, StepPlan},
};
use weft_router::Router;

pub const ROUTER_THREAD: &str = "router";

pub struct Rig {
    pub grpc: String,
    pub http: String,
    pub worker: String,
    pub revision: String,
    _runtimes: [Runtime; 2],
}

/// Picks a word's token that the row's mask allows.
struct Free;

impl Executor for Free {
    fn forward(&mut self, _: &StepPlan) -> Result<()> {
        Ok(())
    }

    fn sample(&mut self, rows: &[SampleRow]) -> Result<Samples> {
        let token = |row: &SampleRow| match (row.pick, &row.mask) {
            (Pick::Given(token), _) => token,
            (_, Some(mask)) => mask
                .iter()
                .zip(0..)
                .find(|(word, _)| **word != 0)
                .map_or(0, |(word, at)| at * 32 + word.trailing_zeros()),
            _ => 1000,
        };
        Ok(Samples::Ready(
            rows.iter().map(|row| Ok(Sample { token: token(row), ..Sample::default() })).collect(),
        ))
    }
}

impl Rig {
    pub async fn start(model: &str) -> Result<Self> {
        let runtime =
            |name| Builder::new_multi_thread().worker_threads(1).thread_name(name).enable_all().build();
        let (for_router, for_worker) = (runtime(ROUTER_THREAD)?, runtime("worker")?);
        let source = ModelSource::pin(model, true).await?;
        source.fetch(Weights::Skipped).await?;
        let (store, revision) = (Store::in_memory().await, source.revision.clone());
        store.commit(&[], &[Write::put(Key::Model("free"), &ModelSpec::new(source))]).await?;
        let controller = Controller::new(store.clone(), String::new(), &Default::default());
        tokio::spawn(async move { controller.run().await });

        let loader = Arc::new(|_: &_, _: &_| {
            Ok(LoadedModel {
                executor: Box::new(Free),
                cache: CacheSize::plain(1 << 15),
                cheap_tokens: 0,
                max_positions: 8192,
                prefill_chunk: 8192,
                abort: Box::new(|| ()),
            })
        });
        let options = EngineOptions { max_sequences: 1000.try_into()?, ..EngineOptions::default() };
        let listener = for_worker.spawn(net::listen("127.0.0.1", 0, "")).await??;
        let worker = format!("http://{}", listener.local_addr()?);
        for_worker.spawn(
            Worker { options, ..Worker::new("free".into(), store.clone(), loader) }
                .run(listener, CancellationToken::new()),
        );

        let front = async move {
            let (http, grpc) =
                (net::listen("127.0.0.1", 0, "").await?, net::listen("127.0.0.1", 0, "").await?);
            let urls = (format!("http://{}", http.local_addr()?), format!("http://{}", grpc.local_addr()?));
            let router = Router::new(&store, Default::default(), Default::default(), Default::default());
            router.readiness().wait_for("free", 1).await?;
            tokio::spawn(router.serve(http, grpc, CancellationToken::new()));
            anyhow::Ok(urls)
        };
        let (http, grpc) = for_router.spawn(front).await??;
        Ok(Self { grpc, http, worker, revision, _runtimes: [for_router, for_worker] })
    }
}

/// The CPU time so far of the threads whose name passes.
pub fn cpu_time(counts: impl Fn(&str) -> bool) -> Duration {
    cpu_time_of(std::process::id(), counts)
}

pub fn cpu_time_of(process: u32, counts: impl Fn(&str) -> bool) -> Duration {
    let read = |task: &Path| {
        counts(fs::read_to_string(task.join("comm")).ok()?.trim()).then_some(())?;
        fs::read_to_string(task.join("schedstat")).ok()?.split(' ').next()?.parse::<u64>().ok()
    };
    Duration::from_nanos(
        fs::read_dir(format!("/proc/{process}/task"))
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(|task| read(&task.path()))
            .sum(),
    )
}

pub fn resident_mebibytes() -> usize {
    let pages =
        fs::read_to_string("/proc/self/statm").ok().and_then(|text| text.split(' ').nth(1)?.parse().ok());
    pages.unwrap_or(0) / 256
}
