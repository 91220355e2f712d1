//! The rows of `allfold check` for collectives on host memory.

use std::time::{Duration, Instant};

use allfold_coll::Communicator;
use allfold_core::{DataType, ReduceOp, Result};
use clap::ValueEnum;
use serde_json::json;

use super::{BUDGET, Row};
use crate::bench::collective::{Case, Collective};
use crate::bench::timing::Sample;
use crate::report::{self, Curve};
use crate::survey::injected;

/// With `curves`, it also measures what a page plots. The sizes that a row has are not measured again.
pub(super) fn rows(world: &Communicator, mut curves: Option<&mut Vec<Curve>>) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    for &collective in Collective::value_variants() {
        let samples = timed(world, collective, |case, budget| case.measure_on_host(world, budget))?;
        let mut row = Row::of_samples(collective.name(), &samples);
        if let Some(curves) = curves.as_mut().filter(|_| report::PLOTTED.contains(&collective)) {
            let curve = report::complete_curve(world, collective, samples)?;
            row.passed &= curve.1.iter().all(|sample| sample.errors == 0);
            curves.push(curve);
        }
        if collective == Collective::Barrier {
            row.passed &= super::rma::barrier_waits_for_late_ranks(world)?;
        }
        rows.push(row);
    }
    rows.extend([every_type(world, |case| case.verify_on_host(world))?, split(world)?]);
    Ok(rows)
}

/// The latency of one element for each rank that needs one, and the bandwidth of a long vector.
pub(super) fn timed(
    world: &Communicator,
    collective: Collective,
    measure: impl Fn(&Case, Duration) -> Result<Sample>,
) -> Result<Vec<Sample>> {
    let case = |bytes| Case::new(world, collective, DataType::F64, ReduceOp::Sum, bytes);
    let short = Some(case(8)).filter(|case| case.count > 0).unwrap_or_else(|| case(8 * world.size()));
    let long = (collective != Collective::Barrier).then(|| case((8 << 20).max(8 * world.size())));
    [short].into_iter().chain(long).map(|case| measure(&case, injected::budget(BUDGET))).collect()
}

pub(super) fn every_type(world: &Communicator, verify: impl Fn(&Case) -> Result<usize>) -> Result<Row> {
    let (mut pairs, mut errors) = (0, 0);
    for &data_type in DataType::ALL {
        for &op in ReduceOp::ALL.iter().filter(|op| op.check(data_type).is_ok()) {
            let case = Case::new(world, Collective::AllReduce, data_type, op, 301 * data_type.size());
            errors += verify(&case)?;
            pairs += 1;
        }
    }
    let summary = format!("{pairs} pairs have the bits of the plain reference");
    Ok(Row {
        name: "types and operators".into(),
        summary,
        passed: errors == 0,
        figures: json!({ "pairs": pairs }),
    })
}

/// Odd and even ranks form communicators of their own, and use them at once.
fn split(world: &Communicator) -> Result<Row> {
    let start = Instant::now();
    let half = world.split(Some(world.rank() as u32 % 2), 0)?.expect("every rank has a colour");
    let seconds = start.elapsed().as_secs_f64();
    let mut members = vec![0; half.size()];
    half.all_gather(&[world.rank() as u64], &mut members)?;
    let passed = members.into_iter().eq((world.rank() as u64 % 2..world.size() as u64).step_by(2));
    Ok(Row {
        name: "split".into(),
        summary: format!("{:7.2} ms", seconds * 1e3),
        passed,
        figures: json!({ "seconds": seconds }),
    })
}
