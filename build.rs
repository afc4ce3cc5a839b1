include!("worker/compute/link_libtorch.rs");

fn main() {
    if std::env::var_os("CARGO_FEATURE_WORKER").is_some() {
        // An installed copy brings its libraries, where scripts/install.sh puts them. They come first.
        println!("cargo:rustc-link-arg-bins=-Wl,-rpath,$ORIGIN/../lib/weft/torch/lib");
        link_libtorch();
    }
}
