//! How commands report: tables, JSON and errors.

use std::fmt::Display;
use std::io::Write;
use std::process::ExitCode;

use allfold_base::{Error, ErrorKind};
use comfy_table::{CellAlignment, Table, presets};
use serde_json::{Value, json};

/// Prints a line. A reader that has gone, as after `| head`, is no failure.
pub(crate) fn say(text: impl Display) {
    let _ = writeln!(std::io::stdout(), "{text}");
}

/// Tells the user something on stderr: in one write, so that the lines of several ranks stay apart.
pub(crate) fn remark(text: impl Display) {
    let _ = std::io::stderr().write_all(format!("allfold: {text}\n").as_bytes());
}

/// Outside text, with nothing in it that a terminal would act on.
pub(crate) fn printable(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}

/// Prints the one JSON document of a command.
pub(crate) fn document(value: &Value) {
    say(format_args!("{value:#}"));
}

/// Lays out `rows` under `header`. All but the first `words` columns hold numbers.
pub(crate) fn table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>, words: usize) -> String {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).set_header(header).add_rows(rows);
    table.column_iter_mut().skip(words).for_each(|column| column.set_cell_alignment(CellAlignment::Right));
    table.trim_fmt()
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

/// 2 for bad usage or input, otherwise 1.
pub(crate) fn status(cause: &Error) -> ExitCode {
    ExitCode::from(if cause.kind() == ErrorKind::InvalidArgument { 2 } else { 1 })
}

/// Reports `cause`, also as a document if one is expected.
pub(crate) fn failure(cause: &Error, json: bool) -> ExitCode {
    remark(cause);
    if json {
        document(&json!({ "passed": false, "error": cause.to_string() }));
    }
    status(cause)
}
