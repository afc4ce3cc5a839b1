//! The connection to one worker. A worker is in its pool exactly while its cache watch is open.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use tokio_util::sync::CancellationToken;
use tonic::{service::interceptor::InterceptedService, transport::Channel};
use weft_core::{
    cluster::{Incarnation, WorkerId},
    security::{self, Presenting},
};
use weft_proto::internal::v1::{WatchRequest, worker_client::WorkerClient};

use super::Pool;

/// A frozen or cut-off worker closes no connection, so it is pinged, and given up after these two together.
const PING_INTERVAL: Duration = Duration::from_secs(1);
const PING_TIMEOUT: Duration = Duration::from_secs(3);
const RETRY_DELAY: Duration = Duration::from_millis(250);

/// All streams to a worker share one connection. Its window is as large as HTTP/2 allows and theirs are
/// small, so that the unread events of slow clients can't use it up and stall the others.
const CONNECTION_WINDOW: u32 = i32::MAX as u32;
const STREAM_WINDOW: u32 = 8 << 10;

/// A worker that the store lists as ready.
pub struct Candidate {
    pub id: WorkerId,
    pub incarnation: Incarnation,
    pub url: String,
    pub context_length: usize,
}

pub struct Link {
    pub id: WorkerId,
    pub client: WorkerClient<InterceptedService<Channel, Presenting>>,
    /// Cancelled when the worker asks for its streams to be moved.
    pub draining: CancellationToken,
    pub(super) context_length: usize,
}

/// Keeps a worker in the pool whenever it answers, until it is both silent and unlisted.
pub async fn keep(pool: Arc<Pool>, candidate: Candidate) {
    let mut last_complaint = String::new();
    loop {
        let complaint = follow(&pool, &candidate)
            .await
            .err()
            .map(|error| error.root_cause().to_string())
            .unwrap_or_default();
        if !complaint.is_empty() && complaint != last_complaint {
            tracing::warn!(worker = candidate.id, "not routing to {}: {complaint}", candidate.url);
        }
        last_complaint = complaint;
        tokio::time::sleep(RETRY_DELAY).await;
        if !pool.still_wants(candidate.incarnation) {
            return;
        }
    }
}

/// Returns when the worker drains, and fails if it is lost or an event is.
async fn follow(pool: &Arc<Pool>, candidate: &Candidate) -> Result<()> {
    let access = &pool.settings.access;
    let endpoint = security::endpoint(&candidate.url, access.tls_ca.as_deref())?
        .connect_timeout(PING_TIMEOUT)
        .http2_keep_alive_interval(PING_INTERVAL)
        .keep_alive_timeout(PING_TIMEOUT)
        // Tokens that cross a cancellation count as errors, of which a long-lived connection sees any number.
        .http2_max_local_error_reset_streams(None)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .initial_stream_window_size(STREAM_WINDOW);
    let channel = tokio::time::timeout(2 * PING_TIMEOUT, endpoint.connect()).await??;
    // A snapshot grows with the cache, and a beam with its reply.
    let mut client = WorkerClient::with_interceptor(channel, Presenting(access.cluster_token.clone()))
        .max_decoding_message_size(usize::MAX);
    let watch = WatchRequest { revision: pool.revision.clone(), incarnation: candidate.incarnation };
    let mut events = match client.watch(watch).await {
        Err(status) if status.code() == tonic::Code::FailedPrecondition => return Ok(()),
        response => response?.into_inner(),
    };

    let snapshot = events.message().await?.context("the watch ended at once")?;
    let draining = CancellationToken::new();
    let link = Link {
        id: candidate.id.clone(),
        client,
        draining: draining.clone(),
        context_length: candidate.context_length,
    };
    let (membership, mut number) = (pool.join(link, &snapshot), snapshot.number);
    while let Some(event) = events.message().await? {
        ensure!(event.is_snapshot || event.number == number + 1, "cache events were lost");
        number = event.number;
        membership.apply(&event);
    }
    drop(membership);
    draining.cancel();
    Ok(())
}
