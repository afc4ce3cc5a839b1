//! The stored number formats, and the panel: the layout in which products read them.
//!
//! A panel holds 16 columns of a matrix, for every depth (the index that a product sums over). bf16 panels
//! interleave each pair of depths, so that one 64-byte line feeds a dot-product instruction, or splits
//! into two f32 vectors by a shift and a mask. Other panels simply hold one depth after another.

use half::{bf16, f16};

use super::lanes::LANES;

pub trait Element: bytemuck::Pod + Send + Sync {
    /// Where a value lies in its panel.
    #[inline(always)]
    fn place(depth: usize, column: usize) -> usize {
        depth * LANES + column
    }

    fn narrow(value: f32) -> Self;
    fn widen(self) -> f32;
}

impl Element for bf16 {
    #[inline(always)]
    fn place(depth: usize, column: usize) -> usize {
        depth / 2 * 2 * LANES + column * 2 + depth % 2
    }

    /// Rounds to the nearest even without a branch, so that it vectorises.
    #[inline(always)]
    fn narrow(value: f32) -> Self {
        let bits = if value.is_nan() { f32::NAN } else { value }.to_bits();
        Self::from_bits(((bits + 0x7fff + (bits >> 16 & 1)) >> 16) as u16)
    }

    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }
}

impl Element for f16 {
    #[inline(always)]
    fn narrow(value: f32) -> Self {
        Self::from_f32(value)
    }

    #[inline(always)]
    fn widen(self) -> f32 {
        self.to_f32()
    }
}

impl Element for f32 {
    #[inline(always)]
    fn narrow(value: f32) -> Self {
        value
    }

    #[inline(always)]
    fn widen(self) -> f32 {
        self
    }
}

/// Evaluates an expression with `$element` naming the Rust type of a dtype.
macro_rules! with_element {
    ($dtype:expr, $element:ident => $body:expr) => {
        match $dtype {
            crate::Dtype::Bf16 => {
                type $element = half::bf16;
                $body
            }
            crate::Dtype::F16 => {
                type $element = half::f16;
                $body
            }
            crate::Dtype::F32 => {
                type $element = f32;
                $body
            }
        }
    };
}
pub(super) use with_element;
