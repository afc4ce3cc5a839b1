//! Reading a flat JSON body into several structs, so that no field is dropped unnoticed.
//!
//! `#[serde(flatten)]` can neither refuse unknown fields nor say which field had the wrong type.

use axum::{
    body::Bytes,
    extract::{FromRequest, Request},
    http::StatusCode,
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Map, Value};
use weft_core::{net::MAX_MESSAGE_BYTES, request::FieldError};

use super::ApiError;
use crate::request::sized_work;

/// How other servers' and older clients' fields begin, and what does their work here.
const RENAMED: [(&str, &str); 2] = [("guided_", "structured_outputs"), ("function", "tools")];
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
    let json = serde_json::from_slice(bytes).map_err(|error| refuse(&format!("not valid JSON: {error}")))?;
    let Value::Object(mut fields) = json else { return Err(refuse("not a JSON object")) };
    fields.retain(|_, value| !value.is_null());
    let mut body = Body { fields, known: Vec::new() };
    let input = T::from_body(&mut body)?;
    match body.fields.keys().next() {
        Some(unknown) => Err(body.refuse_unknown(unknown).into()),
        None => Ok(input),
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
                .replace("expected i64", "expected an integer")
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
