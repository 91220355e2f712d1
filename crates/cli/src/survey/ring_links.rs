//! The latency and bandwidth of an idle network: a ping-pong from each node to the next, in a ring.

use std::time::{Duration, Instant};

use allfold_coll::{Communicator, raw};
use allfold_core::Result;
use serde::{Deserialize, Serialize};

use super::comparison::{Cause, Comparison, good_link};
use super::metric::{Kind, Metric, Reading};
use super::{Survey, injected};
use crate::ranks;

pub(crate) const KINDS: [Kind; 2] = [Kind::LinkLatency, Kind::LinkBandwidth];

/// A ping-pong of one size.
struct Probe {
    bytes: usize,
    max_trips: usize,
}

const LATENCY: Probe = Probe { bytes: 8, max_trips: 400 };
const BANDWIDTH: Probe = Probe { bytes: 4 << 20, max_trips: 12 };
const BUDGET: Duration = Duration::from_millis(300);

#[derive(Serialize, Deserialize)]
pub(crate) struct Link {
    pub from: String,
    pub to: String,
    /// One way.
    pub seconds: f64,
    /// GB/s.
    pub bandwidth: f64,
}

impl Link {
    /// In the unit of `kind`.
    pub(crate) fn value(&self, kind: Kind) -> f64 {
        if kind == Kind::LinkLatency { self.seconds * 1e6 } else { self.bandwidth }
    }
}

/// The best one-way time of a probe. A busy CPU slows some round trips, but a bad link slows them all.
fn ping_pong(world: &Communicator, peer: usize, sends_first: bool, probe: &Probe) -> Result<f64> {
    // The first byte says whether this trip is the last.
    let mut message = vec![0u8; probe.bytes];
    let (mut best, begun, budget) = (f64::INFINITY, Instant::now(), injected::budget(BUDGET));
    for trip in 1.. {
        let start = Instant::now();
        if sends_first {
            message[0] = u8::from(trip == probe.max_trips || (trip > 1 && begun.elapsed() > budget));
            world.send(&message, peer)?;
            world.recv(&mut message, peer)?;
        } else {
            world.recv(&mut message, peer)?;
            world.send(&message, peer)?;
        }
        best = best.min(start.elapsed().as_secs_f64() / 2.0);
        if message[0] == 1 {
            break;
        }
    }
    Ok(best)
}

/// By node, its link to the next. Two nodes have one link, and one has none.
pub(crate) fn measure(world: &Communicator) -> Result<Vec<Link>> {
    let (topology, firsts) =
        (raw::topology(world), Vec::from_iter(ranks::by_node(world).iter().map(|it| it[0])));
    let nodes = firsts.len();
    let ends: Vec<[usize; 2]> = (0..if nodes > 2 { nodes } else { nodes - 1 })
        .map(|node| [firsts[node], firsts[(node + 1) % nodes]])
        .collect();
    // Links are timed in rounds, such that no node is on two links of one round.
    let round_of = |link: usize| if link + 1 == nodes && nodes % 2 == 1 { 2 } else { link % 2 };
    let mut own = [0.0; 2];
    for round in 0..ends.len().min(3) {
        world.barrier()?;
        for (_, &[from, to]) in ends.iter().enumerate().filter(|(link, _)| round_of(*link) == round) {
            if world.rank() == from {
                own = [ping_pong(world, to, true, &LATENCY)?, ping_pong(world, to, true, &BANDWIDTH)?];
            } else if world.rank() == to {
                ping_pong(world, from, false, &LATENCY)?;
                ping_pong(world, from, false, &BANDWIDTH)?;
            }
        }
    }
    let mut all = vec![[0.0; 2]; world.size()];
    world.all_gather(&own, all.as_flattened_mut())?;
    let link = |&[from, to]: &[usize; 2]| {
        let (hosts, [short, long]) = ([from, to].map(|rank| topology.host_of(rank)), all[from]);
        Link {
            from: hosts[0].into(),
            to: hosts[1].into(),
            seconds: injected::rate(Kind::LinkLatency, &hosts, short * 1e6) / 1e6,
            bandwidth: injected::rate(Kind::LinkBandwidth, &hosts, BANDWIDTH.bytes as f64 / long / 1e9),
        }
    };
    Ok(ends.iter().map(link).collect())
}

/// The nodes of a ring, in order.
pub(crate) fn hosts(links: &[Link]) -> Vec<String> {
    match links {
        [only] => vec![only.from.clone(), only.to.clone()],
        _ => links.iter().map(|link| link.from.clone()).collect(),
    }
}

/// For each node the better of its two links. The other may be slow because of the neighbour.
pub(crate) fn by_node(links: &[Link]) -> [Metric; 2] {
    let (count, nodes) = (links.len(), hosts(links).len());
    KINDS.map(|kind| {
        let reading = |node: usize| {
            let [a, b] = [node + count - 1, node].map(|link| links[link % count].value(kind));
            let value = if kind == Kind::LinkLatency { a.min(b) } else { a.max(b) };
            Reading { node, value, ..Reading::default() }
        };
        Metric { kind, readings: (0..nodes).map(reading).collect() }
    })
}

pub(crate) struct Judgement<'a> {
    pub outliers: Vec<Comparison>,
    pub slow_links: Vec<&'a Link>,
}

/// Adds the links to `survey`. A node is to blame if both of its links are slow. If a link is slow and neither
/// of its ends is to blame, the fault may be at either, so both are outliers.
pub(crate) fn judge<'a>(links: &'a [Link], survey: &mut Survey) -> Judgement<'a> {
    let (mut outliers, mut slow_links) = (Vec::new(), Vec::new());
    for metric in by_node(links) {
        outliers.extend(survey.add(metric));
    }
    let blamed: Vec<usize> = outliers.iter().map(|outlier| outlier.node).collect();
    let good = KINDS.map(|kind| (kind, good_link(kind, links.iter().map(|link| link.value(kind)))));
    for (from, link) in links.iter().enumerate() {
        let to = (from + 1) % survey.hosts.len();
        let compare = |(kind, expected)| Comparison {
            cause: Cause::Slow,
            kind,
            node: from,
            part: None,
            value: link.value(kind),
            expected,
        };
        let Some(slow) = good.map(compare).into_iter().find(Comparison::is_outlier) else { continue };
        slow_links.push(link);
        if !blamed.contains(&from) && !blamed.contains(&to) {
            for (node, other) in [(from, to), (to, from)] {
                let part = Some(format!("link to {}", survey.names[other]));
                outliers.push(Comparison { node, part, ..slow.clone() });
                survey.comparisons.extend(outliers.last().cloned());
            }
        }
    }
    Judgement { outliers, slow_links }
}

#[test]
fn a_bad_node_is_blamed_even_among_three_and_a_lone_slow_link_names_both_ends() {
    let reasons = |figures: &[(f64, f64)]| {
        let names: Vec<String> = (0..figures.len()).map(|node| format!("n{node}")).collect();
        let link =
            |&(seconds, bandwidth)| Link { from: String::new(), to: String::new(), seconds, bandwidth };
        let mut survey = Survey { hosts: names.clone(), names, ..Survey::default() };
        judge(&figures.iter().map(link).collect::<Vec<_>>(), &mut survey);
        survey.reasons()
    };
    assert_eq!(reasons(&[(1.0, 10.0), (1.2, 2.0), (9.0, 3.0)]), "slow link on n2");
    assert_eq!(reasons(&[(1.0, 10.0), (1.0, 10.0), (1.0, 10.0), (4.0, 10.0)]), "slow link on n[0,3]");
    assert_eq!(reasons(&[(1.0, 10.0), (2.0, 7.0), (1.5, 12.0), (1.0, 9.0)]), "");
}
