//! The methods of Python's strings, lists and dicts that `minijinja_contrib` lacks, or has with fewer arguments.
//!
//! None changes its object: `transformers` renders in a sandbox that forbids that.

use minijinja::{
    Error, State, Value,
    value::{Tuple, ValueKind, from_args},
};

use super::{arguments::bind, invalid};

/// Bounds padding, whose width may come from a request.
const MAX_WIDTH: usize = 1 << 20;

pub fn call(state: &mut State, value: &Value, method: &str, args: &[Value]) -> Result<Value, Error> {
    let own = match (value.as_str(), value.kind(), method) {
        (Some(text), ..) => of_string(text, method, args)?,
        (_, ValueKind::Seq | ValueKind::Iterable | ValueKind::Map, "copy") => Some(value.clone()),
        (_, ValueKind::Seq | ValueKind::Iterable, "index") => {
            let (wanted,): (&Value,) = from_args(args)?;
            let position = value.try_iter()?.position(|item| item == *wanted);
            Some(position.ok_or_else(|| invalid(format!("{wanted} is not in the list")))?.into())
        }
        // A list that `+` has made is lazy, and so no sequence to minijinja.
        (_, ValueKind::Iterable, "count") => {
            Some(value.try_iter()?.collect::<Value>().call_method(state, method, args)?)
        }
        (_, ValueKind::Plain, "fromkeys") => {
            let (keys, filler): (&Value, Option<Value>) = from_args(args)?;
            let filler = filler.unwrap_or(Value::from(()));
            Some(Value::from_pairs(keys.try_iter()?.map(|key| (key, filler.clone()))))
        }
        _ => None,
    };
    own.map_or_else(|| minijinja_contrib::pycompat::unknown_method_callback(state, value, method, args), Ok)
}

fn of_string(text: &str, method: &str, args: &[Value]) -> Result<Option<Value>, Error> {
    Ok(Some(match method {
        "strip" | "lstrip" | "rstrip" => {
            let (characters,): (Option<&str>,) = from_args(args)?;
            strip(text, method, characters).into()
        }
        "removeprefix" => text.strip_prefix(from_args::<(&str,)>(args)?.0).unwrap_or(text).into(),
        "removesuffix" => text.strip_suffix(from_args::<(&str,)>(args)?.0).unwrap_or(text).into(),
        "split" | "rsplit" => split(text, method == "rsplit", args)?,
        "splitlines" => {
            let [keeps_ends] = bind(args.to_vec(), ["keepends"])?;
            lines(text, keeps_ends.is_true()).into_iter().map(Value::from).collect()
        }
        "partition" | "rpartition" => {
            let (separator,): (&str,) = from_args(args)?;
            let found =
                if method == "partition" { text.split_once(separator) } else { text.rsplit_once(separator) };
            let parts = match found {
                Some((before, after)) => [before, separator, after],
                None if method == "partition" => [text, "", ""],
                None => ["", "", text],
            };
            Tuple::from(parts.map(Value::from)).into()
        }
        "find" | "rfind" | "index" | "rindex" | "count" | "startswith" | "endswith" => {
            search(text, method, args)?
        }
        "ljust" | "rjust" | "center" | "zfill" => {
            let (width, filler): (usize, Option<char>) = from_args(args)?;
            pad(text, method, width, filler.unwrap_or(' '))?.into()
        }
        "title" => title(text).into(),
        "istitle" => (text.chars().any(is_cased) && title(text) == text).into(),
        "casefold" => text.to_uppercase().to_lowercase().into(),
        "swapcase" => {
            let swap = |c: char| {
                if c.is_uppercase() { c.to_lowercase().to_string() } else { c.to_uppercase().to_string() }
            };
            text.chars().map(swap).collect::<String>().into()
        }
        "isdecimal" => (!text.is_empty() && text.chars().all(|c| c.is_ascii_digit())).into(),
        "isidentifier" => {
            let begins_well = text.starts_with(|c: char| c.is_alphabetic() || c == '_');
            (begins_well && text.chars().all(|c| c.is_alphanumeric() || c == '_')).into()
        }
        _ => return Ok(None),
    }))
}

/// Python also counts the four ASCII separators as whitespace.
fn is_space(character: char) -> bool {
    character.is_whitespace() || ('\x1c'..='\x1f').contains(&character)
}

fn is_cased(character: char) -> bool {
    character.is_lowercase() || character.is_uppercase()
}

pub fn strip<'a>(text: &'a str, method: &str, characters: Option<&str>) -> &'a str {
    let is_stripped = |character| characters.map_or(is_space(character), |listed| listed.contains(character));
    match method {
        "lstrip" => text.trim_start_matches(is_stripped),
        "rstrip" => text.trim_end_matches(is_stripped),
        _ => text.trim_matches(is_stripped),
    }
}

fn split(text: &str, is_from_right: bool, args: &[Value]) -> Result<Value, Error> {
    let [separator, most] = bind(args.to_vec(), ["sep", "maxsplit"])?;
    let count = most.count().map_or(usize::MAX, |most| most.saturating_add(1));
    let mut parts: Vec<_> = match separator.text() {
        Some("") => return Err(invalid("the separator is empty")),
        Some(separator) if is_from_right => text.rsplitn(count, separator).collect(),
        Some(separator) => text.splitn(count, separator).collect(),
        None => words(text, is_from_right, count),
    };
    if is_from_right {
        parts.reverse();
    }
    Ok(parts.into_iter().map(Value::from).collect())
}

/// At most `count` parts between runs of whitespace, in the order in which they are cut off.
fn words(mut rest: &str, is_from_right: bool, count: usize) -> Vec<&str> {
    let mut words = Vec::new();
    loop {
        rest = strip(rest, if is_from_right { "rstrip" } else { "lstrip" }, None);
        let cut = if is_from_right {
            rest.rsplit_once(is_space).map(|(before, word)| (word, before))
        } else {
            rest.split_once(is_space)
        };
        let Some((word, remainder)) = cut.filter(|_| words.len() + 1 < count) else {
            words.extend((!rest.is_empty()).then_some(rest));
            return words;
        };
        words.push(word);
        rest = remainder;
    }
}

pub fn lines(mut rest: &str, keeps_ends: bool) -> Vec<&str> {
    let is_break = |c| matches!(c, '\n'..='\r' | '\x1c'..='\x1e' | '\u{85}' | '\u{2028}' | '\u{2029}');
    let mut lines = Vec::new();
    while !rest.is_empty() {
        let end = rest.find(is_break).unwrap_or(rest.len());
        let next = if rest[end..].starts_with("\r\n") { end + 2 } else { rest.ceil_char_boundary(end + 1) };
        lines.push(&rest[..if keeps_ends { next } else { end }]);
        rest = &rest[next..];
    }
    lines
}

/// The methods that look for a text between an optional start and end, which count characters.
fn search(text: &str, method: &str, args: &[Value]) -> Result<Value, Error> {
    let (wanted, start, end): (&Value, Option<i64>, Option<i64>) = from_args(args)?;
    let offset = |index: i64| match usize::try_from(index) {
        Ok(index) => text.char_indices().nth(index).map_or(text.len(), |(offset, _)| offset),
        Err(_) => {
            text.char_indices().nth_back(index.unsigned_abs() as usize - 1).map_or(0, |(offset, _)| offset)
        }
    };
    let start = start.map_or(0, offset);
    let window = text.get(start..end.map_or(text.len(), offset)).unwrap_or_default();
    let not_text = || invalid(format!("{method} needs a string, not {}", wanted.kind()));

    if matches!(method, "startswith" | "endswith") {
        let choices =
            if wanted.kind() == ValueKind::Seq { wanted.try_iter()?.collect() } else { vec![wanted.clone()] };
        let mut fits = false;
        for choice in &choices {
            let choice = choice.as_str().ok_or_else(not_text)?;
            fits |=
                if method == "startswith" { window.starts_with(choice) } else { window.ends_with(choice) };
        }
        return Ok(fits.into());
    }
    let wanted = wanted.as_str().ok_or_else(not_text)?;
    if method == "count" {
        return Ok(window.matches(wanted).count().into());
    }
    match if method.starts_with('r') { window.rfind(wanted) } else { window.find(wanted) } {
        Some(found) => Ok(text[..start + found].chars().count().into()),
        None if method.ends_with("find") => Ok(Value::from(-1)),
        None => Err(invalid("the substring is not found")),
    }
}

pub fn pad(text: &str, method: &str, width: usize, filler: char) -> Result<String, Error> {
    if width > MAX_WIDTH {
        return Err(invalid(format!("a width of {width} is more than the limit of {MAX_WIDTH}")));
    }
    let missing = width.saturating_sub(text.chars().count());
    let left = match method {
        "zfill" => {
            let (sign, digits) = text.split_at(usize::from(text.starts_with(['+', '-'])));
            return Ok(format!("{sign}{}{digits}", "0".repeat(missing)));
        }
        "ljust" => 0,
        "rjust" => missing,
        // An odd character goes to the left if the width is odd too.
        _ => missing / 2 + (missing & width & 1),
    };
    let filling = |count| filler.to_string().repeat(count);
    Ok(filling(left) + text + &filling(missing - left))
}

/// Unlike the filter of that name, the method begins a word after any character that has no case.
fn title(text: &str) -> String {
    let mut titled = String::new();
    let mut is_in_word = false;
    for character in text.chars() {
        if is_in_word {
            titled.extend(character.to_lowercase());
        } else {
            titled.extend(character.to_uppercase());
        }
        is_in_word = is_cased(character);
    }
    titled
}
