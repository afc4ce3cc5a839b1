//! The store: a small key-value interface with two back ends, and the cluster's records on top of it.

mod etcd;
mod memory;
mod registration;

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result};
use futures::{TryStreamExt, stream::BoxStream};
use serde::Serialize;
use tokio::sync::watch;

pub use self::{etcd::EtcdOptions, memory::Memory, registration::Registration};
use super::{Cluster, Key, records::encode};
use crate::telemetry::instruments::Metric;

const RETRY_DELAY: Duration = Duration::from_millis(200);
/// Long enough for etcd to elect a new leader.
const WRITE_PATIENCE: Duration = Duration::from_secs(8);

pub type LeaseId = i64;

/// A key's new value, or its removal.
pub type Change = (String, Option<Vec<u8>>);

pub struct Snapshot {
    pub entries: Vec<(String, Vec<u8>)>,
    pub revision: i64,
}

/// A key must have this value, or be absent.
#[derive(Clone, Debug)]
pub struct Condition(pub String, pub Option<Vec<u8>>);

#[derive(Clone, Debug)]
pub struct Write {
    pub key: String,
    /// None removes the key.
    pub value: Option<Vec<u8>>,
    /// The key goes when this lease ends.
    pub lease: Option<LeaseId>,
}

#[tonic::async_trait]
pub trait Backend: Send + Sync {
    async fn snapshot(&self) -> Result<Snapshot>;
    /// Every change after a revision, a transaction at a time. It fails rather than leave one out.
    async fn changes(&self, after: i64) -> Result<BoxStream<'static, Result<Vec<Change>>>>;
    /// Makes all the writes if all the conditions hold, and returns whether they did.
    async fn commit(&self, conditions: &[Condition], writes: &[Write]) -> Result<bool>;
    async fn grant(&self, time_to_live: Duration) -> Result<LeaseId>;
    /// False if the lease has ended.
    async fn renew(&self, lease: LeaseId) -> Result<bool>;
    async fn revoke(&self, lease: LeaseId) -> Result<()>;
}

#[derive(Clone)]
pub struct Store {
    backend: Arc<dyn Backend>,
    cluster: watch::Receiver<Cluster>,
}

impl Condition {
    pub fn holds(key: Key, record: &impl Serialize) -> Self {
        Self(key.to_string(), Some(encode(record)))
    }
}

impl Write {
    pub fn put(key: Key, record: &impl Serialize) -> Self {
        Self { key: key.to_string(), value: Some(encode(record)), lease: None }
    }

    pub fn remove(key: Key) -> Self {
        Self { key: key.to_string(), value: None, lease: None }
    }
}

impl Store {
    /// A store for roles that share a process.
    pub async fn in_memory() -> Self {
        Self::open(Arc::new(Memory::default())).await.expect("memory can always be read")
    }

    /// Reads all records, and from then on follows them. While the back end is away the last view stands.
    pub async fn open(backend: Arc<dyn Backend>) -> Result<Self> {
        let first = patiently(|| backend.snapshot()).await?;
        let (publisher, cluster) = watch::channel(read(&first));
        let follower = backend.clone();
        tokio::spawn(async move {
            tokio::select! {
                () = publisher.closed() => {}
                () = follow(&*follower, first.revision, &publisher) => {}
            }
        });
        Ok(Self { backend, cluster })
    }

    /// The records, now and after every change.
    pub fn watch(&self) -> watch::Receiver<Cluster> {
        self.cluster.clone()
    }

    /// The records as the back end has them at this moment, which the view may lag behind.
    pub async fn read(&self) -> Result<Cluster> {
        Ok(read(&patiently(|| self.backend.snapshot()).await?))
    }

    pub async fn commit(&self, conditions: &[Condition], writes: &[Write]) -> Result<bool> {
        patiently(|| self.backend.commit(conditions, writes)).await
    }
}

fn read(snapshot: &Snapshot) -> Cluster {
    let mut cluster = Cluster::default();
    snapshot.entries.iter().for_each(|(key, value)| cluster.apply(key, Some(value)));
    cluster
}

/// A broken watch may have missed removals, and its revision may be compacted, so it starts from a new list.
async fn follow(backend: &dyn Backend, mut revision: i64, publisher: &watch::Sender<Cluster>) {
    let connected =
        Metric("weft.store.connected", "", "1 while the process follows etcd, and else 0.").gauge();
    loop {
        connected.record(1, &[]);
        let watching = async {
            let mut changes = backend.changes(revision).await?;
            while let Some(changes) = changes.try_next().await? {
                publisher.send_modify(|cluster| {
                    changes.iter().for_each(|(key, value)| cluster.apply(key, value.as_deref()))
                });
            }
            anyhow::Ok(())
        };
        if let Err(error) = watching.await {
            tracing::warn!("lost the store, and going on from the last view: {error:#}");
        }
        connected.record(0, &[]);
        let snapshot = loop {
            tokio::time::sleep(RETRY_DELAY).await;
            if let Ok(snapshot) = backend.snapshot().await {
                break snapshot;
            }
        };
        tracing::info!("the store is back");
        revision = snapshot.revision;
        publisher.send_replace(read(&snapshot));
    }
}

async fn patiently<T, Attempt: Future<Output = Result<T>>>(attempt: impl Fn() -> Attempt) -> Result<T> {
    let began = tokio::time::Instant::now();
    loop {
        match attempt().await {
            Err(_) if began.elapsed() < WRITE_PATIENCE => tokio::time::sleep(RETRY_DELAY).await,
            outcome => return outcome.context("cannot reach etcd"),
        }
    }
}
