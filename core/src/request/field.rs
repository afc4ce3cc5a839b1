//! Errors that name a request's field, and the checks that raise them.

use std::{
    fmt::Debug,
    ops::{Bound, RangeBounds},
};

use tonic::metadata::MetadataValue;

use crate::TokenId;

const MAX_STRINGS: usize = 64;
const MAX_STRING_BYTES: usize = 256;

/// A field whose value can't be accepted.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{field} {problem}")]
pub struct FieldError {
    pub field: String,
    /// Completes a sentence that begins with the field's name.
    pub problem: String,
}

impl FieldError {
    /// The gRPC metadata key that carries the field's name.
    pub const METADATA_KEY: &str = "x-weft-field-bin";

    pub fn new(field: impl Into<String>, problem: impl Into<String>) -> Self {
        Self { field: field.into(), problem: problem.into() }
    }

    pub fn prompt_too_long(tokens: impl std::fmt::Display, context_length: usize) -> Self {
        let problem = format!(
            "has {tokens} tokens, which leaves no room for a reply in the maximum context length of \
             {context_length} tokens"
        );
        Self::new("prompt", problem)
    }
}

impl From<FieldError> for tonic::Status {
    fn from(error: FieldError) -> Self {
        let mut status = Self::invalid_argument(error.to_string());
        let field = MetadataValue::from_bytes(error.field.as_bytes());
        status.metadata_mut().insert_bin(FieldError::METADATA_KEY, field);
        status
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
