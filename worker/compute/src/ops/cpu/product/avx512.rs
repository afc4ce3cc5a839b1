//! Products on AVX-512: the dot-product instruction for bf16, and f32 arithmetic for the other dtypes.

use std::{arch::x86_64::*, marker::PhantomData, mem::transmute};

use half::{bf16, f16};

use super::{
    Product,
    tiles::{Arithmetic, Tile, compute},
};
use crate::ops::cpu::lanes::LANES;

/// 8 rows by 2 panels are 16 sums, which hide the latency of both instructions and leave registers free.
pub const TILE_ROWS: usize = 8;

pub struct DotProduct;

pub struct Widening<Weight>(PhantomData<Weight>);

pub trait Widen {
    unsafe fn load(columns: *const Self) -> __m512;
}

impl Widen for f16 {
    #[inline(always)]
    unsafe fn load(columns: *const Self) -> __m512 {
        // SAFETY: the caller answers for the instructions and the pointer.
        unsafe { _mm512_cvtph_ps(_mm256_loadu_si256(columns.cast())) }
    }
}

impl Widen for f32 {
    #[inline(always)]
    unsafe fn load(columns: *const Self) -> __m512 {
        // SAFETY: the caller answers for the instructions and the pointer.
        unsafe { _mm512_loadu_ps(columns) }
    }
}

impl Arithmetic for DotProduct {
    type Operand = bf16;
    type Weight = bf16;
    type Sums = __m512;

    const TILE_ROWS: usize = TILE_ROWS;
    const WIDE_TILE_ROWS: usize = TILE_ROWS;

    #[inline(always)]
    unsafe fn add_pair<const ROWS: usize, const PANELS: usize>(
        sums: &mut [[__m512; PANELS]; ROWS],
        rows: [*const bf16; ROWS],
        panels: [*const bf16; PANELS],
    ) {
        for (sums, row) in sums.iter_mut().zip(rows) {
            // SAFETY: the caller answers for the instructions and the pointers. Any 64 bytes are 32 bf16.
            unsafe {
                let pair =
                    transmute::<__m512i, __m512bh>(_mm512_set1_epi32(row.cast::<i32>().read_unaligned()));
                for (sum, panel) in sums.iter_mut().zip(panels) {
                    *sum = _mm512_dpbf16_ps(*sum, pair, panel.cast::<__m512bh>().read_unaligned());
                }
            }
        }
    }

    #[target_feature(enable = "avx512f,avx512bf16")]
    unsafe fn tile<const ROWS: usize, const PANELS: usize>(product: &Product, tile: Tile) {
        // SAFETY: the caller's duties are those of `compute`.
        unsafe { compute::<Self, ROWS, PANELS>(product, tile) }
    }
}

impl<Weight: Widen> Arithmetic for Widening<Weight> {
    type Operand = f32;
    type Weight = Weight;
    type Sums = __m512;

    const TILE_ROWS: usize = TILE_ROWS;
    const WIDE_TILE_ROWS: usize = TILE_ROWS;

    #[inline(always)]
    unsafe fn add_pair<const ROWS: usize, const PANELS: usize>(
        sums: &mut [[__m512; PANELS]; ROWS],
        rows: [*const f32; ROWS],
        panels: [*const Weight; PANELS],
    ) {
        for depth in 0..2 {
            for (sums, row) in sums.iter_mut().zip(rows) {
                for (sum, panel) in sums.iter_mut().zip(panels) {
                    // SAFETY: the caller answers for the instructions and the pointers.
                    *sum = unsafe {
                        _mm512_fmadd_ps(
                            _mm512_set1_ps(*row.add(depth)),
                            Weight::load(panel.add(depth * LANES)),
                            *sum,
                        )
                    };
                }
            }
        }
    }

    #[target_feature(enable = "avx512f")]
    unsafe fn tile<const ROWS: usize, const PANELS: usize>(product: &Product, tile: Tile) {
        // SAFETY: the caller's duties are those of `compute`.
        unsafe { compute::<Self, ROWS, PANELS>(product, tile) }
    }
}
