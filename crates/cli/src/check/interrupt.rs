//! Ends a burn-in early at a signal, so that it can still write its record.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use allfold_coll::{Communicator, raw};
use allfold_core::{Context, Result, error};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

/// How long the ranks have to stop together. Slurm kills them 30 s after its SIGTERM by default.
const GRACE: Duration = Duration::from_secs(15);

/// Whether this rank has been asked to stop.
pub(super) struct Interrupt(Arc<AtomicBool>);

impl Interrupt {
    /// Takes over SIGINT, SIGTERM and SIGHUP for the rest of the process's life.
    pub(super) fn catch(world: &Communicator) -> Result<Self> {
        let mut signals = Signals::new([SIGINT, SIGTERM, SIGHUP]).context("catch signals")?;
        let interrupt = Self(Arc::default());
        let (flag, health) = (interrupt.0.clone(), raw::health(world).clone());
        let watch = move || {
            signals.forever().next();
            flag.store(true, Ordering::Relaxed);
            // If a rank hangs, the others would wait for it for ever.
            thread::sleep(GRACE);
            health.fail(&error!(Timeout, "the ranks did not all stop within {GRACE:?} of a signal"));
        };
        thread::Builder::new().name("allfold-signals".into()).spawn(watch).context("start a thread")?;
        Ok(interrupt)
    }

    pub(super) fn has_come(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}
