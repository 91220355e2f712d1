//! The build script of every shared library here.

use std::path::Path;

pub(crate) fn main() {
    let folder = std::env::var("CARGO_MANIFEST_DIR").expect("cargo names the package's folder");
    let manifest =
        std::fs::read_to_string(Path::new(&folder).join("Cargo.toml")).expect("the package has a manifest");
    let manifest: toml::Table = manifest.parse().expect("cargo has read the manifest");
    let soname = manifest["package"]["metadata"]["install"]["soname"].as_str().expect("a soname is text");
    println!("cargo::rerun-if-changed=Cargo.toml");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,{soname}");
    // Our threads and exit handlers may outlive a `dlclose`.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
