//! Whether to use a GPU at all.

use allfold_base::{DeviceChoice, ErrorKind, Result, Settings};

/// What `find` gives, or `None` if `ALLFOLD_DEVICE` forbids a GPU, or does not demand the one that is missing.
pub fn as_chosen<T>(find: impl FnOnce() -> Result<T>) -> Result<Option<T>> {
    let choice = Settings::from_env()?.device;
    match (choice != DeviceChoice::Cpu).then(find) {
        Some(Err(cause)) if choice == DeviceChoice::Auto && cause.kind() == ErrorKind::Unavailable => {
            Ok(None)
        }
        found => found.transpose(),
    }
}
