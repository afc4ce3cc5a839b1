//! Loading the CUDA libraries that come with libtorch.
//!
//! The binary links none of them, so it runs where they are not installed, and costs a CPU server no memory.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::LazyLock,
};

use anyhow::{Context, Result, anyhow};
use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use super::shim::Shim;

/// Proof that libtorch's CUDA half, NCCL and NVRTC are loaded, without which cudarc would panic.
pub struct Libraries {
    pub(super) shim: Shim,
}

impl Libraries {
    /// libtorch looks only once whether it has a CUDA half, so this must come before any use of it.
    pub fn load() -> Result<&'static Self> {
        static LOADED: LazyLock<Result<Libraries>> = LazyLock::new(|| {
            let folder = libtorch_folder()?;
            open(&folder.join("libtorch_cuda.so"))?;
            // NVRTC and cudarc ask for these by name, which finds them once they are loaded.
            for name in ["libnvrtc-builtins.so.13.0", "libnvrtc.so.13"] {
                let in_wheel = folder.join("../../nvidia/cu13/lib").join(name);
                open(if in_wheel.exists() { &in_wheel } else { Path::new(name) })?;
            }
            Ok(Libraries { shim: Shim::load()? })
        });
        LOADED.as_ref().map_err(|error| {
            anyhow!(
                "cannot load the CUDA libraries, which `scripts/setup.sh cuda` installs, and which the archive and \
                 the image named cuda have: {error:#}"
            )
        })
    }
}

/// Where the loader found libtorch.
pub fn libtorch_folder() -> Result<PathBuf> {
    let maps = fs::read_to_string("/proc/self/maps").context("cannot read /proc/self/maps")?;
    let folder = maps.lines().find_map(|line| line[line.find('/')?..].strip_suffix("/libtorch_cpu.so"));
    Ok(folder.context("libtorch_cpu.so is not loaded")?.into())
}

/// Loads a library for good. A missing symbol is an error now, and not a crash in the middle of a step.
pub(super) fn open(path: &Path) -> Result<&'static libloading::Library> {
    // SAFETY: these are libtorch's, NVIDIA's and Weft's own libraries, which may be loaded at any time.
    let library = unsafe { Library::open(Some(path), RTLD_NOW | RTLD_LOCAL) }?;
    Ok(Box::leak(Box::new(library.into())))
}
