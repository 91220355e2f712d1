//! Links the installed programs against an old glibc, so that they run on RHEL 8 and all since.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

/// The minor version of that glibc.
pub(crate) const GLIBC: u32 = 28;

/// The folder with cargo-zigbuild and maturin, if `cargo xtask setup` has installed it.
pub(crate) fn tools() -> Option<PathBuf> {
    let folder = std::env::home_dir()?.join(".cache/allfold/tools/python/bin");
    ["cargo-zigbuild", "maturin"].iter().all(|tool| folder.join(tool).exists()).then_some(folder)
}

/// Makes `cargo` link the `crates` with Zig, which has stubs for every glibc.
///
/// Told of another linker, cargo would compile everything again. So this puts a `cc` first on its
/// path, which knows them by the crate name that rustc passes on.
pub(crate) fn against_old_glibc(cargo: &mut Command, crates: &[&str], target_folder: &Path) -> Result<()> {
    let tools = tools().context("packages need cargo-zigbuild and maturin: run `cargo xtask setup`")?;
    let folder = target_folder.join("linker");
    let script = format!(
        "#!/bin/sh\nPATH=${{PATH#*:}}\ncase $CARGO_CRATE_NAME in\n    {})\n        PATH=$ALLFOLD_ZIG:$PATH\n        \
         exec cargo-zigbuild zig cc -- -target {}-linux-gnu.2.{GLIBC} \"$@\" ;;\nesac\nexec cc \"$@\"\n",
        crates.join(" | "),
        std::env::consts::ARCH
    );
    fs::create_dir_all(&folder)?;
    fs::write(folder.join("cc"), script)?;
    fs::set_permissions(folder.join("cc"), fs::Permissions::from_mode(0o755))?;
    let path = std::env::var_os("PATH").unwrap_or_default();
    let path = std::env::join_paths([folder].into_iter().chain(std::env::split_paths(&path)))?;
    cargo.env("PATH", path).env("ALLFOLD_ZIG", tools);
    Ok(())
}

/// The minor version of the newest glibc from which `file` takes a symbol.
pub(crate) fn glibc_needed(file: &Path) -> Result<u32> {
    let listed =
        Command::new("readelf").arg("--version-info").arg(file).output().context("cannot start readelf")?;
    let text = String::from_utf8_lossy(&listed.stdout);
    let minor = |rest: &str| rest.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok();
    text.split("GLIBC_2.")
        .skip(1)
        .filter_map(minor)
        .max()
        .with_context(|| format!("{} uses no glibc", file.display()))
}

/// Makes a copy of `archive` in which the symbols that match `patterns` are local.
pub(crate) fn without_symbols(archive: &Path, patterns: &[String]) -> Result<PathBuf> {
    let (mut localise, copy) = (Command::new("objcopy"), archive.with_extension("static.a"));
    localise.args(["--wildcard", "--remove-section=.llvmbc", "--remove-section=.llvmcmd"]);
    localise.args(patterns.iter().map(|pattern| format!("--localize-symbol={pattern}")));
    crate::run(localise.arg(archive).arg(&copy)).map(|()| copy)
}

/// Makes a copy of `archive` whose only global symbols are those that the library `shared` exports.
pub(crate) fn hide_symbols(archive: &Path, shared: &Path) -> Result<PathBuf> {
    let listed = Command::new("nm").args(["--dynamic", "--defined-only"]).arg(shared).output();
    let listed = String::from_utf8(listed.context("cannot start nm")?.stdout)?;
    let exports = || listed.lines().filter_map(|line| line.split(' ').next_back());
    let (object, hidden) = (archive.with_extension("o"), archive.with_extension("hidden.a"));
    let mut merge = Command::new("ld");
    merge.args(["--relocatable", "--force-group-allocation", "-o"]).arg(&object);
    crate::run(merge.args(exports().map(|name| format!("--undefined={name}"))).arg(archive))?;
    let mut localise = Command::new("objcopy");
    localise.args(["--remove-section=.llvmbc", "--remove-section=.llvmcmd"]);
    crate::run(localise.args(exports().map(|name| format!("--keep-global-symbol={name}"))).arg(&object))?;
    crate::run(Command::new("ar").arg("rcs").arg(&hidden).arg(&object))?;
    Ok(hidden)
}
