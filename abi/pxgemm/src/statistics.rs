//! The table of calls that rank 0 prints at exit, with `ALLFOLD_LOG=info`.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use allfold_core::log::{Level, is_printed};
use allfold_core::sync::lock;

/// What is known of one call.
#[derive(Clone, Copy, Default)]
pub(crate) struct Record {
    /// `None` if there will be no table.
    pub started: Option<Instant>,
    pub flops: f64,
    /// Whether this process is the first of the call's grid.
    pub is_rank_0: bool,
    pub is_handed_over: bool,
    pub is_on_gpu: bool,
    /// Whether the GPU has emulated FP64.
    pub is_emulated: bool,
}

#[derive(Default)]
struct Row {
    calls: u64,
    handed_over: u64,
    on_gpu: u64,
    emulated: u64,
    time: Duration,
    flops: f64,
}

/// By routine.
static ROWS: Mutex<BTreeMap<&str, Row>> = Mutex::new(BTreeMap::new());

impl Record {
    pub(crate) fn start() -> Self {
        Self { started: is_printed("allfold", Level::INFO).then(Instant::now), ..Self::default() }
    }

    /// Adds the call to the table. A process prints that if it was rank 0 in its first call.
    pub(crate) fn finish(self, routine: &'static str) {
        let Some(started) = self.started else { return };
        let mut rows = lock(&ROWS);
        if rows.is_empty() && self.is_rank_0 {
            allfold_bootstrap::at_exit(print);
        }
        let row = rows.entry(routine).or_default();
        row.calls += 1;
        row.handed_over += u64::from(self.is_handed_over);
        row.on_gpu += u64::from(self.is_on_gpu);
        row.emulated += u64::from(self.is_emulated);
        row.time += started.elapsed();
        row.flops += self.flops;
    }
}

fn print() {
    let mut table = "routine      calls  handed over    seconds    GFLOP/s  back end".to_owned();
    for (routine, &Row { calls, handed_over, on_gpu, emulated, time, flops }) in lock(&ROWS).iter() {
        let counts = [
            ("CPU", calls - handed_over - on_gpu),
            ("GPU", on_gpu - emulated),
            ("GPU emulating FP64", emulated),
            ("ScaLAPACK", handed_over),
        ];
        let used: Vec<&str> =
            counts.into_iter().filter(|&(_, count)| count > 0).map(|(name, _)| name).collect();
        let (seconds, used) = (time.as_secs_f64(), used.join(", "));
        let rate = if flops > 0.0 { format!("{:.1}", flops / seconds / 1e9) } else { "-".into() };
        let _ = write!(table, "\n{routine:<9}{calls:>9}{handed_over:>13}{seconds:>11.3}{rate:>11}  {used}");
    }
    allfold_core::info!(target: "allfold", "the calls of this process\n{table}");
}
