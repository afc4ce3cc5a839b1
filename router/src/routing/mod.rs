//! Choosing the worker that can answer soonest, which is mostly the one that holds the prefix.

mod recent;

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use parking_lot::Mutex;
use tonic::transport::{Channel, Endpoint};
use weft_core::{
    blocks::{BLOCK_TOKENS, BlockHash},
    cluster::{Capacity, WorkerId},
};
use weft_proto::internal::v1::worker_client::WorkerClient;

use self::recent::RecentBlocks;

/// An uncached token weighs more than a queued one, since computing it also slows everyone else.
const RECOMPUTE_WEIGHT: usize = 4;
/// What a decoding stream adds to a worker's load, in prompt tokens.
const STREAM_LOAD: usize = 64;

/// All streams to a worker share one connection. Its window is as large as HTTP/2 allows and theirs are
/// small, so that the unread events of slow clients can't use it up and stall the others.
const CONNECTION_WINDOW: u32 = i32::MAX as u32;
const STREAM_WINDOW: u32 = 64 << 10;

/// The workers that hold one model.
#[derive(Default)]
pub struct Pool {
    members: Mutex<Vec<Member>>,
}

pub struct Candidate<'a> {
    pub id: &'a WorkerId,
    pub address: &'a str,
    pub capacity: Capacity,
}

struct Member {
    worker: Arc<WorkerHandle>,
    address: String,
    capacity: Capacity,
    blocks: RecentBlocks,
}

pub struct WorkerHandle {
    pub id: WorkerId,
    pub client: WorkerClient<Channel>,
    load: AtomicUsize,
}

/// One stream's share of a worker's load. Dropping it gives the share back, however the stream ends.
pub struct Lease {
    pub worker: Arc<WorkerHandle>,
    load: usize,
}

impl Pool {
    pub fn set_members<'a>(&self, candidates: impl Iterator<Item = Candidate<'a>>) {
        let mut members = self.members.lock();
        let mut known = std::mem::take(&mut *members);
        members.extend(candidates.filter_map(|candidate| {
            let is_same =
                |member: &Member| member.worker.id == *candidate.id && member.address == candidate.address;
            match known.iter().position(is_same) {
                Some(index) => Some(known.swap_remove(index)),
                None => Member::connect(&candidate),
            }
        }));
    }

    pub fn len(&self) -> usize {
        self.members.lock().len()
    }

    /// The context length that every member has room for, if there is a member.
    pub fn context_length(&self) -> Option<usize> {
        self.members.lock().iter().map(|member| member.capacity.context_length).min()
    }

    /// Picks a worker for a prompt. Its blocks and load count at once, so that a burst sees itself.
    pub fn dispatch(&self, hashes: &[BlockHash], prompt_tokens: usize) -> Option<Lease> {
        let mut members = self.members.lock();
        let (member, uncached) = members
            .iter_mut()
            .map(|member| {
                let cached = member.blocks.longest_prefix(hashes) * BLOCK_TOKENS;
                (member, prompt_tokens - cached)
            })
            .min_by_key(|(member, uncached)| {
                member.worker.load.load(Relaxed) + RECOMPUTE_WEIGHT * uncached
            })?;
        member.blocks.touch(hashes);
        Some(Lease::new(member.worker.clone(), STREAM_LOAD + uncached))
    }
}

impl Member {
    fn connect(candidate: &Candidate) -> Option<Self> {
        let endpoint = Endpoint::from_shared(format!("http://{}", candidate.address))
            .inspect_err(|error| tracing::warn!(worker = candidate.id, %error, "unusable worker address"))
            .ok()?
            .initial_connection_window_size(CONNECTION_WINDOW)
            .initial_stream_window_size(STREAM_WINDOW);
        // A beam with top logprobs arrives as one event, which grows with the reply.
        let client = WorkerClient::new(endpoint.connect_lazy()).max_decoding_message_size(usize::MAX);
        Some(Self {
            worker: Arc::new(WorkerHandle { id: candidate.id.clone(), client, load: AtomicUsize::new(0) }),
            address: candidate.address.into(),
            capacity: candidate.capacity,
            blocks: RecentBlocks::new(candidate.capacity.cache_blocks),
        })
    }
}

impl Lease {
    fn new(worker: Arc<WorkerHandle>, load: usize) -> Self {
        worker.load.fetch_add(load, Relaxed);
        Self { worker, load }
    }

    /// The share of a stream on the same worker that has no prompt left to compute.
    pub fn decoding(&self) -> Self {
        Self::new(self.worker.clone(), STREAM_LOAD)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.worker.load.fetch_sub(self.load, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pool(workers: usize) -> Pool {
        let ids: Vec<_> = (0..workers).map(|index| index.to_string()).collect();
        let capacity = Capacity { cache_blocks: 1000, context_length: 1000 };
        let pool = Pool::default();
        pool.set_members(ids.iter().map(|id| Candidate { id, address: "127.0.0.1:1", capacity }));
        pool
    }

    fn dispatch(pool: &Pool, topic: u32) -> Lease {
        let hashes: Vec<_> = BlockHash::root("").chain(&[topic; 160]).collect();
        pool.dispatch(&hashes, 165).unwrap()
    }

    #[tokio::test]
    async fn a_prefix_returns_to_the_worker_that_has_it() {
        let pool = pool(3);
        let first: Vec<_> = (0..3).map(|topic| dispatch(&pool, topic)).collect();
        let ids: Vec<_> = first.into_iter().map(|lease| lease.worker.id.clone()).collect();
        assert_eq!(ids, ["0", "1", "2"]);
        for topic in [2, 0, 1] {
            assert_eq!(dispatch(&pool, topic).worker.id, ids[topic as usize]);
        }
    }

    #[tokio::test]
    async fn a_burst_with_one_prefix_spills_over_and_its_load_is_given_back() {
        let pool = pool(4);
        let leases: Vec<_> = (0..200).map(|_| dispatch(&pool, 7)).collect();
        let loads =
            || pool.members.lock().iter().map(|member| member.worker.load.load(Relaxed)).collect::<Vec<_>>();
        assert!(loads().iter().all(|&load| load > 40 * STREAM_LOAD), "{:?}", loads());
        drop(leases);
        assert_eq!(loads(), [0; 4]);
    }
}
