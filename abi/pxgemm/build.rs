//! Builds both forms of `src/references.c`, and has the shared library take the weak one.

#[path = "../link.rs"]
mod link;

const WRAPPED: &str = "allfold_references Cblacs_gridinfo Cdgsum2d Cblacs_abort sgemm_ dgemm_ cgemm_ zgemm_";

fn main() {
    link::main();
    println!("cargo::rerun-if-changed=src/references.c");
    cc::Build::new().file("src/references.c").compile("strong_references");
    let weak = std::path::Path::new(&std::env::var("OUT_DIR").expect("cargo names a folder")).join("weak");
    let objects = cc::Build::new()
        .file("src/references.c")
        .define("SHARED", None)
        .out_dir(weak)
        .compile_intermediates();
    println!("cargo::rustc-cdylib-link-arg={}", objects[0].display());
    for name in WRAPPED.split(' ') {
        println!("cargo::rustc-cdylib-link-arg=-Wl,-wrap,{name}");
    }
}
