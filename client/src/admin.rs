//! `weft model`, `weft status` and `weft drain`

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result};
use comfy_table::{Table, presets};
use tonic::{service::interceptor::InterceptedService, transport::Channel};
use weft_core::{
    model::read_phrases,
    security::{ClusterAccess, Presenting},
};
use weft_proto::v1::{
    ClusterStatus, DrainWorkerRequest, GetStatusRequest, PutModelRequest, RemoveModelRequest,
    ScaleModelRequest, admin_client::AdminClient,
};

use crate::connection::{channel, explain};

const POLL_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Debug, clap::Args)]
struct Target {
    /// A controller's gRPC address.
    #[arg(long, value_name = "URL", default_value = "http://127.0.0.1:50052")]
    controller: String,
    #[command(flatten)]
    access: ClusterAccess,
}

#[derive(Debug, clap::Subcommand)]
pub enum ModelCommand {
    /// Adds a model, or replaces the one of that name. The old replicas serve until the new are ready.
    Add(Add),
    /// Lists the models.
    List(Status),
    /// Changes a model's number of replicas.
    Scale(Scale),
    /// Removes a model.
    Remove(Remove),
}

#[derive(Debug, clap::Args)]
pub struct Add {
    /// A Hugging Face id, or a folder that controllers, routers and workers all have at the same path.
    model: String,
    /// The name that requests use [default: MODEL as given]
    #[arg(long)]
    name: Option<String>,
    /// How many workers should hold it.
    #[arg(long, value_name = "N", default_value_t = 1)]
    replicas: u32,
    /// How many ranks each splits it over.
    #[arg(long, value_name = "N", default_value_t = 1)]
    tp: u32,
    /// Labels that a worker must have.
    #[arg(long, value_name = "KEY=VALUE,...", value_delimiter = ',', value_parser = parse_label)]
    selector: Vec<(String, String)>,
    /// Phrases that replies must not contain, one on each line. A reply ends before one.
    #[arg(long, value_name = "FILE")]
    blocked_phrases: Option<PathBuf>,
    /// Makes up the weights, for sizing and benchmarks.
    #[arg(long)]
    random_weights: bool,
    #[command(flatten)]
    target: Target,
}

#[derive(Debug, clap::Args)]
pub struct Scale {
    /// The model's name.
    name: String,
    /// How many workers should hold it.
    replicas: u32,
    #[command(flatten)]
    target: Target,
}

#[derive(Debug, clap::Args)]
pub struct Remove {
    /// The model's name.
    name: String,
    #[command(flatten)]
    target: Target,
}

#[derive(Debug, clap::Args)]
pub struct Status {
    /// Prints JSON instead of tables.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    target: Target,
}

#[derive(Debug, clap::Args)]
pub struct Drain {
    /// The worker's id.
    worker: String,
    /// Lets the worker be used again instead.
    #[arg(long)]
    undo: bool,
    #[command(flatten)]
    target: Target,
}

pub fn parse_label(text: &str) -> Result<(String, String)> {
    let (key, value) = text
        .split_once('=')
        .filter(|(key, _)| !key.trim().is_empty())
        .context("a label is like pool=fast")?;
    Ok((key.trim().into(), value.trim().into()))
}

impl Target {
    async fn connect(&self) -> Result<AdminClient<InterceptedService<Channel, Presenting>>> {
        let channel = channel(&self.controller, self.access.tls_ca.as_deref(), "`weft controller`").await?;
        Ok(AdminClient::with_interceptor(channel, Presenting(self.access.cluster_token.clone())))
    }
}

impl ModelCommand {
    pub async fn run(self) -> Result<()> {
        let status = match self {
            Self::List(list) => return list.print(|status| serde_json::json!(status.models), models).await,
            Self::Add(add) => add.target.connect().await?.put_model(add.request()?).await,
            Self::Scale(Scale { name, replicas, target }) => {
                target.connect().await?.scale_model(ScaleModelRequest { name, replicas }).await
            }
            Self::Remove(Remove { name, target }) => {
                target.connect().await?.remove_model(RemoveModelRequest { name }).await
            }
        };
        println!("{}", models(status.map_err(explain)?.get_ref()));
        Ok(())
    }
}

impl Add {
    fn request(&self) -> Result<PutModelRequest> {
        // The controller has another working directory.
        let folder = Path::new(&self.model).exists().then(|| std::path::absolute(&self.model)).transpose()?;
        Ok(PutModelRequest {
            model: folder.map_or_else(|| self.model.clone(), |folder| folder.to_string_lossy().into()),
            name: self.name.clone().unwrap_or_else(|| self.model.clone()),
            replicas: Some(self.replicas),
            tensor_parallel: Some(self.tp),
            selector: self.selector.iter().cloned().collect(),
            blocked_phrases: self
                .blocked_phrases
                .as_deref()
                .map(read_phrases)
                .transpose()?
                .unwrap_or_default(),
            random_weights: self.random_weights,
        })
    }
}

impl Status {
    pub async fn run(self) -> Result<()> {
        self.print(
            |status| serde_json::json!(status),
            |status| format!("{}\n\n{}", models(status), workers(status)),
        )
        .await
    }

    async fn print(
        &self,
        json: fn(&ClusterStatus) -> serde_json::Value,
        text: fn(&ClusterStatus) -> String,
    ) -> Result<()> {
        let status =
            self.target.connect().await?.get_status(GetStatusRequest {}).await.map_err(explain)?.into_inner();
        println!("{}", if self.json { json(&status).to_string() } else { text(&status) });
        Ok(())
    }
}

impl Drain {
    /// Returns once the worker is empty, so that a script can then stop it.
    pub async fn run(self) -> Result<()> {
        let (mut client, Self { worker, undo, .. }) = (self.target.connect().await?, self);
        let mut status = client.drain_worker(DrainWorkerRequest { worker: worker.clone(), undo }).await;
        while status
            .map_err(explain)?
            .get_ref()
            .workers
            .iter()
            .any(|one| one.id == worker && one.draining && !undo && one.state != "idle")
        {
            tokio::time::sleep(POLL_INTERVAL).await;
            status = client.get_status(GetStatusRequest {}).await;
        }
        println!("{worker} {}", if undo { "can be used again" } else { "is drained" });
        Ok(())
    }
}

fn table<const COLUMNS: usize>(
    header: [&str; COLUMNS],
    rows: impl Iterator<Item = [String; COLUMNS]>,
) -> String {
    Table::new().load_style(presets::NOTHING).set_header(header).add_rows(rows).trim_fmt()
}

fn models(status: &ClusterStatus) -> String {
    let rows = status.models.iter().map(|model| {
        let (ready, source) = (
            format!("{}/{}", model.ready, model.replicas),
            format!("{} @ {:.8}", model.model, model.revision),
        );
        [
            model.name.clone(),
            ready,
            model.tensor_parallel.to_string(),
            model.blocked_phrases.to_string(),
            source,
        ]
    });
    let problems = status
        .models
        .iter()
        .flat_map(|model| model.problems.iter().map(|problem| format!("\n {}: {problem}", model.name)));
    table(["MODEL", "READY", "TP", "BLOCKED PHRASES", "SOURCE"], rows) + &problems.collect::<String>()
}

fn workers(status: &ClusterStatus) -> String {
    let rows = status.workers.iter().cloned().map(|worker| {
        let labels: Vec<_> = worker.labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
        let state = worker.state + if worker.draining { ", drained" } else { "" };
        [worker.id, state, worker.model, worker.devices, worker.zone, labels.join(","), worker.url]
    });
    let leader = if status.leader.is_empty() { "none; one is being elected" } else { &status.leader };
    let unreadable = status
        .unreadable_records
        .iter()
        .map(|key| format!("\n Nothing is placed, because the record {key} cannot be read."));
    format!(
        "{}\n\n Leader: {leader}{}",
        table(["WORKER", "STATE", "MODEL", "DEVICES", "ZONE", "LABELS", "URL"], rows),
        unreadable.collect::<String>()
    )
}
