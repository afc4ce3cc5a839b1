//! The device flags.

use std::num::NonZeroUsize;

use crate::Dtype;

#[derive(Clone, Copy, Debug, clap::Args)]
#[command(next_help_heading = "Device")]
pub struct DeviceOptions {
    /// Where the model runs. auto takes the GPU if the machine has one.
    #[arg(long, default_value = "auto")]
    pub device: DeviceChoice,
    /// The format of the weights and the KV cache. auto takes the checkpoint's.
    #[arg(long, default_value = "auto")]
    pub dtype: DtypeChoice,
    /// CPU threads for each worker [default: an equal share of the cores]
    #[arg(long, value_name = "N")]
    pub threads: Option<NonZeroUsize>,
    /// The KV cache of each worker, or of each GPU [default: up to 4GiB on a CPU, the free memory on a GPU]
    #[arg(long, value_name = "SIZE", value_parser = |text: &str| parse_size::parse_size(text))]
    pub kv_cache: Option<u64>,
    /// tuned is fast, and on a CPU exactly reproducible. avx2 is tuned without AVX-512, so that
    /// processors with and without it give the same replies. reference is plain libtorch.
    #[arg(long, default_value = "tuned")]
    pub kernels: Kernels,
    /// Launches a decode step's kernels one by one instead of replaying a CUDA graph.
    #[arg(long)]
    pub no_graphs: bool,
    /// Puts all workers and ranks on the first GPU, for trying them out. Ranks then add up through the host.
    #[arg(long)]
    pub share_gpu: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum DeviceChoice {
    Auto,
    Cpu,
    Cuda,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum DtypeChoice {
    Auto,
    Bf16,
    F16,
    F32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Kernels {
    Tuned,
    Avx2,
    Reference,
}

impl DtypeChoice {
    pub fn or(self, of_checkpoint: Dtype) -> Dtype {
        match self {
            Self::Auto => of_checkpoint,
            Self::Bf16 => Dtype::Bf16,
            Self::F16 => Dtype::F16,
            Self::F32 => Dtype::F32,
        }
    }
}
