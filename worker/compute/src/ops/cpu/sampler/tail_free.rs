//! Tail-free sampling, which needs the probabilities in order, but seldom all of them.

use super::select::scan;

/// The first head that is tried reaches this far below the best logit, and each later one so much further.
const HEAD_DEPTH: f32 = 5.0;

/// The lowest logit that is kept.
///
/// The second differences of a sorted tail sum to at most twice its first value. So a sorted head gives
/// bounds on the total, and if the cut falls in the same place for both, the tail needs no sorting.
#[inline(always)]
pub fn floor(logits: &[f32], weights: &[f32], mass: f32) -> f32 {
    let mut depth = HEAD_DEPTH;
    loop {
        let mut head = Vec::new();
        scan(
            logits,
            #[inline(always)]
            |logit| logit >= -depth,
            #[inline(always)]
            |index| {
                head.push((logits[index], weights[index]));
            },
        );
        let is_all = head.len() == logits.len();
        // No logit is above 0, so the least magnitude is the best.
        head.sort_unstable_by_key(|&(logit, _)| logit.abs().to_bits());
        let curvature = |three: &[(f32, f32)]| {
            (f64::from(three[0].1 - three[1].1) - f64::from(three[1].1 - three[2].1)).abs()
        };
        let running = head.windows(3).scan(0.0, |sum, three| {
            *sum += curvature(three);
            Some(*sum)
        });
        let running: Vec<f64> = running.collect();
        let cut = |total: f64| running.partition_point(|&sum| sum <= total * f64::from(mass));

        let known = running.last().copied().unwrap_or(0.0);
        if is_all {
            return if known > 0.0 { head[cut(known)].0 } else { f32::MIN };
        }
        if known > 0.0 && cut(known) == cut(known + 2.0 * f64::from(head[head.len() - 2].1)) {
            return head[cut(known)].0;
        }
        depth = if depth < 100.0 && 4 * head.len() < logits.len() { depth + HEAD_DEPTH } else { f32::MAX };
    }
}
