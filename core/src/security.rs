//! Credentials and TLS.

mod arguments;
mod secret;

use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, anyhow, ensure};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        ServerConfig,
        crypto::ring,
        pki_types::{CertificateDer, pem::PemObject},
    },
};
use tonic::{
    Request, Status,
    metadata::MetadataMap,
    service::Interceptor,
    transport::{Certificate, ClientTlsConfig, Endpoint, Server, ServerTlsConfig},
};

pub use self::{
    arguments::{Unquoted, grpc_address, hide_stray_secret},
    secret::{PrivateKey, Secret, SecretList, SecretUrl},
};
use crate::model::read_text;

pub const AUTHORIZATION: &str = "authorization";

/// Adds a secret to outgoing calls.
#[derive(Clone)]
pub struct Presenting(pub Option<Secret>);

/// Demands a secret of incoming calls.
#[derive(Clone)]
pub struct Demanding(Option<blake3::Hash>);

/// How a role protects its own ports.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Security")]
pub struct ServerTls {
    /// Serves TLS with this certificate chain.
    #[arg(long, value_name = "PEM", requires = "tls_key")]
    pub tls_cert: Option<PathBuf>,
    /// Its private key.
    #[arg(long, value_name = "PEM", requires = "tls_cert", hide_env_values = true)]
    pub tls_key: Option<PathBuf>,
}

/// How a role, or an operator, is let in by another role.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Security")]
pub struct ClusterAccess {
    /// The secret that routers, workers, controllers and operators share.
    #[arg(long, value_name = "SECRET", hide_env_values = true, value_parser = Unquoted(Secret::new))]
    pub cluster_token: Option<Secret>,
    /// The authority that signed the other roles' certificates [default: the system's]
    #[arg(long, value_name = "PEM")]
    pub tls_ca: Option<PathBuf>,
}

/// Stands for the secret in an Authorization header. Digests are compared in constant time.
pub fn digest(header: &[u8]) -> blake3::Hash {
    let (scheme, secret) = header.split_at_checked("Bearer ".len()).unwrap_or_default();
    let secret = if scheme.eq_ignore_ascii_case(b"Bearer ") { secret } else { b"" };
    blake3::derive_key("weft credential", secret).into()
}

pub fn presented(metadata: &MetadataMap) -> &[u8] {
    metadata.get(AUTHORIZATION).map_or(b"", |header| header.as_bytes())
}

impl Interceptor for Presenting {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some(secret) = &self.0 {
            request.metadata_mut().insert(AUTHORIZATION, secret.metadata());
        }
        Ok(request)
    }
}

impl Interceptor for Demanding {
    fn call(&mut self, request: Request<()>) -> Result<Request<()>, Status> {
        if self.0.is_some_and(|expected| expected != digest(presented(request.metadata()))) {
            return Err(Status::unauthenticated(
                "the cluster token is missing or wrong; see --cluster-token",
            ));
        }
        Ok(request)
    }
}

impl ClusterAccess {
    /// Shows, nearly always, that two tokens differ. At 16 bits it is of no use for finding one.
    pub fn token_check(&self) -> Option<u16> {
        self.cluster_token
            .as_ref()
            .map(|secret| u16::from_le_bytes(secret.digest().as_bytes().as_chunks().0[0]))
    }

    /// The guard for an internal service, which only loopback may do without.
    pub fn guard(&self, listening: SocketAddr) -> Result<Demanding> {
        ensure!(
            self.cluster_token.is_some() || listening.ip().is_loopback(),
            "--host {} can be reached from other machines, so it needs --cluster-token",
            listening.ip()
        );
        Ok(Demanding(self.cluster_token.as_ref().map(Secret::digest)))
    }
}

impl ServerTls {
    pub fn scheme(&self) -> &'static str {
        if self.tls_cert.is_some() { "https" } else { "http" }
    }

    /// The certificate chain and its key.
    fn pems(&self) -> Result<Option<(String, PrivateKey)>> {
        let Some((certificate, key)) = self.tls_cert.as_deref().zip(self.tls_key.as_deref()) else {
            return Ok(None);
        };
        Ok(Some((read_certificates(certificate)?, PrivateKey::read(key, "--tls-key")?)))
    }

    pub fn grpc_server(&self) -> Result<Server> {
        let Some((certificate, key)) = self.pems()? else { return Ok(Server::builder()) };
        let config = ServerTlsConfig::new().identity(key.grpc_identity(&certificate));
        Server::builder().tls_config(config).context(UNUSABLE_IDENTITY)
    }

    #[expect(
        deprecated,
        reason = "tonic is built on ring, and the alternative is a second cryptography library"
    )]
    pub fn acceptor(&self) -> Result<Option<TlsAcceptor>> {
        let build = |(certificate, key): (String, PrivateKey)| {
            let chain = CertificateDer::pem_slice_iter(certificate.as_bytes()).collect::<Result<_, _>>()?;
            anyhow::Ok(
                Arc::new(
                    ServerConfig::builder_with_provider(Arc::new(ring::default_provider()))
                        .with_safe_default_protocol_versions()?
                        .with_no_client_auth()
                        .with_single_cert(chain, key.der())?,
                )
                .into(),
            )
        };
        self.pems()?.map(build).transpose().context(UNUSABLE_IDENTITY)
    }
}

const UNUSABLE_IDENTITY: &str = "--tls-cert and --tls-key are not a PEM certificate and its key";

pub fn trusting(authority: Option<&Path>) -> Result<ClientTlsConfig> {
    let Some(path) = authority else { return Ok(ClientTlsConfig::new().with_native_roots()) };
    Ok(ClientTlsConfig::new().ca_certificate(Certificate::from_pem(read_certificates(path)?)))
}

/// Reads a PEM file of certificates. It may hold a private key too, which a later parser's error would quote.
pub fn read_certificates(path: &Path) -> Result<String> {
    let pem = read_text(path)?;
    let certificates: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem.as_bytes()).collect();
    ensure!(certificates.is_ok_and(|all| !all.is_empty()), "{} has no PEM certificate", path.display());
    Ok(pem)
}

/// A gRPC server's address, with TLS if the URL is https.
pub fn endpoint(url: &str, authority: Option<&Path>) -> Result<Endpoint> {
    let endpoint = Endpoint::from_shared(url.to_owned()).map_err(|_| anyhow!("{url} is not a URL"))?;
    if url.starts_with("https://") { Ok(endpoint.tls_config(trusting(authority)?)?) } else { Ok(endpoint) }
}
