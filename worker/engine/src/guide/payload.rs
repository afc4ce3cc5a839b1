//! The constrained part of a reply.

use anyhow::{Context, Result};
use llguidance::{Matcher, toktrie::SimpleVob};
use weft_core::TokenId;

use super::spelling::{Path, StringGuard};

#[derive(Clone)]
pub enum Payload {
    Free,
    Choice(Path),
    /// A plain clone shares the lexer, its lock and its limits, which suits only one request's beams and drafts.
    Grammar(Box<Matcher>, StringGuard),
}

impl Payload {
    /// A copy for another request.
    pub fn independent(&self) -> Self {
        match self {
            Self::Grammar(matcher, strings) => Self::Grammar(Box::new(matcher.deep_clone()), strings.clone()),
            other => other.clone(),
        }
    }

    pub fn push(&mut self, token: TokenId) -> Result<()> {
        match self {
            Self::Free => {}
            Self::Choice(path) => *path = path.after(token).context("no option has that token")?,
            Self::Grammar(matcher, strings) => {
                matcher.consume_token(token)?;
                strings.push(token);
            }
        }
        Ok(())
    }

    /// The tokens that must come next.
    pub fn forced(&mut self) -> Vec<TokenId> {
        match self {
            Self::Choice(path) => path.shared(),
            Self::Grammar(matcher, _) if !matcher.is_stopped() => matcher.compute_ff_tokens(),
            _ => Vec::new(),
        }
    }

    /// Whether nothing but the end can come.
    pub fn is_complete(&self) -> bool {
        match self {
            Self::Free => false,
            Self::Choice(path) => path.next_tokens().next().is_none(),
            Self::Grammar(matcher, _) => matcher.is_stopped() && !matcher.is_error(),
        }
    }

    /// The tokens that may come next, and whether the payload may end. None if it is free.
    pub fn mask(&mut self, vocab_size: usize) -> Result<Option<(SimpleVob, bool)>> {
        let mut mask = SimpleVob::alloc(vocab_size);
        let may_end = match self {
            Self::Free => return Ok(None),
            _ if self.is_complete() => true,
            Self::Choice(path) => {
                path.next_tokens().for_each(|token| mask.allow_token(token));
                path.is_at_an_end()
            }
            Self::Grammar(matcher, strings) => {
                mask = matcher.compute_mask()?;
                strings.narrow(&mut mask, matcher);
                matcher.is_accepting()?
            }
        };
        Ok(Some((mask, may_end)))
    }
}
