//! The number formats of weights and of the KV cache.

use std::fmt;

use half::{bf16, f16};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dtype {
    Bf16,
    F16,
    F32,
}

impl Dtype {
    pub const ALL: [Self; 3] = [Self::Bf16, Self::F16, Self::F32];

    pub fn bytes(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }

    /// The nearest number that this format has.
    pub fn round(self, number: f32) -> f32 {
        match self {
            Self::Bf16 => bf16::from_f32(number).into(),
            Self::F16 => f16::from_f32(number).into(),
            Self::F32 => number,
        }
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::Bf16 => "bf16",
            Self::F16 => "f16",
            Self::F32 => "f32",
        })
    }
}
