//! Asking the NVIDIA driver which GPUs there are.

use std::{fmt, path::Path};

use anyhow::{Result, anyhow, ensure};
use cudarc::driver::{
    DriverError,
    result::{self as driver, device},
    sys::{self, CUdevice_attribute::*, CUresult},
};

use super::compile::Capability;

/// libtorch is built for CUDA 13.0.
const OLDEST_DRIVER: i32 = 13_000;

#[derive(Clone, Debug)]
pub struct Card {
    pub index: usize,
    pub name: String,
    pub capability: Capability,
}

pub enum Discovery {
    /// At least one.
    Cards(Vec<Card>),
    /// Why the machine is taken to have none.
    None(&'static str),
}

/// A GPU that is there but can't be used is an error, so that nobody lands on the CPU unawares.
pub fn discover() -> Result<Discovery> {
    let without_driver = |reason| {
        ensure!(!Path::new("/dev/nvidiactl").exists(), "/dev/nvidiactl is there, but {reason}");
        Ok(Discovery::None(reason))
    };
    // SAFETY: the driver's library may be loaded at any time.
    if !unsafe { sys::is_culib_present() } {
        return without_driver("the NVIDIA driver's libcuda.so.1 is not installed");
    }
    let count = match driver::init().and_then(|()| device::get_count()) {
        Err(DriverError(CUresult::CUDA_ERROR_STUB_LIBRARY)) => {
            return without_driver("the libcuda.so on the library path is only a stub");
        }
        Ok(0) | Err(DriverError(CUresult::CUDA_ERROR_NO_DEVICE)) => {
            return Ok(Discovery::None("the NVIDIA driver shows this process no GPU"));
        }
        count => count.map_err(explain)?,
    };
    let mut version = 0;
    // SAFETY: the pointer is to an integer.
    unsafe { sys::cuDriverGetVersion(&raw mut version) }.result().map_err(explain)?;
    ensure!(
        version >= OLDEST_DRIVER,
        "the NVIDIA driver supports CUDA {}.{}, and libtorch needs 13.0 (driver 580)",
        version / 1000,
        version % 1000 / 10
    );
    Ok(Discovery::Cards((0..count).map(card).collect::<Result<_, _>>().map_err(explain)?))
}

fn card(index: i32) -> Result<Card, DriverError> {
    let handle = device::get(index)?;
    // SAFETY: the driver has just given this handle.
    let attribute = |attribute| unsafe { device::get_attribute(handle, attribute) };
    let capability = 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
        + attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
    Ok(Card { index: index as usize, name: device::get_name(handle)?, capability })
}

pub(super) fn explain(DriverError(code): DriverError) -> anyhow::Error {
    anyhow!("the NVIDIA driver reports {code:?}")
}

impl fmt::Display for Card {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self { index, name, capability } = self;
        write!(formatter, "GPU {index} ({name}, compute {}.{})", capability / 10, capability % 10)
    }
}
