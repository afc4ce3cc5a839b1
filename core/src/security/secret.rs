//! Credentials, in types that have no `Display` and whose `Debug` hides the value.

use std::{fs, path::Path};

use anyhow::{Context, Result, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use percent_encoding::percent_decode_str;
use reqwest::{Url, header::HeaderValue};
use secrecy::{ExposeSecret, SecretString};
use tokio_rustls::rustls::pki_types::{PrivateKeyDer, pem::PemObject};
use tonic::{metadata::AsciiMetadataValue, transport::Identity};

use crate::model::without_byte_order_mark;

/// The value of an Authorization header. It is printable ASCII.
#[derive(Clone, Debug)]
pub struct Secret(SecretString);

/// One or more bearer tokens.
#[derive(Clone, Debug)]
pub struct SecretList(pub Vec<Secret>);

/// An HTTP URL, taken apart so that the address can be shown and the password cannot.
#[derive(Clone, Debug)]
pub struct SecretUrl {
    pub address: Url,
    /// The URL's user and password, for basic authentication.
    pub credentials: Option<Secret>,
}

/// A TLS private key in PEM.
#[derive(Debug)]
pub struct PrivateKey(SecretString);

impl Secret {
    /// A bearer token.
    pub fn new(text: &str) -> Result<Self> {
        // A secret that was read from a file usually ends in a newline.
        let text = without_byte_order_mark(text).trim();
        ensure!(
            !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_graphic()),
            "a secret must be ASCII without spaces, and not empty"
        );
        Ok(Self(format!("Bearer {text}").into()))
    }

    pub fn random() -> Self {
        Self::new(&format!("{:032x}", rand::random::<u128>())).expect("digits are ASCII")
    }

    /// The header for an HTTP request. It is marked as sensitive, which keeps it out of the HTTP libraries' logs.
    pub fn header(&self) -> HeaderValue {
        let mut header = HeaderValue::from_str(self.0.expose_secret()).expect("a secret is printable ASCII");
        header.set_sensitive(true);
        header
    }

    /// The same header for a gRPC call.
    pub fn metadata(&self) -> AsciiMetadataValue {
        let mut value: AsciiMetadataValue =
            self.0.expose_secret().parse().expect("a secret is printable ASCII");
        value.set_sensitive(true);
        value
    }

    pub fn digest(&self) -> blake3::Hash {
        super::digest(self.0.expose_secret().as_bytes())
    }
}

impl SecretList {
    /// Reads tokens that are separated by commas or line breaks.
    pub fn parse(text: &str) -> Result<Self> {
        let entries = text.split([',', '\n', '\r']).filter(|entry| !entry.trim().is_empty());
        let secrets = entries
            .zip(1..)
            .map(|(entry, number)| Secret::new(entry).with_context(|| format!("key {number}")))
            .collect::<Result<Vec<_>>>()?;
        ensure!(!secrets.is_empty(), "it holds no key");
        Ok(Self(secrets))
    }
}

impl SecretUrl {
    pub fn parse(text: &str) -> Result<Self> {
        const EXPECTED: &str = "it must be a URL like http://host:port or https://user:password@host, with \
                                any of / ? # @ in the password percent-encoded";
        let mut address = Url::parse(text.trim()).ok().context(EXPECTED)?;
        let mut login: Vec<u8> = percent_decode_str(address.username()).collect();
        login.push(b':');
        login.extend(percent_decode_str(address.password().unwrap_or_default()));
        let credentials =
            (login != b":").then(|| Secret(format!("Basic {}", BASE64_STANDARD.encode(login)).into()));

        let is_stripped = address.set_username("").is_ok() && address.set_password(None).is_ok();
        // An @ that is left over ends a password which the parser took for a port and a path.
        let is_plain = is_stripped && !address.as_str().contains('@');
        ensure!(is_plain && matches!(address.scheme(), "http" | "https"), EXPECTED);
        Ok(Self { address, credentials })
    }

    /// The address without a final slash, so that a path can follow it.
    pub fn base(&self) -> &str {
        self.address.as_str().trim_end_matches('/')
    }
}

impl PrivateKey {
    /// Errors name the setting and not its value, since people also put the key itself where its path belongs.
    pub fn read(path: &Path, setting: &str) -> Result<Self> {
        let text =
            fs::read_to_string(path).with_context(|| format!("cannot read the file that {setting} names"))?;
        let pem = without_byte_order_mark(&text);
        // The parser's own errors quote the line that they are about.
        ensure!(
            PrivateKeyDer::from_pem_slice(pem.as_bytes()).is_ok(),
            "the file that {setting} names has no unencrypted PEM private key"
        );
        Ok(Self(pem.into()))
    }

    pub fn der(&self) -> PrivateKeyDer<'static> {
        PrivateKeyDer::from_pem_slice(self.0.expose_secret().as_bytes()).expect("it was parsed when read")
    }

    pub fn grpc_identity(&self, certificate: &str) -> Identity {
        Identity::from_pem(certificate, self.0.expose_secret())
    }

    pub fn http_identity(&self, certificate: &str) -> Result<reqwest::Identity> {
        let pem = format!("{certificate}\n{}", self.0.expose_secret());
        Ok(reqwest::Identity::from_pem(pem.as_bytes())?)
    }
}
