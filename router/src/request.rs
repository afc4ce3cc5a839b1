//! Checking and rendering a request, whichever API it came by.

use std::sync::Arc;

use tonic::Status;
use weft_core::{
    TokenId,
    request::{FieldError, Generation, check_tokens, fill_defaults},
};
use weft_proto::{
    internal::v1::RunRequest,
    v1::{DetokenizeRequest, GenerateRequest, TokenizeRequest, TokenizeResponse},
};

use crate::{
    Router,
    catalog::Model,
    output::{Phrases, TextRules},
    prompt::Input,
};

const DEFAULT_MAX_TOKENS: u32 = 512;
/// Input up to this size is encoded faster than another thread could be woken for it.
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
    pub fn seed(&self) -> i64 {
        self.run.sampling.as_ref().map_or(0, |sampling| sampling.seed())
    }
}

impl Router {
    pub(crate) async fn prepare(&self, request: GenerateRequest) -> Result<Prepared, Status> {
        self.prepare_scoring_from(request, 1).await
    }

    pub(crate) async fn prepare_scoring_from(
        &self,
        request: GenerateRequest,
        first_scored: u32,
    ) -> Result<Prepared, Status> {
        let GenerateRequest {
            model,
            prompt,
            token_ids,
            messages,
            sampling,
            ending,
            logprobs,
            prompt_logprobs,
            priority,
        } = request;
        let (model, context_length) = self.catalog.find(&model)?;
        let input = Input::one_of(prompt, token_ids, messages)?;
        let is_chat = matches!(input, Input::Chat(_));

        let recommended = &model.metadata.recommended;
        let mut sampling = fill_defaults(sampling.unwrap_or_default(), &self.presets, recommended, is_chat)?;
        // Below 2^53, so that the seed survives clients that read JSON numbers as doubles.
        sampling.seed.get_or_insert_with(|| rand::random_range(0..1 << 53));
        let mut ending = ending.unwrap_or_default();
        ending.max_tokens.get_or_insert(DEFAULT_MAX_TOKENS);

        let run = RunRequest {
            revision: model.spec.source.revision.clone(),
            prompt: encode(&model, input, context_length).await?,
            sampling: Some(sampling),
            ending: Some(ending.clone()),
            logprobs,
            prompt_logprobs,
            first_scored,
            priority,
            ..RunRequest::default()
        };
        let generation = Generation::parse(&run, &model.metadata.limits(context_length))?;
        let rules = TextRules {
            tokenizer: model.tokenizer.clone(),
            stops: Phrases::new(&ending.stop),
            blocked: model.blocked_phrases.clone(),
            include_stop: ending.include_stop_str_in_output,
            min_tokens: generation.ending.min_tokens,
            starts_text: is_chat,
        };
        let sampling = generation.sampling;
        Ok(Prepared {
            model,
            run,
            choices: sampling.choices,
            is_beam_search: sampling.beams.is_some(),
            rules: rules.into(),
        })
    }

    pub(crate) async fn tokenize(&self, request: TokenizeRequest) -> Result<TokenizeResponse, Status> {
        let (model, context_length) = self.catalog.find(&request.model)?;
        let input = Input::one_of(request.prompt, Vec::new(), request.messages)
            .map_err(|_| FieldError::new("prompt", "or messages must be given, but only one of them"))?;
        // Callers count tokens to learn how much too long a text is, so the context is no limit here.
        let token_ids = encode(&model, input, usize::MAX).await?;
        Ok(TokenizeResponse { token_ids, context_length: context_length as u32 })
    }

    pub(crate) async fn detokenize(&self, request: DetokenizeRequest) -> Result<String, Status> {
        let (model, _) = self.catalog.find(&request.model)?;
        check_tokens("token_ids", &request.token_ids, model.metadata.vocab_size)?;
        sized_work(request.token_ids.len(), move || model.tokenizer.decode(&request.token_ids)).await
    }
}

async fn encode(model: &Arc<Model>, input: Input, context_length: usize) -> Result<Vec<TokenId>, Status> {
    let model = model.clone();
    Ok(sized_work(input.size(), move || model.prompter.encode(input, context_length)).await??)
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
