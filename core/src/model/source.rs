//! Finding a checkpoint in a folder or on the Hugging Face Hub.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::{
    architecture::{Architecture, Shard},
    hub::Repository,
    read_json,
};

pub(super) const CONFIG: &str = "config.json";
pub(super) const TOKENIZER: &str = "tokenizer.json";
pub(super) const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub(super) const GENERATION_CONFIG: &str = "generation_config.json";
pub(super) const CHAT_TEMPLATE: &str = "chat_template.jinja";
/// Where multimodal checkpoints have kept their template.
pub(super) const CHAT_TEMPLATE_JSON: &str = "chat_template.json";
const WEIGHTS: &str = "model.safetensors";
const WEIGHTS_INDEX: &str = "model.safetensors.index.json";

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

/// A checkpoint on this machine's disk.
#[derive(Clone, Debug)]
pub struct ModelFiles {
    folder: PathBuf,
    /// The model's description, which is `config.json` unless the user named another file.
    config: PathBuf,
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
        let revision =
            fingerprint(&ModelFiles::at(&location)).with_context(|| format!("cannot read {model}"))?;
        Ok(Self { location: location.to_string_lossy().into(), revision, random_weights })
    }

    /// Finds the files, and downloads those that are not yet in the Hub cache.
    pub async fn fetch(&self, weights: Weights) -> Result<ModelFiles> {
        let location = Path::new(&self.location);
        let files =
            if location.is_absolute() { ModelFiles::at(location) } else { self.download(weights).await? };
        ensure!(files.config.exists(), "{} has no {CONFIG}", self.location);
        ensure!(
            self.random_weights || files.path(TOKENIZER).exists(),
            "{} has no {TOKENIZER}",
            self.location
        );
        Ok(files)
    }

    /// The memory that the weights take in their own dtype, without downloading them.
    ///
    /// It is 0 for a model that this release does not understand: a worker then says why, or is newer and loads it.
    pub async fn weight_bytes(&self) -> Result<u64> {
        let files = self.fetch(Weights::Skipped).await?;
        if !self.random_weights && Path::new(&self.location).is_absolute() {
            files.weights()?;
        }
        let whole = Shard { rank: 0, ranks: 1 };
        Ok(Architecture::read(files.config()).map_or(0, |model| model.weight_bytes(whole, model.dtype)))
    }

    async fn download(&self, weights: Weights) -> Result<ModelFiles> {
        let repository = Repository::new(&self.location)?;
        let files = ModelFiles::at(&repository.snapshot(&self.revision));
        for name in [CONFIG, TOKENIZER, TOKENIZER_CONFIG, GENERATION_CONFIG, CHAT_TEMPLATE] {
            repository.fetch_if_published(&self.revision, name).await?;
        }
        if read_json::<serde_json::Value>(files.config())
            .is_ok_and(|config| config["text_config"].is_object())
        {
            repository.fetch_if_published(&self.revision, CHAT_TEMPLATE_JSON).await?;
        }
        if weights == Weights::Needed && !self.random_weights {
            // A model that can't be served is refused before its gigabytes are fetched.
            Architecture::read(files.config())?;
            repository.fetch_if_published(&self.revision, WEIGHTS_INDEX).await?;
            for name in files.weight_names()? {
                repository.fetch_if_published(&self.revision, &name).await?;
            }
        }
        Ok(files)
    }
}

/// Changes whenever a file in the folder does, without reading gigabytes of weights.
fn fingerprint(files: &ModelFiles) -> Result<String> {
    let mut stamps = BTreeSet::new();
    for entry in fs::read_dir(&files.folder)? {
        let entry = entry?;
        if let Ok(file) = fs::metadata(entry.path()) {
            stamps.insert((entry.file_name(), file.len(), file.mtime(), file.mtime_nsec()));
        }
    }
    Ok(blake3::hash(format!("{files:?} {stamps:?}").as_bytes()).to_hex()[..40].into())
}

impl ModelFiles {
    /// The checkpoint in a folder, or beside a config file.
    pub fn at(path: &Path) -> Self {
        match path.parent().filter(|_| path.is_file()) {
            Some(folder) => Self { folder: folder.into(), config: path.into() },
            None => Self { folder: path.into(), config: path.join(CONFIG) },
        }
    }

    pub(super) fn path(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    pub fn config(&self) -> &Path {
        &self.config
    }

    /// The safetensors files, all of which exist.
    pub fn weights(&self) -> Result<Vec<PathBuf>> {
        let locate = |name: String| {
            let path = self.path(&name);
            ensure!(path.exists(), "{} has no {name}; Weft reads safetensors weights", self.folder.display());
            Ok(path)
        };
        self.weight_names()?.into_iter().map(locate).collect()
    }

    fn weight_names(&self) -> Result<BTreeSet<String>> {
        #[derive(Deserialize)]
        struct Index {
            weight_map: BTreeMap<String, String>,
        }
        let index = self.path(WEIGHTS_INDEX);
        if !index.exists() {
            return Ok([WEIGHTS.into()].into());
        }
        let names: BTreeSet<_> = read_json::<Index>(&index)?.weight_map.into_values().collect();
        if let Some(name) = names.iter().find(|name| name.contains('/')) {
            bail!("{} names {name:?}, which is outside its folder", index.display());
        }
        Ok(names)
    }
}
