//! The `weft` binary: argument parsing and wiring.

mod logging;
mod roles;

use std::{
    io::{self, Write},
    process::ExitCode,
};

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand, builder::FalseyValueParser};
use weft_core::{security::hide_stray_secret, telemetry::Telemetry};

use self::logging::Logging;

/// Serves language models from a cluster.
#[derive(Parser)]
#[command(version, max_term_width = 110)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    logging: Logging,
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
    /// Prints a shell's completion script, as in `source <(weft completions bash)`.
    Completions { shell: clap_complete::Shell },
}

impl Command {
    /// What a role is called in its telemetry. The other commands have none.
    fn service_name(&self) -> Option<&'static str> {
        match self {
            #[cfg(feature = "worker")]
            Self::Serve(_) => Some("weft"),
            Self::Router(_) => Some("weft-router"),
            #[cfg(feature = "worker")]
            Self::Worker(_) => Some("weft-worker"),
            Self::Controller(_) => Some("weft-controller"),
            _ => None,
        }
    }
}

fn main() -> ExitCode {
    let matches = with_variables(Arguments::command()).try_get_matches().unwrap_or_else(|error| {
        let words: Vec<_> = std::env::args_os().map(|word| word.to_string_lossy().into_owned()).collect();
        hide_stray_secret(error, &Arguments::command(), &words).exit()
    });
    let Arguments { command, logging } =
        Arguments::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    let code = match logging.start().and_then(|()| run(command)) {
        Ok(()) => 0,
        // A reader such as `head` has all that it wanted.
        Err(error)
            if error.downcast_ref::<io::Error>().is_some_and(|e| e.kind() == io::ErrorKind::BrokenPipe) =>
        {
            0
        }
        Err(error) => {
            logging.report(&error);
            1
        }
    };
    let _ = io::stdout().flush();
    exit(code)
}

#[cfg(feature = "worker")]
fn exit(code: u8) -> ExitCode {
    weft_compute::exit_at_once(code)
}

#[cfg(not(feature = "worker"))]
fn exit(code: u8) -> ExitCode {
    code.into()
}

fn run(command: Command) -> Result<()> {
    let telemetry = command.service_name().map(Telemetry::start).transpose()?;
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
            Command::Completions { shell } => print_completions(shell),
        }
    });
    runtime.shutdown_background();
    if let Some(telemetry) = telemetry {
        telemetry.finish();
    }
    outcome
}

fn print_completions(shell: clap_complete::Shell) -> Result<()> {
    // The generator panics when a write fails, as into a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "weft", &mut script);
    Ok(io::stdout().write_all(&script)?)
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
