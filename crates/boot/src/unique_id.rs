//! The unique id: the card of a door at which its maker introduces the ranks to each other.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use allfold_base::{Error, Result, Settings, ensure, error, reword};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};

use crate::card::Card;
use crate::dial::dial;
use crate::door::{Door, Hello};
use crate::helper::spawn_without_signals;
use crate::job::check_place;
use crate::link::Link;
use crate::mesh::callees;
use crate::patience::{SLICE, doze};
use crate::{Applicant, Job, Patience, interfaces, name_ranks};

const MAKER: &str = "the unique id's maker";
/// How often the maker tells those who wait who is missing.
const ROLL_CALL: Duration = Duration::from_millis(250);

/// 128 bytes that let ranks form one communicator. One rank makes it, and passes it to the others
/// by any means.
///
/// It holds a secret: whoever has it can join. It serves once.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UniqueId(Card);

#[derive(Serialize, Deserialize)]
enum Reply {
    Missing(String),
    /// The cards of the ranks that the receiver is to call.
    Cards(Vec<(usize, Card)>),
    Refused(Error),
}

impl UniqueId {
    /// Makes an id. This process listens for ranks until the communicator has formed or failed to.
    pub fn new() -> Result<Self> {
        let door = Door::public(&interfaces::usable(&Settings::from_env()?)?)?;
        let id = Self(Card::from_bytes(&door.card.to_bytes())?);
        spawn_without_signals("allfold-id", move || Maker::default().run(door))?;
        Ok(id)
    }

    /// The id as it travels.
    pub fn to_bytes(&self) -> [u8; 128] {
        self.0.to_bytes()
    }

    /// The inverse of [`Self::to_bytes`].
    pub fn from_bytes(bytes: &[u8; 128]) -> Result<Self> {
        Card::from_bytes(bytes).map(Self)
    }
}

impl<'a> Job<'a> {
    /// Joins the ranks that hold `id`.
    pub fn from_id(
        id: &UniqueId,
        rank: usize,
        size: usize,
        settings: &Settings,
        patience: &'a Patience<'a>,
    ) -> Result<Self> {
        check_place(rank, size)?;
        let applicant = Applicant::new(settings, true).and_then(|applicant| match applicant.refusal {
            Some(cause) => Err(cause),
            None => Ok(applicant),
        });
        let hello = Hello { rank, size, purpose: 0 };
        let link = dial(&id.0, hello, MAKER, &|| patience.check(|| MAKER.into())).map_err(|cause| {
            reword(&cause, format!("{cause} (an id serves one communicator, while its maker runs)"))
        });
        let (applicant, mut link) = match (applicant, link) {
            (Ok(applicant), link) => (applicant, link?),
            (Err(cause), Ok(link)) => return Err(refuse(link, cause)),
            (Err(cause), Err(_)) => return Err(cause),
        };
        link.send(&Ok::<_, Error>(applicant.card()));
        let mut missing = "the other ranks".to_owned();
        let cards = loop {
            match link.receive() {
                Some(Reply::Cards(cards)) => break BTreeMap::from_iter(cards),
                Some(Reply::Refused(cause)) => return Err(cause),
                Some(Reply::Missing(ranks)) => missing = ranks,
                None => {
                    ensure!(
                        link.fate().is_none(),
                        PeerLost,
                        "{MAKER} ended or refused rank {rank} before all had joined"
                    );
                    if let Err(cause) = patience.check(|| missing.clone()) {
                        link.send(&Err::<Card, _>(&cause));
                        return Err(cause);
                    }
                    doze(link.interest().as_mut_slice(), SLICE)?;
                }
            }
        };
        drop(link);
        let card_of = |other| {
            cards.get(&other).cloned().ok_or_else(|| error!(Internal, "{MAKER} left out rank {other}"))
        };
        applicant.join(rank, size, card_of, settings, patience)
    }
}

/// Tells the maker why this rank cannot join, and waits briefly until it has told the ranks that are
/// there: it may be a thread of this process, which is likely to exit.
fn refuse(mut link: Link, cause: Error) -> Error {
    link.send(&Err::<Card, _>(&cause));
    let sent = Instant::now();
    while sent.elapsed() < 4 * ROLL_CALL && link.fate().is_none() {
        match link.receive() {
            Some(Reply::Refused(_)) => break,
            Some(_) => {}
            None => _ = doze(link.interest().as_mut_slice(), SLICE),
        }
    }
    cause
}

struct Guest {
    hello: Hello,
    link: Link,
    card: Option<Card>,
}

#[derive(Default)]
struct Maker {
    guests: BTreeMap<usize, Guest>,
    /// Callers that claimed a rank that was taken.
    doubles: Vec<Link>,
    last_roll_call: Option<Instant>,
}

impl Maker {
    fn run(mut self, door: Door) {
        let cause = loop {
            match door.admit(0).and_then(|callers| self.hear(callers)) {
                Ok(false) => {}
                Ok(true) => {
                    drop(door);
                    return self.introduce();
                }
                Err(cause) => break cause,
            }
        };
        // Ranks that are only a little later get the cause too, rather than a closed door.
        let size = self.guests.values().next().map_or(usize::MAX, |guest| guest.hello.size);
        let mut links: Vec<Link> =
            self.guests.into_values().map(|guest| guest.link).chain(self.doubles).collect();
        let (refusal, failed) = (Reply::Refused(cause), Instant::now());
        links.iter_mut().for_each(|link| link.send(&refusal));
        while links.len() < size && failed.elapsed() < Duration::from_secs(10) {
            for (_, mut link) in door.admit(0).unwrap_or_default() {
                link.send(&refusal);
                links.push(link);
            }
        }
    }

    /// Takes in `callers`, and returns whether every rank has given its card.
    fn hear(&mut self, callers: Vec<(Hello, Link)>) -> Result<bool> {
        let mut verdict = Ok(());
        for (hello, link) in callers {
            verdict = verdict.and(self.seat(hello, link));
        }
        verdict?;
        let Some(size) = self.guests.values().next().map(|guest| guest.hello.size) else { return Ok(false) };
        let roll_call = self.last_roll_call.is_none_or(|at| at.elapsed() > ROLL_CALL);
        if roll_call || self.guests.len() == size {
            self.read_cards()?;
        }
        if self.guests.len() == size {
            let mut pending: Vec<_> = self
                .guests
                .values()
                .filter(|guest| guest.card.is_none())
                .filter_map(|guest| guest.link.interest())
                .collect();
            if !pending.is_empty() {
                doze(&mut pending, SLICE)?;
                self.read_cards()?;
            }
            return Ok(self.guests.values().all(|guest| guest.card.is_some()));
        }
        if roll_call {
            self.last_roll_call = Some(Instant::now());
            let missing =
                Reply::Missing(name_ranks((0..size).filter(|rank| !self.guests.contains_key(rank))));
            for guest in self.guests.values_mut() {
                if guest.link.flush() {
                    guest.link.send(&missing);
                }
            }
        }
        Ok(false)
    }

    fn seat(&mut self, hello: Hello, link: Link) -> Result<()> {
        let Hello { rank, size, .. } = hello;
        let first = self.guests.values().next().map_or(hello, |guest| guest.hello);
        if self.guests.is_empty() {
            make_room_for(size);
        } else if self.guests.contains_key(&rank) {
            self.doubles.push(link);
            return Err(error!(InvalidArgument, "two callers both joined as rank {rank}").with_rank(rank));
        }
        self.guests.insert(rank, Guest { hello, link, card: None });
        ensure!(
            size == first.size,
            Mismatch,
            "rank {rank} counts {size} ranks, but rank {} counts {}",
            first.rank,
            first.size
        );
        check_place(rank, size)
    }

    fn read_cards(&mut self) -> Result<()> {
        for (&rank, guest) in &mut self.guests {
            let blame = |cause: Error| reword(&cause, format!("rank {rank}: {cause}")).with_rank(rank);
            while let Some(card) = guest.link.receive::<Result<Card>>() {
                guest.card = Some(card.map_err(blame)?);
            }
            if let Some(fate) = guest.link.fate() {
                return Err(error!(PeerLost, "rank {rank} {fate} during start-up").with_rank(rank));
            }
        }
        Ok(())
    }

    fn introduce(self) {
        let (mut links, cards): (Vec<Link>, Vec<Card>) =
            self.guests.into_values().filter_map(|guest| Some((guest.link, guest.card?))).unzip();
        for (rank, link) in links.iter_mut().enumerate() {
            link.send(&Reply::Cards(
                callees(rank, cards.len()).map(|other| (other, cards[other].clone())).collect(),
            ));
        }
    }
}

/// The maker holds a socket for each rank, which can be more than the soft limit on open files.
fn make_room_for(ranks: usize) {
    let limit = getrlimit(Resource::Nofile);
    if limit.current.is_some_and(|current| current < 2 * ranks as u64) {
        let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    }
}
