//! The admin service. It only writes what the operator wants, so any controller can answer.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use tokio::net::TcpListener;
use tonic::{Request, Response, Status};
use weft_core::{
    cluster::{Cluster, Condition, Key, ModelSpec, Store, Write, check_name},
    model::ModelSource,
    net,
    request::{FieldError, check_blocked_phrases},
    security::{ClusterAccess, ServerTls},
};
use weft_proto::v1::{
    ClusterStatus, DrainWorkerRequest, GetStatusRequest, PutModelRequest, RemoveModelRequest,
    ScaleModelRequest,
    admin_server::{Admin, AdminServer},
};

use crate::{WRITES_PER_TRANSACTION, status};

const MAX_REPLICAS: u32 = 100_000;
const MAX_RANKS: u32 = 1024;

type Answer = Result<Response<ClusterStatus>, Status>;

struct AdminService {
    store: Store,
}

/// Fails at once if the service would be unprotected, and otherwise returns the future that serves it.
pub fn serve_admin(
    store: Store,
    listener: TcpListener,
    access: &ClusterAccess,
    tls: &ServerTls,
) -> Result<impl Future<Output = Result<()>> + use<>> {
    let admin = AdminServer::with_interceptor(AdminService { store }, access.guard(listener.local_addr()?)?);
    let server = tls
        .grpc_server()?
        .add_routes(net::with_reflection()?)
        .add_service(tonic_health::server::health_reporter().1);
    let serving = server.add_service(admin).serve_with_incoming(net::incoming(listener));
    Ok(async { serving.await.context("the admin server failed") })
}

fn unavailable(error: anyhow::Error) -> Status {
    Status::unavailable(format!("{error:#}"))
}

fn at_most(field: &str, value: u32, least: u32, most: u32) -> Result<usize, FieldError> {
    let problem = || FieldError::new(field, format!("must be {least} to {most}, not {value}"));
    (least..=most).contains(&value).then_some(value as usize).ok_or_else(problem)
}

fn at_commit(location: String, revision: String, random_weights: bool) -> Result<ModelSource> {
    ensure!(Path::new(&location).is_relative(), "a folder has no commits");
    // A branch or a tag could move between two workers' downloads.
    let is_commit = revision.len() == 40 && revision.bytes().all(|digit| digit.is_ascii_hexdigit());
    ensure!(is_commit, "it must be a commit's 40 hexadecimal digits");
    Ok(ModelSource { location, revision: revision.to_ascii_lowercase(), random_weights })
}

fn find<'a, T>(
    records: &'a std::collections::BTreeMap<String, T>,
    kind: &str,
    name: &str,
) -> Result<&'a T, Status> {
    records.get(name).ok_or_else(|| {
        Status::not_found(format!("there is no {kind} {:?}; see weft status", format!("{name:.200}")))
    })
}

impl AdminService {
    async fn read(&self) -> Result<Cluster, Status> {
        self.store.read().await.map_err(unavailable)
    }

    async fn change(&self, conditions: &[Condition], writes: &[Write]) -> Answer {
        if !self.store.commit(conditions, writes).await.map_err(unavailable)? {
            return Err(Status::aborted("the model was changed meanwhile; try again"));
        }
        Ok(Response::new(status::describe(&self.read().await?)))
    }
}

#[tonic::async_trait]
impl Admin for AdminService {
    async fn put_model(&self, request: Request<PutModelRequest>) -> Answer {
        let PutModelRequest {
            model,
            name,
            replicas,
            tensor_parallel,
            selector,
            blocked_phrases,
            random_weights,
            revision,
            default_preset,
        } = request.into_inner();
        let refuse =
            |field| move |error: anyhow::Error| FieldError::new(field, format!("cannot be used: {error:#}"));
        let name = check_name(if name.is_empty() { &model } else { &name }).map_err(refuse("name"))?;
        let replicas = at_most("replicas", replicas.unwrap_or(1), 0, MAX_REPLICAS)?;
        let tensor_parallel = at_most("tensor_parallel", tensor_parallel.unwrap_or(1), 1, MAX_RANKS)?;
        check_blocked_phrases(&blocked_phrases)?;
        default_preset.as_deref().map(check_name).transpose().map_err(refuse("default_preset"))?;
        let source = if revision.is_empty() {
            ModelSource::pin(&model, random_weights).await.map_err(refuse("model"))?
        } else {
            at_commit(model, revision, random_weights).map_err(refuse("revision"))?
        };
        let weight_bytes = source.inspect(tensor_parallel).await.map_err(refuse("model"))?;
        let spec = ModelSpec {
            source,
            replicas,
            tensor_parallel,
            weight_bytes,
            selector,
            blocked_phrases,
            default_preset,
        };
        self.change(&[], &[Write::put(Key::Model(&name), &spec)]).await
    }

    async fn scale_model(&self, request: Request<ScaleModelRequest>) -> Answer {
        let (ScaleModelRequest { name, replicas }, cluster) = (request.into_inner(), self.read().await?);
        let spec = find(&cluster.models, "model", &name)?;
        let scaled = ModelSpec { replicas: at_most("replicas", replicas, 0, MAX_REPLICAS)?, ..spec.clone() };
        self.change(&[Condition::holds(Key::Model(&name), spec)], &[Write::put(Key::Model(&name), &scaled)])
            .await
    }

    async fn remove_model(&self, request: Request<RemoveModelRequest>) -> Answer {
        let (name, cluster) = (request.into_inner().name, self.read().await?);
        if !cluster.unreadable.contains(&Key::Model(&name).to_string()) {
            find(&cluster.models, "model", &name)?;
        }
        self.change(&[], &[Write::remove(Key::Model(&name))]).await
    }

    async fn drain_worker(&self, request: Request<DrainWorkerRequest>) -> Answer {
        let (DrainWorkerRequest { worker, undo }, cluster) = (request.into_inner(), self.read().await?);
        let (key, incarnation) =
            (Key::Drain(&worker), find(&cluster.workers, "worker", &worker)?.incarnation);
        let own = if undo { Write::remove(key) } else { Write::put(key, &incarnation) };
        // A drain has to outlast a lapsed lease, so those of workers that are gone are cleared only here.
        let stale = cluster.drains.keys().filter(|&id| !cluster.is_draining(id) && *id != worker);
        let writes = [own].into_iter().chain(stale.map(|id| Write::remove(Key::Drain(id))));
        self.change(&[], &writes.take(WRITES_PER_TRANSACTION).collect::<Vec<_>>()).await
    }

    async fn get_status(&self, _: Request<GetStatusRequest>) -> Answer {
        Ok(Response::new(status::describe(&self.read().await?)))
    }
}
