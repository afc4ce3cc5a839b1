//! One repository's part of the cache, laid out as `huggingface_hub` lays it out.
//!
//! | Path | Holds |
//! |---|---|
//! | `refs/main` | The commit that the branch named. |
//! | `blobs/ETAG` | A file's bytes. |
//! | `snapshots/COMMIT/NAME` | A link to the blob. |
//! | `.no_exist/COMMIT/NAME` | Nothing: the commit has no such file. |
//! | `trees/COMMIT.json` | The commit's files, if `snapshot_download` has listed them. |

use std::{
    collections::BTreeMap,
    fs::{self, File, Permissions, TryLockError},
    io::ErrorKind,
    os::unix::fs::{MetadataExt, PermissionsExt, symlink},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result};
use serde::{Deserialize, de::IgnoredAny};

use super::settings::Settings;
use crate::model::{read_json, read_text};

const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(100);

pub struct Cache {
    folder: PathBuf,
    locks: PathBuf,
    uses_symlinks: bool,
}

impl Cache {
    pub fn new(id: &str, settings: &Settings) -> Self {
        let name = format!("models--{}", id.replace('/', "--"));
        Self {
            folder: settings.cache.join(&name),
            locks: settings.cache.join(".locks").join(&name),
            uses_symlinks: settings.uses_symlinks,
        }
    }

    pub fn main_commit(&self) -> Option<String> {
        let text = read_text(&self.folder.join("refs/main")).ok()?;
        super::is_commit(text.trim()).then(|| text.trim().into())
    }

    pub fn set_main_commit(&self, commit: &str) -> Result<()> {
        // Another process must never read half of it.
        let draft = self.folder.join(format!("refs/main.{:08x}.tmp", rand::random::<u32>()));
        create_parent(&draft)?;
        fs::write(&draft, commit).with_context(|| format!("cannot write {}", draft.display()))?;
        Ok(fs::rename(draft, self.folder.join("refs/main"))?)
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    pub fn blob(&self, etag: &str) -> PathBuf {
        self.folder.join("blobs").join(etag)
    }

    /// Whether the commit has this file, if the cache knows.
    pub fn is_published(&self, commit: &str, name: &str) -> Option<bool> {
        #[derive(Deserialize)]
        struct Tree {
            files: BTreeMap<String, IgnoredAny>,
        }
        if self.snapshot(commit).join(name).exists() {
            return Some(true);
        }
        // The listing outranks a note of absence, which a client may have made after any 404.
        match read_json::<Tree>(&self.folder.join(format!("trees/{commit}.json"))) {
            Ok(tree) => Some(tree.files.contains_key(name)),
            Err(_) => self.absence(commit, name).exists().then_some(false),
        }
    }

    /// The note only saves a request, so a read-only cache does without it.
    pub fn note_absence(&self, commit: &str, name: &str) {
        let note = self.absence(commit, name);
        if let Err(error) = create_parent(&note).and_then(|()| Ok(fs::write(&note, "")?)) {
            tracing::debug!("cannot note that {name} does not exist: {error:#}");
        }
    }

    fn absence(&self, commit: &str, name: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(name)
    }

    /// Waits until no other process, Weft's or Python's, is writing this blob. Closing the file ends the turn.
    pub async fn lock(&self, etag: &str) -> Result<File> {
        let path = self.locks.join(format!("{etag}.lock"));
        create_parent(&path)?;
        let failed = || format!("cannot lock {}", path.display());
        loop {
            let file = File::options().create(true).append(true).open(&path).with_context(failed)?;
            // A group can share a cache. Only the file's owner may set this, and has then done so.
            let _ = file.set_permissions(Permissions::from_mode(0o664));
            match file.try_lock() {
                // Python may delete the file as it unlocks, and a lock on a deleted file keeps nobody out.
                Ok(()) if file.metadata()?.nlink() == 0 => {}
                Ok(()) => return Ok(file),
                Err(TryLockError::WouldBlock) => tokio::time::sleep(LOCK_POLL_INTERVAL).await,
                // On a file system without locks, verification still catches two writers of one blob.
                Err(TryLockError::Error(error)) if error.kind() == ErrorKind::Unsupported => return Ok(file),
                Err(TryLockError::Error(error)) => return Err(error).with_context(failed),
            }
        }
    }

    /// Makes a blob a file of the snapshot. The caller holds the blob's lock.
    pub fn link(&self, commit: &str, name: &str, etag: &str) -> Result<()> {
        let link = self.snapshot(commit).join(name);
        create_parent(&link)?;
        if link.is_symlink() {
            // Its blob was deleted.
            fs::remove_file(&link)?;
        }
        let target = format!("{}../blobs/{etag}", "../".repeat(Path::new(name).components().count()));
        if self.uses_symlinks && symlink(target, &link).is_ok() {
            return Ok(());
        }
        // Without symbolic links the snapshot holds the bytes. Other snapshots may still link to the blob.
        let blob = self.blob(etag);
        fs::hard_link(&blob, &link)
            .or_else(|_| fs::rename(&blob, &link))
            .with_context(|| format!("cannot create {}", link.display()))
    }
}

pub fn create_parent(path: &Path) -> Result<()> {
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder).with_context(|| format!("cannot create {} (set HF_HOME)", folder.display()))
}
