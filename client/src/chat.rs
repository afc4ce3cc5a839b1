//! `weft chat`

use std::io::{self, IsTerminal};

use anyhow::{Result, ensure};
use rustyline::{DefaultEditor, error::ReadlineError};
use weft_proto::v1::{GenerateRequest, ListModelsRequest, Sampling};

use crate::{
    connection::{Client, RequestOptions, connect, explain, message},
    print,
};

/// Small models ramble at temperature 1, and fall into loops at 0 without a penalty.
const FALLBACK_PRESET: &str = "chat";

#[derive(Debug, clap::Args)]
pub struct Chat {
    #[command(flatten)]
    options: RequestOptions,
}

impl Chat {
    pub async fn run(mut self) -> Result<()> {
        let sampling = &self.options.sampling;
        ensure!(
            sampling.n() <= 1 && !sampling.use_beam_search,
            "a chat goes on from one streamed reply; use weft generate for --n and --use-beam-search"
        );
        self.options.ending.max_tokens.get_or_insert(u32::MAX);
        let mut client = connect(&self.options.url, &self.options.credentials).await?;
        if self.options.sampling == Sampling::default() && self.has_no_defaults(&mut client).await? {
            eprintln!("Using --preset {FALLBACK_PRESET}, since the model recommends no sampling settings.");
            self.options.sampling.preset = Some(FALLBACK_PRESET.into());
        }
        let is_interactive = io::stdin().is_terminal();
        if is_interactive {
            eprintln!("/clear starts afresh, Ctrl-C stops a reply, Ctrl-D leaves.");
        }

        let mut editor = DefaultEditor::new()?;
        let mut conversation = self.options.request();
        loop {
            let line = match editor.readline("> ") {
                Err(ReadlineError::Eof | ReadlineError::Interrupted) => return Ok(()),
                line => line?,
            };
            editor.add_history_entry(&line)?;
            match line.trim() {
                "" => {}
                "/clear" => conversation = self.options.request(),
                text => match take_turn(&mut client, &mut conversation, text).await {
                    Err(error) if is_interactive => eprintln!("error: {error}"),
                    outcome => outcome?,
                },
            }
        }
    }

    async fn has_no_defaults(&self, client: &mut Client) -> Result<bool> {
        let models = client.list_models(ListModelsRequest {}).await.map_err(explain)?.into_inner().models;
        let model =
            models.iter().find(|model| self.options.model.as_ref().is_none_or(|name| *name == model.name));
        Ok(model.is_some_and(|model| model.default_sampling == Some(Sampling::default())))
    }
}

/// A turn that fails or is interrupted leaves the conversation as it was.
async fn take_turn(client: &mut Client, conversation: &mut GenerateRequest, text: &str) -> Result<()> {
    let mut request = conversation.clone();
    request.messages.push(message("user", text));
    tokio::select! {
        reply = print::stream(client, request.clone()) => {
            request.messages.extend(reply?.choices.iter().map(|choice| message("assistant", &choice.text)));
            *conversation = request;
        }
        _ = tokio::signal::ctrl_c() => eprintln!(),
    }
    Ok(())
}
