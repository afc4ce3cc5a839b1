//! Which part of a model a rank holds.

use std::ops::Range;

use super::{Feed, Heads};

#[derive(Clone, Copy, Debug)]
pub struct Shard {
    pub rank: usize,
    pub ranks: usize,
}

/// A rank's attention heads, and their columns in the whole model's projections.
pub struct HeadShare {
    pub heads: Heads,
    pub query_columns: Range<usize>,
    pub key_columns: Range<usize>,
}

impl Shard {
    pub fn all(ranks: usize) -> impl Iterator<Item = Self> {
        (0..ranks).map(move |rank| Self { rank, ranks })
    }

    /// This rank's part of `count` things. The first ranks get one more if they don't divide evenly.
    pub fn of(self, count: usize) -> Range<usize> {
        let start = |rank: usize| rank * (count / self.ranks) + rank.min(count % self.ranks);
        start(self.rank)..start(self.rank + 1)
    }

    /// This rank's part of a feed-forward block's width, or of each expert's.
    pub fn of_feed(self, feed: &Feed) -> Range<usize> {
        let (width, unit) = feed.width_and_unit();
        let units = self.of(width / unit);
        units.start * unit..units.end * unit
    }
}

impl HeadShare {
    /// Splits by key/value group. With more ranks than groups, several ranks hold a copy of a group's
    /// keys and values, and divide its query heads.
    pub fn new(all: Heads, shard: Shard) -> Self {
        let group = all.group_size();
        let (keys, queries) = if shard.ranks <= all.key {
            let keys = shard.of(all.key);
            (keys.clone(), keys.start * group..keys.end * group)
        } else {
            let mut holders = Shard::all(all.key).map(|key| (key.rank, key.of(shard.ranks)));
            let (key, holders) =
                holders.find(|(_, ranks)| ranks.contains(&shard.rank)).expect("the parts cover all");
            let within = Shard { rank: shard.rank - holders.start, ranks: holders.len() }.of(group);
            (key..key + 1, key * group + within.start..key * group + within.end)
        };
        let columns = |heads: Range<usize>| heads.start * all.size..heads.end * all.size;
        Self {
            heads: Heads { query: queries.len(), key: keys.len(), size: all.size },
            query_columns: columns(queries),
            key_columns: columns(keys),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shares(query: usize, key: usize, ranks: usize) -> Vec<(Range<usize>, Range<usize>)> {
        let shares = Shard::all(ranks).map(|shard| HeadShare::new(Heads { query, key, size: 1 }, shard));
        shares.map(|share| (share.query_columns, share.key_columns)).collect()
    }

    #[test]
    fn three_groups_go_over_two_ranks_unevenly_and_over_four_with_a_copy() {
        assert_eq!(shares(9, 3, 2), [(0..6, 0..2), (6..9, 2..3)]);
        assert_eq!(shares(9, 3, 4), [(0..2, 0..1), (2..3, 0..1), (3..6, 1..2), (6..9, 2..3)]);
    }

    #[test]
    fn every_query_head_is_on_one_rank_together_with_its_keys() {
        for (key, group) in (1..=8).flat_map(|key| (1..=8).map(move |group| (key, group))) {
            for ranks in 1..=key * group {
                let shares = shares(key * group, key, ranks);
                assert!(shares.iter().flat_map(|(queries, _)| queries.clone()).eq(0..key * group));
                for (queries, keys) in shares {
                    assert_eq!(keys, queries.start / group..(queries.end - 1) / group + 1);
                }
            }
        }
    }
}
