//! Teams, by their handles. `layout.hpp` says what a handle holds.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};

use allfold_coll::Communicator;
use allfold_coll::raw::{self, ApiCallScope};
use allfold_core::sync::lock;
use allfold_core::{Error, ReduceOp, Result, error};
use allfold_gpu_shmem::{MOST_TEAMS, TeamFields, team_handle};
use allfold_shmem::{Members, Team};

use crate::call_name;

pub(crate) const WORLD: u64 = 1;
const SHARED: u64 = 2;

/// The outcome of a split in a job that has not failed.
pub(crate) enum Split {
    /// The handle of the new team.
    Member(u64),
    NotAMember,
    /// No team was made, and the program may go on.
    Refused(Error),
}

pub(crate) struct Teams {
    world: Communicator,
    sync_areas: usize,
    all: Mutex<HashMap<u64, Arc<Team>>>,
}

impl Teams {
    pub(crate) fn new(world: &Communicator, sync_areas: usize) -> Self {
        let all = [(WORLD, Team::world(world)), (SHARED, Team::shared(world))];
        Self {
            world: world.clone(),
            sync_areas,
            all: Mutex::new(all.map(|(handle, team)| (handle, Arc::new(team))).into()),
        }
    }

    fn all(&self) -> MutexGuard<'_, HashMap<u64, Arc<Team>>> {
        lock(&self.all)
    }

    pub(crate) fn get(&self, handle: u64) -> Result<Arc<Team>> {
        let (mut all, TeamFields { sync_area, start, stride, size }) = (self.all(), TeamFields::of(handle));
        // An active set has no sync area, and is created when it is first named.
        if sync_area == MOST_TEAMS
            && let Some(members) = Members::all(self.world.size()).subset(start, stride, size)
            && members.index(self.world.rank()).is_some()
        {
            all.entry(handle).or_insert_with(|| Arc::new(Team::of(&self.world, members)));
        }
        let rank = self.world.rank();
        all.get(&handle)
            .cloned()
            .ok_or_else(|| error!(InvalidArgument, "PE {rank} names a team that it is not in"))
    }

    /// Runs `body` on a team's communicator, under the name of the program's call. If it moves bytes,
    /// messages count them in elements of `element_size`.
    pub(crate) fn collective<T>(
        &self,
        handle: u64,
        element_size: usize,
        body: impl FnOnce(&Communicator) -> Result<T>,
    ) -> Result<T> {
        let team = self.get(handle)?;
        let _call = name_call_on(&team, element_size)?;
        body(team.communicator()?)
    }

    /// Splits a team. `clear` zeroes the sync area that the members agree on. An `Err` is a failure of the
    /// job.
    pub(crate) fn split(
        &self,
        parent: u64,
        arguments: [i64; 3],
        clear: impl FnOnce(usize) -> Result<()>,
    ) -> Result<Split> {
        let parent = match self.get(parent) {
            Ok(parent) => parent,
            Err(cause) => return Ok(Split::Refused(cause)),
        };
        let _call = name_call_on(&parent, 1)?;
        let [start, stride, size] = arguments;
        let members = parent.members().subset(start, stride, size).filter(|_| stride > 0 || size == 1);
        let team = parent.split(arguments, members)?;
        let Some(members) = members else {
            let pes = parent.members().size();
            return Ok(Split::Refused(error!(
                InvalidArgument,
                "a team of {pes} has no {size} PEs from {start} upwards in steps of {stride}"
            )));
        };
        let mut taken = vec![0u8; self.sync_areas];
        if team.is_some() {
            for &handle in self.all().keys() {
                if let Some(is_taken) = taken.get_mut(TeamFields::of(handle).sync_area) {
                    *is_taken = 1;
                }
            }
        }
        parent.communicator()?.all_reduce_in_place(&mut taken, ReduceOp::Or)?;
        let Some(sync_area) = taken.iter().position(|&taken| taken == 0) else {
            return Ok(Split::Refused(error!(
                OutOfMemory,
                "there are {} teams already: raise ROCSHMEM_MAX_NUM_TEAMS",
                self.sync_areas - 2
            )));
        };
        let Some(team) = team else { return Ok(Split::NotAMember) };
        clear(sync_area)?;
        team.communicator()?.barrier()?;
        self.all().insert(team_handle(sync_area, members), Arc::new(team));
        Ok(Split::Member(team_handle(sync_area, members)))
    }

    pub(crate) fn destroy(&self, handle: u64) -> Result<()> {
        if handle > SHARED {
            // Nobody may clear the sync area while a member is still using it.
            self.collective(handle, 1, Communicator::barrier)?;
            self.all().remove(&handle);
        }
        Ok(())
    }
}

/// Makes the collectives that follow part of the program's current call on `team`.
fn name_call_on(team: &Team, element_size: usize) -> Result<ApiCallScope> {
    let communicator = {
        // A team's first call makes its communicator.
        let _call = ApiCallScope::uncounted(call_name::current());
        team.communicator()?
    };
    Ok(ApiCallScope::counted(raw::engine(communicator), call_name::current(), element_size))
}
