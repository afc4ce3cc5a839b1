//! Reaching a controller's admin API.

use std::{
    error::Error,
    time::{Duration, Instant},
};

use anyhow::Result;
use tonic::{Code, Response, Status, service::interceptor::InterceptedService, transport::Channel};
use weft_core::security::{ClusterAccess, Presenting, Unquoted, grpc_address};
use weft_proto::v1::{
    ClusterStatus, GetStatusRequest, PutModelRequest, RemoveModelRequest, admin_client::AdminClient,
};

use crate::connection::{channel, explain};

const POLL_INTERVAL: Duration = Duration::from_millis(250);

type Admin = AdminClient<InterceptedService<Channel, Presenting>>;

#[derive(Debug, clap::Args)]
pub struct Target {
    /// A controller's gRPC address.
    #[arg(long, value_name = "URL", default_value = "http://127.0.0.1:50052")]
    #[arg(hide_env_values = true, value_parser = Unquoted(grpc_address))]
    controller: String,
    /// Keeps trying for this long while the controller or etcd can't be reached.
    #[arg(long, value_name = "SECONDS", default_value_t = 0)]
    patience: u32,
    #[command(flatten)]
    access: ClusterAccess,
}

impl Target {
    /// Each try has a connection of its own, so that a load balancer can give it to another controller.
    pub async fn call(
        &self,
        method: impl AsyncFn(Admin) -> Result<Response<ClusterStatus>, Status>,
    ) -> Result<ClusterStatus> {
        let deadline = Instant::now() + Duration::from_secs(self.patience.into());
        loop {
            let outage = match self.connect().await {
                Ok(admin) => match method(admin).await {
                    Ok(answer) => return Ok(answer.into_inner()),
                    Err(status) if is_outage(&status) => explain(status),
                    Err(refusal) => return Err(explain(refusal)),
                },
                Err(unreachable) => unreachable,
            };
            if Instant::now() >= deadline {
                return Err(outage);
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    async fn connect(&self) -> Result<Admin> {
        let channel = channel(&self.controller, self.access.tls_ca.as_deref(), "`weft controller`").await?;
        Ok(AdminClient::with_interceptor(channel, Presenting(self.access.cluster_token.clone())))
    }

    pub async fn status(&self) -> Result<ClusterStatus> {
        self.call(async |mut admin| admin.get_status(GetStatusRequest {}).await).await
    }

    pub async fn status_when(&self, is_awaited: impl Fn(&ClusterStatus) -> bool) -> Result<ClusterStatus> {
        loop {
            let status = self.status().await?;
            if is_awaited(&status) {
                return Ok(status);
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    pub async fn put_model(&self, request: &PutModelRequest) -> Result<ClusterStatus> {
        self.call(async |mut admin| admin.put_model(request.clone()).await).await
    }

    pub async fn remove_model(&self, name: &str) -> Result<ClusterStatus> {
        self.call(async |mut admin| admin.remove_model(RemoveModelRequest { name: name.into() }).await).await
    }
}

/// A status has a source only if the connection failed, and not if a controller sent it.
fn is_outage(status: &Status) -> bool {
    status.code() == Code::Unavailable || status.source().is_some()
}
