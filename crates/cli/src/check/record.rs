//! What a check has found, its verdict, and its text and JSON.

use std::time::Instant;

use allfold_coll::{Communicator, raw};
use allfold_core::{Error, ErrorKind, Result};
use serde_json::{Value, json};

use super::burn_in::Progress;
use super::{Row, stored};
use crate::output::{self, clock_time, plural, printable};
use crate::report::{Curve, Outcome, Results, Table};
use crate::survey::Survey;
use crate::survey::comparison::{Cause, Finding};
use crate::{ranks, stamp};

/// The text lists so many findings. The JSON and the page have them all.
const MAX_LISTED: usize = 20;

/// Only rank 0's is complete.
pub(super) struct Record {
    pub rows: Vec<Row>,
    pub curves: Vec<Curve>,
    pub survey: Survey,
    pub burn_in: Option<Progress>,
    /// What ended the check early.
    error: Option<Error>,
    is_strict: bool,
    start: Instant,
}

impl Record {
    pub(super) fn new(survey: Survey, is_strict: bool, burn_in: Option<Progress>) -> Self {
        let start = Instant::now();
        Self { rows: Vec::new(), curves: Vec::new(), survey, burn_in, error: None, is_strict, start }
    }

    /// Notes the error that has ended the check, and the node that it blames.
    pub(super) fn end_with(&mut self, world: &Communicator, cause: &Error) {
        if let (ErrorKind::PeerLost | ErrorKind::Timeout, Some(rank)) = (cause.kind(), cause.rank()) {
            self.survey.faults.push(Finding::lost(raw::topology(world).node_of(rank)));
        }
        self.error = Some(cause.clone());
    }

    fn all_rows(&self) -> Vec<Row> {
        self.rows.iter().cloned().chain(self.burn_in.map(|burn_in| burn_in.row(&self.survey))).collect()
    }

    /// The outcome, and one sentence that gives the reasons.
    fn verdict(&self, rows: &[Row]) -> (Outcome, String) {
        let (mut reasons, outliers) = (Vec::new(), self.survey.reasons());
        reasons.extend(self.error.as_ref().map(Error::to_string));
        if let Some(Progress { elapsed, planned, is_complete: false, .. }) = self.burn_in {
            reasons.push(format!(
                "the burn-in has run for only {} of {}",
                clock_time(elapsed),
                clock_time(planned)
            ));
        }
        if let Some(Progress { wrong_results: count @ 1.., .. }) = self.burn_in {
            reasons.push(format!("the burn-in had {}", plural(count as usize, "wrong result")));
        }
        let failed: Vec<&str> =
            self.rows.iter().filter(|row| !row.passed).map(|row| row.name.as_str()).collect();
        if !failed.is_empty() {
            reasons.push(format!("{} of {} checks failed ({})", failed.len(), rows.len(), failed.join(", ")));
        }
        let time = match self.start.elapsed() {
            elapsed if elapsed.as_secs() < 60 => format!("{:.1} s", elapsed.as_secs_f64()),
            elapsed => clock_time(elapsed),
        };
        let passed = format!("{} checks passed in {time}", rows.len());
        if !reasons.is_empty() {
            reasons.extend((!outliers.is_empty()).then_some(outliers));
            (Outcome::Failed, format!("{}.", reasons.join("; ")))
        } else if outliers.is_empty() {
            (Outcome::Passed, format!("All {passed}."))
        } else if self.is_strict {
            (Outcome::Failed, format!("{outliers}. All results were right, but --strict allows no outlier."))
        } else {
            (Outcome::Outliers, format!("{outliers}. Apart from that, all {passed}."))
        }
    }

    pub(super) fn results(&self) -> Results {
        let rows = self.all_rows();
        let (outcome, reason) = self.verdict(&rows);
        let cells =
            rows.iter().map(|row| vec![row.name.clone(), row.result().into(), printable(&row.summary)]);
        let table =
            Table { header: vec!["check", "result", "speed"], rows: cells.collect(), text_columns: 3 };
        Results { outcome, reason: printable(&reason), table, curves: self.curves.clone() }
    }

    pub(super) fn print_text(&self, world: &Communicator, results: &Results) -> Result<()> {
        let Self { survey, .. } = self;
        let mut text = format!(
            "allfold {}: {}\n{} on {}\n\n{}\n\n",
            stamp::VERSION,
            ranks::describe(world),
            stamp::started(),
            survey.hostlist(0..survey.hosts.len()),
            output::table(&results.table.header, results.table.rows.clone(), results.table.text_columns)
        );
        let findings = survey.findings();
        if !findings.is_empty() {
            let cells =
                |it: &Finding| vec![printable(&survey.names[it.node]), it.label(), printable(&it.evidence())];
            text += &output::table(
                &["outlier", "reason", "evidence"],
                findings.iter().take(MAX_LISTED).map(cells),
                3,
            );
            if findings.len() > MAX_LISTED {
                let more = plural(findings.len() - MAX_LISTED, "milder finding");
                text += &format!("\n and {more}, which --json and --report list");
            }
            text += &format!(
                "\n\nHost list of the outliers: {}\n",
                survey.hostlist(findings.iter().map(|it| it.node))
            );
        }
        output::say(text + &last_line(results))
    }

    pub(super) fn print_json(&self, world: &Communicator, results: &Results) -> Result<()> {
        let (survey, findings) = (&self.survey, self.survey.findings());
        let outliers = || findings.iter().map(|finding| finding.node);
        let mut document = json!({
            "format": stored::FORMAT,
            "passed": results.passed(),
            "verdict": last_line(results),
            "strict": self.is_strict,
            "ranks": world.size(),
            "nodes": survey.hosts.len(),
            "transport": raw::engine(world).transports(),
            "seconds": self.start.elapsed().as_secs_f64(),
            "outliers": survey.hosts_of(outliers()),
            "outlier_hostlist": survey.hostlist(outliers()),
            "findings": findings.iter().map(|finding| finding_json(finding, survey)).collect::<Value>(),
            "rows": self.all_rows(),
            "metrics": stored::metrics(survey),
        });
        if let Some(burn_in) = self.burn_in {
            document["burn_in"] = burn_in_json(&burn_in, survey);
        }
        if let Some(cause) = &self.error {
            document["error"] = json!(cause.to_string());
        }
        stamp::print_document(document, &survey.hosts)?;
        output::note_on_stderr(last_line(results));
        Ok(())
    }
}

fn last_line(Results { outcome, reason, .. }: &Results) -> String {
    match outcome {
        Outcome::Passed => reason.clone(),
        Outcome::Outliers => format!("OUTLIERS: {reason}"),
        Outcome::Failed => format!("FAILED: {reason}"),
    }
}

fn finding_json(finding: &Finding, survey: &Survey) -> Value {
    let comparison = finding.comparison.as_ref();
    json!({
        "host": survey.hosts[finding.node],
        "cause": finding.cause,
        "metric": finding.kind,
        "part": finding.part,
        "value": comparison.map(|comparison| comparison.value),
        "expected": comparison.map(|comparison| comparison.expected),
        "wrong_results": (finding.cause == Cause::Wrong).then_some(finding.errors),
        "reason": format!("{}: {}", finding.label(), finding.evidence()),
    })
}

fn burn_in_json(progress: &Progress, survey: &Survey) -> Value {
    // There can be millions of these numbers, and their last digits are noise.
    let rounded = |values: Vec<f64>| values.iter().map(|it| (it * 1e3).round() / 1e3).collect::<Value>();
    let mut metrics = Vec::new();
    for (kind, nodes) in survey.timeline.by_node() {
        let node =
            |(node, rates): (usize, _)| json!({ "host": survey.hosts[node], "values": rounded(rates) });
        let nodes: Value = nodes.into_iter().map(node).collect();
        metrics.push(json!({ "name": kind, "unit": kind.unit(), "nodes": nodes }));
    }
    json!({ "complete": progress.is_complete, "seconds": rounded(survey.timeline.seconds()), "metrics": metrics })
}
