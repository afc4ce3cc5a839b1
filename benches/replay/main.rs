//! Replays request traces through the routing and scheduling code, and prints a line of JSON for each run.

mod simulation;
mod trace;

use std::path::PathBuf;

use anyhow::Result;
use clap::Parser;
use serde_json::json;
use weft_router::Policy;

use self::trace::Load;

/// A trace is the load of so many workers. More workers get more copies of it.
const WORKERS_PER_COPY: usize = 8;
/// Above one copy, a trace's block of 512 tokens is one block of the cache.
const COARSE_GRAIN: usize = 32;

#[derive(Parser)]
struct Arguments {
    /// JSON Lines files with timestamp, input_length, output_length and hash_ids.
    #[arg(required = true)]
    traces: Vec<PathBuf>,
    #[arg(long, value_delimiter = ',', default_value = "8,32,200,1000")]
    workers: Vec<usize>,
    /// Passed by `cargo bench`.
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    for path in &arguments.traces {
        let requests = trace::read(path)?;
        for &workers in &arguments.workers {
            let copies = workers.div_ceil(WORKERS_PER_COPY);
            let load =
                Load { requests: &requests, copies, grain: if copies == 1 { 1 } else { COARSE_GRAIN } };
            let mut runs =
                vec![("prefix", Policy::Prefix, workers, 1), ("round-robin", Policy::RoundRobin, workers, 1)];
            if copies == 1 {
                runs.extend([
                    ("least-loaded", Policy::LeastLoaded, workers, 1),
                    ("pooled", Policy::Prefix, 1, workers),
                ]);
            }
            for (name, policy, count, size) in runs {
                let outcome = simulation::run(&load, policy, count, size)?;
                let line = json!({
                    "trace": path.file_stem().map(|name| name.to_string_lossy()),
                    "workers": workers,
                    "policy": name,
                    "hit_rate": outcome.hit_rate,
                    "imbalance": outcome.imbalance,
                    "first_token_p50_s": outcome.first_token_p50,
                    "first_token_p90_s": outcome.first_token_p90,
                    "decision_us": outcome.decision_microseconds,
                });
                println!("{line}");
            }
        }
    }
    Ok(())
}
