//! The Hugging Face Hub, through the cache that its Python library uses.
//!
//! The `hf-hub` crate (1.0) is no fit. It hashes nothing that it downloads, so a mirror's error page would be
//! cached as the file. It notes any 404 that has a commit as a missing file, whatever the error code. It does not
//! read `HF_HUB_OFFLINE`. It also always builds a Xet client and a second `reqwest`.

mod cache;
mod client;
mod download;
mod retry;
mod settings;

use std::{path::PathBuf, sync::OnceLock};

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures::future::try_join_all;
use indicatif::{MultiProgress, ProgressBar, ProgressDrawTarget, ProgressStyle};
use tokio::sync::{OnceCell, Semaphore};

use self::{
    cache::Cache,
    client::{Client, Lookup, RemoteFile},
    download::Download,
    retry::{FailureKind, with_retries},
    settings::Settings,
};
use super::files::CONFIG;

/// As many as `snapshot_download` runs.
const PARALLEL_DOWNLOADS: usize = 8;
const PROGRESS: &str = "{msg} {wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left";

pub(super) struct Repository {
    id: String,
    settings: Settings,
    cache: Cache,
    /// Made at the first request, since loading the system's certificates takes a while.
    client: OnceCell<Client>,
}

/// One commit of a repository.
pub(super) struct Snapshot {
    repository: Repository,
    commit: String,
    /// Whether the cached files can stand for the commit if the Hub does not answer.
    is_usable_as_cached: bool,
    /// Set once the Hub has failed and the cache stands in, so that no further file waits for it.
    gave_up_on_hub: OnceLock<()>,
    listing: OnceCell<Option<Vec<String>>>,
    download_slots: Semaphore,
    progress: MultiProgress,
}

enum Location {
    Cached,
    Remote(RemoteFile),
    Absent,
    /// It is not cached, and the Hub cannot be asked.
    Unknown,
}

impl Repository {
    pub fn new(id: &str) -> Result<Self> {
        let is_name = |part: &str| {
            part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        ensure!(
            id.split('/').count() <= 2 && id.split('/').all(is_name),
            "there is no folder {id:?}, and it is not a Hugging Face id like owner/name"
        );
        let settings = Settings::from_environment()?;
        Ok(Self { id: id.into(), cache: Cache::new(id, &settings), settings, client: OnceCell::new() })
    }

    /// The commit that `main` names. A cached answer is kept, so that a restart serves the same model.
    pub async fn main_commit(&self) -> Result<String> {
        let id = &self.id;
        if let Some(commit) = self.cache.main_commit() {
            return Ok(commit);
        }
        ensure!(
            !self.settings.is_offline,
            "there is no folder {id}, the cache {} has no main branch of such a model, and HF_HUB_OFFLINE or \
             TRANSFORMERS_OFFLINE forbids asking the Hub",
            self.settings.cache.display()
        );
        let client = self.client().await?;
        match with_retries(CONFIG, || client.look_up("main", CONFIG)).await {
            Ok(Lookup::Found(RemoteFile { commit, .. })) => {
                self.cache.set_main_commit(&commit)?;
                Ok(commit)
            }
            Ok(_) => {
                bail!("there is no folder {id}, and the Hugging Face Hub has no such model with a {CONFIG}")
            }
            Err(failure) if failure.kind == FailureKind::Permanent => Err(failure.error),
            Err(failure) => bail!("{id} is not on disk, and {:#}", failure.error),
        }
    }

    pub fn at(self, commit: &str) -> Snapshot {
        let progress = MultiProgress::new();
        if !self.settings.shows_progress {
            progress.set_draw_target(ProgressDrawTarget::hidden());
        }
        Snapshot {
            repository: self,
            commit: commit.into(),
            is_usable_as_cached: false,
            gave_up_on_hub: OnceLock::new(),
            listing: OnceCell::new(),
            download_slots: Semaphore::new(PARALLEL_DOWNLOADS),
            progress,
        }
    }

    async fn client(&self) -> Result<&Client> {
        self.client.get_or_try_init(|| async { Client::new(&self.id, &self.settings) }).await
    }
}

impl Snapshot {
    pub fn folder(&self) -> PathBuf {
        self.repository.cache.snapshot(&self.commit)
    }

    pub fn is_offline(&self) -> bool {
        self.repository.settings.is_offline
    }

    /// Whether the cache has the file, or knows that there is none.
    pub fn is_settled(&self, name: &str) -> bool {
        self.folder().join(name).exists()
            || self.repository.cache.is_published(&self.commit, name) == Some(false)
    }

    /// Says whether a failed lookup is an error, or means that the cached files are all there is.
    pub fn set_usable_as_cached(&mut self, is_usable: bool) {
        self.is_usable_as_cached = is_usable;
        if !is_usable {
            self.gave_up_on_hub.take();
        }
    }

    /// Whether the commit has a file, or None if the Hub cannot be asked. Nothing is downloaded.
    pub async fn is_published(&self, name: &str) -> Result<Option<bool>> {
        let _slot = self.download_slots.acquire().await?;
        Ok(match self.locate(name).await? {
            Location::Cached | Location::Remote(_) => Some(true),
            Location::Absent => Some(false),
            Location::Unknown => None,
        })
    }

    /// Puts those of the files that the commit has into the snapshot's folder, several at a time.
    pub async fn fetch(&self, names: &[impl AsRef<str> + Sync]) -> Result<()> {
        let mut fetches = Vec::new();
        for name in names {
            fetches.push(self.fetch_one(name.as_ref()));
        }
        try_join_all(fetches).await.map(drop)
    }

    async fn fetch_one(&self, name: &str) -> Result<()> {
        let Repository { id, cache, .. } = &self.repository;
        let _slot = self.download_slots.acquire().await?;
        let file = match self.locate(name).await? {
            Location::Remote(file) => file,
            Location::Unknown if cache.is_published(&self.commit, name) == Some(true) => {
                tracing::warn!(
                    "{id} has a {name}, but the cache does not, and the Hub cannot be asked for it"
                );
                return Ok(());
            }
            _ => return Ok(()),
        };
        // Processes that share the cache take turns, and the later ones find the file there.
        let _lock = cache.lock(&file.etag).await?;
        if self.folder().join(name).exists() {
            return Ok(());
        }
        let blob = cache.blob(&file.etag);
        if !blob.exists() {
            tracing::info!("downloading {name} of {id}");
            let bar = ProgressBar::hidden().with_style(ProgressStyle::with_template(PROGRESS)?);
            let progress = self.progress.add(bar.with_message(name.to_owned()));
            let download = Download { client: self.repository.client().await?, name, file: &file, progress };
            download.save(&blob).await.with_context(|| format!("cannot download {name} of {id}"))?;
        }
        cache.link(&self.commit, name, &file.etag)
    }

    async fn locate(&self, name: &str) -> Result<Location> {
        let id = &self.repository.id;
        if self.is_settled(name) {
            return Ok(if self.folder().join(name).exists() { Location::Cached } else { Location::Absent });
        }
        if self.is_offline() || self.gave_up_on_hub.get().is_some() {
            return Ok(Location::Unknown);
        }
        let client = self.repository.client().await?;
        let attempt = || async {
            self.ask_hub(client, name).await.map_err(|failure| match failure.kind {
                // A machine without a network starts from its cache without waiting for retries.
                FailureKind::Unreachable if self.is_usable_as_cached => failure.error.into(),
                _ => failure,
            })
        };
        match with_retries(name, attempt).await {
            Ok(location) => Ok(location),
            Err(failure) if self.is_usable_as_cached => {
                if self.gave_up_on_hub.set(()).is_ok() {
                    tracing::warn!("using the cached files of {id} as they are: {:#}", failure.error);
                }
                Ok(Location::Unknown)
            }
            Err(failure) => Err(failure.error.context(format!("cannot download {name} of {id}"))),
        }
    }

    async fn ask_hub(&self, client: &Client, name: &str) -> Result<Location, retry::Failure> {
        let commit = &self.commit;
        match client.look_up(commit, name).await? {
            Lookup::Found(file) if file.commit == *commit => Ok(Location::Remote(file)),
            Lookup::Found(file) => {
                Err(anyhow!("the Hub offers commit {} in place of {commit}", file.commit).into())
            }
            Lookup::NotInCommit => {
                self.repository.cache.note_absence(commit, name);
                Ok(Location::Absent)
            }
            Lookup::NotFound => {
                // Going on without a file that exists could change every prompt, so the listing has the last word.
                let listing = self.listing.get_or_init(|| client.list(commit)).await;
                if listing.iter().flatten().any(|listed| listed == name) {
                    let problem = anyhow!("the Hub lists the file, but answered 404 Not Found");
                    return Err(FailureKind::Transient(None).because(problem));
                }
                Ok(Location::Absent)
            }
        }
    }
}

/// A commit becomes a folder's name, so nothing but a hash may pass for one.
fn is_commit(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|digit| digit.is_ascii_hexdigit())
}
