//! Slurm's names for nodes, and its host lists, such as `node[01-04,07],login`.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

/// What slurmd calls this node, which need not be its host name.
pub(crate) fn own_slurm_name() -> Option<String> {
    allfold_core::env::text("SLURMD_NODENAME")
}

/// A host name without its domain.
pub(crate) fn short_name(host: &str) -> &str {
    match host.split_once('.') {
        Some((name, _)) if host.parse::<IpAddr>().is_err() => name,
        _ => host,
    }
}

/// Each node's name in a host list, given its host name and its [`own_slurm_name`].
pub(crate) fn node_names(hosts: &[String], slurm_names: Vec<Option<String>>) -> Vec<String> {
    let distinct = |names: &[String]| names.iter().collect::<BTreeSet<_>>().len();
    let short_names = hosts.iter().map(|host| short_name(host).to_owned()).collect();
    // Some launchers copy the first node's environment to all, and two domains may have the same short name.
    let choices = [slurm_names.into_iter().collect::<Option<Vec<String>>>(), Some(short_names)];
    let unambiguous = choices.into_iter().flatten().find(|names| distinct(names) >= distinct(hosts));
    unambiguous.unwrap_or_else(|| hosts.to_vec())
}

/// The list for `scontrol` or `--exclude`. Users paste it into commands, so a character that no node's name
/// should have becomes `_`.
pub(crate) fn compress<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    let (mut numbered, mut lists) = (BTreeMap::<String, BTreeSet<(usize, u64)>>::new(), BTreeSet::new());
    for name in names {
        let name = name.replace(|c: char| !c.is_ascii_alphanumeric() && !"-_.".contains(c), "_");
        let (prefix, digits) = name.split_at(name.trim_end_matches(|c: char| c.is_ascii_digit()).len());
        match digits.parse::<u32>() {
            Ok(number) => numbered.entry(prefix.into()).or_default().insert((digits.len(), number.into())),
            Err(_) => lists.insert(name),
        };
    }
    for (prefix, numbers) in numbered {
        let ranges = ranges(&numbers).join(",");
        lists.insert(if numbers.len() == 1 { prefix + &ranges } else { format!("{prefix}[{ranges}]") });
    }
    Vec::from_iter(lists).join(",")
}

/// Runs of consecutive numbers, each given with its count of digits. Slurm pads a range like its first number.
fn ranges(numbers: &BTreeSet<(usize, u64)>) -> Vec<String> {
    struct Run {
        width: usize,
        first: u64,
        last: u64,
    }
    let mut runs: Vec<Run> = Vec::new();
    for &(width, number) in numbers {
        match runs.last_mut() {
            Some(run) if number == run.last + 1 && width == run.width.max(number.to_string().len()) => {
                run.last = number;
            }
            _ => runs.push(Run { width, first: number, last: number }),
        }
    }
    let text = |Run { width, first, last }| {
        if first == last { format!("{first:0width$}") } else { format!("{first:0width$}-{last:0width$}") }
    };
    runs.into_iter().map(text).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_become_ranges_that_keep_their_padding() {
        for (names, list) in [
            ("node3", "node3"),
            ("n10 n9 n8 n12 n9", "n[8-10,12]"),
            ("n099 n100 n098 n007", "n[007,098-100]"),
            ("n1 n02 n2 n03", "n[1-2,02-03]"),
            ("r2n1 login r1n2 r1n1 gpu-a", "gpu-a,login,r1n[1-2],r2n1"),
            ("n99999999999999999999999 n1", "n1,n99999999999999999999999"),
            ("a;rm$(x),b", "a_rm__x__b"),
        ] {
            assert_eq!(compress(names.split(' ')), list);
        }
        assert_eq!(compress([]), "");
    }

    #[test]
    fn slurm_s_names_are_used_if_they_tell_the_nodes_apart() {
        let names = |hosts: [&str; 2], slurm: [Option<&str>; 2]| {
            node_names(&hosts.map(String::from), slurm.map(|name| name.map(String::from)).into())
        };
        assert_eq!(names(["a.x", "b.x"], [Some("n1"), Some("n2")]), ["n1", "n2"]);
        assert_eq!(names(["a.x", "b.x"], [Some("n1"), Some("n1")]), ["a", "b"]);
        assert_eq!(names(["a.x", "10.0.0.2"], [Some("n1"), None]), ["a", "10.0.0.2"]);
        assert_eq!(names(["a.x", "a.y"], [None, None]), ["a.x", "a.y"]);
    }
}
