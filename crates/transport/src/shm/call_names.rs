//! The names of the program's latest calls, in shared memory, so that a message can give both ranks' own words.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};

/// Longer names are cut.
const NAME_BYTES: usize = 40;

/// A call of the program's, as its own process knows it.
#[derive(Clone, Copy, Debug)]
pub struct CallName {
    /// Such as `shmem_malloc`. It is empty if the call is just the collective that carries it out.
    pub name: &'static str,
    /// Its place among the program's collective calls on the communicator, from 1. Start-up has 0.
    pub number: u64,
    /// The size of the program's elements, if the collective moves them as bytes. Otherwise 1.
    pub element_size: usize,
}

/// A [`CallName`] as any process reads it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the fields are those of `CallName`")]
pub struct ApiCall {
    pub name: String,
    pub number: u64,
    pub element_size: usize,
}

/// One entry of a rank's history. Only that rank writes it.
#[repr(C, align(64))]
pub(super) struct CallSlot {
    number: AtomicU64,
    element_size: AtomicU64,
    /// Where the writer has the name, plus its length in the top byte. A repeated name is not copied again.
    source: AtomicU64,
    name: [AtomicU64; NAME_BYTES / 8],
}

impl CallSlot {
    #[inline]
    pub(super) fn write(&self, CallName { name, number, element_size }: CallName) {
        self.number.store(number, Relaxed);
        self.element_size.store(element_size as u64, Relaxed);
        let source = name.as_ptr().addr() as u64 ^ (name.len() as u64) << 56;
        if self.source.load(Relaxed) != source {
            self.source.store(source, Relaxed);
            self.write_name(name);
        }
    }

    fn write_name(&self, name: &str) {
        let (mut words, len) = ([0u64; NAME_BYTES / 8], name.len().min(NAME_BYTES));
        bytemuck::bytes_of_mut(&mut words)[..len].copy_from_slice(&name.as_bytes()[..len]);
        for (cell, word) in self.name.iter().zip(words) {
            cell.store(word, Relaxed);
        }
    }

    pub(super) fn read(&self) -> ApiCall {
        let words = self.name.each_ref().map(|word| word.load(Relaxed));
        ApiCall {
            name: String::from_utf8_lossy(bytemuck::bytes_of(&words)).trim_end_matches('\0').to_owned(),
            number: self.number.load(Relaxed),
            element_size: self.element_size.load(Relaxed) as usize,
        }
    }
}
