include!("worker/compute/link_libtorch.rs");

fn main() {
    if std::env::var_os("CARGO_FEATURE_WORKER").is_some() {
        link_libtorch();
    }
}
