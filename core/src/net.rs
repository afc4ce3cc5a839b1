//! Opening ports.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use anyhow::{Context, Result};
use tokio::net::TcpListener;
use tonic::{codegen::http::uri::Authority, service::Routes, transport::server::TcpIncoming};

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

/// Routes that describe the public API and the health service to clients such as grpcurl.
pub fn with_reflection() -> Result<Routes> {
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(weft_proto::PUBLIC_DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    Ok(Routes::new(reflection().build_v1()?).add_service(reflection().build_v1alpha()?))
}

pub fn machine_name() -> String {
    std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default().trim().into()
}

/// The name by which other machines reach a listener: its address, or this machine's name if it has them all.
pub fn host_name(listening: SocketAddr) -> String {
    match listening.ip() {
        any if any.is_unspecified() => machine_name(),
        IpAddr::V6(address) => format!("[{address}]"),
        IpAddr::V4(address) => address.to_string(),
    }
}

/// Adds a port to a host that has none.
pub fn with_port(host: &str, port: u16) -> Result<String> {
    let host = host.parse::<Ipv6Addr>().map_or_else(|_| host.into(), |address| format!("[{address}]"));
    let authority: Authority =
        host.parse().with_context(|| format!("{host:?} is not like HOST or HOST:PORT"))?;
    Ok(format!("{}:{}", authority.host(), authority.port_u16().unwrap_or(port)))
}
