//! `allfold exec`.

use std::ffi::{OsStr, OsString};
use std::io::ErrorKind::NotFound;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use allfold_core::{Context, Result, ensure, env, error};

/// The sonames of the drop-in libraries that a program may have been linked to.
const NCCL: &str = "libnccl.so.2";
const RCCL: &str = "librccl.so.1";
const PXGEMM: &str = "libpxgemm.so.1";

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

/// Replaces this process by the program. It returns only if that cannot be started.
pub(crate) fn main(Arguments { command }: &Arguments) -> Result<ExitCode> {
    // The two export the same names, so only one can be preloaded.
    let has_only_amd_gpus = Path::new("/dev/kfd").exists() && !Path::new("/dev/nvidiactl").exists();
    let libraries = [if has_only_amd_gpus { RCCL } else { NCCL }, PXGEMM];
    let folder = library_folder(&libraries)?;
    let mut program = Command::new(&command[0]);
    program.args(&command[1..]);

    // The loader splits LD_PRELOAD at colons and at spaces, and LD_LIBRARY_PATH only at colons.
    let has = |byte| folder.as_os_str().as_bytes().contains(&byte);
    ensure!(
        !has(b':'),
        InvalidUsage,
        "cannot preload libraries from {}, since the path has a colon: install allfold elsewhere",
        folder.display()
    );
    let preloads = if has(b' ') {
        program.env("LD_LIBRARY_PATH", prepended(&[folder], "LD_LIBRARY_PATH"));
        libraries.map(PathBuf::from)
    } else {
        libraries.map(|name| folder.join(name))
    };
    let cause = program.env("LD_PRELOAD", prepended(&preloads, "LD_PRELOAD")).exec();

    crate::output::note_on_stderr(format!("cannot start {}: {cause}", command[0].display()));
    // These are the statuses of a shell, and of `env`.
    Ok(ExitCode::from(if cause.kind() == NotFound { 127 } else { 126 }))
}

/// The folder that has `libraries`. A prefix, a package and a wheel all have the same layout.
fn library_folder(libraries: &[&str]) -> Result<PathBuf> {
    let command = std::env::current_exe().context("find the allfold command's own path")?;
    let folder = command.ancestors().nth(2).unwrap_or(Path::new("/")).join("lib/allfold/lib");
    match libraries.iter().find(|name| !folder.join(name).is_file()) {
        None => Ok(folder),
        Some(missing) => Err(error!(
            Unavailable,
            "{} has no {missing}, and cargo alone builds only the command: install allfold with pip, from a \
             package, or with `cargo xtask install`",
            folder.display()
        )),
    }
}

/// The list in `variable`, with `paths` in front.
fn prepended(paths: &[PathBuf], variable: &str) -> OsString {
    let present = env::raw(variable).filter(|list| !list.is_empty());
    let entries: Vec<&OsStr> = paths.iter().map(|path| path.as_os_str()).chain(present.as_deref()).collect();
    entries.join(OsStr::new(":"))
}
