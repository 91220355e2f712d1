//! Which call of the program's a collective is part of. Messages name that call, and count only such calls:
//! `call 3 (shmem_malloc)`, although it is the twentieth collective, and an all-reduce.

use std::cell::Cell;
use std::marker::PhantomData;

use allfold_transport::{CallName, RankState};

use crate::{Engine, Signature};

thread_local!(static CURRENT: Cell<Option<CallName>> = const { Cell::new(None) });

#[inline]
pub(crate) fn current() -> Option<CallName> {
    CURRENT.get()
}

/// The name in this thread's outermost [`ApiCallScope`].
pub fn current_api_call() -> Option<&'static str> {
    current().map(|call| call.name)
}

/// While it lives, the collectives that this thread starts are part of one call of the program's.
/// A scope inside another has no effect.
#[must_use = "the name holds until this is dropped"]
pub struct ApiCallScope {
    is_outermost: bool,
    _stays_on_its_thread: PhantomData<*const ()>,
}

impl ApiCallScope {
    /// For a collective call on `engine`. If it moves bytes, messages count them in elements of `element_size`.
    #[inline]
    pub fn counted(engine: &Engine, name: &'static str, element_size: usize) -> Self {
        Self::enter(|| CallName { name, number: engine.shm.own().count_api_call(), element_size })
    }

    /// For a call that makes its communicator, or that has none in the program's eyes.
    pub fn uncounted(name: &'static str) -> Self {
        Self::enter(|| CallName { name, number: 0, element_size: 1 })
    }

    /// For collectives that together carry out the program's call `number`. Messages describe them by their signatures.
    pub fn numbered(number: u64) -> Self {
        Self::enter(|| CallName { name: "", number, element_size: 1 })
    }

    #[inline]
    fn enter(call: impl FnOnce() -> CallName) -> Self {
        let is_outermost = CURRENT.get().is_none();
        if is_outermost {
            CURRENT.set(Some(call()));
        }
        Self { is_outermost, _stays_on_its_thread: PhantomData }
    }
}

impl Drop for ApiCallScope {
    #[inline]
    fn drop(&mut self) {
        if self.is_outermost {
            CURRENT.set(None);
        }
    }
}

/// `call 3 (what)`, or just `what` for a call that is not counted.
pub(crate) fn numbered(number: u64, what: impl std::fmt::Display) -> String {
    if number == 0 { what.to_string() } else { format!("call {number} ({what})") }
}

/// Operation `number` of the rank with this `rank_state`, in the program's terms.
pub(crate) fn describe_call(rank_state: &RankState, number: u64, signature: &Signature) -> String {
    if signature.operation.is_p2p() {
        return current_api_call().map_or_else(|| format!("a {signature}"), str::to_owned);
    }
    match rank_state.api_call(number) {
        Some(call) if call.name.is_empty() => numbered(call.number, signature),
        Some(call) => numbered(call.number, call.name),
        None => format!("a {signature}"),
    }
}
