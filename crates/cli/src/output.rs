//! How commands report: tables, JSON and errors.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use allfold_core::{Context, Error, ErrorKind, Result};
use comfy_table::{CellAlignment, Table, presets};
use serde_json::{Value, json};

/// Rust's start-up opens `/dev/null` in place of a closed stdout or stderr, where the output would be
/// lost in silence. This runs earlier, and opens it for reading only, so that writes fail.
#[used]
#[unsafe(link_section = ".init_array")]
static KEEP_CLOSED_OUTPUT_FAILING: extern "C" fn() = {
    extern "C" fn open_for_reading() {
        for descriptor in [libc::STDIN_FILENO, libc::STDOUT_FILENO, libc::STDERR_FILENO] {
            // SAFETY: neither call touches memory of ours. `open` returns the lowest free descriptor,
            // which is the one that has just been found closed.
            unsafe {
                if libc::fcntl(descriptor, libc::F_GETFD) < 0 {
                    libc::open(c"/dev/null".as_ptr(), libc::O_RDONLY);
                }
            }
        }
    }
    open_for_reading
};

/// Stdout or stderr as a file. Rust's own handles hide the error of one that is not open for writing.
pub(crate) fn as_file(stream: impl AsFd) -> Result<File> {
    stream.as_fd().try_clone_to_owned().map(File::from).context("open the output")
}

/// Writes `text`. A reader that has gone, as after `| head`, is no failure. A full disk is.
pub(crate) fn write_to(mut file: &File, text: &str) -> io::Result<()> {
    match file.write_all(text.as_bytes()) {
        Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome,
    }
}

/// Prints a line.
pub(crate) fn say(text: impl Display) -> Result<()> {
    write_to(&as_file(io::stdout())?, &format!("{text}\n")).context("write to stdout")
}

/// Fails unless all that was printed to a file is on its disk.
pub(crate) fn finish() -> Result<()> {
    crate::output_file::sync(&as_file(io::stdout())?).context("write to stdout")
}

/// Tells the user something on stderr: in one write, so that the lines of several ranks stay apart.
pub(crate) fn note_on_stderr(text: impl Display) {
    let _ = std::io::stderr().write_all(format!("allfold: {text}\n").as_bytes());
}

/// Outside text, with nothing in it that a terminal would act on.
pub(crate) fn printable(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}

/// Prints the one JSON document of a command. An error that comes after it is only on stderr.
pub(crate) fn document(value: &Value) -> Result<()> {
    static IS_PRINTED: AtomicBool = AtomicBool::new(false);
    if IS_PRINTED.swap(true, Ordering::Relaxed) { Ok(()) } else { say(format_args!("{value:#}")) }
}

/// Lays out `rows` under `header`. All but the first `text_columns` hold numbers.
pub(crate) fn table(
    header: &[&str],
    rows: impl IntoIterator<Item = Vec<String>>,
    text_columns: usize,
) -> String {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).set_header(header).add_rows(rows);
    for column in table.column_iter_mut().skip(text_columns) {
        column.set_cell_alignment(CellAlignment::Right);
    }
    table.trim_fmt()
}

/// "1 rank", "2 ranks".
pub(crate) fn plural(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// "1h 12m 5s".
pub(crate) fn clock_time(time: Duration) -> String {
    humantime::format_duration(Duration::from_secs(time.as_secs_f64().round() as u64)).to_string()
}

/// "8 B", "256 KiB": the largest unit that divides `bytes`.
pub(crate) fn size(bytes: usize) -> String {
    let power = (bytes.trailing_zeros() as usize / 10).min(if bytes == 0 { 0 } else { 3 });
    format!("{} {}", bytes >> (10 * power), ["B", "KiB", "MiB", "GiB"][power])
}

/// "1.5 GiB".
pub(crate) fn rounded_size(bytes: u64) -> String {
    let power = (bytes.max(1).ilog2() as usize / 10).clamp(1, 5);
    format!("{:.1} {}iB", bytes as f64 / (1u64 << (10 * power)) as f64, &" KMGTP"[power..=power])
}

/// Describes the memory of many nodes. The kernel reserves a little more on some boots, so a size that is within 2%
/// of an earlier one gets the same words.
#[derive(Default)]
pub(crate) struct MemorySizes(Vec<u64>);

impl MemorySizes {
    pub(crate) fn describe(&mut self, bytes: u64) -> String {
        let known = self.0.iter().copied().find(|size| size.abs_diff(bytes) <= size / 50);
        if known.is_none() {
            self.0.push(bytes);
        }
        rounded_size(known.unwrap_or(bytes))
    }
}

/// 2 for bad usage or input, otherwise 1.
pub(crate) fn status(cause: &Error) -> ExitCode {
    ExitCode::from(if cause.kind() == ErrorKind::InvalidArgument { 2 } else { 1 })
}

/// Reports `cause`, also as a document if one is expected.
pub(crate) fn failure(cause: &Error, json: bool) -> ExitCode {
    note_on_stderr(cause);
    if json {
        // The cause is on stderr already, and the status says that the command has failed.
        let _ = document(&json!({ "passed": false, "error": cause.to_string() }));
    }
    status(cause)
}
