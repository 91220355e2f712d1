//! The leaf of a panel whose rows are on several ranks. One kernel factors it. For each column, that asks the
//! calling thread which rank's candidate is the pivot, through a mailbox in host memory.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use allfold_core::{Backoff, Result};

use super::GpuBackend;
use super::kernels::{KEY_OF_ZERO, LEAF, Leaf, Mailbox};
use super::memory::PinnedBuffer;
use crate::Scalar;
use crate::view::ViewMut;

/// Chooses a pivot. It gets this rank's best row of the panel with its magnitude, and that row's elements in the
/// leaf. It replaces those by the pivot row's, and returns whether that is the same row.
pub(crate) type Choose<'a, T> = &'a mut dyn FnMut(Option<(usize, f64)>, &mut [T]) -> bool;

impl GpuBackend {
    /// Whether kernels can factor a panel of which each rank has at most `height` rows. All ranks agree.
    pub(crate) fn can_share_panels(&self, height: usize) -> bool {
        self.shared_panel_height.is_some_and(|tallest| height <= tallest)
    }

    /// Factors `cols` of `panel`, and returns once the last pivot has been chosen. It moves no row. Those before `first_candidate` are copies of
    /// another rank's, and so are never pivots here.
    pub(crate) fn factor_shared_leaf<T: Scalar>(
        &self,
        panel: &ViewMut<'_, T>,
        cols: Range<usize>,
        first_candidate: usize,
        choose: Choose<'_, T>,
    ) -> Result<()> {
        let memory = self.mailbox.get_or_init(|| PinnedBuffer::new(&self.stream, size_of::<Mailbox>()));
        let memory = memory.as_ref().map_err(Clone::clone)?;
        // SAFETY: the memory has this size, and any bits are a mailbox.
        let mailbox = unsafe { &*memory.start().cast::<Mailbox>() };
        let leaf = Leaf {
            mailbox: memory.translate(memory.start() as usize).expect("it is the buffer's start"),
            first_candidate: first_candidate.saturating_sub(cols.start) as u32,
            ..self.leaf(panel, &cols)
        };
        let blocks = self.leaf_grid(leaf.height as usize).blocks as u32;
        // SAFETY: the panel is at least as tall as wide, and the loop below answers for every column.
        unsafe { self.kernels::<T>()?.factor_leaf.launch(self.stream.raw(), blocks, leaf.threads, &leaf) }?;
        // The kernel must get its answers even if this fails.
        let recorded = self.stream.raw().record(&self.idle);
        let mut elements = [T::ZERO; LEAF];
        for tag in (0..leaf.width).map(|col| leaf.tag.wrapping_add(col)) {
            let (row, mut candidate) = (&mut elements[..cols.len()], [0; 3]);
            self.await_words(&mailbox.candidate, tag, &mut candidate)?;
            self.await_words(&mailbox.candidate_row, tag, bytemuck::cast_slice_mut(row))?;
            let key = u64::from(candidate[0]) | u64::from(candidate[1]) << 32;
            // As on the CPU, NaN has the magnitude -1.
            let magnitude = key.checked_sub(KEY_OF_ZERO).map_or(-1.0, f64::from_bits);
            let is_ours = choose((key != 0).then_some((cols.start + candidate[2] as usize, magnitude)), row);
            let publish =
                |word: &AtomicU64, data: u32| word.store(u64::from(tag) << 32 | u64::from(data), Relaxed);
            publish(&mailbox.answer.is_ours, is_ours.into());
            for (word, &data) in mailbox.answer.pivot_row.iter().zip(bytemuck::cast_slice(row)) {
                publish(word, data);
            }
        }
        recorded
    }

    /// Waits until the first of `words` have `tag`, and fills `data` from them.
    fn await_words(&self, words: &[AtomicU64], tag: u32, data: &mut [u32]) -> Result<()> {
        let mut backoff = Backoff::new(false);
        for (word, data) in words.iter().zip(data) {
            while (word.load(Relaxed) >> 32) as u32 != tag {
                if backoff.pause().is_some() {
                    // This fails if the kernel has, and so will never ask.
                    self.idle.query()?;
                    std::thread::yield_now();
                }
            }
            *data = word.load(Relaxed) as u32;
        }
        Ok(())
    }
}
