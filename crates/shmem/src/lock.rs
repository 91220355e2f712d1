//! The distributed lock: an MCS queue lock (Mellor-Crummey and Scott) in a symmetric 64-bit word. Each rank
//! spins only on its own memory.
//!
//! The first half of the word, on the lock's home rank, is the tail of the queue. The second half, on every
//! rank, is that rank's queue node. Ranks are stored plus one, so that zero means none.

use allfold_core::{Result, ensure};
use allfold_engine::{AmoOp, Atomic, Awaited, Completion};

use crate::SymmetricMemory;

/// A thread of this rank is in the queue.
const QUEUED: u32 = 1 << 31;
/// The predecessor has passed the lock to this rank.
const GRANTED: u32 = 1 << 30;
/// The bits that hold the successor.
const NEXT: u32 = GRANTED - 1;

struct Lock<'s> {
    memory: &'s SymmetricMemory,
    call: &'s str,
    word: *mut u8,
    /// The rank that holds the tail.
    home: usize,
    own: usize,
}

impl Lock<'_> {
    fn apply(&self, half: usize, rank: usize, update: AmoOp, [operand, expected]: [u32; 2]) -> Result<u32> {
        let (atomic, mut old) =
            (Atomic { update, wide: false, operand: operand.into(), expected: expected.into() }, 0u32);
        let (word, answer) = (self.word.wrapping_add(4 * half), Some((&raw mut old).cast()));
        // SAFETY: local completion means that `old` is written before this returns, and a lock is accessed
        // only through these atomics.
        unsafe { self.memory.atomic(self.call, word, atomic, answer, rank, Completion::Local) }.map(|()| old)
    }

    fn tail(&self, update: AmoOp, operands: [u32; 2]) -> Result<u32> {
        self.apply(0, self.home, update, operands)
    }

    fn queue_node(&self, rank: usize, update: AmoOp, operand: u32) -> Result<u32> {
        self.apply(1, rank, update, [operand, 0])
    }

    fn rank_plus_one(&self) -> u32 {
        self.own as u32 + 1
    }

    fn claim_node(&self) -> Result<bool> {
        Ok(self.queue_node(self.own, AmoOp::CompareSwap, QUEUED)? == 0)
    }

    /// Waits until this rank's queue node has any of `bits`, and returns those.
    fn await_bits(&self, bits: u32, awaited: Awaited) -> Result<u32> {
        let probe = || self.queue_node(self.own, AmoOp::Load, 0).map(|place| place & bits);
        self.memory.engine.wait_until(self.call, awaited, || probe() != Ok(0))?;
        probe()
    }
}

impl SymmetricMemory {
    fn lock_at<'s>(&'s self, call: &'s str, word: *mut u8) -> Result<Lock<'s>> {
        self.check(word, 8)?;
        let offset = self.find(word, 8).map_or(0, |(_, offset)| offset);
        Ok(Lock { memory: self, call, word, home: offset / 8 % self.world.size(), own: self.world.rank() })
    }

    /// Waits for the lock in `word`.
    ///
    /// # Safety
    /// The word began as zero on every rank, and is used only as a lock.
    pub unsafe fn lock(&self, call: &str, word: *mut u8) -> Result<()> {
        let lock = self.lock_at(call, word)?;
        let mut claimed = Ok(false);
        self.engine.wait_until(call, Awaited::OtherThread, || {
            claimed = lock.claim_node();
            claimed != Ok(false)
        })?;
        claimed?;
        if let Some(ahead) = lock.tail(AmoOp::Swap, [lock.rank_plus_one(), 0])?.checked_sub(1) {
            lock.queue_node(ahead as usize, AmoOp::Or, lock.rank_plus_one())?;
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
        if lock.claim_node()? {
            if lock.tail(AmoOp::CompareSwap, [lock.rank_plus_one(), 0])? == 0 {
                return Ok(true);
            }
            lock.queue_node(lock.own, AmoOp::Swap, 0)?;
        }
        self.engine.progress_or_yield().map(|()| false)
    }

    /// Completes this rank's accesses, and passes the lock on.
    ///
    /// # Safety
    /// As for [`lock`](Self::lock).
    pub unsafe fn unlock(&self, call: &str, word: *mut u8) -> Result<()> {
        let lock = self.lock_at(call, word)?;
        let place = lock.queue_node(lock.own, AmoOp::Load, 0)?;
        ensure!(place & QUEUED != 0, InvalidUsage, "this PE does not hold the lock at {word:p}");
        self.quiet(call)?;
        if place & NEXT != 0
            || lock.tail(AmoOp::CompareSwap, [0, lock.rank_plus_one()])? != lock.rank_plus_one()
        {
            let next = lock.await_bits(NEXT, Awaited::AnyRank)? - 1;
            lock.queue_node(next as usize, AmoOp::Or, GRANTED)?;
        }
        lock.queue_node(lock.own, AmoOp::Swap, 0).map(drop)
    }
}
