//! Files that a command writes. None replaces a file of another kind, and a failure to write one is an error.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use allfold_core::{Error, Result, ensure, error};
use tempfile::NamedTempFile;

/// How much of an existing file is read, to tell what it is.
const SAMPLE_BYTES: u64 = 64 << 10;

/// A kind of output.
pub(crate) struct FileKind {
    /// Completes "it is not …".
    pub name: &'static str,
    /// Whether a file that begins with these bytes is of this kind.
    pub matches: fn(&[u8]) -> bool,
}

/// A wrong path is bad usage. Anything else, such as a full disk, is a failure.
fn write_error(path: &Path, cause: io::Error) -> Error {
    let path = path.display();
    match cause.kind() {
        ErrorKind::NotFound
        | ErrorKind::PermissionDenied
        | ErrorKind::IsADirectory
        | ErrorKind::NotADirectory
        | ErrorKind::ReadOnlyFilesystem
        | ErrorKind::InvalidFilename => error!(InvalidArgument, "cannot write {path}: {cause}"),
        _ => error!(System, "cannot write {path}: {cause}"),
    }
}

/// Waits until `file` is on its disk. A network file system may only then say that it is full.
pub(crate) fn sync(file: &File) -> io::Result<()> {
    if file.metadata()?.is_file() { file.sync_data() } else { Ok(()) }
}

impl FileKind {
    /// Refuses to replace a file of another kind, or one that may not be written.
    fn check_replaceable(&self, path: &Path) -> Result<()> {
        let mut start = Vec::new();
        if path.is_file() || path.is_dir() {
            let file = File::options().read(true).append(true).open(path);
            let read = file.and_then(|file| file.take(SAMPLE_BYTES).read_to_end(&mut start));
            read.map_err(|cause| write_error(path, cause))?;
        }
        ensure!(
            start.is_empty() || (self.matches)(&start),
            InvalidArgument,
            "will not replace {}: it is not {}. Choose another name, or remove the file",
            path.display(),
            self.name
        );
        Ok(())
    }

    /// Fails now if [`Self::write`] would, for any reason but lack of space.
    pub(crate) fn check(&self, path: &Path) -> Result<()> {
        self.check_replaceable(path)?;
        if is_stream(path) {
            return Ok(());
        }
        temporary_beside(path).map(drop).map_err(|cause| write_error(path, cause))
    }

    /// Writes a whole file. An earlier one stays until the new one is complete.
    pub(crate) fn write(&self, path: &Path, text: &str) -> Result<()> {
        self.check_replaceable(path)?;
        let replace = || {
            let (mut temporary, target) = temporary_beside(path)?;
            temporary.as_file_mut().write_all(text.as_bytes())?;
            temporary.as_file().sync_data()?;
            if let Ok(earlier) = target.metadata() {
                temporary.as_file().set_permissions(earlier.permissions())?;
            }
            temporary.persist(target).map(drop).map_err(|failure| failure.error)
        };
        let written = if is_stream(path) { fs::write(path, text) } else { replace() };
        written.map_err(|cause| write_error(path, cause))
    }

    /// Starts a file that grows while the command runs.
    pub(crate) fn create(&self, path: &Path) -> Result<File> {
        self.check_replaceable(path)?;
        File::create(path).map_err(|cause| write_error(path, cause))
    }
}

/// Whether `path` is a device or a pipe, which is written to and never replaced.
pub(crate) fn is_stream(path: &Path) -> bool {
    path.exists() && !path.is_file()
}

/// An empty file, and the name that it is to take: that of `path`, after symbolic links.
fn temporary_beside(path: &Path) -> io::Result<(NamedTempFile, PathBuf)> {
    let target = path.canonicalize().or_else(|_| std::path::absolute(path))?;
    let folder = target.parent().ok_or(ErrorKind::IsADirectory)?;
    let mut builder = tempfile::Builder::new();
    // The umask applies to these permissions.
    builder.prefix(".allfold-").permissions(Permissions::from_mode(0o666));
    // The error's own text would name the temporary file.
    let temporary = builder.tempfile_in(folder).map_err(|cause| cause.kind())?;
    Ok((temporary, target))
}
