//! Chooses a job's network: the fastest that every rank can open, within what `ALLFOLD_NETWORK` allows.

use std::sync::OnceLock;

use allfold_bootstrap::{OobCollective, all_gather_result};
use allfold_core::sync::PerProcess;
use allfold_core::{NetworkChoice, Result, Settings, TransportChoice, ensure, env};
use serde::{Deserialize, Serialize};

use super::adapters::{NCCL_TO_UCX, Place, prefers_libfabric, rdma_ports};
use super::network::NetworkKind;
use super::{ofi, ucx};

/// What a rank wants, and what its node has.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Survey {
    choice: NetworkChoice,
    has_rdma_port: bool,
    prefers_libfabric: bool,
    /// Whether it has settings for InfiniBand or RoCE that only UCX can follow.
    needs_ucx: bool,
}

/// A library that may give RDMA.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Library {
    Ucx,
    Ofi,
}

/// The libraries to try, in order. `all` has every rank's survey.
fn libraries_for(all: &[Survey]) -> Vec<Library> {
    let native = all.iter().all(|survey| survey.prefers_libfabric);
    let verbs = all.iter().all(|survey| survey.has_rdma_port);
    match all[0].choice {
        NetworkChoice::Auto if native && verbs => vec![Library::Ofi, Library::Ucx],
        NetworkChoice::Auto if native => vec![Library::Ofi],
        NetworkChoice::Auto if verbs && all.iter().any(|survey| survey.needs_ucx) => vec![Library::Ucx],
        NetworkChoice::Auto if verbs => vec![Library::Ucx, Library::Ofi],
        NetworkChoice::Ucx if verbs => vec![Library::Ucx],
        NetworkChoice::Ofi => vec![Library::Ofi],
        _ => Vec::new(),
    }
}

/// Every rank of `oob` calls this. `open` is collective too, and fails on all ranks if it does on any.
pub(super) fn open_fastest<T>(
    oob: &dyn OobCollective,
    settings: &Settings,
    open: impl Fn(Result<NetworkKind>) -> Result<T>,
) -> Result<T> {
    let topology = oob.topology();
    let choice = match (settings.network, settings.transport) {
        (NetworkChoice::Auto, TransportChoice::Ucx) => NetworkChoice::Ucx,
        (choice, _) => choice,
    };
    let own = Survey {
        choice,
        has_rdma_port: !rdma_ports().is_empty(),
        prefers_libfabric: prefers_libfabric(),
        needs_ucx: NCCL_TO_UCX.iter().any(|(name, _)| env::text(name).is_some()),
    };
    let all: Vec<Survey> = all_gather_result(oob, Ok(own))?;
    let differing = all.iter().position(|other| other.choice != all[0].choice).unwrap_or(0);
    ensure!(differing == 0, Mismatch, "rank 0 and rank {differing} have different ALLFOLD_NETWORK");

    // A process keeps its adapter from one job to the next, so that they can share a worker.
    static FIRST_LOCAL_RANK: PerProcess<OnceLock<usize>> = PerProcess::new();
    let index = *FIRST_LOCAL_RANK.get().get_or_init(|| topology.local_rank());
    let mut why_tcp = None;
    for library in libraries_for(&all) {
        let place = Place::new(settings.gpu_bus_id.as_deref(), index);
        let (kind, advice) = match library {
            Library::Ucx => (
                ucx::choose_ports(&place).map(NetworkKind::UcxRdma),
                "UCX with InfiniBand support, and rdma-core",
            ),
            Library::Ofi => {
                (ofi::choose_rdma(&place).map(NetworkKind::Ofi), "the libfabric of the adapter's maker")
            }
        };
        match open(kind) {
            Ok(network) => return Ok(network),
            Err(cause) => _ = why_tcp.get_or_insert(format!("{cause}. Install {advice}")),
        }
        oob.check()?;
    }

    let is_fast = |survey: &Survey| survey.has_rdma_port || survey.prefers_libfabric;
    let reason = match all.iter().position(|survey| !is_fast(survey)) {
        Some(lacking) => Some(format!("{} has no active RDMA port", topology.describe(lacking))),
        None => why_tcp,
    };
    if choice != NetworkChoice::Tcp
        && topology.rank() == 0
        && all.iter().any(is_fast)
        && let Some(cause) = reason
    {
        allfold_core::warn!(
            target: "allfold",
            "data goes over TCP, though there is a faster network: {cause}. ALLFOLD_NETWORK=tcp turns this \
             warning off"
        );
    }
    // The libraries' own TCP ports ask callers for no secret, so they are opened only on request.
    open(match choice {
        NetworkChoice::Auto | NetworkChoice::Tcp => Ok(NetworkKind::Tcp),
        NetworkChoice::Ucx => Ok(NetworkKind::UcxTcp(topology.interface().map(str::to_owned))),
        NetworkChoice::Ofi => ofi::choose_tcp(topology.interface()).map(NetworkKind::Ofi),
    })
}

#[test]
fn auto_tries_only_what_every_rank_has_and_the_adapter_s_own_library_first() {
    use Library::*;
    let tried = |nodes: &[(bool, bool)]| {
        let survey = |&(has_rdma_port, prefers_libfabric)| Survey {
            choice: NetworkChoice::Auto,
            has_rdma_port,
            prefers_libfabric,
            needs_ucx: false,
        };
        libraries_for(&nodes.iter().map(survey).collect::<Vec<_>>())
    };
    let [ethernet, slingshot, infiniband, efa] = [(false, false), (false, true), (true, false), (true, true)];
    assert_eq!(tried(&[slingshot; 2]), [Ofi]);
    assert_eq!(tried(&[infiniband; 2]), [Ucx, Ofi]);
    assert_eq!(tried(&[efa; 2]), [Ofi, Ucx]);
    assert_eq!(tried(&[infiniband, ethernet]), []);
    assert_eq!(tried(&[infiniband, slingshot]), []);
}
