//! The kernel monitor. It turns what kernels report through host memory into errors, and ends their waits
//! after an error.

use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::{Arc, Weak};

use allfold_bootstrap::Topology;
use allfold_coll::raw::Health;
use allfold_coll::{Communicator, raw};
use allfold_core::{Error, Result, error};
use allfold_gpu::Context;
use allfold_gpu_runtime::{HostMemory, WaitTimer, Watchdog};

use crate::layout::{Fault, Kind, Status, reduction};

/// A wait for PEs that have left is an error once kernels have reported it this often in a row.
const REPORTS_OF_DEPARTURE: u32 = 3;

/// This PE's [`Status`], and what is needed to interpret it.
pub(crate) struct KernelMonitor {
    pub memory: HostMemory,
    pub health: Arc<Health>,
    topology: Arc<Topology>,
}

/// Ends the waits of a heap's kernels, from any thread.
#[derive(Clone)]
pub struct Release(Weak<KernelMonitor>);

impl Release {
    pub(crate) fn of(monitor: &Arc<KernelMonitor>) -> Self {
        Self(Arc::downgrade(monitor))
    }

    /// The kernels then run on with wrong data. It takes no lock.
    pub fn now(&self) {
        if let Some(monitor) = self.0.upgrade() {
            monitor.release();
        }
    }
}

impl KernelMonitor {
    /// Unless `holds_kernels` is set, a failure of the job releases the kernels.
    pub(crate) fn new(world: &Communicator, context: Context, holds_kernels: bool) -> Result<Arc<Self>> {
        let (health, topology) = (raw::health(world).clone(), raw::topology(world).clone());
        let monitor =
            Arc::new(Self { memory: HostMemory::new(context, size_of::<Status>())?, health, topology });
        if !holds_kernels {
            let release = Release::of(&monitor);
            monitor.health.on_failure(move |_| release.now());
        }
        Ok(monitor)
    }

    pub(crate) fn status(&self) -> &Status {
        // SAFETY: the memory has room for a status, in which zeros are valid and every field is a cell.
        unsafe { &*self.memory.at(0).cast() }
    }

    pub(crate) fn rank(&self) -> usize {
        self.topology.rank()
    }

    /// Ends every wait of this PE's kernels, now and later.
    pub(crate) fn release(&self) {
        self.status().failed.store(1, Relaxed);
    }

    /// Fails if the job has, or if a kernel has just found a fault.
    pub(crate) fn check(&self) -> Result<()> {
        if let Some(cause) = self.fault() {
            self.health.fail(&cause);
        }
        self.health.check()
    }

    fn fault(&self) -> Option<Error> {
        // Acquires the fence in the header's `report`.
        let fault = *Fault::ALL.get((self.status().fault.load(Acquire) as usize).wrapping_sub(1))?;
        let [first, second, third] = self.status().details.each_ref().map(|detail| detail.load(Relaxed));
        let (own, pes) = (self.topology.rank(), self.topology.size());
        let misuse = |what: String| error!(InvalidUsage, "a GPU call of rank {own} {what}").with_rank(own);
        Some(match fault {
            Fault::NoSuchPe => misuse(format!("names PE {}, but there are {pes}", first as i64)),
            Fault::OutsideHeap => {
                misuse(format!("names {second} bytes at {first:#x}, outside the symmetric heap"))
            }
            Fault::NotAMember => misuse("is a collective of a team that the rank is not in".into()),
            Fault::Disagreement => {
                let [ours, theirs] = [second, third].map(describe);
                error!(
                    Mismatch,
                    "ranks disagree in a kernel: rank {own} called {ours}, but rank {first} called {theirs}"
                )
                .with_rank(first as usize)
            }
        })
    }

    /// Starts the watchdog, which checks the kernels' waits. A PE leaves `proxy_comm` when it drops its heap.
    pub(crate) fn watch(self: Arc<Self>, proxy_comm: Arc<Health>) -> Result<Watchdog> {
        let mut reports = 0;
        Watchdog::new(self.health.clone(), move |timer| self.check_wait(timer, &proxy_comm, &mut reports))
    }

    /// Checks the kernels' current wait. `reports` counts the consecutive checks at which they waited for PEs
    /// that have left.
    fn check_wait(&self, timer: &mut WaitTimer, proxy_comm: &Health, reports: &mut u32) -> Result<()> {
        self.check()?;
        let (status, topology) = (self.status(), &self.topology);
        let [awaited, advanced] =
            [&status.awaited, &status.advanced].map(|word| word.swap(0, Relaxed) as usize);
        if awaited == 0 || advanced != 0 {
            *reports = 0;
            timer.restart();
            return Ok(());
        }
        // If the kernel does not know who is to set its flag, it may be any other PE.
        let known = awaited.checked_sub(2).filter(|&rank| rank < topology.size());
        let others = || {
            (0..topology.size()).filter(|&rank| rank != topology.rank() && known.is_none_or(|it| it == rank))
        };
        let gone = others().next().filter(|_| others().all(|rank| proxy_comm.has_departed(rank)));
        *reports = if gone.is_some() { *reports + 1 } else { 0 };
        if let (Some(rank), REPORTS_OF_DEPARTURE) = (gone, *reports) {
            let who = topology.describe(rank);
            return Err(error!(PeerLost, "{who} left while a kernel of rank {} waited", topology.rank())
                .with_rank(rank));
        }
        let whom = known.map_or("another rank".into(), |rank| topology.describe(rank));
        let outcome = timer.check(&format!("a kernel of rank {}", topology.rank()), &whom);
        outcome.map_err(|cause| cause.with_rank(known.unwrap_or(topology.rank())))
    }
}

/// Describes the call that the header's `signature` has packed into `word`.
fn describe(word: u64) -> String {
    let (code, detail, bytes) = (word >> 8 & 15, (word >> 12) as u32 % (1 << 18), word >> 30);
    let reduces = |name| match reduction(detail >> 4, detail & 15) {
        Some((data_type, op)) => {
            format!("{name} of {} {data_type} with {op}", bytes / data_type.size() as u64)
        }
        None => format!("an unknown {name}"),
    };
    match Kind::from_code(Kind::Sync as u32 + code as u32) {
        Some(Kind::Broadcast) => format!("broadcast of {bytes} bytes with root {detail}"),
        Some(Kind::AllToAll) => format!("all-to-all of {bytes} bytes"),
        Some(Kind::Collect) => format!("collect of {bytes} bytes"),
        Some(Kind::Reduce) => reduces("reduce"),
        Some(Kind::ReduceScatter) => reduces("reduce-scatter"),
        _ => "barrier".into(),
    }
}
