//! The router's view of the cluster: each model's text machinery, and the workers that hold it.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::{Result, bail};
use tokio::sync::watch;
use tonic::Status;
use weft_core::{
    blocks::BlockHash,
    cluster::{Cluster, ModelSpec, Store, WorkerState},
    model::{Metadata, Tokenizer, Weights},
};
use weft_proto::v1;

use crate::{
    output::Phrases,
    prompt::Prompter,
    protocol::Protocol,
    routing::{Candidate, Pool},
};

pub struct Model {
    pub name: String,
    pub spec: ModelSpec,
    pub metadata: Metadata,
    pub tokenizer: Arc<Tokenizer>,
    pub prompter: Prompter,
    pub protocol: Arc<Protocol>,
    pub blocked_phrases: Option<Arc<Phrases>>,
    pub root: BlockHash,
    pub pool: Pool,
}

/// Each model, or why its files could not be read.
type Models = BTreeMap<String, Result<Arc<Model>, String>>;

pub struct Catalog {
    models: watch::Receiver<Models>,
}

/// Follows which models can be served.
pub struct Readiness {
    models: watch::Receiver<Models>,
}

impl Catalog {
    pub fn follow(store: &Store) -> Self {
        let (publisher, models) = watch::channel(Models::new());
        let mut cluster = store.watch();
        tokio::spawn(async move {
            while !publisher.is_closed() {
                let (records, known) = (cluster.borrow_and_update().clone(), publisher.borrow().clone());
                publisher.send_replace(updated(known, &records).await);
                if cluster.changed().await.is_err() {
                    return;
                }
            }
        });
        Self { models }
    }

    pub fn readiness(&self) -> Readiness {
        Readiness { models: self.models.clone() }
    }

    /// Finds a model and its context length. An empty name stands for the only model.
    pub fn find(&self, name: &str) -> Result<(Arc<Model>, usize), Status> {
        let models = self.models.borrow();
        let only = models.values().next().filter(|_| name.is_empty() && models.len() == 1);
        match only.or_else(|| models.get(name)) {
            Some(Ok(model)) => {
                Ok((model.clone(), model.pool.context_length().ok_or_else(|| model.unavailable())?))
            }
            Some(Err(reason)) => Err(Status::unavailable(format!("the model could not be loaded: {reason}"))),
            None if models.is_empty() => Err(Status::unavailable("no model is loaded yet")),
            None => {
                let served = models.keys().map(String::as_str).collect::<Vec<_>>().join(", ");
                Err(Status::not_found(format!(
                    "model {:?} is not served here; try {served}",
                    format!("{name:.200}")
                )))
            }
        }
    }

    pub fn list(&self) -> Vec<v1::Model> {
        servable(&self.models.borrow()).collect()
    }
}

impl Readiness {
    pub fn is_ready(&self) -> bool {
        servable(&self.models.borrow()).next().is_some()
    }

    /// Waits for the next change. False if there will be none.
    pub async fn changed(&mut self) -> bool {
        self.models.changed().await.is_ok()
    }

    /// Waits until so many workers serve a model, or fails if the router can't read its files.
    pub async fn wait_for(&mut self, name: &str, workers: usize) -> Result<()> {
        let settled = |models: &Models| {
            models
                .get(name)
                .is_some_and(|entry| entry.as_ref().map_or(true, |model| model.pool.len() >= workers))
        };
        match &self.models.wait_for(settled).await?[name] {
            Ok(_) => Ok(()),
            Err(reason) => bail!("{reason}"),
        }
    }
}

fn servable(models: &Models) -> impl Iterator<Item = v1::Model> {
    models.values().flatten().filter_map(|model| {
        Some(v1::Model {
            name: model.name.clone(),
            context_length: model.pool.context_length()? as u32,
            vocab_size: model.metadata.vocab_size as u32,
            workers: model.pool.len() as u32,
        })
    })
}

async fn updated(mut known: Models, cluster: &Cluster) -> Models {
    let mut models = Models::new();
    for (name, spec) in &cluster.models {
        let model = match known.remove(name) {
            Some(Ok(model)) if model.spec == *spec => Ok(model),
            _ => Model::load(name.clone(), spec.clone()).await.map_err(|error| format!("{error:#}")),
        };
        if let Ok(model) = &model {
            model.pool.set_members(model.holders(cluster));
        }
        models.insert(name.clone(), model);
    }
    models
}

impl Model {
    async fn load(name: String, spec: ModelSpec) -> Result<Arc<Self>> {
        let files = spec.source.fetch(Weights::Skipped).await?;
        let read = move || {
            let tokenizer = Arc::new(Tokenizer::read(&files)?);
            let metadata = Metadata::read(&files, &tokenizer)?;
            Ok(Arc::new(Self {
                name,
                prompter: Prompter::new(tokenizer.clone(), &metadata)?,
                protocol: Arc::new(Protocol::detect(&tokenizer, metadata.chat_template.as_deref())),
                blocked_phrases: Phrases::new(&spec.blocked_phrases).map(Arc::new),
                root: BlockHash::root(&spec.source.revision),
                pool: Pool::default(),
                spec,
                metadata,
                tokenizer,
            }))
        };
        tokio::task::spawn_blocking(read).await?
    }

    fn holders<'a>(&self, cluster: &'a Cluster) -> impl Iterator<Item = Candidate<'a>> {
        cluster.workers.iter().filter_map(|(id, record)| match &record.state {
            WorkerState::Ready(held, capacity)
                if held.model == self.name && held.source == self.spec.source =>
            {
                Some(Candidate { id, address: &record.address, capacity: *capacity })
            }
            _ => None,
        })
    }

    pub fn unavailable(&self) -> Status {
        Status::unavailable(format!("no worker has model {:?} loaded yet", self.name))
    }
}
