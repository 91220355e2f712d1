//! Where the ranks of a communicator are.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt::Display;
use std::net::IpAddr;
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};

use allfold_core::{Error, ErrorKind, ReduceOrder, Result, Settings, TransportChoice, ensure};
use allfold_sys::Locality;
use serde::{Deserialize, Serialize};

use crate::address::{BootstrapAddress, this_kernel};
use crate::oob::tag_resource_error;
use crate::{LivenessPipe, interfaces};

/// What each rank tells all others about itself during start-up.
#[derive(Serialize, Deserialize)]
pub(crate) struct Member {
    pub address: BootstrapAddress,
    /// The id of its process's control plane.
    pub control_plane: u64,
    host: String,
    kernel: u64,
    process: u32,
    pipe: Option<LivenessPipe>,
    /// Its CPU affinity mask, as inclusive ranges.
    cpus: Vec<(usize, usize)>,
    locality: Locality,
    /// An address through which it has reached another node.
    working_ip: Option<IpAddr>,
    /// Settings on which all must agree.
    forces_network: bool,
    allows_any_order: bool,
}

impl Member {
    pub(crate) fn this(
        address: BootstrapAddress,
        control_plane: u64,
        working_ip: Option<IpAddr>,
        settings: &Settings,
    ) -> Self {
        let cpus = allfold_sys::allowed_cpus();
        Self {
            address,
            control_plane,
            host: allfold_sys::hostname(),
            kernel: this_kernel(),
            process: std::process::id(),
            pipe: LivenessPipe::own(),
            cpus: cpus.chunk_by(|a, b| a + 1 == *b).map(|run| (run[0], run[run.len() - 1])).collect(),
            locality: Locality::of(&cpus),
            working_ip,
            forces_network: settings.transport == TransportChoice::Ucx,
            allows_any_order: settings.reduce_order == ReduceOrder::Any,
        }
    }
}

/// For each rank, the number that error messages use. Empty if that is the rank itself. Clones share one
/// list.
#[derive(Clone, Debug, Default)]
pub(crate) struct UserRanks(Arc<RwLock<Vec<usize>>>);

impl UserRanks {
    pub(crate) fn new(user_ranks: impl IntoIterator<Item = usize>) -> Self {
        Self(Arc::new(RwLock::new(user_ranks.into_iter().collect())))
    }

    pub(crate) fn of(&self, rank: usize) -> usize {
        self.list().get(rank).copied().unwrap_or(rank)
    }

    fn list(&self) -> RwLockReadGuard<'_, Vec<usize>> {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The ranks of a communicator, grouped into nodes that share memory.
#[derive(Debug)]
pub struct Topology {
    rank: usize,
    /// By rank. Nodes are numbered in the order of their first ranks.
    nodes: Vec<u32>,
    /// By rank.
    localities: Vec<Locality>,
    /// By node.
    hosts: Vec<Arc<str>>,
    local_ranks: Vec<usize>,
    /// By local rank.
    processes: Vec<u32>,
    pipes: Vec<Option<LivenessPipe>>,
    oversubscribed: bool,
    mask_sharers: usize,
    shares_machine: bool,
    interface: Option<Arc<str>>,
    user_ranks: UserRanks,
}

impl Topology {
    pub(crate) fn new(
        rank: usize,
        members: &[Member],
        user_ranks: UserRanks,
        settings: &Settings,
    ) -> Result<Self> {
        let (first, own) = (&members[0], &members[rank]);
        let (mut numbers, mut hosts, mut nodes) = (HashMap::new(), Vec::new(), Vec::new());
        for (other, member) in members.iter().enumerate() {
            let same = member.forces_network == first.forces_network;
            ensure!(same, Mismatch, "rank 0 and rank {other} have different ALLFOLD_TRANSPORT");
            let same = member.allows_any_order == first.allows_any_order;
            ensure!(same, Mismatch, "rank 0 and rank {other} have different ALLFOLD_REDUCE_ORDER");
            let key = (member.address.node, member.forces_network.then_some(other));
            nodes.push(*numbers.entry(key).or_insert_with(|| {
                hosts.push(member.host.as_str().into());
                hosts.len() as u32 - 1
            }));
        }
        let local_ranks: Vec<usize> =
            (0..members.len()).filter(|&other| nodes[other] == nodes[rank]).collect();
        let colocated = || members.iter().filter(|member| member.kernel == own.kernel);
        let cpus: BTreeSet<usize> =
            colocated().flat_map(|member| &member.cpus).flat_map(|&(a, b)| a..=b).collect();
        // All ranks prefer the subnet that the lowest connected rank used, so that they choose the same
        // network.
        let used = [members.iter().find_map(|member| member.working_ip), own.working_ip];
        let interface = match used {
            [None, _] => Some("lo".to_owned()),
            _ => {
                let all = interfaces::usable(settings)?;
                let reaching =
                    |working_ip| all.iter().find(|interface| interfaces::reaches(interface, working_ip));
                used.into_iter().flatten().find_map(reaching).map(|interface| interface.name.clone())
            }
        };
        let shares_machine = colocated().count() > local_ranks.len();
        let overlaps_own =
            |&(first, last): &(usize, usize)| own.cpus.iter().any(|&(a, b)| a <= last && first <= b);
        let processes = local_ranks.iter().map(|&other| members[other].process).collect();
        let pipes = local_ranks.iter().map(|&other| members[other].pipe).collect();
        Ok(Self {
            rank,
            nodes,
            hosts,
            local_ranks,
            processes,
            pipes,
            localities: members.iter().map(|member| member.locality).collect(),
            oversubscribed: colocated().count() > cpus.len(),
            mask_sharers: colocated().filter(|member| member.cpus.iter().any(overlaps_own)).count(),
            shares_machine,
            interface: interface.map(Arc::from),
            user_ranks,
        })
    }

    /// The topology of `members`, in that order. One of them is this rank. With `keeps_user_ranks`, messages
    /// go on using the present rank numbers.
    pub fn subset(&self, members: &[usize], keeps_user_ranks: bool) -> Self {
        let (mut numbers, mut hosts) = (BTreeMap::new(), Vec::new());
        let mut renumber = |&member: &usize| {
            *numbers.entry(self.nodes[member]).or_insert_with(|| {
                hosts.push(self.hosts[self.node_of(member)].clone());
                hosts.len() as u32 - 1
            })
        };
        let nodes = members.iter().map(&mut renumber).collect();
        let (mut local_ranks, mut processes, mut pipes) = (Vec::new(), Vec::new(), Vec::new());
        for (rank, &member) in members.iter().enumerate() {
            if let Some(local) = self.local_index(member) {
                local_ranks.push(rank);
                processes.push(self.processes[local]);
                pipes.push(self.pipes[local]);
            }
        }
        let user_ranks = members.iter().filter(|_| keeps_user_ranks).map(|&member| self.user_rank(member));
        Self {
            rank: members.iter().position(|&member| member == self.rank).expect("this rank is a member"),
            nodes,
            hosts,
            local_ranks,
            processes,
            pipes,
            localities: members.iter().map(|&member| self.localities[member]).collect(),
            interface: self.interface.clone(),
            user_ranks: UserRanks::new(user_ranks),
            ..*self
        }
    }

    /// This rank.
    #[inline]
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// How many ranks there are.
    #[inline]
    pub fn size(&self) -> usize {
        self.nodes.len()
    }

    /// Every rank's node. Nodes are numbered in the order of their first ranks.
    pub fn nodes(&self) -> &[u32] {
        &self.nodes
    }

    /// Where on its node every rank is bound.
    pub fn localities(&self) -> &[Locality] {
        &self.localities
    }

    /// The node that `rank` is on.
    pub fn node_of(&self, rank: usize) -> usize {
        self.nodes[rank] as usize
    }

    /// How many nodes there are.
    pub fn node_count(&self) -> usize {
        self.hosts.len()
    }

    /// The name of the host that `rank` is on.
    pub fn host_of(&self, rank: usize) -> &str {
        &self.hosts[self.node_of(rank)]
    }

    /// The number by which error messages name `rank`. In a communicator that allfold has made for its own
    /// use, that is the rank's number in the user's communicator.
    pub fn user_rank(&self, rank: usize) -> usize {
        self.user_ranks.of(rank)
    }

    /// The inverse of [`user_rank`](Self::user_rank). `None` if that rank is not a member.
    pub fn internal_rank(&self, user_rank: usize) -> Option<usize> {
        match &self.user_ranks.list()[..] {
            [] => Some(user_rank).filter(|&rank| rank < self.size()),
            user_ranks => user_ranks.iter().position(|&other| other == user_rank),
        }
    }

    /// From here on, messages use the ranks' own numbers.
    pub fn reset_user_ranks(&self) {
        *self.user_ranks.0.write().unwrap_or_else(PoisonError::into_inner) = Vec::new();
    }

    /// "rank 3 on node7".
    pub fn describe(&self, rank: usize) -> String {
        format!("rank {} on {}", self.user_rank(rank), self.host_of(rank))
    }

    /// An error that is caused by `rank`. Its message is "rank 3 on node7", followed by `what_happened`.
    pub fn peer_error(&self, rank: usize, kind: ErrorKind, what_happened: impl Display) -> Error {
        Error::new(kind, format!("{} {what_happened}", self.describe(rank))).with_rank(self.user_rank(rank))
    }

    /// Attributes `cause` to this rank, if it is a shortage of resources and names no rank yet.
    pub fn local_error(&self, cause: Error) -> Error {
        tag_resource_error(cause, self.user_rank(self.rank), self.host_of(self.rank))
    }

    /// Whether another node is on this machine, as containers and `ALLFOLD_TRANSPORT` can make it.
    pub fn shares_machine(&self) -> bool {
        self.shares_machine
    }

    /// The ranks of this node, in order.
    pub fn local_ranks(&self) -> &[usize] {
        &self.local_ranks
    }

    /// How many ranks this node has.
    pub fn local_size(&self) -> usize {
        self.local_ranks.len()
    }

    /// This rank's index among the ranks of its node.
    pub fn local_rank(&self) -> usize {
        self.local_ranks.partition_point(|&other| other < self.rank)
    }

    /// The index of `rank` among the ranks of this node, or `None` if it is on another node.
    pub fn local_index(&self, rank: usize) -> Option<usize> {
        self.local_ranks.binary_search(&rank).ok()
    }

    /// The process id of each rank of this node.
    pub fn local_processes(&self) -> &[u32] {
        &self.processes
    }

    /// The liveness pipe of each rank of this node.
    pub fn local_pipes(&self) -> &[Option<LivenessPipe>] {
        &self.pipes
    }

    /// Whether `rank` shares this rank's node and address space.
    pub fn same_process(&self, rank: usize) -> bool {
        self.local_index(rank).is_some_and(|index| self.processes[index] == std::process::id())
    }

    /// Whether the job's ranks on this machine outnumber the CPUs that they may use.
    pub fn is_oversubscribed(&self) -> bool {
        self.oversubscribed
    }

    /// How many of the job's ranks may run on this rank's CPUs, with this one.
    pub fn mask_sharers(&self) -> usize {
        self.mask_sharers
    }

    /// The network interface that is known to reach the other nodes.
    pub fn interface(&self) -> Option<&str> {
        self.interface.as_deref()
    }
}
