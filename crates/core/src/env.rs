//! The one place where allfold reads environment variables.
//!
//! [`Settings`](crate::Settings) holds the `ALLFOLD_*` variables. Those of a replaced library or of a launcher
//! are interpreted by the crate that serves it, through these functions.

use std::ffi::OsString;

use crate::{Result, error};

/// A source of variables: the environment, or a test's stand-in.
pub(crate) type Lookup<'a> = &'a dyn Fn(&str) -> Option<OsString>;

/// The variable `name` exactly as it is, such as a path.
pub fn raw(name: &str) -> Option<OsString> {
    std::env::var_os(name)
}

/// Whether the variable `name` exists, even with an empty value.
pub fn is_set(name: &str) -> bool {
    raw(name).is_some()
}

/// The variable `name` without surrounding blanks, or `None` if it is unset or empty. Bytes that are not UTF-8
/// become U+FFFD, so that such a value fails to parse and is not mistaken for an unset one.
pub fn text(name: &str) -> Option<String> {
    let text = raw(name)?.to_string_lossy().trim().to_owned();
    (!text.is_empty()).then_some(text)
}

/// The variable `name` as `parse` reads it, or `None` if it is unset or empty. If `parse` fails, the error
/// says that the value must be `expected`.
pub fn parse<T>(name: &str, expected: &str, parse: impl Fn(&str) -> Option<T>) -> Result<Option<T>> {
    read(&raw, name, expected, parse)
}

pub(crate) fn read<T>(
    lookup: Lookup<'_>,
    name: &str,
    expected: &str,
    parse: impl Fn(&str) -> Option<T>,
) -> Result<Option<T>> {
    let value = lookup(name).unwrap_or_default();
    let text =
        value.to_str().ok_or_else(|| error!(InvalidArgument, "{name} is {value:?}, which is not UTF-8"))?;
    if text.trim().is_empty() {
        return Ok(None);
    }
    let refusal = || error!(InvalidArgument, "{name} is {text:?}, but must be {expected}");
    parse(text.trim()).ok_or_else(refusal).map(Some)
}

/// Whether a name passes `filter`, which has the syntax of `NCCL_SOCKET_IFNAME` and `NCCL_IB_HCA`: a list of
/// prefixes, which `=` makes whole names and `^` makes exclusions. With a `port`, an entry may end in `:PORT`.
pub fn passes_nccl_filter(filter: &str, name: &str, port: Option<&str>) -> bool {
    let (excluding, filter) = filter.strip_prefix('^').map_or((false, filter), |rest| (true, rest));
    let (exact, filter) = filter.strip_prefix('=').map_or((false, filter), |rest| (true, rest));
    let matches = |entry: &str| {
        // An interface's alias has a colon in its name.
        let mut parts = entry.splitn(if port.is_some() { 3 } else { 1 }, ':');
        let (prefix, wanted_port) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
        let is_named = if exact { name == prefix } else { name.starts_with(prefix) };
        is_named && (wanted_port.is_empty() || port == Some(wanted_port))
    };
    filter.split(',').map(str::trim).filter(|entry| !entry.is_empty()).any(matches) != excluding
}
