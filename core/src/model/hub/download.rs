//! Downloading one file: resuming after a break, and verifying the bytes before they count.

use std::{
    fs,
    io::{self, BufRead, BufReader},
    path::Path,
};

use anyhow::{Context, Result, anyhow};
use indicatif::ProgressBar;
use reqwest::StatusCode;
use ring::digest::{self, SHA1_FOR_LEGACY_USE_ONLY, SHA256};
use tokio::io::AsyncWriteExt;

use super::{
    cache::create_parent,
    client::{Client, RemoteFile},
    retry::{Failure, FailureKind, with_retries},
};

const READ_BUFFER_BYTES: usize = 1 << 20;

pub struct Download<'a> {
    pub client: &'a Client,
    pub name: &'a str,
    pub file: &'a RemoteFile,
    pub progress: ProgressBar,
}

impl Download<'_> {
    /// The blob appears only once it is whole and verified. The caller holds its lock.
    pub async fn save(&self, blob: &Path) -> Result<()> {
        let partial = blob.with_extension("incomplete");
        create_parent(&partial)?;
        loop {
            let before = length(&partial);
            match with_retries(self.name, || self.attempt(&partial)).await {
                Ok(()) => return Ok(fs::rename(&partial, blob)?),
                // A large file may break off more often than there are retries, and still get further.
                Err(Failure { kind: FailureKind::Transient(None), .. }) if length(&partial) > before => {}
                Err(failure) => return Err(failure.error),
            }
        }
    }

    async fn attempt(&self, partial: &Path) -> Result<(), Failure> {
        let outcome = async {
            if self.file.size != Some(length(partial)) {
                self.append_rest(partial).await?;
            }
            self.verify(partial).await
        };
        let outcome = outcome.await;
        if matches!(outcome, Err(Failure { kind: FailureKind::Corrupt, .. })) && partial.exists() {
            fs::remove_file(partial)?;
        }
        outcome
    }

    async fn append_rest(&self, partial: &Path) -> Result<(), Failure> {
        let offset = length(partial);
        let mut response = self.client.get(&self.file.commit, self.name, offset).await?;
        let offset = if response.status() == StatusCode::PARTIAL_CONTENT { offset } else { 0 };
        let promised = response.content_length().map(|rest| offset + rest);
        if let Some((promised, size)) =
            promised.zip(self.file.size).filter(|(promised, size)| promised != size)
        {
            return Err(wrong_size(promised, size));
        }

        let unwritable = || format!("cannot write {}", partial.display());
        let opened = tokio::fs::File::options().create(true).append(true).open(partial).await;
        let mut output = opened.with_context(unwritable)?;
        output.set_len(offset).await?;
        self.progress.set_length(self.file.size.or(promised).unwrap_or(0));
        self.progress.set_position(offset);
        let copy = async {
            let mut written = offset;
            while let Some(chunk) = self.client.next_chunk(&mut response).await? {
                written += chunk.as_ref().len() as u64;
                if let Some(size) = self.file.size.filter(|&size| written > size) {
                    return Err(wrong_size(written, size));
                }
                output.write_all(chunk.as_ref()).await.with_context(unwritable)?;
                self.progress.set_position(written);
            }
            Ok(())
        };
        let copied = copy.await;
        // Also after a break, since the next attempt goes on from the file's length.
        output.flush().await.with_context(unwritable)?;
        output.sync_all().await.with_context(unwritable)?;
        copied
    }

    async fn verify(&self, partial: &Path) -> Result<(), Failure> {
        if let Some(size) = self.file.size.filter(|&size| size != length(partial)) {
            return Err(wrong_size(length(partial), size));
        }
        let path = partial.to_owned();
        let etag = self.file.etag.to_ascii_lowercase();
        let hashing = tokio::task::spawn_blocking(move || matches_etag(&path, &etag));
        if hashing.await.context("hashing failed")?? {
            return Ok(());
        }
        let problem = anyhow!("its bytes do not have the hash {} that the Hub announced", self.file.etag);
        Err(FailureKind::Corrupt.because(problem))
    }
}

fn length(path: &Path) -> u64 {
    fs::metadata(path).map_or(0, |file| file.len())
}

fn wrong_size(sent: u64, announced: u64) -> Failure {
    FailureKind::Corrupt.because(anyhow!("the server sent {sent} bytes, and had announced {announced}"))
}

/// The Hub's ETag is the SHA-256 of a large file, and git's object id for a small one. Some mirrors send a plain
/// SHA-1. An ETag of any other shape says nothing about the bytes.
fn matches_etag(path: &Path, etag: &str) -> io::Result<bool> {
    let is_hex = etag.bytes().all(|digit| digit.is_ascii_hexdigit());
    Ok(match etag.len() {
        64 if is_hex => hash(&SHA256, "", path)? == etag,
        40 if is_hex => {
            let git_header = format!("blob {}\0", length(path));
            hash(&SHA1_FOR_LEGACY_USE_ONLY, &git_header, path)? == etag
                || hash(&SHA1_FOR_LEGACY_USE_ONLY, "", path)? == etag
        }
        _ => true,
    })
}

fn hash(algorithm: &'static digest::Algorithm, prefix: &str, path: &Path) -> io::Result<String> {
    let mut hasher = digest::Context::new(algorithm);
    hasher.update(prefix.as_bytes());
    let mut reader = BufReader::with_capacity(READ_BUFFER_BYTES, fs::File::open(path)?);
    loop {
        let bytes = reader.fill_buf()?;
        if bytes.is_empty() {
            return Ok(hasher.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect());
        }
        hasher.update(bytes);
        let count = bytes.len();
        reader.consume(count);
    }
}
