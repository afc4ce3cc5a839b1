//! One API call, from its arrival until its last reply is dropped.

use std::{
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use axum::http::HeaderMap;
use opentelemetry::{
    KeyValue,
    global::BoxedSpan,
    trace::{Span, SpanBuilder, SpanKind},
};
use parking_lot::Mutex;
use tonic::{Code, Status};
use weft_core::telemetry::{
    ERROR_TYPE, MODEL, error_type,
    spans::{Parent, count},
};
use weft_proto::v1::Usage;

use super::{Handover, metrics::METRICS};

#[derive(Clone, Copy, PartialEq)]
pub enum Operation {
    Chat,
    TextCompletion,
    Score,
    Ask,
}

/// Dropping it ends its span and records its duration, however it ends.
pub struct Call {
    /// Names the request in headers and logs.
    pub id: String,
    pub trace: Parent,
    operation: Operation,
    arrived: Instant,
    model: OnceLock<KeyValue>,
    span: BoxedSpan,
    progress: Mutex<Progress>,
}

#[derive(Default)]
struct Progress {
    has_token: bool,
    input_tokens: usize,
    cached_tokens: usize,
    output_tokens: usize,
    /// Until the handler returns, only the caller's leaving can end the call.
    is_answered: bool,
    failure: Option<Code>,
}

impl Operation {
    fn name(self) -> &'static str {
        match self {
            Self::Chat => "chat",
            Self::TextCompletion => "text_completion",
            Self::Score => "score",
            Self::Ask => "ask",
        }
    }
}

impl Call {
    pub fn begin(id: String, operation: Operation, headers: &HeaderMap) -> Arc<Self> {
        let span = SpanBuilder::from_name(operation.name()).with_kind(SpanKind::Server);
        let span = Parent::from_headers(headers).start(span);
        let (trace, arrived, (model, progress)) = (Parent::of(&span), Instant::now(), Default::default());
        Arc::new(Self { id, trace, operation, arrived, model, span, progress })
    }

    /// The name must be the catalog's. One that a caller made up would be a label without bound.
    pub fn set_model(&self, name: &str) {
        self.model.get_or_init(|| KeyValue::new(MODEL, Arc::<str>::from(name)));
    }

    /// Runs the call's handler. A streamed reply may still fail after it.
    pub async fn answer<T>(&self, handler: impl Future<Output = Result<T, Status>>) -> Result<T, Status> {
        let outcome = handler.await;
        self.note_answer(outcome.as_ref().map_or_else(Status::code, |_| Code::Ok));
        outcome
    }

    pub fn note_answer(&self, code: Code) {
        self.progress.lock().is_answered = true;
        if code != Code::Ok {
            self.note_failure(code);
        }
    }

    /// A failure cancels the call's other replies, so it outranks their cancellation.
    pub(super) fn note_failure(&self, code: Code) {
        let failure = &mut self.progress.lock().failure;
        if failure.is_none_or(|earlier| earlier == Code::Cancelled) {
            *failure = Some(code);
        }
    }

    /// Counts a prompt that a worker has read, and how much of it routing expected to be cached.
    pub fn note_prompt(&self, usage: Usage, predicted_tokens: usize) {
        METRICS.input_tokens.add(usage.prompt_tokens.into(), self.by_model());
        METRICS.cached_tokens.add(usage.cached_tokens.into(), self.by_model());
        METRICS.predicted_tokens.add(predicted_tokens as u64, self.by_model());
        let mut progress = self.progress.lock();
        progress.input_tokens += usage.prompt_tokens as usize;
        progress.cached_tokens += usage.cached_tokens as usize;
    }

    pub(super) fn note_first_token(&self, now: Instant) {
        // The caller of Ask sees no token until it has them all.
        if self.operation != Operation::Ask && !std::mem::replace(&mut self.progress.lock().has_token, true) {
            METRICS.time_to_first_token.record((now - self.arrived).as_secs_f64(), &self.attributes());
        }
    }

    pub(super) fn note_output(&self, tokens: usize, time_per_token: Option<Duration>) {
        self.progress.lock().output_tokens += tokens;
        METRICS.output_tokens.add(tokens as u64, self.by_model());
        if let Some(time) = time_per_token {
            METRICS.time_per_output_token.record(time.as_secs_f64(), &self.attributes());
        }
    }

    /// Counts a stream that leaves its worker after so many tokens. The span lasts until another is found.
    pub fn begin_failover(&self, handover: Handover, tokens: usize) -> BoxedSpan {
        METRICS.failovers.add(1, &[self.by_model(), &[handover.attribute()]].concat());
        let attributes = [handover.attribute(), count("weft.resumed_tokens", tokens)];
        self.trace.start(SpanBuilder::from_name("failover").with_attributes(attributes))
    }

    fn by_model(&self) -> &[KeyValue] {
        self.model.get().map_or(&[], std::slice::from_ref)
    }

    fn attributes(&self) -> Vec<KeyValue> {
        let operation = KeyValue::new("gen_ai.operation.name", self.operation.name());
        [&[operation, KeyValue::new("gen_ai.provider.name", "weft")], self.by_model()].concat()
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        let Progress { input_tokens, cached_tokens, output_tokens, is_answered, failure, .. } =
            std::mem::take(self.progress.get_mut());
        let error = failure.or((!is_answered).then_some(Code::Cancelled)).map(error_type);
        let (seconds, mut attributes) = (self.arrived.elapsed().as_secs_f64(), self.attributes());
        attributes.extend(error.map(|error| KeyValue::new(ERROR_TYPE, error)));
        METRICS.duration.record(seconds, &attributes);

        let (operation, model) = (self.operation.name(), self.model.get().map(|model| model.value.as_str()));
        tracing::debug!(
            request = self.id,
            trace_id = self.trace.trace_id(),
            operation,
            model = model.as_deref(),
            input_tokens,
            cached_tokens,
            output_tokens,
            seconds,
            error,
            "request ended"
        );
        if let Some(model) = model {
            self.span.update_name(format!("{operation} {model}"));
        }
        self.span.set_attributes(attributes.into_iter().chain([
            KeyValue::new("weft.request.id", std::mem::take(&mut self.id)),
            count("gen_ai.usage.input_tokens", input_tokens),
            count("gen_ai.usage.cache_read.input_tokens", cached_tokens),
            count("gen_ai.usage.output_tokens", output_tokens),
        ]));
        if let Some(error) = error {
            self.span.set_status(opentelemetry::trace::Status::error(error));
        }
    }
}
