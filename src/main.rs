//! The `weft` binary: argument parsing and wiring.

mod roles;

use std::{
    io::{self, IsTerminal},
    process::ExitCode,
};

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand, builder::FalseyValueParser};
use tracing_subscriber::EnvFilter;

/// Serves language models from a cluster.
#[derive(Parser)]
#[command(version, max_term_width = 110)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// What to log: a level, or a filter like weft=info,weft_engine=debug.
    #[arg(
        long,
        global = true,
        default_value = "error,weft=info",
        value_name = "FILTER",
        help_heading = "Logging"
    )]
    log: String,
}

#[derive(Subcommand)]
enum Command {
    /// Serves a model: a router, a controller and workers in one process.
    #[cfg(feature = "worker")]
    Serve(roles::Serve),
    /// Runs a cluster's front ends: the gRPC and OpenAI APIs.
    Router(roles::RunRouter),
    /// Runs whichever model a cluster's controller assigns.
    #[cfg(feature = "worker")]
    Worker(roles::RunWorker),
    /// Places a cluster's models on its workers, and serves the admin API.
    Controller(roles::RunController),
    /// Changes which models a cluster serves.
    #[command(subcommand)]
    Model(weft_client::ModelCommand),
    /// Shows a cluster's models and workers, and why a replica is not ready.
    Status(weft_client::Status),
    /// Moves a worker's model and streams elsewhere, and waits until it is empty.
    Drain(weft_client::Drain),
    /// Holds a conversation with a served model.
    Chat(weft_client::Chat),
    /// Prints one reply.
    Generate(weft_client::Generate),
    /// Puts typed questions to one context or to a file of many.
    Ask(weft_client::Ask),
    /// Measures the throughput and latency of Weft or any OpenAI-compatible server.
    Bench(weft_client::Bench),
    /// Checks this machine's libraries and devices, and each tuned kernel against its reference.
    #[cfg(feature = "worker")]
    Doctor(weft_compute::Doctor),
}

fn main() -> ExitCode {
    let matches = with_variables(Arguments::command()).get_matches();
    let arguments = Arguments::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    match run(arguments) {
        Ok(()) => ExitCode::SUCCESS,
        // A reader such as `head` has all that it wanted.
        Err(error)
            if error.downcast_ref::<io::Error>().is_some_and(|e| e.kind() == io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(Arguments { command, log }: Arguments) -> Result<()> {
    tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::try_new(log).map_err(|error| anyhow::anyhow!("--log: {error}"))?)
        .with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal())
        .with_target(false)
        .init();
    let runtime = tokio::runtime::Runtime::new()?;
    let outcome = runtime.block_on(async {
        match command {
            #[cfg(feature = "worker")]
            Command::Serve(serve) => serve.run().await,
            Command::Router(router) => router.run().await,
            #[cfg(feature = "worker")]
            Command::Worker(worker) => worker.run().await,
            Command::Controller(controller) => controller.run().await,
            Command::Model(model) => model.run().await,
            Command::Status(status) => status.run().await,
            Command::Drain(drain) => drain.run().await,
            Command::Chat(chat) => chat.run().await,
            Command::Generate(generate) => generate.run().await,
            Command::Ask(ask) => ask.run().await,
            Command::Bench(bench) => bench.run().await,
            #[cfg(feature = "worker")]
            Command::Doctor(doctor) => doctor.run(),
        }
    });
    runtime.shutdown_background();
    outcome
}

/// Lets a `WEFT_*` variable stand for each flag: `--kv-cache` is `WEFT_KV_CACHE`.
fn with_variables(command: clap::Command) -> clap::Command {
    command.mut_subcommands(with_variables).mut_args(|flag| {
        let Some(name) =
            flag.get_long().map(|name| format!("WEFT_{}", name.replace('-', "_").to_uppercase()))
        else {
            return flag;
        };
        let flag = flag.env(name);
        if flag.get_action().takes_values() { flag } else { flag.value_parser(FalseyValueParser::new()) }
    })
}
