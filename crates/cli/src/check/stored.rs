//! The part of `allfold check --json` that later checks read, in each format that a release has written.
//!
//! A new key or a new kind of metric does not need a new format. Any other change does, with a reader here and a
//! sample in `tests/records`.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::survey::Survey;
use crate::survey::metric::{Kind, Metric};
use crate::survey::ring_links::{self, Link};

/// What this release writes under `format`. Release 0.1.0 wrote format 1, which has no such key.
pub(super) const FORMAT: u64 = 2;

#[derive(Serialize, Deserialize)]
pub(super) struct StoredReading {
    pub host: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub part: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cores: Option<usize>,
    pub value: f64,
}

/// An element of `metrics`.
#[derive(Serialize, Deserialize)]
pub(super) struct StoredMetric {
    /// A [`Kind`], perhaps of a later release.
    name: Value,
    unit: String,
    readings: Vec<StoredReading>,
}

fn stored_readings(metric: &Metric, hosts: &[String]) -> Vec<StoredReading> {
    let readings = metric.readings.iter().cloned();
    readings
        .map(|it| StoredReading {
            host: hosts[it.node].clone(),
            part: it.part,
            cores: it.cores,
            value: it.value,
        })
        .collect()
}

pub(super) fn metrics(survey: &Survey) -> Vec<StoredMetric> {
    let store = |metric: &Metric| StoredMetric {
        name: serde_json::json!(metric.kind),
        unit: metric.kind.unit().into(),
        readings: stored_readings(metric, &survey.hosts),
    };
    survey.metrics.iter().map(store).collect()
}

/// What an earlier check measured.
pub(super) struct Earlier {
    pub started: Option<String>,
    pub readings: Vec<(Kind, StoredReading)>,
    /// Whether GEMM rates are those of whole nodes. Format 1 did not say how many cores or GPUs each had.
    pub has_node_totals: bool,
}

/// The keys that tell what a document is.
#[derive(Deserialize)]
#[serde(expecting = "the JSON object of a check")]
struct Header {
    format: Option<u64>,
    rows: Option<serde::de::IgnoredAny>,
    error: Option<String>,
}

fn parse<'a, T: Deserialize<'a>>(text: &'a str) -> Result<T, String> {
    serde_json::from_str(text).map_err(|cause| format!("{cause}. {WHAT_TO_SAVE}"))
}

const WHAT_TO_SAVE: &str = "Save the stdout of `allfold check --json`, and nothing else";

impl Earlier {
    /// The error says what is wrong with `text`.
    pub(super) fn parse(text: &str) -> Result<Self, String> {
        if text.trim().is_empty() {
            return Err(
                "it is empty. If this check's output goes to the same file, the shell has emptied it".into(),
            );
        }
        let earlier = match parse::<Header>(text)? {
            Header { format: Some(FORMAT), .. } => Self::of_format_2(text)?,
            Header { format: Some(format), .. } => {
                return Err(format!("it has format {format}, and this release reads up to {FORMAT}"));
            }
            Header { rows: Some(_), .. } => Self::of_format_1(text)?,
            Header { error: Some(cause), .. } => {
                return Err(format!("that run ended with an error: {cause}"));
            }
            Header { .. } => return Err(format!("it is not the record of a check. {WHAT_TO_SAVE}")),
        };
        if earlier.readings.is_empty() {
            return Err("it has no figures for any node".into());
        }
        match earlier.readings.iter().find(|(_, reading)| reading.value <= 0.0) {
            Some((kind, it)) => Err(format!("it gives {} for the {} of {}", it.value, kind.name(), it.host)),
            None => Ok(earlier),
        }
    }

    fn of_format_2(text: &str) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Document {
            started: String,
            metrics: Vec<StoredMetric>,
        }
        let (Document { started, metrics }, mut readings) = (parse(text)?, Vec::new());
        for metric in metrics {
            if let Ok(kind) = Kind::deserialize(&metric.name) {
                readings.extend(metric.readings.into_iter().map(|reading| (kind, reading)));
            }
        }
        Ok(Self { started: Some(started), readings, has_node_totals: false })
    }

    fn of_format_1(text: &str) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Document {
            rows: Vec<Row>,
        }
        #[derive(Deserialize)]
        struct Row {
            name: String,
            summary: String,
            figures: Value,
        }
        #[derive(Deserialize)]
        struct Node {
            host: String,
            gflops: f64,
        }
        let mut readings = Vec::new();
        for Row { name, summary, figures } in parse::<Document>(text)?.rows {
            let in_row = |cause| format!("in the row \"{name}\", {cause}");
            if name == "gemm on each node" {
                let kind = if summary.contains("GFLOP/s a GPU") { Kind::GpuGemm } else { Kind::Gemm };
                for Node { host, gflops } in Vec::deserialize(&figures["nodes"]).map_err(in_row)? {
                    readings.push((kind, StoredReading { host, part: None, cores: None, value: gflops }));
                }
            } else if name == "links" {
                let links: Vec<Link> = Vec::deserialize(&figures["links"]).map_err(in_row)?;
                let hosts = ring_links::hosts(&links);
                for metric in ring_links::by_node(&links) {
                    readings.extend(stored_readings(&metric, &hosts).into_iter().map(|it| (metric.kind, it)));
                }
            }
        }
        Ok(Self { started: None, readings, has_node_totals: true })
    }
}
