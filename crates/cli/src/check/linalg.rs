//! The rows of `allfold check` for products and Linpack.

use std::time::Duration;

use allfold_coll::Communicator;
use allfold_core::{DataType, Result};
use allfold_hpl::{Event, Input, sweep};
use allfold_linalg::{BackendConfig, Grid, Op, default_block};
use serde_json::json;

use super::Row;
use crate::gemm::Trial;
use crate::memory::RankMemory;
use crate::plan::Product;
use crate::survey::gemm::{self, largest_order};
use crate::survey::{Survey, injected};

pub(super) fn rows(world: &Communicator, survey: &mut Survey) -> Result<Vec<Row>> {
    let backend_config = BackendConfig::choose(world)?;
    let rates = gemm::measure(world, &backend_config)?;
    let gflops = rates.job_gflops;
    let memory = RankMemory::for_matrices(world, &backend_config)?;
    // A small product's buffers can be twice the size of its three matrices.
    let fitting = largest_order(&memory, &backend_config, 9.0 / world.size() as f64);
    // An order that takes about `millis`, and is large enough for the number of ranks.
    let order = |millis: u64, flops: f64| {
        let seconds = injected::budget(Duration::from_millis(millis)).as_secs_f64();
        let most = if backend_config.has_gpu() { 8192.0 } else { 4000.0 } * (world.size() as f64).sqrt();
        ((seconds * gflops * 1e9 / flops).cbrt().min(most) as usize).next_multiple_of(64).min(fitting)
    };
    Ok(vec![
        super::nodes::gemm(rates, survey),
        product(world, &backend_config, order(150, 2.0))?,
        linpack(world, &backend_config, order(600, 2.0 / 3.0))?,
    ])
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
