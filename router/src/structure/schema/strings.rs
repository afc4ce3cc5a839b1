//! Sets of strings.
//!
//! Languages describe a string as JSON writes it, without its quotes. Each character has one spelling there, the
//! one that `serde_json` gives it. So two strings differ exactly if their spellings do, and an excluded key can't
//! come back as an escape.

use std::{
    collections::{HashMap, hash_map::Entry},
    hash::{Hash, Hasher},
    rc::Rc,
    sync::LazyLock,
};

use indexmap::IndexSet;
use llguidance::derivre::Regex;
use serde_json::Value;

use super::{
    Problem,
    case::Size,
    graph::Key,
    language::{Expression, Language},
    solver::Solver,
};

/// Any character, in its one spelling.
pub const CHARACTER: &str = r#"(?:[^"\\\x00-\x1F]|\\["\\bfnrt]|\\u00(?:0[0-7bef]|1[0-9a-f]))"#;
/// Any character in any spelling, for strings of which nothing but the length matters.
const CHARACTER_OR_ESCAPE: &str = concat!(
    r#"(?:[^"\\\x00-\x1F]|\\["\\\x2Fbfnrt]|\\u(?:[0-9a-cA-CefEF][0-9a-fA-F]{3}|[dD][0-7][0-9a-fA-F]{2}"#,
    r"|[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}))",
);
/// What it costs to build an automaton, in the solver's units.
const AUTOMATON_WORK: usize = 2000;

static QUOTE: LazyLock<Language> = LazyLock::new(|| Language::regex("\""));

/// Strings in the order in which the schema lists them.
#[derive(Clone, Eq)]
pub struct StringList(Rc<IndexSet<Key>>);

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum StringTest {
    Among(StringList),
    Matches(Language),
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Strings {
    Listed(StringList),
    /// Those for which each test has the outcome beside it.
    Tested(Vec<(StringTest, bool)>),
}

/// What has been found out about languages.
#[derive(Default)]
pub struct Automata {
    matchers: HashMap<Language, Regex>,
    has_strings: HashMap<(Strings, Size), bool>,
}

impl StringList {
    pub fn new(strings: impl IntoIterator<Item = Key>) -> Self {
        Self(Rc::new(strings.into_iter().collect()))
    }

    pub fn iter(&self) -> impl Iterator<Item = &Key> {
        self.0.iter()
    }
}

impl PartialEq for StringList {
    fn eq(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.0, &other.0) || self.iter().eq(other.iter())
    }
}

impl Hash for StringList {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.iter().for_each(|text| text.hash(hasher));
    }
}

impl StringTest {
    fn passes(&self, text: &str, solver: &mut Solver) -> Result<bool, Problem> {
        let language = match self {
            Self::Among(list) => return Ok(list.0.contains(text)),
            Self::Matches(language) => language,
        };
        let is_new = !solver.automata.matchers.contains_key(language);
        solver.charge(text.len() / 8 + if is_new { AUTOMATON_WORK } else { 0 })?;
        let matcher = match solver.automata.matchers.entry(language.clone()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(slot) => {
                slot.insert(language.automaton().map_err(|_| "has a pattern that is too complex")?)
            }
        };
        Ok(matcher.is_match(&spelled(text)))
    }

    /// The strings that pass, with their quotes. None if there are none.
    fn quoted(&self) -> Option<Language> {
        match self {
            Self::Among(list) if list.0.is_empty() => None,
            Self::Among(list) => {
                Some(Language::new(Expression::Literals(list.iter().map(|text| quoted(text)).collect())))
            }
            Self::Matches(language) => Some(QUOTE.then(language).then(&QUOTE)),
        }
    }
}

impl Strings {
    pub fn all() -> Self {
        Self::Tested(Vec::new())
    }

    pub fn only(text: &Key) -> Self {
        Self::Listed(StringList::new([text.clone()]))
    }

    pub fn weight(&self) -> usize {
        if let Self::Tested(tests) = self { tests.len() } else { 0 }
    }

    /// Keeps the strings for which the test has this outcome. False if evidently none is left.
    pub fn assume(&mut self, test: &StringTest, outcome: bool, solver: &mut Solver) -> Result<bool, Problem> {
        let (list, tests) = match (&mut *self, test) {
            (Self::Listed(list), _) => (list.clone(), vec![(test.clone(), outcome)]),
            (Self::Tested(tests), StringTest::Among(list)) if outcome => {
                (list.clone(), std::mem::take(tests))
            }
            (Self::Tested(tests), _) => {
                solver.charge(tests.len())?;
                if let Some((_, known)) = tests.iter().find(|(earlier, _)| earlier == test) {
                    return Ok(*known == outcome);
                }
                tests.push((test.clone(), outcome));
                return Ok(true);
            }
        };
        solver.charge(list.0.len() * tests.len().max(1))?;
        let mut kept = Vec::new();
        'strings: for text in list.iter() {
            for (test, outcome) in &tests {
                if test.passes(text, solver)? != *outcome {
                    continue 'strings;
                }
            }
            kept.push(text.clone());
        }
        let has_strings = !kept.is_empty();
        *self = Self::Listed(if kept.len() == list.0.len() { list } else { StringList::new(kept) });
        Ok(has_strings)
    }

    /// Drops the listed strings of another length. False if the set is empty.
    pub fn settle(&mut self, length: Size, solver: &mut Solver) -> Result<bool, Problem> {
        let is_bounded = length != Size::default();
        match &*self {
            Self::Listed(list) if is_bounded => {
                solver.charge(list.0.len())?;
                let kept = StringList::new(
                    list.iter().filter(|text| length.contains(text.chars().count())).cloned(),
                );
                let has_strings = !kept.0.is_empty();
                *self = Self::Listed(kept);
                Ok(has_strings)
            }
            Self::Listed(_) => Ok(true),
            // A finite list can't exclude all strings of a length that allows infinitely many.
            Self::Tested(tests)
                if tests.is_empty() || (length.max.is_none() && self.only_excludes_lists()) =>
            {
                Ok(true)
            }
            Self::Tested(_) => {
                let key = (self.clone(), length);
                if let Some(&known) = solver.automata.has_strings.get(&key) {
                    return Ok(known);
                }
                solver.charge(AUTOMATON_WORK)?;
                // A language that is too hard to decide is left to the worker, which has a larger budget.
                let automaton = self.language(length).automaton();
                let has_strings = !automaton.is_ok_and(|mut automaton| automaton.always_empty());
                solver.automata.has_strings.insert(key, has_strings);
                Ok(has_strings)
            }
        }
    }

    fn only_excludes_lists(&self) -> bool {
        matches!(self, Self::Tested(tests) if tests.iter().all(|(test, _)| matches!(test, StringTest::Among(_))))
    }

    /// The strings as JSON, with their quotes. The set must be settled.
    ///
    /// Every operand has quotes of its own. llguidance skips most of the vocabulary for a terminal of that shape.
    pub fn language(&self, length: Size) -> Language {
        let tests = match self {
            Self::Listed(list) => {
                return StringTest::Among(list.clone()).quoted().expect("a settled list is not empty");
            }
            Self::Tested(tests) => tests,
        };
        let with_outcome = |wanted: bool| -> Vec<_> {
            let tests = tests.iter().filter(|(_, outcome)| *outcome == wanted);
            tests.filter_map(|(test, _)| test.quoted()).collect()
        };
        let mut required = with_outcome(true);
        let excluded = with_outcome(false);
        if required.is_empty() || length != Size::default() {
            let is_free = required.is_empty() && excluded.is_empty();
            let character = if is_free { CHARACTER_OR_ESCAPE } else { CHARACTER };
            let max = length.max.map(|max| max.to_string()).unwrap_or_default();
            required.push(Language::regex(format!("\"{character}{{{},{max}}}\"", length.min)));
        }
        let language = Language::new(Expression::Intersection(required));
        if excluded.is_empty() {
            language
        } else {
            language.without(&Language::new(Expression::Union(excluded)))
        }
    }
}

/// A string as JSON.
pub fn quoted(text: &str) -> String {
    Value::from(text).to_string()
}

/// A string as JSON, without its quotes.
pub fn spelled(text: &str) -> String {
    let quoted = quoted(text);
    quoted[1..quoted.len() - 1].into()
}
