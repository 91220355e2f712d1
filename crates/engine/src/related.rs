//! A user's communicator, together with the internal ones that allfold has made to carry out calls on it.
//!
//! Ranks that are in the same user call may be waiting in different internal communicators. So a stall is
//! published in all of them, and all name ranks by their user rank.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use allfold_core::Error;
use allfold_transport::ShmSegment;

/// The related communicators that this rank is a member of.
#[derive(Clone)]
pub(crate) struct RelatedComms {
    /// The caller's communicator.
    root: Weak<ShmSegment>,
    nodes: Arc<Mutex<Vec<Weak<ShmSegment>>>>,
}

impl RelatedComms {
    pub(crate) fn new(root: &Arc<ShmSegment>) -> Self {
        let root = Arc::downgrade(root);
        Self { nodes: Arc::new(Mutex::new(vec![root.clone()])), root }
    }

    pub(crate) fn add(&self, node: &Arc<ShmSegment>) {
        let mut nodes = self.nodes.lock().unwrap_or_else(PoisonError::into_inner);
        nodes.retain(|node| node.strong_count() > 0);
        nodes.push(Arc::downgrade(node));
    }

    fn members(&self) -> Vec<Arc<ShmSegment>> {
        self.nodes.lock().unwrap_or_else(PoisonError::into_inner).iter().filter_map(Weak::upgrade).collect()
    }

    /// Publishes in all of them which rank this one is blocked on.
    pub(crate) fn set_blocked_on(&self, user_rank: Option<usize>) {
        for node in self.members().iter() {
            node.own().set_blocked_on(user_rank);
        }
    }

    /// Shows in all of them that this rank finalises with call `number` of the caller's communicator.
    pub(crate) fn set_final_call(&self, number: u64) {
        for node in self.members().iter() {
            node.own().set_final_call(number);
        }
    }

    /// How many collectives this rank has begun in the caller's communicator, if that still exists.
    pub(crate) fn calls_in_root(&self) -> Option<u64> {
        Some(self.root.upgrade()?.own().calls())
    }

    /// The first cause of one that has failed.
    pub(crate) fn failure(&self) -> Option<Error> {
        self.members().iter().find_map(|node| node.failure())
    }
}
