//! Names for blocks of cached keys and values, the same on routers and workers.

use std::hash::{Hash, Hasher};

use crate::TokenId;

/// Tokens in a block of the prefix cache.
pub const BLOCK_TOKENS: usize = 16;

/// The two sets of blocks in a worker's cache. Each is numbered by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pool {
    /// For the layers that see the whole sequence.
    Full,
    /// For the layers that see only a window, behind which blocks are freed.
    Windowed,
}

impl Pool {
    pub const ALL: [Self; 2] = [Self::Full, Self::Windowed];

    pub fn of(window: Option<usize>) -> Self {
        if window.is_some() { Self::Windowed } else { Self::Full }
    }
}

/// The first position that the token at `position` attends to.
pub fn first_visible(position: usize, window: Option<usize>) -> usize {
    window.map_or(0, |window| (position + 1).saturating_sub(window))
}

/// Whether routers are told of a sequence's block at this index.
///
/// All of the first 32 are landmarks, and then 16 for each doubling of the length. So a router knows a
/// cached prefix's length to within a sixteenth, from a small fraction of its blocks.
pub fn is_landmark(index: usize) -> bool {
    (index + 1).trailing_zeros() + 4 >= (index + 1).ilog2()
}

/// Names a block together with the weights and every token before it.
///
/// It is a cryptographic hash, because a collision would hand one user another's context.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct BlockHash(u128);

impl BlockHash {
    /// The parent of every first block that these weights compute for the tenant with this salt.
    pub fn root(revision: &str, salt: &[u8]) -> Self {
        let weights = blake3::derive_key("weft prefix cache root", revision.as_bytes());
        Self::truncating(blake3::keyed_hash(&weights, salt).into())
    }

    pub fn to_bytes(self) -> [u8; 16] {
        self.0.to_le_bytes()
    }

    /// Reads hashes that lie end to end.
    pub fn list(bytes: &[u8]) -> impl Iterator<Item = Self> {
        bytes.as_chunks().0.iter().map(|&hash| Self(u128::from_le_bytes(hash)))
    }

    /// The hashes of the full blocks of `tokens`, which follow this block.
    pub fn chain(self, tokens: &[TokenId]) -> impl Iterator<Item = Self> {
        tokens.as_chunks().0.iter().scan(self, |parent, block| {
            *parent = parent.child(block);
            Some(*parent)
        })
    }

    fn child(self, block: &[TokenId; BLOCK_TOKENS]) -> Self {
        // With the parent as the key, the tokens fill exactly one 64-byte BLAKE3 compression.
        let mut key = [0; blake3::KEY_LEN];
        key[..16].copy_from_slice(&self.0.to_le_bytes());
        Self::truncating(blake3::keyed_hash(&key, block.map(TokenId::to_le_bytes).as_flattened()).into())
    }

    fn truncating(digest: [u8; 32]) -> Self {
        Self(u128::from_le_bytes(digest.as_chunks().0[0]))
    }
}

impl Hash for BlockHash {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.0 as u64);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hashes(revision: &str, tokens: &[TokenId]) -> Vec<BlockHash> {
        BlockHash::root(revision, b"").chain(tokens).collect()
    }

    #[test]
    fn a_changed_token_renames_its_block_and_all_later_ones() {
        let mut tokens: Vec<_> = (0..50).collect();
        let before = hashes("a", &tokens);
        tokens[BLOCK_TOKENS] = 999;
        let same: Vec<_> = before.iter().zip(hashes("a", &tokens)).map(|(a, b)| *a == b).collect();
        assert_eq!(same, [true, false, false]);
    }

    #[test]
    fn other_weights_share_no_block() {
        assert_ne!(hashes("a", &[7; 16]), hashes("b", &[7; 16]));
    }
}
