//! A caller's communicator, and those that allfold has made to carry out calls on it.
//!
//! Ranks that are in the same call may be waiting in different ones. All know a rank by the same alias.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use allfold_base::Error;
use allfold_fabric::Node;

/// Those that this rank is a member of.
#[derive(Clone)]
pub(crate) struct Family {
    /// The caller's communicator.
    root: Weak<Node>,
    nodes: Arc<Mutex<Vec<Weak<Node>>>>,
}

impl Family {
    pub(crate) fn new(root: &Arc<Node>) -> Self {
        let root = Arc::downgrade(root);
        Self { nodes: Arc::new(Mutex::new(vec![root.clone()])), root }
    }

    pub(crate) fn add(&self, node: &Arc<Node>) {
        let mut nodes = self.nodes.lock().unwrap_or_else(PoisonError::into_inner);
        nodes.retain(|node| node.strong_count() > 0);
        nodes.push(Arc::downgrade(node));
    }

    fn members(&self) -> Vec<Arc<Node>> {
        self.nodes.lock().unwrap_or_else(PoisonError::into_inner).iter().filter_map(Weak::upgrade).collect()
    }

    /// Shows in all of them whom this rank holds responsible for a long wait.
    pub(crate) fn blame(&self, alias: Option<usize>) {
        self.members().iter().for_each(|node| node.own().blame(alias));
    }

    /// Shows in all of them that this rank finalises with call `number` of the caller's communicator.
    pub(crate) fn set_final_call(&self, number: u64) {
        self.members().iter().for_each(|node| node.own().set_final_call(number));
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
