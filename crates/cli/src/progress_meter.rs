//! The progress of a long run, on stderr: a bar on a terminal, and ever rarer lines in a log.

use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};

use crate::output::note_on_stderr;

/// A run shows its progress once it has taken this long: on a terminal, and in a log.
const BAR_AFTER: Duration = Duration::from_secs(1);
const FIRST_LINE: Duration = Duration::from_secs(10);
/// The lines of a log get rarer, up to this interval.
const MAX_LINE_INTERVAL: Duration = Duration::from_secs(300);

/// How far one run has got.
pub(crate) struct ProgressMeter {
    start: Instant,
    next_line: Duration,
    bar: Option<ProgressBar>,
}

impl ProgressMeter {
    pub(crate) fn new() -> Self {
        Self::with_first_line_after(FIRST_LINE)
    }

    pub(crate) fn with_first_line_after(next_line: Duration) -> Self {
        Self { start: Instant::now(), next_line, bar: None }
    }

    /// `done` is the fraction of the work. `words` describes the run, given the time that it has taken.
    pub(crate) fn show(&mut self, done: f64, words: impl Fn(Duration) -> String) {
        let elapsed = self.start.elapsed();
        if elapsed >= BAR_AFTER && io::stderr().is_terminal() {
            let style = || ProgressStyle::with_template("{bar:30} {msg}").expect("the template is valid");
            let bar = self.bar.get_or_insert_with(|| ProgressBar::new(1000).with_style(style()));
            bar.set_message(words(elapsed));
            bar.set_position((1000.0 * done) as u64);
        } else if self.is_line_due(elapsed) {
            note_on_stderr(words(elapsed));
        }
    }

    fn is_line_due(&mut self, elapsed: Duration) -> bool {
        let is_due = elapsed >= self.next_line;
        if is_due {
            self.next_line = elapsed + elapsed.clamp(FIRST_LINE, MAX_LINE_INTERVAL);
        }
        is_due
    }
}

#[test]
fn a_log_gets_ever_rarer_lines() {
    let mut meter = ProgressMeter::new();
    let lines: Vec<u64> = (0..1000).filter(|&at| meter.is_line_due(Duration::from_secs(at))).collect();
    assert_eq!(lines, [10, 20, 40, 80, 160, 320, 620, 920]);
}
