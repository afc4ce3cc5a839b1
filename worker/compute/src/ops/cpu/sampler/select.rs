//! Finding thresholds by selection and histograms.

use weft_core::TokenId;

use crate::ops::cpu::lanes::LANES;

/// Calls `visit` with the index of each value that passes. Stretches in which none does cost one vector test.
#[inline(always)]
pub fn scan(values: &[f32], passes: impl Fn(f32) -> bool, mut visit: impl FnMut(usize)) {
    let (whole, rest) = values.as_chunks::<{ 2 * LANES }>();
    for (index, chunk) in whole.iter().enumerate() {
        let mut passing = 0u32;
        for (bit, &value) in chunk.iter().enumerate() {
            passing |= u32::from(passes(value)) << bit;
        }
        while passing != 0 {
            visit(index * 2 * LANES + passing.trailing_zeros() as usize);
            passing &= passing - 1;
        }
    }
    (values.len() - rest.len()..values.len()).filter(|&index| passes(values[index])).for_each(visit);
}

#[inline(always)]
pub fn first_at_least(values: &[f32], floor: f32) -> TokenId {
    let mut first = usize::MAX;
    scan(
        values,
        #[inline(always)]
        |value| value >= floor,
        #[inline(always)]
        |index| first = first.min(index),
    );
    first as TokenId
}

/// A finite value that the k best reach, and not many others.
///
/// The values are dealt into 4k groups. At least k reach the k-th best of the groups' maxima.
#[inline(always)]
pub fn floor_of_best(values: &[f32], k: usize) -> f32 {
    let groups = (4 * k).next_multiple_of(16 * LANES);
    if 2 * groups > values.len() {
        return f32::MIN;
    }
    let mut maxima = vec![f32::MIN; groups];
    for chunk in values.chunks(groups) {
        for (maximum, &value) in maxima.iter_mut().zip(chunk) {
            *maximum = if value > *maximum { value } else { *maximum };
        }
    }
    kth_best(&mut maxima, k)
}

pub fn kth_best(values: &mut [f32], k: usize) -> f32 {
    *values.select_nth_unstable_by(k - 1, |a, b| b.total_cmp(a)).1
}

/// The tokens of the k best finite values, best first and by id on a tie.
#[inline(always)]
pub fn best(values: &[f32], k: usize) -> Vec<TokenId> {
    if k == 0 {
        return Vec::new();
    }
    let (floor, mut tokens) = (floor_of_best(values, k), Vec::new());
    scan(
        values,
        #[inline(always)]
        |value| value >= floor,
        #[inline(always)]
        |index| tokens.push(index as TokenId),
    );
    // Adding zero makes the two zeros one.
    tokens.sort_by(|&a, &b| (values[b as usize] + 0.0).total_cmp(&(values[a as usize] + 0.0)));
    tokens.truncate(k);
    tokens
}

/// The least distance such that the weights within it reach `mass`; the greatest, if they never do.
///
/// Distances are not negative, so their bits sort as they do. Each round narrows down 11 more of them.
#[inline(always)]
pub fn distance_holding(logits: &[f32], weights: &[f32], distance: impl Fn(f32) -> f32, mass: f32) -> f32 {
    const BINS: usize = 1 << 11;
    let mut missing = f64::from(mass);
    let mut pick_bin = |histogram: &[f64; BINS]| {
        let last = histogram.iter().rposition(|&weight| weight > 0.0).unwrap_or(0);
        let mut bin = 0;
        while bin < last && (histogram[bin] < missing || histogram[bin] == 0.0) {
            missing -= histogram[bin];
            bin += 1;
        }
        bin as u32
    };

    let mut histogram = [0.0; BINS];
    for (&logit, &weight) in logits.iter().zip(weights) {
        histogram[(distance(logit).to_bits() >> 20) as usize % BINS] += f64::from(weight);
    }
    let mut prefix = pick_bin(&histogram);
    let mut members = Vec::new();
    scan(
        logits,
        #[inline(always)]
        |logit| distance(logit).to_bits() >> 20 == prefix,
        #[inline(always)]
        |index| members.push((distance(logits[index]).to_bits(), weights[index])),
    );
    for (shift, bits) in [(9, 11), (0, 9)] {
        histogram.fill(0.0);
        for &(key, weight) in &members {
            histogram[(key >> shift) as usize % (1 << bits)] += f64::from(weight);
        }
        prefix = prefix << bits | pick_bin(&histogram);
        members.retain(|&(key, _)| key >> shift == prefix);
    }
    f32::from_bits(prefix)
}
