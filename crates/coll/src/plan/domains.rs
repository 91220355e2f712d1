//! The levels within a node: sockets, NUMA nodes and level 3 caches. One of those is a *domain*.

use std::collections::HashMap;

use allfold_sys::Locality;

use super::LinkModel;

/// One way in which the nodes are divided.
#[derive(Clone, Debug)]
pub(super) struct DomainLevel {
    /// By rank. Domains on different nodes have different numbers.
    pub domains: Vec<u32>,
    /// The largest power of two such that every aligned group of that many consecutive ranks is in one domain.
    pub aligned: usize,
    /// The most ranks in a domain.
    pub max_ranks: usize,
    /// Between two domains, and how many cores it takes to saturate a domain's link.
    pub link: LinkModel,
    pub saturating_cores: f64,
}

/// The largest power of two such that `groups` is constant in each aligned run of that length.
pub(super) fn aligned_run(groups: &[u32]) -> usize {
    let edges = (1..groups.len()).filter(|&rank| groups[rank] != groups[rank - 1]);
    edges.map(|rank| 1 << rank.trailing_zeros()).min().unwrap_or(usize::MAX)
}

impl DomainLevel {
    /// From the outermost, the levels at which every rank is bound, and which divide the level above. `nodes`
    /// and `localities` are by rank.
    pub(super) fn all(nodes: &[u32], node_count: usize, localities: &[Locality]) -> Vec<Self> {
        let (mut levels, mut count_above) = (Vec::<Self>::new(), node_count);
        for (index, (link, saturating_cores)) in LinkModel::BETWEEN_DOMAINS.into_iter().enumerate() {
            let above = levels.last().map_or(nodes, |level| &level.domains);
            let (mut numbers, mut sizes) = (HashMap::new(), Vec::new());
            let number = |(&outer, locality): (&u32, &Locality)| {
                let domain = *numbers.entry((outer, locality.0[index]?)).or_insert(sizes.len());
                sizes.resize(numbers.len(), 0);
                sizes[domain] += 1;
                Some(domain as u32)
            };
            let domains: Option<Vec<u32>> = above.iter().zip(localities).map(number).collect();
            if let Some(domains) = domains.filter(|_| sizes.len() > count_above) {
                count_above = sizes.len();
                let (aligned, max_ranks) = (aligned_run(&domains), sizes.into_iter().max().unwrap_or(0));
                levels.push(Self { domains, aligned, max_ranks, link, saturating_cores });
            }
        }
        levels
    }
}
