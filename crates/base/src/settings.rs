//! The `ALLFOLD_*` variables, read and checked in one place.

use std::path::PathBuf;
use std::time::Duration;

use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::{Result, error};

/// Where to compute: `ALLFOLD_DEVICE`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DeviceChoice {
    /// A GPU if there is one.
    #[default]
    Auto,
    /// Never a GPU.
    Cpu,
    /// A GPU, or an error.
    Gpu,
}

/// How ranks of one machine talk: `ALLFOLD_TRANSPORT`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TransportChoice {
    /// Through shared memory.
    #[default]
    Auto,
    /// Through UCX, as if each rank were a node.
    Ucx,
}

/// Which orders of reduction are allowed: `ALLFOLD_REDUCE_ORDER`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ReduceOrder {
    /// Only the fixed tree, so that results always have the same bits.
    #[default]
    Fixed,
    /// Rings too.
    Any,
}

/// Which BLAS does local products: `ALLFOLD_BLAS`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum BlasChoice {
    /// The best one found.
    #[default]
    Auto,
    /// The embedded one.
    Builtin,
    /// The library with this name or path.
    Library(PathBuf),
}

/// Everything that the environment can set.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// `ALLFOLD_DEVICE`.
    pub device: DeviceChoice,
    /// `ALLFOLD_TIMEOUT`: how long to wait for a live but late rank.
    pub timeout: Option<Duration>,
    /// `ALLFOLD_TRANSPORT`.
    pub transport: TransportChoice,
    /// `ALLFOLD_REDUCE_ORDER`.
    pub reduce_order: ReduceOrder,
    /// `ALLFOLD_BLAS`.
    pub blas: BlasChoice,
    /// `ALLFOLD_TRACE`: where the job's timeline goes.
    pub trace: Option<PathBuf>,
    /// `NCCL_SOCKET_IFNAME`: the interfaces that may carry traffic between nodes.
    pub interfaces: Option<String>,
}

impl Settings {
    /// Reads the environment, and on first use starts logging to stderr as `ALLFOLD_LOG` says.
    ///
    /// An empty variable counts as unset. A value that cannot be understood is an error.
    pub fn from_env() -> Result<Self> {
        let lookup = |name: &str| std::env::var(name).ok();
        let filter = read(&lookup, "ALLFOLD_LOG", "a level such as debug", |text| text.parse().ok())?;
        let filter = filter.unwrap_or_else(|| Targets::new().with_default(Level::WARN));
        let format =
            tracing_subscriber::fmt::layer().without_time().with_ansi(false).with_writer(std::io::stderr);
        // This fails if the application has a subscriber of its own, which then gets our events.
        let _ = tracing_subscriber::registry().with(format).with(filter).try_init();
        Self::parse(&lookup)
    }

    fn parse(lookup: Lookup<'_>) -> Result<Self> {
        let seconds =
            |text: &str| Duration::try_from_secs_f64(text.parse().ok()?).ok().filter(|d| !d.is_zero());
        let blas = |text: &str| match text {
            "auto" => Some(BlasChoice::Auto),
            "builtin" => Some(BlasChoice::Builtin),
            path => Some(BlasChoice::Library(path.into())),
        };
        let devices = [("auto", DeviceChoice::Auto), ("cpu", DeviceChoice::Cpu), ("gpu", DeviceChoice::Gpu)];
        let transports = [("auto", TransportChoice::Auto), ("ucx", TransportChoice::Ucx)];
        let orders = [("fixed", ReduceOrder::Fixed), ("any", ReduceOrder::Any)];
        Ok(Self {
            device: choice(lookup, "ALLFOLD_DEVICE", &devices)?,
            timeout: read(lookup, "ALLFOLD_TIMEOUT", "a number of seconds above 0", seconds)?,
            transport: choice(lookup, "ALLFOLD_TRANSPORT", &transports)?,
            reduce_order: choice(lookup, "ALLFOLD_REDUCE_ORDER", &orders)?,
            blas: read(lookup, "ALLFOLD_BLAS", "auto, builtin or a path", blas)?.unwrap_or_default(),
            trace: read(lookup, "ALLFOLD_TRACE", "a path", |path| Some(path.into()))?,
            interfaces: lookup("NCCL_SOCKET_IFNAME").filter(|names| !names.is_empty()),
        })
    }

    /// How long start-up waits for a rank that has not appeared.
    pub fn startup_timeout(&self) -> Duration {
        self.timeout.unwrap_or(Duration::from_secs(300))
    }
}

type Lookup<'a> = &'a dyn Fn(&str) -> Option<String>;

fn read<T>(
    lookup: Lookup<'_>,
    name: &str,
    expected: &str,
    parse: impl Fn(&str) -> Option<T>,
) -> Result<Option<T>> {
    let Some(text) = lookup(name).filter(|text| !text.trim().is_empty()) else { return Ok(None) };
    let refusal = || error!(InvalidArgument, "{name} is {text:?}, but must be {expected}");
    parse(text.trim()).ok_or_else(refusal).map(Some)
}

fn choice<T: Copy + Default>(lookup: Lookup<'_>, name: &str, choices: &[(&str, T)]) -> Result<T> {
    let words: Vec<&str> = choices.iter().map(|(word, _)| *word).collect();
    let find =
        |text: &str| choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(text)).map(|found| found.1);
    Ok(read(lookup, name, &words.join(" or "), find)?.unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(name: &str, value: &str) -> Result<Settings> {
        Settings::parse(&|asked| (asked == name).then(|| value.to_owned()))
    }

    #[test]
    fn values_are_read_and_empty_ones_ignored() {
        assert_eq!(with("ALLFOLD_DEVICE", "GPU").unwrap().device, DeviceChoice::Gpu);
        assert_eq!(with("ALLFOLD_DEVICE", "").unwrap().device, DeviceChoice::Auto);
        assert_eq!(with("ALLFOLD_TIMEOUT", " 1.5").unwrap().timeout, Some(Duration::from_millis(1500)));
    }

    #[test]
    fn a_bad_value_is_named_with_what_would_do() {
        let error = with("ALLFOLD_TRANSPORT", "tcp").unwrap_err();
        assert_eq!(error.to_string(), "ALLFOLD_TRANSPORT is \"tcp\", but must be auto or ucx");
        for bad in ["0", "-3", "soon", "nan"] {
            assert!(with("ALLFOLD_TIMEOUT", bad).is_err(), "{bad}");
        }
    }
}
