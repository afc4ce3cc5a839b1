//! The product with MXFP4 weights, which stay at four bits in memory.
//!
//! A panel holds 16 columns. For each group of 32 depths it has four lines, and then the columns' scales.
//! A line has a word for each column, with eight depths in the order in which they are published. Each group
//! is summed by itself, then scaled and added to the result, in one order whatever the tile.

use std::arch::x86_64::*;

use weft_core::model::architecture::MXFP4_GROUP;

use super::Product;
use crate::ops::{MXFP4_DOUBLED, cpu::lanes::LANES};

const WORD_BYTES: usize = 4;
const WORD_DEPTHS: usize = 8;
const LINES: usize = MXFP4_GROUP / WORD_DEPTHS;
const LINE_BYTES: usize = LANES * WORD_BYTES;
pub const GROUP_BYTES: usize = LINES * LINE_BYTES + LANES;
pub const TILE_ROWS: usize = 4;
/// A weight is decoded as twice its value, in the top byte of a word.
const UNIT: f32 = 1.0 / (1 << 25) as f32;

/// `blocks` and `scales` begin at the panel's first column.
pub fn pack_panel(blocks: &[u8], scales: &[u8], panel: &mut [u8]) {
    let groups = panel.len() / GROUP_BYTES;
    let words = blocks.as_chunks::<WORD_BYTES>().0;
    for (group, packed) in panel.as_chunks_mut::<GROUP_BYTES>().0.iter_mut().enumerate() {
        for column in 0..LANES.min(scales.len() / groups) {
            let source = column * groups + group;
            for line in 0..LINES {
                packed.as_chunks_mut().0[line * LANES + column] = words[source * LINES + line];
            }
            packed[LINES * LINE_BYTES + column] = scales[source];
        }
    }
}

/// The processor must have AVX2, and the product's pointers must be valid.
pub(super) unsafe fn multiply(product: &Product) {
    let offsets = product.panels.offsets;
    // One or two rows take two panels, so that enough sums are in flight to hide latency.
    let at_once = if product.row_count <= 2 { 2 } else { 1 };
    for (index, panels) in offsets.chunks(at_once).enumerate() {
        for first_row in (0..product.row_count).step_by(TILE_ROWS) {
            let kernel = match (panels.len(), product.row_count - first_row) {
                (2, 1) => tile::<1, 4>,
                (2, _) => tile::<2, 4>,
                (_, 1) => tile::<1, 2>,
                (_, 2) => tile::<2, 2>,
                (_, 3) => tile::<3, 2>,
                _ => tile::<TILE_ROWS, 2>,
            };
            // SAFETY: the tile lies within the product, for which the caller answers.
            unsafe { kernel(product, first_row, index * at_once) };
        }
    }
}

/// A strip is half a panel: the eight columns of one register.
#[target_feature(enable = "avx2,fma")]
unsafe fn tile<const ROWS: usize, const STRIPS: usize>(
    product: &Product,
    first_row: usize,
    first_panel: usize,
) {
    let Product { panels, target, row_bytes, .. } = *product;
    let groups = panels.segment_depth / MXFP4_GROUP;
    let starts: [_; STRIPS] =
        std::array::from_fn(|strip| panels.bytes[panels.offsets[first_panel + strip / 2]..].as_ptr());
    let rows: [_; ROWS] =
        std::array::from_fn(|row| product.rows.wrapping_add((first_row + row) * row_bytes).cast::<f32>());
    let table = _mm256_broadcastsi128_si256(bytemuck::cast(MXFP4_DOUBLED));
    let mut totals = [[_mm256_setzero_ps(); STRIPS]; ROWS];
    for group in 0..groups {
        let mut sums = [[_mm256_setzero_ps(); STRIPS]; ROWS];
        let start = |strip: usize| starts[strip].wrapping_add(group * GROUP_BYTES);
        // SAFETY: a prefetch may name any address. The caller answers for the rows and panels.
        unsafe {
            for strip in (0..STRIPS).step_by(2) {
                let later = start(strip).wrapping_add(STRIPS / 2 * groups * GROUP_BYTES);
                (0..=LINES).for_each(|line| {
                    _mm_prefetch::<_MM_HINT_T1>(later.wrapping_add(line * LINE_BYTES).cast())
                });
            }
            for line in 0..LINES {
                let words: [_; STRIPS] =
                    std::array::from_fn(|strip| start(strip).add(line * LINE_BYTES + strip % 2 * 32));
                let values = rows.map(|row| row.add(group * MXFP4_GROUP + line * WORD_DEPTHS));
                add_half::<ROWS, STRIPS, 0>(&mut sums, values, words, table);
                add_half::<ROWS, STRIPS, 4>(&mut sums, values.map(|values| values.add(1)), words, table);
            }
            for strip in 0..STRIPS {
                let powers = _mm256_cvtepu8_epi32(_mm_loadl_epi64(
                    start(strip).add(LINES * LINE_BYTES + strip % 2 * 8).cast(),
                ));
                let scales = _mm256_castsi256_ps(_mm256_slli_epi32::<23>(powers));
                for row in 0..ROWS {
                    totals[row][strip] = _mm256_fmadd_ps(sums[row][strip], scales, totals[row][strip]);
                }
            }
        }
    }
    for (row, totals) in totals.into_iter().enumerate() {
        let results = totals.map(|total| _mm256_mul_ps(total, _mm256_set1_ps(UNIT)));
        let start = (first_row + row) * target.stride + first_panel * LANES;
        // SAFETY: the caller answers for the target.
        unsafe { target.start.add(start).cast::<[__m256; STRIPS]>().write_unaligned(results) };
    }
}

/// Adds the products of the four depths that lie `SHIFT` bits up in the bytes of a word.
#[inline(always)]
unsafe fn add_half<const ROWS: usize, const STRIPS: usize, const SHIFT: i32>(
    sums: &mut [[__m256; STRIPS]; ROWS],
    values: [*const f32; ROWS],
    words: [*const u8; STRIPS],
    table: __m256i,
) {
    // SAFETY: the caller answers for the instructions and the pointers.
    unsafe {
        let mut doubled = [table; STRIPS];
        for strip in 0..STRIPS {
            let codes = _mm256_srli_epi32::<SHIFT>(_mm256_loadu_si256(words[strip].cast()));
            doubled[strip] = _mm256_shuffle_epi8(table, _mm256_and_si256(codes, _mm256_set1_epi8(0xf)));
        }
        for byte in 0..WORD_BYTES {
            // A shuffle clears the bytes whose index has its top bit set.
            let word = |first: i32| (first + byte as i32) << 24 | 0x80_8080;
            let to_top = _mm256_broadcastsi128_si256(_mm_setr_epi32(word(0), word(4), word(8), word(12)));
            for strip in 0..STRIPS {
                let weights = _mm256_cvtepi32_ps(_mm256_shuffle_epi8(doubled[strip], to_top));
                for row in 0..ROWS {
                    sums[row][strip] = _mm256_fmadd_ps(
                        _mm256_set1_ps(*values[row].add(2 * byte)),
                        weights,
                        sums[row][strip],
                    );
                }
            }
        }
    }
}
