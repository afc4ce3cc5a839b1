//! Cutting a product into tiles whose sums fit the registers.

use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};

use super::Product;
use crate::ops::cpu::lanes::LANES;

/// How far ahead a panel's later segments are fetched.
const SEGMENTS_AHEAD: usize = 4;

/// One instruction set's way of multiplying one dtype.
///
/// Every method needs the processor to have the instructions, and the pointers to be valid.
pub trait Arithmetic: Sized {
    /// What the rows hold.
    type Operand;
    /// What the panels hold.
    type Weight;
    /// 16 running sums.
    type Sums: Copy + bytemuck::Zeroable;

    const TILE_ROWS: usize;
    /// Tiles of up to so many rows take two panels, so that enough sums are in flight to hide latency.
    const WIDE_TILE_ROWS: usize;

    /// Adds the products of two depths.
    unsafe fn add_pair<const ROWS: usize, const PANELS: usize>(
        sums: &mut [[Self::Sums; PANELS]; ROWS],
        rows: [*const Self::Operand; ROWS],
        panels: [*const Self::Weight; PANELS],
    );

    /// Calls [`compute`] with the instructions enabled. Each tile is a function of its own, so that all
    /// registers are free for it.
    unsafe fn tile<const ROWS: usize, const PANELS: usize>(product: &Product, tile: Tile);
}

#[derive(Clone, Copy)]
pub struct Tile {
    first_row: usize,
    first_panel: usize,
    /// The tiles of a panel take turns at fetching the next panel, so that memory stays busy throughout.
    turn: usize,
    /// The bytes that each fetches for a pair of depths.
    fetch_step: usize,
}

pub unsafe fn multiply<A: Arithmetic>(product: &Product) {
    if product.row_count == 0 {
        return;
    }
    // Rows are spread evenly, since a last tile of few rows would be slow.
    let turns = product.row_count.div_ceil(A::TILE_ROWS);
    let (fewest_rows, longer_turns) = (product.row_count / turns, product.row_count % turns);
    let fetch_step = (2 * LANES * size_of::<A::Weight>()).div_ceil(turns);
    let may_be_wide = product.row_count.div_ceil(turns) <= A::WIDE_TILE_ROWS;
    let mut first_panel = 0;
    while first_panel < product.panels.offsets.len() {
        let is_wide = may_be_wide && first_panel + 1 < product.panels.offsets.len();
        let mut first_row = 0;
        for turn in 0..turns {
            let rows = fewest_rows + usize::from(turn < longer_turns);
            // SAFETY: the tile lies within the product, for which the caller answers.
            unsafe { kernel::<A>(rows, is_wide)(product, Tile { first_row, first_panel, turn, fetch_step }) };
            first_row += rows;
        }
        first_panel += 1 + usize::from(is_wide);
    }
}

#[inline(always)]
fn kernel<A: Arithmetic>(rows: usize, is_wide: bool) -> unsafe fn(&Product, Tile) {
    macro_rules! tiles {
        ($($rows:literal)*) => {
            match rows {
                $($rows if const { $rows <= A::WIDE_TILE_ROWS } && is_wide => A::tile::<$rows, 2>,)*
                $($rows if const { $rows <= A::TILE_ROWS } => A::tile::<$rows, 1>,)*
                _ => unreachable!("no tile has {rows} rows"),
            }
        };
    }
    tiles!(1 2 3 4 5 6 7 8)
}

#[inline(always)]
pub unsafe fn compute<A: Arithmetic, const ROWS: usize, const PANELS: usize>(product: &Product, tile: Tile) {
    let Product { panels, target, .. } = product;
    let (base, pairs) = (panels.bytes.as_ptr(), panels.segment_depth / 2);
    let pair_bytes = 2 * LANES * size_of::<A::Weight>();
    let own: [usize; PANELS] = std::array::from_fn(|panel| panels.offsets[tile.first_panel + panel]);
    // After the last panel comes what follows it in memory, which for weights is the next task's.
    let next: [usize; PANELS] = std::array::from_fn(|panel| {
        let next = panels.offsets.get(tile.first_panel + PANELS + panel);
        next.copied().unwrap_or(own[panel] + PANELS * pairs * pair_bytes)
    });

    let results = |row: usize| {
        let start = (tile.first_row + row) * target.stride + tile.first_panel * LANES;
        target.start.wrapping_add(start).cast::<[A::Sums; PANELS]>()
    };
    let mut sums = [[bytemuck::Zeroable::zeroed(); PANELS]; ROWS];
    if panels.first_depth > 0 {
        // SAFETY: the caller answers for the target, and `Sums` is 16 values of f32.
        sums = std::array::from_fn(|row| unsafe { results(row).read_unaligned() });
    }
    let mut first_row = product.rows.wrapping_add(tile.first_row * product.row_bytes);
    for (index, &segment) in panels.segment_offsets.iter().enumerate() {
        let (fetched, fetched_segment) = match panels.segment_offsets.get(index + SEGMENTS_AHEAD) {
            Some(&later) => (own, later),
            None => (
                next,
                panels.segment_offsets[(index + SEGMENTS_AHEAD - panels.segment_offsets.len()).min(index)],
            ),
        };
        let mut reading = base.wrapping_add(segment);
        let mut fetching = base.wrapping_add(fetched_segment + tile.turn * pairs * tile.fetch_step);
        for _ in 0..pairs {
            let rows = std::array::from_fn(|row| first_row.wrapping_add(row * product.row_bytes).cast());
            // SAFETY: a prefetch may name any address. The caller answers for the rows and panels.
            unsafe {
                for offset in fetched {
                    _mm_prefetch::<_MM_HINT_T0>(fetching.wrapping_add(offset).cast());
                }
                A::add_pair(&mut sums, rows, own.map(|offset| reading.wrapping_add(offset).cast()));
            }
            first_row = first_row.wrapping_add(2 * size_of::<A::Operand>());
            reading = reading.wrapping_add(pair_bytes);
            fetching = fetching.wrapping_add(tile.fetch_step);
        }
    }
    for (row, sums) in sums.into_iter().enumerate() {
        // SAFETY: as for the read above.
        unsafe { results(row).write_unaligned(sums) };
    }
}
