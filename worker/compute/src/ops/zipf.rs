//! Mirostat 1's choice of k (Basu et al., 2021).

/// The exponent is fitted to so many best tokens.
pub const FITTED_TOKENS: usize = 100;

/// The k at which top-k sampling from a Zipf distribution has a largest surprise of `mu` bits.
pub fn top_k(best_logits: &[f32], mu: f32, vocab_size: usize) -> usize {
    let (mut products, mut squares) = (0.0, 0.0);
    for (pair, rank) in best_logits.windows(2).zip(1..) {
        let rank_step = (f64::from(rank + 1) / f64::from(rank)).ln();
        products += rank_step * f64::from(pair[0] - pair[1]);
        squares += rank_step * rank_step;
    }
    let exponent = products / squares;
    let (excess, log_size) = (exponent - 1.0, (vocab_size as f64).ln());
    let normaliser = if excess == 0.0 { 1.0 / log_size } else { excess / -(-excess * log_size).exp_m1() };
    let k = (normaliser * f64::from(mu).exp2()).powf(1.0 / exponent);
    // With one token there is nothing to fit, and k is NaN, which the cast turns into 0.
    (k.round() as usize).clamp(1, vocab_size)
}
