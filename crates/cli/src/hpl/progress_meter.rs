//! The progress of a long run, on stderr: a bar on a terminal, and ever rarer lines in a log.

use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use allfold_hpl::Case;
use indicatif::{ProgressBar, ProgressStyle};

use crate::output::note_on_stderr;

/// A run shows its progress once it has taken this long: on a terminal, and in a log.
const BAR_AFTER: Duration = Duration::from_secs(1);
const FIRST_LINE: Duration = Duration::from_secs(10);
/// The lines of a log get rarer, up to this interval.
const MAX_LINE_INTERVAL: Duration = Duration::from_secs(300);

/// How far one run has got.
pub(super) struct ProgressMeter {
    start: Instant,
    next_line: Duration,
    bar: Option<ProgressBar>,
}

impl ProgressMeter {
    pub(super) fn new() -> Self {
        Self { start: Instant::now(), next_line: FIRST_LINE, bar: None }
    }

    /// `done` is the fraction of the operations.
    pub(super) fn show(&mut self, case: &Case, done: f64) {
        let elapsed = self.start.elapsed();
        let words = || format!("N = {}: {}", case.n, forecast(case.flops(), done, elapsed));
        if elapsed >= BAR_AFTER && io::stderr().is_terminal() {
            let style = || ProgressStyle::with_template("{bar:30} {msg}").expect("the template is valid");
            let bar = self.bar.get_or_insert_with(|| ProgressBar::new(1000).with_style(style()));
            bar.set_message(words());
            bar.set_position((1000.0 * done) as u64);
        } else if self.is_line_due(elapsed) {
            note_on_stderr(words());
        }
    }

    fn is_line_due(&mut self, elapsed: Duration) -> bool {
        let is_due = elapsed >= self.next_line;
        if is_due {
            self.next_line = elapsed + elapsed.min(MAX_LINE_INTERVAL);
        }
        is_due
    }
}

fn forecast(flops: f64, done: f64, elapsed: Duration) -> String {
    let (seconds, percent) = (elapsed.as_secs_f64(), 100.0 * done);
    let (rate, left) = (done * flops / seconds / 1e9, seconds * (1.0 - done) / done);
    format!("{percent:.0}% done, {rate:.1} GFLOP/s, {left:.0} s left")
}

#[test]
fn a_log_gets_ever_rarer_lines_with_the_rate_and_the_time_left() {
    let mut meter = ProgressMeter::new();
    let lines: Vec<u64> = (0..1000).filter(|&at| meter.is_line_due(Duration::from_secs(at))).collect();
    assert_eq!(lines, [10, 20, 40, 80, 160, 320, 620, 920]);
    assert_eq!(forecast(8e12, 0.25, Duration::from_secs(20)), "25% done, 100.0 GFLOP/s, 60 s left");
}
