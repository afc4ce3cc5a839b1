//! NVIDIA's driver and libraries. This is the code that only a machine with a GPU can run to the end.

mod compile;
mod device;
mod discover;
mod libraries;
mod nccl;
mod shim;

use anyhow::{Context, Result};
use parking_lot::Mutex;

pub use self::{
    device::Gpu,
    discover::{Card, Discovery, discover},
    libraries::{Libraries, libtorch_folder},
    nccl::{Member, Nccl},
};

/// Held for a capture, and for emptying libtorch's allocator, which reaches into every card and may not overlap one.
static CAPTURE: Mutex<()> = Mutex::new(());

/// The queue of one thread's work on one card. It can't leave that thread, and libtorch never destroys it.
#[derive(Clone, Copy)]
pub struct Stream {
    pub location: tch::Device,
    handle: shim::Handle,
}

impl Card {
    /// Sends all that this thread does in libtorch from now on to a stream of its own on this card.
    pub fn enter(&self) -> Result<Stream> {
        let (shim, mut handle) = (&Libraries::load()?.shim, std::ptr::null_mut());
        // SAFETY: the shim writes one handle.
        let entered = unsafe { (shim.enter)(self.index as i32, &raw mut handle) }.result();
        entered.with_context(|| format!("cannot use {self}"))?;
        Ok(Stream { location: tch::Device::Cuda(self.index), handle })
    }

    /// Enters the card, and returns the bytes that are free there.
    pub fn free_memory(&self) -> Result<u64> {
        self.enter()?;
        let (_alone, mut free) = (CAPTURE.lock(), 0);
        // SAFETY: the shim writes one size.
        unsafe { (Libraries::load()?.shim.free_memory)(&raw mut free) }.result()?;
        Ok(free as u64)
    }
}
