//! The rows of `allfold check` for products and Linpack.

use std::time::Duration;

use allfold_coll::{Communicator, agree, raw};
use allfold_core::{DataType, Result};
use allfold_hpl::{Event, Input, sweep};
use allfold_linalg::{Backend, BackendConfig, Grid, Op, default_block, with_backend};
use serde_json::{Value, json};

use super::Row;
use crate::gemm::Trial;
use crate::memory::RankMemory;
use crate::plan::Product;

/// A node is named if it is slower than this share of the median.
const SLOW: f64 = 0.75;

pub(super) fn rows(world: &Communicator) -> Result<Vec<Row>> {
    let backend_config = BackendConfig::choose(world)?;
    let NodeRates { row: nodes, job_gflops: gflops } = each_node(world, &backend_config)?;
    let memory = RankMemory::for_matrices(world, &backend_config)?;
    let fitting = largest_order(&memory, &backend_config, 3.0 / world.size() as f64);
    // An order that takes about `seconds`, and is large enough for the number of ranks.
    let order = |seconds: f64, flops: f64| {
        let most = if backend_config.has_gpu() { 8192.0 } else { 4000.0 } * (world.size() as f64).sqrt();
        ((seconds * gflops * 1e9 / flops).cbrt().min(most) as usize).next_multiple_of(64).min(fitting)
    };
    Ok(vec![
        nodes,
        product(world, &backend_config, order(0.15, 2.0))?,
        linpack(world, &backend_config, order(0.6, 2.0 / 3.0))?,
    ])
}

/// The largest order at which so many `matrices` take half of a rank's memory. The rest is for buffers.
fn largest_order(memory: &RankMemory, backend_config: &BackendConfig, matrices: f64) -> usize {
    if backend_config.has_gpu() {
        return usize::MAX;
    }
    let elements = memory.bytes as f64 / 2.0 / size_of::<f64>() as f64;
    ((elements / matrices).sqrt() as usize / 64).max(1) * 64
}

fn upper_median(rates: &[f64]) -> f64 {
    let mut sorted = rates.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[sorted.len() / 2]
}

/// The indices of the rates that are far below the median.
fn outliers(rates: &[f64]) -> Vec<usize> {
    let median = upper_median(rates);
    (0..rates.len()).filter(|&node| rates[node] < SLOW * median).collect()
}

/// The GEMM rates of a job's nodes.
pub(crate) struct NodeRates {
    pub row: Row,
    /// The sum over all nodes.
    job_gflops: f64,
}

/// The sums over one node's ranks.
#[derive(Clone, Default)]
struct Node<'a> {
    host: &'a str,
    gflops: f64,
    /// Cores, or GPUs.
    workers: f64,
}

/// All ranks multiply matrices of their own at once.
pub(crate) fn each_node(world: &Communicator, backend_config: &BackendConfig) -> Result<NodeRates> {
    let fitting = largest_order(&RankMemory::for_matrices(world, backend_config)?, backend_config, 2.0);
    let (own, backend) = with_backend!(backend_config.start(world), |backend| {
        world.barrier()?;
        let order = fitting.min(backend.full_rate_order() / 2);
        let rates = agree(world, backend.gemm_rates(order, Duration::from_millis(400)))?;
        // Nodes may have different numbers of ranks and threads, so they are compared by the core.
        let workers = if backend_config.has_gpu() {
            1.0 / backend_config.sharers() as f64
        } else {
            backend.cpu().threads() as f64
        };
        Ok(([rates.mean / 1e9, workers], backend.name()))
    })?;
    let (topology, mut all) = (raw::topology(world), vec![[0.0; 2]; world.size()]);
    world.all_gather(&own, all.as_flattened_mut())?;
    let mut nodes = vec![Node::default(); topology.node_count()];
    for (rank, [gflops, workers]) in all.into_iter().enumerate() {
        let node = &mut nodes[topology.node_of(rank)];
        node.host = topology.host_of(rank);
        node.gflops += gflops;
        node.workers += workers;
    }
    let rates: Vec<f64> = nodes.iter().map(|node| node.gflops / node.workers).collect();
    let (median, slow) = (upper_median(&rates), outliers(&rates));
    let unit = if backend_config.has_gpu() { "GPU" } else { "core" };
    let named = slow.iter().map(|&node| format!("; {} is slow: {:.1}", nodes[node].host, rates[node]));
    let summary = format!("{median:7.1} GFLOP/s per {unit}, {backend}{}", named.collect::<String>());
    let as_json = |node: &Node<'_>| json!({ "host": node.host, "gflops": node.gflops });
    let figures = json!({
        "backend": backend,
        "median_gflops": median,
        "nodes": nodes.iter().map(as_json).collect::<Value>(),
        "outliers": slow.iter().map(|&node| nodes[node].host).collect::<Value>(),
    });
    Ok(NodeRates {
        row: Row { name: "gemm on each node".into(), summary, passed: true, figures },
        job_gflops: nodes.iter().map(|node| node.gflops).sum(),
    })
}

fn product(world: &Communicator, backend_config: &BackendConfig, n: usize) -> Result<Row> {
    let (data_type, transpose) = (DataType::F64, [Op::Transpose, Op::None]);
    let product = Product {
        m: n,
        n,
        k: n,
        data_type,
        transpose,
        memory: None,
        nb: Some(64),
        grid: None,
        host_matrices: false,
    };
    let trial = Trial::run(world, &product, 2, backend_config)?;
    let summary = format!("{:7.1} GFLOP/s at n = {n}, block-cyclic", trial.gflops);
    Ok(Row { name: "gemm".into(), summary, passed: trial.passed, figures: trial.figures() })
}

fn linpack(world: &Communicator, backend_config: &BackendConfig, n: usize) -> Result<Row> {
    let (grid @ [p, q], mut figures) = (Grid::squarest(world.size()), (0.0, 0.0));
    let nb = default_block(n, grid, backend_config.kc());
    let passed = sweep(world, backend_config, &Input::new(n, nb, grid), &mut |event| {
        if let Event::Finished(outcome) = event {
            figures = (outcome.gflops(), outcome.residual().unwrap_or(f64::NAN));
        }
        Ok(())
    })?;
    let (gflops, residual) = figures;
    Ok(Row {
        name: "hpl".into(),
        summary: format!("{gflops:7.1} GFLOP/s at N = {n} on {p} x {q}, residual {residual:.4}"),
        passed,
        figures: json!({ "n": n, "nb": nb, "p": p, "q": q, "gflops": gflops, "residual": residual }),
    })
}

#[test]
fn only_nodes_far_below_the_median_are_outliers() {
    assert_eq!(upper_median(&[30.0, 50.0]), 50.0);
    assert_eq!(outliers(&[50.0, 20.0, 47.0, 90.0, 52.0]), [1]);
    assert_eq!(outliers(&[30.0, 50.0]), [0]);
    assert!(outliers(&[30.0]).is_empty());
}
