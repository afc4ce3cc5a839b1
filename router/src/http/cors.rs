//! Letting web pages of other origins call the API.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use axum::http::{HeaderName, HeaderValue, Method};
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};
use url::Url;

const EXPOSED_HEADERS: [&str; 3] = ["x-request-id", "x-weft-worker", "retry-after"];
const PREFLIGHT_LIFETIME: Duration = Duration::from_secs(600);

/// An origin as a browser sends it, or `*`.
pub fn parse_origin(text: &str) -> Result<HeaderValue> {
    const EXAMPLE: &str = "an origin is like https://app.example.com or http://localhost:3000, or * for all";
    let text = text.trim();
    if text == "*" {
        return Ok(HeaderValue::from_static("*"));
    }
    let url = Url::parse(text).ok().context(EXAMPLE)?;
    let host = url.host_str().filter(|host| !host.contains('*')).context(EXAMPLE)?;
    ensure!(["", "/"].contains(&url.path()), "it has a path; {EXAMPLE}");
    let port = url.port().map(|port| format!(":{port}")).unwrap_or_default();
    Ok(format!("{}://{host}{port}", url.scheme()).parse()?)
}

pub fn layer(origins: &[HeaderValue]) -> CorsLayer {
    let allows_all = origins.iter().any(|origin| origin == "*");
    CorsLayer::new()
        .allow_origin(if allows_all { AllowOrigin::any() } else { AllowOrigin::list(origins.to_vec()) })
        .allow_methods([Method::GET, Method::POST])
        // OpenAI's clients send headers of their own, which change with each release.
        .allow_headers(AllowHeaders::mirror_request())
        .expose_headers(EXPOSED_HEADERS.map(HeaderName::from_static))
        .max_age(PREFLIGHT_LIFETIME)
}
