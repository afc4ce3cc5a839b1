//! Metrics and traces: where they go, and the few helpers that every role records them with.
//!
//! Roles use OpenTelemetry's API. Recording never waits for I/O: metrics are summed in memory, and spans go
//! into a bounded queue that drops what does not fit.

mod export;
mod http_client;
pub mod instruments;
pub mod scrape;
pub mod spans;

use std::{sync::mpsc, time::Duration};

use anyhow::Result;
use opentelemetry::{KeyValue, global};
use opentelemetry_sdk::{
    Resource,
    metrics::SdkMeterProvider,
    resource::{EnvResourceDetector, TelemetryResourceDetector},
    trace::SdkTracerProvider,
};
use tokio::runtime::{self, Runtime};
use tonic::Code;

use crate::net;

/// The model's name, on every metric and span that has one. It is always an operator's, never a caller's.
pub const MODEL: &str = "gen_ai.request.model";
pub const WORKER: &str = "weft.worker.id";
pub const STATE: &str = "weft.state";
pub const ERROR_TYPE: &str = "error.type";

/// How long a process that is ending waits for its collector.
const FLUSH_PATIENCE: Duration = Duration::from_secs(2);

/// The process's metrics and traces. It must be started before any role, and outside a runtime.
pub struct Telemetry {
    meters: SdkMeterProvider,
    tracers: SdkTracerProvider,
    /// Carries the exports, so that they take no turn from a request.
    network: Runtime,
}

impl Telemetry {
    /// Reads the standard `OTEL_*` variables. Without an endpoint there, nothing leaves the process unasked.
    pub fn start(service: &'static str) -> Result<Self> {
        let network = runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .thread_name("otlp")
            .enable_all()
            .build()?;
        let (spans, metrics) = {
            let _inside = network.enter();
            (export::spans()?, export::metrics()?)
        };
        let resource = resource(service);
        let mut meters =
            SdkMeterProvider::builder().with_resource(resource.clone()).with_reader(scrape::reader()?);
        if let Some(exporter) = metrics {
            meters = meters.with_periodic_exporter(exporter);
        }
        // Even with nowhere to go, spans give the logs their trace ids.
        let mut tracers = SdkTracerProvider::builder().with_resource(resource);
        if let Some(exporter) = spans {
            tracers = tracers.with_batch_exporter(exporter);
        }
        let (meters, tracers) = (meters.build(), tracers.build());
        global::set_meter_provider(meters.clone());
        global::set_tracer_provider(tracers.clone());
        Ok(Self { meters, tracers, network })
    }

    /// Sends what is left, unless the collector takes too long.
    pub fn finish(self) {
        let Self { meters, tracers, network } = self;
        let (report, flushed) = mpsc::channel();
        // The exporters log their own failures.
        network.spawn_blocking(move || report.send((tracers.shutdown(), meters.shutdown())));
        let _ = flushed.recv_timeout(FLUSH_PATIENCE);
        network.shutdown_background();
    }
}

fn resource(service: &'static str) -> Resource {
    let defaults = [
        KeyValue::new("service.name", service),
        KeyValue::new("service.version", env!("CARGO_PKG_VERSION")),
        // Without it, the series of two routers would overwrite each other behind a collector.
        KeyValue::new("service.instance.id", format!("{}/{}", net::machine_name(), std::process::id())),
    ];
    Resource::builder_empty()
        .with_attributes(defaults)
        .with_detectors(&[Box::new(TelemetryResourceDetector), Box::new(EnvResourceDetector::new())])
        .with_attributes(crate::variable("OTEL_SERVICE_NAME").map(|name| KeyValue::new("service.name", name)))
        .build()
}

/// A failure's class. Its message is kept out of telemetry, since that may quote the request.
pub fn error_type(code: Code) -> &'static str {
    match code {
        Code::Cancelled | Code::DeadlineExceeded => "cancelled",
        Code::InvalidArgument => "invalid_argument",
        Code::NotFound => "not_found",
        Code::ResourceExhausted => "resource_exhausted",
        Code::Unavailable => "unavailable",
        _ => "internal",
    }
}
