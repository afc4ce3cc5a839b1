//! What telemetry adds to a request's CPU time.
//!
//! Each setting gets a process of its own, with a router and a worker, and all its threads count: the
//! exporters' too. The client and the collector are in this one. Settings take short turns, so that a noisy
//! machine slows them alike.

use std::{
    env,
    io::{self, BufRead, BufReader},
    mem::ManuallyDrop,
    process::{Child, Command, Stdio},
    sync::atomic::{AtomicUsize, Ordering},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use axum::{body::Bytes, routing::post};
use futures::{StreamExt, TryStreamExt, stream};
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use prost::Message;
use rand::seq::SliceRandom;
use weft_core::{net, telemetry::Telemetry};

use super::{
    Client, MODEL, request,
    rig::{Rig, cpu_time_of},
};

/// The argument that makes this program one of those processes.
pub const SERVE: &str = "serve";
const TOKENS: u32 = 128;
const ROUNDS: u32 = 300;
const REQUESTS_PER_TURN: u32 = 32;
/// Idle threads end after 10 seconds, and the time of those that loaded the model would go with them.
const SETTLING: Duration = Duration::from_secs(11);

static SPANS_RECEIVED: AtomicUsize = AtomicUsize::new(0);

struct Subject {
    setting: &'static str,
    /// It ends when its standard input is closed.
    process: Child,
    client: Client,
    requests: u32,
    waited: Duration,
}

pub async fn serve() -> Result<()> {
    // Their runtimes may not be dropped inside this one.
    let is_on = env::args().nth(2).is_some_and(|setting| setting != "off");
    let _telemetry = ManuallyDrop::new(is_on.then(|| Telemetry::start("weft")).transpose()?);
    let rig = ManuallyDrop::new(Rig::start(MODEL).await?);
    println!("{}", rig.grpc);
    tokio::task::spawn_blocking(|| io::read_to_string(io::stdin())).await??;
    Ok(())
}

pub async fn compare() -> Result<()> {
    // Nothing accepts the second one's connections, so its exports hang.
    let (live, dead) = (net::listen("127.0.0.1", 0, "").await?, net::listen("127.0.0.1", 0, "").await?);
    let urls = [live.local_addr()?, dead.local_addr()?].map(|address| format!("http://{address}"));
    let collector = axum::Router::new()
        .route("/v1/traces", post(count_spans))
        .route("/v1/metrics", post(async |_: Bytes| ()));
    tokio::spawn(axum::serve(live, collector).into_future());

    let mut subjects = [
        Subject::start("off", "").await?,
        Subject::start("no collector", "").await?,
        Subject::start("every trace exported", &urls[0]).await?,
        Subject::start("a collector that hangs", &urls[1]).await?,
    ];
    tokio::time::sleep(SETTLING).await;
    for streams in [1, 16] {
        let before: Vec<_> = subjects.iter().map(Subject::times).collect();
        let mut order: Vec<_> = (0..subjects.len()).collect();
        for _ in 0..ROUNDS {
            order.shuffle(&mut rand::rng());
            for &index in &order {
                subjects[index].take_turn(streams).await?;
            }
        }
        let each = |time: Duration| time.as_secs_f64() * 1e6 / f64::from(ROUNDS * REQUESTS_PER_TURN);
        let spent = |(now, before): ([Duration; 2], [Duration; 2])| {
            [each(now[0] - before[0]), each(now[1] - before[1])]
        };
        let spent: Vec<_> = subjects.iter().map(Subject::times).zip(before).map(spent).collect();
        println!("{TOKENS} tokens in and out, {streams} at once:");
        for (Subject { setting, .. }, &[cpu, wall]) in subjects.iter().zip(&spent) {
            let [more_cpu, more_wall] =
                [cpu / spent[0][0], wall / spent[0][1]].map(|ratio| 100.0 * (ratio - 1.0));
            println!(
                "  {setting:24} {cpu:5.0} us of CPU a request, {more_cpu:+5.1}% CPU, {more_wall:+5.1}% wall time"
            );
        }
    }
    let spans = SPANS_RECEIVED.load(Ordering::Relaxed) as f64 / f64::from(subjects[2].requests);
    println!("spans received for each request: {spans:.2}");
    Ok(())
}

async fn count_spans(body: Bytes) {
    let export = ExportTraceServiceRequest::decode(body).unwrap_or_default();
    let scopes = export.resource_spans.iter().flat_map(|resource| &resource.scope_spans);
    SPANS_RECEIVED.fetch_add(scopes.map(|scope| scope.spans.len()).sum(), Ordering::Relaxed);
}

impl Subject {
    async fn start(setting: &'static str, endpoint: &str) -> Result<Self> {
        let mut process = Command::new(env::current_exe()?)
            .args([SERVE, setting])
            .envs([("OTEL_EXPORTER_OTLP_ENDPOINT", endpoint), ("OTEL_METRIC_EXPORT_INTERVAL", "5000")])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let url = process.stdout.take().and_then(|output| BufReader::new(output).lines().next());
        let client = Client::connect(url.context("the server did not start")??).await?;
        Ok(Self { setting, process, client, requests: 0, waited: Duration::ZERO })
    }

    /// Its CPU time and its turns' wall time so far.
    fn times(&self) -> [Duration; 2] {
        [cpu_time_of(self.process.id(), |_| true), self.waited]
    }

    async fn take_turn(&mut self, streams: usize) -> Result<()> {
        let send = async |topic| {
            let pieces = self.client.clone().generate_stream(request(topic, TOKENS)).await?;
            pieces.into_inner().try_for_each(async |_| Ok(())).await
        };
        let (began, topics) =
            (Instant::now(), stream::iter(self.requests..self.requests + REQUESTS_PER_TURN));
        topics.map(send).buffer_unordered(streams).try_collect::<()>().await?;
        self.waited += began.elapsed();
        self.requests += REQUESTS_PER_TURN;
        Ok(())
    }
}
