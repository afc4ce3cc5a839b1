//! `weft ask`

mod bars;
mod input;

use std::{
    io::{self, IsTerminal},
    path::PathBuf,
};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, stream};
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::{Value, json};
use tonic::{Code, Status};
use weft_core::{
    model::read_text,
    request::answers_json,
    security::{Unquoted, grpc_address},
};
use weft_proto::v1::{AskRequest, AskResponse, AskSettings, Priority};

use self::input::Line;
use crate::{
    connection::{Client, Credentials, DEFAULT_URL, connect, explain},
    print,
};

#[derive(Debug, clap::Args)]
pub struct Ask {
    /// A JSON or YAML file that maps each field's name to its question.
    questions: PathBuf,
    /// The text to ask about. Without it or --input, standard input is read.
    context: Option<String>,
    /// A JSON Lines file of contexts: strings, or objects with a "context" and optionally an "id".
    #[arg(long, value_name = "FILE", conflicts_with = "context")]
    input: Option<PathBuf>,
    /// How many lines of --input are asked about at once.
    #[arg(long, value_name = "N", default_value = "4", value_parser = clap::value_parser!(u16).range(1..=256))]
    concurrency: u16,
    /// Writes JSON Lines even to a terminal.
    #[arg(long)]
    json: bool,
    /// The router's gRPC address.
    #[arg(long, default_value = DEFAULT_URL, hide_env_values = true, value_parser = Unquoted(grpc_address))]
    url: String,
    #[command(flatten)]
    credentials: Credentials,
    /// The model's name, if several are served.
    #[arg(long)]
    model: Option<String>,
    /// low, normal, high or critical.
    #[arg(long, default_value = "normal", value_parser = Priority::from_name)]
    priority: Priority,
    #[command(flatten)]
    settings: AskSettings,
}

impl Ask {
    pub async fn run(self) -> Result<()> {
        let request = AskRequest {
            model: self.model.clone().unwrap_or_default(),
            context: String::new(),
            questions: input::questions(&self.questions)?,
            settings: Some(self.settings.clone()),
            priority: self.priority.into(),
        };
        let client = connect(&self.url, &self.credentials).await?;
        if let Some(path) = &self.input {
            return self.ask_each(&client, &request, input::lines(&read_text(path)?)).await;
        }
        let context = match self.context.clone() {
            Some(text) => text,
            None => io::read_to_string(io::stdin())
                .context("cannot read the context from standard input")?
                .trim_end()
                .into(),
        };
        let response = ask(&client, &request, context).await.map_err(explain)?;
        print::text(&self.shown(json!({}), "", &response)?)?;
        Ok(())
    }

    /// Results come in the file's order. A line that fails is reported, and the others go on.
    async fn ask_each(&self, client: &Client, request: &AskRequest, lines: Vec<Line>) -> Result<()> {
        let (total, mut failed) = (lines.len(), 0);
        let progress = ProgressBar::new(total as u64)
            .with_style(ProgressStyle::with_template("{wide_bar} {pos}/{len}, {eta} left")?);
        let outcomes = stream::iter(lines).map(async |line| {
            let outcome = match &line.context {
                Ok(context) => ask(client, request, context.clone()).await,
                Err(problem) => Err(Status::invalid_argument(problem)),
            };
            (line, outcome)
        });
        let mut outcomes = outcomes.buffered(self.concurrency.into());
        while let Some((line, outcome)) = outcomes.next().await {
            let mut record = line.identity();
            let text = match outcome {
                Ok(response) => self.shown(record, &line.heading(), &response)?,
                Err(status)
                    if matches!(
                        status.code(),
                        Code::NotFound | Code::Unimplemented | Code::Unauthenticated
                    ) =>
                {
                    return Err(explain(status));
                }
                Err(status) => {
                    failed += 1;
                    progress.suspend(|| eprintln!("line {}: {}", line.number, status.message()));
                    record["error"] = status.message().into();
                    if self.draws_bars() { String::new() } else { format!("{record}\n") }
                }
            };
            progress.suspend(|| print::text(&text))?;
            progress.inc(1);
        }
        progress.finish_and_clear();
        ensure!(failed == 0, "{failed} of {total} lines have no answers");
        Ok(())
    }

    fn draws_bars(&self) -> bool {
        !self.json && io::stdout().is_terminal()
    }

    fn shown(&self, mut record: Value, heading: &str, response: &AskResponse) -> Result<String> {
        if self.draws_bars() {
            return Ok(format!("{heading}{}", bars::draw(&response.answers)));
        }
        for (name, value) in answers_json(response)?.as_object().into_iter().flatten() {
            record[name] = value.clone();
        }
        Ok(format!("{record}\n"))
    }
}

async fn ask(client: &Client, request: &AskRequest, context: String) -> Result<AskResponse, Status> {
    Ok(client.clone().ask(AskRequest { context, ..request.clone() }).await?.into_inner())
}
