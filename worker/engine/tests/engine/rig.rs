//! An engine on the simulated model, stepped by hand.

use std::{
    cell::Cell,
    rc::Rc,
    sync::{Arc, LazyLock},
    time::Duration,
};

use serde_json::Value;
use tokio::sync::mpsc::error::TryRecvError;
use tonic::Code;
use weft_core::{
    TokenId,
    blocks::BlockHash,
    model::Tokenizer,
    request::{Generation, ModelLimits},
};
use weft_engine::{CacheSize, Compiler, Engine, Events, Limits, Submission};
use weft_proto::{
    internal::v1::{RunEvent, RunRequest},
    v1::Ending,
};

use crate::simulated::{Simulated, VOCAB_SIZE};

static COMPILER: LazyLock<Compiler> = LazyLock::new(|| {
    let model = ModelLimits { vocab_size: VOCAB_SIZE as usize, context_length: 4096, eos_tokens: vec![0] };
    Compiler::new(Arc::new(Tokenizer::bytewise(&[])), model)
});

pub const ROOMY: Limits = Limits {
    cache: CacheSize::plain(1000),
    cheap_tokens: 0,
    max_sequences: 64,
    max_waiting: 1000,
    queue_timeout: Duration::MAX,
    prefill_chunk: 512,
};

pub struct Rig {
    pub engine: Engine,
    pub revision: &'static str,
    computed: Rc<Cell<usize>>,
    pub most_chunks: Rc<Cell<usize>>,
}

pub struct Reader {
    channel: Events,
    pub events: Vec<RunEvent>,
    pub refusal: Option<Code>,
    pub is_done: bool,
}

/// A request for exactly so many tokens.
pub fn request(prompt: impl IntoIterator<Item = TokenId>, tokens: u32, sampling: Value) -> RunRequest {
    RunRequest {
        prompt: prompt.into_iter().map(|token| token % VOCAB_SIZE).collect(),
        sampling: Some(serde_json::from_value(sampling).unwrap()),
        ending: Some(Ending { max_tokens: Some(tokens), ignore_eos: true, ..Ending::default() }),
        first_scored: 1,
        ..RunRequest::default()
    }
}

/// What a request gives when nothing disturbs it.
pub fn alone(request: &RunRequest) -> Reader {
    Rig::new(ROOMY, false).run(request)
}

impl Rig {
    pub fn new(limits: Limits, overlaps: bool) -> Self {
        let model = Simulated::new(limits.cache, overlaps);
        Self {
            computed: model.computed.clone(),
            most_chunks: model.most_chunks.clone(),
            engine: Engine::new(Box::new(model), limits),
            revision: "first",
        }
    }

    pub fn submit(&mut self, request: &RunRequest) -> Reader {
        let generation = Generation::parse(request, COMPILER.model()).unwrap();
        let (submission, channel) =
            Submission::new(generation, BlockHash::root(self.revision, &request.salt), &COMPILER).unwrap();
        self.engine.submit(submission);
        Reader { channel, events: Vec::new(), refusal: None, is_done: false }
    }

    pub fn run(&mut self, request: &RunRequest) -> Reader {
        let mut reader = self.submit(request);
        self.finish([&mut reader]);
        reader
    }

    /// Steps until these readers have all their events. Others are not read meanwhile.
    pub fn finish<'a>(&mut self, readers: impl IntoIterator<Item = &'a mut Reader>) {
        let mut readers: Vec<_> = readers.into_iter().collect();
        for _ in 0..100_000 {
            self.engine.step().unwrap();
            readers.iter_mut().for_each(|reader| reader.read());
            if readers.iter().all(|reader| reader.is_done) {
                return;
            }
        }
        panic!("the engine is stuck");
    }

    pub fn computed_tokens(&self) -> usize {
        self.computed.get()
    }
}

impl Reader {
    pub fn read(&mut self) {
        loop {
            match self.channel.try_recv() {
                Ok(Ok(event)) => self.events.push(event),
                Ok(Err(status)) => self.refusal = Some(status.code()),
                Err(error) => return self.is_done = error == TryRecvError::Disconnected,
            }
        }
    }

    pub fn tokens(&self) -> Vec<TokenId> {
        self.events.iter().flat_map(|event| event.tokens.clone()).collect()
    }

    /// All that must not depend on scheduling.
    pub fn transcript(&self) -> String {
        let events = || self.events.iter();
        let logprobs: Vec<_> =
            events().flat_map(|event| event.prompt_logprobs.iter().chain(&event.logprobs)).collect();
        let endings: Vec<_> =
            events().filter(|event| event.finish_reason != 0).map(|e| (e.finish_reason, e.score)).collect();
        format!("{:?} {logprobs:?} {endings:?}", self.tokens())
    }
}
