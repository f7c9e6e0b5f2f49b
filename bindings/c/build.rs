//! Gives the shared library its run-time name.

fn main() {
    // Before 1.0 each minor version may change the ABI.
    let abi = concat!(env!("CARGO_PKG_VERSION_MAJOR"), ".", env!("CARGO_PKG_VERSION_MINOR"));
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libburst.so.{abi}");
    // The library's threads and signal handler must outlive a plug-in host's `dlclose`.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
