//! Compiling constraints for one model, within a budget, and remembering them by content.

use std::{
    collections::VecDeque,
    sync::{Arc, OnceLock},
    thread,
};

use llguidance::{
    Matcher, ParserFactory,
    api::TopLevelGrammar,
    toktrie::{SimpleVob, TokEnv},
};
use parking_lot::Mutex;
use weft_core::{TokenId, model::Tokenizer, request::ModelLimits};
use weft_proto::internal::v1::{Guidance, guidance};

use super::{
    payload::Payload,
    spelling::{Path, StringGuard},
    vocabulary::Vocabulary,
};

const REMEMBERED: usize = 64;
/// llguidance recurses along chains of rules and references, and an overflow would end the process. The
/// router's limits keep chains well within this, which costs memory only where it is used.
const COMPILER_STACK_BYTES: usize = 1 << 30;
const MAX_ERROR_CHARACTERS: usize = 600;

pub struct Compiler {
    tokenizer: Arc<Tokenizer>,
    model: ModelLimits,
    text_tokens: OnceLock<Arc<SimpleVob>>,
    /// Made at the first constraint, since it takes a good part of a second and tens of megabytes.
    factory: OnceLock<Result<ParserFactory, String>>,
    /// The most recently used is first.
    compiled: Mutex<VecDeque<Compiled>>,
}

struct Compiled {
    source: guidance::Payload,
    spellings: Vec<String>,
    payload: Arc<Mutex<Payload>>,
}

impl Compiler {
    pub fn new(tokenizer: Arc<Tokenizer>, model: ModelLimits) -> Self {
        let (text_tokens, factory, compiled) = Default::default();
        Self { tokenizer, model, text_tokens, factory, compiled }
    }

    pub fn tokenizer(&self) -> &Arc<Tokenizer> {
        &self.tokenizer
    }

    pub fn model(&self) -> &ModelLimits {
        &self.model
    }

    pub(super) fn eos_tokens(&self) -> &[TokenId] {
        &self.model.eos_tokens
    }

    pub(super) fn text_tokens(&self) -> Arc<SimpleVob> {
        let find = || {
            let mut mask = SimpleVob::alloc(self.model.vocab_size);
            let is_text = |token: &TokenId| {
                !self.tokenizer.text_bytes(*token).is_empty() && !self.eos_tokens().contains(token)
            };
            (0..self.model.vocab_size as TokenId).filter(is_text).for_each(|token| mask.allow_token(token));
            Arc::new(mask)
        };
        self.text_tokens.get_or_init(find).clone()
    }

    /// Whether the guidance's payload would have to be compiled first.
    pub fn is_new(&self, guidance: &Guidance) -> bool {
        guidance.payload.is_some() && self.recall(guidance).is_none()
    }

    /// A payload at its start. An error completes a sentence that begins with the field's name.
    pub(super) fn payload(&self, guidance: &Guidance) -> Result<Payload, String> {
        let Some(source) = &guidance.payload else { return Ok(Payload::Free) };
        if let Some(known) = self.recall(guidance) {
            return Ok(known.lock().independent());
        }
        let payload = thread::scope(|scope| {
            let compile = || self.compile(source, &guidance.spellings);
            thread::Builder::new()
                .stack_size(COMPILER_STACK_BYTES)
                .spawn_scoped(scope, compile)
                .ok()?
                .join()
                .ok()
        });
        let payload = payload.ok_or("cannot be compiled")??;
        let kept = Arc::new(Mutex::new(payload.independent()));
        let mut compiled = self.compiled.lock();
        compiled.push_front(Compiled {
            source: source.clone(),
            spellings: guidance.spellings.clone(),
            payload: kept,
        });
        compiled.truncate(REMEMBERED);
        Ok(payload)
    }

    fn recall(&self, guidance: &Guidance) -> Option<Arc<Mutex<Payload>>> {
        let mut compiled = self.compiled.lock();
        let is_same = |one: &Compiled| {
            Some(&one.source) == guidance.payload.as_ref() && one.spellings == guidance.spellings
        };
        let index = compiled.iter().position(is_same)?;
        compiled.make_contiguous()[..=index].rotate_right(1);
        Some(compiled[0].payload.clone())
    }

    fn compile(&self, source: &guidance::Payload, spellings: &[String]) -> Result<Payload, String> {
        let factory = self.factory.get_or_init(|| self.new_factory()).as_ref()?;
        let vocabulary = factory.tok_env();
        let lark = match source {
            guidance::Payload::Choices(choices) => {
                return spell(&choices.options, vocabulary).map(Payload::Choice);
            }
            guidance::Payload::Lark(lark) => lark,
        };
        // llguidance counts its work and gives up at fixed limits, so no grammar can run on for long.
        let parser = factory.create_parser(TopLevelGrammar::from_lark(lark.clone())).map_err(explain)?;
        let mut payload = Payload::Grammar(
            Box::new(Matcher::new(Ok(parser))),
            StringGuard::new(spellings, vocabulary.clone()),
        );
        // A grammar that allows nothing, or is too ambiguous, shows it here rather than in the stream.
        payload.mask(self.model.vocab_size).map_err(explain)?;
        Ok(payload)
    }

    fn new_factory(&self) -> Result<ParserFactory, String> {
        let vocabulary: TokEnv = Arc::new(Vocabulary::new(self.tokenizer.clone(), &self.model));
        let mut factory = ParserFactory::new_simple(&vocabulary).map_err(explain)?;
        // Verbose errors would quote the reply's tokens.
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(factory)
    }
}

fn spell(options: &[String], vocabulary: &TokEnv) -> Result<Path, String> {
    let spell = |option: &String| {
        let tokens = vocabulary.tokenize(option);
        let is_whole = vocabulary.tok_trie().decode_raw(&tokens) == option.as_bytes();
        is_whole.then_some(tokens).ok_or_else(|| {
            format!("has {:?}, which the model's tokens cannot spell", format!("{option:.80}"))
        })
    };
    Ok(Path::start(options.iter().map(spell).collect::<Result<Vec<_>, _>>()?))
}

/// llguidance's message in the caller's terms. It may be a panic's, with a backtrace.
fn explain(error: anyhow::Error) -> String {
    let message = error.to_string();
    let cause = if message.contains("NoExtension") {
        "it allows no text at all"
    } else if message.contains("panic:") {
        "it is beyond what the grammar engine can handle"
    } else if let Some((_, cause)) = message.split_once("failed to compile JSON schema: ") {
        // What follows quotes a grammar of Weft's own.
        cause.lines().next().unwrap_or_default()
    } else {
        message.split("Stack backtrace").next().unwrap_or_default().trim_end()
    };
    format!("cannot be compiled: {cause:.MAX_ERROR_CHARACTERS$}")
}
