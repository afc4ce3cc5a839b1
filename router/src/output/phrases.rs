//! Finding strings in text that is still growing.

use std::ops::Range;

use aho_corasick::AhoCorasick;

pub struct Phrases {
    automaton: AhoCorasick,
    sorted: Vec<String>,
    longest: usize,
}

impl Phrases {
    /// None if there is nothing to look for. No phrase may be empty.
    pub fn new(phrases: &[String]) -> Option<Self> {
        let longest = phrases.iter().map(String::len).max()?;
        let mut sorted = phrases.to_vec();
        sorted.sort();
        Some(Self {
            automaton: AhoCorasick::new(&sorted).expect("phrases are limited in size"),
            sorted,
            longest,
        })
    }

    /// The phrase that is completed first after the `searched` bytes; of several, the longest.
    pub fn find(&self, text: &[u8], searched: usize) -> Option<Range<usize>> {
        self.find_where(text, searched, |_| true)
    }

    /// The same, among the occurrences that count.
    pub fn find_where(
        &self,
        text: &[u8],
        searched: usize,
        counts: impl Fn(&Range<usize>) -> bool,
    ) -> Option<Range<usize>> {
        let new = self.automaton.find_overlapping_iter(text).filter(|found| found.end() > searched);
        new.map(|found| found.range()).filter(counts).min_by_key(|range| (range.end, range.start))
    }

    /// Where the longest ending of `text` begins that could still grow into a phrase.
    pub fn unsettled_from(&self, text: &[u8]) -> usize {
        let begins_a_phrase = |tail: &[u8]| {
            let next = self.sorted.partition_point(|phrase| phrase.as_bytes() <= tail);
            self.sorted.get(next).is_some_and(|phrase| phrase.as_bytes().starts_with(tail))
        };
        let mut starts = text.len().saturating_sub(self.longest)..text.len();
        starts.find(|&start| begins_a_phrase(&text[start..])).unwrap_or(text.len())
    }
}
