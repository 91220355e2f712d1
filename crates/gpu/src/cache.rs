//! Compiled kernels on disk. The cache only ever saves time: whatever goes wrong with it, we compile.

use std::fs::{self, File};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::io::{self, Write};
use std::panic::resume_unwind;
use std::path::{Path, PathBuf};

use allfold_core::{Context, Result};

use crate::{Program, Target, compile};

/// The compilers recurse deeply, so their threads get as much as a main thread.
const STACK: usize = 8 << 20;

/// The machine code of `source`. A hit does not even load the compiler.
pub fn image(source: &Program, target: &Target) -> Result<Vec<u8>> {
    let build = || {
        allfold_core::info!("compiling kernels for {}", target.architecture);
        compile(source.clone(), target)
    };
    let name = format!("{:016x}", hash((source, target, target.options())));
    folder().map_or_else(build, |folder| cached(&folder, &name, build))
}

/// The [`image`] of each of `sources`, each on a thread of its own.
pub fn images<const N: usize>(sources: &[Program; N], target: &Target) -> [Result<Vec<u8>>; N] {
    std::thread::scope(|scope| {
        let start = |source| {
            std::thread::Builder::new().stack_size(STACK).spawn_scoped(scope, move || image(source, target))
        };
        let threads = sources.each_ref().map(start);
        threads.map(|thread| {
            thread.context("start a thread")?.join().unwrap_or_else(|panic| resume_unwind(panic))
        })
    })
}

fn folder() -> Option<PathBuf> {
    let chosen =
        allfold_core::env::raw("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    Some(chosen.or_else(|| Some(std::env::home_dir()?.join(".cache")))?.join("allfold/kernels"))
}

fn cached(folder: &Path, name: &str, build: impl FnOnce() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
    let path = folder.join(name);
    if let Some(image) = read(&path) {
        return Ok(image);
    }
    // The lock lets one of many ranks compile. Without it all do, and each renames a whole file into place.
    let lock = fs::create_dir_all(folder).and_then(|()| File::create(path.with_extension("lock")));
    let _held = lock.and_then(|file| file.lock().map(|()| file));
    if let Some(image) = read(&path) {
        return Ok(image);
    }
    let image = build()?;
    if let Err(cause) = write(folder, &path, &image) {
        allfold_core::info!("cannot keep compiled kernels in {}: {cause}", folder.display());
    }
    Ok(image)
}

/// A file is the image and then its hash, since a runtime may crash on a damaged image.
fn read(path: &Path) -> Option<Vec<u8>> {
    let file = fs::read(path).ok()?;
    let (image, sum) = file.split_last_chunk()?;
    (hash(image) == u64::from_le_bytes(*sum)).then(|| image.to_vec())
}

fn write(folder: &Path, path: &Path, image: &[u8]) -> io::Result<()> {
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(&[image, &hash(image).to_le_bytes()].concat())?;
    file.persist(path)?;
    Ok(())
}

fn hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(value)
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    use super::*;

    fn get(folder: &Path, builds: &AtomicUsize) {
        let build = || {
            builds.fetch_add(1, Relaxed);
            Ok(vec![7; 100_000])
        };
        assert_eq!(cached(folder, "key", build).unwrap(), [7; 100_000]);
    }

    #[test]
    fn many_ranks_compile_once_and_damage_is_repaired() {
        let (folder, builds) = (tempfile::tempdir().unwrap(), AtomicUsize::new(0));
        std::thread::scope(|scope| (0..8).for_each(|_| drop(scope.spawn(|| get(folder.path(), &builds)))));
        assert_eq!(builds.load(Relaxed), 1);
        File::options().write(true).open(folder.path().join("key")).unwrap().set_len(5000).unwrap();
        (0..2).for_each(|_| get(folder.path(), &builds));
        assert_eq!(builds.load(Relaxed), 2);
    }

    #[test]
    fn a_folder_that_cannot_be_written_only_costs_time() {
        let (file, builds) = (tempfile::NamedTempFile::new().unwrap(), AtomicUsize::new(0));
        (0..2).for_each(|_| get(&file.path().join("below-a-file"), &builds));
        assert_eq!(builds.load(Relaxed), 2);
    }
}
