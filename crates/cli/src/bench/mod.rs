//! `allfold bench`: a sweep of sizes, in the format of nccl-tests.

pub(crate) mod collective;
pub(crate) mod rma;
pub(crate) mod timing;

use std::process::ExitCode;
use std::time::Duration;

use allfold_coll::Communicator;
use allfold_core::{DataType, ReduceOp, Result, ensure};
use allfold_shmem::{Heap, HeapSize};
use clap::ValueEnum;
use clap::builder::PossibleValue;
use serde_json::json;

use crate::gpu::{self, OnGpu};
use crate::memory::RankMemory;
use crate::report::{Outcome, Report, Results, Table};
use crate::values::{bytes, name_of, named};
use crate::{output, ranks, stamp};
use collective::{Case, Collective};
use rma::RmaOp;
use timing::Sample;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// What to time
    #[arg(value_name = "OP")]
    operation: Operation,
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
    report: Report,
    #[command(flatten)]
    options: ranks::Options,
}

#[derive(Clone, Copy)]
enum Operation {
    Collective(Collective),
    RmaOp(RmaOp),
}

impl ValueEnum for Operation {
    fn value_variants<'a>() -> &'a [Self] {
        let collectives = Collective::value_variants().iter().copied().map(Self::Collective);
        Vec::leak(collectives.chain(RmaOp::value_variants().iter().copied().map(Self::RmaOp)).collect())
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        match self {
            Self::Collective(collective) => collective.to_possible_value(),
            Self::RmaOp(access) => access.to_possible_value(),
        }
    }
}

const BUDGET: Duration = Duration::from_millis(60);
/// How many buffers of the largest size a rank has at most.
const BUFFERS: u64 = 3;
/// What the heap holds beside the buffer.
const HEAP_OVERHEAD: u64 = 4096;
const HEADER: [&str; 6] = ["size (B)", "count", "time (µs)", "algbw (GB/s)", "busbw (GB/s)", "errors"];

pub(crate) fn main(arguments: &Arguments) -> Result<ExitCode> {
    let Arguments { min, max, .. } = *arguments;
    ensure!(min <= max, InvalidArgument, "--min is {min}, which is above --max, {max}");
    arguments.op.check(arguments.data_type)?;
    let (on_host, name) = (matches!(arguments.operation, Operation::RmaOp(_)), name_of(arguments.operation));
    let on_gpu = arguments.options.device.as_deref() == Some("gpu");
    ensure!(
        !(on_host && on_gpu),
        InvalidArgument,
        "{name} is timed on host memory only: leave out --device gpu"
    );
    let title = format!("bench {name}");
    ranks::run(&arguments.options, 2, |world| {
        arguments.report.around(world, &title, |_| bench(world, arguments))
    })
}

fn bench(world: &Communicator, arguments: &Arguments) -> Result<Results> {
    let Arguments { min, max, factor, data_type, op, .. } = *arguments;
    let next = |&size: &usize| size.max(1).checked_mul(factor.into());
    let mut sizes: Vec<usize> =
        std::iter::successors(Some(min), next).take_while(|&size| size <= max).collect();
    let mut place = ranks::describe(world);
    match arguments.operation {
        Operation::RmaOp(access) => {
            sizes.truncate(if access == RmaOp::Atomic { 1 } else { usize::MAX });
            let (heap, data_type) =
                (Heap::new(world)?, if access == RmaOp::Atomic { DataType::U64 } else { DataType::U8 });
            if access != RmaOp::Atomic {
                let heap_size = HeapSize::negotiate(world, &["SHMEM_SYMMETRIC_SIZE"])?;
                check_memory(world, &sizes, Some(heap_size))?;
            }
            let samples = sizes.into_iter().map(|size| access.measure(world, &heap, size, BUDGET));
            sweep(world, arguments, (data_type, None), &place, samples)
        }
        Operation::Collective(collective) => {
            if collective != Collective::Barrier {
                check_memory(world, &sizes, None)?;
            }
            let on_gpu = gpu::choose(world)?.map(|gpu| OnGpu::new(world, gpu)).transpose()?;
            if let Some(on_gpu) = &on_gpu {
                on_gpu.check_free_memory(max)?;
                place += &format!("; {}", on_gpu.describe()?);
            }
            // Sizes that are too small to divide among the ranks all come to nothing.
            let case = |&size: &usize| Case::new(world, collective, data_type, op, size);
            let last = sizes[sizes.len() - 1];
            sizes.retain(|size| case(size).bytes() > 0 || [0, last].contains(size));
            sizes.dedup_by_key(|size| case(size).bytes());
            let samples = sizes.iter().map(case).map(|case| match &on_gpu {
                Some(on_gpu) => on_gpu.measure(&case, BUDGET),
                None => case.measure_on_host(world, BUDGET),
            });
            sweep(world, arguments, (data_type, collective.reduces().then_some(op)), &place, samples)
        }
    }
}

/// Refuses `sizes` if the last does not fit in a rank's memory, or in its symmetric heap. Collective.
fn check_memory(world: &Communicator, sizes: &[usize], heap: Option<HeapSize>) -> Result<()> {
    let (memory, last) = (RankMemory::for_buffers(world)?, sizes[sizes.len() - 1] as u64);
    let in_heap = heap.map_or(u64::MAX, |heap| (heap.bytes as u64).saturating_sub(HEAP_OVERHEAD));
    let largest = in_heap.min(memory.bytes / BUFFERS);
    // Rounded down to three or four bits, so that it still fits when the user tries it.
    let step = 1 << largest.max(8).ilog2().saturating_sub(3);
    let advice = match (largest / step).saturating_sub(1) * step {
        0 => "no size fits".into(),
        bytes => format!("--max {} would fit", output::size(bytes as usize).replace(' ', "")),
    };
    if last > memory.bytes / BUFFERS {
        return Err(memory.refusal("--max", last.saturating_mul(BUFFERS), &advice));
    }
    let room = output::rounded_size(in_heap);
    ensure!(
        last <= in_heap,
        InvalidArgument,
        "--max needs more than the {room} of a symmetric heap; {advice}"
    );
    Ok(())
}

/// Takes the samples, and shows each as it comes.
fn sweep(
    world: &Communicator,
    arguments: &Arguments,
    (data_type, op): (DataType, Option<ReduceOp>),
    place: &str,
    samples: impl Iterator<Item = Result<Sample>>,
) -> Result<Results> {
    let (name, prints) = (name_of(arguments.operation), world.rank() == 0 && !arguments.options.json);
    let show = |cells: &[String]| {
        if !prints {
            return Ok(());
        }
        output::say(cells.iter().map(|cell| format!("{cell:>14}")).collect::<String>())
    };
    if prints {
        output::say(format_args!(
            "{name} of {data_type}{}: {place}",
            op.map_or(String::new(), |op| format!(", {op}"))
        ))?;
    }
    show(&HEADER.map(String::from))?;
    let cells = |&Sample { bytes, count, seconds, algbw, busbw, errors }: &Sample| {
        let [algbw, busbw] = [algbw, busbw].map(|value| format!("{value:.2}"));
        vec![
            bytes.to_string(),
            count.to_string(),
            format!("{:.3}", seconds * 1e6),
            algbw,
            busbw,
            errors.to_string(),
        ]
    };
    let samples = samples
        .map(|sample| sample.and_then(|sample| show(&cells(&sample)).map(|()| sample)))
        .collect::<Result<Vec<_>>>()?;
    let passed = samples.iter().all(|sample| sample.errors == 0);
    if world.rank() == 0 && arguments.options.json {
        let document = json!({
            "passed": passed,
            "operation": name,
            "type": data_type.name(),
            "op": op.map(ReduceOp::name),
            "ranks": world.size(),
            "job": place,
            "samples": samples,
        });
        stamp::print_document(document, &stamp::hosts(world))?;
    }
    let table = Table { header: HEADER.into(), rows: samples.iter().map(cells).collect(), text_columns: 0 };
    let (outcome, reason) = match samples.iter().map(|sample| sample.errors).sum::<u64>() {
        0 => (Outcome::Passed, "The result was right at every size.".into()),
        errors => (Outcome::Failed, format!("{}.", output::plural(errors as usize, "wrong element"))),
    };
    Ok(Results { outcome, reason, table, curves: vec![(name, samples)] })
}
