//! The log, which goes to standard error.

use std::io::{self, IsTerminal};

use anyhow::{Result, anyhow};
use tracing_subscriber::EnvFilter;

#[derive(clap::Args)]
#[command(next_help_heading = "Logging")]
pub struct Logging {
    /// What to log: a level, or a filter like weft=info,weft_engine=debug.
    #[arg(
        long,
        global = true,
        default_value = "error,weft=info,opentelemetry_sdk=warn",
        value_name = "FILTER"
    )]
    log: String,
    /// How to write it. JSON has one object on each line.
    #[arg(long, global = true, default_value = "text", value_name = "FORMAT")]
    log_format: Format,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

impl Logging {
    pub fn start(&self) -> Result<()> {
        let filter = EnvFilter::try_new(&self.log).map_err(|error| anyhow!("--log: {error}"))?;
        let log = tracing_subscriber::fmt().with_env_filter(filter).with_writer(io::stderr);
        match self.log_format {
            Format::Text => log.with_ansi(io::stderr().is_terminal()).with_target(false).init(),
            Format::Json => log.json().flatten_event(true).init(),
        }
        Ok(())
    }

    /// Says why the process ends, even if the filter lets nothing through.
    pub fn report(&self, error: &anyhow::Error) {
        if self.log_format == Format::Json && tracing::enabled!(tracing::Level::ERROR) {
            tracing::error!("{error:#}");
        } else {
            eprintln!("error: {error:#}");
        }
    }
}
