//! Making spans, and carrying a trace from one process to the next in W3C's `traceparent`.
//!
//! A span's parent is always passed by hand. A reply is polled once for each token, and entering a span at
//! each poll would cost more than all the rest of telemetry.

use std::sync::LazyLock;

use axum::http::HeaderMap;
use opentelemetry::{
    Context, KeyValue,
    global::{self, BoxedSpan, BoxedTracer},
    propagation::TextMapPropagator,
    trace::{Span, SpanBuilder, Status, TraceContextExt, Tracer},
};
use opentelemetry_http::{HeaderExtractor, HeaderInjector};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use tracing::field::{Value, display};

use super::ERROR_TYPE;

static TRACER: LazyLock<BoxedTracer> = LazyLock::new(|| global::tracer("weft"));

/// The place in a trace that new spans go under.
#[derive(Clone)]
pub struct Parent(Context);

impl Parent {
    /// The caller's span. If its header is missing or malformed, a new trace begins.
    pub fn from_headers(headers: &HeaderMap) -> Self {
        Self(TraceContextPropagator::new().extract_with_context(&Context::new(), &HeaderExtractor(headers)))
    }

    pub fn of(span: &BoxedSpan) -> Self {
        Self(Context::new().with_remote_span_context(span.span_context().clone()))
    }

    pub fn to_headers(&self) -> HeaderMap {
        let mut headers = HeaderMap::new();
        TraceContextPropagator::new().inject_context(&self.0, &mut HeaderInjector(&mut headers));
        headers
    }

    /// The span ends when it is dropped.
    pub fn start(&self, span: SpanBuilder) -> BoxedSpan {
        TRACER.build_with_context(span, &self.0)
    }

    /// For a log line's `trace_id` field.
    pub fn trace_id(&self) -> impl Value + use<> {
        let span = self.0.span();
        span.span_context().is_valid().then(|| display(span.span_context().trace_id()))
    }
}

pub fn count(key: &'static str, number: usize) -> KeyValue {
    KeyValue::new(key, number as i64)
}

pub fn mark_failed(span: &mut BoxedSpan, error_type: &'static str) {
    span.set_attribute(KeyValue::new(ERROR_TYPE, error_type));
    span.set_status(Status::error(error_type));
}
