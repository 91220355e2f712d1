//! Log messages: [`warn!`](crate::warn), [`info!`](crate::info) and [`debug!`](crate::debug).
//!
//! The global `tracing` subscriber belongs to the program, so allfold never installs one. Each message
//! is a `tracing` event. It is also written to stderr if `ALLFOLD_LOG` asks for it, or if that is unset,
//! the message is a warning, and the program has no subscriber.

use std::io::Write;
use std::sync::LazyLock;

pub use tracing::{Level, event, event_enabled};
use tracing::{level_filters::LevelFilter, subscriber::NoSubscriber};
use tracing_subscriber::filter::Targets;

use crate::Result;
use crate::env::{Lookup, read};

/// What `ALLFOLD_LOG` asks for, if it is set.
pub(crate) fn read_filter(lookup: Lookup<'_>) -> Result<Option<Targets>> {
    let expected = "off, error, warn, info, debug or trace, or a list such as warn,allfold=debug";
    read(lookup, "ALLFOLD_LOG", expected, parse_filter)
}

/// The parser of `Targets` is of no use here: it takes any unknown word for the name of a target.
fn parse_filter(text: &str) -> Option<Targets> {
    let level = |word: &str| match word.trim() {
        "" => None,
        word => word.parse::<LevelFilter>().ok(),
    };
    let mut filter = Targets::new().with_default(Level::WARN);
    for directive in text.split_terminator(',') {
        filter = match directive.split_once('=') {
            Some((target, word)) => filter.with_target(target.trim(), level(word)?),
            None => filter.with_default(level(directive)?),
        };
    }
    Some(filter)
}

/// Whether such a message goes to stderr.
pub fn is_printed(target: &str, level: Level) -> bool {
    // `Settings::from_env` reports a bad value.
    static FILTER: LazyLock<Option<Targets>> =
        LazyLock::new(|| read_filter(&crate::env::raw).unwrap_or_default());
    match &*FILTER {
        Some(filter) => filter.would_enable(target, &level),
        None => level <= Level::WARN && tracing::dispatcher::get_default(|it| it.is::<NoSubscriber>()),
    }
}

/// Writes a message to stderr in one piece, so that the lines of several ranks stay apart.
pub fn print(target: &str, level: Level, message: &str) {
    let message = message.replace(|c: char| c.is_control() && c != '\n', "\u{fffd}");
    let _ = std::io::stderr().write_all(format!("{level:>5} {target}: {message}\n").as_bytes());
}

/// What the three logging macros expand to.
#[doc(hidden)]
#[macro_export]
macro_rules! log_at {
    ($level:ident, target: $target:expr, $($format:tt)+) => {{
        use $crate::log::Level;
        let is_printed = $crate::log::is_printed($target, Level::$level);
        if is_printed || $crate::log::event_enabled!(target: $target, Level::$level) {
            let message = format!($($format)+);
            $crate::log::event!(target: $target, Level::$level, "{}", message);
            if is_printed {
                $crate::log::print($target, Level::$level, &message);
            }
        }
    }};
    ($level:ident, $($format:tt)+) => {
        $crate::log_at!($level, target: module_path!(), $($format)+)
    };
}

/// Logs a warning. It takes a format string, which `target: "name",` may precede.
#[macro_export]
macro_rules! warn {
    ($($arguments:tt)+) => { $crate::log_at!(WARN, $($arguments)+) };
}

/// As [`warn!`](crate::warn), at the level `info`.
#[macro_export]
macro_rules! info {
    ($($arguments:tt)+) => { $crate::log_at!(INFO, $($arguments)+) };
}

/// As [`warn!`](crate::warn), at the level `debug`.
#[macro_export]
macro_rules! debug {
    ($($arguments:tt)+) => { $crate::log_at!(DEBUG, $($arguments)+) };
}
