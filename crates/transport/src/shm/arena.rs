//! An array in shared memory that grows without any agreement between the processes that map it.
//!
//! Every member of the segment has its own items, numbered from 0. They lie in *extents* of doubling size:
//! extent k has `first << k` items of each member. Each process maps an extent when it first needs it. Pages
//! are allocated on first touch, and start as zeros.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::OnceLock;

use allfold_core::{Context, Result, error};

use super::layout::PAGE;
use crate::mapping::{Mapping, check_file_size};

const MAX_EXTENTS: usize = 14;

#[derive(Debug)]
pub(super) struct Arena {
    file: File,
    /// Where the arena starts in the file.
    start: usize,
    members: usize,
    item_bytes: usize,
    /// How many items each member has in extent 0.
    first: usize,
    extents: [OnceLock<Mapping>; MAX_EXTENTS],
}

impl Arena {
    pub(super) fn new(file: File, start: usize, members: usize, item_bytes: usize, first: usize) -> Self {
        Self { file, start, members, item_bytes, first, extents: Default::default() }
    }

    /// The most items that a member can have.
    pub(super) fn capacity(&self) -> usize {
        self.first * ((1 << MAX_EXTENTS) - 1)
    }

    /// The extent that has the items numbered `index`.
    pub(super) fn extent_of(&self, index: usize) -> usize {
        (index / self.first + 1).ilog2() as usize
    }

    /// How many extents this process has mapped, counting from the first.
    pub(super) fn mapped_extents(&self) -> usize {
        self.extents.iter().take_while(|extent| extent.get().is_some()).count()
    }

    /// The address of an item. It stays valid for as long as the arena exists.
    #[inline]
    pub(super) fn item(&self, member: usize, index: usize) -> Result<*mut u8> {
        let extent = self.extent_of(index);
        let (count, before) = (self.first << extent, self.first * ((1 << extent) - 1));
        Ok(self.extent(extent)?.at((member * count + index - before) * self.item_bytes))
    }

    /// Maps `extent`, unless that has been done.
    #[inline]
    pub(super) fn extent(&self, extent: usize) -> Result<&Mapping> {
        match self.extents.get(extent).map(OnceLock::get) {
            Some(Some(mapping)) => Ok(mapping),
            Some(None) => self.map(extent),
            None => Err(error!(OutOfMemory, "the node's shared memory has no room for more communicators")),
        }
    }

    #[cold]
    fn map(&self, extent: usize) -> Result<&Mapping> {
        // Each extent ends in a spare byte. Writing that extends the file, and unlike `ftruncate` it cannot
        // shorten what another process has just extended.
        let len_of = |extent: usize| {
            (self.members * (self.first << extent) * self.item_bytes + 1).next_multiple_of(PAGE)
        };
        let offset = self.start + (0..extent).map(len_of).sum::<usize>();
        let end = offset + len_of(extent);
        check_file_size(end)?;
        self.file.write_all_at(&[0], end as u64 - 1).context("extend the node's shared memory")?;
        let mapping = Mapping::at_offset(&self.file, offset, len_of(extent))?;
        Ok(self.extents[extent].get_or_init(|| mapping))
    }
}

#[test]
fn every_item_has_memory_of_its_own_in_each_process() {
    let file = File::from(crate::anonymous_file("test", PAGE).unwrap());
    let [writer, reader] = [file.try_clone().unwrap(), file].map(|file| Arena::new(file, PAGE, 3, 8, 2));
    let items = || (0..3).flat_map(|member| (0..5000).rev().map(move |index| (member, index)));
    // SAFETY: each item is an aligned word, and only this thread uses them.
    unsafe {
        for (member, index) in items() {
            writer.item(member, index).unwrap().cast::<usize>().write(3 * index + member);
        }
        assert!(items().all(
            |(member, index)| *reader.item(member, index).unwrap().cast::<usize>() == 3 * index + member
        ));
    }
    assert!(writer.item(0, writer.capacity() - 1).is_ok() && writer.item(0, writer.capacity()).is_err());
}
