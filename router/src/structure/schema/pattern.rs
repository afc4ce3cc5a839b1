//! A schema's `pattern`, which is an ECMAScript regular expression, as the language of the strings that it is
//! found in.
//!
//! Anchors and look-aheads speak of what follows them. So a pattern is translated from its end to its start, and
//! each part is given the language of the rest. A look-ahead is then an intersection with that rest.

use std::{fmt::Write, sync::LazyLock};

use regex_syntax::{
    ParserBuilder,
    hir::{Class, ClassUnicode, ClassUnicodeRange, Hir, HirKind, Look},
};

use super::{
    UNENFORCEABLE,
    language::{Expression, Language},
    strings::{CHARACTER, spelled},
};

/// Each anchor and look-ahead makes a language deeper.
const MAX_ASSERTIONS: usize = 200;
/// A look-ahead multiplies the states of the pattern around it. Beyond this, masks would exceed their budget.
const MAX_UNROLLED_LENGTH: usize = 5000;
/// The `regex` crate has no look-ahead, so one is parsed as a group whose name begins with one of these.
const AHEAD: &str = "weft_ahead_";
const NOT_AHEAD: &str = "weft_not_ahead_";

static ANY_TEXT: LazyLock<Language> = LazyLock::new(|| Language::regex(format!("{CHARACTER}*")));
static SOME_TEXT: LazyLock<Language> = LazyLock::new(|| Language::regex(format!("{CHARACTER}+")));
static EMPTY_TEXT: LazyLock<Language> = LazyLock::new(|| Language::regex("(?:)"));
static NO_TEXT: LazyLock<Language> = LazyLock::new(|| Language::regex(NO_CHARACTER));
/// ECMAScript's `\s`.
const WHITE_SPACE: &str = r"\t-\r\p{Zs}\x{2028}\x{2029}\x{FEFF}";
const NO_CHARACTER: &str = "[a&&b]";

/// What the rest of the string must be. It differs by position only where the rest of the pattern has a `^`.
#[derive(Clone)]
struct Rest {
    /// If no character has come before.
    at_start: Language,
    later: Language,
}

/// An error completes a sentence that begins with the keyword's place.
pub fn language(pattern: &str) -> Result<Language, String> {
    let parsed = ParserBuilder::new().crlf(true).build().parse(&in_rust_syntax(pattern)?);
    let parsed = parsed.map_err(|error| {
        let cause = match error {
            regex_syntax::Error::Parse(error) => error.kind().to_string(),
            regex_syntax::Error::Translate(error) => error.kind().to_string(),
            other => other.to_string(),
        };
        format!("is not a regular expression that Weft can follow: {cause}")
    })?;
    if assertions(&parsed) > MAX_ASSERTIONS {
        return Err(format!("has more than {MAX_ASSERTIONS} anchors and look-aheads"));
    }
    if has_look_ahead(&parsed) && unrolled_length(&parsed) > MAX_UNROLLED_LENGTH {
        return Err(format!("has a look-ahead beside counts so high that it {UNENFORCEABLE}"));
    }
    let Rest { at_start, later } = translate(&parsed, Rest::anything())?;
    Ok(if at_start == later {
        sequence(&ANY_TEXT, &later)
    } else {
        union(&at_start, &sequence(&SOME_TEXT, &later))
    })
}

impl Rest {
    fn anything() -> Self {
        Self { at_start: ANY_TEXT.clone(), later: ANY_TEXT.clone() }
    }

    fn combine(&self, other: &Self, operation: impl Fn(&Language, &Language) -> Language) -> Self {
        let later = operation(&self.later, &other.later);
        let is_uniform = self.at_start == self.later && other.at_start == other.later;
        Self {
            at_start: if is_uniform { later.clone() } else { operation(&self.at_start, &other.at_start) },
            later,
        }
    }
}

/// What the string must be from this part of the pattern on.
fn translate(part: &Hir, rest: Rest) -> Result<Rest, String> {
    if assertions(part) == 0 {
        return Ok(consume(std::slice::from_ref(part), rest));
    }
    match part.kind() {
        HirKind::Look(Look::Start) => Ok(Rest { later: NO_TEXT.clone(), ..rest }),
        HirKind::Look(Look::End) => Ok(rest.combine(&rest, |rest, _| intersection(rest, &EMPTY_TEXT))),
        HirKind::Capture(group) => match look_ahead(part) {
            Some(true) => Ok(rest.combine(&translate(&group.sub, Rest::anything())?, intersection)),
            Some(false) => Ok(rest.combine(&translate(&group.sub, Rest::anything())?, Language::without)),
            None => translate(&group.sub, rest),
        },
        HirKind::Concat(parts) => {
            let mut runs = parts.chunk_by(|one, next| assertions(one) + assertions(next) == 0).rev();
            runs.try_fold(rest, |rest, run| match run {
                [only] => translate(only, rest),
                plain => Ok(consume(plain, rest)),
            })
        }
        HirKind::Alternation(branches) => {
            let (plain, others): (Vec<_>, Vec<_>) =
                branches.iter().partition(|branch| assertions(branch) == 0);
            let plain = (!plain.is_empty()).then(|| Hir::alternation(plain.into_iter().cloned().collect()));
            let none = Rest { at_start: NO_TEXT.clone(), later: NO_TEXT.clone() };
            let mut branches = plain.iter().chain(others);
            branches.try_fold(none, |all, branch| Ok(all.combine(&translate(branch, rest.clone())?, union)))
        }
        HirKind::Repetition(optional) if optional.max == Some(1) => {
            Ok(translate(&optional.sub, rest.clone())?.combine(&rest, union))
        }
        HirKind::Repetition(_) => Err(format!("repeats an anchor or a look-ahead, which {UNENFORCEABLE}")),
        _ => Err(format!("has a word or line boundary, which {UNENFORCEABLE}")),
    }
}

/// Puts parts that have no assertions before the rest.
fn consume(parts: &[Hir], rest: Rest) -> Rest {
    let text = Language::regex(parts.iter().map(as_json).collect::<String>());
    let later = sequence(&text, &rest.later);
    let may_be_empty = parts.iter().all(|part| part.properties().minimum_len() == Some(0));
    if !may_be_empty || rest.at_start == rest.later {
        return Rest { at_start: later.clone(), later };
    }
    Rest { at_start: union(&rest.at_start, &sequence(&text.and(&SOME_TEXT), &rest.later)), later }
}

// These three leave out what makes no difference, so that an ordinary anchored pattern stays one regex.

fn sequence(first: &Language, second: &Language) -> Language {
    if *second == *NO_TEXT { second.clone() } else { first.then(second) }
}

fn union(one: &Language, other: &Language) -> Language {
    let parts: Vec<_> = [one, other].into_iter().filter(|part| **part != *NO_TEXT).cloned().collect();
    if parts.is_empty() { one.clone() } else { Language::new(Expression::Union(parts)) }
}

fn intersection(one: &Language, other: &Language) -> Language {
    if *one == *ANY_TEXT { other.clone() } else { one.and(other) }
}

/// Whether a look-ahead must match or must fail. None if the part is no look-ahead.
fn look_ahead(part: &Hir) -> Option<bool> {
    let HirKind::Capture(group) = part.kind() else { return None };
    let name = group.name.as_deref()?;
    [(AHEAD, true), (NOT_AHEAD, false)]
        .into_iter()
        .find(|(start, _)| name.starts_with(start))
        .map(|found| found.1)
}

/// How many anchors and look-aheads a part has.
fn assertions(part: &Hir) -> usize {
    let is_assertion = matches!(part.kind(), HirKind::Look(_)) || look_ahead(part).is_some();
    usize::from(is_assertion) + part.kind().subs().iter().map(assertions).sum::<usize>()
}

fn has_look_ahead(part: &Hir) -> bool {
    look_ahead(part).is_some() || part.kind().subs().iter().any(has_look_ahead)
}

/// About how long a part would be with its counted repetitions written out.
fn unrolled_length(part: &Hir) -> usize {
    let inner = part.kind().subs().iter().map(unrolled_length).fold(0, usize::saturating_add).max(1);
    match part.kind() {
        HirKind::Repetition(counted) => {
            inner.saturating_mul(counted.max.unwrap_or(counted.min).max(1) as usize)
        }
        _ => inner,
    }
}

/// A regex for the JSON spelling of what a part without assertions matches.
fn as_json(part: &Hir) -> String {
    match part.kind() {
        HirKind::Literal(literal) => escaped(&spelled(&String::from_utf8_lossy(&literal.0))),
        HirKind::Class(Class::Unicode(class)) => class_as_json(class),
        HirKind::Class(Class::Bytes(class)) => {
            class_as_json(&class.to_unicode_class().unwrap_or_else(ClassUnicode::empty))
        }
        HirKind::Repetition(repetition) => {
            let max = repetition.max.map(|max| max.to_string()).unwrap_or_default();
            format!("(?:{}){{{},{max}}}", as_json(&repetition.sub), repetition.min)
        }
        HirKind::Capture(group) => as_json(&group.sub),
        HirKind::Concat(parts) => parts.iter().map(as_json).collect(),
        HirKind::Alternation(parts) => {
            format!("(?:{})", parts.iter().map(as_json).collect::<Vec<_>>().join("|"))
        }
        HirKind::Empty | HirKind::Look(_) => "(?:)".into(),
    }
}

fn class_as_json(class: &ClassUnicode) -> String {
    let needs_escape = [('\0', '\x1f'), ('"', '"'), ('\\', '\\')];
    let mut special =
        ClassUnicode::new(needs_escape.map(|(first, last)| ClassUnicodeRange::new(first, last)));
    let mut plain = class.clone();
    plain.difference(&special);
    special.intersect(class);

    let range = |range: &ClassUnicodeRange| {
        format!("{}-{}", escaped(&range.start().to_string()), escaped(&range.end().to_string()))
    };
    let ranges: String = plain.iter().map(range).collect();
    let mut regex = if ranges.is_empty() { NO_CHARACTER.into() } else { format!("[{ranges}]") };
    for character in special.iter().flat_map(|range| range.start()..=range.end()) {
        let _ = write!(regex, "|{}", escaped(&spelled(&character.to_string())));
    }
    format!("(?:{regex})")
}

fn escaped(text: &str) -> String {
    let escape = |character: char| match character {
        _ if character.is_ascii_alphanumeric() => character.to_string(),
        _ => format!("\\x{{{:x}}}", u32::from(character)),
    };
    text.chars().map(escape).collect()
}

/// Rewrites what ECMAScript and the `regex` crate read differently.
fn in_rust_syntax(pattern: &str) -> Result<String, String> {
    let mut rewritten = String::new();
    let mut rest = pattern;
    let mut is_in_class = false;
    let mut follows_shorthand = false;
    while let Some(first) = rest.chars().next() {
        let second = rest[first.len_utf8()..].chars().next();
        let begins = |text: &str| rest.starts_with(text);
        let is_shorthand = starts_with_shorthand(rest);
        // How many bytes are read, and what replaces them.
        let (length, replacement): (usize, Option<String>) = match (first, second, is_in_class) {
            ('\\', Some('d'), _) => (2, Some("[0-9]".into())),
            ('\\', Some('D'), _) => (2, Some("[^0-9]".into())),
            ('\\', Some('w'), _) => (2, Some("[0-9A-Za-z_]".into())),
            ('\\', Some('W'), _) => (2, Some("[^0-9A-Za-z_]".into())),
            ('\\', Some('s'), _) => (2, Some(format!("[{WHITE_SPACE}]"))),
            ('\\', Some('S'), _) => (2, Some(format!("[^{WHITE_SPACE}]"))),
            ('\\', Some('0'), _) => (2, Some("\\x00".into())),
            ('\\', Some('b'), true) => (2, Some("\\x08".into())),
            ('\\', Some('Z'), false) => (2, Some("\\z".into())),
            ('\\', Some('p' | 'P' | 'x' | 'u'), _) if rest[2..].starts_with('{') => {
                (rest.find('}').map_or(rest.len(), |end| end + 1), None)
            }
            ('\\', Some(other), _) if other.is_ascii_alphanumeric() => (2, None),
            ('\\', Some(other), _) => (1 + other.len_utf8(), Some(escaped(&other.to_string()))),

            ('[', Some(':'), true) if posix_class_length(rest).is_some() => {
                (posix_class_length(rest).unwrap_or(1), None)
            }
            ('[' | '&' | '~', _, true) => (1, Some(escaped(&first.to_string()))),
            ('-', _, true) if follows_shorthand || starts_with_shorthand(&rest[1..]) => {
                (1, Some("\\-".into()))
            }
            ('-', Some('-'), true) => (2, Some("-\\-".into())),
            (']', _, true) => {
                is_in_class = false;
                (1, None)
            }
            ('[', _, false) if begins("[]") => (2, Some(NO_CHARACTER.into())),
            ('[', _, false) if begins("[^]") => (3, Some("(?s:.)".into())),
            ('[', _, false) => {
                is_in_class = true;
                (1, None)
            }

            ('(', _, false) if begins("(?=") => (3, Some(format!("(?P<{AHEAD}{}>", rest.len()))),
            ('(', _, false) if begins("(?!") => (3, Some(format!("(?P<{NOT_AHEAD}{}>", rest.len()))),
            ('(', _, false) if begins("(?<=") || begins("(?<!") => {
                return Err(format!("has a look-behind, which {UNENFORCEABLE}"));
            }
            ('{', _, false) if !starts_with_count(rest) => (1, Some("\\{".into())),
            _ => (first.len_utf8(), None),
        };
        rewritten += replacement.as_deref().unwrap_or(&rest[..length]);
        rest = &rest[length..];
        follows_shorthand = is_shorthand;
    }
    Ok(rewritten)
}

/// Whether the text begins with a class such as `\d`, beside which a dash makes no range.
fn starts_with_shorthand(text: &str) -> bool {
    text.strip_prefix('\\').is_some_and(|rest| rest.starts_with(['d', 'D', 'w', 'W', 's', 'S']))
}

/// Whether the text begins like `{2}` or `{2,5}`. Any other brace stands for itself.
fn starts_with_count(text: &str) -> bool {
    let after_count =
        text[1..].trim_start_matches(|character: char| character.is_ascii_digit() || character == ',');
    text[1..].starts_with(|character: char| character.is_ascii_digit()) && after_count.starts_with('}')
}

/// The length of a leading class such as `[:alpha:]`.
fn posix_class_length(text: &str) -> Option<usize> {
    let after_name = text[2..].trim_start_matches(|character: char| character.is_ascii_lowercase());
    after_name.strip_prefix(":]").map(|after| text.len() - after.len())
}
