//! Who is calling: API keys, and the salt that keeps each key's cached prompts its own.

use std::{collections::HashSet, sync::Arc};

use tonic::Status;
use weft_core::security::{Secret, SecretList, digest};

use crate::telemetry::Call;

/// One request, and the tenant that it is for.
#[derive(Clone)]
pub struct Caller {
    pub call: Arc<Call>,
    pub tenant: Tenant,
}

#[derive(Clone)]
pub struct Tenant {
    /// Without it, one tenant could tell another's prompts by how fast they are answered. It follows from
    /// the key alone, so it is the same on every router.
    pub salt: Vec<u8>,
}

pub struct ApiKeys(HashSet<blake3::Hash>);

impl ApiKeys {
    pub fn new(lists: &[SecretList]) -> Self {
        Self(lists.iter().flat_map(|list| &list.0).map(Secret::digest).collect())
    }

    /// Checks an Authorization header. With no keys, everyone is let in, as one tenant.
    pub fn admit(&self, header: &[u8]) -> Result<Tenant, Status> {
        if self.0.is_empty() {
            return Ok(Tenant { salt: Vec::new() });
        }
        let key = self.0.get(&digest(header));
        let key = key.ok_or_else(|| {
            Status::unauthenticated("the API key is missing or wrong; send it as a bearer token")
        })?;
        Ok(Tenant { salt: blake3::derive_key("weft tenant salt", key.as_bytes()).into() })
    }
}

pub fn new_request_id() -> String {
    format!("{:032x}", rand::random::<u128>())
}
