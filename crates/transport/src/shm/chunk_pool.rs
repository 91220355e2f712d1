//! A rank's pool of shared-memory chunks, which carry messages that do not fit a ring's cell. The free list
//! is private to the rank.
//!
//! Before a core can write a chunk that another core has read, it must invalidate every line in that core's
//! cache. That costs more than both copies together. So the ownership of a chunk with a single reader passes
//! to that reader, which has it in cache for its own next message. A rank that has lost half of its chunks
//! that way keeps the rest.

/// A chunk that has been taken for a message. Chunk numbers are unique on the node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Chunk {
    pub number: u32,
    /// Whether this rank was the last to read it.
    pub is_warm: bool,
    /// Whether it belongs to its reader from now on.
    pub transfers_ownership: bool,
}

#[derive(Debug)]
pub(super) struct ChunkPool {
    /// Free chunks that this rank has read recently, and the other free chunks. Both are stacks.
    warm: Vec<u32>,
    cold: Vec<u32>,
    /// For each chunk, how many readers have yet to release it.
    holders: Vec<u16>,
    /// How many more chunks may pass to other ranks.
    transferable: usize,
}

impl ChunkPool {
    /// The pool of `member`, of a segment's `members`, which start with `chunks` each.
    pub(super) fn new(member: usize, members: usize, chunks: usize) -> Self {
        let cold = (member * chunks..(member + 1) * chunks).rev().map(|number| number as u32).collect();
        Self { warm: Vec::new(), cold, holders: vec![0; members * chunks], transferable: chunks / 2 }
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.warm.is_empty() && self.cold.is_empty()
    }

    /// Takes a free chunk for a message with so many readers.
    #[inline]
    pub(super) fn take(&mut self, readers: usize) -> Option<Chunk> {
        let (is_warm, transfers_ownership) = (!self.warm.is_empty(), readers == 1 && self.transferable > 0);
        let number = self.warm.pop().or_else(|| self.cold.pop())?;
        if transfers_ownership {
            self.transferable -= 1;
        } else {
            self.holders[number as usize] = readers as u16;
        }
        Some(Chunk { number, is_warm, transfers_ownership })
    }

    /// Records that one reader has finished with a chunk that this rank still owns.
    #[inline]
    pub(super) fn release(&mut self, number: u32) {
        let holders = &mut self.holders[number as usize];
        *holders -= 1;
        if *holders == 0 {
            self.cold.push(number);
        }
    }

    /// Takes ownership of a chunk that this rank has finished reading.
    #[inline]
    pub(super) fn adopt(&mut self, number: u32) {
        self.warm.push(number);
        self.transferable += 1;
    }
}

#[test]
fn adopted_chunks_are_warm_and_a_rank_keeps_half_of_its_own() {
    let [mut sender, mut consumer] = [0, 1].map(|member| ChunkPool::new(member, 2, 4));
    let sent: Vec<Chunk> = std::iter::from_fn(|| sender.take(1)).collect();
    assert_eq!(
        sent.iter().map(|chunk| chunk.transfers_ownership).collect::<Vec<_>>(),
        [true, true, false, false]
    );
    consumer.adopt(sent[0].number);
    assert_eq!(consumer.take(1), Some(Chunk { is_warm: true, ..sent[0] }));
    sender.release(sent[3].number);
    assert_eq!(sender.take(2), Some(sent[3]));
    sender.release(sent[3].number);
    assert!(sender.is_empty());
}
