//! The router's metrics. None is labelled by worker, since workers come and go while a router lives.

use std::sync::{Arc, LazyLock};

use opentelemetry::{
    KeyValue,
    metrics::{Counter, Histogram},
};
use weft_core::telemetry::{MODEL, instruments::Metric};

use crate::Router;

pub struct Metrics {
    pub duration: Histogram<f64>,
    pub time_to_first_token: Histogram<f64>,
    pub time_per_output_token: Histogram<f64>,
    pub input_tokens: Counter<u64>,
    pub output_tokens: Counter<u64>,
    pub cached_tokens: Counter<u64>,
    pub predicted_tokens: Counter<u64>,
    pub failovers: Counter<u64>,
}

pub static METRICS: LazyLock<Metrics> = LazyLock::new(|| Metrics {
    duration: Metric("gen_ai.server.request.duration", "s", "From a request's arrival to its last token.")
        .durations(),
    time_to_first_token: Metric(
        "gen_ai.server.time_to_first_token",
        "s",
        "From a request's arrival to its first token.",
    )
    .durations(),
    time_per_output_token: Metric(
        "gen_ai.server.time_per_output_token",
        "s",
        "A complete reply's mean time for each token after the first.",
    )
    .durations(),
    input_tokens: Metric("weft.router.input_tokens", "{token}", "Prompt tokens.").counter(),
    output_tokens: Metric(
        "weft.router.output_tokens",
        "{token}",
        "Generated tokens, counted when their reply ends.",
    )
    .counter(),
    cached_tokens: Metric(
        "weft.router.cached_tokens",
        "{token}",
        "Prompt tokens that the chosen worker had cached.",
    )
    .counter(),
    predicted_tokens: Metric(
        "weft.router.predicted_tokens",
        "{token}",
        "Prompt tokens that routing expected it to have cached.",
    )
    .counter(),
    failovers: Metric("weft.router.failovers", "{stream}", "Streams that had to leave their worker.")
        .counter(),
});

/// Why a stream leaves its worker.
#[derive(Clone, Copy)]
pub enum Handover {
    Lost,
    Drained,
}

impl Handover {
    pub(super) fn attribute(self) -> KeyValue {
        let reason = match self {
            Self::Lost => "lost",
            Self::Drained => "drained",
        };
        KeyValue::new("weft.failover.reason", reason)
    }
}

/// Starts a model's rare counters at zero. Prometheus sees no increase in a series that begins at one.
pub fn introduce(model: &str) {
    for handover in [Handover::Lost, Handover::Drained] {
        METRICS.failovers.add(0, &[KeyValue::new(MODEL, model.to_owned()), handover.attribute()]);
    }
}

/// Reports the router's state at each collection.
pub fn observe(router: &Router) {
    let catalog = router.catalog.clone();
    Metric("weft.router.workers", "{worker}", "The workers that this router can send a model's requests to.")
        .observe_level(move |level| {
            for (model, workers) in catalog.reachable_workers() {
                level.observe(workers as u64, &[KeyValue::new(MODEL, model)]);
            }
        });
    let (streams, limit) = (Arc::clone(&router.streams), router.streams.available_permits());
    Metric("weft.router.streams", "{stream}", "The choices that are being generated.")
        .observe_level(move |level| level.observe((limit - streams.available_permits()) as u64, &[]));
}
