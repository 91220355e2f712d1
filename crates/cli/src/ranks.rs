//! For commands that run as ranks: joins the launcher's job, or starts one on this machine.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitCode;
use std::time::Duration;

use allfold_bootstrap::{Launcher, decode, encode};
use allfold_coll::{Communicator, raw};
use allfold_core::{Error, ErrorKind, Result, Settings, ensure};
use allfold_sys::{Launch, Outcome};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::output::{self, plural};

/// The flags that all such commands take.
#[derive(clap::Args, Clone, Default)]
pub(crate) struct Options {
    /// How many ranks to start, unless a launcher has started them
    #[arg(long, value_name = "N")]
    pub ranks: Option<usize>,
    /// Where to compute
    #[arg(long, value_parser = ["auto", "cpu", "gpu"])]
    pub device: Option<String>,
    /// Prints one JSON document instead of text
    #[arg(long)]
    pub json: bool,
}

impl Options {
    /// Makes `--device` the setting of this process and its ranks. The first call comes before any thread.
    pub(crate) fn choose_device(&self) {
        let is_new = |device: &&String| allfold_core::env::text("ALLFOLD_DEVICE").as_ref() != Some(device);
        if let Some(device) = self.device.as_ref().filter(is_new) {
            // SAFETY: only the first call gets here, and no other thread exists yet to read the environment.
            unsafe { std::env::set_var("ALLFOLD_DEVICE", device) };
        }
    }

    /// How many GPUs the ranks may use, for a process that may yet start them.
    pub(crate) fn gpu_count(&self) -> Result<usize> {
        self.choose_device();
        // The driver's threads must leave signals to the launcher.
        allfold_sys::without_signals(allfold_linalg::BackendConfig::gpu_count)
    }
}

/// The ranks that fill this machine: one for each GPU, or else for each core.
pub(crate) fn per_machine(gpus: usize) -> usize {
    if gpus > 0 { gpus } else { allfold_sys::cores().len() }
}

/// Runs `body` on every rank; it says whether all went well. Without a launcher or `--ranks` there
/// are `default` ranks, each a copy of this process with the same arguments.
///
/// Call it before starting any thread.
pub(crate) fn run(
    options: &Options,
    default: usize,
    body: impl FnOnce(&Communicator) -> Result<bool>,
) -> Result<ExitCode> {
    options.choose_device();
    let outcome = Launcher::detect().and_then(|launcher| match launcher {
        Launcher::None => {
            Settings::from_env().and_then(|_| launch(options.ranks.unwrap_or(default), options.json))
        }
        // A rank with a bad setting still joins the bootstrap, so that the others learn of it.
        _ => {
            let status = run_as_rank(&Communicator::world()?, options, body);
            // The communicator has ended, and so has written its last events.
            Ok(if allfold_engine::trace_has_failed() { ExitCode::FAILURE } else { status })
        }
    });
    // Without a communicator each rank reports its own error, and only the first may write the JSON document.
    let first = ["ALLFOLD_RANK", "PMIX_RANK", "PMI_RANK", "SLURM_PROCID"]
        .into_iter()
        .find_map(allfold_core::env::raw)
        .is_none_or(|rank| rank == "0");
    Ok(outcome.unwrap_or_else(|cause| output::failure(&cause, options.json && first)))
}

/// One rank for each core, within limits.
pub(crate) fn one_per_core(most: usize) -> usize {
    allfold_sys::cores().len().clamp(2, most)
}

/// "4 ranks on 2 nodes, over shared memory and UCX (tcp)".
pub(crate) fn describe(world: &Communicator) -> String {
    let nodes = plural(raw::topology(world).node_count(), "node");
    format!("{} on {nodes}, over {}", plural(world.size(), "rank"), raw::engine(world).transports())
}

/// The ranks of each node.
pub(crate) fn by_node(world: &Communicator) -> Vec<Vec<usize>> {
    let topology = raw::topology(world);
    let mut ranks = vec![Vec::new(); topology.node_count()];
    for rank in 0..world.size() {
        ranks[topology.node_of(rank)].push(rank);
    }
    ranks
}

/// Every rank's value on rank 0, and nothing on the others. Collective.
pub(crate) fn gather<T: Serialize + DeserializeOwned>(world: &Communicator, own: &T) -> Result<Vec<T>> {
    let (bytes, mut lengths) = (encode(own), vec![0; if world.rank() == 0 { world.size() } else { 0 }]);
    world.gather(&[bytes.len() as u64], &mut lengths, 0)?;
    let lengths: Vec<usize> = lengths.into_iter().map(|length| length as usize).collect();
    let mut all = vec![0; lengths.iter().sum()];
    world.gather_v(&bytes, &mut all, &lengths, 0)?;
    let mut rest = &all[..];
    lengths.iter().map(|&length| decode(rest.split_off(..length).expect("the lengths add up"))).collect()
}

fn launch(ranks: usize, json: bool) -> Result<ExitCode> {
    // The ranks are started under the name that this process was called by, since `xhpl` behaves differently.
    let (command, environment) = (std::env::args_os().collect(), crate::run::job_environment()?);
    let outcome = Launch {
        command,
        ranks,
        environment,
        whole_lines: false,
        has_descendants: false,
        bind: true,
        keep_going: false,
    }
    .run()?;
    match &outcome {
        Outcome::Failed(_, status) if status.signal().is_some() => {
            Ok(output::failure(&Error::new(ErrorKind::PeerLost, outcome.to_string()), json && ranks == 1))
        }
        _ => Ok(ExitCode::from(outcome.code())),
    }
}

/// Runs `body` in a job that has formed, and reports an error once for all ranks.
pub(crate) fn run_as_rank(
    world: &Communicator,
    options: &Options,
    body: impl FnOnce(&Communicator) -> Result<bool>,
) -> ExitCode {
    let checked = || {
        let (asked, size) = (options.ranks.unwrap_or(world.size()), world.size());
        ensure!(asked == size, InvalidArgument, "--ranks is {asked}, but the launcher started {size}");
        let passed = body(world)?;
        // A launcher ends the job at the first failing status, so the report must be out by then.
        world.barrier().map(|()| passed)
    };
    let cause = match checked() {
        Ok(passed) => return ExitCode::from(u8::from(!passed)),
        Err(cause) => cause,
    };
    raw::health(world).fail(&cause);
    let cause = raw::health(world).failure().unwrap_or(cause);
    // All ranks have the same cause, and one prints it. The others do so only if the job is still running a
    // moment later.
    let lost_first =
        cause.rank() == Some(0) && matches!(cause.kind(), ErrorKind::PeerLost | ErrorKind::Timeout);
    let prints = world.rank() == usize::from(lost_first);
    if !prints {
        std::thread::sleep(Duration::from_secs(1));
    }
    output::failure(&cause, options.json && prints)
}
