//! Arithmetic on the probabilities of a field's candidates.

/// The logarithms of the softmax.
pub fn normalised(logits: &[f64]) -> Vec<f64> {
    let peak = logits.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let log_total = logits.iter().map(|logit| (logit - peak).exp()).sum::<f64>().ln();
    logits.iter().map(|logit| logit - peak - log_total).collect()
}

pub fn tempered(logprobs: &[f64], temperature: f64) -> Vec<f64> {
    let logits: Vec<_> = logprobs.iter().map(|logprob| logprob / temperature).collect();
    normalised(&logits).into_iter().map(f64::exp).collect()
}

pub fn mean(distributions: &[Vec<f64>]) -> Vec<f64> {
    let total = |candidate: usize| distributions.iter().map(|one| one[candidate]).sum::<f64>();
    (0..distributions[0].len()).map(|candidate| total(candidate) / distributions.len() as f64).collect()
}

/// On a tie, the earlier in `order`.
pub fn likeliest(probabilities: &[f64], order: &[usize]) -> usize {
    let better =
        |best: usize, &next: &usize| if probabilities[next] > probabilities[best] { next } else { best };
    order.iter().fold(order[0], better)
}

/// The candidate whose share of the unit interval holds `fraction`.
pub fn draw(probabilities: &[f64], fraction: f64) -> usize {
    let target = fraction * probabilities.iter().sum::<f64>();
    let mut total = 0.0;
    let reaches = |probability: &f64| {
        total += probability;
        total > target
    };
    probabilities.iter().position(reaches).unwrap_or(probabilities.len() - 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_draw_follows_the_shares_and_skips_empty_ones() {
        let drawn = [0.0, 0.24, 0.25, 0.999].map(|fraction| draw(&[0.0, 0.25, 0.0, 0.75, 0.0], fraction));
        assert_eq!(drawn, [1, 1, 3, 3]);
    }

    #[test]
    fn extreme_temperatures_still_give_a_distribution() {
        assert_eq!(tempered(&[-9999.0, -0.5], 1e-30), [0.0, 1.0]);
        assert!(tempered(&[-9999.0, -0.5], 1e30).iter().all(|probability| (probability - 0.5).abs() < 1e-12));
    }
}
