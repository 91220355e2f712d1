//! `shrink`: the survivors of a communicator form a new job, or all learn why they cannot.
//!
//! Each survivor floods its list of excluded ranks over the control plane, and starts to connect to the others.
//! Equal lists are forwarded only once, so that costs no more than one broadcast. The attempt ends on every
//! survivor when a rank that some list omits turns out to be gone, or when two lists differ.
//!
//! A rank that dies during an attempt can make it succeed on some survivors and fail on the others. The first
//! will then shrink the new communicator, and the second the old one again. These calls must meet, so attempts
//! are counted, and ranks numbered, in the [`Lineage`] that both communicators share.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use allfold_bootstrap::{Deadline, Notice, check_place, decode, digest, encode, name_ranks, predecessors};
use allfold_core::sync::lock;
use allfold_core::{Error, ErrorKind, Result, ensure, error};
use serde::{Deserialize, Serialize};

use crate::{Engine, Runtime};

/// How long a survivor that has seen trouble waits for evidence of its cause.
const GRACE: Duration = Duration::from_millis(300);
/// How long the news may take that an earlier attempt has ended differently on another survivor.
const DIVISION_TIME: Duration = Duration::from_secs(1);
/// How often a survivor asks its overlay predecessors on other nodes whether they have left.
const QUERY_INTERVAL: Duration = Duration::from_millis(50);

/// A communicator and those that have been shrunk from it. Its *members* are the ranks of the first.
pub(crate) struct Lineage {
    id: u64,
    size: usize,
    history: Mutex<History>,
}

/// This rank's attempts so far.
#[derive(Default)]
struct History {
    attempts: u64,
    /// How many have failed in a way that every surviving member learns of.
    failed: u64,
    /// How many others there have been with each set of excluded members, who know nothing of them.
    by_excluded: BTreeMap<BTreeSet<usize>, u64>,
}

/// A communicator's place in its lineage.
pub(crate) struct Ancestry {
    lineage: Arc<Lineage>,
    /// By rank: the member that it is.
    members: Vec<usize>,
    /// The number of the attempt that made it, or 0 for the first of the lineage.
    made_by_attempt: u64,
}

/// What a survivor tells the others.
#[derive(Serialize, Deserialize)]
struct Step {
    /// The sender, and the members that it excludes.
    by: usize,
    excluded: BTreeSet<usize>,
    state: State,
}

#[derive(Serialize, Deserialize)]
enum State {
    Proposed,
    /// If the communicator was sound, the excluded members may be alive, and have not counted the attempt.
    Succeeded {
        was_sound: bool,
    },
    /// `absent` is the member that the cause names as gone.
    Failed {
        absent: Option<usize>,
        cause: Error,
    },
}

impl Step {
    fn has_shrunk_sound_communicator(&self) -> bool {
        matches!(self.state, State::Succeeded { was_sound: true })
    }
}

/// One call of `shrink` on one survivor.
struct Attempt<'a> {
    engine: &'a Engine,
    ancestry: &'a Ancestry,
    /// The ranks that stay, in order.
    survivors: Vec<usize>,
    own_member: usize,
    excluded: BTreeSet<usize>,
    /// How many attempts there have been before, as far as this rank knows.
    number: u64,
    /// When a step first showed that this one cannot succeed.
    trouble_since: OnceLock<Instant>,
    /// When a survivor was first seen to have dropped the communicator.
    departure_since: OnceLock<Instant>,
    last_query: Mutex<Instant>,
}

impl Engine {
    /// Forms a communicator of all ranks except `excluded`. Another thread can end the call by setting `cancel`.
    pub fn shrink(&self, excluded: &[usize], cancel: &AtomicBool) -> Result<Arc<Self>> {
        self.health().mark_reported();
        let (was_sound, attempt) = (self.health().failure().is_none(), Attempt::new(self, excluded)?);
        attempt.publish(State::Proposed);
        let formed =
            attempt.check_steps().and_then(|()| attempt.form(cancel)).map_err(|cause| attempt.explain(cause));

        let mut history = lock(&attempt.ancestry.lineage.history);
        history.attempts = attempt.number + 1;
        match &formed {
            Ok(engine) => {
                *history.by_excluded.entry(attempt.excluded.clone()).or_default() += 1;
                let members = attempt.survivors.iter().map(|&rank| attempt.ancestry.members[rank]).collect();
                engine.ancestry.get_or_init(|| Ancestry {
                    lineage: attempt.ancestry.lineage.clone(),
                    members,
                    made_by_attempt: attempt.number,
                });
                engine.topology().reset_user_ranks();
                attempt.publish(State::Succeeded { was_sound });
            }
            Err(cause) => {
                if was_sound && matches!(cause.kind(), ErrorKind::Timeout | ErrorKind::Aborted) {
                    *history.by_excluded.entry(attempt.excluded.clone()).or_default() += 1;
                } else {
                    history.failed += 1;
                }
                let rank = cause.rank().filter(|_| cause.kind() == ErrorKind::PeerLost);
                let absent = rank.and_then(|rank| attempt.ancestry.members.get(rank).copied());
                attempt.publish(State::Failed { absent, cause: cause.clone() });
            }
        }
        formed
    }
}

impl<'a> Attempt<'a> {
    fn new(engine: &'a Engine, excluded: &[usize]) -> Result<Self> {
        let (own, size) = (engine.topology().rank(), engine.topology().size());
        let mut is_staying = vec![true; size];
        for &rank in excluded {
            check_place(rank, size)?;
            ensure!(rank != own, InvalidArgument, "rank {rank} is excluded, so it must not take part");
            is_staying[rank] = false;
        }
        let ancestry = engine.ancestry.get_or_init(|| {
            let lineage = Lineage { id: engine.health().context_id(), size, history: Mutex::default() };
            Ancestry { lineage: Arc::new(lineage), members: (0..size).collect(), made_by_attempt: 0 }
        });
        let survivors: Vec<usize> = (0..size).filter(|&rank| is_staying[rank]).collect();
        let staying: BTreeSet<usize> = survivors.iter().map(|&rank| ancestry.members[rank]).collect();
        let mut attempt = Self {
            engine,
            ancestry,
            survivors,
            own_member: ancestry.members[own],
            excluded: (0..ancestry.lineage.size).filter(|member| !staying.contains(member)).collect(),
            number: lock(&ancestry.lineage.history).attempts,
            trouble_since: OnceLock::new(),
            departure_since: OnceLock::new(),
            last_query: Mutex::new(Instant::now()),
        };
        while attempt.steps(attempt.number).iter().any(Step::has_shrunk_sound_communicator) {
            attempt.number += 1;
        }
        Ok(attempt)
    }

    fn runtime(&self) -> &Runtime {
        self.engine.runtime()
    }

    /// The id of the new job. It counts only the earlier attempts that all survivors have taken part in.
    fn job_id(&self) -> u64 {
        let history = lock(&self.ancestry.lineage.history);
        let shared = history.by_excluded.iter().filter(|(excluded, _)| excluded.is_subset(&self.excluded));
        let earlier = history.failed + shared.map(|(_, count)| count).sum::<u64>();
        digest((self.ancestry.lineage.id, &self.excluded, earlier))
    }

    fn form(&self, cancel: &AtomicBool) -> Result<Arc<Engine>> {
        let settings = &self.runtime().settings;
        let (check_steps, check_departures) = (|| self.check_steps(), || self.check_departures());
        let deadline = Deadline::new(settings, Some(cancel))
            .abandon_if(&check_steps)
            .abandon_before_connected_if(&check_departures);
        let job_ranks: Vec<usize> =
            self.survivors.iter().map(|&rank| self.engine.health().job_ranks()[rank]).collect();
        self.check_departures()?;
        let job = self.runtime().address_book.form_job(
            &job_ranks,
            &self.survivors,
            self.job_id(),
            settings,
            &deadline,
        )?;
        Runtime::start(job, settings)
    }

    fn publish(&self, state: State) {
        let key = match &state {
            State::Proposed => digest(("proposed", &self.excluded)),
            State::Succeeded { .. } => digest(("succeeded", &self.excluded)),
            State::Failed { absent, .. } => {
                // A survivor that excludes this rank ignores its steps, so they must not stand for the others'.
                let is_disputed =
                    self.steps(self.number).iter().any(|step| step.excluded.contains(&self.own_member));
                digest(("failed", &self.excluded, absent, is_disputed.then_some(self.own_member)))
            }
        };
        let body = encode(&Step { by: self.own_member, excluded: self.excluded.clone(), state });
        self.runtime().control.publish(Notice::Agreement {
            id: digest((self.ancestry.lineage.id, self.number)),
            key,
            body,
        });
    }

    /// What has been said about the attempt with this number.
    fn steps(&self, number: u64) -> Vec<Step> {
        let (wanted, mut steps) = (digest((self.ancestry.lineage.id, number)), Vec::new());
        self.runtime().control.for_each_recent(|notice| match notice {
            Notice::Agreement { id, body, .. } if *id == wanted => steps.extend(decode::<Step>(body)),
            _ => {}
        });
        steps
    }

    /// The rank that `member` is in the communicator that is being shrunk.
    fn rank_of(&self, member: usize) -> Option<usize> {
        self.ancestry.members.binary_search(&member).ok()
    }

    fn gone(&self, rank: usize, what: &str) -> Error {
        self.engine.topology().peer_error(
            rank,
            ErrorKind::PeerLost,
            format_args!("{what}, but is not excluded"),
        )
    }

    /// Fails if a survivor's process has died, or if the steps of the others show that the attempt is over.
    fn check_steps(&self) -> Result<()> {
        let (health, lost) = (self.engine.health(), self.runtime().lost_ranks());
        for &rank in self.survivors.iter().filter(|_| !lost.is_empty()) {
            if let Some(what) = lost.get(&health.job_ranks()[rank]).filter(|_| !health.has_left(rank)) {
                return Err(self.gone(rank, what));
            }
        }
        let mut steps = self.steps(self.number);
        // The news may come late that this number was used by a call in which this rank had no part.
        let finished = steps.iter().filter(|step| step.has_shrunk_sound_communicator());
        let other_lists: Vec<_> =
            finished.map(|step| step.excluded.clone()).filter(|list| *list != self.excluded).collect();
        steps.retain(|step| !self.excluded.contains(&step.by) && !other_lists.contains(&step.excluded));
        // On a sound communicator, ranks that exclude this one are making a call that it has no part in.
        if health.failure().is_none() {
            steps.retain(|step| !step.excluded.contains(&self.own_member));
        }
        self.judge(&steps)
    }

    fn judge(&self, steps: &[Step]) -> Result<()> {
        let (mut listed_here, mut other_cause) = (None, None);
        for step in steps.iter().filter(|step| !step.excluded.contains(&self.own_member)) {
            let State::Failed { absent, cause } = &step.state else { continue };
            let rank = absent.and_then(|member| self.rank_of(member));
            let cause = rank.map_or(cause.clone(), |rank| cause.clone().with_rank(rank));
            match absent {
                Some(member) if !self.excluded.contains(member) => return Err(cause),
                Some(_) => listed_here = listed_here.or(Some(cause)),
                None => other_cause = other_cause.or(Some(cause)),
            }
        }
        let differing = steps.iter().find(|step| step.excluded != self.excluded);
        if listed_here.is_none() && other_cause.is_none() && differing.is_none() {
            return Ok(());
        }
        // If another list has a rank that this one lacks, the most useful error names that rank.
        let may_lack_one = steps.iter().any(|step| !step.excluded.is_subset(&self.excluded));
        let has_waited = self.trouble_since.get_or_init(Instant::now).elapsed() > GRACE;
        match (listed_here, other_cause, differing) {
            (Some(cause), ..) if has_waited || !may_lack_one => Err(cause),
            (None, Some(cause), _) => Err(cause),
            (None, None, Some(step)) if has_waited => Err(self.disagreement(step)),
            _ => Ok(()),
        }
    }

    /// For lists that differ in ranks of which none is known to be gone. It blames no rank.
    fn disagreement(&self, theirs: &Step) -> Error {
        let describe = |by: usize, excluded: &BTreeSet<usize>| {
            let ranks: Vec<usize> = excluded.iter().filter_map(|&member| self.rank_of(member)).collect();
            let names = if ranks.is_empty() { "no rank".into() } else { name_ranks(ranks) };
            format!("rank {} excludes {names}", self.rank_of(by).unwrap_or(by))
        };
        let (ours, theirs) =
            (describe(self.own_member, &self.excluded), describe(theirs.by, &theirs.excluded));
        error!(Mismatch, "ranks disagree on the list of a shrink: {ours}, but {theirs}")
    }

    /// Fails if a survivor has dropped the communicator. That means nothing once this rank is connected, since
    /// the other may have finished first.
    fn check_departures(&self) -> Result<()> {
        let (health, topology) = (self.engine.health(), self.engine.topology());
        let own = self.survivors.binary_search(&topology.rank()).expect("this rank survives");
        let neighbours: Vec<usize> =
            predecessors(own, self.survivors.len()).map(|index| self.survivors[index]).collect();
        let mut last_query = lock(&self.last_query);
        if last_query.elapsed() > QUERY_INTERVAL {
            *last_query = Instant::now();
            for &rank in &neighbours {
                health.query(rank);
            }
        }
        let local = topology.local_ranks().iter().filter(|rank| self.survivors.binary_search(rank).is_ok());
        // A connection that has merely broken shows nothing: its rank may have cancelled a transfer.
        let Some(&rank) = local.chain(&neighbours).find(|&&rank| health.has_left(rank)) else {
            return Ok(());
        };
        let may_be_divided = || {
            self.departure_since.get_or_init(Instant::now).elapsed() < DIVISION_TIME
                || (self.ancestry.made_by_attempt..self.number).any(|number| self.was_divided(number))
        };
        if self.number > 0 && may_be_divided() {
            return Ok(());
        }
        self.check_steps().and(Err(self.gone(rank, "has left")))
    }

    /// Whether an attempt has succeeded on only some survivors. They are then in different communicators of the
    /// lineage, so leaving one is no sign of absence.
    fn was_divided(&self, number: u64) -> bool {
        let steps = self.steps(number);
        let mut succeeded = steps.iter().filter(|step| matches!(step.state, State::Succeeded { .. }));
        succeeded.any(|success| {
            steps
                .iter()
                .any(|step| matches!(step.state, State::Failed { .. }) && step.excluded == success.excluded)
        })
    }

    /// Replaces an error of the connections by its cause. A survivor that gives up closes its connections, and
    /// must not be named for that.
    fn explain(&self, cause: Error) -> Error {
        let is_explained = self.check_steps().is_err_and(|known| known == cause)
            || self.check_departures().is_err_and(|known| known == cause);
        if is_explained || cause.kind() != ErrorKind::PeerLost {
            return cause;
        }
        let started = Instant::now();
        while started.elapsed() < GRACE {
            if let Err(known) = self.check_steps() {
                return known;
            }
            std::thread::sleep(GRACE / 100);
        }
        cause
    }
}
