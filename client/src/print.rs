//! Showing a reply.

use std::io::{self, IsTerminal, Write};

use anyhow::{Result, bail};
use serde_json::{Value, json};
use weft_proto::v1::{Choice, FinishReason, GenerateRequest, GenerateResponse, TokenLogprob};

use crate::connection::{Client, explain};

/// Prints a reply's text as it arrives, and returns the whole reply.
pub async fn stream(client: &mut Client, request: GenerateRequest) -> Result<GenerateResponse> {
    let mut pieces = client.generate_stream(request).await.map_err(explain)?.into_inner();
    let mut whole = GenerateResponse::default();
    while let Some(piece) = pieces.message().await.map_err(explain)? {
        for choice in &piece.choices {
            // Standard output is kept for the answer.
            write(io::stderr(), &choice.reasoning)?;
            text(&choice.text)?;
        }
        whole.append(piece);
    }
    text("\n")?;
    whole.choices.iter().try_for_each(check)?;
    Ok(whole)
}

pub fn choices(reply: &GenerateResponse) -> Result<()> {
    for choice in &reply.choices {
        let score = choice.score.map(|score| format!(", score {score:.3}")).unwrap_or_default();
        text(&format!("[choice {}{score}]\n{}\n", choice.index, choice.text))?;
    }
    reply.choices.iter().try_for_each(check)
}

pub fn json(reply: &GenerateResponse) -> Result<()> {
    let choice = |choice: &Choice| {
        json!({
            "index": choice.index,
            "text": choice.text,
            "reasoning": choice.reasoning,
            "token_ids": choice.token_ids,
            "logprobs": logprobs(&choice.logprobs),
            "finish_reason": choice.finish_reason().as_str_name().trim_start_matches("FINISH_REASON_").to_lowercase(),
            "score": choice.score,
        })
    };
    let usage = reply.usage.unwrap_or_default();
    let json = json!({
        "model": reply.model,
        "seed": reply.seed,
        "choices": reply.choices.iter().map(choice).collect::<Vec<_>>(),
        "prompt_logprobs": logprobs(&reply.prompt_logprobs),
        "usage": {
            "prompt_tokens": usage.prompt_tokens,
            "cached_tokens": usage.cached_tokens,
            "completion_tokens": usage.completion_tokens,
        },
    });
    writeln!(io::stdout(), "{json}")?;
    reply.choices.iter().try_for_each(check)
}

fn logprobs(tokens: &[TokenLogprob]) -> Vec<Value> {
    let describe = |token: &TokenLogprob| {
        let text = String::from_utf8_lossy(&token.token);
        json!({"token_id": token.token_id, "token": text, "logprob": token.logprob, "top": logprobs(&token.top)})
    };
    tokens.iter().map(describe).collect()
}

pub fn text(text: &str) -> io::Result<()> {
    write(io::stdout(), text)
}

/// A terminal would obey control characters in a model's text, so it is not given them.
fn write(mut stream: impl Write + IsTerminal, text: &str) -> io::Result<()> {
    let is_terminal = stream.is_terminal();
    let is_unsafe = |character: char| is_terminal && character.is_control() && !"\n\t".contains(character);
    stream.write_all(text.replace(is_unsafe, "").as_bytes())?;
    stream.flush()
}

fn check(choice: &Choice) -> Result<()> {
    match choice.finish_reason() {
        FinishReason::Error => bail!("{}", choice.error()),
        FinishReason::Cancelled => bail!("the server shut down before the reply was complete"),
        FinishReason::ContentFilter => eprintln!("[ended by the server's content filter]"),
        FinishReason::Length if io::stderr().is_terminal() => {
            eprintln!("[ended by --max-tokens or the context limit]")
        }
        _ => {}
    }
    Ok(())
}
