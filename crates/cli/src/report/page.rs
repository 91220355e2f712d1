//! The page's HTML. It needs no other file, runs no script, and escapes all text that it is given.

use std::fmt::{self, Write};

use html_escape::encode_safe;

use super::{Curve, Table, plot};

/// How every page begins. An earlier page is recognised by it.
const OPENING: &str = "\
<!DOCTYPE html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">
<meta name=\"viewport\" content=\"width=device-width\">
<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">
<title>allfold ";

const STYLE: &str = "\
body{font:15px/1.5 system-ui,sans-serif;color:#1c2430;background:#fff;max-width:72em;margin:2em auto;padding:0 1em}
h1{margin-bottom:0}h2{margin-top:1.6em;font-size:1.2em}
.passed{color:#17703a}.failed{color:#b3261e}
.plots{display:flex;flex-wrap:wrap;gap:1em}.plots svg{flex:1 1 24em;max-width:100%;height:auto}
.table{overflow-x:auto}table{border-collapse:collapse;font-variant-numeric:tabular-nums}
th,td{padding:.25em 1.2em .25em 0;border-bottom:1px solid #dde2e8;text-align:left;vertical-align:top}
.number{text-align:right;white-space:nowrap}";

pub(super) fn is_page(start: &[u8]) -> bool {
    start.starts_with(OPENING.as_bytes())
}

pub(super) struct Page<'a> {
    pub title: &'a str,
    pub job: String,
    pub passed: bool,
    pub results: Table,
    pub curves: Vec<Curve>,
    pub nodes: Table,
    pub environment: Table,
}

impl Page<'_> {
    pub(super) fn render(&self) -> Result<String, fmt::Error> {
        let (title, job) = (encode_safe(self.title), encode_safe(&self.job));
        let verdict = if self.passed { "passed" } else { "failed" };
        let mut page = format!(
            "{OPENING}{title}</title>\n<style>{STYLE}</style>\n\
             <h1>allfold {title}: <span class=\"{verdict}\">{verdict}</span></h1>\n<p>{job}</p>\n"
        );
        section(&mut page, "Results", &self.results)?;
        let latency = plot::draw("Time of one call", "µs", &self.curves, |sample| sample.seconds * 1e6)?;
        let bandwidth = plot::draw("Bus bandwidth", "GB/s", &self.curves, |sample| sample.busbw)?;
        writeln!(page, "<h2>Latency and bandwidth</h2>\n<div class=\"plots\">\n{latency}{bandwidth}</div>")?;
        section(&mut page, "Nodes", &self.nodes)?;
        section(&mut page, "Environment", &self.environment)?;
        Ok(page + "</html>\n")
    }
}

fn section(page: &mut String, heading: &str, table: &Table) -> fmt::Result {
    writeln!(page, "<h2>{heading}</h2>\n<div class=\"table\"><table>")?;
    let header: Vec<String> = table.header.iter().map(|&name| name.to_owned()).collect();
    for (tag, row) in [("th", &header)].into_iter().chain(table.rows.iter().map(|row| ("td", row))) {
        page.push_str("<tr>");
        for (column, cell) in row.iter().enumerate() {
            let class = match &**cell {
                "FAILED" => " class=\"failed\"",
                _ if column >= table.text_columns => " class=\"number\"",
                _ => "",
            };
            write!(page, "<{tag}{class}>{}</{tag}>", encode_safe(cell))?;
        }
        page.push_str("</tr>\n");
    }
    writeln!(page, "</table></div>")
}
