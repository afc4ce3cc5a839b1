//! The back end on etcd.

use std::{path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use etcd_client::{
    Client, Compare, CompareOp, ConnectOptions, EventType, GetOptions, KeyValue, PutOptions, Txn, TxnOp,
    WatchOptions, WatchStream,
};
use futures::{StreamExt, stream::BoxStream};
use secrecy::{ExposeSecret, SecretString};

use super::{Backend, Change, Condition, LeaseId, Snapshot, Store, Write, patiently};
use crate::security::{self, PrivateKey, Unquoted, grpc_address};

/// A call to a member that has frozen must fail soon enough to try another within a lease's time.
const CALL_TIMEOUT: Duration = Duration::from_millis(1500);
/// etcd hangs up on clients that ping more often than every 5 seconds.
const PING_INTERVAL: Duration = Duration::from_secs(6);

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "etcd")]
pub struct EtcdOptions {
    /// The client URLs of etcd's members.
    #[arg(long, value_name = "URL,...", value_delimiter = ',', required = true)]
    #[arg(hide_env_values = true, value_parser = Unquoted(grpc_address))]
    pub etcd: Vec<String>,
    /// Begins every key, so that several clusters can share an etcd.
    #[arg(long, value_name = "PREFIX", default_value = "weft")]
    pub etcd_prefix: String,
    /// The user to sign in to etcd as.
    #[arg(long, value_name = "NAME", requires = "etcd_password")]
    pub etcd_user: Option<String>,
    /// That user's password.
    #[arg(long, value_name = "SECRET", requires = "etcd_user", hide_env_values = true)]
    pub etcd_password: Option<SecretString>,
    /// The authority that signed etcd's certificate, for https URLs [default: the system's]
    #[arg(long, value_name = "PEM")]
    pub etcd_ca: Option<PathBuf>,
    /// A client certificate for etcd.
    #[arg(long, value_name = "PEM", requires = "etcd_key")]
    pub etcd_cert: Option<PathBuf>,
    /// Its private key.
    #[arg(long, value_name = "PEM", requires = "etcd_cert", hide_env_values = true)]
    pub etcd_key: Option<PathBuf>,
}

struct Etcd {
    client: Client,
    prefix: String,
}

impl EtcdOptions {
    pub async fn open(&self) -> Result<Store> {
        Store::open(self.connect().await?).await.with_context(|| format!("--etcd {}", self.etcd.join(",")))
    }

    pub async fn connect(&self) -> Result<Arc<dyn Backend>> {
        let mut options = ConnectOptions::new()
            .with_timeout(CALL_TIMEOUT)
            .with_connect_timeout(CALL_TIMEOUT)
            .with_keep_alive(PING_INTERVAL, 2 * CALL_TIMEOUT)
            // A member that is cut off from the others then ends its watches instead of going silent.
            .with_require_leader(true);
        if let (Some(user), Some(password)) = (&self.etcd_user, &self.etcd_password) {
            options = options.with_user(user, password.expose_secret()).with_auto_token_refresh(true);
        }
        if self.etcd.iter().any(|url| url.starts_with("https://"))
            || self.etcd_ca.is_some()
            || self.etcd_cert.is_some()
        {
            let mut tls = security::trusting(self.etcd_ca.as_deref())?;
            if let (Some(certificate), Some(key)) = (&self.etcd_cert, &self.etcd_key) {
                let key = PrivateKey::read(key, "--etcd-key")?;
                tls = tls.identity(key.grpc_identity(&security::read_certificates(certificate)?));
            }
            options = options.with_tls(tls);
        }
        let urls: Vec<_> = self.etcd.iter().map(|url| url.trim()).collect();
        let client =
            patiently(async || Client::connect(&urls, Some(options.clone())).await.map_err(explain)).await;
        let client = client.with_context(|| format!("--etcd {}", urls.join(",")))?;
        Ok(Arc::new(Etcd { client, prefix: format!("{}/", self.etcd_prefix.trim_end_matches('/')) }))
    }
}

fn explain(error: etcd_client::Error) -> anyhow::Error {
    match error {
        etcd_client::Error::GRpcStatus(status) if std::error::Error::source(&status).is_none() => {
            anyhow!("{}", status.message())
        }
        etcd_client::Error::GRpcStatus(status) => anyhow!("{}", anyhow!(status).root_cause()),
        other => other.into(),
    }
}

/// The client's own timeout covers neither waiting for a connection nor a stream's messages.
async fn timed<T>(call: impl Future<Output = Result<T, etcd_client::Error>>) -> Result<T> {
    tokio::time::timeout(CALL_TIMEOUT, call).await.context("no member answers")?.map_err(explain)
}

fn relative_key(entry: &KeyValue, prefix_length: usize) -> String {
    String::from_utf8_lossy(&entry.key()[prefix_length..]).into()
}

#[tonic::async_trait]
impl Backend for Etcd {
    async fn snapshot(&self) -> Result<Snapshot> {
        let mut client = self.client.kv_client().max_decoding_message_size(usize::MAX);
        let response = timed(client.get(&*self.prefix, Some(GetOptions::new().with_prefix()))).await?;
        let entries = response
            .kvs()
            .iter()
            .map(|entry| (relative_key(entry, self.prefix.len()), entry.value().to_vec()));
        Ok(Snapshot {
            entries: entries.collect(),
            revision: response.header().context("etcd sent no revision")?.revision(),
        })
    }

    async fn changes(&self, after: i64) -> Result<BoxStream<'static, Result<Vec<Change>>>> {
        let options = WatchOptions::new().with_prefix().with_start_revision(after + 1);
        let mut client = self.client.watch_client().max_decoding_message_size(usize::MAX);
        let (stream, prefix_length) =
            (timed(client.watch(&*self.prefix, Some(options))).await?, self.prefix.len());
        let next = move |mut stream: WatchStream| async move {
            let response = stream.message().await.map_err(explain)?.context("etcd ended the watch")?;
            ensure!(!response.canceled(), "etcd cancelled the watch, as it does after a compaction");
            let changes = response.events().iter().filter_map(|event| {
                let value = (event.event_type() == EventType::Put).then_some(event.kv()?.value().to_vec());
                Some((relative_key(event.kv()?, prefix_length), value))
            });
            Ok(Some((changes.collect(), stream)))
        };
        Ok(futures::stream::try_unfold(stream, next).boxed())
    }

    async fn commit(&self, conditions: &[Condition], writes: &[Write]) -> Result<bool> {
        let full = |key| format!("{}{key}", self.prefix);
        let comparisons = conditions.iter().map(|Condition(key, value)| match value {
            Some(value) => Compare::value(full(key), CompareOp::Equal, value.clone()),
            None => Compare::version(full(key), CompareOp::Equal, 0),
        });
        let operations = writes.iter().map(|Write { key, value, lease }| match value {
            Some(value) => {
                TxnOp::put(full(key), value.clone(), lease.map(|lease| PutOptions::new().with_lease(lease)))
            }
            None => TxnOp::delete(full(key), None),
        });
        let transaction =
            Txn::new().when(comparisons.collect::<Vec<_>>()).and_then(operations.collect::<Vec<_>>());
        Ok(timed(self.client.kv_client().txn(transaction)).await?.succeeded())
    }

    async fn grant(&self, time_to_live: Duration) -> Result<LeaseId> {
        Ok(timed(self.client.lease_client().grant(time_to_live.as_secs() as i64, None)).await?.id())
    }

    async fn renew(&self, lease: LeaseId) -> Result<bool> {
        // Opening a keep-alive stream renews once. A new one each time needs no repair after a fault.
        timed(async {
            match self.client.lease_client().keep_alive(lease).await {
                Err(etcd_client::Error::LeaseKeepAliveError(cause)) if cause.contains("not found") => {
                    Ok(false)
                }
                outcome => outcome.map(|_| true),
            }
        })
        .await
    }

    async fn revoke(&self, lease: LeaseId) -> Result<()> {
        timed(self.client.lease_client().revoke(lease)).await.map(drop)
    }
}
