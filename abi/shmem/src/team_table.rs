//! The teams that this PE is in.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};

use allfold_coll::Communicator;
use allfold_core::sync::lock;
use allfold_shmem::{Members, Team};

/// `shmem_team_config_t`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(crate) struct Config {
    contexts: i32,
}

/// A team that the program has made.
pub(crate) struct Split {
    pub team: Team,
    pub config: Config,
}

pub(crate) struct Teams {
    pub world: Team,
    pub shared: Team,
    splits: Mutex<HashMap<usize, Box<Split>>>,
    active_sets: Mutex<HashMap<Members, Arc<Team>>>,
}

impl Teams {
    pub(crate) fn new(world: &Communicator) -> Self {
        Self {
            world: Team::world(world),
            shared: Team::shared(world),
            splits: Mutex::default(),
            active_sets: Mutex::default(),
        }
    }

    /// By address.
    pub(crate) fn splits(&self) -> MutexGuard<'_, HashMap<usize, Box<Split>>> {
        lock(&self.splits)
    }

    /// Keeps `split` until it is removed from [`splits`](Self::splits), and gives its address.
    pub(crate) fn keep(&self, split: Split) -> *const Split {
        let split = Box::new(split);
        &raw const **self.splits().entry((&raw const *split).addr()).or_insert(split)
    }

    /// The team of an active set, which is made when it is first named.
    pub(crate) fn active_set(&self, world: &Communicator, members: Members) -> Arc<Team> {
        let mut sets = lock(&self.active_sets);
        sets.entry(members).or_insert_with(|| Arc::new(Team::of(world, members))).clone()
    }
}
