//! Weft's gRPC messages and services, generated from the `.proto` files beside this crate.

use std::collections::BTreeMap;

/// The public API.
pub mod v1 {
    tonic::include_proto!("weft.v1");
}

/// What Weft's roles say to each other.
pub mod internal {
    pub mod v1 {
        tonic::include_proto!("weft.internal.v1");
    }
}

/// The public API's descriptors, for gRPC reflection.
pub const PUBLIC_DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/public.bin"));

impl v1::Priority {
    /// Reads the spelling that HTTP and the command line use.
    pub fn from_name(name: &str) -> Result<Self, String> {
        match name {
            "low" => Ok(Self::Low),
            "normal" => Ok(Self::Normal),
            "high" => Ok(Self::High),
            "critical" => Ok(Self::Critical),
            _ => Err("must be low, normal, high or critical".into()),
        }
    }
}

impl v1::GenerateResponse {
    /// Adds the next piece of a stream, so that all pieces together give the whole reply.
    pub fn append(&mut self, piece: Self) {
        (self.id, self.model, self.seed, self.usage) = (piece.id, piece.model, piece.seed, piece.usage);
        self.prompt_logprobs.extend(piece.prompt_logprobs);
        for addition in piece.choices {
            match self.choices.binary_search_by_key(&addition.index, |choice| choice.index) {
                Ok(at) => self.choices[at].append(addition),
                Err(at) => self.choices.insert(at, addition),
            }
        }
    }
}

impl v1::Choice {
    fn append(&mut self, addition: Self) {
        let earlier = std::mem::take(self);
        *self = Self {
            text: earlier.text + &addition.text,
            reasoning: earlier.reasoning + &addition.reasoning,
            tool_calls: extended(earlier.tool_calls, addition.tool_calls),
            token_ids: extended(earlier.token_ids, addition.token_ids),
            logprobs: extended(earlier.logprobs, addition.logprobs),
            ..addition
        };
    }
}

fn extended<T>(mut list: Vec<T>, more: Vec<T>) -> Vec<T> {
    list.extend(more);
    list
}

fn parse_logit_bias(text: &str) -> Result<BTreeMap<u32, f64>, String> {
    let parse = |entry: &str| {
        let (token, bias) = entry.split_once('=')?;
        Some((token.trim().parse().ok()?, bias.trim().parse().ok()?))
    };
    let entries = text.split_terminator(',');
    entries.map(|entry| parse(entry).ok_or_else(|| format!("{entry:?} is not like 198=-100"))).collect()
}
