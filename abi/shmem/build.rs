//! Compiles what Rust cannot say: `long double`.

#[path = "../link.rs"]
mod link;

fn main() {
    link::main();
    println!("cargo::rerun-if-changed=src/long_double.c");
    cc::Build::new().file("src/long_double.c").include("include").compile("long_double");
}
