//! `weft model`, `weft status` and `weft drain`

mod apply;
mod drain;
mod target;

use std::{
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use comfy_table::{Table, presets};
use weft_core::model::read_phrases;
use weft_proto::v1::{ClusterStatus, PutModelRequest, ScaleModelRequest};

pub use self::drain::Drain;
use self::{apply::Apply, target::Target};

#[derive(Debug, clap::Subcommand)]
pub enum ModelCommand {
    /// Adds a model, or replaces the one of that name. The old replicas serve until the new are ready.
    Add(Add),
    /// Adds or replaces all the models that a file declares.
    Apply(Apply),
    /// Lists the models.
    List(Status),
    /// Changes a model's number of replicas.
    Scale(Scale),
    /// Removes a model.
    Remove(Remove),
    /// Waits until a model has a ready replica, or fails with the reason why it has none.
    Wait(Wait),
}

#[derive(Debug, clap::Args)]
pub struct Add {
    /// A Hugging Face id, or a folder that controllers, routers and workers all have at the same path.
    model: String,
    /// The name that requests use [default: MODEL as given]
    #[arg(long)]
    name: Option<String>,
    /// The Hub commit to serve [default: the one that main names]
    #[arg(long, value_name = "COMMIT")]
    revision: Option<String>,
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
    /// The preset that fills the sampling fields which a request leaves unset: a built-in one, or the routers' own.
    #[arg(long, value_name = "NAME")]
    default_preset: Option<String>,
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
pub struct Wait {
    /// The model's name.
    name: String,
    /// When to give up.
    #[arg(long, value_name = "SECONDS", default_value_t = 600)]
    timeout: u32,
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

pub fn parse_label(text: &str) -> Result<(String, String)> {
    let (key, value) = text
        .split_once('=')
        .filter(|(key, _)| !key.trim().is_empty())
        .context("a label is like pool=fast")?;
    Ok((key.trim().into(), value.trim().into()))
}

impl ModelCommand {
    pub async fn run(self) -> Result<()> {
        let status = match self {
            Self::List(list) => return list.print(|status| serde_json::json!(status.models), models).await,
            Self::Add(add) => add.target.put_model(&add.request()?).await,
            Self::Apply(apply) => apply.run().await,
            Self::Scale(Scale { name, replicas, target }) => {
                let request = ScaleModelRequest { name, replicas };
                target.call(async |mut admin| admin.scale_model(request.clone()).await).await
            }
            Self::Remove(Remove { name, target }) => target.remove_model(&name).await,
            Self::Wait(wait) => wait.run().await,
        };
        println!("{}", models(&status?));
        Ok(())
    }
}

impl Wait {
    async fn run(self) -> Result<ClusterStatus> {
        let Self { name, timeout, target } = self;
        let deadline = Instant::now() + Duration::from_secs(timeout.into());
        let is_served =
            |status: &ClusterStatus| status.models.iter().any(|model| model.name == name && model.ready > 0);
        let status = target.status_when(|status| is_served(status) || Instant::now() >= deadline).await?;
        ensure!(is_served(&status), "no worker serves {name:?} after {timeout} seconds\n{}", models(&status));
        Ok(status)
    }
}

/// A Hub id as it is, and a folder in full, since the controller has another working directory.
fn locate(model: &str) -> Result<String> {
    let folder = Path::new(model).exists().then(|| std::path::absolute(model)).transpose()?;
    Ok(folder.map_or_else(|| model.into(), |folder| folder.to_string_lossy().into()))
}

impl Add {
    fn request(&self) -> Result<PutModelRequest> {
        Ok(PutModelRequest {
            model: locate(&self.model)?,
            revision: self.revision.clone().unwrap_or_default(),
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
            default_preset: self.default_preset.clone(),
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
        let status = self.target.status().await?;
        println!("{}", if self.json { json(&status).to_string() } else { text(&status) });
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
            model.default_preset().into(),
            source,
        ]
    });
    let problems = status
        .models
        .iter()
        .flat_map(|model| model.problems.iter().map(|problem| format!("\n {}: {problem}", model.name)));
    table(["MODEL", "READY", "TP", "BLOCKED PHRASES", "PRESET", "SOURCE"], rows)
        + &problems.collect::<String>()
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
