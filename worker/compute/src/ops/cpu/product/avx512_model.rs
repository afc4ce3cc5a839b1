//! The AVX-512 products in plain arithmetic, to test their tiles and operands on any processor.

use std::marker::PhantomData;

use super::{
    Product, avx512,
    tiles::{Arithmetic, Tile, compute},
};
use crate::ops::cpu::{element::Element, lanes::LANES};

pub struct Model<Operand, Weight>(PhantomData<(Operand, Weight)>);

impl<Operand: Element, Weight: Element> Arithmetic for Model<Operand, Weight> {
    type Operand = Operand;
    type Weight = Weight;
    type Sums = [f32; LANES];

    const TILE_ROWS: usize = avx512::TILE_ROWS;
    const WIDE_TILE_ROWS: usize = avx512::TILE_ROWS;

    unsafe fn add_pair<const ROWS: usize, const PANELS: usize>(
        sums: &mut [[Self::Sums; PANELS]; ROWS],
        rows: [*const Operand; ROWS],
        panels: [*const Weight; PANELS],
    ) {
        for index in 0..ROWS * PANELS * 2 * LANES {
            let (row, panel) = (index / (2 * LANES * PANELS), index / (2 * LANES) % PANELS);
            let (depth, column) = (index / LANES % 2, index % LANES);
            // SAFETY: the caller answers for the pointers.
            let (value, weight) = unsafe {
                (rows[row].add(depth).read_unaligned(), *panels[panel].add(Weight::place(depth, column)))
            };
            sums[row][panel][column] += value.widen() * weight.widen();
        }
    }

    unsafe fn tile<const ROWS: usize, const PANELS: usize>(product: &Product, tile: Tile) {
        // SAFETY: the caller's duties are those of `compute`.
        unsafe { compute::<Self, ROWS, PANELS>(product, tile) }
    }
}
