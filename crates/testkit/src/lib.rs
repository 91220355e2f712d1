//! What the tests share: recorded skips, and the places that `cargo xtask` prepares.

pub mod gpu;
pub mod jobs;
pub mod layouts;
pub mod networks;
mod simulator;

use std::fs::{File, OpenOptions};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

/// Records that the running test lacks something. The caller then returns.
///
/// `cargo xtask test` lists every skip, and fails on one under `--require-all`.
pub fn skip(why: &str) {
    record("skip", why);
}

/// Records that the running test needs a GPU: the one skip that `--require-all` allows.
fn skip_without_gpu(why: &str) {
    record("gpu", why);
}

fn record(class: &str, why: &str) {
    let thread = std::thread::current();
    let line = format!("{class}\t{}\t{}\n", thread.name().unwrap_or("?"), why.replace('\n', " "));
    eprint!("{line}");
    if let Some(path) = std::env::var_os("ALLFOLD_TEST_SKIPS") {
        let mut log = OpenOptions::new().create(true).append(true).open(path).expect("the skip log opens");
        log.write_all(line.as_bytes()).expect("the skip log is writable");
    }
}

/// The root of the checkout.
pub fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).expect("this crate is two folders down")
}

/// The folder into which `cargo xtask setup` puts tools that are not system packages.
pub fn tools() -> PathBuf {
    std::env::home_dir().expect("a home folder").join(".cache/allfold/tools")
}

/// A folder that `build` has filled. It runs once for each value of `inputs`, however many tests ask.
fn built_once(name: &str, inputs: impl Hash, build: impl FnOnce(&Path)) -> PathBuf {
    let version = BuildHasherDefault::<DefaultHasher>::new().hash_one(inputs);
    let folder = workspace().join(format!("target/tmp/{name}-{version:016x}"));
    std::fs::create_dir_all(&folder).expect("the build folder is writable");
    let lock = File::create(folder.join("lock")).expect("the build folder is writable");
    lock.lock().expect("files can be locked");
    if !folder.join("complete").exists() {
        build(&folder);
        File::create(folder.join("complete")).expect("there is room");
    }
    folder
}

/// The prefix that `cargo xtask test` installed this build into. Records a skip if there is none.
pub fn prefix() -> Option<PathBuf> {
    let prefix = std::env::var_os("ALLFOLD_TEST_PREFIX").map(PathBuf::from);
    if prefix.is_none() {
        skip("needs an installed build: run it through `cargo xtask test`");
    }
    prefix
}

/// The package with this `ending` that `cargo xtask test` has made of this build. Records a skip if there is none.
pub fn package(ending: &str) -> Option<PathBuf> {
    let files = prefix()?.with_file_name("test-packages").read_dir().into_iter().flatten().flatten();
    let found = files.map(|file| file.path()).find(|path| path.to_string_lossy().ends_with(ending));
    if found.is_none() {
        skip("packages need cargo-zigbuild and maturin: run `cargo xtask setup`");
    }
    found
}

/// Whether all of `programs` are on the path. Records a skip for the first that is not.
pub fn have(programs: &[&str]) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let found = |name: &str| std::env::split_paths(&path).any(|folder| folder.join(name).is_file());
    let missing = programs.iter().find(|name| !found(name));
    missing.inspect(|name| skip(&format!("{name} is not installed: run `cargo xtask setup`"))).is_none()
}

/// Whether UCX is installed. Records a skip if not.
pub fn have_ucx() -> bool {
    have_library("libucp.so.0")
}

/// Whether libfabric is installed. Records a skip if not.
pub fn have_libfabric() -> bool {
    have_library("libfabric.so.1")
}

fn have_library(name: &str) -> bool {
    let known = Command::new("/sbin/ldconfig").arg("-p").output();
    let found = known.is_ok_and(|known| String::from_utf8_lossy(&known.stdout).contains(name));
    if !found {
        skip(&format!("{name} is not installed: run `cargo xtask setup`"));
    }
    found
}

/// Runs `command` and returns its standard output.
///
/// # Panics
/// With both of its outputs, if it fails.
pub fn stdout_of(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{command:?}: {}\n{stdout}\n{stderr}", output.status);
    stdout
}

/// Asserts C expressions about `headers`, which pkg-config finds in `package`. Records a skip without them.
///
/// # Panics
/// With the compiler's words, if a claim is false.
pub fn assert_header(package: &str, headers: &str, claims: impl IntoIterator<Item = String>) {
    let found = Command::new("pkg-config").args(["--cflags", package]).output();
    let Some(found) = found.ok().filter(|found| found.status.success()) else {
        return skip(&format!("{headers} is not installed: run `cargo xtask setup`"));
    };
    let claims = claims.into_iter().map(|claim| format!("_Static_assert({claim}, \"{claim}\");\n"));
    let mut source = tempfile::Builder::new().suffix(".c").tempfile().expect("a temporary file");
    let includes =
        ["stddef.h"].into_iter().chain(headers.split(' ')).map(|name| format!("#include <{name}>\n"));
    write!(source, "{}", includes.chain(claims).collect::<String>()).expect("it is writable");
    let flags = String::from_utf8_lossy(&found.stdout).into_owned();
    stdout_of(Command::new("cc").arg("-fsyntax-only").args(flags.split_whitespace()).arg(source.path()));
}
