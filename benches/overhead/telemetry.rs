//! What telemetry adds to a request's CPU time.
//!
//! Each setting gets a process of its own, with a router and a worker, and all its threads count: the
//! exporters' too. The client and the collector are in this one. Settings take turns, so that a noisy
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
use weft_core::{net, telemetry::Telemetry};

use super::{
    Client, MODEL, request,
    rig::{Rig, cpu_time_of},
};

/// The argument that makes this program one of those processes.
pub const SERVE: &str = "serve";
const TOKENS: u32 = 128;
const ROUNDS: usize = 21;
/// Enough for their spans to fill several batches, so that each turn pays for its own exports.
const REQUESTS_PER_TURN: u32 = 512;

static SPANS_RECEIVED: AtomicUsize = AtomicUsize::new(0);

struct Subject {
    setting: &'static str,
    /// It ends when its standard input is closed.
    process: Child,
    client: Client,
    next_topic: u32,
}

#[derive(Clone, Copy)]
struct Turn {
    cpu: f64,
    wall: f64,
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
    for streams in [1, 16] {
        let mut rounds = Vec::new();
        for _ in 0..ROUNDS {
            let mut turns = Vec::new();
            for subject in &mut subjects {
                turns.push(subject.take_turn(streams).await?);
            }
            rounds.push(turns);
        }
        println!("{TOKENS} tokens in and out, {streams} at once; medians of {ROUNDS} rounds:");
        for (index, Subject { setting, .. }) in subjects.iter().enumerate() {
            let median = |figure: fn(Turn, Turn) -> f64| {
                let mut figures: Vec<_> = rounds.iter().map(|turns| figure(turns[index], turns[0])).collect();
                figures.sort_by(f64::total_cmp);
                figures[ROUNDS / 2]
            };
            println!(
                "  {setting:24} {:5.0} us of CPU a request, {:+5.1}% CPU, {:+5.1}% wall time",
                median(|own, _| own.cpu * 1e6),
                median(|own, off| 100.0 * (own.cpu / off.cpu - 1.0)),
                median(|own, off| 100.0 * (own.wall / off.wall - 1.0)),
            );
        }
    }
    let spans = SPANS_RECEIVED.load(Ordering::Relaxed) as f64 / f64::from(subjects[2].next_topic);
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
        Ok(Self { setting, process, client, next_topic: 0 })
    }

    /// The seconds for each request.
    async fn take_turn(&mut self, streams: usize) -> Result<Turn> {
        let cpu_time = || cpu_time_of(self.process.id(), |_| true);
        let (before, began) = (cpu_time(), Instant::now());
        let send = async |topic| {
            let pieces = self.client.clone().generate_stream(request(topic, TOKENS)).await?;
            pieces.into_inner().try_for_each(async |_| Ok(())).await
        };
        let topics = stream::iter(self.next_topic..self.next_topic + REQUESTS_PER_TURN);
        topics.map(send).buffer_unordered(streams).try_collect::<()>().await?;
        let wall = began.elapsed();
        // An export that the last requests set off belongs to this turn.
        tokio::time::sleep(Duration::from_millis(20)).await;
        let [cpu, wall] = [cpu_time() - before, wall].map(|time| (time / REQUESTS_PER_TURN).as_secs_f64());
        self.next_topic += REQUESTS_PER_TURN;
        Ok(Turn { cpu, wall })
    }
}
