//! Whether to use a GPU at all.

use std::collections::BTreeSet;
use std::sync::Mutex;

use allfold_core::sync::lock;
use allfold_core::{DeviceChoice, ErrorKind, Result, Settings, error};

use crate::library;

/// The libraries through which a program gets device pointers. Wheels add a hash to these names.
const RUNTIMES: [&str; 4] = ["libcuda.so", "libcudart", "libamdhip64", "libhsa-runtime64"];

/// The result of `find`. It is `None` if `ALLFOLD_DEVICE` forbids a GPU, or if there is none and
/// `ALLFOLD_DEVICE` does not demand one.
pub fn as_chosen<T>(find: impl FnOnce() -> Result<T>) -> Result<Option<T>> {
    let choice = Settings::from_env()?.device;
    match (choice != DeviceChoice::Cpu).then(find) {
        Some(Err(cause)) if choice == DeviceChoice::Auto && cause.kind() == ErrorKind::Unavailable => {
            Ok(None)
        }
        found => found.transpose(),
    }
}

/// [`as_chosen`] for an interface whose callers pass bare pointers, so that `None` means reading them
/// on the CPU. If the program has loaded a GPU runtime they may be device pointers, and then only
/// `ALLFOLD_DEVICE=cpu` allows that.
pub fn as_chosen_for_buffers<T>(find: impl Fn() -> Result<T>) -> Result<Option<T>> {
    /// What the first `find` loaded, which says nothing about the program.
    static LOADED_BY_US: Mutex<Option<BTreeSet<String>>> = Mutex::new(None);
    if Settings::from_env()?.device != DeviceChoice::Auto {
        return as_chosen(find);
    }
    let mut loaded_by_us = lock(&LOADED_BY_US);
    if loaded_by_us.is_none() {
        let before = loaded_runtimes()?;
        drop(find());
        *loaded_by_us = Some(&loaded_runtimes()? - &before);
    }
    let cause = match find() {
        Err(cause) if cause.kind() == ErrorKind::Unavailable => cause,
        found => return found.map(Some),
    };
    match loaded_runtimes()?.difference(loaded_by_us.get_or_insert_default()).next() {
        None => Ok(None),
        Some(runtime) => Err(error!(
            Unavailable,
            "the program has loaded {runtime}, so its buffers may be on a GPU, but allfold can use none \
             ({cause}). If they are host memory, set ALLFOLD_DEVICE=cpu"
        )),
    }
}

/// The paths of the GPU runtimes in this process.
fn loaded_runtimes() -> Result<BTreeSet<String>> {
    Ok(library::mapped(&RUNTIMES)?.iter().map(|path| path.display().to_string()).collect())
}
