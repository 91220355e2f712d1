//! `--duration`: rounds of products, memory tests and messages, every one of them verified.

use std::time::{Duration, Instant};

use allfold_coll::Communicator;
use allfold_core::{DataType, ReduceOp, Result};
use allfold_linalg::{Backend, BackendConfig, with_backend};
use serde_json::json;

use super::interrupt::Interrupt;
use super::record::Record;
use super::{Row, nodes};
use crate::bench::collective::{Case, Collective};
use crate::bench::timing;
use crate::gpu::{self, OnGpu};
use crate::memory::RankMemory;
use crate::output::{clock_time, plural};
use crate::progress_meter::ProgressMeter;
use crate::survey::gemm::{VerifiedProducts, largest_order};
use crate::survey::gpu_memory::OwnGpus;
use crate::survey::loaded_links::Load;
use crate::survey::metric::Metric;
use crate::survey::timeline::MIN_ROUNDS;
use crate::survey::triad::Triad;
use crate::survey::{Survey, injected};

/// A round multiplies for this share of the burn-in, and at most for this long. Its other tests are shorter.
const GEMM_SHARE: u32 = 30;
const MAX_GEMM_TIME: Duration = Duration::from_secs(2);
/// How often the page is written, in case the job is killed.
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(15);

/// How far a burn-in has got.
#[derive(Clone, Copy)]
pub(super) struct Progress {
    pub planned: Duration,
    pub elapsed: Duration,
    /// On all ranks together.
    pub wrong_results: u64,
    pub is_complete: bool,
}

impl Progress {
    pub(super) fn new(planned: Duration) -> Self {
        Self { planned, elapsed: Duration::ZERO, wrong_results: 0, is_complete: false }
    }

    /// "12m 5s of 1h, 240 rounds, 0 wrong results".
    fn describe(&self, survey: &Survey) -> String {
        format!(
            "{} of {}, {}, {}",
            clock_time(self.elapsed),
            clock_time(self.planned),
            plural(survey.timeline.rounds(), "round"),
            plural(self.wrong_results as usize, "wrong result")
        )
    }

    pub(super) fn row(&self, survey: &Survey) -> Row {
        let figures = json!({
            "planned_seconds": self.planned.as_secs_f64(),
            "seconds": self.elapsed.as_secs_f64(),
            "rounds": survey.timeline.rounds(),
            "wrong_results": self.wrong_results,
        });
        let passed = self.is_complete && self.wrong_results == 0;
        let mut slowed = survey.timeline.comparisons();
        slowed.retain(|comparison| comparison.is_outlier());
        let row = Row { name: "burn-in".into(), summary: self.describe(survey), passed, figures };
        nodes::naming(row, &slowed, survey)
    }
}

/// What one rank repeats.
struct Work<'a, B> {
    world: &'a Communicator,
    products: VerifiedProducts<'a, B>,
    triad: Triad,
    gpus: Option<&'a (OwnGpus, OnGpu<'a>)>,
    load: Option<Load>,
    gemm_time: Duration,
}

/// What a round has found. Only rank 0 has readings.
struct Round {
    /// The rates that should stay as they are.
    rates: Vec<Metric>,
    /// Its rates change with the partners, so only its errors count.
    network: Option<Metric>,
    /// Wrong elements of collectives, which any rank may have caused.
    collective_errors: u64,
}

impl<B: Backend> Work<'_, B> {
    /// Collective.
    fn round(&mut self, number: usize, interrupt: &Interrupt) -> Result<Round> {
        let (world, gemm_time) = (self.world, self.gemm_time);
        let mut rates = vec![
            self.products.measure(world, gemm_time, || interrupt.has_come())?,
            self.triad.measure(world, gemm_time / 4)?,
        ];
        let network = self.load.as_ref().map(|load| load.round(world, number, gemm_time / 8)).transpose()?;
        let mut errors = 0;
        // The reference for a reduction takes time in proportion to the ranks, so that one is short.
        for (collective, bytes) in [(Collective::AllReduce, 2 << 10), (Collective::SendRecv, 1 << 20)] {
            let case = Case::new(world, collective, DataType::F64, ReduceOp::Sum, bytes);
            errors += case.verify_on_host(world)?;
            if let Some((_, on_gpu)) = self.gpus {
                errors += on_gpu.verify(&case)?;
            }
        }
        if let Some((own_gpus, _)) = self.gpus {
            rates.extend(own_gpus.measure(world, gemm_time / 16)?);
        }
        Ok(Round { rates, network, collective_errors: timing::total(world, errors)? })
    }
}

/// Runs until the time is over or a rank is interrupted. After an error, `record` has the rounds before it.
/// `checkpoint` saves the record so far. Collective.
pub(super) fn run(
    world: &Communicator,
    record: &mut Record,
    interrupt: &Interrupt,
    checkpoint: &dyn Fn(&Record),
) -> Result<()> {
    let Some(Progress { planned, .. }) = record.burn_in else { return Ok(()) };
    let backend_config = BackendConfig::choose(world)?;
    let memory = RankMemory::for_matrices(world, &backend_config)?;
    let on_gpu = |gpu| Ok::<_, allfold_core::Error>((OwnGpus::assign(world)?, OnGpu::new(world, gpu)?));
    let gpus = gpu::choose(world)?.map(on_gpu).transpose()?;
    // This comes first because the back end narrows the CPU mask from which the triad takes its cores.
    let triad = Triad::new(world, memory.bytes / 4)?;
    with_backend!(backend_config.start(world), |backend| {
        let products = VerifiedProducts::new(world, backend, largest_order(&memory, &backend_config, 3.0))?;
        let gemm_time = injected::budget((planned / GEMM_SHARE).min(MAX_GEMM_TIME));
        let work = Work { world, products, triad, gpus: gpus.as_ref(), load: Load::new(world), gemm_time };
        repeat(work, record, interrupt, checkpoint)
    })
}

fn repeat<B: Backend>(
    mut work: Work<'_, B>,
    record: &mut Record,
    interrupt: &Interrupt,
    checkpoint: &dyn Fn(&Record),
) -> Result<()> {
    let (world, start, mut next_checkpoint) = (work.world, Instant::now(), Duration::ZERO);
    let mut meter = ProgressMeter::with_first_line_after(Duration::ZERO);
    for number in 0.. {
        let Round { rates, network, collective_errors } = work.round(number, interrupt)?;
        let Record { survey, burn_in: Some(progress), .. } = record else { break };
        progress.elapsed = start.elapsed();
        progress.wrong_results += collective_errors;
        for metric in rates.iter().chain(&network) {
            progress.wrong_results += metric.errors();
            survey.note_errors(metric);
        }
        let is_over = progress.elapsed >= progress.planned && number + 1 >= MIN_ROUNDS;
        let mut any_rank = [is_over, interrupt.has_come()].map(u8::from);
        world.all_reduce_in_place(&mut any_rank, ReduceOp::Max)?;
        let [is_over, is_interrupted] = any_rank.map(|flag| flag != 0);
        progress.is_complete = is_over;
        if is_interrupted {
            // The round was cut short on some ranks, so its rates mean nothing.
            break;
        }
        survey.timeline.push(progress.elapsed.as_secs_f64(), &rates, &survey.hosts);
        if is_over {
            break;
        }
        if world.rank() == 0 {
            let Progress { elapsed, planned, .. } = *progress;
            let words = progress.describe(survey);
            if elapsed >= next_checkpoint {
                next_checkpoint = elapsed + CHECKPOINT_INTERVAL;
                checkpoint(record);
            }
            meter.show(elapsed.div_duration_f64(planned), |_| match record.survey.reasons().as_str() {
                "" => format!("burn-in: {words}"),
                reasons => format!("burn-in: {words}; {reasons}"),
            });
        }
    }
    Ok(())
}
