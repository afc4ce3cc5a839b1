//! Watching a reply for the caller's stop strings.
//!
//! They are matched on a text of their own, in which special tokens are spelled out. The parser's bytes have only
//! a code for a control token, and nothing for any other special one.

use std::ops::Range;

use super::Phrases;

/// The end of the reply so far, from where a stop string could still begin.
#[derive(Default)]
pub struct StopWatch {
    text: Vec<u8>,
    /// One for each byte of the text.
    origins: Vec<Origin>,
    /// No new match ends within so many bytes of the text.
    searched: usize,
}

struct Origin {
    /// What the byte stands for among the parser's bytes, counted from the start of the reply.
    place: Range<usize>,
    may_begin_match: bool,
    may_end_match: bool,
}

pub struct Stop {
    pub string: String,
    /// Among the parser's bytes, counted from the start of the reply.
    pub place: Range<usize>,
    /// Whether it spells a special token that those bytes lack.
    pub has_hidden_token: bool,
}

impl StopWatch {
    pub fn push_text(&mut self, bytes: &[u8], at: usize) {
        self.text.extend(bytes);
        let origin = |at| Origin { place: at..at + 1, may_begin_match: true, may_end_match: true };
        self.origins.extend((at..at + bytes.len()).map(origin));
    }

    /// A control token matches only as a whole, or a stop such as "end" would cut Harmony's markup.
    pub fn push_special(&mut self, spelling: &[u8], place: Range<usize>) {
        let is_control = !place.is_empty();
        self.text.extend(spelling);
        self.origins.extend((0..spelling.len()).map(|index| Origin {
            place: place.clone(),
            may_begin_match: !is_control || index == 0,
            may_end_match: !is_control || index + 1 == spelling.len(),
        }));
    }

    /// The stop string that the bytes since the last search complete first.
    pub fn search(&mut self, stops: &Phrases) -> Option<Stop> {
        let searched = std::mem::replace(&mut self.searched, self.text.len());
        let is_whole = |found: &Range<usize>| {
            self.origins[found.start].may_begin_match && self.origins[found.end - 1].may_end_match
        };
        let found = stops.find_where(&self.text, searched, is_whole)?;
        let origins = &self.origins[found.clone()];
        Some(Stop {
            string: String::from_utf8_lossy(&self.text[found]).into(),
            place: origins[0].place.start..origins[origins.len() - 1].place.end,
            has_hidden_token: origins.iter().any(|origin| origin.place.is_empty()),
        })
    }

    /// Forgets the text that no stop string can include any more, and returns where the rest begins.
    pub fn settle(&mut self, stops: &Phrases) -> Option<usize> {
        let settled = stops.unsettled_from(&self.text);
        self.text.drain(..settled);
        self.origins.drain(..settled);
        self.searched = self.searched.saturating_sub(settled);
        self.origins.first().map(|origin| origin.place.start)
    }
}
