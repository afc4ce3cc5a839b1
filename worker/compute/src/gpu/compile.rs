//! Compiling the kernels with NVRTC, which needs no GPU, and keeping the result on disk.

use std::{
    ffi::{CStr, CString},
    fs,
    io::Write,
    path::Path,
};

use anyhow::{Context, Result, bail};
use cudarc::nvrtc::{result as nvrtc, sys};

use super::Libraries;

/// Products are fused only where the source says `fmaf`, so a GPU rounds as the tests on the host do.
const OPTIONS: [&str; 3] = ["--std=c++17", "--fmad=false", "--device-as-default-execution-space"];

/// A compute capability: 90 is 9.0.
pub type Capability = i32;

impl Libraries {
    pub fn nvrtc_version(&self) -> Result<String> {
        let (mut major, mut minor) = (0, 0);
        // SAFETY: both pointers are to integers.
        unsafe { sys::nvrtcVersion(&raw mut major, &raw mut minor) }.result()?;
        Ok(format!("{major}.{minor}"))
    }

    /// Machine code from the folder `cache`, or else from the compiler.
    ///
    /// A file starts with the hash of the rest, since the driver would run a damaged one.
    pub fn cubin(&self, source: &str, capability: Capability, cache: &Path) -> Result<Vec<u8>> {
        let key = blake3::hash(format!("{} {OPTIONS:?} {source}", self.nvrtc_version()?).as_bytes());
        let path = cache.join(format!("sm{capability}-{}.cubin", &key.to_hex()[..32]));
        if let Ok(file) = fs::read(&path)
            && let Some((hash, cubin)) = file.split_first_chunk()
            && blake3::hash(cubin).as_bytes() == hash
        {
            return Ok(cubin.into());
        }
        let cubin = compile(source, capability)
            .with_context(|| format!("cannot compile the kernels for sm_{capability}"))?;
        let keep = || {
            fs::create_dir_all(cache)?;
            let mut file = tempfile::NamedTempFile::new_in(cache)?;
            file.write_all(&[blake3::hash(&cubin).as_bytes(), &cubin[..]].concat())?;
            anyhow::Ok(file.persist(&path)?)
        };
        if let Err(error) = keep() {
            tracing::warn!("cannot keep the compiled kernels in {}: {error}", cache.display());
        }
        Ok(cubin)
    }
}

struct Program(sys::nvrtcProgram);

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: the program exists, and is not used again.
        let _ = unsafe { nvrtc::destroy_program(self.0) };
    }
}

fn compile(source: &str, capability: Capability) -> Result<Vec<u8>> {
    let source = CString::new(source)?;
    let program = Program(nvrtc::create_program(&source, Some(c"kernels.cu"))?);
    let architecture = format!("--gpu-architecture=sm_{capability}");
    let options = [&OPTIONS[..], &[&architecture]].concat();
    // SAFETY: the program exists, its log is a C string, and the buffer has the size that NVRTC asks for.
    unsafe {
        if let Err(error) = nvrtc::compile_program(program.0, &options) {
            let log = nvrtc::get_program_log(program.0)?;
            bail!("{:?}: {}", error.0, CStr::from_ptr(log.as_ptr()).to_string_lossy());
        }
        let mut size = 0;
        sys::nvrtcGetCUBINSize(program.0, &raw mut size).result()?;
        let mut cubin = vec![0u8; size];
        sys::nvrtcGetCUBIN(program.0, cubin.as_mut_ptr().cast()).result()?;
        Ok(cubin)
    }
}
