//! Telling routers which blocks the cache holds.

use std::{collections::HashSet, sync::Arc};

use futures::Stream;
use parking_lot::Mutex;
use tokio::sync::broadcast;
use weft_core::blocks::BlockHash;
use weft_proto::internal::v1::CacheEvent;

/// A router that falls further behind gets a new snapshot instead.
const BACKLOG: usize = 1024;

#[derive(Clone)]
pub struct CacheFeed(Arc<Mutex<State>>);

struct State {
    held: HashSet<BlockHash>,
    number: u64,
    events: broadcast::Sender<CacheEvent>,
}

impl Default for CacheFeed {
    fn default() -> Self {
        Self(Arc::new(Mutex::new(State {
            held: HashSet::new(),
            number: 0,
            events: broadcast::Sender::new(BACKLOG),
        })))
    }
}

impl CacheFeed {
    /// Takes landmarks that may have come or gone, each with whether it is held now.
    pub(crate) fn publish(&self, touched: Vec<(BlockHash, bool)>) {
        if touched.is_empty() {
            return;
        }
        let (mut state, mut event) = (self.0.lock(), CacheEvent::default());
        for (hash, is_held) in touched {
            if is_held && state.held.insert(hash) {
                event.added.extend(hash.to_bytes());
            } else if !is_held && state.held.remove(&hash) {
                event.removed.extend(hash.to_bytes());
            }
        }
        state.number += 1;
        let _ = state.events.send(CacheEvent { number: state.number, ..event });
    }

    /// A snapshot, and then each change.
    pub fn subscribe(&self) -> impl Stream<Item = CacheEvent> + use<> {
        let feed = self.clone();
        async_stream::stream! {
            loop {
                let (snapshot, mut changes) = feed.snapshot();
                yield snapshot;
                while let Ok(change) = changes.recv().await {
                    yield change;
                }
            }
        }
    }

    fn snapshot(&self) -> (CacheEvent, broadcast::Receiver<CacheEvent>) {
        let state = self.0.lock();
        let added = state.held.iter().flat_map(|hash| hash.to_bytes()).collect();
        (
            CacheEvent { number: state.number, added, removed: Vec::new(), is_snapshot: true },
            state.events.subscribe(),
        )
    }
}

#[cfg(test)]
mod tests {
    use futures::StreamExt;

    use super::*;

    #[tokio::test]
    async fn a_router_that_falls_behind_gets_a_new_snapshot() {
        let feed = CacheFeed::default();
        let mut events = feed.subscribe().boxed();
        let mut next =
            async || events.next().await.map(|event| (event.is_snapshot, event.added.len() / 16)).unwrap();
        let publish = |number: usize| feed.publish(vec![(BlockHash::root("", &number.to_le_bytes()), true)]);
        assert_eq!(next().await, (true, 0));
        publish(0);
        assert_eq!(next().await, (false, 1));
        (1..=2 * BACKLOG).for_each(publish);
        assert_eq!(next().await, (true, 2 * BACKLOG + 1));
    }
}
