//! OpenSHMEM teams: evenly spaced ranks with a communicator of their own. Also the collectives that only
//! OpenSHMEM has.

use std::sync::OnceLock;

use allfold_coll::Communicator;
use allfold_coll::raw::{self, Call};
use allfold_core::{DataType, Result, ensure};

use crate::Strides;
use crate::allocation::check_same;

/// Evenly spaced ranks, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Members {
    start: usize,
    /// Never 0.
    stride: isize,
    size: usize,
}

impl Members {
    /// Ranks 0 to `size - 1`.
    pub fn all(size: usize) -> Self {
        Self { start: 0, stride: 1, size }
    }

    /// How many there are.
    #[inline]
    pub fn size(self) -> usize {
        self.size
    }

    /// The rank of the member with this index, if there is one.
    #[inline]
    pub fn rank(self, index: usize) -> Option<usize> {
        (index < self.size).then(|| self.start.wrapping_add_signed(self.stride * index as isize))
    }

    /// The index of `rank`, if it is a member.
    pub fn index(self, rank: usize) -> Option<usize> {
        let index = (rank.wrapping_sub(self.start) as isize).wrapping_div(self.stride) as usize;
        (self.rank(index) == Some(rank)).then_some(index)
    }

    /// The members with the indices `start`, `start + stride`, …, if there are `size` different ones.
    pub fn subset(self, start: i64, stride: i64, size: i64) -> Option<Self> {
        let stride = if size == 1 { 1 } else { stride };
        self.rank(usize::try_from(start.checked_add(stride.checked_mul(size - 1)?)?).ok()?)?;
        let start = self.rank(usize::try_from(start).ok()?)?;
        (size > 0 && stride != 0).then(|| Self {
            start,
            stride: self.stride * stride as isize,
            size: size as usize,
        })
    }
}

/// Whose values a member's result is the reduction of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Prefix {
    /// Those of the members before it. The first member gets zeros.
    Exclusive,
    /// Those of the members before it, and its own.
    Inclusive,
    /// Those of all members.
    Whole,
}

/// `combine(right, left)` replaces each element of `right` by `left op right`.
pub type Combine<'a> = &'a dyn Fn(&mut [u8], &[u8]);

/// A team, as one of its members has it.
pub struct Team {
    world: Communicator,
    members: Members,
    /// For a team that forms at its first collective: distinguishes it from others of the same members.
    tag: u64,
    own: OnceLock<Result<Communicator>>,
}

impl Team {
    /// All ranks.
    pub fn world(world: &Communicator) -> Self {
        Self {
            world: world.clone(),
            members: Members::all(world.size()),
            tag: 0,
            own: Ok(world.clone()).into(),
        }
    }

    /// The team of an active set. Its communicator is formed at its first collective, by its members alone.
    pub fn of(world: &Communicator, members: Members) -> Self {
        Self::tagged(world, members, 1)
    }

    /// `SHMEM_TEAM_SHARED`: the ranks of this node if they are evenly spaced, and otherwise this rank alone.
    pub fn shared(world: &Communicator) -> Self {
        let (ranks, all) = (raw::topology(world).local_ranks(), Members::all(world.size()));
        let stride = ranks.get(1).map_or(1, |second| second - ranks[0]);
        let even = ranks.windows(2).all(|pair| pair[1] - pair[0] == stride);
        let members = match even {
            true => all.subset(ranks[0] as i64, stride as i64, ranks.len() as i64),
            false => all.subset(world.rank() as i64, 1, 1),
        };
        Self::tagged(world, members.expect("they are ranks of the world"), 2)
    }

    fn tagged(world: &Communicator, members: Members, tag: u64) -> Self {
        Self { world: world.clone(), members, tag, own: OnceLock::new() }
    }

    /// Its members, as ranks of the world.
    #[inline]
    pub fn members(&self) -> Members {
        self.members
    }

    /// This rank's number in it.
    pub fn index(&self) -> usize {
        self.members.index(self.world.rank()).expect("only members have a team")
    }

    /// Its communicator. The first call is collective.
    #[inline]
    pub fn communicator(&self) -> Result<&Communicator> {
        let form = || {
            let ranks: Vec<usize> =
                (0..self.members.size).filter_map(|index| self.members.rank(index)).collect();
            raw::create_group(&self.world, &ranks, self.tag)
        };
        self.own.get_or_init(form).as_ref().map_err(Clone::clone)
    }

    /// Splits the team. All its members call this with the same `arguments`. Each passes the `members` of the
    /// new team that those arguments describe for it.
    pub fn split(&self, arguments: [i64; 3], members: Option<Members>) -> Result<Option<Self>> {
        check_same(
            self.communicator()?,
            ["new team's start", "new team's stride", "new team's size"],
            arguments,
        )?;
        let index = members.and_then(|members| members.index(self.world.rank()));
        // The teams of one split have no member in common, so the first member tells them apart.
        let colour = index.and(members).and_then(|members| members.rank(0)).map(|first| first as u32);
        let part = raw::split_with_key(self.communicator()?, colour, index.unwrap_or(0) as i64)?;
        Ok(members.zip(part).map(|(members, part)| Self {
            world: self.world.clone(),
            members,
            tag: 0,
            own: Ok(part).into(),
        }))
    }

    /// `shmem_collect`: an all-gather in which the lengths may differ, and are not known beforehand.
    ///
    /// # Safety
    /// `from` is readable for `len` bytes, and `to` is writable for the sum of all lengths.
    pub unsafe fn collect(&self, to: *mut u8, from: *const u8, len: usize) -> Result<()> {
        let (ranks, mut lengths) = (self.communicator()?, vec![0u64; self.members.size]);
        ranks.all_gather(&[len as u64], &mut lengths)?;
        let lengths: Vec<usize> = lengths.into_iter().map(|length| length as usize).collect();
        let total = check_total(lengths.iter().copied().fold(0, usize::saturating_add))?;
        if total == 0 {
            return Ok(());
        }
        // SAFETY: the caller guarantees `len` bytes at `from`, and `total` bytes at `to`.
        let all = unsafe {
            to.add(lengths[..ranks.rank()].iter().sum()).copy_from(from, len);
            std::slice::from_raw_parts_mut(to, total)
        };
        ranks.all_gather_v_in_place(all, &lengths)
    }

    /// `shmem_alltoalls`: each member sends `strides.blocks` strided elements to each member.
    ///
    /// # Safety
    /// `from` is readable, and `to` is writable, for all of those elements.
    pub unsafe fn all_to_all(&self, to: *mut u8, from: *const u8, strides: Strides) -> Result<()> {
        let (ranks, len) = (self.communicator()?, strides.len);
        // SAFETY: every offset is that of an element which the caller guarantees, and `packed` has room for
        // all of them.
        unsafe {
            if [strides.to, strides.from] == [len as isize; 2] {
                return raw::run(
                    ranks,
                    Call::all_to_all(from, to, len.saturating_mul(strides.blocks), DataType::U8),
                );
            }
            let total = check_total(len.saturating_mul(strides.blocks).saturating_mul(ranks.size()))?;
            let mut packed = vec![0u8; total];
            for (index, element) in packed.chunks_exact_mut(len).enumerate() {
                from.offset(index as isize * strides.from).copy_to(element.as_mut_ptr(), len);
            }
            ranks.all_to_all_in_place(&mut packed)?;
            for (index, element) in packed.chunks_exact(len).enumerate() {
                to.offset(index as isize * strides.to).copy_from(element.as_ptr(), len);
            }
        }
        Ok(())
    }

    /// A scan of `data`, whose elements have `width` bytes. Each result has the same bits as an all-reduce
    /// among just the members of its prefix.
    ///
    /// The vector is transposed by an all-to-all. Each member computes all prefixes for one slice, and a
    /// second all-to-all returns them.
    pub fn scan(&self, data: &mut Vec<u8>, width: usize, prefix: Prefix, combine: Combine<'_>) -> Result<()> {
        let (ranks, len) = (self.communicator()?, data.len());
        check_same(ranks, ["bytes to reduce"], [len as i64])?;
        let slice = (len / width).div_ceil(ranks.size()).max(1) * width;
        data.resize(slice * ranks.size(), 0);
        ranks.all_to_all_in_place(data)?;
        // The complete subtrees of the fixed order so far. There is one for each set bit in the number of
        // members so far.
        let mut subtrees: Vec<Vec<u8>> = Vec::new();
        let mut total = vec![0; slice];
        for (index, block) in data.chunks_exact_mut(slice).enumerate() {
            let mut joined = block.to_vec();
            block.copy_from_slice(&total);
            (0..index.trailing_ones())
                .filter_map(|_| subtrees.pop())
                .for_each(|left| combine(&mut joined, &left));
            total.copy_from_slice(&joined);
            for left in subtrees.iter().rev() {
                combine(&mut total, left);
            }
            subtrees.push(joined);
            if prefix == Prefix::Inclusive {
                block.copy_from_slice(&total);
            }
        }
        match prefix {
            Prefix::Whole => ranks.all_gather(&total, data)?,
            _ => ranks.all_to_all_in_place(data)?,
        }
        data.truncate(len);
        Ok(())
    }
}

/// Refuses a number of bytes that can only have come from a wrong count, such as a negative one.
fn check_total(bytes: usize) -> Result<usize> {
    ensure!(
        bytes < 1 << 47,
        InvalidArgument,
        "no address space holds the {bytes} bytes that the counts add up to"
    );
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use allfold_core::ReduceOp;
    use allfold_core::reduce::reference;

    use super::*;

    #[test]
    fn subsets_go_either_way_and_stay_inside() {
        let backwards = Members::all(10).subset(9, -2, 5).unwrap();
        let inner = backwards.subset(1, 2, 2).unwrap();
        assert_eq!([0, 1, 2].map(|index| inner.rank(index)), [Some(7), Some(3), None]);
        assert_eq!([3, 5, 9, usize::MAX].map(|rank| inner.index(rank)), [Some(1), None, None, None]);
        for (start, stride, size) in [(0, 1, 6), (-1, 1, 2), (1, 0, 2), (0, 1, 0), (2, -1, 0), (0, -1, 2)] {
            assert_eq!(backwards.subset(start, stride, size), None);
        }
    }

    #[test]
    fn each_prefix_has_the_bits_of_the_fixed_order() {
        let input = |rank: usize| {
            let mut bytes = vec![0; 4 * 23];
            reference::fill(DataType::F32, rank as u64 + 1, &mut bytes);
            bytes
        };
        let sum = |operands: &[&[u8]]| reference::reduce(DataType::F32, ReduceOp::Sum, operands);
        allfold_coll::with_threads(7, |world| {
            for (prefix, count) in
                [(Prefix::Exclusive, world.rank()), (Prefix::Inclusive, world.rank() + 1), (Prefix::Whole, 7)]
            {
                let (mut data, inputs) = (input(world.rank()), (0..count).map(input).collect::<Vec<_>>());
                let combine = |right: &mut [u8], left: &[u8]| right.copy_from_slice(&sum(&[left, right]));
                Team::world(&world).scan(&mut data, 4, prefix, &combine).unwrap();
                let expected = if count == 0 {
                    vec![0; 4 * 23]
                } else {
                    sum(&inputs.iter().map(|input| &input[..]).collect::<Vec<_>>())
                };
                assert_eq!(reference::differences(DataType::F32, &data, &expected), 0);
            }
        })
        .unwrap();
    }
}
