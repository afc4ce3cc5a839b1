//! Arithmetic that the compiler vectorises for whichever instruction set it is inlined into.
//!
//! Sums run in 16 lanes on every instruction set: element `i` goes to lane `i % 16`, and the lanes are
//! then added as a tree.

pub const LANES: usize = 16;

#[inline(always)]
pub fn sum_by(values: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    let mut lanes = [0.0; LANES];
    let (whole, rest) = values.as_chunks::<LANES>();
    for chunk in whole {
        for lane in 0..LANES {
            lanes[lane] += term(chunk[lane]);
        }
    }
    // Without this the compiler shapes the loop above after the tree below, in vectors of two.
    lanes = std::hint::black_box(lanes);
    for (lane, &value) in lanes.iter_mut().zip(rest) {
        *lane += term(value);
    }
    for half in [8, 4, 2, 1] {
        for lane in 0..half {
            lanes[lane] += lanes[lane + half];
        }
    }
    lanes[0]
}

#[inline(always)]
pub fn sum(values: &[f32]) -> f32 {
    sum_by(
        values,
        #[inline(always)]
        |value| value,
    )
}

#[inline(always)]
pub fn add(sums: &mut [f32], terms: &[f32]) {
    for (sum, term) in sums.iter_mut().zip(terms) {
        *sum += term;
    }
}

/// The greatest value, or NaN if there is one. Integer maxima vectorise where floating-point ones don't.
#[inline(always)]
pub fn peak(values: &[f32]) -> f32 {
    let (mut lowest, mut highest) = (ordered(f32::INFINITY), ordered(f32::NEG_INFINITY));
    for &value in values {
        (lowest, highest) = (lowest.min(ordered(value)), highest.max(ordered(value)));
    }
    if lowest < ordered(f32::NEG_INFINITY) { f32::NAN } else { f32::from_bits(flip(highest) as u32) }
}

/// An integer that sorts as the float does. A NaN lies beyond the infinity of its sign.
#[inline(always)]
fn ordered(value: f32) -> i32 {
    flip(value.to_bits() as i32)
}

#[inline(always)]
fn flip(bits: i32) -> i32 {
    bits ^ ((bits >> 31) & i32::MAX)
}

/// e to the power of `x`, to 2 parts in 10 million. It is 0 below -87, and stops growing at 88.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    /// Adding this leaves the nearest integer in the lowest bits.
    const ROUNDER: f32 = 12_582_912.0;
    /// ln 2 as a part that multiplies exactly, and the rest.
    const LN_2: (f32, f32) = (355.0 / 512.0, -2.121_944_4e-4);
    const TAYLOR: [f32; 7] = [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];

    let bounded = if x > 88.0 { 88.0 } else { x };
    let rounded = bounded.mul_add(std::f32::consts::LOG2_E, ROUNDER);
    let twos = rounded - ROUNDER;
    let rest = twos.mul_add(-LN_2.1, twos.mul_add(-LN_2.0, bounded));
    let mut series = TAYLOR[0];
    for coefficient in &TAYLOR[1..] {
        series = series.mul_add(rest, *coefficient);
    }
    let power_of_two = f32::from_bits((rounded.to_bits() << 23).wrapping_add(1f32.to_bits()));
    if x < -87.0 { 0.0 } else { series * power_of_two }
}

/// Within 2 parts in 10 million of 1, which near 0 is not as many digits.
#[inline(always)]
pub fn tanh(x: f32) -> f32 {
    1.0 - 2.0 / (exp(2.0 * x) + 1.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_is_accurate_and_keeps_the_special_values() {
        for x in (-86_000..88_000).map(|step| step as f32 / 1000.0) {
            assert!((f64::from(exp(x)) / f64::from(x).exp() - 1.0).abs() < 3e-7, "{x}");
        }
        assert_eq!([0.0, f32::NEG_INFINITY, -1e30].map(exp), [1.0, 0.0, 0.0]);
        assert!(exp(f32::NAN).is_nan());
    }

    #[test]
    fn peak_finds_a_nan_of_either_sign() {
        assert_eq!(peak(&[-3.0, f32::NEG_INFINITY, -2.5]), -2.5);
        assert!(peak(&[1.0, f32::NAN]).is_nan() && peak(&[1.0, -f32::NAN]).is_nan());
    }
}
