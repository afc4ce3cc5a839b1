//! The candidates' tokens as a trie. The model is needed only where it branches.

use std::collections::BTreeMap;

use weft_core::TokenId;
use weft_proto::v1::TokenLogprob;

use super::distribution::normalised;

/// For a token that the worker left out. It is finite, so that a branch of such tokens still has shares.
const RULED_OUT: f64 = -9999.0;

pub struct Trie {
    /// Parents first, and siblings together, so that each finds the most of its path in the cache.
    pub branches: Vec<Branch>,
    candidates: usize,
}

pub struct Branch {
    pub path: Vec<TokenId>,
    /// Each token that may follow, and the candidates that it leads on to.
    onward: BTreeMap<TokenId, Vec<usize>>,
}

impl Trie {
    /// None if one reply begins with all of another.
    pub fn new(replies: &[Vec<TokenId>]) -> Option<Self> {
        let mut branches = Vec::new();
        let mut pending = vec![(0, Vec::from_iter(0..replies.len()))];
        while let Some((depth, candidates)) = pending.pop() {
            if candidates.len() < 2 {
                continue;
            }
            let mut onward = BTreeMap::<_, Vec<_>>::new();
            for &candidate in &candidates {
                onward.entry(*replies[candidate].get(depth)?).or_default().push(candidate);
            }
            pending.extend(onward.values().map(|below| (depth + 1, below.clone())));
            if onward.len() > 1 {
                branches.push(Branch { path: replies[candidates[0]][..depth].to_vec(), onward });
            }
        }
        Some(Self { branches, candidates: replies.len() })
    }

    /// Each candidate's logprob, from the model's logprobs of each branch's next tokens.
    pub fn logprobs(&self, scores: &[Vec<TokenLogprob>]) -> Vec<f64> {
        let mut logprobs = vec![0.0; self.candidates];
        for (branch, scores) in self.branches.iter().zip(scores) {
            let score = |&token: &TokenId| {
                scores
                    .iter()
                    .find(|score| score.token_id == token)
                    .map_or(RULED_OUT, |score| score.logprob.into())
            };
            let shares = normalised(&branch.onward.keys().map(score).collect::<Vec<_>>());
            for (candidates, share) in branch.onward.values().zip(shares) {
                candidates.iter().for_each(|&candidate| logprobs[candidate] += share);
            }
        }
        logprobs
    }
}

impl Branch {
    pub fn next_tokens(&self) -> Vec<TokenId> {
        self.onward.keys().copied().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_candidate_gets_the_product_of_its_renormalised_branches() {
        let trie = Trie::new(&[vec![9, 1, 7], vec![9, 1, 0, 7], vec![9, 2, 5, 5, 7]]).unwrap();
        let branches: Vec<_> =
            trie.branches.iter().map(|one| (one.path.clone(), one.next_tokens())).collect();
        assert_eq!(branches, [(vec![9], vec![1, 2]), (vec![9, 1], vec![0, 7])]);

        let score = |token_id, probability: f32| TokenLogprob {
            token_id,
            logprob: probability.ln(),
            ..Default::default()
        };
        let logprobs =
            trie.logprobs(&[vec![score(2, 0.3), score(1, 0.2)], vec![score(7, 0.03), score(0, 0.01)]]);
        for (logprob, expected) in logprobs.iter().zip([0.3, 0.1, 0.6]) {
            assert!((logprob.exp() - expected).abs() < 1e-6, "{logprobs:?}");
        }
    }

    #[test]
    fn replies_that_cannot_be_told_apart_are_refused() {
        assert!(Trie::new(&[vec![1, 2], vec![1, 2]]).is_none());
    }
}
