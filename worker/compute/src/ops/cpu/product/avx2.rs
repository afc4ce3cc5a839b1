//! Products on AVX2: weights are widened to f32 as they are loaded.

use std::{arch::x86_64::*, marker::PhantomData};

use half::{bf16, f16};

use super::{
    Product,
    tiles::{Arithmetic, Tile, compute},
};
use crate::ops::cpu::lanes::LANES;

pub struct Widening<Weight>(PhantomData<Weight>);

pub trait Widen {
    /// Columns `8 * half..8 * (half + 1)` at the first or second depth of a pair.
    unsafe fn load(pair: *const Self, depth: usize, half: usize) -> __m256;
}

impl Widen for bf16 {
    #[inline(always)]
    unsafe fn load(pair: *const Self, depth: usize, half: usize) -> __m256 {
        // SAFETY: the caller answers for the instructions and the pointer. The read is volatile so that
        // it is made again for the second depth: there is no register to keep it in.
        unsafe {
            let both = pair.cast::<__m256i>().add(half).read_volatile();
            let upper = _mm256_set1_epi32(0xffff_0000_u32 as i32);
            _mm256_castsi256_ps(if depth == 0 {
                _mm256_slli_epi32::<16>(both)
            } else {
                _mm256_and_si256(both, upper)
            })
        }
    }
}

impl Widen for f16 {
    #[inline(always)]
    unsafe fn load(pair: *const Self, depth: usize, half: usize) -> __m256 {
        // SAFETY: the caller answers for the instructions and the pointer.
        unsafe { _mm256_cvtph_ps(_mm_loadu_si128(pair.add(depth * LANES + half * 8).cast())) }
    }
}

impl Widen for f32 {
    #[inline(always)]
    unsafe fn load(pair: *const Self, depth: usize, half: usize) -> __m256 {
        // SAFETY: the caller answers for the instructions and the pointer.
        unsafe { _mm256_loadu_ps(pair.add(depth * LANES + half * 8)) }
    }
}

impl<Weight: Widen> Arithmetic for Widening<Weight> {
    type Operand = f32;
    type Weight = Weight;
    type Sums = [__m256; 2];

    /// 12 of the 16 registers hold sums, 2 weights, 1 a row's value and 1 the mask.
    const TILE_ROWS: usize = 6;
    const WIDE_TILE_ROWS: usize = 2;

    #[inline(always)]
    unsafe fn add_pair<const ROWS: usize, const PANELS: usize>(
        sums: &mut [[[__m256; 2]; PANELS]; ROWS],
        rows: [*const f32; ROWS],
        panels: [*const Weight; PANELS],
    ) {
        for depth in 0..2 {
            for (index, panel) in panels.into_iter().enumerate() {
                // SAFETY: the caller answers for the instructions and the pointers.
                unsafe {
                    let weights = [Weight::load(panel, depth, 0), Weight::load(panel, depth, 1)];
                    for (sums, row) in sums.iter_mut().zip(rows) {
                        let (value, [low, high]) = (_mm256_set1_ps(*row.add(depth)), sums[index]);
                        sums[index] = [
                            _mm256_fmadd_ps(value, weights[0], low),
                            _mm256_fmadd_ps(value, weights[1], high),
                        ];
                    }
                }
            }
        }
    }

    #[target_feature(enable = "avx2,fma,f16c")]
    unsafe fn tile<const ROWS: usize, const PANELS: usize>(product: &Product, tile: Tile) {
        // SAFETY: the caller's duties are those of `compute`.
        unsafe { compute::<Self, ROWS, PANELS>(product, tile) }
    }
}
