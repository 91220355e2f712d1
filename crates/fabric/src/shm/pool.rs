//! Which of a sender's chunks are free. Only the sender knows: readers just release cells.

#[derive(Debug)]
pub(super) struct Pool {
    /// The most recently freed comes last, and is taken first while it is still in cache.
    free: Vec<u16>,
    /// By chunk: the channels whose readers may still need it.
    holders: Vec<u16>,
}

impl Pool {
    pub(super) fn new(chunks: usize) -> Self {
        Self { free: (0..chunks as u16).rev().collect(), holders: vec![0; chunks] }
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.free.is_empty()
    }

    #[inline]
    pub(super) fn take(&mut self, holders: usize) -> Option<u16> {
        self.free.pop().inspect(|&chunk| self.holders[usize::from(chunk)] = holders as u16)
    }

    #[inline]
    pub(super) fn let_go(&mut self, chunk: u16) {
        let holders = &mut self.holders[usize::from(chunk)];
        *holders -= 1;
        if *holders == 0 {
            self.free.push(chunk);
        }
    }
}
