//! The kernels' source, and the sizes that it shares with the code that launches them.

use weft_core::blocks::BLOCK_TOKENS;
use weft_engine::executor::Term;

use crate::{Dtype, ops::zipf};

/// The values in one vector access.
pub const WIDE: usize = 8;
pub const WARP: usize = 32;
pub const ROW_THREADS: usize = 256;
pub const ATTENTION_THREADS: usize = 128;
/// So many query heads share each key that `attend_wide` reads.
pub const WIDE_QUERIES: usize = 4;
/// So many query heads share each key that `attend_large` reads.
pub const LARGE_QUERIES: usize = 2;
/// So many rows share each weight that `expert_linear` reads.
const EXPERT_ROWS: usize = 8;
pub const SAMPLER_THREADS: usize = 1024;

const FILES: [(&str, &str); 7] = [
    ("common.cuh", include_str!("common.cuh")),
    ("rows.cu", include_str!("rows.cu")),
    ("attention.cu", include_str!("attention.cu")),
    ("experts.cu", include_str!("experts.cu")),
    ("candidates.cuh", include_str!("candidates.cuh")),
    ("filters.cuh", include_str!("filters.cuh")),
    ("sampler.cu", include_str!("sampler.cu")),
];

/// All kernels for one dtype, as one translation unit.
pub fn source(dtype: Dtype) -> String {
    let sizes = [
        ("BLOCK_TOKENS", BLOCK_TOKENS),
        ("WIDE", WIDE),
        ("ROW_THREADS", ROW_THREADS),
        ("ATTENTION_THREADS", ATTENTION_THREADS),
        ("WIDE_QUERIES", WIDE_QUERIES),
        ("LARGE_QUERIES", LARGE_QUERIES),
        ("EXPERT_ROWS", EXPERT_ROWS),
        ("SAMPLER_THREADS", SAMPLER_THREADS),
        ("ZIPF_FITTED_TOKENS", zipf::FITTED_TOKENS),
    ];
    let sizes = sizes.map(|(name, size)| format!("constexpr int {name} = {size};\n")).concat();
    let files = FILES.map(|(name, text)| format!("#line 1 \"{name}\"\n{text}")).concat();
    format!("#define DTYPE_{dtype}\nconstexpr float TERM_LIMIT = {:e}f;\n{sizes}{files}", Term::LIMIT)
}
