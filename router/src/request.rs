//! Checking and rendering a request, whichever API it came by.

use std::sync::Arc;

use prost::Message;
use tonic::Status;
use weft_core::{
    TokenId,
    model::Tokenizer,
    request::{FieldError, Generation, check_strings, check_tokens, fill_defaults},
};
use weft_proto::{
    internal::v1::RunRequest,
    v1::{DetokenizeRequest, Ending, GenerateRequest, Sampling, TokenizeRequest, TokenizeResponse},
};

use crate::{
    Router,
    caller::Caller,
    catalog::{Model, Served},
    output::{Phrases, TextRules},
    prompt::Input,
    structure::{Constraint, Shape},
};

const DEFAULT_MAX_TOKENS: u32 = 512;
/// Input up to this size is handled faster than another thread could be woken for it.
const INLINE_BYTES: usize = 8 << 10;

/// A request that nothing is wrong with.
pub struct Prepared {
    pub model: Arc<Model>,
    /// What the worker gets for choice 0.
    pub run: RunRequest,
    pub choices: u32,
    pub is_beam_search: bool,
    pub rules: Arc<TextRules>,
}

/// What a request is made for.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// A reply to the caller. Only this takes the model's sampling defaults.
    Reply,
    /// The prompt's logprobs from this token on.
    Scores { first_token: u32 },
    /// A step in answering typed questions.
    Question,
}

impl Prepared {
    fn new(
        request: GenerateRequest,
        purpose: Purpose,
        Served { model, context_length, blocked_phrases, .. }: Served,
    ) -> Result<Self, FieldError> {
        let GenerateRequest { prompt, token_ids, messages, sampling, ending, chat, structure, .. } = request;
        let (input, toolbox) = Input::one_of(prompt, token_ids, messages, chat.unwrap_or_default())?;
        let mut structure = structure.unwrap_or_default();
        let is_chat = matches!(input, Input::Chat(_));
        let shape = Shape { constraint: Constraint::take(&mut structure)?, structure, toolbox, is_chat };
        let is_free_chat = is_chat && !shape.is_constrained();

        let mut sampling = sampling.unwrap_or_default();
        let seed = *sampling.seed.get_or_insert_with(random_seed);
        let mut ending = ending.unwrap_or_default();
        ending.max_tokens.get_or_insert(DEFAULT_MAX_TOKENS);
        let naming_the_input = |error: FieldError| match error.code {
            Some(_) if is_chat => FieldError { field: "messages".into(), ..error },
            _ => error,
        };
        let prompt = model.prompter.encode(input, context_length).map_err(naming_the_input)?;
        let (mut guidance, layout) = shape.plan(&model, &prompt)?;
        if let Some(guidance) = &mut guidance {
            check_strings("stop", &ending.stop)?;
            guidance.control_tokens.extend(special_stops(&ending, &model.tokenizer));
        }

        let run = RunRequest {
            revision: model.source.revision.clone(),
            prompt,
            sampling: Some(sampling),
            ending: Some(ending.clone()),
            logprobs: request.logprobs,
            prompt_logprobs: request.prompt_logprobs,
            first_scored: if let Purpose::Scores { first_token } = purpose { first_token } else { 1 },
            priority: request.priority,
            guidance,
            ..RunRequest::default()
        };
        let limits = model.metadata.limits(context_length);
        let Generation { sampling, .. } = Generation::parse(&run, &limits).map_err(naming_the_input)?;
        let rules = TextRules {
            tokenizer: model.tokenizer.clone(),
            layout: Arc::new(layout),
            stops: Phrases::new(&ending.stop),
            blocked: blocked_phrases,
            include_stop: ending.include_stop_str_in_output,
            min_tokens: ending.min_tokens() as usize,
            starts_text: is_free_chat,
            // The prompt's length tells the turns of one seeded conversation apart.
            call_seed: (seed as u64).rotate_left(40) ^ (run.prompt.len() as u64) << 8,
        };
        Ok(Self {
            model,
            run,
            choices: sampling.choices,
            is_beam_search: sampling.beams.is_some(),
            rules: Arc::new(rules),
        })
    }

    pub fn seed(&self) -> i64 {
        self.run.sampling.as_ref().map_or(0, |sampling| sampling.seed())
    }
}

/// The special tokens that the caller's stops name. A mask must leave these open, or the stops could never be reached.
fn special_stops(ending: &Ending, tokenizer: &Tokenizer) -> Vec<TokenId> {
    let spelled = ending.stop.iter().flat_map(|stop| tokenizer.encode_markup(stop).unwrap_or_default());
    let named = spelled.chain(ending.stop_token_ids.iter().copied());
    named.filter(|&token| tokenizer.is_special(token)).collect()
}

impl Router {
    pub(crate) async fn prepare(
        &self,
        caller: &Caller,
        request: GenerateRequest,
    ) -> Result<Prepared, Status> {
        self.prepare_for(Purpose::Reply, caller, request).await
    }

    pub(crate) async fn prepare_for(
        &self,
        purpose: Purpose,
        caller: &Caller,
        mut request: GenerateRequest,
    ) -> Result<Prepared, Status> {
        let served = self.catalog.find_for(&caller.call, &request.model)?;
        let of_model = if purpose == Purpose::Reply {
            served.default_sampling(&self.presets)?
        } else {
            Sampling::default()
        };
        request.sampling =
            Some(fill_defaults(request.sampling.take().unwrap_or_default(), &self.presets, &of_model)?);
        // What it costs to compile a schema does not follow from its size.
        let has_schema = request.chat.as_ref().is_some_and(|chat| !chat.tools.is_empty())
            || request
                .structure
                .as_ref()
                .is_some_and(|structure| structure.json.is_some() || structure.grammar.is_some());
        let bytes = if has_schema { usize::MAX } else { request.encoded_len() };
        Ok(sized_work(bytes, move || Prepared::new(request, purpose, served)).await??)
    }

    pub(crate) async fn tokenize(&self, request: TokenizeRequest) -> Result<TokenizeResponse, Status> {
        let (Served { model, context_length, .. }, bytes) =
            (self.catalog.find(&request.model)?, request.encoded_len());
        let encode = move || {
            let (input, _) = Input::one_of(
                request.prompt,
                Vec::new(),
                request.messages,
                request.chat.unwrap_or_default(),
            )?;
            // Callers count tokens to learn how much too long a text is, so the context is no limit here.
            model.prompter.encode(input, usize::MAX)
        };
        Ok(TokenizeResponse {
            token_ids: sized_work(bytes, encode).await??,
            context_length: context_length as u32,
        })
    }

    pub(crate) async fn detokenize(&self, request: DetokenizeRequest) -> Result<String, Status> {
        let model = self.catalog.find(&request.model)?.model;
        check_tokens("token_ids", &request.token_ids, model.metadata.vocab_size)?;
        sized_work(request.token_ids.len(), move || model.tokenizer.decode(&request.token_ids)).await
    }
}

/// Does work on large input away from the threads that carry other requests' streams.
pub async fn sized_work<T: Send + 'static>(
    bytes: usize,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Status> {
    if bytes <= INLINE_BYTES {
        return Ok(work());
    }
    tokio::task::spawn_blocking(work).await.map_err(|_| Status::internal("reading the request failed"))
}

/// Below 2^53, so that the seed survives clients that read JSON numbers as doubles.
pub fn random_seed() -> i64 {
    rand::random_range(0..1 << 53)
}
