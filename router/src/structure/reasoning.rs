//! Where a constraint starts and where a reply may end, from the request or from the protocol and prompt.

use weft_core::{TokenId, model::Tokenizer, request::FieldError};
use weft_proto::{
    internal::v1::{Boundary, Prelude},
    v1::{CompletionBoundary, StructuredOutputStart},
};

use crate::protocol::{Envelope, Kind, Protocol};

const START: &str = "structured_output_start";
const BOUNDARY: &str = "response_completion_boundary";
const MAX_MARKER_TOKENS: usize = 64;
/// A prompt's last markup lies within so many tokens of its end.
const PROMPT_TAIL: usize = 24;

/// A model's protocol, as a prompt leaves it.
pub struct Situation<'a> {
    protocol: &'a Protocol,
    tokenizer: &'a Tokenizer,
    prompt: &'a [TokenId],
    tail: String,
    is_chat: bool,
}

impl<'a> Situation<'a> {
    pub fn new(
        protocol: &'a Protocol,
        tokenizer: &'a Tokenizer,
        prompt: &'a [TokenId],
        is_chat: bool,
    ) -> Self {
        let tail = tokenizer.decode(&prompt[prompt.len().saturating_sub(PROMPT_TAIL)..]);
        Self { protocol, tokenizer, prompt, tail: tail.trim_end().into(), is_chat }
    }

    /// The reasoning block that the prompt ends inside, if it does.
    pub fn open_envelope(&self) -> Option<Envelope> {
        self.protocol.envelope().filter(|envelope| self.tail.ends_with(envelope.opening.trim_end()))
    }

    /// Whether the reply begins with a Harmony message's header.
    pub fn awaits_header(&self) -> bool {
        self.protocol.kind == Kind::Harmony && self.tail.ends_with("<|start|>assistant")
    }

    fn tokens(&self, markup: &str) -> Vec<TokenId> {
        self.tokenizer.encode_continuation(markup, true).unwrap_or_default()
    }

    fn marker(&self, field: String, text: Option<&str>) -> Result<Vec<TokenId>, FieldError> {
        let tokens = text
            .filter(|text| self.tokenizer.fewest_tokens(text.len()) <= MAX_MARKER_TOKENS)
            .map(|text| self.tokens(text));
        let tokens = tokens.filter(|tokens| (1..=MAX_MARKER_TOKENS).contains(&tokens.len()));
        tokens.ok_or_else(|| {
            FieldError::new(field, format!("must be a text of 1 to {MAX_MARKER_TOKENS} tokens"))
        })
    }

    /// The reasoning before the payload. If `writes_header`, the payload has the last Harmony header in it.
    pub fn prelude(
        &self,
        start: Option<&StructuredOutputStart>,
        writes_header: bool,
    ) -> Result<Option<Prelude>, FieldError> {
        let Some(start) = start else { return Ok(self.derived_prelude(writes_header)) };
        let marker = |name, text: &Option<String>| self.marker(format!("{START}.{name}"), text.as_deref());
        let uses = |used: &[&str]| {
            let given = [
                ("delimiter", start.delimiter.is_some()),
                ("opening", start.opening.is_some()),
                ("closing", start.closing.is_some()),
                ("allow_reasoning", start.allow_reasoning.is_some()),
            ];
            refuse_unused(START, &start.mode, given.into_iter().filter(|(name, _)| !used.contains(name)))
        };
        match start.mode.as_str() {
            "immediate" => uses(&[]).map(|()| None),
            "after_delimiter" => {
                uses(&["delimiter"])?;
                Ok(Some(Prelude { closing: marker("delimiter", &start.delimiter)?, ..Prelude::default() }))
            }
            "after_reasoning_envelope" => {
                uses(&["opening", "closing", "allow_reasoning"])?;
                let (opening, closing) =
                    (marker("opening", &start.opening)?, marker("closing", &start.closing)?);
                Ok(Some(Prelude {
                    opening,
                    closing,
                    budget: (start.allow_reasoning == Some(false)).then_some(0),
                    ..Prelude::default()
                }))
            }
            "harmony_final" if self.protocol.kind == Kind::Harmony => {
                uses(&[]).map(|()| Some(self.harmony(writes_header)))
            }
            "harmony_final" => {
                Err(FieldError::new(START, "is harmony_final, and this model does not use Harmony"))
            }
            _ => Err(FieldError::new(
                format!("{START}.mode"),
                "must be immediate, after_delimiter, after_reasoning_envelope or harmony_final",
            )),
        }
    }

    fn derived_prelude(&self, writes_header: bool) -> Option<Prelude> {
        if self.awaits_header() {
            return Some(self.harmony(writes_header));
        }
        let envelope = self.protocol.envelope().filter(|envelope| !self.tail.ends_with(envelope.closing))?;
        let closed = Prelude {
            closing: self.tokens(envelope.closing),
            after: self.tokens(self.protocol.gap),
            ..Prelude::default()
        };
        if self.open_envelope().is_some() {
            return Some(closed);
        }
        let opening = self.tokens(envelope.opening);
        self.is_chat.then(|| match self.protocol.kind {
            Kind::GemmaThought => {
                let is_switched_on =
                    self.tokenizer.token_id("<|think|>").is_some_and(|switch| self.prompt.contains(&switch));
                Prelude { opening, budget: (!is_switched_on).then_some(0), ..closed }
            }
            // Some templates only know the block in order to strip it, and their models never write one.
            _ => Prelude { opening, is_optional: !self.protocol.has_thinking_switch, ..closed },
        })
    }

    fn harmony(&self, writes_header: bool) -> Prelude {
        let header = if writes_header { "" } else { "final<|message|>" };
        Prelude {
            lead: self.tokens("<|channel|>"),
            opening: self.tokens("analysis<|message|>"),
            is_optional: true,
            bypass: self.tokens(header),
            closing: self.tokens("<|end|>"),
            after: self.tokens(&format!("<|start|>assistant<|channel|>{header}")),
            budget: None,
        }
    }

    /// A constraint keeps a reply from ending early by itself, so only a free one needs a default.
    pub fn boundary(
        &self,
        wish: Option<&CompletionBoundary>,
        is_constrained: bool,
    ) -> Result<Option<Boundary>, FieldError> {
        let Some(wish) = wish else {
            let open = self.open_envelope().filter(|_| !is_constrained);
            return Ok(open.map(|envelope| Boundary {
                delimiter: self.tokens(envelope.closing),
                ..Boundary::default()
            }));
        };
        match wish.mode.as_str() {
            "immediate" => {
                let given = [
                    ("delimiter", wish.delimiter.is_some()),
                    ("alternate_envelope", wish.alternate_envelope.is_some()),
                ];
                refuse_unused(BOUNDARY, &wish.mode, given.into_iter()).map(|()| None)
            }
            "after_delimiter_and_payload" => {
                let delimiter = self.marker(format!("{BOUNDARY}.delimiter"), wish.delimiter.as_deref())?;
                let Some(envelope) = &wish.alternate_envelope else {
                    return Ok(Some(Boundary { delimiter, ..Boundary::default() }));
                };
                let field = |name| format!("{BOUNDARY}.alternate_envelope.{name}");
                if envelope.max_envelopes == Some(0) {
                    return Err(FieldError::new(field("max_envelopes"), "must be at least 1"));
                }
                Ok(Some(Boundary {
                    delimiter,
                    opening: self.marker(field("opening"), Some(&envelope.opening))?,
                    closing: self.marker(field("closing"), Some(&envelope.closing))?,
                    max_envelopes: envelope.max_envelopes.unwrap_or(1),
                }))
            }
            _ => Err(FieldError::new(
                format!("{BOUNDARY}.mode"),
                "must be immediate or after_delimiter_and_payload",
            )),
        }
    }
}

fn refuse_unused<'n>(
    field: &str,
    mode: &str,
    mut unused: impl Iterator<Item = (&'n str, bool)>,
) -> Result<(), FieldError> {
    match unused.find(|&(_, is_given)| is_given) {
        Some((name, _)) => {
            Err(FieldError::new(format!("{field}.{name}"), format!("has no meaning in mode {mode}")))
        }
        None => Ok(()),
    }
}
