//! Telling routers which blocks the cache holds.

use std::{collections::HashSet, sync::Arc};

use futures::{Stream, StreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::broadcast;
use tokio_stream::wrappers::BroadcastStream;
use weft_core::blocks::BlockHash;
use weft_proto::internal::v1::CacheEvent;

/// A router that falls further behind finds a gap in the numbers, and starts again from a snapshot.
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
        let state = self.0.lock();
        let added = state.held.iter().flat_map(|hash| hash.to_bytes()).collect();
        let snapshot = CacheEvent { number: state.number, added, ..CacheEvent::default() };
        stream::iter([snapshot]).chain(
            BroadcastStream::new(state.events.subscribe()).filter_map(|event| std::future::ready(event.ok())),
        )
    }
}
