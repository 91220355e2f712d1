//! Builds both forms of `src/references.c`, and has the shared library take the weak one.

#[path = "../link.rs"]
mod link;

fn main() {
    link::main();
    println!("cargo::rerun-if-changed=src/references.c");
    cc::Build::new().file("src/references.c").compile("strong_references");
    let weak = std::path::Path::new(&std::env::var("OUT_DIR").expect("cargo names a folder")).join("weak");
    let objects = cc::Build::new().file("src/references.c").define("SHARED", None).out_dir(weak).compile_intermediates();
    println!("cargo::rustc-cdylib-link-arg={}", objects[0].display());
    println!("cargo::rustc-cdylib-link-arg=-Wl,--wrap=allfold_references");
}
