//! Loading `shim.cpp`, which the build script compiles and this binary carries.

use std::{
    ffi::{CStr, c_char, c_int, c_void},
    fs::File,
    io::{self, Write},
    os::fd::{FromRawFd, IntoRawFd},
};

use anyhow::{Result, bail, ensure};

use super::libraries::open;

const IMAGE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/shim.so"));

/// A pointer to an `at::Tensor`, or to another of the shim's objects.
pub type Handle = *mut c_void;

#[must_use]
#[repr(transparent)]
pub struct Status(*const c_char);

impl Status {
    pub fn result(self) -> Result<()> {
        if self.0.is_null() {
            return Ok(());
        }
        // SAFETY: the shim returned a C string that lasts until this thread's next call.
        let message = unsafe { CStr::from_ptr(self.0) }.to_string_lossy();
        bail!("{}", message.lines().next().unwrap_or_default())
    }
}

macro_rules! functions {
    ($($name:ident($($argument:ident: $kind:ty),*);)*) => {
        pub struct Shim {
            $(pub $name: unsafe extern "C" fn($($argument: $kind),*) -> Status,)*
        }

        impl Shim {
            fn bind(library: &'static libloading::Library) -> Result<Self> {
                // SAFETY: the signatures are those of shim.cpp, and the library is never unloaded.
                unsafe { Ok(Self { $($name: *library.get(concat!("weft_", stringify!($name)))?,)* }) }
            }
        }
    };
}

functions! {
    enter(device: c_int, stream: *mut Handle);
    free_memory(free: *mut usize);
    upload(words: *const i32, count: i64, into: Handle);
    download_begin(words: Handle, download: *mut Handle);
    download_wait(download: Handle, words: *mut i32);
    download_free(download: Handle);
    flash_attention(
        queries: Handle, keys: Handle, values: Handle, query_starts: Handle, key_starts: Handle,
        most_queries: i64, most_keys: i64, window: i64, scale: f64, output: *mut Handle
    );
    capture_begin(graph: *mut Handle);
    capture_end(graph: Handle);
    replay(graph: Handle);
    graph_free(graph: Handle);
}

impl Shim {
    /// Loads it from memory, so that no folder has to be writable. libtorch's CUDA half must be loaded.
    pub(super) fn load() -> Result<Self> {
        // SAFETY: the name is a C string.
        let descriptor = unsafe { libc::memfd_create(c"weft-shim".as_ptr(), libc::MFD_CLOEXEC) };
        ensure!(descriptor >= 0, "cannot make a file in memory: {}", io::Error::last_os_error());
        // SAFETY: the descriptor is open, and nothing else owns it.
        let mut file = unsafe { File::from_raw_fd(descriptor) };
        file.write_all(IMAGE)?;
        // It stays open, because the loader knows the library by this path.
        Self::bind(open(format!("/proc/self/fd/{}", file.into_raw_fd()).as_ref())?)
    }
}

/// An object of the shim's, with the function that frees it.
pub struct Owned {
    pub handle: Handle,
    free: unsafe extern "C" fn(Handle) -> Status,
}

impl Owned {
    /// # Safety
    /// If `make` succeeds, it must have written a handle that `free` takes.
    pub unsafe fn new(
        make: impl FnOnce(*mut Handle) -> Status,
        free: unsafe extern "C" fn(Handle) -> Status,
    ) -> Result<Self> {
        let mut handle = std::ptr::null_mut();
        make(&raw mut handle).result()?;
        Ok(Self { handle, free })
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: `new` was promised that the function takes this handle, which is not used again.
        let _ = unsafe { (self.free)(self.handle) };
    }
}
