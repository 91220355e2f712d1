//! `allfold bench`: a sweep of sizes, in the terms of nccl-tests.

pub(crate) mod collective;
pub(crate) mod timing;

use std::process::ExitCode;
use std::time::Duration;

use allfold_base::{DataType, ReduceOp, Result, ensure};
use allfold_coll::Communicator;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use serde_json::json;

use crate::gpu::{self, OnGpu};
use crate::values::bytes;
use crate::{output, ranks};
use collective::{Case, Collective};
use timing::Sample;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// What to time
    #[arg(value_name = "OP")]
    operation: Collective,
    /// The first size: bytes in the largest buffer, with K, M or G for powers of 1024
    #[arg(long, default_value = "8", value_parser = bytes)]
    min: usize,
    /// The last size
    #[arg(long, default_value = "64M", value_parser = bytes)]
    max: usize,
    /// Each size is this many times the last
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u16).range(2..))]
    factor: u16,
    /// The element type
    #[arg(long = "type", value_name = "TYPE", default_value = "f32", value_parser = named(DataType::ALL, DataType::name))]
    data_type: DataType,
    /// The operator of a reduction
    #[arg(long, default_value = "sum", value_parser = named(ReduceOp::ALL, ReduceOp::name))]
    op: ReduceOp,
    #[command(flatten)]
    options: ranks::Options,
}

pub(crate) fn named<T: Copy + Send + Sync>(
    all: &'static [T],
    name: fn(T) -> &'static str,
) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(all.iter().map(|&value| name(value)))
        .map(move |text| *all.iter().find(|&&value| name(value) == text).expect("it is a possible value"))
}

pub(crate) fn main(arguments: &Arguments) -> Result<ExitCode> {
    let Arguments { min, max, .. } = *arguments;
    ensure!(min <= max, InvalidArgument, "--min is {min}, which is above --max, {max}");
    arguments.op.check(arguments.data_type)?;
    ranks::run(&arguments.options, 2, |world| sweep(world, arguments))
}

fn sweep(world: &Communicator, arguments: &Arguments) -> Result<bool> {
    let Arguments { operation, min, max, factor, data_type, op, ref options } = *arguments;
    let needed = max.saturating_mul(2 * allfold_coll::raw::topology(world).local_size());
    let usable = allfold_host::usable_memory();
    ensure!(
        needed as u64 <= usable,
        InvalidArgument,
        "--max needs {needed} bytes on this node, which has {usable}"
    );
    let speaks = world.rank() == 0 && !options.json;
    let mut place = crate::check::describe_job(world);
    let on_gpu = gpu::choose(world)?.map(|gpu| OnGpu::new(world, gpu)).transpose()?;
    if let Some(on_gpu) = &on_gpu {
        on_gpu.check_room(max)?;
        place += &format!("; {}", on_gpu.describe()?);
    }
    if speaks {
        let op = if operation.reduces() { format!(", {op}") } else { String::new() };
        output::say(format_args!("{} of {data_type}{op}: {place}", operation.name()));
        output::say(line(
            ["size (B)", "count", "time (µs)", "algbw (GB/s)", "busbw (GB/s)", "errors"].map(String::from),
        ));
    }
    let next = |&size: &usize| size.max(1).checked_mul(factor.into());
    let mut samples: Vec<Sample> = Vec::new();
    for size in std::iter::successors(Some(min), next).take_while(|&size| size <= max) {
        let case = Case::new(world, operation, data_type, op, size);
        // Sizes that are too small to divide among the ranks all come to nothing.
        if samples.last().is_some_and(|last| last.bytes == case.bytes())
            || (case.bytes() == 0 && size > 0 && size < max && operation != Collective::Barrier)
        {
            continue;
        }
        let budget = Duration::from_millis(60);
        let sample = match &on_gpu {
            Some(on_gpu) => on_gpu.measure(&case, budget)?,
            None => case.measure_on_host(world, budget)?,
        };
        if speaks {
            let Sample { bytes, count, seconds, algbw, busbw, errors } = sample;
            let [time, algbw, busbw] = [seconds * 1e6, algbw, busbw].map(|value| format!("{value:.2}"));
            output::say(line([bytes.to_string(), count.to_string(), time, algbw, busbw, errors.to_string()]));
        }
        samples.push(sample);
    }
    let passed = samples.iter().all(|sample| sample.errors == 0);
    if world.rank() == 0 && options.json {
        output::document(&json!({
            "passed": passed,
            "operation": operation.name(),
            "type": data_type.name(),
            "op": operation.reduces().then_some(op.name()),
            "ranks": world.size(),
            "job": place,
            "samples": samples,
        }));
    }
    Ok(passed)
}

/// Rows appear as they are measured, so their widths are fixed.
fn line(cells: [String; 6]) -> String {
    cells.map(|cell| format!("{cell:>14}")).concat()
}
