//! The one matrix product behind linear layers and both halves of attention.
//!
//! It multiplies rows of f32 by panels (see [`super::element`]). Each result is a single chain of
//! multiply-adds in the order of depth, whichever tile computes it, so the batch can't change it.

mod avx2;
mod avx512;
#[cfg(test)]
mod avx512_model;
pub mod mxfp4;
mod tiles;

use std::{borrow::Cow, ops::Range};

use half::{bf16, f16};
use weft_core::model::architecture::MXFP4_GROUP;

use super::{
    element::Element,
    instructions::{InstructionSet, Level},
    lanes::LANES,
    pool::Disjoint,
};
use crate::Dtype;

/// The product for one instruction set and dtype.
#[derive(Clone, Copy)]
pub struct Multiplier {
    instructions: InstructionSet,
    /// The bytes of a panel for each 32 depths.
    group_bytes: usize,
    kernel: unsafe fn(&Product),
    /// The most rows in a tile. Work that is cut at multiples of it keeps all tiles full.
    pub tile_rows: usize,
    rounds_rows: bool,
}

/// Rows in the form that a multiplier reads.
pub struct Operand<'a> {
    bytes: Cow<'a, [u8]>,
    row_bytes: usize,
}

/// Panels, each of which may lie in several segments along its depth.
#[derive(Clone, Copy)]
pub struct Panels<'a> {
    pub bytes: &'a [u8],
    /// A segment of a panel starts at the sum of their two offsets.
    pub offsets: &'a [usize],
    pub segment_offsets: &'a [usize],
    /// Even.
    pub segment_depth: usize,
    /// The depth of the rows at which the panels begin. Unless it is 0, the target holds the sums up to it.
    pub first_depth: usize,
}

/// Where results go: 16 values for each row and panel.
#[derive(Clone, Copy)]
pub struct Target {
    start: *mut f32,
    stride: usize,
}

impl Target {
    /// The place of some rows and panels among results whose rows lie `stride` apart.
    pub fn within(
        results: &Disjoint<f32>,
        stride: usize,
        rows: &Range<usize>,
        first_panel: usize,
        panels: usize,
    ) -> Self {
        let span = (rows.len() - 1) * stride + panels * LANES;
        Self { start: results.pointer(rows.start * stride + first_panel * LANES, span), stride }
    }
}

struct Product<'a> {
    rows: *const u8,
    row_bytes: usize,
    row_count: usize,
    panels: Panels<'a>,
    target: Target,
}

impl Multiplier {
    pub fn new(instructions: InstructionSet, dtype: Dtype) -> Self {
        fn of<A: tiles::Arithmetic>(instructions: InstructionSet) -> Multiplier {
            let rounds_rows = size_of::<A::Operand>() == size_of::<bf16>();
            Multiplier {
                instructions,
                group_bytes: MXFP4_GROUP * LANES * size_of::<A::Weight>(),
                kernel: tiles::multiply::<A>,
                tile_rows: A::TILE_ROWS,
                rounds_rows,
            }
        }
        let new = match (instructions.0, dtype) {
            (Level::Avx2, Dtype::Bf16) => of::<avx2::Widening<bf16>>,
            (Level::Avx2, Dtype::F16) => of::<avx2::Widening<f16>>,
            (Level::Avx2, Dtype::F32) => of::<avx2::Widening<f32>>,
            (Level::Avx512, Dtype::Bf16) => of::<avx512::DotProduct>,
            (Level::Avx512, Dtype::F16) => of::<avx512::Widening<f16>>,
            (Level::Avx512, Dtype::F32) => of::<avx512::Widening<f32>>,
            #[cfg(test)]
            (Level::Avx512Model, Dtype::Bf16) => of::<avx512_model::Model<bf16, bf16>>,
            #[cfg(test)]
            (Level::Avx512Model, Dtype::F16) => of::<avx512_model::Model<f32, f16>>,
            #[cfg(test)]
            (Level::Avx512Model, Dtype::F32) => of::<avx512_model::Model<f32, f32>>,
        };
        new(instructions)
    }

    pub fn mxfp4(instructions: InstructionSet) -> Self {
        Self {
            instructions,
            group_bytes: mxfp4::GROUP_BYTES,
            kernel: mxfp4::multiply,
            tile_rows: mxfp4::TILE_ROWS,
            rounds_rows: false,
        }
    }

    pub fn panel_bytes(&self, depth: usize) -> usize {
        depth * self.group_bytes / MXFP4_GROUP
    }

    /// Prepares rows that lie `stride` apart. The bf16 dot product needs them rounded to bf16.
    pub fn operand<'a>(&self, values: &'a [f32], stride: usize) -> Operand<'a> {
        if !self.rounds_rows {
            return Operand {
                bytes: Cow::Borrowed(bytemuck::cast_slice(values)),
                row_bytes: stride * size_of::<f32>(),
            };
        }
        let mut rounded = vec![[0; size_of::<bf16>()]; values.len()];
        self.instructions.run(
            #[inline(always)]
            || {
                for (rounded, &value) in rounded.iter_mut().zip(values) {
                    *rounded = bf16::narrow(value).to_ne_bytes();
                }
            },
        );
        Operand { bytes: Cow::Owned(rounded.into_flattened()), row_bytes: stride * size_of::<bf16>() }
    }

    /// Multiplies some of the operand's rows by the panels.
    ///
    /// # Safety
    /// The target must have room for the results, and no other thread may use that room meanwhile.
    pub unsafe fn multiply(&self, operand: &Operand, rows: Range<usize>, panels: Panels, target: Target) {
        let value_bytes = if self.rounds_rows { size_of::<bf16>() } else { size_of::<f32>() };
        assert!(
            (panels.first_depth + panels.segment_offsets.len() * panels.segment_depth) * value_bytes
                <= operand.row_bytes
        );
        let furthest = |offsets: &[usize]| offsets.iter().copied().max().unwrap_or(0);
        let segment_bytes = self.panel_bytes(panels.segment_depth);
        assert!(
            furthest(panels.offsets) + furthest(panels.segment_offsets) + segment_bytes <= panels.bytes.len()
        );

        let product = Product {
            rows: operand.bytes[rows.start * operand.row_bytes..rows.end * operand.row_bytes]
                [panels.first_depth * value_bytes..]
                .as_ptr(),
            row_bytes: operand.row_bytes,
            row_count: rows.len(),
            panels,
            target,
        };
        // SAFETY: the processor has the kernel's instructions, the reads were checked above, and the
        // caller answers for the writes.
        unsafe { (self.kernel)(&product) }
    }
}
