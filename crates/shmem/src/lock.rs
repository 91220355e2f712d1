//! A first-come lock in a symmetric 64-bit word, after Mellor-Crummey and Scott: ranks queue, and
//! each waits on its own memory.
//!
//! The word's first half, on one rank, is the last in the queue. Its second half is each rank's own
//! place in the queue. Ranks are stored plus one, so that zero is nobody.

use allfold_base::{Result, ensure};
use allfold_engine::{Atomic, Awaited, Until, Update};

use crate::Space;

/// A thread of this rank is in the queue.
const QUEUED: u32 = 1 << 31;
/// The rank ahead has left the lock to this one.
const GRANTED: u32 = 1 << 30;
/// The rank behind.
const NEXT: u32 = GRANTED - 1;

struct Lock<'s> {
    space: &'s Space<'s>,
    call: &'s str,
    word: *mut u8,
    /// The rank that has the queue's end.
    home: usize,
    own: usize,
}

impl Lock<'_> {
    fn apply(&self, half: usize, rank: usize, update: Update, [operand, expected]: [u32; 2]) -> Result<u32> {
        let (atomic, mut old) =
            (Atomic { update, wide: false, operand: operand.into(), expected: expected.into() }, 0u32);
        let (word, answer) = (self.word.wrapping_add(4 * half), Some((&raw mut old).cast()));
        // SAFETY: the answer has come when this returns, and a lock is used only through these calls.
        unsafe { self.space.atomic(self.call, word, atomic, answer, rank, Until::Released) }.map(|()| old)
    }

    fn tail(&self, update: Update, operands: [u32; 2]) -> Result<u32> {
        self.apply(0, self.home, update, operands)
    }

    fn place(&self, rank: usize, update: Update, operand: u32) -> Result<u32> {
        self.apply(1, rank, update, [operand, 0])
    }

    fn ticket(&self) -> u32 {
        self.own as u32 + 1
    }

    fn claim_place(&self) -> Result<bool> {
        Ok(self.place(self.own, Update::CompareSwap, QUEUED)? == 0)
    }

    /// Waits until this rank's place has any of `bits`, and returns them.
    fn await_bits(&self, bits: u32, awaited: Awaited) -> Result<u32> {
        let look = || self.place(self.own, Update::Load, 0).map(|place| place & bits);
        self.space.engine.wait_until(self.call, awaited, || look() != Ok(0))?;
        look()
    }
}

impl Space<'_> {
    fn lock_at<'s>(&'s self, call: &'s str, word: *mut u8) -> Result<Lock<'s>> {
        self.check(word, 8)?;
        let offset = self.find(word, 8).map_or(0, |(_, offset)| offset);
        Ok(Lock { space: self, call, word, home: offset / 8 % self.world.size(), own: self.world.rank() })
    }

    /// Waits for the lock in `word`.
    ///
    /// # Safety
    /// The word began as zero on every rank, and is used only as a lock.
    pub unsafe fn lock(&self, call: &str, word: *mut u8) -> Result<()> {
        let lock = self.lock_at(call, word)?;
        let mut claimed = Ok(false);
        self.engine.wait_until(call, Awaited::OtherThread, || {
            claimed = lock.claim_place();
            claimed != Ok(false)
        })?;
        claimed?;
        if let Some(ahead) = lock.tail(Update::Swap, [lock.ticket(), 0])?.checked_sub(1) {
            lock.place(ahead as usize, Update::Or, lock.ticket())?;
            lock.await_bits(GRANTED, Awaited::Rank(ahead as usize))?;
        }
        Ok(())
    }

    /// Takes the lock if it is free, and says whether it did.
    ///
    /// # Safety
    /// As for [`lock`](Self::lock).
    pub unsafe fn try_lock(&self, call: &str, word: *mut u8) -> Result<bool> {
        let lock = self.lock_at(call, word)?;
        if lock.claim_place()? {
            if lock.tail(Update::CompareSwap, [lock.ticket(), 0])? == 0 {
                return Ok(true);
            }
            lock.place(lock.own, Update::Swap, 0)?;
        }
        self.engine.give_way().map(|()| false)
    }

    /// Completes this rank's accesses, and passes the lock on.
    ///
    /// # Safety
    /// As for [`lock`](Self::lock).
    pub unsafe fn unlock(&self, call: &str, word: *mut u8) -> Result<()> {
        let lock = self.lock_at(call, word)?;
        let place = lock.place(lock.own, Update::Load, 0)?;
        ensure!(place & QUEUED != 0, InvalidUsage, "this PE does not hold the lock at {word:p}");
        self.quiet(call)?;
        if place & NEXT != 0 || lock.tail(Update::CompareSwap, [0, lock.ticket()])? != lock.ticket() {
            let next = lock.await_bits(NEXT, Awaited::AnyRank)? - 1;
            lock.place(next as usize, Update::Or, GRANTED)?;
        }
        lock.place(lock.own, Update::Swap, 0).map(drop)
    }
}
