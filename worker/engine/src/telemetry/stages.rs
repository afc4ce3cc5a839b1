//! A stream's stages as spans: compile, queue, prefill and decode.
//!
//! Each is sent as soon as it is known to be over, so a worker that is killed later still leaves its part of
//! the trace.

use std::{
    sync::Arc,
    time::{Instant, SystemTime},
};

use opentelemetry::{
    KeyValue,
    global::BoxedSpan,
    trace::{Span, SpanBuilder},
};
use tonic::{Code, Status};
use weft_core::telemetry::{
    error_type,
    spans::{Parent, count, mark_failed},
};
use weft_proto::{internal::v1::RunEvent, v1::FinishReason};

use super::metrics::DURATIONS;
use crate::Timeline;

/// The model and the worker.
type Labels = [KeyValue; 2];

/// Ends when it is dropped.
pub struct Compilation<'a> {
    labels: &'a Labels,
    began: Instant,
    _span: BoxedSpan,
}

impl<'a> Compilation<'a> {
    pub fn begin(trace: &Parent, labels: &'a Labels) -> Self {
        let span = trace.start(SpanBuilder::from_name("compile"));
        Self { labels, began: Instant::now(), _span: span }
    }
}

impl Drop for Compilation<'_> {
    fn drop(&mut self) {
        DURATIONS.compile.record(self.began.elapsed().as_secs_f64(), self.labels);
    }
}

/// Follows a submitted stream until it is dropped.
pub struct Stages {
    trace: Parent,
    labels: Labels,
    timeline: Arc<Timeline>,
    /// By both clocks: the engine reads the steady one, and spans need the date.
    submitted: (Instant, SystemTime),
    is_prompt_reported: bool,
    cached_tokens: usize,
    output_tokens: usize,
    failure: Option<Code>,
}

impl Stages {
    pub fn begin(trace: Parent, labels: Labels, timeline: Arc<Timeline>) -> Self {
        let submitted = (Instant::now(), SystemTime::now());
        let (is_prompt_reported, cached_tokens, output_tokens, failure) = Default::default();
        Self { trace, labels, timeline, submitted, is_prompt_reported, cached_tokens, output_tokens, failure }
    }

    pub fn note(&mut self, event: &Result<RunEvent, Status>) {
        match event {
            Ok(event) => {
                self.cached_tokens = event.cached_tokens as usize;
                self.output_tokens += event.tokens.len();
                if event.finish_reason() == FinishReason::Error {
                    self.failure = Some(Code::Internal);
                }
            }
            Err(status) => self.failure = Some(status.code()),
        }
        if !self.is_prompt_reported && self.timeline.prefilled().is_some() {
            self.report_prompt();
        }
    }

    fn report_prompt(&mut self) {
        self.is_prompt_reported = true;
        let (admitted, prefilled) = (self.timeline.admitted(), self.timeline.prefilled());
        // A wait that ends in a refusal counts too, or a worker that sheds would seem to have a short queue.
        let waited = self.report("queue", self.submitted.0, admitted, []);
        DURATIONS.queue.record(waited, &self.labels);
        if let Some(admitted) = admitted {
            let took = self.report(
                "prefill",
                admitted,
                prefilled,
                [count("weft.cached_tokens", self.cached_tokens)],
            );
            if prefilled.is_some() {
                DURATIONS.prefill.record(took, &self.labels);
            }
        }
    }

    /// Sends a stage's span, and returns its seconds. The stage with no end is the stream's last, and ends now.
    fn report<const N: usize>(
        &self,
        name: &'static str,
        began: Instant,
        ended: Option<Instant>,
        facts: [KeyValue; N],
    ) -> f64 {
        let date = |instant: Instant| self.submitted.1 + (instant - self.submitted.0);
        let span = SpanBuilder::from_name(name).with_start_time(date(began));
        let mut span = self.trace.start(span.with_attributes(facts));
        if let (None, Some(code)) = (ended, self.failure) {
            mark_failed(&mut span, error_type(code));
        }
        let ended = ended.unwrap_or_else(Instant::now);
        span.end_with_timestamp(date(ended));
        (ended - began).as_secs_f64()
    }
}

impl Drop for Stages {
    fn drop(&mut self) {
        if !self.is_prompt_reported {
            self.report_prompt();
        }
        let (output_tokens, preemptions) = (self.output_tokens, self.timeline.preemptions() as usize);
        if let Some(prefilled) = self.timeline.prefilled() {
            let facts = [count("weft.output_tokens", output_tokens), count("weft.preemptions", preemptions)];
            self.report("decode", prefilled, None, facts);
        }
        tracing::debug!(
            trace_id = self.trace.trace_id(),
            cached_tokens = self.cached_tokens,
            output_tokens,
            preemptions,
            error = self.failure.map(error_type),
            "stream ended"
        );
    }
}
