//! What a rank does while it waits for a fault: one kind of work, with every result verified.

use allfold::linalg::{Layout, Linalg, Matrix, MatrixMut};
use allfold::{Communicator, Comparison, Heap, ReduceOp, Result};

pub(crate) const WORKLOADS: [&str; 7] =
    ["collectives", "messages", "one-sided", "heaps", "gemm", "lu", "forming"];

/// SplitMix64.
pub(crate) struct Random(pub u64);

impl Random {
    pub(crate) fn count_below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mix = |word: u64, shift: u32| word ^ word >> shift;
        let word =
            mix(mix(self.0, 30).wrapping_mul(0xbf58_476d_1ce4_e5b9), 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mix(word, 31) as usize % limit
    }

    fn length(&mut self) -> usize {
        let most = 1 << self.count_below(18);
        self.count_below(most)
    }
}

/// One random call. All ranks have the same `random`.
pub(crate) fn collective(comm: &Communicator, random: &mut Random) -> Result<()> {
    let (rank, size, salt) = (comm.rank(), comm.size(), random.count_below(1000));
    let (len, root) = (random.length(), random.count_below(size));
    let values =
        |from: usize, len: usize| -> Vec<u32> { (0..len).map(|at| (from * salt + at) as u32).collect() };
    let sum = |at: usize| (size * (size - 1) / 2 * salt + size * at) as u32;
    let (mut got, expected): (Vec<u32>, Vec<u32>);
    match random.count_below(7) {
        0 => return comm.barrier(),
        1 => {
            (got, expected) = (values(rank, len), values(root, len));
            comm.broadcast(&mut got, root)?;
        }
        2 => {
            (got, expected) = (vec![0; len * size], (0..size).flat_map(|from| values(from, len)).collect());
            comm.all_gather(&values(rank, len), &mut got)?;
        }
        3 => {
            (got, expected) = (vec![0; len], (rank * len..(rank + 1) * len).map(sum).collect());
            comm.reduce_scatter(&values(rank, len * size), &mut got, ReduceOp::Sum)?;
        }
        4 => {
            let block = |from| values(from, len * size)[rank * len..][..len].to_vec();
            (got, expected) = (values(rank, len * size), (0..size).flat_map(block).collect());
            comm.all_to_all_in_place(&mut got)?;
        }
        5 => {
            (got, expected) = (
                values(rank, len),
                if rank == root { (0..len).map(sum).collect() } else { values(rank, len) },
            );
            comm.scope(|scope| scope.reduce_in_place(&mut got, ReduceOp::Sum, root).map(drop))?;
        }
        _ => {
            (got, expected) = (values(rank, len), (0..len).map(sum).collect());
            comm.all_reduce_in_place(&mut got, ReduceOp::Sum)?;
        }
    }
    assert!(got == expected, "a wrong result was returned as a success");
    Ok(())
}

pub(crate) fn messages(comm: &Communicator, random: &mut Random) -> Result<()> {
    let (rank, size) = (comm.rank(), comm.size());
    let (len, distance) = (random.length(), random.count_below(size));
    let (from, sent, mut got) = ((rank + size - distance) % size, vec![rank as u32 + 1; len], vec![0; len]);
    comm.scope(|scope| {
        scope.send(&sent, (rank + distance) % size).and(scope.recv(&mut got, from)).map(drop)
    })?;
    assert!(got.iter().all(|&value| value == from as u32 + 1));
    Ok(())
}

fn one_sided(comm: &Communicator, random: &mut Random) -> Result<()> {
    let (heap, next) = (Heap::new(comm)?, (comm.rank() + 1) % comm.size());
    let (data, signals) = (heap.allocate::<u64>(1 << 17)?, heap.allocate::<u64>(2)?);
    for round in 1.. {
        let sent = vec![round; random.length()];
        let mut got = vec![0; sent.len()];
        data.put_signal(next, 0, &sent, &signals, 0)?;
        signals.wait_until(0, Comparison::GreaterOrEqual, round)?;
        heap.fence();
        data.get(next, 0, &mut got)?;
        assert!(got == sent, "a get has overtaken a put");
        assert_eq!(signals.fetch_add(next, 1, 1)?, round - 1);
    }
    Ok(())
}

fn matrices(comm: &Communicator, solves: bool) -> Result<()> {
    let (mut linalg, rows) = (Linalg::new(comm)?, 2 - comm.size() % 2);
    let layout = Layout::block_cyclic([200, 200], [16, 16], [rows, comm.size() / rows])?;
    // Twice a permutation, so that pivoting moves rows and every result is exact.
    let a: Vec<f64> = layout
        .indices(comm.rank())
        .map(|(row, col)| if row == (col * 7 + 3) % 200 { 2.0 } else { 0.0 })
        .collect();
    let identity =
        |scale| layout.indices(comm.rank()).map(move |(row, col)| if row == col { scale } else { 0.0 });
    loop {
        let (matrix, mut c) = (Matrix::new(&layout, &a), a.clone());
        match solves {
            true => linalg
                .factor(matrix)
                .and_then(|factors| linalg.solve(&factors, MatrixMut::new(&layout, &mut c)))?,
            false => linalg.gemm(1.0, matrix, matrix.transposed(), 0.0, MatrixMut::new(&layout, &mut c))?,
        }
        assert!(c.into_iter().eq(identity(if solves { 1.0 } else { 4.0 })));
    }
}

/// Returns only with an error.
pub(crate) fn work(comm: &Communicator, workload: &str, random: &mut Random) -> Result<()> {
    loop {
        match workload {
            "collectives" => collective(comm, random),
            "messages" => messages(comm, random),
            "one-sided" => one_sided(comm, random),
            "forming" => collective(&comm.split(Some(0), 0)?.unwrap(), random).and_then(|()| comm.barrier()),
            "heaps" => Heap::new(comm).map(drop),
            _ => matrices(comm, workload == "lu"),
        }?;
    }
}
