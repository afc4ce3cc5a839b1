//! `weft generate`

use std::{io, path::PathBuf};

use anyhow::{Context, Result, ensure};

use weft_core::model::{read_json, read_text};
use weft_proto::v1::Structure;

use crate::{
    connection::{RequestOptions, connect, explain, message},
    print,
};

#[derive(Debug, clap::Args)]
pub struct Generate {
    /// What to ask. Without it, standard input is read.
    prompt: Option<String>,
    /// Continues the prompt as it stands, instead of answering it through the chat template.
    #[arg(long, conflicts_with = "system")]
    raw: bool,
    /// Prints the reply as JSON, with its seed, tokens and usage.
    #[arg(long)]
    json: bool,
    /// With --json, adds each generated token's logprob and this many alternatives.
    #[arg(long, value_name = "N", requires = "json")]
    logprobs: Option<u32>,
    /// With --json, does the same for the prompt.
    #[arg(long, value_name = "N", requires = "json")]
    prompt_logprobs: Option<u32>,
    /// Makes the reply JSON that fits the schema in this file.
    #[arg(long, value_name = "FILE")]
    schema: Option<PathBuf>,
    /// Makes the whole reply match a regular expression.
    #[arg(long, value_name = "PATTERN")]
    regex: Option<String>,
    /// Makes the reply one of these strings. Repeat it for each.
    #[arg(long, value_name = "TEXT")]
    choice: Vec<String>,
    /// Makes the reply follow the Lark grammar in this file.
    #[arg(long, value_name = "FILE")]
    grammar: Option<PathBuf>,
    #[command(flatten)]
    options: RequestOptions,
}

impl Generate {
    pub async fn run(self) -> Result<()> {
        let mut client = connect(&self.options.url, &self.options.credentials).await?;
        let text = match self.prompt {
            Some(text) => text,
            None => io::read_to_string(io::stdin()).context("cannot read the prompt from standard input")?,
        };
        ensure!(!text.is_empty(), "the prompt is empty");
        let mut request = self.options.request();
        (request.logprobs, request.prompt_logprobs) = (self.logprobs, self.prompt_logprobs);
        request.structure = Some(Structure {
            json: self
                .schema
                .as_deref()
                .map(read_json::<serde_json::Value>)
                .transpose()?
                .map(|schema| schema.to_string()),
            grammar: self.grammar.as_deref().map(read_text).transpose()?,
            regex: self.regex,
            choice: self.choice,
            ..Structure::default()
        });
        if self.raw {
            request.prompt = Some(text);
        } else {
            request.messages.push(message("user", &text));
        }

        let sampling = &self.options.sampling;
        if !self.json && sampling.n() <= 1 && !sampling.use_beam_search {
            return print::stream(&mut client, request).await.map(drop);
        }
        let reply = client.generate(request).await.map_err(explain)?.into_inner();
        if self.json { print::json(&reply) } else { print::choices(&reply) }
    }
}
