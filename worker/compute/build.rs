use std::{env, path::Path, process::Command};

include!("link_libtorch.rs");

const SHIM: &str = "src/gpu/shim.cpp";

fn main() {
    compile_shim(&link_libtorch());
}

/// Builds the shared object that the crate embeds. It links libtorch's CUDA half, so that the binary needn't.
fn compile_shim(libtorch: &Path) {
    println!("cargo:rerun-if-changed={SHIM}");
    let cuda = libtorch.join("../nvidia/cu13");
    assert!(
        cuda.join("include/crt").exists(),
        "the CUDA headers are not installed; `make build` installs them"
    );
    let output = Path::new(&env::var_os("OUT_DIR").expect("cargo sets OUT_DIR")).join("shim.so");

    let mut compiler = Command::new(env::var_os("CXX").unwrap_or("c++".into()));
    compiler.args(["-std=c++17", "-O1", "-Wall", "-shared", "-fPIC", "-s", SHIM, "-o"]).arg(output);
    for headers in [libtorch.join("include"), cuda.join("include")] {
        compiler.arg("-isystem").arg(headers);
    }
    compiler.arg("-L").arg(libtorch.join("lib")).arg("-L").arg(cuda.join("lib"));
    compiler.args(["-ltorch_cuda", "-ltorch_cpu", "-lc10_cuda", "-lc10", "-l:libcudart.so.13"]);
    // cudarc asks the loader for libnccl.so, and the wheel has only libnccl.so.2. Under this name the shim
    // answers that request, and NCCL's symbols are found among its dependencies, in libtorch's own copy.
    compiler.arg("-Wl,-soname,libnccl.so");
    let status = compiler.status().expect("a C++ compiler is needed");
    assert!(status.success(), "{SHIM} did not compile");
}
