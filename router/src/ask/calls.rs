//! The one way from a call's questions to the workers: ordinary requests, a few at a time.

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tonic::Status;
use weft_core::{TokenId, cluster::WorkerId};
use weft_proto::v1::{Ending, GenerateRequest, GenerateResponse, TokenLogprob, Usage};

use crate::{
    Router,
    caller::Caller,
    reply::failure,
    request::{Prepared, Purpose},
};

/// The most requests that one call has at the workers, so that others never queue behind more than these.
pub const WINDOW: usize = 16;

pub struct Calls<'a> {
    router: &'a Router,
    caller: &'a Caller,
    model: String,
    priority: i32,
    /// It has one place until the context is cached. A burst before that would be spread over the workers,
    /// and each would compute the context.
    window: Semaphore,
    usage: Mutex<Usage>,
    first_worker: Mutex<Option<WorkerId>>,
}

impl<'a> Calls<'a> {
    pub fn new(router: &'a Router, caller: &'a Caller, model: String, priority: i32) -> Self {
        let (usage, first_worker) = Default::default();
        Self { router, caller, model, priority, window: Semaphore::new(1), usage, first_worker }
    }

    /// Checks and renders a request, with no work for a model.
    pub async fn prepare(&self, request: GenerateRequest) -> Result<Prepared, Status> {
        // Short prompts are rendered in place, and a call may have thousands.
        tokio::task::yield_now().await;
        self.router
            .prepare_for(
                Purpose::Question,
                self.caller,
                GenerateRequest { model: self.model.clone(), priority: self.priority, ..request },
            )
            .await
    }

    pub async fn generate(&self, request: GenerateRequest) -> Result<GenerateResponse, Status> {
        self.run(request, Vec::new()).await
    }

    /// The logprobs of tokens that might follow a prompt.
    pub async fn score(&self, prompt: Vec<TokenId>, next: Vec<TokenId>) -> Result<Vec<TokenLogprob>, Status> {
        Ok(self.run(without_reply(prompt), next).await?.prompt_logprobs)
    }

    /// Has a worker compile a request's constraint, which alone finds some errors. It costs one token.
    pub async fn compile(&self, request: GenerateRequest) -> Result<(), Status> {
        let request = GenerateRequest { structure: request.structure, ..without_reply(vec![0]) };
        self.router.start(self.caller, self.prepare(request).await?).await?.whole().await.map(drop)
    }

    async fn run(&self, request: GenerateRequest, next: Vec<TokenId>) -> Result<GenerateResponse, Status> {
        let _place = self.window.acquire().await.expect("the window is never closed");
        let mut request = self.prepare(request).await?;
        request.run.continuations = next;
        let reply = self.router.start(self.caller, request).await?;
        self.first_worker.lock().get_or_insert_with(|| {
            self.window.add_permits(WINDOW - 1);
            reply.worker.clone()
        });
        let whole = reply.whole().await?;
        self.count(whole.usage.unwrap_or_default());
        whole.choices.iter().find_map(failure).map_or(Ok(whole), Err)
    }

    fn count(&self, more: Usage) {
        let mut usage = self.usage.lock();
        usage.prompt_tokens = usage.prompt_tokens.saturating_add(more.prompt_tokens);
        usage.cached_tokens = usage.cached_tokens.saturating_add(more.cached_tokens);
        usage.completion_tokens += more.completion_tokens;
    }

    pub fn finish(self) -> (Usage, WorkerId) {
        (self.usage.into_inner(), self.first_worker.into_inner().unwrap_or_default())
    }
}

fn without_reply(token_ids: Vec<TokenId>) -> GenerateRequest {
    let ending = Ending { max_tokens: Some(0), ..Ending::default() };
    GenerateRequest { token_ids, ending: Some(ending), ..GenerateRequest::default() }
}
