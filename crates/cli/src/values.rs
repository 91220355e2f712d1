//! Readers for the values of flags that several commands have.

use std::time::Duration;

use clap::ValueEnum;
use clap::builder::{PossibleValuesParser, RangedU64ValueParser, TypedValueParser};

/// The word for `value` on the command line.
pub(crate) fn name_of(value: impl ValueEnum) -> String {
    value.to_possible_value().expect("none is hidden").get_name().to_owned()
}

/// One of `all`, by its name.
pub(crate) fn named<T: Copy + Send + Sync>(
    all: &'static [T],
    name: fn(T) -> &'static str,
) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(all.iter().map(|&value| name(value)))
        .map(move |text| *all.iter().find(|&&value| name(value) == text).expect("it is a possible value"))
}

/// A number of bytes, with K, M or G for powers of 1024.
pub(crate) fn bytes(text: &str) -> Result<usize, parse_size::Error> {
    parse_size::Config::new().with_binary().parse_size(text).map(|bytes| bytes as usize)
}

/// A number of seconds, or a time with units, such as `1h30m`.
pub(crate) fn duration(text: &str) -> Result<Duration, &'static str> {
    let time = match text.trim().parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(text).ok(),
    };
    let allowed = Duration::from_secs(1)..=Duration::from_secs(30 * 24 * 3600);
    time.filter(|time| allowed.contains(time))
        .ok_or("give seconds or a time such as 90m or 8h, from 1 s to 30 days")
}

pub(crate) fn within(least: usize, most: usize) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(least as u64..=most as u64)
}

/// `2x4`.
pub(crate) fn grid(text: &str) -> Result<[usize; 2], &'static str> {
    let side =
        |text: &str| text.trim().parse::<i32>().ok().filter(|&side| side > 0).map(|side| side as usize);
    let sides = text.split_once(['x', 'X', ',']).and_then(|(p, q)| Some([side(p)?, side(q)?]));
    sides.ok_or("give rows and columns of ranks, such as 2x4")
}
