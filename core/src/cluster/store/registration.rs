//! A record that lasts as long as its process does.

use std::time::Duration;

use anyhow::Result;
use serde::Serialize;
use tokio::{
    sync::watch,
    task::JoinHandle,
    time::{Instant, sleep, sleep_until},
};

use super::{Backend, Condition, LeaseId, RETRY_DELAY, Store, Write};
use crate::cluster::{Key, records::encode};

const TIME_TO_LIVE: Duration = Duration::from_secs(6);

/// Keeps a record under a lease, and writes it again under a new one if that lapses. Dropping it ends the lease.
pub struct Registration {
    value: watch::Sender<Vec<u8>>,
    keeper: JoinHandle<()>,
}

struct Keeper {
    store: Store,
    key: String,
    /// Whether the key is only taken while nobody else has it.
    waits_for_vacancy: bool,
    lease: Option<LeaseId>,
    /// What the key holds under that lease.
    written: Option<Vec<u8>>,
}

impl Store {
    /// Takes a key, even from the earlier process that had it.
    pub fn register(&self, key: Key, record: &impl Serialize) -> Registration {
        self.keep(key, record, false)
    }

    /// Takes a key whenever it is vacant. Whoever holds it is the leader.
    pub fn campaign(&self, key: Key, record: &impl Serialize) -> Registration {
        self.keep(key, record, true)
    }

    fn keep(&self, key: Key, record: &impl Serialize, waits_for_vacancy: bool) -> Registration {
        let (value, wanted) = watch::channel(encode(record));
        let keeper = Keeper {
            store: self.clone(),
            key: key.to_string(),
            waits_for_vacancy,
            lease: None,
            written: None,
        };
        Registration { value, keeper: tokio::spawn(keeper.run(wanted)) }
    }
}

impl Registration {
    pub fn update(&self, record: &impl Serialize) {
        self.value.send_replace(encode(record));
    }

    /// Removes the record now, if the store can be reached.
    pub async fn withdraw(self) {
        drop(self.value);
        let _ = tokio::time::timeout(TIME_TO_LIVE / 3, self.keeper).await;
    }
}

impl Keeper {
    async fn run(mut self, mut wanted: watch::Receiver<Vec<u8>>) {
        let mut cluster = self.store.watch();
        loop {
            // Counted from before the call: the lease's time runs from then, however late the answer comes.
            let began = Instant::now();
            let value = wanted.borrow_and_update().clone();
            let next_try = match self.refresh(value).await {
                Ok(()) => sleep_until(began + TIME_TO_LIVE / 3),
                Err(_) => sleep(RETRY_DELAY),
            };
            let is_candidate = self.waits_for_vacancy && self.written.is_none();
            tokio::select! {
                () = next_try => {}
                Ok(()) = cluster.changed(), if is_candidate => {}
                changed = wanted.changed() => if changed.is_err() { break },
            }
        }
        if let Some(lease) = self.lease {
            let _ = self.store.backend.revoke(lease).await;
        }
    }

    async fn refresh(&mut self, value: Vec<u8>) -> Result<()> {
        let backend: &dyn Backend = &*self.store.backend;
        if let Some(lease) = self.lease
            && !backend.renew(lease).await?
        {
            tracing::warn!("the lease on {} lapsed; registering again", self.key);
            (self.lease, self.written) = (None, None);
        }
        if self.lease.is_none() {
            self.lease = Some(backend.grant(TIME_TO_LIVE).await?);
        }
        if self.written.as_ref() != Some(&value) {
            let vacancy = self.waits_for_vacancy.then(|| Condition(self.key.clone(), None));
            let write = Write { key: self.key.clone(), value: Some(value.clone()), lease: self.lease };
            self.written = backend.commit(vacancy.as_slice(), &[write]).await?.then_some(value);
        }
        Ok(())
    }
}
