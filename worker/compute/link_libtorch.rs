// Included by the build script of each package whose executables link libtorch.

/// Records libtorch's place in the executables, so that they run with no environment variable.
fn link_libtorch() -> std::path::PathBuf {
    println!("cargo:rerun-if-env-changed=LIBTORCH");
    let libtorch = std::env::var_os("LIBTORCH").and_then(|path| std::fs::canonicalize(path).ok());
    let libtorch = libtorch.expect("libtorch is not installed; `make build` installs it");
    println!("cargo:rustc-link-arg=-Wl,-rpath,{}", libtorch.join("lib").display());
    libtorch
}
