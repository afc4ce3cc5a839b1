//! The Hugging Face Hub, through the cache that its Python library uses.
//!
//! The `hf-hub` crate is no fit: up to 0.5 it reads a file's identity from a ranged GET, which Hub mirrors
//! answer without it, and from 1.0 it builds a Xet client and a second TLS library.

use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use reqwest::{Client, Method, Response, StatusCode, header::RANGE, redirect::Policy};
use tokio::io::AsyncWriteExt;

use super::{read_text, source::CONFIG};
use crate::variable;

const TIMEOUT: Duration = Duration::from_secs(120);
const PROGRESS: &str = "{msg} {wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left";

pub(super) struct Repository {
    id: String,
    endpoint: String,
    token: Option<String>,
    /// Holds `refs`, `blobs` named by their ETag, and `snapshots` of links to those.
    folder: PathBuf,
}

/// What the Hub says of a file.
struct Identity {
    commit: String,
    etag: String,
}

impl Repository {
    pub fn new(id: &str) -> Result<Self> {
        let is_name = |part: &str| {
            part.starts_with(|c: char| c.is_ascii_alphanumeric())
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        ensure!(
            id.split('/').count() <= 2 && id.split('/').all(is_name),
            "there is no folder {id:?}, and it is not a Hugging Face id like owner/name"
        );
        let home = variable("HF_HOME").map_or_else(|| crate::cache_home().join("huggingface"), PathBuf::from);
        let cache = variable("HF_HUB_CACHE").map_or_else(|| home.join("hub"), PathBuf::from);
        Ok(Self {
            id: id.into(),
            endpoint: variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into()),
            token: variable("HF_TOKEN").or_else(|| read_text(&home.join("token")).ok()),
            folder: cache.join(format!("models--{}", id.replace('/', "--"))),
        })
    }

    /// The commit that `main` names. A cached answer is kept, so that a restart needs no network.
    pub async fn main_commit(&self) -> Result<String> {
        let reference = self.folder.join("refs/main");
        if let Some(commit) = read_text(&reference).ok().filter(|commit| is_hash(commit.trim())) {
            return Ok(commit.trim().into());
        }
        let Some(Identity { commit, .. }) = self.identify("main", CONFIG).await? else {
            bail!(
                "there is no folder {}, and the Hugging Face Hub has no such model with a {CONFIG}",
                self.id
            );
        };
        fs::write(made_room_for(&reference)?, &commit)?;
        Ok(commit)
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    /// Puts a file into the snapshot, unless the commit has no such file.
    pub async fn fetch_if_published(&self, commit: &str, name: &str) -> Result<()> {
        let (link, absence) =
            (self.snapshot(commit).join(name), self.folder.join(".no_exist").join(commit).join(name));
        if link.exists() || absence.exists() {
            return Ok(());
        }
        let Some(Identity { etag, .. }) = self.identify(commit, name).await? else {
            return Ok(fs::write(made_room_for(&absence)?, "")?);
        };
        // Workers that share the cache take turns, and the later ones find the file there.
        let blob = self.folder.join("blobs").join(&etag);
        let lock = fs::File::create(made_room_for(&blob)?.with_extension("lock"))?;
        let _turn = tokio::task::spawn_blocking(move || lock.lock().map(|()| lock)).await??;
        if !blob.exists() {
            let failed = || format!("cannot download {name} of {}", self.id);
            self.download(commit, name, &blob).await.with_context(failed)?;
        }
        if !link.is_symlink() {
            std::os::unix::fs::symlink(Path::new("../../blobs").join(etag), made_room_for(&link)?)?;
        }
        Ok(())
    }

    async fn identify(&self, revision: &str, name: &str) -> Result<Option<Identity>> {
        // The answer that points to the file's storage has the headers, so only the Hub's own redirects are followed.
        let within_hub = Policy::custom(|next| match next.previous() {
            [first, later @ ..] if later.len() < 5 && first.origin() == next.url().origin() => next.follow(),
            _ => next.stop(),
        });
        let response = self.request(Method::HEAD, revision, name, within_hub, 0).await?;
        if response.status() == StatusCode::NOT_FOUND {
            return Ok(None);
        }
        let response = response.error_for_status()?;
        let header = |name| {
            let value =
                response.headers().get(name)?.to_str().ok()?.trim_start_matches("W/").trim_matches('"');
            is_hash(value).then(|| value.to_owned())
        };
        let identity = header("x-repo-commit").zip(header("x-linked-etag").or_else(|| header("etag")));
        let (commit, etag) =
            identity.with_context(|| format!("{} does not answer as the Hub does", self.endpoint))?;
        Ok(Some(Identity { commit, etag }))
    }

    /// Goes on from where an interrupted download stopped.
    async fn download(&self, commit: &str, name: &str, blob: &Path) -> Result<()> {
        let partial = blob.with_extension("partial");
        let mut file = tokio::fs::OpenOptions::new().create(true).append(true).open(&partial).await?;
        // The last byte is fetched again, since a range that starts at the end of a file is an error.
        let kept = file.metadata().await?.len().saturating_sub(1);
        let mut response =
            self.request(Method::GET, commit, name, Policy::default(), kept).await?.error_for_status()?;
        let kept = if response.status() == StatusCode::PARTIAL_CONTENT { kept } else { 0 };
        file.set_len(kept).await?;

        tracing::info!("downloading {name} of {}", self.id);
        let progress = ProgressBar::new(kept + response.content_length().unwrap_or(0)).with_position(kept);
        let progress =
            progress.with_style(ProgressStyle::with_template(PROGRESS)?).with_message(name.to_owned());
        while let Some(chunk) = response.chunk().await? {
            file.write_all(&chunk).await?;
            progress.inc(chunk.len() as u64);
        }
        file.flush().await?;
        file.sync_all().await?;
        Ok(fs::rename(partial, blob)?)
    }

    async fn request(
        &self,
        method: Method,
        revision: &str,
        name: &str,
        redirects: Policy,
        from: u64,
    ) -> Result<Response> {
        let Self { id, endpoint, .. } = self;
        let client =
            Client::builder().redirect(redirects).connect_timeout(TIMEOUT).read_timeout(TIMEOUT).build()?;
        let mut request = client
            .request(method, format!("{}/{id}/resolve/{revision}/{name}", endpoint.trim_end_matches('/')));
        if let Some(token) = &self.token {
            request = request.bearer_auth(token.trim());
        }
        if from > 0 {
            request = request.header(RANGE, format!("bytes={from}-"));
        }
        let response = request.send().await.map_err(|error| {
            anyhow!("{id} is not on disk, and {endpoint} cannot be reached: {}", anyhow!(error).root_cause())
        })?;
        // The Hub gives strangers one answer for a gated, a private and a missing model.
        if let status @ (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) = response.status() {
            bail!(
                "there is no folder {id}, and the Hugging Face Hub refused that model ({status}): it is gated, private \
                 or misspelled. If it is gated, accept its terms at https://huggingface.co/{id} and set HF_TOKEN"
            );
        }
        Ok(response)
    }
}

/// Hashes become file names, so nothing else may pass for one.
fn is_hash(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|character| character.is_ascii_hexdigit())
}

fn made_room_for(path: &Path) -> Result<&Path> {
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder)
        .with_context(|| format!("cannot create {} (set HF_HOME)", folder.display()))?;
    Ok(path)
}
