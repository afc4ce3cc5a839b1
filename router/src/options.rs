//! The router's settings.

use std::num::NonZeroU32;

use axum::http::HeaderValue;
use weft_core::security::{SecretList, ServerTls, Unquoted};

use crate::{Policy, http::parse_origin};

#[derive(Clone, Debug, clap::Args)]
pub struct RouterOptions {
    /// How a worker is chosen. The other policies are there for comparison.
    #[arg(long, default_value = "prefix", help_heading = "Policy")]
    pub routing: Policy,
    /// The most choices that are generated at once. Beyond it, requests are refused.
    #[arg(long, value_name = "N", default_value_t = Self::default().max_streams, help_heading = "Policy")]
    pub max_streams: NonZeroU32,
    /// The keys that clients must send as bearer tokens, separated by commas or line breaks. Each has
    /// a prefix cache of its own.
    #[arg(long, value_name = "KEY,...", value_parser = Unquoted(SecretList::parse))]
    #[arg(hide_env_values = true, help_heading = "Security")]
    pub api_keys: Vec<SecretList>,
    /// The origins whose web pages may call the HTTP API, like https://app.example.com, or * for all.
    #[arg(long, value_name = "ORIGIN,...", value_delimiter = ',', value_parser = parse_origin)]
    #[arg(help_heading = "Security")]
    pub cors_origins: Vec<HeaderValue>,
    #[command(flatten)]
    pub tls: ServerTls,
}

impl Default for RouterOptions {
    fn default() -> Self {
        let (routing, api_keys, cors_origins, tls) = Default::default();
        Self { routing, max_streams: const { NonZeroU32::new(8192).unwrap() }, api_keys, cors_origins, tls }
    }
}
