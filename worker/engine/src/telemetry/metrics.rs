//! A worker's metrics. The engine's thread records none: they are read from its last [`Activity`].

use std::sync::{Arc, LazyLock};

use opentelemetry::{KeyValue, metrics::Histogram};
use tokio::sync::watch;
use weft_core::telemetry::{STATE, instruments::Metric};

use crate::{Activity, Phase, service::Serving};

pub struct Durations {
    pub compile: Histogram<f64>,
    pub queue: Histogram<f64>,
    pub prefill: Histogram<f64>,
}

pub static DURATIONS: LazyLock<Durations> = LazyLock::new(|| Durations {
    compile: Metric(
        "weft.worker.compile.duration",
        "s",
        "A new constraint's wait for the compiler, and its compilation.",
    )
    .durations(),
    queue: Metric("weft.worker.queue.duration", "s", "A stream's wait for its first step.").durations(),
    prefill: Metric("weft.worker.prefill.duration", "s", "From that step to the stream's first token.")
        .durations(),
});

type Held = watch::Receiver<Option<Arc<Serving>>>;

/// Each series of a metric: its own label, if it has one, and its value.
type Series<T> = Vec<(Option<KeyValue>, T)>;

/// Reports, at each collection, on whichever model the worker then holds.
pub(crate) fn observe(held: &Held) {
    let level = |metric: Metric, read: fn(&Activity) -> Series<usize>| {
        let held = held.clone();
        metric.observe_level(move |level| {
            report(&held, read, |value, labels| level.observe(value as u64, labels))
        });
    };
    let total = |metric: Metric, read: fn(&Activity) -> Series<f64>| {
        let held = held.clone();
        metric.observe_total(move |total| report(&held, read, |value, labels| total.observe(value, labels)));
    };
    level(Metric("weft.worker.sequences", "{sequence}", "Sequences that run or wait."), |activity| {
        labelled(STATE, [("running", activity.occupancy.running), ("waiting", activity.occupancy.waiting)])
    });
    level(
        Metric(
            "weft.worker.cache.blocks",
            "{block}",
            "The KV cache's blocks: used by a sequence, cached for a later one, or free.",
        ),
        |activity| {
            let blocks = activity.occupancy;
            labelled(
                STATE,
                [
                    ("used", blocks.used_blocks),
                    ("cached", blocks.cached_blocks),
                    ("free", blocks.free_blocks),
                ],
            )
        },
    );
    total(
        Metric(
            "weft.worker.tokens",
            "{token}",
            "Tokens that were taken from the cache, prefilled or decoded.",
        ),
        |activity| {
            let totals = activity.totals;
            let tokens = [
                ("cached", totals.cached_tokens),
                ("prefill", totals.prefill_tokens),
                ("decode", totals.decode_tokens),
            ];
            labelled("weft.phase", tokens.map(|(phase, tokens)| (phase, tokens as f64)))
        },
    );
    total(
        Metric("weft.worker.preemptions", "{sequence}", "Sequences that gave up their blocks."),
        |activity| vec![(None, activity.totals.preemptions as f64)],
    );
    total(Metric("weft.worker.drafted_tokens", "{token}", "Tokens that speculation guessed."), |activity| {
        vec![(None, activity.totals.drafted_tokens as f64)]
    });
    total(Metric("weft.worker.accepted_tokens", "{token}", "The guesses that were right."), |activity| {
        vec![(None, activity.totals.accepted_tokens as f64)]
    });
    total(Metric("weft.worker.steps", "{step}", "Forward passes."), |activity| {
        vec![(None, activity.steps as f64)]
    });
    total(
        Metric("weft.worker.step.time", "s", "The engine's time in each phase of its steps."),
        |activity| {
            labelled(
                "weft.phase",
                Phase::ALL.map(|phase| (name(phase), activity.time[phase as usize].as_secs_f64())),
            )
        },
    );
}

fn report<T>(held: &Held, read: fn(&Activity) -> Series<T>, observe: impl Fn(T, &[KeyValue])) {
    let Some(serving) = &*held.borrow() else { return };
    let activity = serving.pulse.lock().activity;
    for (label, value) in read(&activity) {
        observe(value, &[&serving.labels, label.as_slice()].concat());
    }
}

fn labelled<T>(key: &'static str, values: impl IntoIterator<Item = (&'static str, T)>) -> Series<T> {
    values.into_iter().map(|(label, value)| (Some(KeyValue::new(key, label)), value)).collect()
}

fn name(phase: Phase) -> &'static str {
    match phase {
        Phase::Schedule => "schedule",
        Phase::Forward => "forward",
        Phase::Wait => "wait",
        Phase::Mask => "mask",
        Phase::Sample => "sample",
        Phase::Output => "output",
    }
}
