//! Every collective on host memory.

use allfold::ReduceOp::Sum;

use crate::rank::{Rank, block, joined, summed_block};

/// None, one message, and enough for the algorithms that divide the vector.
const COUNTS: [usize; 3] = [0, 3, 20_000];

pub(crate) fn all(rank: &Rank) {
    rank.with_each_delay(|round| {
        rank.synchronising(|| rank.comm.barrier());
        rank.synchronising(|| rank.comm.scope(|scope| scope.barrier()?.wait().map(drop)));
        for count in COUNTS {
            without_root(rank, round, count);
            // The late rank is the root in some rounds, and not in others.
            with_root(rank, round, count, 2 * round % rank.comm.size());
            with_uneven_counts(rank, round, count);
        }
    });
}

fn without_root(rank: &Rank, round: usize, count: usize) {
    let (comm, me, size) = (&rank.comm, rank.comm.rank(), rank.comm.size());
    let (mine, for_each) = (block(round, me, 0, count), joined(size, |to| block(round, me, to, count)));
    let (mut one, mut all) = (vec![0; count], vec![0; count * size]);

    rank.synchronising(|| comm.all_reduce(&mine, &mut one, Sum));
    assert!(one == summed_block(round, size, 0, count));
    let mut in_place = mine.clone();
    rank.synchronising(|| comm.all_reduce_in_place(&mut in_place, Sum));
    assert!(in_place == one);
    rank.synchronising(|| comm.reduce_scatter(&for_each, &mut one, Sum));
    assert!(one == summed_block(round, size, me, count));
    rank.synchronising(|| comm.all_gather(&mine, &mut all));
    assert!(all == joined(size, |from| block(round, from, 0, count)));
    rank.synchronising(|| comm.all_to_all(&for_each, &mut all));
    assert!(all == joined(size, |from| block(round, from, me, count)));

    let (next, previous) = ((me + 1) % size, (me + size - 1) % size);
    rank.enter();
    comm.scope(|scope| scope.send(&mine, next).and(scope.recv(&mut one, previous)).map(drop)).unwrap();
    rank.assert_entered([previous]);
    assert!(one == block(round, previous, 0, count));
}

fn with_root(rank: &Rank, round: usize, count: usize, root: usize) {
    let (comm, me, size) = (&rank.comm, rank.comm.rank(), rank.comm.size());
    let (mine, for_each) = (block(round, me, 0, count), joined(size, |to| block(round, me, to, count)));
    let (mut one, mut all) = (mine.clone(), vec![0; count * size]);

    rank.enter();
    comm.broadcast(&mut one, root).unwrap();
    rank.assert_entered([root]);
    assert!(one == block(round, root, 0, count));

    rank.enter();
    comm.scatter(&for_each, &mut one, root).unwrap();
    rank.assert_entered([root]);
    assert!(one == block(round, root, me, count));

    rank.enter();
    comm.reduce(&mine, &mut one, Sum, root).unwrap();
    if me == root {
        rank.assert_entered(0..size);
        assert!(one == summed_block(round, size, 0, count));
    }

    rank.enter();
    comm.gather(&mine, &mut all, root).unwrap();
    if me == root {
        rank.assert_entered(0..size);
        assert!(all == joined(size, |from| block(round, from, 0, count)));
    }
}

/// A third of the ranks have no elements.
fn with_uneven_counts(rank: &Rank, round: usize, count: usize) {
    let (comm, me, size) = (&rank.comm, rank.comm.rank(), rank.comm.size());
    let counts: Vec<usize> = (0..size).map(|rank| (rank + round) % 3 * count / 2).collect();
    let (mine, for_each) =
        (block(round, me, 0, counts[me]), joined(size, |to| block(round, me, to, counts[to])));
    let (gathered, root) = (joined(size, |from| block(round, from, 0, counts[from])), size - 1);

    let mut all = vec![0; gathered.len()];
    rank.enter();
    comm.all_gather_v(&mine, &mut all, &counts).unwrap();
    assert!(all == gathered);

    all.fill(0);
    rank.enter();
    comm.gather_v(&mine, &mut all, &counts, root).unwrap();
    assert!(me != root || all == gathered);

    let mut one = vec![0; counts[me]];
    rank.enter();
    comm.reduce_scatter_v(&for_each, &mut one, &counts, Sum).unwrap();
    assert!(one == summed_block(round, size, me, counts[me]));

    rank.enter();
    comm.scatter_v(&for_each, &counts, &mut one, root).unwrap();
    assert!(one == block(round, root, me, counts[me]));

    let mut received = vec![0; counts[me] * size];
    rank.enter();
    comm.all_to_all_v(&for_each, &counts, &mut received, &vec![counts[me]; size]).unwrap();
    assert!(received == joined(size, |from| block(round, from, me, counts[me])));
}

/// Odd and even ranks, and the first two thirds in reverse, have layouts of their own.
pub(crate) fn in_subcommunicators(rank: &Rank) {
    let (me, size) = (rank.comm.rank(), rank.comm.size());
    let groups: [(Vec<usize>, u32, i64); 2] = [
        ((me % 2..size).step_by(2).collect(), me as u32 % 2, 0),
        (
            (0..size).rev().filter(|other| (3 * other < 2 * size) == (3 * me < 2 * size)).collect(),
            (3 * me < 2 * size).into(),
            -(me as i64),
        ),
    ];
    for (members, colour, key) in groups {
        rank.enter();
        let part = rank.comm.split(Some(colour), key).unwrap().unwrap();
        rank.with_each_delay(|round| {
            rank.enter();
            part.barrier().unwrap();
            rank.assert_entered(members.iter().copied());
            let mut all = vec![0; members.len()];
            rank.enter();
            part.all_gather(&block(round, me, 0, 1), &mut all).unwrap();
            assert_eq!(all, joined(members.len(), |index| block(round, members[index], 0, 1)));
        });
    }
}
