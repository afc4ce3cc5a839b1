//! Single requests to the Hub, and what their answers mean.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use reqwest::{
    Method, Response, StatusCode, Url,
    header::{ACCEPT_ENCODING, AUTHORIZATION, CONTENT_LENGTH, CONTENT_TYPE, HeaderMap, LOCATION, RANGE},
    redirect::Policy,
};
use serde::Deserialize;

use super::{
    retry::{Failure, FailureKind, requested_wait},
    settings::Settings,
};
use crate::security::{Secret, SecretUrl};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REDIRECTS: usize = 10;

const COMMIT: &str = "x-repo-commit";
const ERROR_CODE: &str = "x-error-code";
/// On a redirect to a file's storage, these two describe the file and not the redirect.
const LINKED_ETAG: &str = "x-linked-etag";
const LINKED_SIZE: &str = "x-linked-size";

/// A client for one repository.
pub struct Client {
    http: reqwest::Client,
    id: String,
    endpoint: SecretUrl,
    authorization: Option<Secret>,
    metadata_timeout: Duration,
    download_timeout: Duration,
}

pub struct RemoteFile {
    pub commit: String,
    pub etag: String,
    pub size: Option<u64>,
}

pub enum Lookup {
    Found(RemoteFile),
    /// The Hub says that the commit has no such file, which will never change.
    NotInCommit,
    /// A bare 404. Mirrors send it for a missing file, and so does any proxy that is having trouble.
    NotFound,
}

impl Client {
    pub fn new(id: &str, settings: &Settings) -> Result<Self> {
        // reqwest would drop the token on a redirect to another host, but send it again if that host then
        // redirects to itself. So redirects are followed here.
        let http = reqwest::Client::builder()
            .redirect(Policy::none())
            .connect_timeout(CONNECT_TIMEOUT)
            .user_agent(&settings.user_agent)
            .build()
            .context("cannot set up the client for the Hugging Face Hub")?;
        Ok(Self {
            http,
            id: id.into(),
            endpoint: settings.endpoint.clone(),
            authorization: settings.authorization.clone(),
            metadata_timeout: settings.metadata_timeout,
            download_timeout: settings.download_timeout,
        })
    }

    pub async fn look_up(&self, revision: &str, name: &str) -> Result<Lookup, Failure> {
        let (response, described) = self.follow(Method::HEAD, self.file_url(revision, name), 0).await?;
        let header = |name| described.get(name)?.to_str().ok();
        if response.status() == StatusCode::NOT_FOUND {
            return match header(ERROR_CODE) {
                Some("EntryNotFound") if header(COMMIT) == Some(revision) => Ok(Lookup::NotInCommit),
                Some("RevisionNotFound") => Err(anyhow!("{} has no revision {revision}", self.id).into()),
                _ => Ok(Lookup::NotFound),
            };
        }
        self.check_status(&response)?;

        // Both become file names, so nothing else may pass for them.
        let commit = header(COMMIT).filter(|commit| super::is_commit(commit));
        let etag = header(LINKED_ETAG)
            .or_else(|| response.headers().get("etag")?.to_str().ok())
            .map(|etag| etag.trim_start_matches("W/").trim_matches('"'))
            .filter(|etag| !etag.is_empty() && etag.chars().all(|c| c.is_ascii_alphanumeric() || c == '-'));
        // No file of a model is a web page, and only a hash could show that this one is just mislabelled.
        let is_page = response.status().is_success()
            && response
                .headers()
                .get(CONTENT_TYPE)
                .is_some_and(|kind| kind.as_bytes().starts_with(b"text/html"));
        let etag = etag.filter(|etag| !is_page || [40, 64].contains(&etag.len()));
        let Some((commit, etag)) = commit.zip(etag) else {
            let problem = anyhow!("{} does not answer as the Hugging Face Hub does", self.endpoint.base());
            return Err(FailureKind::Unreachable.because(problem));
        };
        let own_size = response.headers().get(CONTENT_LENGTH).filter(|_| response.status().is_success());
        let size = described.get(LINKED_SIZE).or(own_size).and_then(|size| size.to_str().ok()?.parse().ok());
        // Some proxies give every answer to a HEAD request a length of 0.
        let size = size.filter(|&size| size > 0);
        Ok(Lookup::Found(RemoteFile { commit: commit.into(), etag: etag.into(), size }))
    }

    /// The names of a commit's files, if the endpoint lists them. Many mirrors do not.
    pub async fn list(&self, commit: &str) -> Option<Vec<String>> {
        #[derive(Deserialize)]
        struct Entry {
            path: String,
        }
        let mut url =
            self.url(["api", "models"].into_iter().chain(self.id.split('/')).chain(["tree", commit]));
        url.set_query(Some("recursive=true"));
        let (response, _) = self.follow(Method::GET, url, 0).await.ok()?;
        let entries = response.error_for_status().ok()?.json::<Vec<Entry>>();
        let entries = tokio::time::timeout(self.metadata_timeout, entries).await.ok()?.ok()?;
        Some(entries.into_iter().map(|entry| entry.path).collect())
    }

    /// Asks for a file from an offset on. A server may send all of it instead.
    pub async fn get(&self, commit: &str, name: &str, offset: u64) -> Result<Response, Failure> {
        let sent = self.follow(Method::GET, self.file_url(commit, name), offset).await;
        // The Hub has just answered a lookup, so it is likely to come back.
        let (response, _) = sent.map_err(|failure| match failure.kind {
            FailureKind::Unreachable => FailureKind::Transient(None).because(failure.error),
            _ => failure,
        })?;
        self.check_status(&response)?;
        Ok(response)
    }

    pub async fn next_chunk(
        &self,
        response: &mut Response,
    ) -> Result<Option<impl AsRef<[u8]> + use<>>, Failure> {
        let problem = match tokio::time::timeout(self.download_timeout, response.chunk()).await {
            Ok(Ok(chunk)) => return Ok(chunk),
            Ok(Err(error)) => anyhow!("the download broke off: {}", cause(error)),
            Err(_) => {
                anyhow!("the download stalled for {:?} (HF_HUB_DOWNLOAD_TIMEOUT)", self.download_timeout)
            }
        };
        Err(FailureKind::Transient(None).because(problem))
    }

    fn file_url(&self, revision: &str, name: &str) -> Url {
        self.url(self.id.split('/').chain(["resolve", revision]).chain(name.split('/')))
    }

    fn url<'a>(&self, segments: impl Iterator<Item = &'a str>) -> Url {
        let mut url = self.endpoint.address.clone();
        url.path_segments_mut().expect("an HTTP URL has a path").pop_if_empty().extend(segments);
        url
    }

    fn is_hub(&self, url: &Url) -> bool {
        url.origin() == self.endpoint.address.origin()
    }

    /// Follows redirects. Returns the last response, and the Hub's own headers from all of them.
    async fn follow(
        &self,
        method: Method,
        mut url: Url,
        offset: u64,
    ) -> Result<(Response, HeaderMap), Failure> {
        let mut described = HeaderMap::new();
        for _ in 0..MAX_REDIRECTS {
            let response = self.send(method.clone(), &url, offset).await?;
            for name in [COMMIT, ERROR_CODE, LINKED_ETAG, LINKED_SIZE] {
                if let Some(value) = response.headers().get(name) {
                    described.entry(name).or_insert_with(|| value.clone());
                }
            }
            let location = response.headers().get(LOCATION).filter(|_| response.status().is_redirection());
            let Some(next) = location.and_then(|location| url.join(location.to_str().ok()?).ok()) else {
                return Ok((response, described));
            };
            // A file's storage knows nothing more about it, and may refuse a HEAD request.
            let has_etag = described.contains_key(LINKED_ETAG) || response.headers().contains_key("etag");
            if method == Method::HEAD && !self.is_hub(&next) && described.contains_key(COMMIT) && has_etag {
                return Ok((response, described));
            }
            url = next;
        }
        Err(anyhow!("{} redirects more than {MAX_REDIRECTS} times", self.endpoint.base()).into())
    }

    async fn send(&self, method: Method, url: &Url, offset: u64) -> Result<Response, Failure> {
        let (timeout, setting) = match method {
            Method::HEAD => (self.metadata_timeout, "HF_HUB_ETAG_TIMEOUT"),
            _ => (self.download_timeout, "HF_HUB_DOWNLOAD_TIMEOUT"),
        };
        let mut request = self.http.request(method, url.clone()).header(ACCEPT_ENCODING, "identity");
        if let Some(secret) = self.authorization.as_ref().filter(|_| self.is_hub(url)) {
            request = request.header(AUTHORIZATION, secret.header());
        }
        if offset > 0 {
            request = request.header(RANGE, format!("bytes={offset}-"));
        }
        let problem = match tokio::time::timeout(timeout, request.send()).await {
            Ok(Ok(response)) => return Ok(response),
            Ok(Err(error)) => cause(error),
            Err(_) => format!("no answer came within {timeout:?} ({setting})"),
        };
        Err(FailureKind::Unreachable.because(anyhow!("{} cannot be reached: {problem}", origin(url))))
    }

    fn check_status(&self, response: &Response) -> Result<(), Failure> {
        let status = response.status();
        let kind = match status.as_u16() {
            200..=399 => return Ok(()),
            // The Hub gives strangers one answer for a gated, a private and a missing model.
            401 | 403 if self.is_hub(response.url()) => {
                let id = &self.id;
                return Err(Failure::from(anyhow!(
                    "there is no folder {id}, and the Hugging Face Hub refused that model ({status}): it is gated, \
                     private or misspelled. If it is gated, accept its terms at https://huggingface.co/{id} and set \
                     HF_TOKEN"
                )));
            }
            408 | 429 | 500.. => FailureKind::Transient(requested_wait(response.headers())),
            // A lookup has just found the file, and the next try gets a newly signed link to it.
            403 | 404 => FailureKind::Transient(None),
            // What was downloaded before is no beginning of this file.
            416 => FailureKind::Corrupt,
            _ => FailureKind::Permanent,
        };
        Err(kind.because(anyhow!("{} answered {status}", origin(response.url()))))
    }
}

/// The rest of a URL may hold a signature, which is a credential.
fn origin(url: &Url) -> String {
    url.origin().ascii_serialization()
}

fn cause(error: reqwest::Error) -> String {
    anyhow!(error.without_url()).root_cause().to_string()
}
