//! The router's metrics. None is labelled by worker, since workers come and go while a router lives.

use std::sync::{
    Arc, LazyLock,
    atomic::{AtomicUsize, Ordering},
};

use opentelemetry::{KeyValue, metrics::Histogram};
use weft_core::telemetry::{MODEL, instruments::Metric};

use crate::Router;

pub struct Durations {
    pub request: Histogram<f64>,
    pub first_token: Histogram<f64>,
    pub per_token: Histogram<f64>,
}

pub static DURATIONS: LazyLock<Durations> = LazyLock::new(|| Durations {
    request: Metric("gen_ai.server.request.duration", "s", "From a request's arrival to its last token.")
        .durations(),
    first_token: Metric(
        "gen_ai.server.time_to_first_token",
        "s",
        "From a request's arrival to its first token.",
    )
    .durations(),
    per_token: Metric(
        "gen_ai.server.time_per_output_token",
        "s",
        "A complete choice's mean time for each token after the first.",
    )
    .durations(),
});

/// A model's running totals. They belong to its entry in the catalog, so their series begin at zero, which
/// Prometheus needs to see a first increase, and end when the model is removed.
pub struct ModelCounts {
    pub(super) label: KeyValue,
    pub(super) input_tokens: Count,
    pub(super) output_tokens: Count,
    pub(super) cached_tokens: Count,
    pub(super) predicted_tokens: Count,
    /// Indexed by [`Handover`].
    pub(super) failovers: [Count; 2],
}

#[derive(Default)]
pub struct Count(AtomicUsize);

/// Why a stream leaves its worker.
#[derive(Clone, Copy)]
pub enum Handover {
    Lost,
    Drained,
}

impl ModelCounts {
    pub fn new(model: &str) -> Arc<Self> {
        let (input_tokens, output_tokens, cached_tokens, predicted_tokens, failovers) = Default::default();
        let label = KeyValue::new(MODEL, Arc::<str>::from(model));
        Arc::new(Self { label, input_tokens, output_tokens, cached_tokens, predicted_tokens, failovers })
    }
}

impl Count {
    pub fn add(&self, more: usize) {
        self.0.fetch_add(more, Ordering::Relaxed);
    }

    fn get(&self) -> f64 {
        self.0.load(Ordering::Relaxed) as f64
    }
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

/// Reports the router's state at each collection.
pub fn observe(router: &Router) {
    let tokens = |name, meaning, count: fn(&ModelCounts) -> &Count| {
        let catalog = router.catalog.clone();
        Metric(name, "{token}", meaning).observe_total(move |total| {
            for (model, _) in catalog.census() {
                total.observe(count(&model).get(), std::slice::from_ref(&model.label));
            }
        });
    };
    tokens("weft.router.input_tokens", "Prompt tokens.", |model| &model.input_tokens);
    tokens("weft.router.output_tokens", "Tokens of the choices that have ended.", |model| {
        &model.output_tokens
    });
    tokens("weft.router.cached_tokens", "Prompt tokens that were cached.", |model| &model.cached_tokens);
    tokens("weft.router.predicted_tokens", "Prompt tokens expected to be cached.", |model| {
        &model.predicted_tokens
    });

    let catalog = router.catalog.clone();
    Metric("weft.router.failovers", "{stream}", "Streams that had to leave their worker.").observe_total(
        move |total| {
            for (model, _) in catalog.census() {
                for why in [Handover::Lost, Handover::Drained] {
                    total.observe(
                        model.failovers[why as usize].get(),
                        &[model.label.clone(), why.attribute()],
                    );
                }
            }
        },
    );
    let catalog = router.catalog.clone();
    Metric("weft.router.workers", "{worker}", "The workers that this router can send a model's requests to.")
        .observe_level(move |level| {
            for (model, workers) in catalog.census() {
                level.observe(workers as u64, std::slice::from_ref(&model.label));
            }
        });
    let (streams, limit) = (Arc::clone(&router.streams), router.streams.available_permits());
    Metric("weft.router.streams", "{stream}", "The choices that are being generated.")
        .observe_level(move |level| level.observe((limit - streams.available_permits()) as u64, &[]));
}
