//! Choosing the instruction set at run time.

use std::fmt;

/// An instruction set that this processor has. Nothing else can be constructed, which is what makes
/// the kernels safe to call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InstructionSet(pub(super) Level);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Level {
    Avx2,
    /// With the bf16 dot product.
    Avx512,
    /// The tiles and the rounding of `Avx512` in plain arithmetic, so that any machine can test them.
    #[cfg(test)]
    Avx512Model,
}

impl InstructionSet {
    /// The sets that this processor has, best first.
    pub fn available() -> Vec<Self> {
        let avx2 = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        let avx512 = is_x86_feature_detected!("avx512bf16")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl");
        let levels = [
            (Level::Avx512, avx2 && avx512),
            (Level::Avx2, avx2),
            #[cfg(test)]
            (Level::Avx512Model, avx2),
        ];
        levels.into_iter().filter(|&(_, present)| present).map(|(level, _)| Self(level)).collect()
    }

    pub fn is_avx2(self) -> bool {
        self.0 == Level::Avx2
    }

    /// Runs `work` compiled for this set. It and all that it calls must be `#[inline(always)]`.
    #[inline(always)]
    pub(super) fn run<T>(self, work: impl FnOnce() -> T) -> T {
        // SAFETY: `available` found the features of this level, and every level includes AVX2.
        unsafe { if self.0 == Level::Avx512 { with_avx512(work) } else { with_avx2(work) } }
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
fn with_avx2<T>(work: impl FnOnce() -> T) -> T {
    work()
}

#[target_feature(enable = "avx512f,avx512bf16,avx512bw,avx512dq,avx512vl")]
fn with_avx512<T>(work: impl FnOnce() -> T) -> T {
    work()
}

impl fmt::Display for InstructionSet {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(if self.is_avx2() { "AVX2" } else { "AVX-512" })
    }
}
