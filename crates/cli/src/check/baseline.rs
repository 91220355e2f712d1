//! `--baseline`: reads the JSON of an earlier check, and compares each node with what it was.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;
use std::path::Path;

use allfold_core::{Result, ensure, error};
use serde_json::json;

use super::stored::{Earlier, StoredReading};
use super::{Row, nodes};
use crate::hostlist::{self, short_name};
use crate::output::{plural, printable};
use crate::survey::Survey;
use crate::survey::comparison::{Cause, Comparison};
use crate::survey::metric::{Kind, Metric, Reading};

/// Enough for the record of a burn-in on tens of thousands of nodes.
const MAX_MIB: u64 = 512;

pub(super) struct Baseline(Earlier);

impl Baseline {
    /// Fails unless the file is the JSON of a check that had at least one of `hosts`.
    pub(super) fn read(path: &Path, hosts: &[String]) -> Result<Self> {
        let (name, mut bytes) = (path.display(), Vec::new());
        let unreadable = |cause| error!(InvalidArgument, "cannot read the baseline {name}: {cause}");
        let file = File::open(path).map_err(unreadable)?;
        // A pipe has no length, and a long file need not be read to be refused.
        let mut length = file.metadata().map_err(unreadable)?.len();
        if length <= MAX_MIB << 20 {
            length = file.take((MAX_MIB << 20) + 1).read_to_end(&mut bytes).map_err(unreadable)? as u64;
        }
        ensure!(length <= MAX_MIB << 20, InvalidArgument, "the baseline {name} is longer than {MAX_MIB} MiB");
        let earlier = Earlier::parse(&encoding_rs::UTF_8.decode(&bytes).0).map_err(|cause| {
            error!(InvalidArgument, "cannot use {name} as a baseline: {}", printable(&cause))
        })?;
        let baseline = Self(earlier);
        ensure!(
            !baseline.nodes_of(hosts).is_empty(),
            InvalidArgument,
            "the baseline {name} has none of this job's nodes: it has {}",
            hostlist::compress(baseline.hosts().into_iter().map(short_name))
        );
        Ok(baseline)
    }

    fn hosts(&self) -> BTreeSet<&str> {
        self.0.readings.iter().map(|(_, reading)| reading.host.as_str()).collect()
    }

    /// The node that each of the baseline's hosts is now. A name may have gained or lost its domain since.
    fn nodes_of(&self, hosts: &[String]) -> BTreeMap<&str, usize> {
        let exact: BTreeMap<&str, usize> = hosts.iter().map(String::as_str).zip(0..).collect();
        let short: BTreeMap<&str, usize> = hosts.iter().map(|host| short_name(host)).zip(0..).collect();
        let node_of = |host| exact.get(host).or(exact.get(short_name(host))).or(short.get(host)).copied();
        self.hosts().into_iter().filter_map(|host| Some((host, node_of(host)?))).collect()
    }

    /// Each reading of `metrics` beside the same one of the baseline, if that was measured on as many cores.
    fn comparisons(&self, metrics: &[Metric], hosts: &[String]) -> Vec<Comparison> {
        let (nodes, mut earlier) = (self.nodes_of(hosts), BTreeMap::new());
        for (kind, StoredReading { host, part, cores, value }) in &self.0.readings {
            if let Some(&node) = nodes.get(host.as_str()) {
                earlier.insert((*kind, node, part.clone(), *cores), *value);
            }
        }
        let mut comparisons = Vec::new();
        for metric in metrics {
            let (kind, totals) = (metric.kind, metric.node_totals());
            let in_total = self.0.has_node_totals && matches!(kind, Kind::Gemm | Kind::GpuGemm);
            for now @ Reading { node, part, cores, .. } in &metric.readings {
                let expected = if in_total {
                    // The node's earlier total, divided among its cores or GPUs as the present one is.
                    earlier.get(&(kind, *node, None, None)).map(|total| total * now.value / totals[node])
                } else {
                    earlier.get(&(kind, *node, part.clone(), *cores)).copied()
                };
                comparisons.extend(expected.map(|it| Comparison::new(Cause::Regressed, kind, now, it)));
            }
        }
        comparisons
    }

    /// Adds the comparisons to `survey`. The row fails if there are none, since that would prove nothing.
    pub(super) fn compare(&self, survey: &mut Survey) -> Row {
        let comparisons = self.comparisons(&survey.metrics, &survey.hosts);
        let compared: BTreeSet<usize> = comparisons.iter().map(|comparison| comparison.node).collect();
        let readings: usize = survey.metrics.iter().map(|metric| metric.readings.len()).sum();
        let mut summary = format!(
            "{} of {} compared with {}",
            comparisons.len(),
            plural(readings, "figure"),
            self.0.started.as_deref().unwrap_or("a record of 0.1.0")
        );
        let not_compared: Vec<usize> = (0..survey.hosts.len()).filter(|it| !compared.contains(it)).collect();
        if !not_compared.is_empty() {
            let list = survey.hostlist(not_compared.iter().copied());
            summary += &format!("; it has nothing on the same cores or GPUs of {list}");
        }
        let present = self.nodes_of(&survey.hosts);
        let absent: Vec<&str> = self.hosts().into_iter().filter(|host| !present.contains_key(host)).collect();
        if !absent.is_empty() {
            summary +=
                &format!("; this job lacks {}", hostlist::compress(absent.iter().map(|it| short_name(it))));
        }
        let figures = json!({
            "started": self.0.started,
            "compared": comparisons.len(),
            "not_compared": survey.hosts_of(not_compared),
            "absent": absent,
        });
        let row = Row { name: "baseline".into(), summary, passed: !comparisons.is_empty(), figures };
        let regressed: Vec<Comparison> = comparisons.iter().filter(|it| it.is_outlier()).cloned().collect();
        survey.comparisons.extend(comparisons);
        nodes::naming(row, &regressed, survey)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    /// Each was written by the first release of its format, on three nodes of two cores.
    const FORMAT_1: &str = include_str!("../../tests/records/format-1.json");
    const FORMAT_2: &str = include_str!("../../tests/records/format-2.json");

    fn read(bytes: &[u8]) -> Result<Baseline> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        Baseline::read(file.path(), &["node2".into()])
    }

    /// Compares a job of node2 and a new node, with one reading each.
    fn compare(record: &str, kind: Kind, part: Option<&str>, cores: Option<usize>) -> (Row, Vec<f64>) {
        let hosts = vec!["node9".to_owned(), "node2".to_owned()];
        let reading = |node| Reading { node, part: part.map(String::from), cores, value: 1e-3, errors: 0 };
        let metrics = vec![Metric { kind, readings: vec![reading(0), reading(1)] }];
        let mut survey = Survey { names: hosts.clone(), hosts, metrics, ..Survey::default() };
        let row = read(record.as_bytes()).unwrap().compare(&mut survey);
        (row, survey.comparisons.iter().map(|comparison| comparison.expected).collect())
    }

    fn find<'a>(list: &'a Value, name: &str) -> &'a Value {
        list.as_array().unwrap().iter().find(|element| element["name"] == name).unwrap()
    }

    #[test]
    fn format_1_gives_each_node_s_gemm_rate_and_better_link() {
        let rows = &serde_json::from_str::<Value>(FORMAT_1).unwrap()["rows"];
        let total = find(rows, "gemm on each node")["figures"]["nodes"][1]["gflops"].as_f64().unwrap();
        let (row, expected) = compare(FORMAT_1, Kind::Gemm, None, Some(2));
        assert!((expected[0] - total / 2.0).abs() < 1e-9 && row.figures["outliers"] == json!(["node2"]));
        let link =
            |index: usize| find(rows, "links")["figures"]["links"][index]["bandwidth"].as_f64().unwrap();
        assert_eq!(compare(FORMAT_1, Kind::LinkBandwidth, None, None).1, [link(0).max(link(1))]);
        assert!(!compare(FORMAT_1, Kind::GpuGemm, Some("GPU 0"), None).0.passed);
    }

    #[test]
    fn format_2_gives_every_reading_and_what_cannot_be_compared_is_listed() {
        let metrics = &serde_json::from_str::<Value>(FORMAT_2).unwrap()["metrics"];
        assert_eq!(read(FORMAT_2.as_bytes()).unwrap().0.readings.len(), 5 * 3);
        let (row, expected) = compare(FORMAT_2, Kind::Memory, Some("NUMA 0"), Some(2));
        assert_eq!(expected, [find(metrics, "memory")["readings"][1]["value"].as_f64().unwrap()]);
        assert!(row.passed && row.summary.contains("of node9; this job lacks node[1,3]"), "{}", row.summary);
        assert!(!compare(FORMAT_2, Kind::Memory, Some("NUMA 0"), Some(1)).0.passed);
    }

    #[test]
    fn a_record_may_be_saved_by_windows_or_have_metrics_of_a_later_release() {
        let windows = format!("\u{feff}{}", FORMAT_2.replace('\n', "\r\n"));
        let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let later = FORMAT_2.replace("\"loaded_bandwidth\"", "\"disk\"");
        let counts =
            [windows.as_bytes(), &utf16, later.as_bytes()].map(|it| read(it).unwrap().0.readings.len());
        assert_eq!(counts, [15, 15, 12]);
    }

    #[test]
    fn what_is_no_record_is_refused_with_the_cause() {
        for (text, words) in [
            (
                FORMAT_2.replace("\"format\": 2", "\"format\": 3"),
                "it has format 3, and this release reads up to 2",
            ),
            (FORMAT_2[..2000].into(), "EOF while parsing"),
            (format!("srun: job 7 queued\n{FORMAT_2}"), "at line 1 column 1. Save the stdout"),
            (FORMAT_2.replace("\"value\": ", "\"value\": -"), "it gives -"),
            (r#"{"passed": false, "error": "rank 1\u001b died"}"#.into(), "an error: rank 1\u{fffd} died"),
        ] {
            let refusal = read(text.as_bytes()).err().unwrap().to_string();
            assert!(refusal.contains(words), "{refusal}");
        }
    }
}
