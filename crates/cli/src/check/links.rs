//! The row of `allfold check` for the network: a ping-pong from each node to the next, in a ring.

use std::time::{Duration, Instant};

use allfold_coll::{Communicator, raw};
use allfold_core::Result;
use serde::Serialize;
use serde_json::json;

use super::Row;

/// A link is slow if its latency is over this many times the usual one.
const SLOW_LATENCY: f64 = 3.0;
/// A link is also slow if it has less than this share of the usual bandwidth.
const SLOW_BANDWIDTH: f64 = 0.5;

/// A ping-pong of one size.
struct Probe {
    bytes: usize,
    max_trips: usize,
}

const LATENCY: Probe = Probe { bytes: 8, max_trips: 400 };
const BANDWIDTH: Probe = Probe { bytes: 4 << 20, max_trips: 12 };
const BUDGET: Duration = Duration::from_millis(300);

#[derive(Serialize)]
pub(crate) struct Link {
    pub from: String,
    pub to: String,
    /// One way.
    pub seconds: f64,
    /// GB/s.
    pub bandwidth: f64,
}

/// The best one-way time of a probe. A busy CPU slows some round trips, but a bad link slows them all.
fn ping_pong(world: &Communicator, peer: usize, sends_first: bool, probe: &Probe) -> Result<f64> {
    // The first byte says whether this trip is the last.
    let mut message = vec![0u8; probe.bytes];
    let (mut best, begun) = (f64::INFINITY, Instant::now());
    for trip in 1.. {
        let start = Instant::now();
        if sends_first {
            message[0] = u8::from(trip == probe.max_trips || (trip > 1 && begun.elapsed() > BUDGET));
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
    let (topology, mut firsts) = (raw::topology(world), Vec::new());
    for rank in 0..world.size() {
        if topology.node_of(rank) == firsts.len() {
            firsts.push(rank);
        }
    }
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
    let link = |&[from, to]: &[usize; 2]| Link {
        from: topology.host_of(from).into(),
        to: topology.host_of(to).into(),
        seconds: all[from][0],
        bandwidth: BANDWIDTH.bytes as f64 / all[from][1] / 1e9,
    };
    Ok(ends.iter().map(link).collect())
}

/// The latency and bandwidth of a healthy link.
#[derive(Debug, PartialEq)]
struct Usual {
    seconds: f64,
    bandwidth: f64,
}

impl Usual {
    /// A bad node spoils two links, so this takes the best quartile and not the median.
    fn of(links: &[Link]) -> Self {
        let sorted = |figure: fn(&Link) -> f64| {
            let mut figures: Vec<f64> = links.iter().map(figure).collect();
            figures.sort_by(f64::total_cmp);
            figures
        };
        let upper = links.len() * 3 / 4;
        Self {
            seconds: sorted(|link| link.seconds)[links.len() - 1 - upper],
            bandwidth: sorted(|link| link.bandwidth)[upper],
        }
    }

    /// For each link, whether it is slow.
    fn slow_links(&self, links: &[Link]) -> Vec<bool> {
        let is_slow = |link: &Link| {
            link.seconds > SLOW_LATENCY * self.seconds || link.bandwidth < SLOW_BANDWIDTH * self.bandwidth
        };
        links.iter().map(is_slow).collect()
    }
}

pub(super) fn rows(world: &Communicator) -> Result<Vec<Row>> {
    let links = measure(world)?;
    if links.is_empty() {
        return Ok(Vec::new());
    }
    let usual @ Usual { seconds, bandwidth } = Usual::of(&links);
    let (slow, count) = (usual.slow_links(&links), links.len());
    let mut summary = format!(
        "{:7.2} µs, {bandwidth:.2} GB/s on {count} link{}",
        seconds * 1e6,
        if count == 1 { "" } else { "s" }
    );
    let slow_links = || links.iter().enumerate().filter(|(index, _)| slow[*index]);
    for (_, Link { from, to, seconds, bandwidth }) in slow_links() {
        summary += &format!("; {from} to {to} is slow: {:.2} µs, {bandwidth:.2} GB/s", seconds * 1e6);
    }
    // A node is to blame if both of its links are slow.
    let nodes =
        slow_links().filter(|(index, _)| slow[(index + count - 1) % count]).map(|(_, link)| &link.from);
    let figures = json!({
        "links": links,
        "slow_links": slow_links().map(|(_, link)| link).collect::<Vec<_>>(),
        "outliers": nodes.collect::<Vec<_>>(),
    });
    Ok(vec![Row { name: "links".into(), summary, passed: true, figures }])
}

#[test]
fn both_links_of_a_bad_node_stand_out_even_among_three() {
    let link = |(seconds, bandwidth)| Link { from: String::new(), to: String::new(), seconds, bandwidth };
    let bad = [(1.0, 10.0), (1.2, 2.0), (9.0, 9.0)].map(link);
    assert_eq!(Usual::of(&bad), Usual { seconds: 1.0, bandwidth: 10.0 });
    assert_eq!(Usual::of(&bad).slow_links(&bad), [false, true, true]);
    let good = [(1.0, 10.0), (2.0, 7.0), (1.5, 12.0), (1.0, 9.0)].map(link);
    assert_eq!(Usual::of(&good).slow_links(&good), [false; 4]);
}
