//! Finding a checkpoint in a folder or on the Hugging Face Hub.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use futures::future::try_join_all;
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;

use super::{
    Metadata, ModelFiles, Tensors, Tokenizer,
    architecture::{Architecture, Shard},
    files::{CONFIG, MERGES, OPTIONAL_FILES, TOKENIZER, VOCAB, is_index, missing_weights},
    fingerprint,
    hub::{Repository, Snapshot},
};

/// Where a checkpoint is, pinned so that every router and worker reads the same one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ModelSource {
    /// An absolute path, or a Hub id.
    pub location: String,
    /// The Hub commit, or a fingerprint of the folder's files. Cached blocks are named after it.
    pub revision: String,
    /// Makes up the weights, and the tokenizer if there is none, for sizing and benchmarks.
    pub random_weights: bool,
}

/// Whether a role needs the weights, which are nearly all of a download.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Weights {
    Needed,
    Skipped,
}

impl ModelSource {
    /// Pins what a user typed: a folder, a config file in one, or a Hub id.
    pub async fn pin(model: &str, random_weights: bool) -> Result<Self> {
        let path = Path::new(model);
        if !path.exists() {
            let revision = Repository::new(model)?.main_commit().await?;
            return Ok(Self { location: model.into(), revision, random_weights });
        }
        ensure!(
            path.is_dir() || path.extension().is_some_and(|extension| extension == "json"),
            "{model} is a file; give the folder that holds {CONFIG} and the safetensors weights"
        );
        let location = std::path::absolute(path)?;
        let files = ModelFiles::at(&location);
        require_config(&files, model)?;
        let weights = if random_weights { Weights::Skipped } else { Weights::Needed };
        let revision = spawn_blocking(move || fingerprint::fingerprint(&files, weights)).await??;
        Ok(Self { location: location.to_string_lossy().into(), revision, random_weights })
    }

    /// Finds the files, and downloads those that are not yet in the Hub cache.
    pub async fn fetch(&self, weights: Weights) -> Result<ModelFiles> {
        let weights = if self.random_weights { Weights::Skipped } else { weights };
        if self.is_folder() {
            return self.open_folder(weights).await;
        }
        let (mut snapshot, files) = self.download_text().await?;
        if weights == Weights::Needed {
            // A model that can't be served is refused before its gigabytes are fetched.
            Architecture::read(files.config())?;
            snapshot.set_usable_as_cached(files.weights().is_ok());
            let shards = self.find_shards(&snapshot, &files).await?;
            snapshot.fetch(&shards).await?;
            ensure!(
                !snapshot.is_offline() || files.weights().is_ok(),
                "the cache lacks weights of {}, and HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE forbids downloading them",
                self.location
            );
        }
        Ok(files)
    }

    /// Refuses a checkpoint that no worker could load on so many ranks, as far as that shows without downloading
    /// the weights. Returns the memory that the weights take in their own dtype.
    pub async fn inspect(&self, ranks: usize) -> Result<u64> {
        let (snapshot, files) = if self.is_folder() {
            (None, self.open_folder(Weights::Skipped).await?)
        } else {
            let (snapshot, files) = self.download_text().await?;
            (Some(snapshot), files)
        };
        let model = Architecture::read(files.config())?;
        model.check_ranks(ranks)?;
        match snapshot {
            _ if self.random_weights => {}
            Some(snapshot) => self.require_published_shards(&snapshot, &files).await?,
            None => Tensors::read(&files.weights()?)?.check_outline(&model)?,
        }
        spawn_blocking(move || Metadata::read(&files, &Tokenizer::read(&files)?)).await??;
        Ok(model.weight_bytes(Shard { rank: 0, ranks: 1 }, model.dtype))
    }

    fn is_folder(&self) -> bool {
        Path::new(&self.location).is_absolute()
    }

    async fn open_folder(&self, weights: Weights) -> Result<ModelFiles> {
        let files = ModelFiles::at(self.location.as_ref());
        self.require_text(&files)?;
        let Self { location, revision, .. } = self.clone();
        let verify = move || {
            fingerprint::verify(&files, &revision, weights)
                .with_context(|| format!("cannot load {location}"))?;
            Ok(files)
        };
        spawn_blocking(verify).await?
    }

    /// Downloads all but the weights.
    async fn download_text(&self) -> Result<(Snapshot, ModelFiles)> {
        let mut snapshot = Repository::new(&self.location)?.at(&self.revision);
        let files = ModelFiles::at(&snapshot.folder());
        // The vocabulary is downloaded last, so a cache that has it is not one whose download was cut short.
        let has_vocabulary =
            !files.vocabulary_names()?.is_empty() || self.random_weights && snapshot.is_settled(TOKENIZER);
        snapshot.set_usable_as_cached(files.has(CONFIG) && has_vocabulary);

        snapshot.fetch(&[&[CONFIG], &OPTIONAL_FILES[..]].concat()).await?;
        let tokenizer = files.tokenizer_name()?;
        snapshot.fetch(&[&tokenizer]).await?;
        if !files.has(&tokenizer) {
            snapshot.fetch(&[VOCAB, MERGES]).await?;
        }
        match self.require_text(&files) {
            Err(missing) if snapshot.is_offline() => Err(missing.context(
                "HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE is set, so only the files in the cache count",
            )),
            outcome => outcome.map(|()| (snapshot, files)),
        }
    }

    /// The names of the safetensors files on the Hub. Only their index is downloaded.
    ///
    /// There are none if the cache does not have them and the Hub cannot be asked.
    async fn find_shards(&self, snapshot: &Snapshot, files: &ModelFiles) -> Result<Vec<String>> {
        let candidates = files.weight_candidates()?;
        let mut are_all_absent = true;
        for name in &candidates {
            match snapshot.is_published(name).await? {
                Some(true) => {
                    if is_index(name) {
                        snapshot.fetch(&[name]).await?;
                    }
                    return files.shard_names(name);
                }
                Some(false) => {}
                None => are_all_absent = false,
            }
        }
        ensure!(!are_all_absent, "{} has no {}", self.location, missing_weights(&candidates));
        Ok(Vec::new())
    }

    async fn require_published_shards(&self, snapshot: &Snapshot, files: &ModelFiles) -> Result<()> {
        let shards = self.find_shards(snapshot, files).await?;
        let mut lookups = Vec::new();
        for name in &shards {
            lookups.push(snapshot.is_published(name));
        }
        for (name, is_published) in shards.iter().zip(try_join_all(lookups).await?) {
            ensure!(is_published != Some(false), "{} has no {name}, which its index lists", self.location);
        }
        Ok(())
    }

    fn require_text(&self, files: &ModelFiles) -> Result<()> {
        require_config(files, &self.location)?;
        ensure!(
            self.random_weights || !files.vocabulary_names()?.is_empty(),
            "{} has no {TOKENIZER}, and no {VOCAB} with a {MERGES}. To convert another format, such as \
             tokenizer.model or tekken.json, load it with AutoTokenizer in transformers and call save_pretrained",
            self.location
        );
        Ok(())
    }
}

fn require_config(files: &ModelFiles, model: &str) -> Result<()> {
    if files.config().exists() {
        return Ok(());
    }
    if files.has("adapter_config.json") {
        bail!("{model} is a PEFT adapter; merge it into its base model with merge_and_unload, and save that");
    }
    bail!("{model} has no {CONFIG}")
}
