//! From cards to a connected group of ranks.

use std::sync::Arc;

use allfold_base::{Error, Result, Settings, ensure, error};

use crate::card::{Card, digest};
use crate::door::{Door, Hello};
use crate::group::blame;
use crate::mesh::callees;
use crate::topology::{Aliases, Member};
use crate::{Group, Mesh, Patience, Topology, decode, encode, interfaces};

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

/// A rank whose door is open, and that has yet to learn the others' cards.
#[derive(Debug)]
pub struct Applicant {
    door: Arc<Door>,
    purpose: u64,
    aliases: Aliases,
    /// Why this rank cannot take part. It joins only to tell the others.
    pub(crate) refusal: Option<Error>,
}

impl Applicant {
    /// Opens a door to this node, or with `network` to all.
    pub fn new(settings: &Settings, network: bool) -> Result<Self> {
        let mut refusal = settings.refusal.clone();
        let door = if network {
            let interfaces = interfaces::usable(settings).or_else(|cause| {
                refusal.get_or_insert(cause);
                interfaces::usable(&Settings::default())
            });
            Door::public(&interfaces?)
        } else {
            Door::local(Card::random()?)
        };
        Ok(Self { door: Arc::new(door?), purpose: 0, aliases: Aliases::default(), refusal })
    }

    /// Gives each rank of the job its [alias](Topology::alias).
    #[must_use]
    pub fn with_aliases(self, aliases: impl IntoIterator<Item = usize>) -> Self {
        Self { aliases: Aliases::new(aliases), ..self }
    }

    /// What the other ranks need to know.
    pub fn card(&self) -> &Card {
        &self.door.card
    }

    /// Connects to the others. `card_of` is asked about log P ranks.
    pub fn join<'a>(
        self,
        rank: usize,
        size: usize,
        card_of: impl FnMut(usize) -> Result<Card>,
        settings: &Settings,
        patience: &'a Patience<'a>,
    ) -> Result<Job<'a>> {
        // A rank that refuses reports its own cause, whatever else has gone wrong.
        let own_cause_or = |cause| self.refusal.clone().unwrap_or(cause);
        check_place(rank, size)?;
        let cards = callees(rank, size).map(card_of).collect::<Result<Vec<Card>>>().map_err(own_cause_or)?;
        let mesh = Mesh::connect(
            Hello { rank, size, purpose: self.purpose },
            &self.door,
            &cards,
            &self.aliases,
            patience,
        )
        .map_err(own_cause_or)?;
        let own = match &self.refusal {
            Some(cause) => Err(blame(cause.clone(), self.aliases.of(rank), &allfold_host::hostname())),
            None => Ok(Member::this(self.card().clone(), mesh.working_address(), settings)),
        };
        let members = mesh.all_gather(encode(&own), patience).map_err(own_cause_or)?;
        let members = members.iter().map(|bytes| decode::<Result<Member>>(bytes)?);
        let members = members
            .collect::<Result<Vec<Member>>>()
            .inspect_err(|cause| mesh.fail(cause))
            .map_err(own_cause_or)?;
        let topology =
            Topology::new(rank, &members, self.aliases, settings).inspect_err(|cause| mesh.fail(cause))?;
        let doors = if members.iter().all(|member| member.card.node == members[rank].card.node) {
            Doors::Derived(members[0].card.clone())
        } else {
            Doors::Kept(self.door, members.into_iter().map(|member| member.card).collect())
        };
        let regroup = Regroup { rank, size, purpose: self.purpose, doors };
        Ok(Job { topology: Arc::new(topology), mesh, regroup, patience })
    }
}

/// Ranks that are connected, and are setting up a communicator.
pub struct Job<'a> {
    /// Where the ranks are.
    pub topology: Arc<Topology>,
    /// The control connections.
    pub mesh: Mesh,
    /// How they can meet again.
    pub regroup: Regroup,
    patience: &'a Patience<'a>,
}

impl Group for Job<'_> {
    fn topology(&self) -> &Topology {
        &self.topology
    }

    fn all_gather(&self, mine: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        self.mesh.all_gather(mine, self.patience)
    }

    fn check(&self) -> Result<()> {
        self.mesh.check()?;
        self.patience.check(|| "the other ranks of this node".into())
    }

    fn fail(&self, cause: &Error) {
        self.mesh.fail(cause);
    }
}

/// How some of a job's ranks can form another job with no help from the rest, who may be dead.
#[derive(Clone, Debug)]
pub struct Regroup {
    rank: usize,
    size: usize,
    purpose: u64,
    doors: Doors,
}

#[derive(Clone, Debug)]
enum Doors {
    /// On one node nothing need stay open: each rank works out all doors from one card.
    Derived(Card),
    /// Ports cannot be worked out, so this rank's door stays, though it is attended only while a job forms.
    Kept(Arc<Door>, Arc<[Card]>),
}

impl Regroup {
    /// For ranks of one node that have each been given `card`.
    pub(crate) fn on_one_node(rank: usize, size: usize, card: Card) -> Self {
        Self { rank, size, purpose: 0, doors: Doors::Derived(card) }
    }

    /// Whether the ranks are on several machines, so that doors must be open to the network.
    pub fn spans_machines(&self) -> bool {
        matches!(self.doors, Doors::Kept(..))
    }

    /// Forms a job of all ranks but `excluded`, in their old order. Its messages know each by its old number.
    pub fn without<'a>(
        &self,
        excluded: &[usize],
        settings: &Settings,
        patience: &'a Patience<'a>,
    ) -> Result<Job<'a>> {
        check_place(self.rank, self.size)?;
        let mut staying = vec![true; self.size];
        for &rank in excluded {
            check_place(rank, self.size)?;
            ensure!(rank != self.rank, InvalidArgument, "rank {rank} is excluded, so it must not take part");
            staying[rank] = false;
        }
        let survivors: Vec<usize> = (0..self.size).filter(|&rank| staying[rank]).collect();
        self.among(&survivors, |rank| rank, 0, settings, patience)
    }

    /// Forms a job of `members`, in that order, whose messages know each by its `alias`. Jobs of the
    /// same members that may be forming at once need different tags.
    pub fn among<'a>(
        &self,
        members: &[usize],
        alias: impl Fn(usize) -> usize,
        tag: u64,
        settings: &Settings,
        patience: &'a Patience<'a>,
    ) -> Result<Job<'a>> {
        let rank = members.iter().position(|&member| member == self.rank);
        let rank = rank.ok_or_else(|| error!(InvalidArgument, "rank {} is not a member", self.rank))?;
        let purpose = digest((self.purpose, members, tag));
        let door = match &self.doors {
            Doors::Derived(card) => Arc::new(Door::local(card.derived(purpose, self.rank))?),
            Doors::Kept(door, _) => door.clone(),
        };
        let card_of = |rank: usize| match &self.doors {
            Doors::Derived(card) => Ok(card.derived(purpose, members[rank])),
            Doors::Kept(_, cards) => Ok(cards[members[rank]].clone()),
        };
        let aliases = Aliases::new(members.iter().copied().map(alias));
        let refusal = settings.refusal.clone();
        Applicant { door, purpose, aliases, refusal }.join(rank, members.len(), card_of, settings, patience)
    }
}
