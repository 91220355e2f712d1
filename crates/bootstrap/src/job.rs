//! Forms a job: connects a group of ranks, given their bootstrap addresses.

use std::sync::Arc;

use allfold_core::{Error, Result, Settings, ensure};

use crate::address::{BootstrapAddress, digest, random_id};
use crate::handshake::Hello;
use crate::listener::Listener;
use crate::oob::attribute_to;
use crate::overlay::{ControlOverlay, successors};
use crate::topology::{Member, UserRanks};
use crate::{
    ControlPlane, Deadline, Notice, OobCollective, Topology, all_gather_result, decode, encode, interfaces,
};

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
pub struct LocalEndpoint {
    listener: Arc<Listener>,
    /// The listener's address, with the token of this start-up.
    address: BootstrapAddress,
    /// Whether the listener belongs to an earlier job, whose ranks may look for it again.
    is_inherited: bool,
    user_ranks: UserRanks,
    /// Why this rank cannot take part. It joins only to tell the others.
    pub(crate) refusal: Option<Error>,
}

impl LocalEndpoint {
    /// Starts to listen: on a Unix socket, and with `network` also on TCP.
    pub fn new(settings: &Settings, network: bool) -> Result<Self> {
        let mut refusal = settings.refusal.clone();
        let mut ips = Vec::new();
        if network {
            ips = interfaces::usable_ips(settings).or_else(|cause| {
                refusal.get_or_insert(cause);
                interfaces::usable_ips(&Settings::default())
            })?;
        }
        let listener = Listener::shared(ips)?;
        let address = listener.address.with_token(random_id()?);
        Ok(Self { listener, address, is_inherited: false, user_ranks: UserRanks::default(), refusal })
    }

    /// Listens at `address`, which the other ranks of the node can compute.
    pub(crate) fn at(address: BootstrapAddress, settings: &Settings) -> Result<Self> {
        let (listener, refusal) = (Listener::open(address.clone())?, settings.refusal.clone());
        Ok(Self { listener, address, is_inherited: false, user_ranks: UserRanks::default(), refusal })
    }

    /// The address to give to the other ranks.
    pub fn address(&self) -> &BootstrapAddress {
        &self.address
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
        let control = ControlPlane::get()?;
        let addresses =
            successors(rank, size).map(address_of).collect::<Result<Vec<_>>>().map_err(own_cause_or)?;
        let accept = || self.listener.accept(self.address.token);
        let overlay =
            ControlOverlay::connect(Hello { rank, size }, &accept, &addresses, &self.user_ranks, deadline)
                .map_err(own_cause_or)?;

        let own = match &self.refusal {
            Some(cause) => {
                Err(attribute_to(cause.clone(), self.user_ranks.of(rank), &allfold_sys::hostname()))
            }
            None => Ok(Member::this(self.address.clone(), control.id(), overlay.working_address(), settings)),
        };
        let members = overlay.all_gather(encode(&own), deadline).map_err(own_cause_or)?;
        let members = members.iter().map(|bytes| decode::<Result<Member>>(bytes)?);
        let members = members
            .collect::<Result<Vec<Member>>>()
            .inspect_err(|cause| overlay.fail(cause))
            .map_err(own_cause_or)?;
        let topology = Topology::new(rank, &members, self.user_ranks, settings)
            .inspect_err(|cause| overlay.fail(cause))?;

        let processes: Vec<u64> = members.iter().map(|member| member.control_plane).collect();
        let addresses: Arc<[BootstrapAddress]> = members.into_iter().map(|member| member.address).collect();
        let needs_tcp =
            !self.address.ips.is_empty() && addresses.iter().any(|address| address.node != self.address.node);
        let mut job = Bootstrap {
            // The tokens of a launcher's local ranks repeat from one job to the next. Their processes do not.
            id: digest((&processes, addresses[0].token)),
            topology: Arc::new(topology),
            control,
            processes,
            address_book: AddressBook { rank, listener: self.listener, addresses },
            overlay,
            deadline,
        };
        if !needs_tcp && !self.is_inherited {
            job.move_to_unix_listener()?;
        }
        Ok(job)
    }
}

/// Ranks that are connected, and are setting up a job.
pub struct Bootstrap<'a> {
    /// A number that no other job has. It is the context id of the job's first communicator.
    pub id: u64,
    /// Where the ranks are.
    pub topology: Arc<Topology>,
    /// This process's control plane.
    pub control: Arc<ControlPlane>,
    /// By rank: the id of its process's control plane.
    pub processes: Vec<u64>,
    /// How to reach the ranks later.
    pub address_book: AddressBook,
    overlay: ControlOverlay,
    deadline: &'a Deadline<'a>,
}

impl Bootstrap<'_> {
    /// A job on one machine keeps no TCP port open.
    fn move_to_unix_listener(&mut self) -> Result<()> {
        let listener = Listener::shared(Vec::new());
        let address = listener.as_ref().map(|listener| listener.address.clone()).map_err(Clone::clone);
        self.address_book.addresses = all_gather_result(self, address)?.into();
        self.address_book.listener = listener?;
        Ok(())
    }

    /// Ends start-up, and hands the connections to the control plane.
    pub fn finish(self) -> Result<()> {
        self.overlay.hand_over(&self.control, &self.processes)
    }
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
        // Some ranks may have finished start-up already.
        if let Err(cause) = self.overlay.check() {
            self.overlay.send_notice(Notice::Failed { context: self.id, cause });
        }
    }
}

/// The bootstrap addresses of a job's ranks. It keeps this rank's listener open.
#[derive(Clone)]
pub struct AddressBook {
    rank: usize,
    listener: Arc<Listener>,
    addresses: Arc<[BootstrapAddress]>,
}

impl AddressBook {
    /// The address of `rank`.
    pub fn address_of(&self, rank: usize) -> &BootstrapAddress {
        &self.addresses[rank]
    }

    /// How many ranks there are.
    pub fn size(&self) -> usize {
        self.addresses.len()
    }

    /// Forms a new job of `members`, in that order. It needs nothing from the ranks that are left out, which
    /// may be dead. Error messages name the members by their `user_ranks`.
    ///
    /// All members pass the same `id`, which no other start-up may use.
    pub fn form_job<'a>(
        &self,
        members: &[usize],
        user_ranks: &[usize],
        id: u64,
        settings: &Settings,
        deadline: &'a Deadline<'a>,
    ) -> Result<Bootstrap<'a>> {
        let rank = members.iter().position(|&member| member == self.rank).expect("this rank is a member");
        let address_of = |rank: usize| self.addresses[members[rank]].with_token(digest((id, rank)));
        let endpoint = LocalEndpoint {
            listener: self.listener.clone(),
            address: address_of(rank),
            is_inherited: true,
            user_ranks: UserRanks::new(user_ranks.iter().copied()),
            refusal: settings.refusal.clone(),
        };
        endpoint.join(rank, members.len(), |rank| Ok(address_of(rank)), settings, deadline)
    }
}
