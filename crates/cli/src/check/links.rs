//! The row of `allfold check` for the network: a ping-pong from each node to the next, in a ring.

use std::time::{Duration, Instant};

use allfold_coll::{Communicator, raw};
use allfold_core::Result;
use serde::Serialize;
use serde_json::json;

use super::Row;

/// A link is slow if it has less than this share of the usual bandwidth, or of the usual rate of round trips.
const SLOW: [f64; 2] = [1.0 / 3.0, 0.5];
/// Bytes in the messages that time latency and bandwidth, and the most round trips of each.
const PROBES: [(usize, usize); 2] = [(8, 400), (4 << 20, 12)];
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

/// The best one-way time of each probe. A busy CPU slows some round trips, but a bad link slows them all.
fn ping_pong(world: &Communicator, peer: usize, serves: bool) -> Result<[f64; 2]> {
    let mut best = [f64::INFINITY; 2];
    for (best, (bytes, trips)) in best.iter_mut().zip(PROBES) {
        // The first byte says whether this trip is the last.
        let (mut message, begun) = (vec![0u8; bytes], Instant::now());
        for trip in 1.. {
            let start = Instant::now();
            if serves {
                message[0] = u8::from(trip == trips || (trip > 1 && begun.elapsed() > BUDGET));
                world.send(&message, peer).and_then(|()| world.recv(&mut message, peer))?;
            } else {
                world.recv(&mut message, peer).and_then(|()| world.send(&message, peer))?;
            }
            *best = best.min(start.elapsed().as_secs_f64() / 2.0);
            if message[0] == 1 {
                break;
            }
        }
    }
    Ok(best)
}

/// By node, its link to the next. Two nodes have one link, and one has none.
pub(crate) fn measure(world: &Communicator) -> Result<Vec<Link>> {
    let (topology, mut firsts) = (raw::topology(world), Vec::new());
    for rank in 0..world.size() {
        firsts.extend((topology.node_of(rank) == firsts.len()).then_some(rank));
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
            match world.rank() {
                rank if rank == from => own = ping_pong(world, to, true)?,
                rank if rank == to => _ = ping_pong(world, from, false)?,
                _ => {}
            }
        }
    }
    let mut all = vec![[0.0; 2]; world.size()];
    world.all_gather(&own, all.as_flattened_mut())?;
    let link = |&[from, to]: &[usize; 2]| Link {
        from: topology.host_of(from).into(),
        to: topology.host_of(to).into(),
        seconds: all[from][0],
        bandwidth: PROBES[1].0 as f64 / all[from][1] / 1e9,
    };
    Ok(ends.iter().map(link).collect())
}

/// The usual latency and bandwidth, and which links fall far short of either.
///
/// A bad node spoils two links, so the usual value is the upper quartile and not the median.
fn judge(links: &[Link]) -> ([f64; 2], Vec<bool>) {
    let rates = |link: &Link| [1.0 / link.seconds, link.bandwidth];
    let usual = [0, 1].map(|which| {
        let mut sorted: Vec<f64> = links.iter().map(|link| rates(link)[which]).collect();
        sorted.sort_by(f64::total_cmp);
        sorted[sorted.len() * 3 / 4]
    });
    let is_slow = |link| (0..2).any(|which| rates(link)[which] < SLOW[which] * usual[which]);
    ([1.0 / usual[0], usual[1]], links.iter().map(is_slow).collect())
}

pub(super) fn rows(world: &Communicator) -> Result<Vec<Row>> {
    let links = measure(world)?;
    if links.is_empty() {
        return Ok(Vec::new());
    }
    let (([seconds, bandwidth], slow), count) = (judge(&links), links.len());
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
    assert_eq!(
        judge(&[(1.0, 10.0), (1.2, 2.0), (9.0, 9.0)].map(link)),
        ([1.0, 10.0], vec![false, true, true])
    );
    assert_eq!(judge(&[(1.0, 10.0), (2.0, 7.0), (1.5, 12.0), (1.0, 9.0)].map(link)).1, [false; 4]);
}
