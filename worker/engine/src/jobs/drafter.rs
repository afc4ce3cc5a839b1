//! Guessing the next tokens from what followed the same ones earlier in the request's own text.

use rustc_hash::FxHashMap;
use weft_core::TokenId;

/// A place in the text is found by so many tokens.
const KEY: usize = 3;
/// A repeat that is this long gets the longest draft, however often guesses have failed.
const CONVINCING: usize = 12;

#[derive(Default)]
pub(super) struct Drafter {
    /// For each run of tokens, the index of the one that last followed it.
    followers: FxHashMap<[TokenId; KEY], u32>,
    /// The length of the text that `followers` covers.
    indexed: usize,
    /// How far back the source of the last draft lay. A copy goes on from there, not from a later lookalike.
    distance: usize,
    /// The last draft's first token, and where it was meant to go.
    guess: Option<(usize, TokenId)>,
    /// How much longer than the key a repeat must be. Misses raise it, and hits lower it.
    doubt: usize,
}

impl Drafter {
    /// Up to `limit` tokens that may follow `text`, which only ever grows. The longer the repeat, the more.
    pub fn draft(&mut self, text: &[TokenId], limit: usize) -> Vec<TokenId> {
        if let Some((index, token)) = self.guess.take() {
            self.doubt =
                if text[index] == token { self.doubt / 2 } else { (self.doubt + 1).min(CONVINCING - KEY) };
        }
        let key_before = |end: usize| text[..end].last_chunk().copied();
        self.followers
            .extend((self.indexed..text.len()).filter_map(|end| Some((key_before(end)?, end as u32))));
        self.indexed = text.len();

        let repeated = |distance: usize| {
            let pairs = text.iter().rev().zip(text.iter().rev().skip(distance));
            pairs.take(CONVINCING + limit).take_while(|(late, early)| distance > 0 && late == early).count()
        };
        let latest = key_before(text.len()).and_then(|key| self.followers.get(&key));
        let candidates = latest.map(|&index| text.len() - index as usize).into_iter().chain([self.distance]);
        let Some((length, distance)) =
            candidates.map(|distance| (repeated(distance), distance)).max_by_key(|found| found.0)
        else {
            return Vec::new();
        };
        self.distance = distance;
        let count = (length + 1).saturating_sub(KEY + self.doubt).min(limit);
        // A source that reaches the end of the text goes on with the draft itself.
        let draft: Vec<_> = text[text.len() - distance..].iter().copied().cycle().take(count).collect();
        self.guess = draft.first().map(|&token| (text.len(), token));
        draft
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn draft(drafter: &mut Drafter, text: &str) -> String {
        let tokens: Vec<_> = text.bytes().map(TokenId::from).collect();
        drafter.draft(&tokens, 4).into_iter().map(|token| token as u8 as char).collect()
    }

    #[test]
    fn a_longer_repeat_earns_a_longer_draft() {
        let drafter = &mut Drafter::default();
        let drafts =
            ["ab", "abc", "abcd", "abcdefg"].map(|end| draft(drafter, &format!("abcdefghijkl {end}")));
        assert_eq!(drafts, ["", "d", "ef", "hijk"]);
    }

    #[test]
    fn a_loop_is_drafted_past_its_own_end() {
        assert_eq!(draft(&mut Drafter::default(), "xyxyxyxy"), "xyxy");
    }

    #[test]
    fn after_a_miss_the_same_evidence_is_not_enough() {
        let drafter = &mut Drafter::default();
        assert_eq!(["abc1 abc", "abc1 abc2 xyz3-xyz"].map(|text| draft(drafter, text)), ["1", ""]);
    }
}
