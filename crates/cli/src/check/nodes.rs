//! The rows of `allfold check` that measure each node, and name those that are slow.

use std::time::Duration;

use allfold_coll::Communicator;
use allfold_core::Result;
use allfold_linalg::BackendConfig;
use serde_json::{Value, json};

use super::Row;
use crate::memory::RankMemory;
use crate::output::plural;
use crate::survey::comparison::{Comparison, good_link};
use crate::survey::gemm::NodeRates;
use crate::survey::gpu_memory::OwnGpus;
use crate::survey::loaded_links::Load;
use crate::survey::metric::{Kind, Metric, upper_median};
use crate::survey::triad::Triad;
use crate::survey::{Survey, injected, ring_links};

const MEMORY_BUDGET: Duration = Duration::from_millis(200);
/// A row names so many outliers. The verdict has them all.
const MAX_NAMED: usize = 2;

/// A row that ends by naming its `outliers`.
pub(super) fn naming(mut row: Row, outliers: &[Comparison], survey: &Survey) -> Row {
    let mut worst_first: Vec<&Comparison> = outliers.iter().collect();
    worst_first.sort_by(|a, b| a.share().total_cmp(&b.share()));
    let mut nodes = Vec::new();
    for outlier in worst_first {
        if !nodes.contains(&outlier.node) {
            nodes.push(outlier.node);
        }
    }
    for &node in nodes.iter().take(MAX_NAMED) {
        row.summary += &format!("; {} is slow", survey.hosts[node]);
    }
    if nodes.len() > MAX_NAMED {
        row.summary += &format!(", and {} more", nodes.len() - MAX_NAMED);
    }
    row.figures["outliers"] = json!(survey.hosts_of(nodes));
    row
}

/// The row for `metric`, which goes into the survey.
fn row_of(name: &str, summary: String, figures: Value, metric: Metric, survey: &mut Survey) -> Row {
    let row = Row { name: name.into(), summary, passed: metric.errors() == 0, figures };
    naming(row, &survey.add(metric), survey)
}

/// Each node's total, under `key`.
fn totals(metric: &Metric, key: &str, survey: &Survey) -> Value {
    let totals = metric.node_totals().into_iter();
    totals.map(|(node, total)| json!({ "host": survey.hosts[node], key: total })).collect()
}

pub(super) fn gemm(NodeRates { metric, backend, .. }: NodeRates, survey: &mut Survey) -> Row {
    let (median, unit) = (metric.median(), if metric.kind == Kind::Gemm { "core" } else { "GPU" });
    let summary = format!("{median:7.1} GFLOP/s per {unit}, {backend}");
    let nodes = totals(&metric, "gflops", survey);
    let figures = json!({ "backend": backend, "median_gflops": median, "nodes": nodes });
    row_of("gemm on each node", summary, figures, metric, survey)
}

pub(super) fn memory(world: &Communicator, survey: &mut Survey) -> Result<Row> {
    let room = RankMemory::for_matrices(world, &BackendConfig::choose(world)?)?.bytes / 2;
    let mut triad = Triad::new(world, room)?;
    let metric = triad.measure(world, injected::budget(MEMORY_BUDGET))?;
    let per_node = upper_median(metric.node_totals().into_values());
    let mut summary = format!("{per_node:7.1} GB/s per node");
    if metric.readings.len() > survey.hosts.len() {
        summary += &format!(", {:.1} per NUMA domain", metric.median());
    }
    let nodes = totals(&metric, "gbps", survey);
    let figures = json!({ "median_gbps": per_node, "array_bytes": triad.array_bytes, "nodes": nodes });
    Ok(row_of("memory bandwidth", summary, figures, metric, survey))
}

pub(super) fn gpus(world: &Communicator, survey: &mut Survey) -> Result<[Row; 2]> {
    let [memory, link] = OwnGpus::assign(world)?.measure(world, injected::budget(MEMORY_BUDGET))?;
    let rows = [("memory bandwidth", "", memory), ("host link", " in the slower direction", link)];
    Ok(rows.map(|(name, note, metric)| {
        let (median, count) = (metric.median(), metric.readings.len());
        let summary = format!("{median:7.1} GB/s{note}, on {}", plural(count, "GPU"));
        row_of(name, summary, json!({ "median_gbps": median, "gpus": count }), metric, survey)
    }))
}

/// There are none on a single node.
pub(super) fn links(world: &Communicator, survey: &mut Survey) -> Result<Vec<Row>> {
    let Some(load) = Load::new(world) else { return Ok(Vec::new()) };
    let links = ring_links::measure(world)?;
    let ring_links::Judgement { outliers, slow_links } = ring_links::judge(&links, survey);
    let [micros, gbps] = ring_links::KINDS.map(|kind| good_link(kind, links.iter().map(|it| it.value(kind))));
    let ring = Row {
        name: "links".into(),
        summary: format!("{micros:7.2} µs, {gbps:.2} GB/s on {}", plural(links.len(), "link")),
        passed: true,
        figures: json!({ "links": links, "slow_links": slow_links }),
    };
    let ring = naming(ring, &outliers, survey);

    let metric = load.measure(world)?;
    let (median, rounds) = (metric.median(), load.rounds());
    let summary = format!(
        "{median:7.2} GB/s each way per node, from {} in {}",
        plural(load.streams, "rank"),
        plural(rounds, "round")
    );
    let figures = json!({ "median_gbps": median, "rounds": rounds, "ranks_per_node": load.streams });
    Ok(vec![ring, row_of("links under load", summary, figures, metric, survey)])
}
