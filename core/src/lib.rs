//! What every role shares: requests and their validation, model files, block hashes, cluster records and
//! telemetry.

pub mod blocks;
pub mod cluster;
pub mod model;
pub mod net;
pub mod prelude;
pub mod request;
pub mod security;
pub mod telemetry;

/// An index into a model's vocabulary.
pub type TokenId = u32;

/// An environment variable. An empty one counts as unset.
fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// The folder in which the user's programs keep their caches.
pub fn cache_home() -> std::path::PathBuf {
    let configured = std::env::var_os("XDG_CACHE_HOME").filter(|path| !path.is_empty());
    configured.map_or_else(|| std::env::home_dir().unwrap_or_default().join(".cache"), Into::into)
}
