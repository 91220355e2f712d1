//! A user's communicator, together with the internal ones that allfold has made to carry out calls on it.
//!
//! Ranks that are in the same user call may be waiting in different internal communicators. So a stall is
//! published in all of them, and all name ranks by their user rank.

use std::sync::{Arc, Weak};

use allfold_core::Error;
use allfold_core::sync::WeakList;
use allfold_transport::ShmContext;

use crate::Health;

/// The related communicators that this rank is a member of.
#[derive(Clone)]
pub(crate) struct RelatedComms {
    /// The caller's communicator.
    root: Weak<ShmContext>,
    root_health: Weak<Health>,
    members: Arc<WeakList<ShmContext>>,
}

impl RelatedComms {
    pub(crate) fn new(root: &Arc<ShmContext>, root_health: &Arc<Health>) -> Self {
        let related = Self {
            root: Arc::downgrade(root),
            root_health: Arc::downgrade(root_health),
            members: Arc::default(),
        };
        related.members.add(root);
        related
    }

    /// Adds an internal communicator, which from then on fails when the caller's does.
    pub(crate) fn add(&self, shm: &Arc<ShmContext>, health: &Arc<Health>) {
        self.members.add(shm);
        if let Some(root) = self.root_health.upgrade() {
            root.add_dependant(health);
        }
    }

    /// Publishes in all of them which rank this one is blocked on.
    pub(crate) fn set_blocked_on(&self, user_rank: Option<usize>) {
        for shm in self.members.live() {
            shm.own().set_blocked_on(user_rank);
        }
    }

    /// Shows in all of them that this rank finalises with call `number` of the caller's communicator.
    pub(crate) fn set_final_call(&self, number: u64) {
        for shm in self.members.live() {
            shm.own().set_final_call(number);
        }
    }

    /// How many collectives this rank has begun in the caller's communicator, if that still exists.
    pub(crate) fn calls_in_root(&self) -> Option<u64> {
        Some(self.root.upgrade()?.own().calls())
    }

    /// The first cause of one that has failed.
    pub(crate) fn failure(&self) -> Option<Error> {
        self.members.live().iter().find_map(|shm| shm.failure())
    }
}
