//! The counter-based noise of a draw. Changing it would change every seeded reply.
//!
//! A draw is Gumbel-max in its other guise, a race: each token gets an exponential waiting time, and the
//! one with the highest probability per time wins.

use weft_core::TokenId;

/// A number in (0, 1). It is finest near 0, where the times are short enough for unlikely tokens to win.
#[inline(always)]
pub fn uniform(key: u64, token: TokenId) -> f32 {
    let bits = scramble(scramble(token ^ key as u32).wrapping_add((key >> 32) as u32));
    (((bits >> 1) as i32 as f32 + 0.5) / (1u32 << 31) as f32).min(1.0 - f32::EPSILON / 2.0)
}

/// The waiting time for a uniform number. It is never less than that number.
#[inline(always)]
pub fn waiting_time(uniform: f32) -> f32 {
    -(-uniform).ln_1p()
}

/// MurmurHash3's 32-bit finaliser.
#[inline(always)]
fn scramble(bits: u32) -> u32 {
    let bits = (bits ^ (bits >> 16)).wrapping_mul(0x85eb_ca6b);
    let bits = (bits ^ (bits >> 13)).wrapping_mul(0xc2b2_ae35);
    bits ^ (bits >> 16)
}
