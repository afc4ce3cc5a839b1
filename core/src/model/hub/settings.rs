//! The environment variables of `huggingface_hub`, with its precedence and its spellings.

use std::{
    io::ErrorKind,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result};

use crate::{
    security::{Secret, SecretUrl},
    variable,
};

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
/// The library's own default of 10 seconds is too short for a mirror that first fetches the file itself.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
/// People write "never" as a huge number, which would overflow a deadline.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(24 * 60 * 60);

pub struct Settings {
    pub endpoint: SecretUrl,
    /// What the Hub's origin gets as its Authorization header.
    pub authorization: Option<Secret>,
    pub cache: PathBuf,
    pub is_offline: bool,
    pub shows_progress: bool,
    pub uses_symlinks: bool,
    /// How long the answer to a HEAD request may take.
    pub metadata_timeout: Duration,
    /// How long a download may stall.
    pub download_timeout: Duration,
    pub user_agent: String,
}

impl Settings {
    pub fn from_environment() -> Result<Self> {
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| DEFAULT_ENDPOINT.into());
        let endpoint = SecretUrl::parse(&endpoint).context("HF_ENDPOINT")?;
        let home = path(&["HF_HOME"]).unwrap_or_else(|| expand(&crate::cache_home().join("huggingface")));
        let is_offline = is_true(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]);
        let authorization = match &endpoint.credentials {
            Some(login) => Some(login.clone()),
            None if is_offline || is_true(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"]) => None,
            None => token(&home)?,
        };
        let origin = variable("HF_HUB_USER_AGENT_ORIGIN").map(|origin| format!("; origin/{origin}"));
        Ok(Self {
            endpoint,
            authorization,
            cache: path(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"]).unwrap_or_else(|| home.join("hub")),
            is_offline,
            shows_progress: !is_true(&["HF_HUB_DISABLE_PROGRESS_BARS"]),
            uses_symlinks: !is_true(&["HF_HUB_DISABLE_SYMLINKS"]),
            metadata_timeout: timeout("HF_HUB_ETAG_TIMEOUT")?,
            download_timeout: timeout("HF_HUB_DOWNLOAD_TIMEOUT")?,
            user_agent: format!("weft/{}{}", env!("CARGO_PKG_VERSION"), origin.unwrap_or_default()),
        })
    }
}

/// The first of these variables that is set.
fn first(names: &[&str]) -> Option<String> {
    names.iter().find_map(|name| variable(name))
}

fn is_true(names: &[&str]) -> bool {
    first(names).is_some_and(|value| matches!(value.to_uppercase().as_str(), "1" | "ON" | "YES" | "TRUE"))
}

fn path(names: &[&str]) -> Option<PathBuf> {
    first(names).map(|value| expand(value.as_ref()))
}

/// Replaces `~` and `$NAME`, which a shell leaves alone in quotes and a container's settings always do.
fn expand(path: &Path) -> PathBuf {
    let Some(text) = path.to_str() else { return path.into() };
    let home = || std::env::home_dir()?.into_os_string().into_string().ok();
    shellexpand::full_with_context_no_errors(text, home, |name| std::env::var(name).ok()).into_owned().into()
}

fn timeout(name: &str) -> Result<Duration> {
    let Some(value) = variable(name) else { return Ok(DEFAULT_TIMEOUT) };
    let seconds: u64 =
        value.trim().parse().with_context(|| format!("{name} is {value:?}; it must be whole seconds"))?;
    Ok(if seconds == 0 { DEFAULT_TIMEOUT } else { Duration::from_secs(seconds).min(LONGEST_TIMEOUT) })
}

fn token(home: &Path) -> Result<Option<Secret>> {
    let file = path(&["HF_TOKEN_PATH"]).unwrap_or_else(|| home.join("token"));
    if let Some(profile) = variable("HF_PROFILE") {
        let stored = read_credentials(&file.with_file_name("stored_tokens"))?;
        return parse_token(token_of_profile(&stored, &profile).unwrap_or_default()).context("HF_PROFILE");
    }
    let from_variable = first(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]).unwrap_or_default();
    match parse_token(&from_variable).context("HF_TOKEN")? {
        Some(token) => Ok(Some(token)),
        None => {
            parse_token(&read_credentials(&file)?).with_context(|| format!("cannot use {}", file.display()))
        }
    }
}

fn parse_token(text: &str) -> Result<Option<Secret>> {
    (!text.trim().is_empty()).then(|| Secret::new(text)).transpose()
}

/// A file that is missing, or is another user's, holds no credentials for this process.
fn read_credentials(file: &Path) -> Result<String> {
    match std::fs::read_to_string(file) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::PermissionDenied) => {
            Ok(String::new())
        }
        outcome => outcome.with_context(|| format!("cannot read {}", file.display())),
    }
}

/// `hf auth login` writes an INI section for each profile.
fn token_of_profile<'a>(stored: &'a str, profile: &str) -> Option<&'a str> {
    let (_, section) = stored.split_once(&format!("[oauth-{profile}]"))?;
    let mut entries = section.lines().take_while(|line| !line.starts_with('['));
    entries.find_map(|line| line.strip_prefix("hf_token = "))
}
