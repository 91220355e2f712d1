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

/// The record of a burn-in on 10,000 nodes with GPUs has about 150 MiB.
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
