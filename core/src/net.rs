//! Opening ports.

use anyhow::{Context, Result};
use tokio::net::TcpListener;
use tonic::transport::server::TcpIncoming;

/// The largest request body or gRPC message that is accepted.
pub const MAX_MESSAGE_BYTES: usize = 16 << 20;

/// Listens on a port. A failure names `flag`, with which the user picks another.
pub async fn listen(host: &str, port: u16, flag: &str) -> Result<TcpListener> {
    TcpListener::bind((host, port))
        .await
        .with_context(|| format!("cannot listen on {host}:{port} (choose another port with {flag})"))
}

/// Accepts gRPC connections without Nagle's algorithm, which would hold streamed tokens back.
pub fn incoming(listener: TcpListener) -> TcpIncoming {
    TcpIncoming::from(listener).with_nodelay(Some(true))
}
