//! What each node of a job can do, and which nodes are outliers.
//!
//! Every rank takes part in a measurement. Only rank 0 gets its readings, and only rank 0 judges them.

pub(crate) mod comparison;
pub(crate) mod gemm;
pub(crate) mod gpu_memory;
pub(crate) mod injected;
pub(crate) mod loaded_links;
pub(crate) mod metric;
pub(crate) mod ring_links;
pub(crate) mod timeline;
pub(crate) mod triad;

use std::collections::BTreeSet;

use allfold_coll::{Communicator, raw};
use allfold_core::Result;
use allfold_sys::inventory;
use serde::{Deserialize, Serialize};

use crate::{hostlist, ranks, stamp};
use comparison::{Cause, Comparison, Finding};
use metric::Metric;
use timeline::Timeline;

/// What a node is.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Hardware {
    pub cpu: String,
    pub kernel: String,
    pub cores: usize,
    pub memory_bytes: u64,
    /// The job's ranks on it.
    pub ranks: usize,
}

/// All that is known of a job's nodes. Lists of nodes are in the order of their first ranks.
#[derive(Default)]
pub(crate) struct Survey {
    pub hosts: Vec<String>,
    /// Their names in a host list.
    pub names: Vec<String>,
    pub hardware: Vec<Hardware>,
    pub metrics: Vec<Metric>,
    /// Each reading beside what it should be, whether it is an outlier or not.
    pub comparisons: Vec<Comparison>,
    /// What is wrong with nodes, other than their rates.
    pub faults: Vec<Finding>,
    /// The rates during a burn-in.
    pub timeline: Timeline,
}

impl Survey {
    /// With no measurement yet. Collective.
    pub(crate) fn new(world: &Communicator) -> Result<Self> {
        let own = (world.local_rank() == 0).then(|| {
            let hardware = Hardware {
                cpu: allfold_sys::processor().0,
                kernel: inventory::kernel(),
                cores: allfold_sys::machine_cores(),
                memory_bytes: inventory::installed_memory(),
                ranks: raw::topology(world).local_size(),
            };
            (hostlist::own_slurm_name(), hardware)
        });
        let (slurm_names, hardware) = ranks::gather(world, &own)?.into_iter().flatten().unzip();
        let hosts = stamp::hosts(world);
        Ok(Self { names: hostlist::node_names(&hosts, slurm_names), hosts, hardware, ..Self::default() })
    }

    /// Keeps `metric`, and compares its nodes with each other. Returns the comparisons of its outliers.
    pub(crate) fn add(&mut self, metric: Metric) -> Vec<Comparison> {
        let comparisons = comparison::among_nodes(&metric);
        let outliers = comparisons.iter().filter(|it| it.is_outlier()).cloned().collect();
        self.comparisons.extend(comparisons);
        self.note_errors(&metric);
        self.metrics.push(metric);
        outliers
    }

    /// Adds the wrong results behind `metric` to those that its nodes have given before.
    pub(crate) fn note_errors(&mut self, metric: &Metric) {
        for reading in metric.readings.iter().filter(|reading| reading.errors > 0) {
            let new = Finding::wrong(metric.kind, reading);
            let is_same = |old: &&mut Finding| {
                (old.cause, old.node, old.kind, &old.part) == (Cause::Wrong, new.node, new.kind, &new.part)
            };
            match self.faults.iter_mut().find(is_same) {
                Some(old) => old.errors += new.errors,
                None => self.faults.push(new),
            }
        }
    }

    /// The comparisons among nodes, with a baseline, and between the start of a burn-in and its course.
    pub(crate) fn all_comparisons(&self) -> Vec<Comparison> {
        self.comparisons.iter().cloned().chain(self.timeline.comparisons()).collect()
    }

    /// Everything that makes a node an outlier, the worst first.
    pub(crate) fn findings(&self) -> Vec<Finding> {
        let mut slow = self.all_comparisons();
        slow.retain(Comparison::is_outlier);
        slow.sort_by(|a, b| a.share().total_cmp(&b.share()));
        self.faults.iter().cloned().chain(slow.iter().map(Finding::slow)).collect()
    }

    /// The host names of `nodes`, each once.
    pub(crate) fn hosts_of(&self, nodes: impl IntoIterator<Item = usize>) -> Vec<&str> {
        BTreeSet::from_iter(nodes).into_iter().map(|node| self.hosts[node].as_str()).collect()
    }

    pub(crate) fn hostlist(&self, nodes: impl IntoIterator<Item = usize>) -> String {
        hostlist::compress(nodes.into_iter().map(|node| self.names[node].as_str()))
    }

    /// The findings by their labels. The groups, and the findings of each, have the worst first.
    pub(crate) fn findings_by_label(&self) -> Vec<(String, Vec<Finding>)> {
        let mut groups: Vec<(String, Vec<Finding>)> = Vec::new();
        for finding in self.findings() {
            let label = finding.label();
            match groups.iter_mut().find(|(known, _)| *known == label) {
                Some((_, findings)) => findings.push(finding),
                None => groups.push((label, vec![finding])),
            }
        }
        groups
    }

    /// "slow GEMM on node2; slow link on node[3-4]". It is empty if there is no outlier.
    pub(crate) fn reasons(&self) -> String {
        let reason = |(label, findings): (String, Vec<Finding>)| {
            format!("{label} on {}", self.hostlist(findings.iter().map(|finding| finding.node)))
        };
        self.findings_by_label().into_iter().map(reason).collect::<Vec<_>>().join("; ")
    }
}

/// Bits that look random and differ for each `index`, to fill memory and messages with.
#[inline]
fn pattern(index: usize) -> u64 {
    let product = (index as u64).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ (product >> 32)
}

/// Fills `words` with the [`pattern`] from index `first` on.
fn fill(words: &mut [u64], first: usize) {
    for (index, word) in words.iter_mut().enumerate() {
        *word = pattern(first + index);
    }
}

/// How many of `words` differ from what [`fill`] writes.
fn count_wrong(words: &[u64], first: usize) -> u64 {
    words.iter().enumerate().filter(|&(index, &word)| word != pattern(first + index)).count() as u64
}
