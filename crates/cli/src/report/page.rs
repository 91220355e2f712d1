//! The page's HTML. It needs no other file, runs no script, and escapes all text that it is given.

use std::fmt::{self, Write};

use html_escape::encode_safe;

use super::html::{self, Cell};
use super::{Outcome, Results, Table, nodes, plot};
use crate::stamp;
use crate::survey::Survey;
use crate::survey::comparison::Finding;

/// How every page begins. An earlier page is recognised by it.
const OPENING: &str = "\
<!DOCTYPE html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">
<meta name=\"viewport\" content=\"width=device-width\">
<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">
<title>allfold ";

const STYLE: &str = include_str!("page.css");
/// How many of a command's own rows show before its table is unfolded. Those of `check` all do.
const VISIBLE_RESULTS: usize = 50;

pub(super) fn is_page(start: &[u8]) -> bool {
    start.starts_with(OPENING.as_bytes())
}

pub(super) struct Page<'a> {
    pub title: &'a str,
    pub job: String,
    pub results: &'a Results,
    pub survey: &'a Survey,
    pub environment: Table,
}

impl Page<'_> {
    pub(super) fn render(&self) -> Result<String, fmt::Error> {
        let Self { results, survey, .. } = self;
        let (mut page, findings) = (String::new(), survey.findings());
        self.write_headline(&mut page)?;
        self.write_outliers(&mut page, &findings)?;
        nodes::write(&mut page, survey)?;
        if survey.timeline.rounds() > 0 {
            let plots = plot::over_time(survey, &findings)?;
            writeln!(page, "<h2>Burn-in</h2>\n<div class=\"plots\">\n{plots}</div>")?;
        }
        section(&mut page, "Results", &results.table)?;
        let latency =
            plot::over_size("Time of one call", "µs", &results.curves, |sample| sample.seconds * 1e6)?;
        let bandwidth = plot::over_size("Bus bandwidth", "GB/s", &results.curves, |sample| sample.busbw)?;
        writeln!(page, "<h2>Latency and bandwidth</h2>\n<div class=\"plots\">\n{latency}{bandwidth}</div>")?;
        nodes::write_hardware(&mut page, survey)?;
        section(&mut page, "Environment", &self.environment)?;
        Ok(page + "</html>\n")
    }

    fn write_headline(&self, page: &mut String) -> fmt::Result {
        let (class, verdict) = match self.results.outcome {
            Outcome::Passed => ("passed", "passed"),
            Outcome::Outliers => ("slow", "passed, with outliers"),
            Outcome::Failed => ("failed", "failed"),
        };
        let hosts = self.survey.hostlist(0..self.survey.hosts.len());
        let [title, reason, job, hosts] =
            [self.title, &self.results.reason, &self.job, &hosts].map(encode_safe);
        let (started, version) = (stamp::started(), stamp::VERSION);
        writeln!(
            page,
            "{OPENING}{title}, {started}: {verdict}</title>\n<style>{STYLE}</style>\n\
             <h1>allfold {title}: <span class=\"{class}\">{verdict}</span><br><small>{reason}</small></h1>\n\
             <p>Started at <time>{started}</time> with allfold {version}: {job}.<br>Hosts: <code>{hosts}</code></p>"
        )
    }

    fn write_outliers(&self, page: &mut String, findings: &[Finding]) -> fmt::Result {
        if findings.is_empty() {
            return Ok(());
        }
        let list = self.survey.hostlist(findings.iter().map(|finding| finding.node));
        writeln!(
            page,
            "<h2>Outliers</h2>\n<p>As a Slurm host list: <code>{}</code></p>",
            encode_safe(&list)
        )?;
        let groups = self.survey.findings_by_label();
        let group = |(label, findings): &(String, Vec<Finding>)| {
            let (nodes, worst) = (self.survey.hostlist(findings.iter().map(|it| it.node)), &findings[0]);
            [label.clone(), nodes, self.survey.hosts[worst.node].clone(), worst.evidence()]
                .map(Cell::text)
                .into()
        };
        let header = ["reason", "nodes", "the worst", "its evidence"].map(Cell::text);
        html::table(page, &header, &groups.iter().map(group).collect::<Vec<_>>(), usize::MAX)?;
        if findings.len() == groups.len() {
            return Ok(());
        }
        let row = |it: &Finding| {
            [self.survey.hosts[it.node].clone(), it.label(), it.evidence()].map(Cell::text).into()
        };
        let (header, rows) =
            (["node", "reason", "evidence"].map(Cell::text), Vec::from_iter(findings.iter().map(row)));
        html::folded(page, &format!("All {} findings", rows.len()), &header, &rows)
    }
}

fn section(page: &mut String, heading: &str, table: &Table) -> fmt::Result {
    let cell = |(column, text): (usize, &str)| match text {
        "FAILED" => Cell::text(text).with_class("failed"),
        "SLOW" => Cell::text(text).with_class("slow"),
        _ if column >= table.text_columns => Cell::number(text),
        _ => Cell::text(text),
    };
    let header: Vec<Cell> = table.header.iter().copied().enumerate().map(cell).collect();
    let row = |row: &Vec<String>| row.iter().map(String::as_str).enumerate().map(cell).collect();
    writeln!(page, "<h2>{heading}</h2>")?;
    html::table(page, &header, &table.rows.iter().map(row).collect::<Vec<_>>(), VISIBLE_RESULTS)
}
