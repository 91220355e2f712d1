//! Creating and ending an [`AsyncComm`].
//!
//! A call that returns [`Progress`] is a job: it waits for other ranks. In a group it runs at the group's end.
//! For a non-blocking communicator it runs in the background, and [`AsyncComm::status`] gives its outcome.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use allfold_coll::{Communicator, UniqueId, raw};
use allfold_core::{Result, ensure};

use super::group;
use super::jobs::Progress;
use super::state::{AsyncComm, AsyncConfig};
use crate::GpuComm;

impl AsyncComm {
    /// Runs `job` as one of this communicator's jobs, and gives its error.
    pub fn submit(
        self: &Arc<Self>,
        job: impl FnOnce(&Arc<Self>) -> Result<()> + Send + 'static,
    ) -> Result<Progress> {
        let comm = self.clone();
        group::submit(self, Box::new(move || job(&comm)))
    }

    /// Meets the other ranks that hold `ids`, sets up the GPU, and then calls `on_start`.
    ///
    /// It fails if there is no id, if a rank does not come or cannot use its GPU, or if it is aborted.
    pub fn join(
        self: &Arc<Self>,
        ids: Vec<UniqueId>,
        on_start: impl FnOnce(&Arc<Self>) -> Result<()> + Send + 'static,
    ) -> Result<Progress> {
        ensure!(!ids.is_empty(), InvalidArgument, "there is no unique id");
        self.submit(move |this| {
            let bus_id = this.gpu().and_then(|gpu| gpu.bus_id().ok());
            this.start_checked(raw::join_cancellable(
                &ids,
                this.rank(),
                this.size(),
                bus_id,
                &this.is_closing,
            )?)?;
            on_start(this)
        })
    }

    /// Starts as what `parent` grows into, as [`Communicator::grow`] does, and then calls `on_start`. The new
    /// ranks [`join`](Self::join) with `id`. This is a job of the new communicator: if it is aborted while it
    /// waits for the new ranks, `parent` stays usable.
    ///
    /// It fails at once unless this has the same rank as `parent`, and more ranks.
    pub fn grow_from(
        self: &Arc<Self>,
        parent: Arc<Self>,
        id: Option<UniqueId>,
        on_start: impl FnOnce(&Arc<Self>) -> Result<()> + Send + 'static,
    ) -> Result<Progress> {
        let (old, new) = (parent.size(), self.size());
        ensure!(old < new, InvalidArgument, "a communicator of {old} ranks cannot grow to {new}");
        ensure!(self.rank() == parent.rank(), InvalidArgument, "a rank keeps its number when it grows");
        self.submit(move |this| {
            let comm = raw::grow_cancellable(&parent.started()?.comm, id.as_ref(), new, &this.is_closing)?;
            this.start_checked(comm)?;
            on_start(this)
        })
    }

    /// As [`Communicator::split`], under the name `call` in messages. If this rank has a colour, `on_start` is
    /// given its new communicator once that has started.
    pub fn split(
        self: &Arc<Self>,
        call: &'static str,
        colour: Option<u32>,
        key: i64,
        config: AsyncConfig,
        on_start: impl FnOnce(&Arc<Self>) -> Result<()> + Send + 'static,
    ) -> Result<Progress> {
        self.submit(move |parent| {
            let comm = {
                let started = parent.started()?;
                let _call = raw::api_call(&started.comm, call);
                started.comm.split(colour, key)?
            };
            match comm {
                Some(comm) => on_start(&parent.start_child(comm, config)?),
                None => Ok(()),
            }
        })
    }

    /// As [`Communicator::shrink`]. With `aborts`, it first ends this communicator's calls on every rank.
    /// `on_start` is given the new communicator once that has started.
    ///
    /// It fails at once if `excluded` has this rank, or a rank that does not exist.
    pub fn shrink(
        self: &Arc<Self>,
        excluded: Vec<usize>,
        aborts: bool,
        config: AsyncConfig,
        on_start: impl FnOnce(&Arc<Self>) -> Result<()> + Send + 'static,
    ) -> Result<Progress> {
        let size = self.size();
        for &rank in &excluded {
            ensure!(rank < size, InvalidArgument, "there is no rank {rank} among {size} to exclude");
            ensure!(rank != self.rank(), InvalidArgument, "rank {rank} is excluded, so it must not call");
        }
        self.mark_reported();
        if aborts {
            self.fail();
        }
        self.submit(move |parent| {
            let comm = raw::shrink_cancellable(&parent.started()?.comm, &excluded, &parent.is_closing)?;
            on_start(&parent.start_child(comm, config)?)
        })
    }

    /// Starts on `comm`, whose ranks are all ranks of this communicator.
    fn start_child(&self, comm: Communicator, config: AsyncConfig) -> Result<Arc<Self>> {
        let child = Self::new(comm.rank(), comm.size(), config, self.gpu());
        child.start(comm)?;
        Ok(child)
    }

    /// Waits for this rank's kernels, and for what they have left to be sent. It fails if the ranks
    /// disagreed on the last call, or if this rank has revoked the communicator.
    pub fn finalize(self: &Arc<Self>) -> Result<Progress> {
        ensure!(
            !self.is_revoked.load(Relaxed),
            InvalidArgument,
            "a revoked communicator cannot be finalized"
        );
        self.submit(|this| {
            this.drain()?;
            if let Some(proxy) = this.started()?.device.as_ref().and_then(|device| device.proxy.as_ref()) {
                proxy.flush()?;
            }
            this.confirm_last_call()
        })
    }

    /// Ends the calls of every rank at once, as [`Communicator::revoke`] does, and then waits for this rank's
    /// kernels to end. The communicator can still be split, shrunk, destroyed or aborted.
    ///
    /// It fails if the communicator has not started, or if this rank has revoked it already.
    pub fn revoke(self: &Arc<Self>) -> Result<Progress> {
        {
            let started = self.started()?;
            let was_revoked = self.is_revoked.swap(true, Relaxed);
            ensure!(!was_revoked, InvalidArgument, "the communicator has been revoked already");
            self.mark_reported();
            started.comm.revoke();
        }
        self.submit(|this| this.drain())
    }

    fn drain(&self) -> Result<()> {
        match &self.started()?.device {
            Some(device) => device.drain(),
            None => Ok(()),
        }
    }

    /// Waits for this rank's work and frees the communicator: now, or at the end of the open group.
    ///
    /// It fails if the communicator is closed already. It also fails, but still frees the communicator, if the
    /// ranks disagreed on the last call.
    pub fn destroy(self: &Arc<Self>) -> Result<()> {
        self.check_open()?;
        let confirmed = self.confirm_last_call();
        group::close(self);
        confirmed
    }

    /// Ends this rank's calls, jobs and kernels, and frees the communicator as [`destroy`](Self::destroy) does.
    /// If any were under way, the other ranks fail too.
    pub fn abort(self: &Arc<Self>) {
        self.interrupt();
        group::close(self);
    }

    /// Fails if the ranks disagreed on the last call, in which this rank only sent and so could not notice.
    fn confirm_last_call(&self) -> Result<()> {
        let Ok(started) = self.started() else { return Ok(()) };
        raw::engine(&started.comm).confirm_last_call()?;
        let is_settled = |device: &&GpuComm| !raw::health(&started.comm).is_reported() && device.is_idle();
        let Some(proxy) = started.device.as_ref().filter(is_settled).and_then(|device| device.proxy.as_ref())
        else {
            return Ok(());
        };
        proxy.confirm_last_call().inspect_err(|cause| {
            raw::health(&started.comm).fail(cause);
            self.mark_reported();
        })
    }
}
