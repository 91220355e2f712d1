//! Finds a ring among a node's GPUs, from which of them can map each other's memory.

/// The ranks in an order in which each can reach both of its neighbours, from rank 0. Bit `b` of
/// `links[a]` says that ranks `a` and `b` have mapped each other's memory.
pub(crate) fn find_ring(links: &[u32]) -> Option<Vec<usize>> {
    /// `dead_ends[visited]` has a bit for each last rank from which that set cannot be completed.
    fn extend(links: &[u32], path: &mut Vec<usize>, visited: usize, dead_ends: &mut [u32]) -> bool {
        let last = path[path.len() - 1];
        if path.len() == links.len() {
            return links[last] & 1 == 1;
        }
        if dead_ends[visited] >> last & 1 == 1 {
            return false;
        }
        for next in (0..links.len()).filter(|&next| links[last] >> next & 1 == 1 && visited >> next & 1 == 0)
        {
            path.push(next);
            if extend(links, path, visited | 1 << next, dead_ends) {
                return true;
            }
            path.pop();
        }
        dead_ends[visited] |= 1 << last;
        false
    }
    let mut path = vec![0];
    extend(links, &mut path, 1, &mut vec![0; 1 << links.len()]).then_some(path)
}

/// Keeps the links that work in both directions.
pub(crate) fn mutual(mapped: &[u32]) -> Vec<u32> {
    let maps = |a: usize, b: usize| mapped[a] >> b & 1;
    (0..mapped.len()).map(|a| (0..mapped.len()).map(|b| (maps(a, b) & maps(b, a)) << b).sum()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn links(size: usize, linked: impl Fn(usize, usize) -> bool) -> Vec<u32> {
        (0..size).map(|a| (0..size).map(|b| u32::from(a == b || linked(a, b)) << b).sum()).collect()
    }

    #[test]
    fn a_cube_has_a_ring() {
        let cube = links(8, |a, b| (a ^ b).is_power_of_two());
        let mut ring = find_ring(&cube).unwrap();
        assert!((0..8).all(|at| (ring[at] ^ ring[(at + 1) % 8]).is_power_of_two()), "{ring:?}");
        ring.sort_unstable();
        assert_eq!(ring, [0, 1, 2, 3, 4, 5, 6, 7]);
    }

    #[test]
    fn islands_and_lines_have_none() {
        assert_eq!(find_ring(&links(16, |a, b| a / 15 == b / 15)), None);
        assert_eq!(find_ring(&links(4, |a, b| a.abs_diff(b) == 1)), None);
    }

    #[test]
    fn a_link_must_work_both_ways() {
        assert_eq!(mutual(&[0b111, 0b011, 0b110]), [0b011, 0b011, 0b100]);
    }
}
