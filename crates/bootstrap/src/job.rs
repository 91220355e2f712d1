//! Forms a connected group of ranks from their bootstrap addresses, and forms subgroups of it.

use std::sync::Arc;

use allfold_core::{Error, Result, Settings, ensure, error};

use crate::address::{BootstrapAddress, digest};
use crate::listener::{Hello, Listener};
use crate::oob::attribute_to;
use crate::overlay::successors;
use crate::topology::{Member, UserRanks};
use crate::{ControlOverlay, Deadline, OobCollective, Topology, decode, encode, interfaces};

/// The most ranks in a communicator.
const MAX_RANKS: usize = 1 << 24;

/// Fails unless `rank` can be one of `size`.
pub fn check_place(rank: usize, size: usize) -> Result<()> {
    ensure!(
        (1..=MAX_RANKS).contains(&size),
        InvalidArgument,
        "a communicator has 1 to {MAX_RANKS} ranks, not {size}"
    );
    ensure!(rank < size, InvalidArgument, "there is no rank {rank} in a communicator of {size}");
    Ok(())
}

/// A rank that is listening, but does not yet know the addresses of the others.
#[derive(Debug)]
pub struct LocalEndpoint {
    listener: Arc<Listener>,
    context_id: u64,
    user_ranks: UserRanks,
    /// Why this rank cannot take part. It joins only to tell the others.
    pub(crate) refusal: Option<Error>,
}

impl LocalEndpoint {
    /// Starts to listen: on a Unix socket, and with `network` also on TCP.
    pub fn new(settings: &Settings, network: bool) -> Result<Self> {
        let mut refusal = settings.refusal.clone();
        let listener = if network {
            let interfaces = interfaces::usable(settings).or_else(|cause| {
                refusal.get_or_insert(cause);
                interfaces::usable(&Settings::default())
            });
            Listener::public(&interfaces?)
        } else {
            Listener::local(BootstrapAddress::random()?)
        };
        Ok(Self { listener: Arc::new(listener?), context_id: 0, user_ranks: UserRanks::default(), refusal })
    }

    /// Sets the [number](Topology::user_rank) by which messages name each rank.
    #[must_use]
    pub fn with_user_ranks(self, user_ranks: impl IntoIterator<Item = usize>) -> Self {
        Self { user_ranks: UserRanks::new(user_ranks), ..self }
    }

    /// The address to give to the other ranks.
    pub fn address(&self) -> &BootstrapAddress {
        &self.listener.address
    }

    /// Connects to the other ranks. `address_of` is called for log P of them.
    pub fn join<'a>(
        self,
        rank: usize,
        size: usize,
        address_of: impl FnMut(usize) -> Result<BootstrapAddress>,
        settings: &Settings,
        deadline: &'a Deadline<'a>,
    ) -> Result<Bootstrap<'a>> {
        // A rank that refuses reports its own cause, whatever else has gone wrong.
        let own_cause_or = |cause| self.refusal.clone().unwrap_or(cause);
        check_place(rank, size)?;
        let addresses = successors(rank, size)
            .map(address_of)
            .collect::<Result<Vec<BootstrapAddress>>>()
            .map_err(own_cause_or)?;
        let overlay = ControlOverlay::connect(
            Hello { rank, size, context_id: self.context_id },
            &self.listener,
            &addresses,
            &self.user_ranks,
            deadline,
        )
        .map_err(own_cause_or)?;
        let own = match &self.refusal {
            Some(cause) => {
                Err(attribute_to(cause.clone(), self.user_ranks.of(rank), &allfold_sys::hostname()))
            }
            None => Ok(Member::this(self.address().clone(), overlay.working_address(), settings)),
        };
        let members = overlay.all_gather(encode(&own), deadline).map_err(own_cause_or)?;
        let members = members.iter().map(|bytes| decode::<Result<Member>>(bytes)?);
        let members = members
            .collect::<Result<Vec<Member>>>()
            .inspect_err(|cause| overlay.fail(cause))
            .map_err(own_cause_or)?;
        let topology = Topology::new(rank, &members, self.user_ranks, settings)
            .inspect_err(|cause| overlay.fail(cause))?;
        let address_book = if members.iter().all(|member| member.address.node == members[rank].address.node) {
            AddressBook::Derived(members[0].address.clone())
        } else {
            AddressBook::Listed(self.listener, members.into_iter().map(|member| member.address).collect())
        };
        let subgroups = SubgroupFactory { rank, size, context_id: self.context_id, address_book };
        Ok(Bootstrap { topology: Arc::new(topology), overlay, subgroups, deadline })
    }
}

/// Ranks that are connected, and are setting up a communicator.
pub struct Bootstrap<'a> {
    /// Where the ranks are.
    pub topology: Arc<Topology>,
    /// The control connections.
    pub overlay: ControlOverlay,
    /// Forms subgroups of these ranks later.
    pub subgroups: SubgroupFactory,
    deadline: &'a Deadline<'a>,
}

impl OobCollective for Bootstrap<'_> {
    fn topology(&self) -> &Topology {
        &self.topology
    }

    fn all_gather(&self, mine: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        self.overlay.all_gather(mine, self.deadline)
    }

    fn check(&self) -> Result<()> {
        self.overlay.check()?;
        self.deadline.check(|| "the other ranks of this node".into())
    }

    fn fail(&self, cause: &Error) {
        self.overlay.fail(cause);
    }
}

/// Forms subgroups of a communicator's ranks. It needs nothing from the ranks that are left out, which may be
/// dead.
#[derive(Clone, Debug)]
pub struct SubgroupFactory {
    rank: usize,
    size: usize,
    context_id: u64,
    address_book: AddressBook,
}

#[derive(Clone, Debug)]
enum AddressBook {
    /// On one node, every rank computes all addresses from this one, so no listener has to stay open.
    Derived(BootstrapAddress),
    /// TCP ports cannot be computed, so this rank's listener stays open, with the addresses of all ranks. It
    /// accepts connections only while a subgroup is forming.
    Listed(Arc<Listener>, Arc<[BootstrapAddress]>),
}

impl SubgroupFactory {
    /// For ranks on one node that all have the same `address`.
    pub(crate) fn on_one_node(rank: usize, size: usize, address: BootstrapAddress) -> Self {
        Self { rank, size, context_id: 0, address_book: AddressBook::Derived(address) }
    }

    /// Whether the ranks are on several machines, so that new listeners need TCP.
    pub fn spans_machines(&self) -> bool {
        matches!(self.address_book, AddressBook::Listed(..))
    }

    /// Forms a group of all ranks except `excluded`, in their old order. Its error messages use the old rank
    /// numbers.
    pub fn shrink<'a>(
        &self,
        excluded: &[usize],
        settings: &Settings,
        deadline: &'a Deadline<'a>,
    ) -> Result<Bootstrap<'a>> {
        check_place(self.rank, self.size)?;
        let mut staying = vec![true; self.size];
        for &rank in excluded {
            check_place(rank, self.size)?;
            ensure!(rank != self.rank, InvalidArgument, "rank {rank} is excluded, so it must not take part");
            staying[rank] = false;
        }
        let survivors: Vec<usize> = (0..self.size).filter(|&rank| staying[rank]).collect();
        self.create_group(&survivors, |rank| rank, 0, settings, deadline)
    }

    /// Forms a group of `members`, in that order, as `MPI_Comm_create_group` does. Its error messages name
    /// each rank by its `user_rank`. Groups of the same members that may form at the same time need different
    /// tags.
    pub fn create_group<'a>(
        &self,
        members: &[usize],
        user_rank: impl Fn(usize) -> usize,
        tag: u64,
        settings: &Settings,
        deadline: &'a Deadline<'a>,
    ) -> Result<Bootstrap<'a>> {
        let rank = members.iter().position(|&member| member == self.rank);
        let rank = rank.ok_or_else(|| error!(InvalidArgument, "rank {} is not a member", self.rank))?;
        let context_id = digest((self.context_id, members, tag));
        let listener = match &self.address_book {
            AddressBook::Derived(address) => {
                Arc::new(Listener::local(address.derived(context_id, self.rank))?)
            }
            AddressBook::Listed(listener, _) => listener.clone(),
        };
        let address_of = |rank: usize| match &self.address_book {
            AddressBook::Derived(address) => Ok(address.derived(context_id, members[rank])),
            AddressBook::Listed(_, addresses) => Ok(addresses[members[rank]].clone()),
        };
        let user_ranks = UserRanks::new(members.iter().copied().map(user_rank));
        let refusal = settings.refusal.clone();
        LocalEndpoint { listener, context_id, user_ranks, refusal }.join(
            rank,
            members.len(),
            address_of,
            settings,
            deadline,
        )
    }
}
