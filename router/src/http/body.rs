//! Reading a flat JSON body into several structs, so that no field is dropped unnoticed.
//!
//! `#[serde(flatten)]` can neither refuse unknown fields nor say which field had the wrong type.

use axum::{
    body::Bytes,
    extract::{FromRequest, Request},
    http::{StatusCode, header::CONTENT_ENCODING},
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Map, Value};
use weft_core::{net::MAX_MESSAGE_BYTES, request::FieldError};

use super::ApiError;
use crate::request::sized_work;

/// How other servers' fields begin, and what does their work here.
const RENAMED: [(&str, &str); 1] = [("guided_", "structured_outputs")];
/// The fields whose numbers may reach a prompt or a reply, and so keep their spelling.
const CALLERS_OWN_JSON: [&str; 6] =
    ["messages", "tools", "chat_template_kwargs", "response_format", "structured_outputs", "questions"];
/// A name that is less alike than this is no typing mistake, and suggesting it would mislead.
const LEAST_LIKENESS: f64 = 0.75;

/// The fields that no struct has taken yet.
pub struct Body {
    fields: Map<String, Value>,
    known: Vec<String>,
}

/// The input of an endpoint.
pub trait FromBody: Sized + Send + 'static {
    fn from_body(body: &mut Body) -> Result<Self, FieldError>;
}

/// Extracts an endpoint's input from a request.
pub struct Strict<T>(pub T);

impl<T: FromBody, S: Sync + Send> FromRequest<S> for Strict<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, state: &S) -> Result<Self, ApiError> {
        if let Some(encoding) = request.headers().get(CONTENT_ENCODING).filter(|&name| name != "identity") {
            let problem = format!(
                "the body has Content-Encoding {:.40}; send it uncompressed",
                format!("{encoding:?}")
            );
            return Err(ApiError::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, problem));
        }
        let bytes =
            Bytes::from_request(request, state).await.map_err(|rejection| match rejection.status() {
                status @ StatusCode::PAYLOAD_TOO_LARGE => ApiError::new(
                    status,
                    format!("the body is over the limit of {} MiB", MAX_MESSAGE_BYTES >> 20),
                ),
                status => ApiError::new(status, rejection.body_text()),
            })?;
        sized_work(bytes.len(), move || parse(&bytes)).await?.map(Self)
    }
}

fn parse<T: FromBody>(bytes: &[u8]) -> Result<T, ApiError> {
    let refuse = |problem: &str| ApiError::new(StatusCode::BAD_REQUEST, format!("the body is {problem}"));
    // UTF-16 without a byte-order mark is valid UTF-8, but JSON never has its zero bytes.
    let text = str::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    let text =
        text.ok_or_else(|| refuse("not UTF-8 text; encode it as UTF-8"))?.trim_start_matches('\u{feff}');
    let json = serde_json::from_str(text).map_err(|error| refuse(&format!("not valid JSON: {error}")))?;
    let Value::Object(mut fields) = json else { return Err(refuse("not a JSON object")) };
    fields.retain(|_, value| !value.is_null());
    let settings = fields.iter_mut().filter(|(name, _)| !CALLERS_OWN_JSON.contains(&name.as_str()));
    settings.for_each(|(_, value)| make_whole_numbers_integers(value));
    let mut body = Body { fields, known: Vec::new() };
    let input = T::from_body(&mut body)?;
    match body.fields.keys().next() {
        Some(unknown) => Err(body.refuse_unknown(unknown).into()),
        None => Ok(input),
    }
}

/// JSON has one kind of number, and many languages write 40 as 40.0.
fn make_whole_numbers_integers(value: &mut Value) {
    const LARGEST_EXACT_INTEGER: f64 = (1u64 << 53) as f64;
    match value {
        Value::Array(items) => items.iter_mut().for_each(make_whole_numbers_integers),
        Value::Object(members) => members.values_mut().for_each(make_whole_numbers_integers),
        Value::Number(number) if number.is_f64() => {
            let whole =
                number.as_f64().filter(|float| float.fract() == 0.0 && float.abs() <= LARGEST_EXACT_INTEGER);
            *number = whole.map_or(number.clone(), |whole| (whole as i64).into());
        }
        _ => {}
    }
}

impl Body {
    /// Takes the fields that `T` has.
    pub fn take<T: DeserializeOwned + Serialize + Default>(&mut self) -> Result<T, FieldError> {
        let Ok(Value::Object(blank)) = serde_json::to_value(T::default()) else {
            unreachable!("a group of fields is a struct")
        };
        let names = blank.into_iter().map(|(name, _)| name);
        let first = self.known.len();
        self.known.extend(names);
        let taken = self.known[first..].iter().filter_map(|name| self.fields.swap_remove_entry(name));
        serde_path_to_error::deserialize(Value::Object(taken.collect())).map_err(|error| {
            let problem = (error.inner().to_string().replace("f64", "a number"))
                .replace("expected i64", "expected an integer from -2^63 to 2^63 - 1")
                .replace("expected u32", "expected an integer from 0 to 2^32 - 1");
            FieldError::new(
                format!("{:.200}", error.path().to_string()),
                format!("is not valid: {problem:.400}"),
            )
        })
    }

    pub fn get_mut(&mut self, name: &str) -> Option<&mut Value> {
        self.fields.get_mut(name)
    }

    fn refuse_unknown(&self, name: &str) -> FieldError {
        let name = format!("{name:.64}");
        let likeness = |known: &&String| strsim::jaro_winkler(&name, known);
        let nearest = self.known.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
        let hint = match RENAMED.iter().find(|(start, _)| name.starts_with(start)) {
            Some((_, successor)) => format!("; see {successor}"),
            None => nearest
                .filter(|known| likeness(known) > LEAST_LIKENESS)
                .map_or_else(|| "; see /openapi.json".into(), |known| format!("; the nearest is {known}")),
        };
        FieldError::new(name, format!("is not a field that this endpoint accepts{hint}"))
    }
}
