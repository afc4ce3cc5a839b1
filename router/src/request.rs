//! Checking and rendering a request, whichever API it came by.

use std::sync::Arc;

use prost::Message;
use tonic::Status;
use weft_core::request::{FieldError, Generation, Presets, check_tokens, fill_defaults};
use weft_proto::{
    internal::v1::RunRequest,
    v1::{DetokenizeRequest, GenerateRequest, TokenizeRequest, TokenizeResponse},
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

impl Prepared {
    fn new(
        request: GenerateRequest,
        first_scored: u32,
        Served { model, context_length, blocked_phrases }: Served,
        presets: &Presets,
    ) -> Result<Self, FieldError> {
        let GenerateRequest { prompt, token_ids, messages, sampling, ending, chat, structure, .. } = request;
        let (input, toolbox) = Input::one_of(prompt, token_ids, messages, chat.unwrap_or_default())?;
        let mut structure = structure.unwrap_or_default();
        let is_chat = matches!(input, Input::Chat(_));
        let shape = Shape { constraint: Constraint::take(&mut structure)?, structure, toolbox, is_chat };
        let is_free_chat = is_chat && !shape.is_constrained();

        let mut sampling =
            fill_defaults(sampling.unwrap_or_default(), presets, &model.metadata.recommended, is_free_chat)?;
        let seed = *sampling.seed.get_or_insert_with(random_seed);
        let mut ending = ending.unwrap_or_default();
        ending.max_tokens.get_or_insert(DEFAULT_MAX_TOKENS);
        let prompt = model.prompter.encode(input, context_length)?;
        let (guidance, layout) = shape.plan(&model, &prompt)?;

        let run = RunRequest {
            revision: model.source.revision.clone(),
            prompt,
            sampling: Some(sampling),
            ending: Some(ending.clone()),
            logprobs: request.logprobs,
            prompt_logprobs: request.prompt_logprobs,
            first_scored,
            priority: request.priority,
            guidance,
            ..RunRequest::default()
        };
        let Generation { sampling, .. } = Generation::parse(&run, &model.metadata.limits(context_length))?;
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

impl Router {
    pub(crate) async fn prepare(
        &self,
        caller: &Caller,
        request: GenerateRequest,
    ) -> Result<Prepared, Status> {
        self.prepare_scoring_from(caller, request, 1).await
    }

    pub(crate) async fn prepare_scoring_from(
        &self,
        caller: &Caller,
        request: GenerateRequest,
        first_scored: u32,
    ) -> Result<Prepared, Status> {
        let (model, presets) = (self.catalog.find_for(&caller.call, &request.model)?, self.presets.clone());
        Ok(sized_work(request.encoded_len(), move || Prepared::new(request, first_scored, model, &presets))
            .await??)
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
