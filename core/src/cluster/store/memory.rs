//! The back end for roles that share a process.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::{Result, ensure};
use futures::{StreamExt, stream::BoxStream};
use tokio::{sync::watch, time::Instant};

use super::{Backend, Change, Condition, LeaseId, Snapshot, Write};

#[derive(Default)]
pub struct Memory(Arc<watch::Sender<State>>);

#[derive(Default)]
struct State {
    entries: BTreeMap<String, (Vec<u8>, Option<LeaseId>)>,
    /// Each transaction's changes. A revision is a length of this.
    history: Vec<Vec<Change>>,
    /// Each lease's time to live, and its end.
    leases: BTreeMap<LeaseId, (Duration, Instant)>,
    granted: LeaseId,
}

impl State {
    fn write(&mut self, writes: &[Write]) {
        for Write { key, value, lease } in writes.iter().cloned() {
            match value {
                Some(value) => self.entries.insert(key, (value, lease)),
                None => self.entries.remove(&key),
            };
        }
        self.history.push(writes.iter().map(|write| (write.key.clone(), write.value.clone())).collect());
    }

    fn end(&mut self, lease: LeaseId) {
        self.leases.remove(&lease);
        let held = self.entries.iter().filter(|(_, entry)| entry.1 == Some(lease));
        let removals: Vec<_> =
            held.map(|(key, _)| Write { key: key.clone(), value: None, lease: None }).collect();
        if !removals.is_empty() {
            self.write(&removals);
        }
    }
}

impl Memory {
    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut outcome = None;
        self.0.send_modify(|state| outcome = Some(change(state)));
        outcome.expect("the change has run")
    }
}

#[tonic::async_trait]
impl Backend for Memory {
    async fn snapshot(&self) -> Result<Snapshot> {
        let state = self.0.borrow();
        let entries = state.entries.iter().map(|(key, (value, _))| (key.clone(), value.clone())).collect();
        Ok(Snapshot { entries, revision: state.history.len() as i64 })
    }

    async fn changes(&self, after: i64) -> Result<BoxStream<'static, Result<Vec<Change>>>> {
        let next = async |(mut state, seen): (watch::Receiver<State>, usize)| {
            let changes =
                state.wait_for(|state| state.history.len() > seen).await.ok()?.history[seen].clone();
            Some((Ok(changes), (state, seen + 1)))
        };
        Ok(futures::stream::unfold((self.0.subscribe(), after as usize), next).boxed())
    }

    async fn commit(&self, conditions: &[Condition], writes: &[Write]) -> Result<bool> {
        self.change(|state| {
            let holds = |Condition(key, value): &Condition| {
                state.entries.get(key).map(|entry| &entry.0) == value.as_ref()
            };
            if !conditions.iter().all(holds) {
                return Ok(false);
            }
            ensure!(
                writes.iter().flat_map(|write| write.lease).all(|id| state.leases.contains_key(&id)),
                "the lease has ended"
            );
            state.write(writes);
            Ok(true)
        })
    }

    async fn grant(&self, time_to_live: Duration) -> Result<LeaseId> {
        let lease = self.change(|state| {
            state.granted += 1;
            state.leases.insert(state.granted, (time_to_live, Instant::now() + time_to_live));
            state.granted
        });
        let state = self.0.clone();
        tokio::spawn(async move {
            let end = || state.borrow().leases.get(&lease).map(|&(_, end)| end);
            while let Some(end) = end().filter(|&end| end > Instant::now()) {
                tokio::time::sleep_until(end).await;
            }
            state.send_modify(|state| state.end(lease));
        });
        Ok(lease)
    }

    async fn renew(&self, lease: LeaseId) -> Result<bool> {
        Ok(self.change(|state| {
            state
                .leases
                .get_mut(&lease)
                .map(|(time_to_live, end)| *end = Instant::now() + *time_to_live)
                .is_some()
        }))
    }

    async fn revoke(&self, lease: LeaseId) -> Result<()> {
        self.change(|state| state.end(lease));
        Ok(())
    }
}
