//! The rows of `allfold check` for GPUs.

use std::time::Instant;

use allfold_coll::Communicator;
use allfold_core::Result;
use allfold_gpu_shmem::compile_ahead;
use clap::ValueEnum;
use serde_json::json;

use super::Row;
use super::collectives::{every_type, timed};
use crate::bench::collective::Collective;
use crate::gpu::{OnGpu, choose};
use crate::survey::Survey;

pub(super) fn rows(world: &Communicator, survey: &mut Survey) -> Result<Vec<Row>> {
    let Some(gpu) = choose(world)? else { return Ok(Vec::new()) };
    world.barrier()?;
    let target = gpu.context().properties()?.target;
    let (on_gpu, seconds) = std::thread::scope(|scope| {
        scope.spawn(|| compile_ahead(super::kernels::SOURCE, &target));
        let start = Instant::now();
        OnGpu::new(world, gpu).map(|on_gpu| (on_gpu, start.elapsed().as_secs_f64()))
    })?;
    let mut rows = vec![Row {
        name: "start-up".into(),
        summary: format!("{:7.2} ms on {}", seconds * 1e3, on_gpu.describe()?),
        passed: true,
        figures: json!({ "seconds": seconds }),
    }];
    for &collective in Collective::value_variants() {
        let samples = timed(world, collective, |case, budget| on_gpu.measure(case, budget))?;
        rows.push(Row::of_samples(collective.name(), &samples));
    }
    rows.push(every_type(world, |case| on_gpu.verify(case))?);
    rows.extend(super::kernels::rows(world, &gpu)?);
    rows.extend(super::nodes::gpus(world, survey)?);
    Ok(rows.into_iter().map(|row| Row { name: format!("GPU {}", row.name), ..row }).collect())
}
