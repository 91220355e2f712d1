//! The chunks that a rank owns, and which of them are free. Only it knows: readers just release cells.
//!
//! To write a chunk that another core has read, a core must first take every line back. That costs
//! more than both copies together. So a chunk with one reader is *given* to it, and carries that
//! rank's next message out of its own cache. A rank that has given half of its chunks away only lends.

/// Chunks are numbered through the whole node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Chunk {
    pub number: u32,
    /// Whether this rank was the last to read it.
    pub is_warm: bool,
    /// Whether it belongs to its reader from now on.
    pub is_gift: bool,
}

#[derive(Debug)]
pub(super) struct Pool {
    /// Free chunks that were given to this rank, and the others. The latest of each is taken first.
    warm: Vec<u32>,
    cold: Vec<u32>,
    /// By chunk: the channels to which it is lent.
    holders: Vec<u16>,
    /// How many more may be given away.
    spare: usize,
}

impl Pool {
    /// The pool of the rank at `place` among `ranks`, which start with `chunks` each.
    pub(super) fn new(place: usize, ranks: usize, chunks: usize) -> Self {
        let cold = (place * chunks..(place + 1) * chunks).rev().map(|number| number as u32).collect();
        Self { warm: Vec::new(), cold, holders: vec![0; ranks * chunks], spare: chunks / 2 }
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.warm.is_empty() && self.cold.is_empty()
    }

    /// A chunk for so many readers.
    #[inline]
    pub(super) fn take(&mut self, readers: usize) -> Option<Chunk> {
        let (is_warm, is_gift) = (!self.warm.is_empty(), readers == 1 && self.spare > 0);
        let number = self.warm.pop().or_else(|| self.cold.pop())?;
        match is_gift {
            true => self.spare -= 1,
            false => self.holders[number as usize] = readers as u16,
        }
        Some(Chunk { number, is_warm, is_gift })
    }

    /// One reader has finished with a chunk that was lent.
    #[inline]
    pub(super) fn let_go(&mut self, number: u32) {
        let holders = &mut self.holders[number as usize];
        *holders -= 1;
        if *holders == 0 {
            self.cold.push(number);
        }
    }

    /// This rank has finished reading a gift.
    #[inline]
    pub(super) fn keep(&mut self, number: u32) {
        self.warm.push(number);
        self.spare += 1;
    }
}

#[test]
fn gifts_come_back_warm_and_a_rank_keeps_half_of_its_chunks() {
    let [mut sender, mut reader] = [0, 1].map(|place| Pool::new(place, 2, 4));
    let sent: Vec<Chunk> = std::iter::from_fn(|| sender.take(1)).collect();
    assert_eq!(sent.iter().map(|chunk| chunk.is_gift).collect::<Vec<_>>(), [true, true, false, false]);
    reader.keep(sent[0].number);
    assert_eq!(reader.take(1), Some(Chunk { is_warm: true, ..sent[0] }));
    sender.let_go(sent[3].number);
    assert_eq!(sender.take(2), Some(sent[3]));
    sender.let_go(sent[3].number);
    assert!(sender.is_empty());
}
