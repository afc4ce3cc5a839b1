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
    tools::{Body, Call, Format, Placement, Toolbox, XML_FUNCTION},
};

/// Mistral's templates accept no other length.
const CALL_ID_LENGTH: usize = 9;
/// A reply that is cut within a marker loses that part of it, unless it is short enough to be ordinary text.
const SHORTEST_CUT_MARKER: usize = 3;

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
    /// Nothing but white space since the start or the last markup, so reasoning or a call may still open.
    Start,
    Reasoning,
    Answer,
    /// A Harmony message's header.
    Header,
    Call,
}

/// A marker that ends a section.
struct Exit {
    marker: Vec<u8>,
    next: Section,
    /// Whether the marker is also the first part of the next section.
    is_kept: bool,
}

pub struct Parser {
    layout: Arc<Layout>,
    section: Section,
    exits: Vec<Exit>,
    /// The marker that began this section. It is given out after all if no call follows it.
    entrance: Vec<u8>,
    pending: Vec<u8>,
    /// No exit begins before this index of `pending`.
    searched: usize,
    /// Whether markup came last, after which newlines are dropped.
    follows_markup: bool,
    has_answer: bool,
    calls: usize,
    call_ids: StdRng,
}

impl Layout {
    fn tools(&self) -> Option<(&Toolbox, &Format)> {
        self.toolbox.as_ref().zip(self.protocol.tool_format)
    }

    fn exits(&self, section: Section) -> Vec<Exit> {
        let exit = |marker: &str, next| Exit { marker: self.protocol.coded(marker), next, is_kept: false };
        let envelope = self.protocol.envelope().filter(|_| self.may_reason);
        let reasoning = envelope.map(|envelope| exit(envelope.opening.trim_end(), Section::Reasoning));
        match section {
            Section::Verbatim => Vec::new(),
            Section::Prelude => vec![Exit { marker: vec![PAYLOAD_CODE], next: self.first, is_kept: false }],
            Section::Header => vec![exit("<|message|>", Section::Answer)],
            _ if self.protocol.kind == Kind::Harmony => {
                Vec::from_iter(self.may_reason.then(|| exit("<|end|>", Section::Header)))
            }
            Section::Start => reasoning.into_iter().chain(self.call_openings()).collect(),
            Section::Reasoning => {
                Vec::from_iter(envelope.map(|envelope| exit(envelope.closing, Section::Start)))
            }
            Section::Answer => {
                let reasoning = reasoning.filter(|_| self.protocol.kind == Kind::GemmaThought);
                let calls = if self.calls_only_first { Vec::new() } else { self.call_openings() };
                reasoning.into_iter().chain(calls).collect()
            }
            Section::Call => match self.protocol.tool_format.filter(|format| !format.closing.is_empty()) {
                Some(format) if format.closing == format.opening => vec![exit(format.closing, Section::Call)],
                Some(format) => vec![exit(format.closing, Section::Start)],
                None => Vec::new(),
            },
        }
    }

    fn call_openings(&self) -> Vec<Exit> {
        let Some((toolbox, format)) =
            self.tools().filter(|(_, format)| format.placement == Placement::Wrapped)
        else {
            return Vec::new();
        };
        let opening = |marker: &str, is_kept| Exit {
            marker: self.protocol.coded(marker),
            next: Section::Call,
            is_kept,
        };
        let may_lack_opening = toolbox.tools.iter().filter(|_| matches!(format.body, Body::Xml));
        let functions = may_lack_opening.map(|tool| opening(&format!("{XML_FUNCTION}{}>", tool.name), true));
        [opening(format.opening, false)].into_iter().chain(functions).collect()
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
            entrance: Vec::new(),
            pending: Vec::new(),
            searched: 0,
            follows_markup: matches!(section, Section::Prelude | Section::Reasoning),
            has_answer: false,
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

    /// Gives out what is still held. Markup that `was_cut` short is dropped rather than shown as text.
    pub fn finish(&mut self, was_cut: bool, piece: &mut Choice) {
        let rest = std::mem::take(&mut self.pending);
        match self.section {
            _ if self.is_complete() => {}
            Section::Call => {
                let body = self.layout.protocol.spelled(&rest);
                let (calls, after_calls) = self.read_calls(&body);
                let text =
                    if calls.is_empty() { [&self.entrance[..], &rest].concat() } else { after_calls.into() };
                self.emit_calls(calls, piece);
                if !was_cut && !self.is_complete() {
                    self.emit(&text, piece);
                }
            }
            Section::Header if self.layout.prelude.is_some() || rest.iter().copied().any(is_code) => {}
            Section::Header => self.emit(&rest, piece),
            // Apart from white space, these sections hold back only what may be the start of a marker.
            _ if was_cut && rest.trim_ascii_start().len() >= SHORTEST_CUT_MARKER => {}
            Section::Start if self.calls > 0 && (was_cut || rest.trim_ascii().is_empty()) => {}
            Section::Prelude | Section::Reasoning => self.emit(without_last_newlines(&rest), piece),
            _ => self.emit(&rest, piece),
        }
    }

    /// The exit whose marker the bytes begin with, or may begin with once more have come.
    fn exit_at(&self, bytes: &[u8]) -> Option<usize> {
        self.exits.iter().position(|exit| bytes.starts_with(&exit.marker) || exit.marker.starts_with(bytes))
    }

    /// Moves on to the next section if it can, and otherwise gives out what is settled.
    fn advance(&mut self, piece: &mut Choice) -> bool {
        if self.section == Section::Start {
            return self.leave_start();
        }
        let found =
            (self.searched..self.pending.len()).find_map(|at| Some((at, self.exit_at(&self.pending[at..])?)));
        let at = found.map_or(self.pending.len(), |(at, _)| at);
        let is_whole = |&exit: &usize| at + self.exits[exit].marker.len() <= self.pending.len();
        let exit = found.map(|(_, exit)| exit).filter(is_whole);
        self.searched = at;
        match (self.section, exit) {
            (Section::Header | Section::Call, None) => return false,
            (Section::Header, Some(exit)) => {
                let header = self.layout.protocol.spelled(&self.pending[..at]);
                let end = at + self.exits[exit].marker.len();
                if header.contains("to=") && self.layout.toolbox.is_some() {
                    self.enter(Section::Call, 0);
                } else {
                    self.enter(
                        if header.contains("analysis") { Section::Reasoning } else { Section::Answer },
                        end,
                    );
                }
            }
            (Section::Call, Some(exit)) => {
                let body = self.layout.protocol.spelled(&self.pending[..at]);
                match self.read_calls(&body) {
                    (calls, "") if !calls.is_empty() => {
                        self.emit_calls(calls, piece);
                        self.take_exit(exit, at);
                    }
                    // The closing may be part of a string among the arguments, and then the call goes on.
                    _ => self.searched = at + self.exits[exit].marker.len(),
                }
            }
            (_, _) => {
                let text = &self.pending[..at];
                let text = if self.exits.is_empty() { text } else { without_last_newlines(text) }.to_vec();
                self.emit(&text, piece);
                let Some(exit) = exit else {
                    self.pending.drain(..text.len());
                    self.searched -= text.len();
                    return false;
                };
                self.take_exit(exit, at);
            }
        }
        true
    }

    fn leave_start(&mut self) -> bool {
        let rest = self.pending.trim_ascii_start();
        let blank = self.pending.len() - rest.len();
        let bare_tools = self.layout.tools().filter(|(_, format)| format.placement == Placement::Bare);
        let is_bare_call = bare_tools.map_or(Some(false), |(toolbox, _)| toolbox.begins_bare_call(rest));
        match (self.exit_at(rest), is_bare_call) {
            (_, None) => return false,
            (Some(exit), _) if self.exits[exit].marker.len() > rest.len() => return false,
            (Some(exit), _) => self.take_exit(exit, blank),
            (None, Some(true)) => self.enter(Section::Call, blank),
            (None, Some(false)) => {
                self.section = Section::Answer;
                self.exits = self.layout.exits(Section::Answer);
            }
        }
        true
    }

    /// Leaves the section by a marker that begins at this index of the pending bytes.
    fn take_exit(&mut self, exit: usize, at: usize) {
        let Exit { marker, next, is_kept } = self.exits.swap_remove(exit);
        let consumed = if is_kept { Vec::new() } else { marker };
        self.enter(next, at + consumed.len());
        self.entrance = consumed;
    }

    /// Drops the bytes that led to a section.
    fn enter(&mut self, section: Section, consumed: usize) {
        self.pending.drain(..consumed);
        self.section = section;
        self.exits = self.layout.exits(section);
        self.entrance.clear();
        self.searched = 0;
        self.follows_markup = section != Section::Verbatim;
    }

    fn emit(&mut self, mut text: &[u8], piece: &mut Choice) {
        while self.follows_markup && text.first() == Some(&b'\n') {
            text = &text[1..];
        }
        let is_reasoning = matches!(self.section, Section::Prelude | Section::Reasoning);
        if let Some(first) = text.first().filter(|_| !is_reasoning) {
            // The words before a call and those after it would otherwise run together.
            if self.has_answer && self.follows_markup && self.calls > 0 && !first.is_ascii_whitespace() {
                piece.text.push('\n');
            }
            self.has_answer = true;
        }
        self.follows_markup &= text.is_empty();
        let field = if is_reasoning { &mut piece.reasoning } else { &mut piece.text };
        field.extend(text.split(|&byte| is_code(byte)).map(String::from_utf8_lossy));
    }

    /// The calls that a section's text begins with, and the text after them.
    fn read_calls<'a>(&self, body: &'a str) -> (Vec<Call>, &'a str) {
        self.layout.tools().map_or((Vec::new(), body), |(toolbox, format)| toolbox.read(format, body))
    }

    fn emit_calls(&mut self, calls: Vec<Call>, piece: &mut Choice) {
        for Call { name, arguments } in calls {
            if self.is_complete() {
                return;
            }
            let id = (0..CALL_ID_LENGTH).map(|_| char::from(self.call_ids.sample(Alphanumeric))).collect();
            piece.tool_calls.push(ToolCall { id, name, arguments });
            self.calls += 1;
        }
    }
}

fn without_last_newlines(text: &[u8]) -> &[u8] {
    &text[..text.iter().rposition(|&byte| byte != b'\n').map_or(0, |last| last + 1)]
}

#[cfg(test)]
mod tests;
