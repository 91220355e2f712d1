//! Where the ranks of a communicator are.

use std::collections::{BTreeSet, HashMap};
use std::fmt::Display;
use std::net::IpAddr;
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};

use allfold_base::{Error, ErrorKind, ReduceOrder, Result, Settings, TransportChoice, ensure};
use serde::{Deserialize, Serialize};

use crate::card::{Card, this_kernel};
use crate::group::blame_lack;
use crate::{LivenessPipe, interfaces};

/// What a rank tells all others about itself.
#[derive(Serialize, Deserialize)]
pub(crate) struct Member {
    pub card: Card,
    host: String,
    kernel: u64,
    process: u32,
    pipe: Option<LivenessPipe>,
    /// Its affinity mask, as first and last CPUs of runs.
    cpus: Vec<(usize, usize)>,
    /// An address through which it has reached another node.
    address: Option<IpAddr>,
    /// Settings on which all must agree.
    forces_network: bool,
    allows_any_order: bool,
}

impl Member {
    pub(crate) fn this(card: Card, address: Option<IpAddr>, settings: &Settings) -> Self {
        let cpus = allfold_host::allowed_cpus();
        Self {
            card,
            host: allfold_host::hostname(),
            kernel: this_kernel(),
            process: std::process::id(),
            pipe: LivenessPipe::own(),
            cpus: cpus.chunk_by(|a, b| a + 1 == *b).map(|run| (run[0], run[run.len() - 1])).collect(),
            address,
            forces_network: settings.transport == TransportChoice::Ucx,
            allows_any_order: settings.reduce_order == ReduceOrder::Any,
        }
    }
}

/// By rank, the numbers that messages use, if those are not the ranks' own.
/// Clones share one list.
#[derive(Clone, Debug, Default)]
pub(crate) struct Aliases(Arc<RwLock<Vec<usize>>>);

impl Aliases {
    pub(crate) fn new(aliases: impl IntoIterator<Item = usize>) -> Self {
        Self(Arc::new(RwLock::new(aliases.into_iter().collect())))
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
    /// By node.
    hosts: Vec<String>,
    local_ranks: Vec<usize>,
    /// By local rank.
    processes: Vec<u32>,
    pipes: Vec<Option<LivenessPipe>>,
    crowded: bool,
    shares_machine: bool,
    interface: Option<String>,
    aliases: Aliases,
}

impl Topology {
    pub(crate) fn new(
        rank: usize,
        members: &[Member],
        aliases: Aliases,
        settings: &Settings,
    ) -> Result<Self> {
        let (first, own) = (&members[0], &members[rank]);
        let (mut numbers, mut hosts, mut nodes) = (HashMap::new(), Vec::new(), Vec::new());
        for (other, member) in members.iter().enumerate() {
            let same = member.forces_network == first.forces_network;
            ensure!(same, Mismatch, "rank 0 and rank {other} have different ALLFOLD_TRANSPORT");
            let same = member.allows_any_order == first.allows_any_order;
            ensure!(same, Mismatch, "rank 0 and rank {other} have different ALLFOLD_REDUCE_ORDER");
            let key = (member.card.node, member.forces_network.then_some(other));
            nodes.push(*numbers.entry(key).or_insert_with(|| {
                hosts.push(member.host.clone());
                hosts.len() as u32 - 1
            }));
        }
        let local_ranks: Vec<usize> =
            (0..members.len()).filter(|&other| nodes[other] == nodes[rank]).collect();
        let rivals = || members.iter().filter(|member| member.kernel == own.kernel);
        let cpus: BTreeSet<usize> =
            rivals().flat_map(|member| &member.cpus).flat_map(|&(a, b)| a..=b).collect();
        // All ranks prefer the network that the first of them used, so that they pick the same one.
        let used = [members.iter().find_map(|member| member.address), own.address];
        let interface = match used {
            [None, _] => Some("lo".to_owned()),
            _ => {
                let all = interfaces::usable(settings)?;
                let reaching = |address| all.iter().find(|interface| interfaces::reaches(interface, address));
                used.into_iter().flatten().find_map(reaching).map(|interface| interface.name.clone())
            }
        };
        let shares_machine = rivals().count() > local_ranks.len();
        let processes = local_ranks.iter().map(|&other| members[other].process).collect();
        let pipes = local_ranks.iter().map(|&other| members[other].pipe).collect();
        Ok(Self {
            rank,
            nodes,
            hosts,
            local_ranks,
            processes,
            pipes,
            crowded: rivals().count() > cpus.len(),
            shares_machine,
            interface,
            aliases,
        })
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

    /// The number by which messages and errors know `rank`. In a communicator that allfold has made
    /// for its own use, that is the rank's number in the caller's.
    pub fn alias(&self, rank: usize) -> usize {
        self.aliases.of(rank)
    }

    /// The rank that has this [`alias`](Self::alias), if any has.
    pub fn known_as(&self, alias: usize) -> Option<usize> {
        match &self.aliases.list()[..] {
            [] => Some(alias).filter(|&rank| rank < self.size()),
            aliases => aliases.iter().position(|&other| other == alias),
        }
    }

    /// From here on, messages use the ranks' own numbers.
    pub fn drop_aliases(&self) {
        *self.aliases.0.write().unwrap_or_else(PoisonError::into_inner) = Vec::new();
    }

    /// "rank 3 on node7".
    pub fn describe(&self, rank: usize) -> String {
        format!("rank {} on {}", self.alias(rank), self.host_of(rank))
    }

    /// An error whose cause is `rank`, and that reads "rank 3 on node7 `deed`".
    pub fn accuse(&self, rank: usize, kind: ErrorKind, deed: impl Display) -> Error {
        Error::new(kind, format!("{} {deed}", self.describe(rank))).with_rank(self.alias(rank))
    }

    /// Says that `cause` arose on this rank, if it is a lack of something and names no other.
    pub fn own_up_to(&self, cause: Error) -> Error {
        blame_lack(cause, self.alias(self.rank), self.host_of(self.rank))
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

    /// This rank's place among those of its node.
    pub fn local_rank(&self) -> usize {
        self.local_ranks.partition_point(|&other| other < self.rank)
    }

    /// The place of `rank` among the ranks of this node, if it is one of them.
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

    /// Whether the ranks on this machine outnumber the CPUs that they may use.
    pub fn is_crowded(&self) -> bool {
        self.crowded
    }

    /// The network interface that is known to reach the other nodes.
    pub fn interface(&self) -> Option<&str> {
        self.interface.as_deref()
    }
}
