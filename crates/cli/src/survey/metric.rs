//! The figures that are measured for each node.

use std::collections::BTreeMap;

use allfold_coll::{Communicator, raw};
use allfold_core::Result;
use serde::{Deserialize, Serialize};

use super::injected;
use crate::ranks;

/// What is measured. Its name in JSON is part of the stored format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Kind {
    /// For each node, per core.
    Gemm,
    /// For each GPU.
    GpuGemm,
    /// For each NUMA domain.
    Memory,
    GpuMemory,
    GpuHostLink,
    /// The better of a node's two links in the ring.
    LinkLatency,
    LinkBandwidth,
    /// A node's bandwidth while all nodes send.
    LoadedBandwidth,
    /// A node's score with `hpl --each-node`.
    Linpack,
}

impl Kind {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Gemm => "GEMM",
            Self::GpuGemm => "GPU GEMM",
            Self::Memory => "memory",
            Self::GpuMemory => "GPU memory",
            Self::GpuHostLink => "GPU host link",
            Self::LinkLatency => "link latency",
            Self::LinkBandwidth => "link bandwidth",
            Self::LoadedBandwidth => "links under load",
            Self::Linpack => "Linpack",
        }
    }

    pub(crate) fn unit(self) -> &'static str {
        match self {
            Self::Gemm => "GFLOP/s per core",
            Self::GpuGemm | Self::Linpack => "GFLOP/s",
            Self::LinkLatency => "µs",
            _ => "GB/s",
        }
    }

    /// A value, with about three significant digits.
    pub(crate) fn format(value: f64) -> String {
        let places = [100.0, 10.0, 0.1].into_iter().filter(|&limit| value < limit).count();
        format!("{value:.places$}")
    }
}

/// One figure of a node, or of a part of it.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Reading {
    pub node: usize,
    /// Such as "NUMA 1" or "GPU 0000:3b:00.0".
    pub part: Option<String>,
    /// How many cores took part, if the figure depends on that.
    pub cores: Option<usize>,
    pub value: f64,
    /// How many results were wrong.
    pub errors: u64,
}

/// One rank's contribution to a [`Reading`]. Those for the same part of a node add up.
#[derive(Serialize, Deserialize)]
pub(crate) struct Contribution {
    pub part: Option<String>,
    pub cores: Option<usize>,
    pub rate: f64,
    pub errors: u64,
}

/// All readings of one kind, by node and then by part.
#[derive(Clone, Debug)]
pub(crate) struct Metric {
    pub kind: Kind,
    pub readings: Vec<Reading>,
}

impl Metric {
    /// Adds up all ranks' contributions on rank 0. The other ranks get no readings. Collective.
    pub(crate) fn gather(world: &Communicator, kind: Kind, own: Vec<Contribution>) -> Result<Self> {
        let (topology, mut sums) = (raw::topology(world), BTreeMap::new());
        let mut hosts = BTreeMap::new();
        for (rank, contributions) in ranks::gather(world, &own)?.into_iter().enumerate() {
            let node = topology.node_of(rank);
            hosts.insert(node, topology.host_of(rank));
            for Contribution { part, cores, rate, errors } in contributions {
                let empty = Reading { node, part: part.clone(), ..Reading::default() };
                let sum = sums.entry((node, part)).or_insert(empty);
                sum.cores = cores.map(|cores| cores + sum.cores.unwrap_or(0));
                sum.value += rate;
                sum.errors += errors;
            }
        }
        let mut readings: Vec<Reading> = sums.into_values().collect();
        for reading in &mut readings {
            if kind == Kind::Gemm {
                // Nodes may have different numbers of ranks and threads, so they are compared by the core.
                reading.value /= reading.cores.unwrap_or(1) as f64;
            }
            reading.value = injected::rate(kind, &[hosts[&reading.node]], reading.value);
        }
        Ok(Self { kind, readings })
    }

    pub(crate) fn median(&self) -> f64 {
        upper_median(self.readings.iter().map(|reading| reading.value))
    }

    pub(crate) fn errors(&self) -> u64 {
        self.readings.iter().map(|reading| reading.errors).sum()
    }

    /// For each node that has readings, the rate of all of its cores or parts together.
    pub(crate) fn node_totals(&self) -> BTreeMap<usize, f64> {
        let mut totals = BTreeMap::new();
        for reading in &self.readings {
            let count = if self.kind == Kind::Gemm { reading.cores.unwrap_or(1) } else { 1 };
            *totals.entry(reading.node).or_default() += reading.value * count as f64;
        }
        totals
    }
}

/// The value that `share` of the others lie below, or 0 if there is none.
pub(crate) fn quantile(values: impl IntoIterator<Item = f64>, share: f64) -> f64 {
    let mut sorted: Vec<f64> = values.into_iter().collect();
    sorted.sort_by(f64::total_cmp);
    sorted.get((sorted.len() as f64 * share) as usize).copied().unwrap_or(0.0)
}

/// Of two rates this is the higher, so that a slow node shows even beside a single good one.
pub(crate) fn upper_median(values: impl IntoIterator<Item = f64>) -> f64 {
    quantile(values, 0.5)
}
