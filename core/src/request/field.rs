//! Errors that name a request's field, and the checks that raise them.

use std::{
    fmt::{self, Debug, Display},
    ops::{Bound, RangeBounds},
};

use tonic::{Status, metadata::MetadataValue};

use crate::TokenId;

const MAX_STRINGS: usize = 64;
const MAX_STRING_BYTES: usize = 256;

/// A field whose value can't be accepted.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub struct FieldError {
    pub field: String,
    /// Completes a sentence that begins with the field's name. With a code, it is a whole message.
    pub problem: String,
    /// OpenAI's name for a cause that programs act on. Those also look for OpenAI's wording.
    pub code: Option<&'static str>,
}

impl FieldError {
    /// The gRPC metadata keys that carry the field's name and the code.
    pub const FIELD_KEY: &str = "x-weft-field-bin";
    pub const CODE_KEY: &str = "x-weft-error-code";

    pub fn new(field: impl Into<String>, problem: impl Into<String>) -> Self {
        Self { field: field.into(), problem: problem.into(), code: None }
    }

    /// Clients recognise this error by its words: LiteLLM by the first, and LangChain by "prompt is too long".
    pub fn prompt_too_long(tokens: impl Display, context_length: usize) -> Self {
        let problem = format!(
            "This model's maximum context length is {context_length} tokens. However, your messages resulted in \
             {tokens} tokens, so the prompt is too long to leave room for a reply. Please reduce the length of \
             the messages."
        );
        Self { code: Some("context_length_exceeded"), ..Self::new("prompt", problem) }
    }

    /// The field that a refusal names.
    pub fn field_of(status: &Status) -> Option<String> {
        let field = status.metadata().get_bin(Self::FIELD_KEY)?.to_bytes().ok()?;
        Some(String::from_utf8_lossy(&field).into())
    }

    pub fn code_of(status: &Status) -> Option<&str> {
        status.metadata().get(Self::CODE_KEY)?.to_str().ok()
    }

    /// The same refusal of this field, without any other metadata.
    pub fn restated(status: &Status, field: Option<&str>) -> Status {
        described(Status::new(status.code(), status.message()), field, Self::code_of(status))
    }
}

fn described(mut status: Status, field: Option<&str>, code: Option<&str>) -> Status {
    if let Some(field) = field {
        status.metadata_mut().insert_bin(FieldError::FIELD_KEY, MetadataValue::from_bytes(field.as_bytes()));
    }
    if let Some(code) = code.and_then(|code| code.parse().ok()) {
        status.metadata_mut().insert(FieldError::CODE_KEY, code);
    }
    status
}

impl Display for FieldError {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self.code {
            Some(_) => formatter.write_str(&self.problem),
            None => write!(formatter, "{} {}", self.field, self.problem),
        }
    }
}

impl From<FieldError> for Status {
    fn from(error: FieldError) -> Self {
        described(Self::invalid_argument(error.to_string()), Some(&error.field), error.code)
    }
}

pub fn in_range<T>(field: &str, value: T, range: impl RangeBounds<T>) -> Result<T, FieldError>
where
    T: PartialOrd + Debug,
{
    if range.contains(&value) {
        return Ok(value);
    }
    let describe = |bound, inclusive, exclusive| match bound {
        Bound::Included(limit) => Some(format!("{inclusive} {limit:?}")),
        Bound::Excluded(limit) => Some(format!("{exclusive} {limit:?}")),
        Bound::Unbounded => None,
    };
    let limits =
        [describe(range.start_bound(), "at least", "above"), describe(range.end_bound(), "at most", "below")];
    let limits = limits.into_iter().flatten().collect::<Vec<_>>().join(" and ");
    Err(FieldError::new(field, format!("must be {limits}, not {value:?}")))
}

/// Checks an optional number, and narrows it to f32 without letting it become zero or infinite.
pub fn number(
    field: &str,
    value: Option<f64>,
    range: impl RangeBounds<f64>,
) -> Result<Option<f32>, FieldError> {
    let Some(value) = value else { return Ok(None) };
    if !value.is_finite() {
        return Err(FieldError::new(field, format!("must be finite, not {value}")));
    }
    let value = in_range(field, value, range)?;
    Ok(Some(if value == 0.0 { 0.0 } else { value.abs().clamp(1e-30, 1e30).copysign(value) as f32 }))
}

pub fn check_count(field: &str, count: usize, limit: usize) -> Result<(), FieldError> {
    if count > limit {
        return Err(FieldError::new(field, format!("has {count} entries, and the limit is {limit}")));
    }
    Ok(())
}

pub fn check_tokens<'a>(
    field: &str,
    tokens: impl IntoIterator<Item = &'a TokenId>,
    vocab_size: usize,
) -> Result<(), FieldError> {
    match tokens.into_iter().find(|&&token| token as usize >= vocab_size) {
        Some(token) => Err(FieldError::new(
            field,
            format!("has token id {token}, outside the vocabulary of {vocab_size}"),
        )),
        None => Ok(()),
    }
}

/// Checks a list of strings that are searched for in generated text.
pub fn check_strings(field: &str, strings: &[String]) -> Result<(), FieldError> {
    check_count(field, strings.len(), MAX_STRINGS)?;
    match strings.iter().map(String::len).find(|length| !(1..=MAX_STRING_BYTES).contains(length)) {
        Some(length) => Err(FieldError::new(
            field,
            format!("has a string of {length} bytes, and each must have 1 to {MAX_STRING_BYTES}"),
        )),
        None => Ok(()),
    }
}

/// Checks an operator's list of phrases that replies must not contain.
pub fn check_blocked_phrases(phrases: &[String]) -> Result<(), FieldError> {
    const MAX_PHRASE_BYTES: usize = 1024;
    /// They are part of a model's record, and etcd takes 1.5 MiB for one.
    const MAX_TOTAL_BYTES: usize = 512 << 10;
    let lengths = || phrases.iter().map(String::len);
    if lengths().any(|length| !(1..=MAX_PHRASE_BYTES).contains(&length))
        || lengths().sum::<usize>() > MAX_TOTAL_BYTES
    {
        let problem =
            format!("must each have 1 to {MAX_PHRASE_BYTES} bytes, and at most {MAX_TOTAL_BYTES} together");
        return Err(FieldError::new("blocked_phrases", problem));
    }
    Ok(())
}
