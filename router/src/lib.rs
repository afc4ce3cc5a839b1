//! The router: Weft's gRPC and HTTP front ends, and all that lies between text and a worker's tokens.
//!
//! A request is checked and rendered (`request`, `prompt`, `structure`), sent to a worker (`routing`, `reply`, `failover`), and its tokens
//! are turned back into text (`output`).

mod ask;
mod caller;
mod catalog;
mod deadline;
mod failover;
mod grpc;
mod http;
mod options;
mod output;
mod prompt;
mod protocol;
mod reply;
mod request;
mod routing;
mod structure;
mod telemetry;
mod tools;

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result};
use axum::http::HeaderValue;
use tokio::{net::TcpListener, sync::Semaphore};
use tokio_util::sync::CancellationToken;
use weft_core::{
    cluster::Store,
    request::Presets,
    security::{ClusterAccess, ServerTls},
};

use self::{caller::ApiKeys, catalog::Catalog, routing::PoolSettings};
pub use self::{
    catalog::Readiness,
    options::RouterOptions,
    routing::{Policy, Prompt, Slot, Table, Ticket},
};

/// How long replies get to finish once the router is told to stop.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(30);
/// How long their last pieces then get to leave.
const SHUTDOWN_FLUSH: Duration = Duration::from_secs(1);

pub struct Router {
    catalog: Catalog,
    presets: Arc<Presets>,
    api_keys: ApiKeys,
    cors_origins: Vec<HeaderValue>,
    tls: ServerTls,
    /// A permit for each choice that may be generated at once.
    streams: Arc<Semaphore>,
    /// Ends every open reply with CANCELLED.
    giving_up: CancellationToken,
}

impl Router {
    pub fn new(store: &Store, presets: Presets, options: RouterOptions, access: ClusterAccess) -> Arc<Self> {
        let router = Self {
            catalog: Catalog::follow(
                store,
                PoolSettings { policy: options.routing, access, changed: Default::default() },
            ),
            presets: Arc::new(presets),
            api_keys: ApiKeys::new(&options.api_keys),
            cors_origins: options.cors_origins,
            tls: options.tls,
            streams: Arc::new(Semaphore::new(options.max_streams.get() as usize)),
            giving_up: CancellationToken::new(),
        };
        telemetry::observe(&router);
        Arc::new(router)
    }

    /// Ends every open reply now, as when no worker is left to finish one.
    pub fn give_up(&self) {
        self.giving_up.cancel();
    }

    /// Follows which models can be served.
    pub fn readiness(&self) -> Readiness {
        self.catalog.readiness()
    }

    /// Serves both APIs until `stop` is cancelled and the open replies have ended.
    pub async fn serve(
        self: Arc<Self>,
        http: TcpListener,
        grpc: TcpListener,
        stop: CancellationToken,
    ) -> Result<()> {
        let http =
            async { http::serve(self.clone(), http, stop.clone()).await.context("the HTTP server failed") };
        let grpc =
            async { grpc::serve(self.clone(), grpc, stop.clone()).await.context("the gRPC server failed") };
        let out_of_patience = async {
            stop.cancelled().await;
            tokio::time::sleep(SHUTDOWN_GRACE).await;
            self.give_up();
            tokio::time::sleep(SHUTDOWN_FLUSH).await;
        };
        tokio::select! {
            served = futures::future::try_join(http, grpc) => served.map(drop),
            () = out_of_patience => Ok(()),
        }
    }
}
