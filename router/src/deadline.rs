//! Ending a gRPC call whose deadline has passed with DEADLINE_EXCEEDED.
//!
//! tonic has a timer of its own, which answers CANCELLED. Where that answer beats the client's own timer, the
//! client takes it for a cancellation. So this timer fires just before tonic's.

use std::time::Duration;

use futures::future::BoxFuture;
use tokio::time::{Instant, timeout_at};
use tonic::{
    Status,
    body::Body,
    codegen::http::{HeaderMap, Request, Response},
};
use tower::{Service, ServiceExt};

/// Timers are rounded to milliseconds.
const LEAD: Duration = Duration::from_millis(2);

/// Calls the service, and answers in its place at the request's deadline.
pub fn enforce<S>(service: S, request: Request<Body>) -> BoxFuture<'static, Result<Response<Body>, S::Error>>
where
    S: Service<Request<Body>, Response = Response<Body>, Future: Send> + Send + 'static,
{
    let deadline = timeout(request.headers()).map(|timeout| Instant::now() + timeout.saturating_sub(LEAD));
    let response = service.oneshot(request);
    Box::pin(async move {
        let Some(deadline) = deadline else { return response.await };
        let passed = || Ok(Status::deadline_exceeded("the call's deadline has passed").into_http());
        if deadline <= Instant::now() {
            return passed();
        }
        timeout_at(deadline, response).await.unwrap_or_else(|_| passed())
    })
}

/// The `grpc-timeout` header has up to eight digits, and then a letter for their unit.
fn timeout(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get("grpc-timeout")?.to_str().ok()?;
    let (digits, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    Some(unit * digits.parse().ok()?)
}
