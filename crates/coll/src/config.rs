//! Starting a job: its configuration, and the ways in which its ranks find each other.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use allfold_bootstrap::{
    Bootstrap, BootstrapAddress, Deadline, Launcher, LocalEndpoint, UniqueId, check_place,
};
use allfold_core::{ReduceOrder, Result, Settings, error};
use allfold_engine::Runtime;

use crate::Communicator;

/// The configuration of a new job. It starts from the `ALLFOLD_*` variables, and each method overrides one.
/// Communicators that are split, shrunk or grown from the job keep it.
///
/// ```
/// # use allfold_coll::Config;
/// let config = Config::from_env().timeout(Some(std::time::Duration::from_secs(600)));
/// config.world()?.barrier()?;
/// # Ok::<(), allfold_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Config {
    pub(crate) settings: Settings,
    cancel: Option<Arc<AtomicBool>>,
}

impl Config {
    /// Reads the environment. An invalid variable makes the job's start-up fail, on all of its ranks.
    pub fn from_env() -> Self {
        Self::of(Settings::for_startup())
    }

    pub(crate) fn of(settings: Settings) -> Self {
        Self { settings, cancel: None }
    }

    /// How long to wait for a rank that is alive but late, as `ALLFOLD_TIMEOUT` says. With `None`, start-up waits
    /// for 300 s and calls wait for ever.
    #[must_use]
    pub fn timeout(mut self, timeout: Option<Duration>) -> Self {
        self.settings.timeout = timeout.map(|timeout| timeout.min(Settings::LONGEST_TIMEOUT));
        self
    }

    /// Whether reductions may add in any order, as `ALLFOLD_REDUCE_ORDER=any` allows. All ranks must agree.
    #[must_use]
    pub fn any_reduce_order(mut self, is_allowed: bool) -> Self {
        self.settings.reduce_order = if is_allowed { ReduceOrder::Any } else { ReduceOrder::Fixed };
        self
    }

    /// The network interfaces to use between nodes, in the form of `NCCL_SOCKET_IFNAME`.
    #[must_use]
    pub fn interfaces(mut self, names: &str) -> Self {
        self.settings.interfaces = Some(names.to_owned());
        self
    }

    /// Where to write a timeline, as `ALLFOLD_TRACE` says. A process writes all of its jobs to the first such file.
    #[must_use]
    pub fn trace(mut self, path: impl Into<PathBuf>) -> Self {
        self.settings.trace = Some(path.into());
        self
    }

    /// Lets another thread end the start-up, by setting `flag`. It then fails with
    /// [`Aborted`](allfold_core::ErrorKind::Aborted).
    #[must_use]
    pub fn cancel_flag(mut self, flag: Arc<AtomicBool>) -> Self {
        self.cancel = Some(flag);
        self
    }

    fn deadline(&self) -> Deadline<'_> {
        Deadline::new(&self.settings, self.cancel.as_deref())
    }

    fn start(&self, job: Bootstrap<'_>) -> Result<Communicator> {
        Runtime::start(job, &self.settings).map(Communicator::new)
    }

    /// [`Communicator::world`] with this configuration.
    ///
    /// # Errors
    /// As for that.
    pub fn world(&self) -> Result<Communicator> {
        self.start(Launcher::detect()?.join(&self.settings, &self.deadline())?)
    }

    /// [`Communicator::join`] with this configuration, and with any number of ids, as in
    /// `ncclCommInitRankScalable`. All ranks pass the same list. The maker of each id serves an equal share of
    /// the ranks, so a large job starts sooner if its ids are made on different nodes.
    ///
    /// # Errors
    /// As for `Communicator::join`.
    pub fn join(&self, ids: &[UniqueId], rank: usize, size: usize) -> Result<Communicator> {
        self.join_before(ids, rank, size, &self.deadline())
    }

    pub(crate) fn join_before(
        &self,
        ids: &[UniqueId],
        rank: usize,
        size: usize,
        deadline: &Deadline<'_>,
    ) -> Result<Communicator> {
        self.start(Bootstrap::from_ids(ids, rank, size, &self.settings, deadline)?)
    }

    /// [`Communicator::from_all_gather`] with this configuration.
    ///
    /// # Errors
    /// As for that.
    pub fn join_by_all_gather(
        &self,
        rank: usize,
        size: usize,
        all_gather: impl FnOnce(&[u8], &mut [u8]) -> Result<()>,
    ) -> Result<Communicator> {
        const BYTES: usize = BootstrapAddress::BYTES;
        check_place(rank, size)?;
        let endpoint = LocalEndpoint::new(&self.settings, true);
        // A rank that cannot listen still takes part, so that the others are not left waiting.
        let mine = endpoint.as_ref().map_or([0; BYTES], |endpoint| endpoint.address().to_bytes());
        let mut all = vec![0; size * BYTES];
        all_gather(&mine, &mut all)?;
        let (endpoint, (addresses, _)) = (endpoint?, all.as_chunks::<BYTES>());
        if let Some(other) = addresses.iter().position(|address| *address == [0; BYTES]) {
            return Err(error!(PeerLost, "rank {other} could not start, or the all-gather left it out")
                .with_rank(other));
        }
        let address_of = |other: usize| BootstrapAddress::from_bytes(&addresses[other]);
        self.start(endpoint.join(rank, size, address_of, &self.settings, &self.deadline())?)
    }
}
