//! The workers that serve one model, as far as this router can reach them.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use parking_lot::Mutex;
use tokio::sync::watch;
use weft_core::{cluster::Incarnation, security::ClusterAccess};
use weft_proto::internal::v1::CacheEvent;

use super::{
    Policy, Prompt, Slot, Table, Ticket,
    link::{self, Candidate, Link},
};

#[derive(Clone)]
pub struct PoolSettings {
    pub policy: Policy,
    pub access: ClusterAccess,
    /// Pulses whenever a worker joins or leaves any pool.
    pub changed: watch::Sender<()>,
}

pub struct Pool {
    pub(super) revision: String,
    pub(super) settings: PoolSettings,
    state: Mutex<State>,
}

struct State {
    table: Table,
    members: BTreeMap<Slot, Arc<Link>>,
    context_length: Option<usize>,
    /// The workers that are watched, each with whether the store still lists it.
    watched: HashMap<Incarnation, bool>,
}

/// A worker's place in the pool. Dropping it takes the worker out.
pub(super) struct Membership {
    pool: Arc<Pool>,
    slot: Slot,
}

/// One stream's share of a worker's load. Dropping it gives the share back, however the stream ends.
pub struct Lease {
    pub link: Arc<Link>,
    pool: Arc<Pool>,
    ticket: Option<Ticket>,
}

impl Pool {
    pub fn new(revision: String, settings: PoolSettings) -> Arc<Self> {
        let state = State {
            table: Table::new(settings.policy),
            members: BTreeMap::new(),
            context_length: None,
            watched: HashMap::new(),
        };
        Arc::new(Self { revision, settings, state: Mutex::new(state) })
    }

    /// Takes the store's list. A worker that is no longer on it stays for as long as it answers, so a lease
    /// that lapses while etcd is in trouble costs nothing.
    pub fn set_listed(self: &Arc<Self>, candidates: impl Iterator<Item = Candidate>) {
        let watched = &mut self.state.lock().watched;
        watched.values_mut().for_each(|is_listed| *is_listed = false);
        for candidate in candidates {
            if watched.insert(candidate.incarnation, true).is_none() {
                tokio::spawn(link::keep(self.clone(), candidate));
            }
        }
    }

    /// Whether a worker that can't be reached is still worth trying. If not, it is forgotten.
    pub(super) fn still_wants(&self, incarnation: Incarnation) -> bool {
        let watched = &mut self.state.lock().watched;
        watched.retain(|&other, &mut is_listed| is_listed || other != incarnation);
        watched.contains_key(&incarnation)
    }

    pub(super) fn join(self: &Arc<Self>, link: Link, snapshot: &CacheEvent) -> Membership {
        let slot = self.change_members(|state| {
            let slot = state.table.add();
            state.table.apply(slot, snapshot);
            state.members.insert(slot, Arc::new(link));
            slot
        });
        Membership { pool: self.clone(), slot }
    }

    fn change_members<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let outcome = change(&mut state);
        state.context_length = state.members.values().map(|link| link.context_length).min();
        drop(state);
        self.settings.changed.send_replace(());
        outcome
    }

    pub fn len(&self) -> usize {
        self.state.lock().members.len()
    }

    /// The context length that every member has room for, if there is a member.
    pub fn context_length(&self) -> Option<usize> {
        self.state.lock().context_length
    }

    /// Picks a worker other than those of the avoided links.
    pub fn dispatch(self: &Arc<Self>, prompt: &Prompt, avoided: &[Arc<Link>]) -> Option<Lease> {
        let State { table, members, .. } = &mut *self.state.lock();
        let ticket =
            table.dispatch(prompt, |slot| !avoided.iter().any(|link| Arc::ptr_eq(link, &members[&slot])))?;
        Some(Lease { link: members[&ticket.slot].clone(), pool: self.clone(), ticket: Some(ticket) })
    }

    /// Like [`Self::dispatch`], but waits for a worker.
    pub async fn dispatch_eventually(self: &Arc<Self>, prompt: &Prompt, avoided: &[Arc<Link>]) -> Lease {
        let mut changes = self.settings.changed.subscribe();
        loop {
            if let Some(lease) = self.dispatch(prompt, avoided) {
                return lease;
            }
            changes.changed().await.expect("the pool has a sender");
        }
    }
}

impl Membership {
    pub fn apply(&self, event: &CacheEvent) {
        self.pool.state.lock().table.apply(self.slot, event);
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        self.pool.change_members(|state| {
            state.table.remove(self.slot);
            state.members.remove(&self.slot);
        });
    }
}

impl Lease {
    /// A lease for another choice of the same request.
    pub fn sibling(&self) -> Self {
        let ticket = self.ticket.as_ref().map(|ticket| self.pool.state.lock().table.sibling(ticket));
        Self { link: self.link.clone(), pool: self.pool.clone(), ticket }
    }

    pub fn predicted_tokens(&self) -> usize {
        self.ticket.as_ref().map_or(0, Ticket::predicted_tokens)
    }

    pub fn begin_decoding(&mut self) {
        if let Some(ticket) = &mut self.ticket {
            self.pool.state.lock().table.begin_decoding(ticket);
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket.take() {
            self.pool.state.lock().table.release(ticket);
        }
    }
}
