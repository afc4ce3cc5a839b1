//! How a model marks up its reasoning and its tool calls, as found in the checkpoint's own files.

use weft_core::{TokenId, model::Tokenizer};

use crate::tools::Format;

/// In the bytes of a reply, each control token is one byte from here on, which UTF-8 never uses. So no
/// text can pass for a control token, and no stop string can match inside one.
const FIRST_CODE: u8 = 0xf5;
/// Stands where a constrained payload starts.
pub const PAYLOAD_CODE: u8 = 0xff;
/// Replaces a code that an ordinary token spells. It is just as invalid, and means nothing.
const NO_CODE: u8 = 0xc0;

pub const THINK: Envelope = Envelope { opening: "<think>", closing: "</think>" };
pub const GEMMA_THOUGHT: Envelope = Envelope { opening: "<|channel>thought\n", closing: "<channel|>" };
const GEMMA_CONTROLS: [&str; 2] = ["<|channel>", "<channel|>"];
const HARMONY_CONTROLS: [&str; 5] = ["<|channel|>", "<|message|>", "<|start|>", "<|end|>", "<|constrain|>"];

#[derive(Clone, Copy)]
pub struct Envelope {
    pub opening: &'static str,
    pub closing: &'static str,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Text with no reasoning.
    Plain,
    /// Text that may begin with a `<think>` block.
    Think,
    GemmaThought,
    Harmony,
}

pub struct Protocol {
    pub kind: Kind,
    /// None if the template has tool calls in a form that Weft does not know.
    pub tool_format: Option<&'static Format>,
    /// What the template puts between `</think>` and the answer.
    pub gap: &'static str,
    /// Whether the template can switch thinking off, so that a prompt which doesn't means it to be on.
    pub has_thinking_switch: bool,
    /// The special tokens of the markup, in the order of their codes.
    controls: Vec<(TokenId, &'static str)>,
}

/// A piece of markup.
pub enum Part<'a> {
    Text(&'a str),
    Control(TokenId),
}

impl Protocol {
    pub fn detect(
        tokenizer: &Tokenizer,
        template: Option<&str>,
        tool_format: Option<&'static Format>,
    ) -> Self {
        let mentions = |text: &str| template.is_some_and(|template| template.contains(text));
        let speaks = |controls: &[&'static str]| {
            controls.iter().all(|control| tokenizer.token_id(control).is_some())
                && (template.is_none() || mentions(controls[0]))
        };
        let (kind, own_controls): (_, &[&str]) = if speaks(&HARMONY_CONTROLS[..4]) {
            (Kind::Harmony, &HARMONY_CONTROLS)
        } else if speaks(&GEMMA_CONTROLS) {
            (Kind::GemmaThought, &GEMMA_CONTROLS)
        } else if mentions(THINK.closing) {
            (Kind::Think, &[THINK.opening, THINK.closing])
        } else {
            (Kind::Plain, &[])
        };
        let spellings = own_controls.iter().chain(tool_format.map_or(&[][..], |format| format.controls));
        let follows_closing = |gap: &&str| {
            [gap.to_string(), gap.escape_default().to_string()]
                .iter()
                .any(|gap| mentions(&format!("</think>{gap}")))
        };
        let special = |&spelling| {
            Some((tokenizer.token_id(spelling).filter(|&id| tokenizer.is_special(id))?, spelling))
        };
        Self {
            kind,
            tool_format,
            gap: ["\n\n", "\n"].into_iter().find(follows_closing).unwrap_or_default(),
            has_thinking_switch: mentions("enable_thinking"),
            controls: spellings.filter_map(special).collect(),
        }
    }

    pub fn envelope(&self) -> Option<Envelope> {
        match self.kind {
            Kind::Think => Some(THINK),
            Kind::GemmaThought => Some(GEMMA_THOUGHT),
            Kind::Plain | Kind::Harmony => None,
        }
    }

    pub fn control_tokens(&self) -> Vec<TokenId> {
        self.controls.iter().map(|&(token, _)| token).collect()
    }

    fn code(&self, token: TokenId) -> Option<u8> {
        self.controls.iter().position(|&(control, _)| control == token).map(|index| FIRST_CODE + index as u8)
    }

    /// What a token adds to the bytes that the parser reads.
    pub fn coded_token(&self, token: TokenId, tokenizer: &Tokenizer) -> impl Iterator<Item = u8> {
        let text = tokenizer.text_bytes(token).iter().map(|&byte| if is_code(byte) { NO_CODE } else { byte });
        self.code(token).into_iter().chain(text)
    }

    /// Markup as it shows in those bytes.
    pub fn coded(&self, markup: &str) -> Vec<u8> {
        let bytes = |part| match part {
            Part::Text(text) => text.as_bytes().to_vec(),
            Part::Control(token) => self.code(token).into_iter().collect(),
        };
        self.parts(markup).into_iter().flat_map(bytes).collect()
    }

    /// Those bytes with their control tokens spelled out.
    pub fn spelled(&self, coded: &[u8]) -> String {
        let spell = |stretch: &[u8]| match stretch.split_last() {
            Some((&last, text)) if is_code(last) => {
                let control = self.controls.get(usize::from(last - FIRST_CODE));
                String::from_utf8_lossy(text).into_owned() + control.map_or("", |&(_, spelling)| spelling)
            }
            _ => String::from_utf8_lossy(stretch).into_owned(),
        };
        coded.split_inclusive(|&byte| is_code(byte)).map(spell).collect()
    }

    pub fn parts<'a>(&self, mut markup: &'a str) -> Vec<Part<'a>> {
        let mut parts = Vec::new();
        while !markup.is_empty() {
            let found = self
                .controls
                .iter()
                .filter_map(|&(token, spelling)| Some((markup.find(spelling)?, token, spelling)));
            let (part, length) = match found.min() {
                Some((0, token, spelling)) => (Part::Control(token), spelling.len()),
                Some((at, ..)) => (Part::Text(&markup[..at]), at),
                None => (Part::Text(markup), markup.len()),
            };
            parts.push(part);
            markup = &markup[length..];
        }
        parts
    }
}

pub fn is_code(byte: u8) -> bool {
    byte >= FIRST_CODE
}
