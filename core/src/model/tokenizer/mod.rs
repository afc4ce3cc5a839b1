//! Text to tokens, and tokens to bytes.

mod assemble;
mod config;
mod markup;

use anyhow::{Context, Result, anyhow};
use llguidance::toktrie::TokTrie;
use serde::Deserialize;
use serde_json::Value;
use tokenizers::EncodeOptions;

pub(super) use self::config::TokenizerConfig;
pub use self::{
    config::AddedToken,
    markup::{MarkupEncoder, Segment},
};
use super::ModelFiles;
use crate::TokenId;

pub struct Tokenizer {
    encoder: tokenizers::Tokenizer,
    /// The `tokenizer.json` that describes it, from which a [`MarkupEncoder`] is made.
    json: String,
    added_tokens: Vec<AddedToken>,
    /// Each token's bytes. A special token's begin with a marker byte that UTF-8 never has.
    pieces: Vec<Vec<u8>>,
    longest_piece: usize,
    adds_leading_space: bool,
}

impl Tokenizer {
    /// Only a checkpoint with random weights gets this far without a tokenizer. It is served bytewise.
    pub fn read(files: &ModelFiles) -> Result<Self> {
        let Some(path) = files.vocabulary_names()?.first().map(|name| files.path(name)) else {
            return Ok(Self::bytewise(&[]));
        };
        Self::new(&assemble::assemble(files)?)
            .with_context(|| format!("cannot understand {}", path.display()))
    }

    pub fn from_json(text: &str) -> Result<Self> {
        Self::new(&serde_json::from_str(text)?)
    }

    fn new(json: &Value) -> Result<Self> {
        let mut pieces = llguidance::token_bytes_from_tokenizer_json(json).context(
            "Weft reads byte-level tokenizers, and those in SentencePiece's style with byte fallback",
        )?;
        let added_tokens = Vec::<AddedToken>::deserialize(&json["added_tokens"])?;
        let mut decoders = json["decoder"]["decoders"].as_array().into_iter().flatten();
        // Gemma's runs of spaces are added tokens, on which llguidance does not run the decoder.
        let replacements = decoders
            .clone()
            .filter_map(|step| step["pattern"]["String"].as_str().zip(step["content"].as_str()));
        for token in added_tokens.iter().filter(|token| !token.special) {
            let decoded = replacements
                .clone()
                .fold(token.content.clone(), |text, (mark, plain)| text.replace(mark, plain));
            pieces[token.id as usize] = decoded.into();
        }
        let text = json.to_string();
        Ok(Self {
            encoder: tokenizers::from_str(&text).map_err(|error| anyhow!(error))?,
            json: text,
            added_tokens,
            longest_piece: pieces.iter().map(Vec::len).max().unwrap_or(1),
            pieces,
            adds_leading_space: decoders.any(|decoder| decoder["type"] == "Strip"),
        })
    }

    /// A tokenizer with one token for each byte, numbered by its value, and then these special tokens.
    pub fn bytewise(special: &[&str]) -> Self {
        Self::from_json(&Self::bytewise_json(special)).expect("this describes a valid tokenizer")
    }

    /// The `tokenizer.json` of [`Self::bytewise`].
    pub fn bytewise_json(special: &[&str]) -> String {
        let vocab: serde_json::Map<_, _> =
            (0..256).map(|byte| (format!("<0x{byte:02X}>"), byte.into())).collect();
        let added = special.iter().zip(256..).map(|(content, id)| {
            serde_json::json!({"id": id, "content": content, "special": true, "single_word": false,
                               "lstrip": false, "rstrip": false, "normalized": false})
        });
        let json = serde_json::json!({
            "version": "1.0",
            "added_tokens": added.collect::<Vec<_>>(),
            "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
            "model": {"type": "BPE", "byte_fallback": true, "vocab": vocab, "merges": []},
        });
        json.to_string()
    }

    /// Encodes a raw prompt, with the start token that the checkpoint expects before one.
    pub fn encode_prompt(&self, text: &str) -> Result<Vec<TokenId>> {
        encode(&self.encoder, text, EncodeOptions::default())
    }

    /// Encodes a rendered template, which spells out all its special tokens itself.
    pub fn encode_markup(&self, text: &str) -> Result<Vec<TokenId>> {
        encode(&self.encoder, text, EncodeOptions::no_specials())
    }

    /// Encodes text in which the spelling of a special token is only text.
    pub fn encode_text(&self, text: &str) -> Result<Vec<TokenId>> {
        encode(&self.encoder, text, EncodeOptions::no_specials().with_encode_special_tokens(true))
    }

    /// Encodes text that goes on from other tokens, and so gets no space put before it.
    pub fn encode_continuation(&self, text: &str, specials_are_tokens: bool) -> Result<Vec<TokenId>> {
        let options = EncodeOptions::no_specials().with_encode_special_tokens(!specials_are_tokens);
        if !self.adds_leading_space {
            return encode(&self.encoder, text, options);
        }
        // SentencePiece joins nothing to a newline, so this one takes the space and can be cut off.
        let tokens = encode(&self.encoder, &format!("\n{text}"), options)?;
        let newline = tokens.iter().position(|&token| self.spelling(token).contains(&b'\n'));
        Ok(tokens[newline.map_or(0, |index| index + 1)..].to_vec())
    }

    /// The text of tokens, with special ones spelled out.
    pub fn decode(&self, tokens: &[TokenId]) -> String {
        let bytes: Vec<u8> = tokens.iter().flat_map(|&token| self.spelling(token)).copied().collect();
        let unspaced = bytes.strip_prefix(b" ").filter(|_| self.adds_leading_space);
        String::from_utf8_lossy(unspaced.unwrap_or(&bytes)).into()
    }

    /// A token's bytes. An id past the tokenizer's last, where a model pads its vocabulary, has none.
    pub fn spelling(&self, token: TokenId) -> &[u8] {
        let piece = self.pieces.get(token as usize).map_or(&[][..], Vec::as_slice);
        &piece[usize::from(self.is_special(token))..]
    }

    /// What a token adds to a reply: nothing, if it is special.
    pub fn text_bytes(&self, token: TokenId) -> &[u8] {
        if self.is_special(token) { &[] } else { self.spelling(token) }
    }

    pub fn is_special(&self, token: TokenId) -> bool {
        let piece = self.pieces.get(token as usize).map(Vec::as_slice);
        matches!(piece, Some([TokTrie::SPECIAL_TOKEN_MARKER, _, ..]))
    }

    /// Each token's bytes, in the form that llguidance reads.
    pub fn pieces(&self) -> &[Vec<u8>] {
        &self.pieces
    }

    pub fn special_tokens(&self) -> impl Iterator<Item = TokenId> {
        (0..self.pieces.len() as TokenId).filter(|&token| self.is_special(token))
    }

    /// The tokens that are found in a text before the rest is split, whether or not they are special.
    pub fn added_tokens(&self) -> &[AddedToken] {
        &self.added_tokens
    }

    pub fn token_id(&self, spelling: &str) -> Option<TokenId> {
        self.encoder.token_to_id(spelling)
    }

    /// A lower bound on the tokens in so many bytes, for refusing a huge prompt without encoding it.
    pub fn fewest_tokens(&self, bytes: usize) -> usize {
        bytes / self.longest_piece
    }

    /// Whether encoding puts a space before a text, as SentencePiece does, which decoding takes off.
    pub fn adds_leading_space(&self) -> bool {
        self.adds_leading_space
    }
}

fn encode(encoder: &tokenizers::Tokenizer, text: &str, options: EncodeOptions) -> Result<Vec<TokenId>> {
    let options = options.without_padding().without_truncation();
    let encodings = encoder.encode(text, &options).wait().map_err(|error| anyhow!(error))?;
    Ok(encodings.iter().flat_map(|encoding| encoding.ids()).copied().collect())
}
