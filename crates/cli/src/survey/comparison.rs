//! What makes a node an outlier: the limits, and the words for each reason.

use std::collections::BTreeMap;

use serde::Serialize;

use super::metric::{Kind, Metric, Reading, quantile, upper_median};
use crate::output::plural;

/// Why a node is an outlier. Its name in JSON is part of the stored format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Cause {
    /// It is slower than the other nodes.
    Slow,
    /// It became slower during the burn-in.
    Slowed,
    /// It is slower than in the baseline.
    Regressed,
    /// It gave a wrong result.
    Wrong,
    /// One of its ranks died or timed out.
    Lost,
}

/// The share of the expected speed below which a node is an outlier.
pub(crate) fn limit(cause: Cause, kind: Kind) -> f64 {
    // A network varies more than a processor does, and one node varies less than several differ.
    match (cause, kind) {
        (Cause::Regressed, Kind::LinkLatency) => 0.5,
        (Cause::Regressed, Kind::LinkBandwidth | Kind::LoadedBandwidth) => 0.7,
        (Cause::Regressed, _) => 0.85,
        (_, Kind::LinkLatency) => 1.0 / 3.0,
        (_, Kind::LinkBandwidth) => 0.5,
        (_, Kind::LoadedBandwidth) => 0.6,
        _ => 0.75,
    }
}

/// What a value is compared with.
pub(crate) fn reference(cause: Cause, kind: Kind) -> &'static str {
    match (cause, kind) {
        (Cause::Regressed, _) => "the baseline",
        (Cause::Slowed, _) => "its earlier rate",
        (_, Kind::LinkLatency | Kind::LinkBandwidth) => "a good link",
        _ => "the median",
    }
}

/// A reading beside what it should be.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Comparison {
    pub cause: Cause,
    pub kind: Kind,
    pub node: usize,
    pub part: Option<String>,
    pub value: f64,
    pub expected: f64,
}

impl Comparison {
    pub(crate) fn new(cause: Cause, kind: Kind, reading: &Reading, expected: f64) -> Self {
        Self { cause, kind, node: reading.node, part: reading.part.clone(), value: reading.value, expected }
    }

    /// The speed, as a share of the expected speed.
    pub(crate) fn share(&self) -> f64 {
        if self.kind == Kind::LinkLatency { self.expected / self.value } else { self.value / self.expected }
    }

    /// 0 at the expected speed, and 1 at the limit.
    pub(crate) fn severity(&self) -> f64 {
        (1.0 - self.share()) / (1.0 - limit(self.cause, self.kind))
    }

    pub(crate) fn is_outlier(&self) -> bool {
        self.share() < limit(self.cause, self.kind)
    }
}

/// The latency or bandwidth of a good link. A bad node spoils two links, so this is the best quartile and not
/// the median.
pub(crate) fn good_link(kind: Kind, values: impl IntoIterator<Item = f64>) -> f64 {
    if kind == Kind::LinkLatency {
        -quantile(values.into_iter().map(|value| -value), 0.75)
    } else {
        quantile(values, 0.75)
    }
}

/// Compares each reading with those of all nodes.
pub(crate) fn among_nodes(metric: &Metric) -> Vec<Comparison> {
    let Metric { kind, readings } = metric;
    let expected_with = |cores: Option<usize>| match (kind, cores) {
        (Kind::LinkLatency | Kind::LinkBandwidth, _) => {
            good_link(*kind, readings.iter().map(|reading| reading.value))
        }
        // Memory bandwidth grows with the cores, but at most in proportion. So fewer cores must reach at least
        // their share of what more cores reach, and more cores at least as much as fewer.
        (Kind::Memory, Some(cores)) => upper_median(
            readings
                .iter()
                .map(|other| other.value * (cores as f64 / other.cores.unwrap_or(cores) as f64).min(1.0)),
        ),
        _ => metric.median(),
    };
    let mut by_cores = BTreeMap::new();
    let compare = |reading: &Reading| {
        let expected = *by_cores.entry(reading.cores).or_insert_with(|| expected_with(reading.cores));
        Comparison::new(Cause::Slow, *kind, reading, expected)
    };
    readings.iter().map(compare).collect()
}

/// One reason why a node is an outlier.
#[derive(Clone, Debug)]
pub(crate) struct Finding {
    pub cause: Cause,
    pub node: usize,
    pub kind: Option<Kind>,
    pub part: Option<String>,
    /// For the causes that are about speed.
    pub comparison: Option<Comparison>,
    pub errors: u64,
}

impl Finding {
    pub(crate) fn slow(comparison: &Comparison) -> Self {
        let Comparison { cause, node, kind, part, .. } = comparison.clone();
        Self { cause, node, kind: Some(kind), part, comparison: Some(comparison.clone()), errors: 0 }
    }

    pub(crate) fn wrong(kind: Kind, reading: &Reading) -> Self {
        let Reading { node, part, errors, .. } = reading.clone();
        Self { cause: Cause::Wrong, node, kind: Some(kind), part, comparison: None, errors }
    }

    pub(crate) fn lost(node: usize) -> Self {
        Self { cause: Cause::Lost, node, kind: None, part: None, comparison: None, errors: 0 }
    }

    /// The reason in a few words, which complete "… on node7".
    pub(crate) fn label(&self) -> String {
        let name = match self.kind {
            Some(Kind::LinkLatency | Kind::LinkBandwidth) => "link",
            kind => kind.map_or("", Kind::name),
        };
        match self.cause {
            Cause::Slow => format!("slow {name}"),
            Cause::Slowed => format!("{name} slowed during burn-in"),
            Cause::Regressed => format!("{name} slower than the baseline"),
            Cause::Wrong => format!("wrong results from {name}"),
            Cause::Lost => "lost rank".into(),
        }
    }

    /// "NUMA 1: 41.0 GB/s, 45% of the median (91.0)".
    pub(crate) fn evidence(&self) -> String {
        let figures = match &self.comparison {
            Some(comparison @ Comparison { cause, kind, value, expected, .. }) => {
                let relation = match kind {
                    Kind::LinkLatency => format!("{:.1} times", 1.0 / comparison.share()),
                    _ => format!("{:.0}% of", 100.0 * comparison.share()),
                };
                let [value, expected] = [*value, *expected].map(Kind::format);
                format!("{value} {}, {relation} {} ({expected})", kind.unit(), reference(*cause, *kind))
            }
            None if self.cause == Cause::Lost => "it died or stopped answering".into(),
            None => plural(self.errors as usize, "wrong result"),
        };
        match &self.part {
            Some(part) => format!("{part}: {figures}"),
            None => figures,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The nodes that are outliers, given each one's cores and value.
    fn outliers(kind: Kind, nodes: &[(usize, f64)]) -> Vec<usize> {
        let reading = |(node, &(cores, value)): (usize, &(usize, f64))| Reading {
            node,
            cores: Some(cores),
            value,
            ..Reading::default()
        };
        let metric = Metric { kind, readings: nodes.iter().enumerate().map(reading).collect() };
        among_nodes(&metric).iter().filter(|it| it.is_outlier()).map(|it| it.node).collect()
    }

    #[test]
    fn only_nodes_far_below_the_median_are_outliers() {
        assert_eq!(outliers(Kind::Gemm, &[(1, 50.0), (8, 20.0), (1, 47.0), (1, 90.0), (1, 52.0)]), [1]);
        assert_eq!(outliers(Kind::Gemm, &[(1, 30.0), (1, 50.0)]), [0]);
        assert!(outliers(Kind::Gemm, &[(1, 30.0)]).is_empty());
        assert_eq!(outliers(Kind::LinkLatency, &[(1, 1.0), (1, 2.9), (1, 3.1)]), [2]);
    }

    #[test]
    fn memory_is_judged_fairly_where_the_job_has_fewer_or_more_cores() {
        // One core reaches 15 GB/s, and 16 or more saturate a domain at 100.
        assert!(
            outliers(Kind::Memory, &[(1, 15.0), (16, 100.0), (64, 100.0), (4, 55.0), (16, 98.0)]).is_empty()
        );
        assert!(outliers(Kind::Memory, &[(1, 15.0), (1, 15.0), (64, 100.0)]).is_empty());
        assert_eq!(outliers(Kind::Memory, &[(16, 100.0), (64, 60.0), (16, 100.0)]), [1]);
        assert_eq!(outliers(Kind::Memory, &[(16, 100.0), (8, 30.0), (16, 100.0)]), [1]);
    }
}
