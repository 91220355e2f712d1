//! Records each GPU collective in the histories of the proxy thread's communicators. That sends nothing.
//!
//! The tag of every later message then has a digest of the call's signature, so no rank accepts the data of another
//! call. And a rank whose wait stalls finds a disagreement by comparing histories, as in the host's collectives.

use std::cell::Cell;

use allfold_coll::Communicator;
use allfold_coll::raw::{self, ApiCallScope, RecordedCall};

use crate::call::Signature;
use crate::hierarchical::Resources;

pub(crate) struct CallLog<'a> {
    /// The communicator of the proxy's own collectives.
    comm: &'a Communicator,
    /// Those of hierarchical collectives. They have no other calls, so their histories are alike.
    lanes: Vec<&'a Communicator>,
    calls: Cell<u64>,
}

impl<'a> CallLog<'a> {
    pub(super) fn new(comm: &'a Communicator, hierarchy: Option<&'a Resources>) -> Self {
        Self {
            comm,
            lanes: hierarchy.into_iter().flat_map(Resources::communicators).collect(),
            calls: Cell::new(0),
        }
    }

    /// Records a call that the proxy runs as a single collective, with the same signature. Returns what the lanes'
    /// messages would be part of, if there are lanes.
    pub(crate) fn record_in_lanes(&self, signature: Signature) -> Option<RecordedCall> {
        self.calls.set(self.calls.get() + 1);
        let (_scope, mut recorded) = (self.latest_call(), None);
        for lane in &self.lanes {
            recorded = Some(raw::engine(lane).record_call(&signature.into()));
        }
        recorded
    }

    /// The same for any other call. The proxy must have no collective pending.
    pub(crate) fn record_everywhere(&self, signature: Signature) -> Option<RecordedCall> {
        let recorded = self.record_in_lanes(signature);
        let _scope = self.latest_call();
        raw::engine(self.comm).record_call(&signature.into());
        recorded
    }

    /// How many calls have been recorded.
    pub(super) fn calls_begun(&self) -> u64 {
        self.calls.get()
    }

    /// Makes error messages give the latest call's number for the collectives that start meanwhile.
    pub(crate) fn latest_call(&self) -> ApiCallScope {
        ApiCallScope::numbered(self.calls.get())
    }
}
