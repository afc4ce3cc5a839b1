//! The router's view of the cluster: each model's text machinery, and the workers that hold it.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::{Result, bail};
use parking_lot::RwLock;
use tokio::sync::watch;
use tonic::Status;
use weft_core::{
    cluster::{Cluster, Store, WorkerState},
    model::{Metadata, ModelSource, Tokenizer, Weights},
    request::{FieldError, Presets},
};
use weft_proto::v1;

use crate::{
    output::Phrases,
    prompt::Prompter,
    protocol::Protocol,
    routing::{Candidate, Pool, PoolSettings},
    telemetry::{Call, ModelCounts},
    tools,
};

const LOAD_RETRY_DELAY: Duration = Duration::from_secs(10);

/// One version of a model.
pub struct Model {
    pub name: String,
    pub source: ModelSource,
    pub metadata: Metadata,
    pub tokenizer: Arc<Tokenizer>,
    pub prompter: Prompter,
    pub protocol: Arc<Protocol>,
    pub pool: Arc<Pool>,
}

/// A model that has workers now.
#[derive(Clone)]
pub struct Served {
    pub model: Arc<Model>,
    pub context_length: usize,
    pub blocked_phrases: Option<Arc<Phrases>>,
    default_preset: Option<String>,
}

/// All that goes by one name. While a spec changes, two versions have workers.
struct Entry {
    /// The wanted version is last.
    versions: Vec<Version>,
    phrases: Vec<String>,
    blocked_phrases: Option<Arc<Phrases>>,
    default_preset: Option<String>,
    counts: Arc<ModelCounts>,
}

struct Version {
    source: ModelSource,
    pool: Arc<Pool>,
    /// None while its files are read, and then the model or why they could not be.
    model: watch::Receiver<Option<Result<Arc<Model>, String>>>,
}

#[derive(Clone)]
pub struct Catalog {
    entries: Arc<RwLock<BTreeMap<String, Entry>>>,
    settings: PoolSettings,
}

/// Follows which models can be served.
pub struct Readiness {
    catalog: Catalog,
    changes: watch::Receiver<()>,
}

impl Catalog {
    pub fn follow(store: &Store, settings: PoolSettings) -> Self {
        let catalog = Self { entries: Arc::default(), settings };
        let (mut cluster, follower) = (store.watch(), catalog.clone());
        catalog.update(&cluster.borrow_and_update());
        tokio::spawn(async move {
            while cluster.changed().await.is_ok() {
                follower.update(&cluster.borrow_and_update());
            }
        });
        catalog
    }

    fn update(&self, cluster: &Cluster) {
        let mut entries = self.entries.write();
        for name in cluster.models.keys() {
            entries.entry(name.clone()).or_insert_with(|| Entry::new(name));
        }
        entries.retain(|name, entry| {
            entry.update(name, cluster, &self.settings);
            cluster.models.contains_key(name)
        });
        drop(entries);
        self.settings.changed.send_replace(());
    }

    pub fn readiness(&self) -> Readiness {
        Readiness { catalog: self.clone(), changes: self.settings.changed.subscribe() }
    }

    /// Like [`Self::find`], and tells the call which model it is for, even if no worker has that now.
    pub fn find_for(&self, call: &Call, name: &str) -> Result<Served, Status> {
        if let Some((_, entry)) = named(&self.entries.read(), name) {
            call.set_model(&entry.counts);
        }
        self.find(name)
    }

    pub fn find(&self, name: &str) -> Result<Served, Status> {
        let entries = self.entries.read();
        match named(&entries, name) {
            Some((name, entry)) => entry.served().ok_or_else(|| match entry.failure() {
                Some(reason) => Status::unavailable(format!("model {name:?} could not be loaded: {reason}")),
                None => unavailable(name),
            }),
            None if entries.is_empty() => Err(Status::unavailable("no model has been added yet")),
            None => {
                let served = entries.keys().map(String::as_str).collect::<Vec<_>>().join(", ");
                if name.is_empty() {
                    return Err(FieldError::new(
                        "model",
                        format!("must be given, since there are several: {served}"),
                    )
                    .into());
                }
                Err(Status::not_found(format!(
                    "model {:?} is not served here; try {served}",
                    format!("{name:.200}")
                )))
            }
        }
    }

    pub fn list(&self, presets: &Presets) -> Vec<v1::Model> {
        let describe = |served: Served| v1::Model {
            name: served.model.name.clone(),
            context_length: served.context_length as u32,
            vocab_size: served.model.metadata.vocab_size as u32,
            workers: served.model.pool.len() as u32,
            default_sampling: served.default_sampling(presets).ok(),
        };
        self.entries.read().values().filter_map(Entry::served).map(describe).collect()
    }

    /// Each model's totals and how many workers serve it, even if none does.
    pub fn census(&self) -> Vec<(Arc<ModelCounts>, usize)> {
        let workers = |entry: &Entry| entry.served().map_or(0, |served| served.model.pool.len());
        self.entries.read().values().map(|entry| (entry.counts.clone(), workers(entry))).collect()
    }
}

/// An empty name stands for the only model.
fn named<'a>(entries: &'a BTreeMap<String, Entry>, name: &str) -> Option<(&'a String, &'a Entry)> {
    let only = entries.iter().next().filter(|_| name.is_empty() && entries.len() == 1);
    only.or_else(|| entries.get_key_value(name))
}

pub fn unavailable(name: &str) -> Status {
    Status::unavailable(format!("no worker can serve model {name:?} now"))
}

impl Served {
    /// What the sampling fields that a request leaves unset fall back to.
    pub fn default_sampling(&self, presets: &Presets) -> Result<v1::Sampling, Status> {
        presets.model_defaults(self.default_preset.as_deref(), &self.model.metadata.recommended).map_err(
            |error| {
                Status::failed_precondition(format!(
                    "this router lacks a preset of model {:?}: {error}",
                    self.model.name
                ))
            },
        )
    }
}

impl Entry {
    fn new(name: &str) -> Self {
        let (versions, phrases, blocked_phrases, default_preset) = Default::default();
        Self { versions, phrases, blocked_phrases, default_preset, counts: ModelCounts::new(name) }
    }

    fn update(&mut self, name: &str, cluster: &Cluster, settings: &PoolSettings) {
        let spec = cluster.models.get(name);
        let holders = || {
            cluster.workers.iter().filter_map(|(id, record)| match &record.state {
                WorkerState::Ready(held, capacity) if held.model == name && spec.is_some() => {
                    let (incarnation, context_length) = (record.incarnation, capacity.context_length);
                    Some((
                        &held.source,
                        Candidate { id: id.clone(), incarnation, url: record.url.clone(), context_length },
                    ))
                }
                _ => None,
            })
        };
        let wanted = spec.map(|spec| &spec.source);
        for source in holders().map(|(source, _)| source).chain(wanted) {
            if self.versions.iter().all(|version| version.source != *source) {
                self.versions.push(Version::load(name.into(), source.clone(), settings.clone()));
            }
        }
        self.versions.retain(|version| {
            let own =
                || holders().filter(|(source, _)| **source == version.source).map(|(_, candidate)| candidate);
            version.pool.set_listed(own());
            Some(&version.source) == wanted || own().next().is_some() || version.pool.len() > 0
        });
        self.versions.sort_by_key(|version| Some(&version.source) == wanted);
        self.default_preset = spec.and_then(|spec| spec.default_preset.clone());
        if let Some(spec) = spec.filter(|spec| spec.blocked_phrases != self.phrases) {
            (self.phrases, self.blocked_phrases) =
                (spec.blocked_phrases.clone(), Phrases::new(&spec.blocked_phrases).map(Arc::new));
        }
    }

    /// The version with the most workers, so that the first new replica is not handed all the load.
    fn served(&self) -> Option<Served> {
        let loaded = self.versions.iter().filter_map(|version| version.model.borrow().clone()?.ok());
        let model = loaded.max_by_key(|model| model.pool.len())?;
        Some(Served {
            context_length: model.pool.context_length()?,
            blocked_phrases: self.blocked_phrases.clone(),
            default_preset: self.default_preset.clone(),
            model,
        })
    }

    fn failure(&self) -> Option<String> {
        self.versions.last()?.model.borrow().clone()?.err()
    }
}

impl Version {
    fn load(name: String, source: ModelSource, settings: PoolSettings) -> Self {
        let (pool, (publisher, model)) =
            (Pool::new(source.revision.clone(), settings.clone()), watch::channel(None));
        let version = Self { source: source.clone(), pool: pool.clone(), model };
        tokio::spawn(async move {
            while !publisher.is_closed() {
                let loaded = Model::load(name.clone(), source.clone(), pool.clone())
                    .await
                    .map_err(|error| format!("{error:#}"));
                let is_loaded = loaded.is_ok();
                publisher.send_replace(Some(loaded));
                settings.changed.send_replace(());
                if is_loaded {
                    return;
                }
                tokio::time::sleep(LOAD_RETRY_DELAY).await;
            }
        });
        version
    }
}

impl Model {
    async fn load(name: String, source: ModelSource, pool: Arc<Pool>) -> Result<Arc<Self>> {
        let files = source.fetch(Weights::Skipped).await?;
        let read = move || {
            let tokenizer = Arc::new(Tokenizer::read(&files)?);
            let metadata = Metadata::read(&files, &tokenizer)?;
            let prompter = Prompter::new(tokenizer.clone(), &metadata)?;
            let tool_format = tools::detect(|variables| prompter.render_with_tools(variables));
            let protocol =
                Arc::new(Protocol::detect(&tokenizer, metadata.chat_template.as_deref(), tool_format));
            Ok(Arc::new(Self { name, source, metadata, tokenizer, prompter, protocol, pool }))
        };
        tokio::task::spawn_blocking(read).await?
    }
}

impl Readiness {
    pub fn is_ready(&self) -> bool {
        self.catalog.entries.read().values().any(|entry| entry.served().is_some())
    }

    pub async fn changed(&mut self) {
        self.changes.changed().await.expect("the catalog has a sender");
    }

    /// Waits until so many workers serve a model, or fails if the router can't read its files.
    pub async fn wait_for(&mut self, name: &str, workers: usize) -> Result<()> {
        loop {
            if self.catalog.find(name).is_ok_and(|served| served.model.pool.len() >= workers) {
                return Ok(());
            }
            if let Some(reason) = self.catalog.entries.read().get(name).and_then(Entry::failure) {
                bail!("{reason}");
            }
            self.changed().await;
        }
    }
}
