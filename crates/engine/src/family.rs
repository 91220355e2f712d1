//! A caller's communicator, and those that allfold has made to carry out calls on it.
//!
//! Ranks that are in the same call may be waiting in different ones. All know a rank by the same alias.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use allfold_base::Error;
use allfold_fabric::Node;

/// Those that this rank is a member of.
#[derive(Clone, Default)]
pub(crate) struct Family(Arc<Mutex<Vec<Weak<Node>>>>);

impl Family {
    pub(crate) fn add(&self, node: &Arc<Node>) {
        let mut nodes = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        nodes.retain(|node| node.strong_count() > 0);
        nodes.push(Arc::downgrade(node));
    }

    fn members(&self) -> Vec<Arc<Node>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).iter().filter_map(Weak::upgrade).collect()
    }

    /// Shows in all of them whom this rank holds responsible for a long wait.
    pub(crate) fn blame(&self, alias: Option<usize>) {
        self.members().iter().for_each(|node| node.own().blame(alias));
    }

    /// The first cause of one that has failed.
    pub(crate) fn failure(&self) -> Option<Error> {
        self.members().iter().find_map(|node| node.failure())
    }
}
