//! Which socket, NUMA node and level 3 cache a rank is bound to.

use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::read_text;
use crate::topology::{cpu_folder, numa_node};

/// The socket, the NUMA node and the level 3 cache that hold a whole CPU mask, in that order. Each is known by
/// its first CPU. It is `None` if the mask spans several, or if the kernel does not describe them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Locality(pub [Option<u16>; 3]);

impl Locality {
    /// Where `cpus` are.
    pub fn of(cpus: &[usize]) -> Self {
        cpus.first().map_or(Self::default(), |&first| Self::read(&cpu_folder(first), cpus))
    }

    /// `folder` describes one of `cpus`.
    fn read(folder: &Path, cpus: &[usize]) -> Self {
        let numa_list = format!("node{}/cpulist", numa_node(folder).unwrap_or(0));
        let domain = |file: &str| {
            let list = read_text(folder.join(file))?;
            let range = |text: &str| {
                let (first, last) = text.split_once('-').unwrap_or((text, text));
                Some(first.parse().ok()?..=last.parse().ok()?)
            };
            let ranges = list.split(',').map(range).collect::<Option<Vec<_>>>()?;
            let holds_all = cpus.iter().all(|cpu| ranges.iter().any(|range| range.contains(cpu)));
            u16::try_from(*ranges[0].start()).ok().filter(|_| holds_all)
        };
        Self(["topology/core_siblings_list", &numa_list, "cache/index3/shared_cpu_list"].map(domain))
    }
}

#[test]
fn a_mask_is_in_the_domains_that_hold_all_of_it() {
    let folder = tempfile::tempdir().unwrap();
    for (file, list) in [
        ("topology/core_siblings_list", "64-127,192-255\n"),
        ("node3/cpulist", "96-127,224-255\n"),
        ("cache/index3/shared_cpu_list", "104-111,232-239\n"),
    ] {
        let path = folder.path().join(file);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, list).unwrap();
    }
    let locality = |cpus: &[usize]| Locality::read(folder.path(), cpus).0;
    assert_eq!(locality(&[105, 233]), [Some(64), Some(96), Some(104)]);
    assert_eq!(locality(&[105, 112]), [Some(64), Some(96), None]);
    assert_eq!(locality(&[105, 0]), [None; 3]);
    assert_eq!(Locality::read(&folder.path().join("absent"), &[0]).0, [None; 3]);
}
