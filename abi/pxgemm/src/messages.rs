//! What the library tells the user, on stderr.

use std::io::Write;

/// Writes a line to stderr in one piece, so that the lines of several ranks stay apart.
pub(crate) fn say(text: impl std::fmt::Display) {
    let _ = std::io::stderr().write_all(format!("allfold: {text}\n").as_bytes());
}

/// Reports `cause` and ends the process, since these routines cannot return an error.
pub(crate) fn stop(routine: &str, cause: impl std::fmt::Display) -> ! {
    say(format_args!("{routine}: {cause}"));
    std::process::exit(1)
}
