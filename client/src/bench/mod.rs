//! `weft bench`: a load generator for Weft's gRPC API and for any OpenAI-compatible server.

mod report;
mod target;
mod workload;

use std::{
    num::NonZeroUsize,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use clap::ValueEnum;
use futures::future::try_join_all;
use indicatif::{ProgressBar, ProgressStyle};
use rand::{SeedableRng, rngs::StdRng};
use weft_core::security::{SecretUrl, Unquoted};

use self::{
    report::{Summary, Wave},
    target::Target,
    workload::{Shape, Workload},
};
use crate::connection::{Credentials, DEFAULT_URL, with_scheme};

#[derive(Debug, clap::Args)]
pub struct Bench {
    /// A router's gRPC address, or an OpenAI-compatible base URL, which ends in /v1.
    #[arg(long, default_value = DEFAULT_URL, hide_env_values = true, value_parser = Unquoted(server_url))]
    url: SecretUrl,
    /// The model's name [default: the first that the server lists]
    #[arg(long)]
    model: Option<String>,
    #[command(flatten)]
    credentials: Credentials,
    /// The workloads to run [default: all]
    #[arg(long, value_delimiter = ',')]
    workload: Vec<Workload>,
    /// How often each workload runs. The median is reported.
    #[arg(long, value_name = "N", default_value = "3")]
    runs: NonZeroUsize,
    /// Fixes the prompts [default: random, since a server that has seen them would answer from its cache]
    #[arg(long, value_name = "N")]
    seed: Option<u32>,
    /// Replaces each workload's number of simultaneous requests.
    #[arg(long, value_name = "N")]
    streams: Option<NonZeroUsize>,
    /// Replaces each workload's prompt length.
    #[arg(long, value_name = "N")]
    input_tokens: Option<NonZeroUsize>,
    /// Replaces each workload's reply length.
    #[arg(long, value_name = "N")]
    output_tokens: Option<NonZeroUsize>,
    /// Replaces the workloads' sampling fields, as in '{"temperature": 0.7, "min_p": 0.1}'.
    #[arg(long, value_name = "JSON", value_parser = |text: &str| serde_json::from_str::<weft_proto::v1::Sampling>(text))]
    sampling: Option<weft_proto::v1::Sampling>,
    /// Fails if a run takes longer than this.
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    time_limit: Option<Duration>,
    /// Prints JSON instead of a table.
    #[arg(long)]
    json: bool,
}

impl Bench {
    pub async fn run(self) -> Result<()> {
        let target = Target::connect(&self.url, self.model.clone(), &self.credentials).await?;
        let seed = self.seed.unwrap_or_else(rand::random);
        let workloads = if self.workload.is_empty() { Workload::value_variants() } else { &self.workload };
        let requests =
            workloads.iter().map(|&workload| self.shape(workload).streams * self.runs.get()).sum::<usize>();
        let style = ProgressStyle::with_template("{msg:8} {wide_bar} {pos}/{len} requests, {elapsed}")?;
        let progress = ProgressBar::new(requests as u64).with_style(style);

        let mut summaries = Vec::new();
        for &workload in workloads {
            progress.set_message(workload.name());
            let mut random = StdRng::seed_from_u64(u64::from(seed) << 8 | workload as u64);
            let mut waves = Vec::new();
            for _ in 0..self.runs.get() {
                let wave =
                    run_wave(&target, &self.shape(workload), self.time_limit, &mut random, &progress).await;
                waves.push(wave.with_context(|| format!("the {} workload failed", workload.name()))?);
            }
            summaries.push(Summary::of(workload, &waves));
        }
        progress.finish_and_clear();
        if self.json {
            println!(
                "{}",
                serde_json::json!({"url": self.url.base(), "model": target.model, "seed": seed, "workloads": summaries})
            );
        } else {
            println!("{}\n{} at {}, seed {seed}", report::table(&summaries), target.model, self.url.base());
        }
        Ok(())
    }

    fn shape(&self, workload: Workload) -> Shape {
        let shape = workload.shape();
        Shape {
            streams: self.streams.map_or(shape.streams, NonZeroUsize::get),
            input_tokens: self.input_tokens.map_or(shape.input_tokens, NonZeroUsize::get),
            output_tokens: self.output_tokens.map_or(shape.output_tokens, NonZeroUsize::get),
            sampling: self.sampling.clone().unwrap_or(shape.sampling),
            ..shape
        }
    }
}

fn server_url(text: &str) -> Result<SecretUrl> {
    SecretUrl::parse(&with_scheme(text))
}

fn seconds(text: &str) -> Result<Duration> {
    Ok(Duration::try_from_secs_f64(text.parse()?)?)
}

async fn run_wave(
    target: &Target,
    shape: &Shape,
    time_limit: Option<Duration>,
    random: &mut StdRng,
    progress: &ProgressBar,
) -> Result<Wave> {
    let (warm_up, requests) = shape.wave(random);
    target.send(warm_up).await?;
    let began = Instant::now();
    let timings = try_join_all(requests.into_iter().map(async |request| {
        let timing = target.send(request).await;
        progress.inc(1);
        timing
    }));
    let timings = tokio::time::timeout(time_limit.unwrap_or(Duration::MAX), timings).await;
    Ok(Wave { timings: timings.context("a run took longer than --time-limit")??, elapsed: began.elapsed() })
}
