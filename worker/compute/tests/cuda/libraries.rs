//! NVRTC, NCCL and the shim, none of which needs a GPU to load.

use std::fs;

use weft_compute::{Dtype, gpu::Libraries, ops::cuda::kernels};

use crate::process::declarations;

/// Loading binds every symbol at once, so this also shows that the shim fits this libtorch.
#[test]
fn the_shim_and_libtorchs_nccl_load() {
    let version = Libraries::load().unwrap().nccl_version().unwrap();
    assert!(version.starts_with("2.28."), "{version}");
}

#[test]
fn every_kernel_compiles_for_compute_8_and_9() {
    let cache = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join("cubins");
    for (dtype, capability) in Dtype::ALL.into_iter().flat_map(|dtype| [(dtype, 80), (dtype, 90)]) {
        let source = kernels::source(dtype);
        let cubin = Libraries::load().unwrap().cubin(&source, capability, &cache).unwrap();
        let text = String::from_utf8_lossy(&cubin);
        assert!(cubin.starts_with(b"\x7fELF") && text.contains(&format!("sm_{capability}")));
        assert!(!declarations(&source).is_empty());
        for (kernel, _) in declarations(&source) {
            assert!(text.contains(&format!(".text.{kernel}\0")), "{kernel} is missing in {dtype}");
        }
    }
}

#[test]
fn compiled_kernels_are_kept_on_disk_and_a_damaged_file_is_replaced() {
    let (libraries, cache) = (Libraries::load().unwrap(), tempfile::tempdir().unwrap());
    let compile = |value: i32| {
        let source = format!("extern \"C\" __global__ void set(int* to) {{ *to = {value}; }}");
        libraries.cubin(&source, 90, cache.path()).unwrap()
    };
    let first = compile(1);
    let file = fs::read_dir(&cache).unwrap().next().unwrap().unwrap().path();
    let whole = fs::read(&file).unwrap();

    fs::write(&file, [blake3::hash(b"kept").as_bytes(), &b"kept"[..]].concat()).unwrap();
    assert_eq!(compile(1), b"kept");
    assert_ne!(compile(2), b"kept");
    fs::write(&file, &whole[..whole.len() / 2]).unwrap();
    assert_eq!(compile(1), first);
    assert_eq!(fs::read(&file).unwrap(), whole);

    let error = libraries.cubin("int broken = undeclared;", 90, cache.path()).unwrap_err();
    assert!(format!("{error:#}").contains("undeclared"), "{error:#}");
}
