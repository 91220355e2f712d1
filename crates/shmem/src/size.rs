//! The size of a symmetric heap.

use allfold_bootstrap::all_gather_result;
use allfold_coll::{Communicator, raw};
use allfold_core::{Result, error};
use rustix::process::{Resource, getrlimit};

/// Bytes in each rank's heap, and the variable that sets them.
#[derive(Clone, Copy, Debug)]
pub struct HeapSize {
    /// The same on every rank.
    pub bytes: usize,
    /// For messages.
    pub variable: &'static str,
}

impl HeapSize {
    /// The size in the first of `variables` that is set. By default it is a rank's share of its node's
    /// memory, since untouched pages cost nothing. Every rank calls this, and all get the same result.
    pub fn negotiate(world: &Communicator, variables: &[&'static str]) -> Result<Self> {
        let set = |&name: &&'static str| Some((name, allfold_core::env::text(name)?));
        let (variable, text) = variables.iter().find_map(set).unzip();
        let variable = variable.unwrap_or(variables[0]);
        let asked = text.map(|text| {
            parse(&text).ok_or_else(|| {
                error!(InvalidArgument, "{variable} is {text:?}, but must be a size such as 512M or 1.5G")
            })
        });
        let [address_space, file] =
            [Resource::As, Resource::Fsize].map(|resource| getrlimit(resource).current.unwrap_or(u64::MAX));
        // Aligning the parts can double them.
        let room = allfold_sys::UsableMemory::now(1).node.min(address_space / 4).min(file / 2);
        let share = room as usize / raw::topology(world).local_size();
        let requests = all_gather_result(&raw::oob(world), asked.transpose().map(|asked| (asked, share)))?;
        let largest_asked = requests.iter().filter_map(|request| request.0).max();
        let least_share = || requests.iter().map(|request| request.1).min().unwrap_or(0) >> 20 << 20;
        Ok(Self { bytes: largest_asked.unwrap_or_else(least_share), variable })
    }
}

/// A number that may have a fraction, then k, m, g or t for powers of 1024.
fn parse(text: &str) -> Option<usize> {
    let text = text.trim();
    // OpenSHMEM allows ".5m", and ignores what follows the first letter of the unit.
    let unit = text.char_indices().find(|(_, letter)| "kmgtKMGT".contains(*letter));
    let text = format!("0{}", unit.map_or(text, |(at, _)| &text[..=at]));
    let bytes = parse_size::Config::new().with_binary().parse_size(&text).ok()?;
    text.contains(|digit| ('1'..='9').contains(&digit) || text == "00").then_some(bytes as usize)
}

#[test]
fn sizes_are_read_as_openshmem_says() {
    let sizes = ["20m", "3.1M", ".5m", "1GB", " 20kk", "4096", "0", "m", "-1", "lots"].map(parse);
    let expected = [20 << 20, 3_250_586, 1 << 19, 1 << 30, 20 << 10, 4096, 0].map(Some);
    assert_eq!(sizes[..], [&expected[..], &[None; 3]].concat());
}
