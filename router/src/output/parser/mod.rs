//! Splitting a reply into reasoning, answer and tool calls as it streams.
//!
//! The parser reads bytes in which control tokens are codes (see [`crate::protocol`]). It holds back only
//! what may still turn out to be markup, so where the bytes are cut makes no difference.

use std::sync::Arc;

use rand::{Rng, SeedableRng, distr::Alphanumeric, rngs::StdRng};
use weft_proto::{
    internal::v1 as wire,
    v1::{Choice, ToolCall},
};

use crate::{
    protocol::{Kind, PAYLOAD_CODE, Protocol, is_code},
    tools::{Format, Toolbox},
};

/// Mistral's templates accept no other length.
const CALL_ID_LENGTH: usize = 9;

/// What a request's reply is made of.
pub struct Layout {
    pub protocol: Arc<Protocol>,
    /// The reasoning before a constrained payload, which is told from it by tokens rather than by text.
    pub prelude: Option<Arc<wire::Prelude>>,
    /// Where the reply begins, or the payload if there is a prelude.
    pub first: Section,
    pub may_reason: bool,
    /// Set if an answer is constrained, so that markup inside it is only text.
    pub calls_only_first: bool,
    pub toolbox: Option<Toolbox>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Section {
    /// An answer with no markup in it.
    Verbatim,
    Prelude,
    /// Nothing but white space so far, so reasoning or a call may still open.
    Start,
    Reasoning,
    Answer,
    /// A Harmony message's header.
    Header,
    Call,
}

pub struct Parser {
    layout: Arc<Layout>,
    section: Section,
    /// The markers that end this section, each with the section that follows it.
    exits: Vec<(Vec<u8>, Section)>,
    pending: Vec<u8>,
    /// No exit begins before this index of `pending`.
    searched: usize,
    /// Whether markup came last, after which newlines are dropped.
    follows_markup: bool,
    calls: usize,
    call_ids: StdRng,
}

impl Layout {
    fn tools(&self) -> Option<(&Toolbox, &Format)> {
        self.toolbox.as_ref().zip(self.protocol.tool_format)
    }

    fn exits(&self, section: Section) -> Vec<(Vec<u8>, Section)> {
        let (envelope, format) =
            (self.protocol.envelope().filter(|_| self.may_reason), self.tools().map(|tools| tools.1));
        let is_harmony = self.protocol.kind == Kind::Harmony;
        let reasoning = envelope.map(|envelope| (envelope.opening.trim_end(), Section::Reasoning));
        let call = format.map(|format| (format.opening, Section::Call));
        let exits = match section {
            Section::Verbatim => [None, None],
            Section::Prelude => return vec![(vec![PAYLOAD_CODE], self.first)],
            Section::Header => [Some(("<|message|>", Section::Answer)), None],
            _ if is_harmony => [Some(("<|end|>", Section::Header)).filter(|_| self.may_reason), None],
            Section::Start => [reasoning, call],
            Section::Reasoning => [envelope.map(|envelope| (envelope.closing, Section::Start)), None],
            Section::Answer => [
                reasoning.filter(|_| self.protocol.kind == Kind::GemmaThought),
                call.filter(|_| !self.calls_only_first && format.is_some_and(|format| !format.is_bare)),
            ],
            Section::Call => {
                let next = |format: &Format| {
                    if format.closing == format.opening { Section::Call } else { Section::Answer }
                };
                [
                    format
                        .filter(|format| !format.closing.is_empty())
                        .map(|format| (format.closing, next(format))),
                    None,
                ]
            }
        };
        exits.into_iter().flatten().map(|(marker, next)| (self.protocol.coded(marker), next)).collect()
    }
}

impl Parser {
    /// `seed` makes the calls' ids, which are as reproducible as the rest of a reply.
    pub fn new(layout: Arc<Layout>, seed: u64) -> Self {
        let section = if layout.prelude.is_some() { Section::Prelude } else { layout.first };
        Self {
            exits: layout.exits(section),
            layout,
            section,
            pending: Vec::new(),
            searched: 0,
            follows_markup: matches!(section, Section::Prelude | Section::Reasoning),
            calls: 0,
            call_ids: StdRng::seed_from_u64(seed),
        }
    }

    /// Whether the reply has made the one call that it may.
    pub fn is_complete(&self) -> bool {
        self.calls > 0 && self.layout.toolbox.as_ref().is_some_and(|toolbox| !toolbox.is_parallel)
    }

    pub fn push(&mut self, bytes: &[u8], piece: &mut Choice) {
        self.pending.extend(bytes);
        while !self.is_complete() && self.advance(piece) {}
    }

    /// Gives out what is still held. A call that `was_cut` short is dropped rather than shown as markup.
    pub fn finish(&mut self, was_cut: bool, piece: &mut Choice) {
        let (layout, rest) = (self.layout.clone(), std::mem::take(&mut self.pending));
        match self.section {
            _ if self.is_complete() => {}
            Section::Call => {
                let format = layout.protocol.tool_format.filter(|format| !format.is_bare);
                if !(self.read_calls(&layout.protocol.spelled(&rest), piece) || was_cut && format.is_some()) {
                    let opening = format
                        .filter(|_| layout.protocol.kind != Kind::Harmony)
                        .map_or("", |format| format.opening);
                    self.emit(&[&layout.protocol.coded(opening), &rest[..]].concat(), piece);
                }
            }
            Section::Header if layout.prelude.is_some() || rest.iter().copied().any(is_code) => {}
            Section::Prelude | Section::Reasoning => self.emit(without_last_newlines(&rest), piece),
            _ => self.emit(&rest, piece),
        }
    }

    /// Moves on to the next section if it can, and otherwise gives out what is settled.
    fn advance(&mut self, piece: &mut Choice) -> bool {
        if self.section == Section::Start {
            return self.leave_start();
        }
        let exit = (self.searched..self.pending.len()).find_map(|at| {
            let rest = &self.pending[at..];
            let (marker, next) =
                self.exits.iter().find(|(marker, _)| rest.starts_with(marker) || marker.starts_with(rest))?;
            Some((at, (at + marker.len() <= self.pending.len()).then_some((at + marker.len(), *next))))
        });
        let (at, exit) = exit.unwrap_or((self.pending.len(), None));
        self.searched = at;
        match (self.section, exit) {
            (Section::Header | Section::Call, None) => return false,
            (Section::Header, Some((end, _))) => {
                let header = self.layout.protocol.spelled(&self.pending[..at]);
                if header.contains("to=") && self.layout.toolbox.is_some() {
                    self.enter(Section::Call, 0);
                } else {
                    self.enter(
                        if header.contains("analysis") { Section::Reasoning } else { Section::Answer },
                        end,
                    );
                }
            }
            (Section::Call, Some((end, next))) => {
                // The closing may be part of a string among the arguments, and then the call goes on.
                let body = self.layout.protocol.spelled(&self.pending[..at]);
                if self.read_calls(&body, piece) { self.enter(next, end) } else { self.searched = end }
            }
            (_, _) => {
                let text = &self.pending[..at];
                let text = if self.exits.is_empty() { text } else { without_last_newlines(text) }.to_vec();
                self.emit(&text, piece);
                let Some((end, next)) = exit else {
                    self.pending.drain(..text.len());
                    self.searched -= text.len();
                    return false;
                };
                self.enter(next, end);
            }
        }
        true
    }

    fn leave_start(&mut self) -> bool {
        let rest = self.pending.trim_ascii_start();
        let blank = self.pending.len() - rest.len();
        let is_bare = self.layout.protocol.tool_format.is_some_and(|format| format.is_bare);
        match self.exits.iter().find(|(marker, _)| rest.starts_with(marker) || marker.starts_with(rest)) {
            Some((marker, _)) if marker.len() > rest.len() => return false,
            Some((_, Section::Call)) if is_bare => self.enter(Section::Call, blank),
            Some((marker, next)) => self.enter(*next, blank + marker.len()),
            None => (self.section, self.exits) = (Section::Answer, self.layout.exits(Section::Answer)),
        }
        true
    }

    /// Drops the bytes that led to a section.
    fn enter(&mut self, section: Section, consumed: usize) {
        self.pending.drain(..consumed);
        (self.section, self.exits, self.searched) = (section, self.layout.exits(section), 0);
        self.follows_markup = section != Section::Verbatim;
    }

    fn emit(&mut self, mut text: &[u8], piece: &mut Choice) {
        while self.follows_markup && text.first() == Some(&b'\n') {
            text = &text[1..];
        }
        self.follows_markup &= text.is_empty();
        let is_reasoning = matches!(self.section, Section::Prelude | Section::Reasoning);
        let field = if is_reasoning { &mut piece.reasoning } else { &mut piece.text };
        field.extend(text.split(|&byte| is_code(byte)).map(String::from_utf8_lossy));
    }

    fn read_calls(&mut self, body: &str, piece: &mut Choice) -> bool {
        let Some((toolbox, format)) = self.layout.tools() else { return false };
        let Some(calls) = toolbox.read(format, body) else { return false };
        for call in calls.into_iter().take(if toolbox.is_parallel { usize::MAX } else { 1 }) {
            let id = (0..CALL_ID_LENGTH).map(|_| char::from(self.call_ids.sample(Alphanumeric))).collect();
            piece.tool_calls.push(ToolCall { id, name: call.name, arguments: call.arguments });
            self.calls += 1;
        }
        true
    }
}

fn without_last_newlines(text: &[u8]) -> &[u8] {
    &text[..text.iter().rposition(|&byte| byte != b'\n').map_or(0, |last| last + 1)]
}

#[cfg(test)]
mod tests;
