//! The values of `format`, as patterns.

use std::{collections::HashMap, sync::LazyLock};

use parking_lot::Mutex;

use super::{UNENFORCEABLE, language::Language, pattern};

const OCTET: &str = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])";
/// Leap seconds are left out, since they are valid only at certain moments and few parsers take them.
const TIME: &str =
    r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]+)?([zZ]|[+-]([01][0-9]|2[0-3]):[0-5][0-9])";
const POINTER: &str = "(/([^~/]|~[01])*)*";
/// What an IRI may have beyond a URI's characters.
const INTERNATIONAL: &str =
    r"\x{A0}-\x{D7FF}\x{F900}-\x{FDCF}\x{FDF0}-\x{FFEF}\x{10000}-\x{1FFFD}\x{20000}-\x{2FFFD}";

/// The strings of a format. None if JSON Schema gives the name no meaning.
pub fn language(name: &str) -> Result<Option<Language>, String> {
    static KNOWN: LazyLock<Mutex<HashMap<String, Language>>> = LazyLock::new(Mutex::default);
    if let Some(known) = KNOWN.lock().get(name) {
        return Ok(Some(known.clone()));
    }
    let source = match name {
        "date" => date(),
        "time" => TIME.into(),
        "date-time" => format!("{}[tT]{TIME}", date()),
        "duration" => duration(),
        "email" => email(""),
        "idn-email" => email(INTERNATIONAL),
        // Every international host name has a spelling in ASCII.
        "hostname" | "idn-hostname" => format!("(?=.{{1,253}}$){}", domain("")),
        "ipv4" => ipv4(),
        "ipv6" => ipv6(),
        "uuid" => "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}".into(),
        "uuid4" => "[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}".into(),
        "uri" | "url" => uri("", false),
        "uri-reference" => uri("", true),
        "iri" => uri(INTERNATIONAL, false),
        "iri-reference" => uri(INTERNATIONAL, true),
        "json-pointer" => POINTER.into(),
        "relative-json-pointer" => format!("(0|[1-9][0-9]*)(#|{POINTER})"),
        "regex" | "uri-template" => return Err(format!("is {name}, which {UNENFORCEABLE}")),
        _ => return Ok(None),
    };
    let language = pattern::language(&format!("^({source})$"))?;
    KNOWN.lock().insert(name.into(), language.clone());
    Ok(Some(language))
}

/// A day that exists, from the year 1 on.
fn date() -> String {
    let year = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])";
    let day = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)";
    let multiple_of_four = "(0[48]|[2468][048]|[13579][26])";
    format!("({year}-{day}|([0-9]{{2}}{multiple_of_four}|{multiple_of_four}00)-02-29)")
}

/// As in appendix A of RFC 3339, where no unit between the first and the last may be skipped.
fn duration() -> String {
    let units = |[large, middle, small]: [char; 3]| {
        let from_middle = format!("[0-9]+{middle}([0-9]+{small})?");
        format!("([0-9]+{large}({from_middle})?|{from_middle}|[0-9]+{small})")
    };
    let time = format!("T{}", units(['H', 'M', 'S']));
    format!("P({}({time})?|{time}|[0-9]+W)", units(['Y', 'M', 'D']))
}

fn domain(international: &str) -> String {
    let letter = format!("a-zA-Z0-9{international}");
    let label = format!("[{letter}]([{letter}-]{{0,61}}[{letter}])?");
    format!(r"{label}(\.{label})*")
}

/// An address without quotes or comments, of at most 64 characters before the `@`.
fn email(international: &str) -> String {
    let atom = format!("[a-zA-Z0-9!#$%&'*+/=?^_`{{|}}~{international}-]+");
    format!(r"(?=[^@]{{1,64}}@){atom}(\.{atom})*@({}|\[{}\])", domain(international), ipv4())
}

fn ipv4() -> String {
    format!(r"({OCTET}\.){{3}}{OCTET}")
}

/// Eight groups, or fewer around a `::`. The last two may be written as an IPv4 address.
fn ipv6() -> String {
    let group = "[0-9a-fA-F]{1,4}";
    let last_two = format!("({group}:{group}|{})", ipv4());
    let mut forms = vec![format!("({group}:){{6}}{last_two}")];
    for after in 0..=7 {
        let head =
            if after == 7 { String::new() } else { format!("(({group}:){{0,{}}}{group})?", 6 - after) };
        let tail = match after {
            0 => String::new(),
            1 => group.into(),
            _ => format!("({group}:){{{}}}{last_two}", after - 2),
        };
        forms.push(format!("{head}::{tail}"));
    }
    format!("({})", forms.join("|"))
}

/// As in RFC 3986 and, with international characters, RFC 3987.
fn uri(international: &str, may_be_relative: bool) -> String {
    let plain_or =
        |more: &str| format!("([a-zA-Z0-9._~!$&'()*+,;={more}{international}-]|%[0-9a-fA-F]{{2}})");
    let authority = format!(r"//({}*@)?(\[{}\]|{}*)(:[0-9]*)?", plain_or(":"), ipv6(), plain_or(""));
    let segments = format!("(/{}*)*", plain_or(":@"));
    let first_segment = format!("{}+", plain_or(":@"));
    let rooted = format!("{authority}{segments}|/({first_segment}{segments})?");
    let absolute = format!("[a-zA-Z][a-zA-Z0-9+.-]*:({rooted}|{first_segment}{segments})?");
    // A colon in a relative path's first segment would make that a scheme.
    let relative =
        if may_be_relative { format!("|({rooted}|{}+{segments})?", plain_or("@")) } else { String::new() };
    let suffix = plain_or(":@/?");
    format!(r"({absolute}{relative})(\?{suffix}*)?(#{suffix}*)?")
}
