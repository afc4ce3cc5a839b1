//! The filters and tests of jinja2 that minijinja lacks, or has with other arguments or results.

use minijinja::{
    Environment, Error, State, Value, filters,
    value::{Kwargs, ValueKind},
};

use super::{
    arguments::{FilterArguments, bind, keywords, no_keywords},
    invalid,
    methods::{lines, pad, strip},
    printing::to_text,
};

pub fn install(environment: &mut Environment<'static>) {
    environment.add_filter("string", |value: &Value| to_text(value));
    environment.add_filter("trim", trim);
    environment.add_filter("replace", replace);
    environment.add_filter("truncate", truncate);
    environment.add_filter("center", |value: &Value, width: Option<usize>| {
        pad(&text_of(value), "center", width.unwrap_or(80), ' ')
    });
    environment.add_filter("indent", indent);
    environment.add_filter("join", join);
    environment.add_filter("int", int);
    environment.add_filter("float", |state: &State, value: &Value, arguments: FilterArguments| {
        let [fallback] = bind(arguments.0, ["default"])?;
        filters::float(state, value, fallback.0.or(Some(0.0.into())), no_keywords())
    });
    // minijinja takes these arguments only by name.
    environment.add_filter("sort", |state: &State, value: Value, arguments: FilterArguments| {
        filters::sort(state, value, keywords(arguments.0, ["reverse", "case_sensitive", "attribute"])?)
    });
    environment.add_filter("unique", |state: &State, value: Value, arguments: FilterArguments| {
        filters::unique(state, value, keywords(arguments.0, ["case_sensitive", "attribute"])?)
    });
    environment.add_filter("dictsort", |value: &Value, arguments: FilterArguments| {
        filters::dictsort(value, keywords(arguments.0, ["case_sensitive", "by", "reverse"])?)
    });
    for name in ["default", "d"] {
        environment.add_filter(name, default);
    }
    for name in ["escape", "e", "forceescape"] {
        environment.add_filter(name, escape);
    }
    // An undefined value acts as an empty collection.
    for name in ["length", "count"] {
        environment.add_filter(name, |value: &Value| filters::length(&or_empty(value)));
    }
    environment.add_filter("first", |value: &Value| filters::first(&or_empty(value)));
    environment.add_filter("last", |value: &Value| filters::last(or_empty(value)));
    environment.add_filter("items", |value: &Value| {
        if value.is_undefined() { Ok(or_empty(value)) } else { filters::items(value) }
    });

    // To Python, none is not iterable, and strings and mappings are sequences.
    for name in ["iterable", "sequence"] {
        environment.add_test(name, |value: &Value| {
            use ValueKind::{Iterable, Map, Seq, String, Undefined};
            matches!(value.kind(), String | Seq | Map | Iterable | Undefined)
        });
    }
    environment
        .add_test("number", |value: &Value| matches!(value.kind(), ValueKind::Number | ValueKind::Bool));
    environment.add_test("callable", |value: &Value| {
        let is_macro = value.get_attr("caller").is_ok_and(|caller| caller.kind() == ValueKind::Bool);
        is_macro || matches!(value.kind(), ValueKind::Plain | ValueKind::Undefined)
    });
}

fn text_of(value: &Value) -> String {
    to_text(value).to_string()
}

fn or_empty(value: &Value) -> Value {
    if value.is_undefined() { Vec::<Value>::new().into() } else { value.clone() }
}

fn trim(value: &Value, arguments: FilterArguments) -> Result<String, Error> {
    let [characters] = bind(arguments.0, ["chars"])?;
    Ok(strip(&text_of(value), "strip", characters.text()).into())
}

fn replace(state: &mut State, value: &Value, arguments: FilterArguments) -> Result<Value, Error> {
    let [old, new, count] = bind(arguments.0, ["old", "new", "count"])?;
    let [old, new] = [old, new].map(|text| to_text(&text.0.unwrap_or_default()));
    let count = count.value().cloned().unwrap_or(Value::from(-1));
    to_text(value).call_method(state, "replace", &[old, new, count])
}

fn default(value: &Value, arguments: FilterArguments) -> Result<Value, Error> {
    let [fallback, replaces_false] = bind(arguments.0, ["default_value", "boolean"])?;
    let is_kept = if replaces_false.is_true() { value.is_true() } else { !value.is_undefined() };
    Ok(if is_kept { value.clone() } else { fallback.0.unwrap_or_else(|| "".into()) })
}

fn indent(value: &Value, arguments: FilterArguments) -> Result<String, Error> {
    let [width, indents_first, indents_blank] = bind(arguments.0, ["width", "first", "blank"])?;
    let margin = match width.text() {
        Some(text) => text.to_owned(),
        None => pad("", "ljust", width.count().unwrap_or(4), ' ')?,
    };
    let text = text_of(value) + "\n";
    let indent_line = |(index, line): (usize, &str)| {
        let is_indented =
            if index == 0 { indents_first.is_true() } else { !line.is_empty() || indents_blank.is_true() };
        if is_indented { format!("{margin}{line}") } else { line.into() }
    };
    Ok(lines(&text, false).into_iter().enumerate().map(indent_line).collect::<Vec<_>>().join("\n"))
}

fn join(state: &mut State, value: &Value, arguments: FilterArguments) -> Result<Value, Error> {
    let [separator, attribute] = bind(arguments.0, ["d", "attribute"])?;
    let items = match attribute.0 {
        Some(path) => {
            state.apply_filter("map", &[value.clone(), Kwargs::from_iter([("attribute", path)]).into()])?
        }
        None => value.clone(),
    };
    let texts: Value = items.try_iter()?.map(|item| to_text(&item)).collect();
    to_text(&separator.0.unwrap_or_default()).call_method(state, "join", &[texts])
}

/// What is no number becomes 0, where minijinja fails.
fn int(state: &State, value: &Value, arguments: FilterArguments) -> Result<Value, Error> {
    let [fallback, base] = bind(arguments.0, ["default", "base"])?;
    let base = base.count().and_then(|base| u32::try_from(base).ok());
    filters::int(state, value, fallback.0.or(Some(0.into())), base, no_keywords())
}

fn truncate(text: &str, arguments: FilterArguments) -> Result<String, Error> {
    let [length, cuts_words, end, leeway] = bind(arguments.0, ["length", "killwords", "end", "leeway"])?;
    let length = length.count().unwrap_or(255);
    let end = end.text().unwrap_or("...");
    let leeway = leeway.count().unwrap_or(5);
    let room = length
        .checked_sub(end.chars().count())
        .ok_or_else(|| invalid("the length is less than the end's"))?;
    if text.chars().count() <= length.saturating_add(leeway) {
        return Ok(text.into());
    }
    let kept: String = text.chars().take(room).collect();
    let whole_words = kept.rsplit_once(' ').filter(|_| !cuts_words.is_true()).map(|(before, _)| before);
    Ok(format!("{}{end}", whole_words.unwrap_or(&kept)))
}

/// jinja2 leaves slashes alone, and numbers its quotes in decimal.
fn escape(value: &Value) -> String {
    let entities = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('"', "&#34;"), ('\'', "&#39;")];
    entities.into_iter().fold(text_of(value), |text, (character, entity)| text.replace(character, entity))
}
