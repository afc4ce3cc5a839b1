//! `POST /v1/completions`

use std::{collections::HashMap, sync::Arc};

use axum::{Extension, extract::State, response::Response};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;
use weft_core::request::FieldError;
use weft_proto::v1::{Choice, GenerateRequest, TokenLogprob};

use super::{
    ApiError,
    body::{Body, FromBody, Strict},
    respond::{Format, respond, token_text},
    settings::{self, Delivery},
};
use crate::{Router, caller::Caller};

const DEFAULT_MAX_TOKENS: u32 = 16;
/// The most choices of all prompts together.
const MAX_CHOICES: usize = 1024;

#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct CompletionFields {
    /// Text or token ids to continue, or a list of such prompts, each of which gets n choices.
    #[schema(inline)]
    prompt: Option<Prompts>,
    /// Puts the prompt, and with logprobs its tokens' logprobs, before each choice.
    echo: bool,
    /// Returns the model's own logprob of each token, and this many best alternatives, up to 20.
    logprobs: Option<u32>,
    /// Must equal n.
    best_of: Option<u32>,
    /// Must be empty, since Weft fills in no middles.
    suffix: String,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a string, a list of token ids, or a list of either")]
enum Prompts {
    Text(String),
    Tokens(Vec<u32>),
    Texts(Vec<String>),
    TokenLists(Vec<Vec<u32>>),
}

pub struct CompletionCall {
    /// All but the prompt.
    settings: GenerateRequest,
    prompts: Vec<(Option<String>, Vec<u32>)>,
    echo: bool,
    delivery: Delivery,
}

impl FromBody for CompletionCall {
    fn from_body(body: &mut Body) -> Result<Self, FieldError> {
        let CompletionFields { prompt, echo, logprobs, best_of, suffix } = body.take()?;
        if !suffix.is_empty() {
            return Err(FieldError::new(
                "suffix",
                "must be empty; put the model's fill-in markers into the prompt",
            ));
        }
        let (settings, delivery) = settings::take(body, DEFAULT_MAX_TOKENS)?;
        let choices = settings.sampling.as_ref().and_then(|sampling| sampling.n).unwrap_or(1);
        if best_of.is_some_and(|best_of| best_of != choices) {
            return Err(FieldError::new("best_of", "must equal n; use_beam_search finds likely replies"));
        }
        let prompts = match prompt.ok_or_else(|| FieldError::new("prompt", "must be given"))? {
            Prompts::Text(text) => vec![(Some(text), Vec::new())],
            Prompts::Tokens(tokens) => vec![(None, tokens)],
            Prompts::Texts(texts) => texts.into_iter().map(|text| (Some(text), Vec::new())).collect(),
            Prompts::TokenLists(lists) => lists.into_iter().map(|tokens| (None, tokens)).collect(),
        };
        if prompts.iter().any(|(text, tokens)| text.is_none() && tokens.is_empty()) {
            return Err(FieldError::new("prompt", "is an empty list"));
        }
        if prompts.len() > 1 && prompts.len() * choices as usize > MAX_CHOICES {
            let problem = format!(
                "has {} entries of {choices} choices each; the limit is {MAX_CHOICES}",
                prompts.len()
            );
            return Err(FieldError::new("prompt", problem));
        }
        let settings = GenerateRequest { logprobs, prompt_logprobs: logprobs.filter(|_| echo), ..settings };
        Ok(Self { settings, prompts, echo, delivery })
    }
}

pub(super) async fn handle(
    State(router): State<Arc<Router>>,
    Extension(caller): Extension<Caller>,
    Strict(CompletionCall { mut settings, prompts, echo, delivery }): Strict<CompletionCall>,
) -> Result<Response, ApiError> {
    let (mut prepared, mut echoes) = (Vec::new(), Vec::new());
    for (prompt, token_ids) in prompts {
        let text = prompt.clone().filter(|_| echo);
        let request =
            router.prepare(&caller, GenerateRequest { prompt, token_ids, ..settings.clone() }).await?;
        // The one seed that is reported has to repeat every prompt's reply.
        settings.sampling.get_or_insert_default().seed = Some(request.seed());
        if echo {
            let (tokenizer, tokens) = (&request.model.tokenizer, &request.run.prompt);
            let text = text.unwrap_or_else(|| tokenizer.decode(tokens));
            let spelled: usize = tokens.iter().map(|&token| characters(tokenizer.spelling(token))).sum();
            echoes.push(Echo {
                added: spelled.saturating_sub(text.chars().count()),
                text,
                first_token: tokenizer.spelling(tokens[0]).to_vec(),
                logprobs: Vec::new(),
            });
        }
        prepared.push(request);
    }
    let format = CompletionFormat {
        with_logprobs: settings.logprobs.is_some(),
        choices_per_prompt: prepared[0].choices,
        echoes,
        offsets: HashMap::new(),
    };
    respond(router, caller, prepared, delivery, format).await
}

struct CompletionFormat {
    with_logprobs: bool,
    choices_per_prompt: u32,
    /// One for each prompt, or none.
    echoes: Vec<Echo>,
    /// How many characters each choice's tokens have had so far.
    offsets: HashMap<u32, usize>,
}

struct Echo {
    text: String,
    /// The characters that the tokenizer puts before the text: a start token, or a space.
    added: usize,
    first_token: Vec<u8>,
    logprobs: Vec<TokenLogprob>,
}

#[derive(Serialize, ToSchema)]
pub struct CompletionContent {
    text: String,
    #[schema(inline)]
    logprobs: Option<Logprobs>,
}

/// One entry in each list for each token. Nothing predicts a prompt's first token, which has nulls.
#[derive(Default, Serialize, ToSchema)]
struct Logprobs {
    tokens: Vec<String>,
    token_logprobs: Vec<Option<f32>>,
    #[schema(value_type = Vec<Option<HashMap<String, f32>>>)]
    top_logprobs: Vec<Option<Map<String, Value>>>,
    text_offset: Vec<usize>,
}

impl Logprobs {
    fn push(&mut self, bytes: &[u8], scored: Option<&TokenLogprob>, offset: &mut usize) {
        let entry = |token: &TokenLogprob| (token_text(&token.token), token.logprob.into());
        self.tokens.push(token_text(bytes));
        self.token_logprobs.push(scored.map(|token| token.logprob));
        self.top_logprobs.push(scored.map(|token| token.top.iter().chain([token]).map(entry).collect()));
        self.text_offset.push(*offset);
        *offset += characters(bytes);
    }
}

/// How many characters begin in these bytes.
fn characters(bytes: &[u8]) -> usize {
    bytes.iter().filter(|&&byte| byte & 0xc0 != 0x80).count()
}

impl Format for CompletionFormat {
    type Content = CompletionContent;
    const ID_PREFIX: &str = "cmpl";
    const WHOLE_OBJECT: &str = "text_completion";
    const CHUNK_OBJECT: &str = "text_completion";

    fn prompt_scored(&mut self, prompt: usize, logprobs: Vec<TokenLogprob>) {
        if let Some(echo) = self.echoes.get_mut(prompt) {
            echo.logprobs = logprobs;
        }
    }

    fn content(&mut self, index: u32, Choice { text, logprobs: generated, .. }: Choice) -> CompletionContent {
        let is_first = !self.offsets.contains_key(&index);
        let echo = self.echoes.get((index / self.choices_per_prompt) as usize);
        let (added, echo) = (echo.map_or(0, |echo| echo.added), echo.filter(|_| is_first));
        let offset = self.offsets.entry(index).or_default();
        let logprobs = self.with_logprobs.then(|| {
            let mut logprobs = Logprobs::default();
            if let Some(echo) = echo {
                logprobs.push(&echo.first_token, None, offset);
            }
            for token in echo.iter().flat_map(|echo| &echo.logprobs).chain(&generated) {
                logprobs.push(&token.token, Some(token), offset);
            }
            logprobs.text_offset.iter_mut().for_each(|offset| *offset = offset.saturating_sub(added));
            logprobs
        });
        CompletionContent { text: echo.map(|echo| echo.text.clone()).unwrap_or_default() + &text, logprobs }
    }
}
