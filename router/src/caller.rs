//! Who is calling: API keys, and the salt that keeps each key's cached prompts its own.

use std::collections::HashSet;

use tonic::Status;
use weft_core::security::{Secret, digest};

/// One request, and the tenant that it is for.
#[derive(Clone)]
pub struct Caller {
    /// Names the request in headers and logs.
    pub request_id: String,
    /// Without it, one tenant could tell another's prompts by how fast they are answered. It follows from
    /// the key alone, so it is the same on every router.
    pub salt: Vec<u8>,
}

pub struct ApiKeys(HashSet<blake3::Hash>);

impl ApiKeys {
    pub fn new(keys: &[Secret]) -> Self {
        Self(keys.iter().map(|key| digest(key.header())).collect())
    }

    /// Checks an Authorization header. With no keys, everyone is let in, as one tenant.
    pub fn admit(&self, header: &[u8], request_id: String) -> Result<Caller, Status> {
        if self.0.is_empty() {
            return Ok(Caller { request_id, salt: Vec::new() });
        }
        let key = self.0.get(&digest(header));
        let key = key.ok_or_else(|| {
            Status::unauthenticated("the API key is missing or wrong; send it as a bearer token")
        })?;
        Ok(Caller { request_id, salt: blake3::derive_key("weft tenant salt", key.as_bytes()).into() })
    }
}

pub fn new_request_id() -> String {
    format!("{:032x}", rand::random::<u128>())
}
