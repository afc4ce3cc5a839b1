//! The orders in which a field's candidates are shown.

use std::collections::BTreeSet;

use serde_json::Value;

use super::draws::Draws;

const MAX_ORDERS: u64 = 720;

/// Indices into a field's sorted candidates.
pub type Order = Vec<usize>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Orders {
    Given,
    /// So many distinct ones, which is no more than there are.
    Drawn(usize),
}

impl Orders {
    pub fn parse(permutations: Option<&Value>, candidates: usize) -> Result<Self, String> {
        let wanted = match permutations {
            None => 1,
            Some(all) if all == "all" => u64::MAX,
            Some(count) => {
                let count = count.as_f64().filter(|&count| count >= 1.0 && count.fract() == 0.0);
                count.ok_or(r#"must be a positive integer or "all""#)? as u64
            }
        };
        match wanted.min((1..=candidates as u64).fold(1, u64::saturating_mul)) {
            1 => Ok(Self::Given),
            count @ ..=MAX_ORDERS => Ok(Self::Drawn(count as usize)),
            _ => Err(format!(
                "asks for more than {MAX_ORDERS} orders of {candidates} candidates; give an integer such as 8"
            )),
        }
    }

    pub fn count(self) -> usize {
        match self {
            Self::Given => 1,
            Self::Drawn(count) => count,
        }
    }

    /// Sorted, so that neighbours share the longest prefixes, and all orders are one list whatever the seed.
    pub fn list(self, given: &[usize], draws: &mut Draws) -> Vec<Order> {
        let Self::Drawn(count) = self else { return vec![given.to_vec()] };
        let mut orders = BTreeSet::new();
        while orders.len() < count {
            let mut order: Order = (0..given.len()).collect();
            for last in (1..order.len()).rev() {
                order.swap(last, draws.below(last + 1));
            }
            orders.insert(order);
        }
        orders.into_iter().collect()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use serde_json::json;

    use super::*;

    #[test]
    fn a_count_is_capped_at_the_orders_that_exist_before_it_is_limited() {
        let parse = |permutations, candidates| Orders::parse(Some(&permutations), candidates);
        assert_eq!(parse(json!(1), 6), Ok(Orders::Given));
        assert_eq!(parse(json!(5000), 3), Ok(Orders::Drawn(6)));
        assert_eq!(parse(json!("all"), 6), Ok(Orders::Drawn(720)));
        assert_eq!(parse(json!(720), 500), Ok(Orders::Drawn(720)));
        assert!(parse(json!(721), 7).is_err() && parse(json!("all"), 500).is_err());
    }

    #[test]
    fn orders_are_drawn_uniformly_without_replacement() {
        let mut pairs = BTreeMap::<_, u32>::new();
        for seed in 0..6000 {
            *pairs.entry(Orders::Drawn(2).list(&[2, 0, 1], &mut Draws::new(seed, "", ""))).or_default() += 1;
        }
        assert_eq!(pairs.len(), 15);
        assert!(
            pairs.iter().all(|(pair, count)| pair[0] != pair[1] && (320..480).contains(count)),
            "{pairs:?}"
        );
    }
}
