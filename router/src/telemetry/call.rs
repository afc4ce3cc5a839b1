//! One API call, from its arrival until its last reply is dropped.

use std::{
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use axum::http::HeaderMap;
use opentelemetry::{
    KeyValue,
    global::BoxedSpan,
    trace::{self, Span, SpanBuilder, SpanKind},
};
use parking_lot::Mutex;
use tonic::{Code, Status};
use weft_core::telemetry::{
    ERROR_TYPE, error_type,
    spans::{Parent, count},
};
use weft_proto::v1::Usage;

use super::{Handover, ModelCounts, metrics::DURATIONS};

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
    model: OnceLock<Arc<ModelCounts>>,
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

    /// Only a model of the catalog's is a label. Names that callers make up would be without bound.
    pub fn set_model(&self, model: &Arc<ModelCounts>) {
        self.model.get_or_init(|| model.clone());
    }

    /// Runs the call's handler. A streamed reply may still fail after it.
    pub async fn answer<T>(&self, handler: impl Future<Output = Result<T, Status>>) -> Result<T, Status> {
        // A stream's headers may have gone out already, and then its handler is run within its body.
        self.progress.lock().is_answered = false;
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
        if let Some(model) = self.model.get() {
            model.input_tokens.add(usage.prompt_tokens as usize);
            model.cached_tokens.add(usage.cached_tokens as usize);
            model.predicted_tokens.add(predicted_tokens);
        }
        let mut progress = self.progress.lock();
        progress.input_tokens += usage.prompt_tokens as usize;
        progress.cached_tokens += usage.cached_tokens as usize;
    }

    pub fn note_first_token(&self) {
        // The caller of Ask sees no token until it has them all.
        if self.operation != Operation::Ask && !std::mem::replace(&mut self.progress.lock().has_token, true) {
            DURATIONS.first_token.record(self.arrived.elapsed().as_secs_f64(), &self.attributes());
        }
    }

    pub(super) fn note_output(&self, tokens: usize, time_per_token: Option<Duration>) {
        self.progress.lock().output_tokens += tokens;
        if let Some(model) = self.model.get() {
            model.output_tokens.add(tokens);
        }
        if let Some(time) = time_per_token {
            DURATIONS.per_token.record(time.as_secs_f64(), &self.attributes());
        }
    }

    /// Counts a stream that leaves its worker after so many tokens. The span lasts until another is found.
    pub fn begin_failover(&self, handover: Handover, tokens: usize) -> BoxedSpan {
        if let Some(model) = self.model.get() {
            model.failovers[handover as usize].add(1);
        }
        let attributes = [handover.attribute(), count("weft.resumed_tokens", tokens)];
        self.trace.start(SpanBuilder::from_name("failover").with_attributes(attributes))
    }

    fn attributes(&self) -> Vec<KeyValue> {
        let operation = KeyValue::new("gen_ai.operation.name", self.operation.name());
        let model = self.model.get().map(|model| model.label.clone());
        [operation, KeyValue::new("gen_ai.provider.name", "weft")].into_iter().chain(model).collect()
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        let Progress { input_tokens, cached_tokens, output_tokens, is_answered, failure, .. } =
            std::mem::take(self.progress.get_mut());
        let error = failure.or((!is_answered).then_some(Code::Cancelled)).map(error_type);
        let (seconds, mut attributes) = (self.arrived.elapsed().as_secs_f64(), self.attributes());
        attributes.extend(error.map(|error| KeyValue::new(ERROR_TYPE, error)));
        DURATIONS.request.record(seconds, &attributes);

        let (operation, model) =
            (self.operation.name(), self.model.get().map(|model| model.label.value.as_str()));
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
            self.span.set_status(trace::Status::error(error));
        }
    }
}
