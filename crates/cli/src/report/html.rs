//! The page's tables. They escape all text that they are given.

use std::fmt::{self, Write};

use html_escape::encode_safe;

/// How many rows of a table with a row for each node show before it is unfolded.
pub(super) const VISIBLE_ROWS: usize = 16;

pub(super) struct Cell {
    pub text: String,
    pub classes: Vec<&'static str>,
    /// Shown when the reader points at the cell.
    pub tip: Option<String>,
}

impl Cell {
    pub(super) fn text(text: impl Into<String>) -> Self {
        Self { text: text.into(), classes: Vec::new(), tip: None }
    }

    pub(super) fn number(text: impl Into<String>) -> Self {
        Self::text(text).with_class("number")
    }

    pub(super) fn with_class(mut self, class: &'static str) -> Self {
        self.classes.push(class);
        self
    }
}

/// The rows after the first `visible` are folded away.
pub(super) fn table(page: &mut String, header: &[Cell], rows: &[Vec<Cell>], visible: usize) -> fmt::Result {
    let (shown, rest) = rows.split_at(visible.min(rows.len()));
    unfolded(page, header, shown)?;
    if rest.is_empty() { Ok(()) } else { folded(page, &format!("{} more", rest.len()), header, rest) }
}

/// A table that shows when the reader clicks on `summary`.
pub(super) fn folded(page: &mut String, summary: &str, header: &[Cell], rows: &[Vec<Cell>]) -> fmt::Result {
    writeln!(page, "<details><summary>{}</summary>", encode_safe(summary))?;
    unfolded(page, header, rows)?;
    writeln!(page, "</details>")
}

fn unfolded(page: &mut String, header: &[Cell], rows: &[Vec<Cell>]) -> fmt::Result {
    page.push_str("<div class=\"table\"><table>\n");
    for (tag, row) in [("th", header)].into_iter().chain(rows.iter().map(|row| ("td", &row[..]))) {
        page.push_str("<tr>");
        for Cell { text, classes, tip } in row {
            write!(page, "<{tag}")?;
            if !classes.is_empty() {
                write!(page, " class=\"{}\"", classes.join(" "))?;
            }
            if let Some(tip) = tip {
                write!(page, " title=\"{}\"", encode_safe(tip))?;
            }
            write!(page, ">{}</{tag}>", encode_safe(text))?;
        }
        page.push_str("</tr>\n");
    }
    writeln!(page, "</table></div>")
}
