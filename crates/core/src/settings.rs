//! The `ALLFOLD_*` settings.

use std::path::PathBuf;
use std::time::Duration;

use crate::env::{self, Lookup, read};
use crate::{Error, Result};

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

/// How ranks of one machine communicate: `ALLFOLD_TRANSPORT`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TransportChoice {
    /// Through shared memory.
    #[default]
    Auto,
    /// As if each rank were a node: through UCX, unless `ALLFOLD_NETWORK` names another network.
    Ucx,
}

/// What carries data between nodes: `ALLFOLD_NETWORK`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum NetworkChoice {
    /// UCX or libfabric if one gives every rank RDMA, and otherwise TCP.
    #[default]
    Auto,
    /// allfold's own authenticated connections.
    Tcp,
    /// UCX: over RDMA if every rank has that, and otherwise over its TCP.
    Ucx,
    /// libfabric: over RDMA if every rank has that, and otherwise over its TCP provider.
    Ofi,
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
    /// `ALLFOLD_NETWORK`.
    pub network: NetworkChoice,
    /// `ALLFOLD_REDUCE_ORDER`.
    pub reduce_order: ReduceOrder,
    /// `ALLFOLD_BLAS`.
    pub blas: BlasChoice,
    /// `ALLFOLD_FP64`: whether GPUs may compute FP64 products on int8 tensor cores.
    pub emulates_fp64: bool,
    /// `ALLFOLD_HEAP`: whether rocSHMEM's heap is in host memory.
    pub heap_on_host: bool,
    /// `ALLFOLD_TRACE`: where the job's timeline goes.
    pub trace: Option<PathBuf>,
    /// `NCCL_SOCKET_IFNAME`: the interfaces that may carry traffic between nodes.
    pub interfaces: Option<String>,
    /// The PCI address of this rank's GPU, if the caller knows it. The rank takes the adapter nearest to that.
    pub gpu_bus_id: Option<String>,
    /// Why this rank cannot take part. See [`Settings::for_startup`].
    pub refusal: Option<Error>,
}

impl Settings {
    /// A longer timeout means "never", and would overflow the clock.
    pub const LONGEST_TIMEOUT: Duration = Duration::from_secs(1 << 32);

    /// Reads the environment.
    ///
    /// An empty variable counts as unset. A value that cannot be understood is an error.
    pub fn from_env() -> Result<Self> {
        Self::parse(&env::raw)
    }

    /// As [`from_env`](Self::from_env), for a rank that others are waiting for. With a bad value the rank
    /// still joins the bootstrap, which then fails on all ranks with that cause.
    pub fn for_startup() -> Self {
        Self::from_env().unwrap_or_else(Self::refusing)
    }

    /// Settings with which a start-up fails on every rank, because of `cause`.
    pub fn refusing(cause: Error) -> Self {
        let interfaces = env::text("NCCL_SOCKET_IFNAME");
        Self { interfaces, refusal: Some(cause), ..Self::default() }
    }

    fn parse(lookup: Lookup<'_>) -> Result<Self> {
        crate::log::read_filter(lookup)?;
        let seconds = |text: &str| {
            let timeout = Duration::try_from_secs_f64(text.parse().ok()?).ok()?;
            (!timeout.is_zero()).then_some(timeout.min(Self::LONGEST_TIMEOUT))
        };
        let blas = |text: &str| match &*text.to_ascii_lowercase() {
            "auto" => Some(BlasChoice::Auto),
            "builtin" => Some(BlasChoice::Builtin),
            _ => Some(BlasChoice::Library(text.into())),
        };
        let devices = [("auto", DeviceChoice::Auto), ("cpu", DeviceChoice::Cpu), ("gpu", DeviceChoice::Gpu)];
        let transports = [("auto", TransportChoice::Auto), ("ucx", TransportChoice::Ucx)];
        let networks = [
            ("auto", NetworkChoice::Auto),
            ("tcp", NetworkChoice::Tcp),
            ("ucx", NetworkChoice::Ucx),
            ("ofi", NetworkChoice::Ofi),
        ];
        let orders = [("fixed", ReduceOrder::Fixed), ("any", ReduceOrder::Any)];
        Ok(Self {
            device: choice(lookup, "ALLFOLD_DEVICE", &devices)?,
            timeout: read(lookup, "ALLFOLD_TIMEOUT", "a number of seconds above 0", seconds)?,
            transport: choice(lookup, "ALLFOLD_TRANSPORT", &transports)?,
            network: choice(lookup, "ALLFOLD_NETWORK", &networks)?,
            reduce_order: choice(lookup, "ALLFOLD_REDUCE_ORDER", &orders)?,
            blas: read(lookup, "ALLFOLD_BLAS", "auto, builtin or a path", blas)?.unwrap_or_default(),
            emulates_fp64: choice(lookup, "ALLFOLD_FP64", &[("native", false), ("emulated", true)])?,
            heap_on_host: choice(lookup, "ALLFOLD_HEAP", &[("device", false), ("host", true)])?,
            trace: read(lookup, "ALLFOLD_TRACE", "a path", |path| Some(path.into()))?,
            interfaces: read(lookup, "NCCL_SOCKET_IFNAME", "names of interfaces", |names| {
                Some(names.into())
            })?,
            gpu_bus_id: None,
            refusal: None,
        })
    }

    /// How long start-up waits for a rank that has not appeared.
    pub fn startup_timeout(&self) -> Duration {
        self.timeout.unwrap_or(Duration::from_secs(300))
    }
}

fn choice<T: Copy + Default>(lookup: Lookup<'_>, name: &str, choices: &[(&str, T)]) -> Result<T> {
    let words: Vec<&str> = choices.iter().map(|(word, _)| *word).collect();
    let find =
        |text: &str| choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(text)).map(|found| found.1);
    Ok(read(lookup, name, &words.join(" or "), find)?.unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use std::ffi::OsString;

    use super::*;

    fn with(name: &str, value: &str) -> Result<Settings> {
        Settings::parse(&|asked| (asked == name).then(|| value.into()))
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
        assert!(
            with("ALLFOLD_HEAP", "managed").is_err() && with("ALLFOLD_HEAP", "Host").unwrap().heap_on_host
        );
        for bad in ["0", "-3", "soon", "nan"] {
            assert!(with("ALLFOLD_TIMEOUT", bad).is_err(), "{bad}");
        }
        for bad in ["verbose", "allfold", "allfold=", "allfold=loud", "debug,verbose", "debug info"] {
            let error = with("ALLFOLD_LOG", bad).unwrap_err().to_string();
            assert!(error.starts_with(&format!("ALLFOLD_LOG is {bad:?}, but must be off, ")), "{error}");
        }
    }

    #[test]
    fn a_value_that_is_not_utf8_is_refused() {
        let latin1 = <OsString as std::os::unix::ffi::OsStringExt>::from_vec(b"gr\xfcn".to_vec());
        for name in ["ALLFOLD_DEVICE", "ALLFOLD_TRACE", "ALLFOLD_LOG", "NCCL_SOCKET_IFNAME"] {
            let error = Settings::parse(&|asked| (asked == name).then(|| latin1.clone())).unwrap_err();
            assert!(error.to_string().starts_with(name), "{error}");
        }
    }

    #[test]
    fn any_timeout_can_be_added_to_the_clock() {
        let timeout = with("ALLFOLD_TIMEOUT", "1e19").unwrap().startup_timeout();
        assert!(std::time::Instant::now().checked_add(timeout).is_some());
    }
}
