//! `weft model apply`

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use weft_core::model::read_text;
use weft_proto::v1::{ClusterStatus, ModelStatus, PutModelRequest};

use super::{Target, locate};

#[derive(Debug, clap::Args)]
pub struct Apply {
    /// A YAML or JSON list of models, whose keys are the arguments of `weft model add`.
    file: PathBuf,
    /// Also removes every model that the file does not have, if all that it has were accepted.
    #[arg(long)]
    prune: bool,
    #[command(flatten)]
    target: Target,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Declaration {
    model: String,
    name: Option<String>,
    revision: Option<String>,
    replicas: Option<u32>,
    tp: Option<u32>,
    #[serde(default)]
    selector: BTreeMap<String, String>,
    #[serde(default)]
    blocked_phrases: Vec<String>,
    default_preset: Option<String>,
    #[serde(default)]
    random_weights: bool,
}

impl Apply {
    pub async fn run(self) -> Result<ClusterStatus> {
        let declared = read(&self.file).with_context(|| format!("cannot use {}", self.file.display()))?;
        let before = self.target.status().await?.models;
        // One model that is refused does not hold the others up.
        let mut refusals = Vec::new();
        for model in &declared {
            if let Err(error) = self.target.put_model(&model.request(&before)?).await {
                refusals.push(format!("{}: {error:#}", model.name()));
            }
        }
        ensure!(refusals.is_empty(), "{}", refusals.join("\n"));

        let is_declared = |name: &str| declared.iter().any(|model| model.name() == name);
        for model in before.iter().filter(|model| self.prune && !is_declared(&model.name)) {
            self.target.remove_model(&model.name).await?;
            println!("Removed {}", model.name);
        }
        self.target.status().await
    }
}

fn read(path: &Path) -> Result<Vec<Declaration>> {
    // A file that was emptied by accident must not read as an order to remove everything.
    let declared: Option<Vec<Declaration>> = serde_norway::from_str(&read_text(path)?)?;
    let declared = declared.context("it is empty; write [] for no models")?;
    let mut names = BTreeSet::new();
    for model in &declared {
        ensure!(names.insert(model.name()), "it has two models named {:?}", model.name());
    }
    Ok(declared)
}

impl Declaration {
    fn name(&self) -> &str {
        self.name.as_deref().filter(|name| !name.is_empty()).unwrap_or(&self.model)
    }

    /// A Hub model stays at its commit, so that applying a file again swaps no weights.
    fn request(&self, current: &[ModelStatus]) -> Result<PutModelRequest> {
        let location = locate(&self.model)?;
        let is_on_hub = Path::new(&location).is_relative();
        let pinned =
            current.iter().find(|held| is_on_hub && held.name == self.name() && held.model == location);
        Ok(PutModelRequest {
            revision: self
                .revision
                .as_ref()
                .or(pinned.map(|held| &held.revision))
                .cloned()
                .unwrap_or_default(),
            model: location,
            name: self.name().into(),
            replicas: self.replicas,
            tensor_parallel: self.tp,
            selector: self.selector.clone(),
            blocked_phrases: self.blocked_phrases.clone(),
            default_preset: self.default_preset.clone(),
            random_weights: self.random_weights,
        })
    }
}
