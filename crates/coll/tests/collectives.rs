//! Every collective through the safe API, against a plain reference.

use allfold_coll::{Communicator, UniqueId, with_threads};
use allfold_core::reduce::reference;
use allfold_core::{Complex, Element, ErrorKind, F8E4M3, ReduceOp, bf16};
use bytemuck::{cast_slice, cast_slice_mut, pod_collect_to_vec, zeroed_vec};
use proptest::prelude::*;

fn input<T: Element>(rank: usize, len: usize) -> Vec<T> {
    let mut data = zeroed_vec(len);
    reference::fill(T::TYPE, rank as u64 + 1, cast_slice_mut(&mut data));
    data
}

fn reduced<T: Element>(ranks: usize, len: usize, op: ReduceOp) -> Vec<T> {
    let inputs: Vec<Vec<T>> = (0..ranks).map(|rank| input(rank, len)).collect();
    let bytes: Vec<&[u8]> = inputs.iter().map(|input| cast_slice(input)).collect();
    pod_collect_to_vec(&reference::reduce(T::TYPE, op, &bytes))
}

#[track_caller]
fn same<T: Element>(got: &[T], expected: &[T]) {
    assert_eq!(reference::differences(T::TYPE, cast_slice(got), cast_slice(expected)), 0);
}

fn even<T: Element>(comm: &Communicator, count: usize, op: ReduceOp, root: usize) {
    let (rank, size) = (comm.rank(), comm.size());
    let (own, is_root) = (rank * count..(rank + 1) * count, rank == root);
    let (short, long) = (input::<T>(rank, count), input::<T>(rank, count * size));
    let (sum, long_sum) = (reduced::<T>(size, count, op), reduced::<T>(size, count * size, op));
    let all: Vec<T> = (0..size).flat_map(|other| input(other, count)).collect();
    let turned: Vec<T> =
        (0..size).flat_map(|other| input::<T>(other, count * size)[own.clone()].to_vec()).collect();
    let dealt = &input::<T>(root, count * size)[own.clone()];
    let mut holed = zeroed_vec(count * size);
    holed[own.clone()].copy_from_slice(&short);
    let after = |mut buffer: Vec<T>, call: &dyn Fn(&mut [T]) -> allfold_core::Result<()>| {
        call(&mut buffer).unwrap();
        buffer
    };
    let (one, each) = (|| zeroed_vec::<T>(count), || zeroed_vec::<T>(count * size));

    same(&after(one(), &|out| comm.all_reduce(&short, out, op)), &sum);
    same(&after(short.clone(), &|data| comm.all_reduce_in_place(data, op)), &sum);
    same(
        &after(one(), &|out| comm.reduce(&short, out, op, root)),
        &if is_root { sum.clone() } else { one() },
    );
    same(
        &after(short.clone(), &|data| comm.reduce_in_place(data, op, root)),
        if is_root { &sum } else { &short },
    );
    same(&after(short.clone(), &|data| comm.broadcast(data, root)), &input(root, count));
    same(&after(each(), &|out| comm.all_gather(&short, out)), &all);
    same(&after(holed.clone(), &|data| comm.all_gather_in_place(data)), &all);
    same(&after(one(), &|out| comm.reduce_scatter(&long, out, op)), &long_sum[own.clone()]);
    same(&after(long.clone(), &|data| comm.reduce_scatter_in_place(data, op))[own.clone()], &long_sum[own]);
    same(&after(each(), &|out| comm.all_to_all(&long, out)), &turned);
    same(&after(long.clone(), &|data| comm.all_to_all_in_place(data)), &turned);
    same(&after(each(), &|out| comm.gather(&short, out, root)), &if is_root { all.clone() } else { each() });
    let gathered =
        after(if is_root { holed } else { short.clone() }, &|data| comm.gather_in_place(data, root));
    same(&gathered, if is_root { &all } else { &short });
    same(&after(one(), &|out| comm.scatter(&long, out, root)), dealt);
    let kept = after(if is_root { long.clone() } else { one() }, &|data| comm.scatter_in_place(data, root));
    same(&kept, if is_root { &long } else { dealt });
    comm.barrier().unwrap();
}

fn uneven<T: Element>(comm: &Communicator, scale: usize, op: ReduceOp, root: usize) {
    let (rank, size) = (comm.rank(), comm.size());
    let between = |from: usize, to: usize| (from * 2 + to * 3 + root) % 4 * scale / 3;
    let counts: Vec<usize> = (0..size).map(|other| between(other, 0)).collect();
    let (start, total) = (counts[..rank].iter().sum::<usize>(), counts.iter().sum::<usize>());
    let (own, is_root) = (start..start + counts[rank], rank == root);
    let (short, long, sum) =
        (input::<T>(rank, own.len()), input::<T>(rank, total), reduced::<T>(size, total, op));
    let all: Vec<T> = (0..size).flat_map(|other| input(other, counts[other])).collect();
    let dealt = &input::<T>(root, total)[own.clone()];
    let mut holed = zeroed_vec(total);
    holed[own.clone()].copy_from_slice(&short);
    let after = |mut buffer: Vec<T>, call: &dyn Fn(&mut [T]) -> allfold_core::Result<()>| {
        call(&mut buffer).unwrap();
        buffer
    };
    let (one, each) = (|| zeroed_vec::<T>(own.len()), || zeroed_vec::<T>(total));
    let at_root: &[usize] = if is_root { &counts } else { &[] };

    same(&after(each(), &|out| comm.all_gather_v(&short, out, &counts)), &all);
    same(&after(holed.clone(), &|data| comm.all_gather_v_in_place(data, &counts)), &all);
    same(&after(one(), &|out| comm.reduce_scatter_v(&long, out, &counts, op)), &sum[own.clone()]);
    same(
        &after(long.clone(), &|data| comm.reduce_scatter_v_in_place(data, &counts, op))[own.clone()],
        &sum[own.clone()],
    );
    same(
        &after(each(), &|out| comm.gather_v(&short, out, at_root, root)),
        &if is_root { all.clone() } else { each() },
    );
    let gathered = after(if is_root { holed } else { short.clone() }, &|data| {
        comm.gather_v_in_place(data, at_root, root)
    });
    same(&gathered, if is_root { &all } else { &short });
    same(&after(one(), &|out| comm.scatter_v(&long, at_root, out, root)), dealt);
    let kept = after(if is_root { long.clone() } else { one() }, &|data| {
        comm.scatter_v_in_place(data, at_root, root)
    });
    same(&kept, if is_root { &long } else { dealt });

    let exchange = |count: &dyn Fn(usize, usize) -> usize| {
        let message = |from: usize, to: usize| input::<T>(from * size + to, count(from, to));
        let sent: Vec<Vec<T>> = (0..size).map(|to| message(rank, to)).collect();
        let received: Vec<Vec<T>> = (0..size).map(|from| message(from, rank)).collect();
        [sent, received].map(|blocks| (blocks.concat(), blocks.iter().map(Vec::len).collect::<Vec<usize>>()))
    };
    let [(sent, send_counts), (received, recv_counts)] = exchange(&between);
    same(
        &after(zeroed_vec(received.len()), &|out| comm.all_to_all_v(&sent, &send_counts, out, &recv_counts)),
        &received,
    );
    let [(sent, counts), (received, _)] = exchange(&|a, b| between(a.min(b), a.max(b)));
    same(&after(sent, &|data| comm.all_to_all_v_in_place(data, &counts)), &received);
}

fn everything<T: Element>(ranks: usize, count: usize, op: usize, root: usize) {
    let defined: Vec<ReduceOp> =
        ReduceOp::ALL.iter().copied().filter(|op| op.check(T::TYPE).is_ok()).collect();
    let (op, root) = (defined[op % defined.len()], root % ranks);
    with_threads(ranks, |comm| {
        even::<T>(&comm, count, op, root);
        uneven::<T>(&comm, count, op, root);
    })
    .unwrap();
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(150))]
    #[test]
    fn collectives_match_the_reference(
        ranks in 1..=9usize,
        count in prop_oneof![4 => 0..40usize, 3 => 40..3000usize, 1 => 3000..40_000usize],
        kind in 0..6usize,
        op in 0..40usize,
        root in 0..72usize,
    ) {
        let cases = [everything::<f32>, everything::<bf16>, everything::<F8E4M3>, everything::<i16>, everything::<u64>, everything::<Complex<f64>>];
        cases[kind](ranks, count, op, root);
    }
}

#[test]
fn long_vectors_stream_through_every_window() {
    everything::<f32>(2, 1_500_003, 0, 1);
    everything::<bf16>(3, 700_001, 4, 2);
}

#[test]
fn sixty_four_ranks_pass() {
    everything::<f32>(64, 3, 0, 37);
    with_threads(64, |comm| {
        let mut data = input::<f32>(comm.rank(), 100_000);
        comm.all_reduce_in_place(&mut data, ReduceOp::Sum).unwrap();
        (comm.rank() % 31 == 0).then(|| same(&data, &reduced(64, 100_000, ReduceOp::Sum)));
        let mut blocks = vec![comm.rank() as u32; 64 * 10_000];
        comm.all_to_all_in_place(&mut blocks).unwrap();
        assert!(blocks.chunks(10_000).zip(0..).all(|(block, from)| block.iter().all(|&value| value == from)));
    })
    .unwrap();
}

#[test]
fn a_count_beyond_2_to_the_31_works() {
    const COUNT: usize = (1 << 31) + 4099;
    with_threads(2, |comm| {
        // Untouched zeros cost rank 1 no memory.
        let mut data = vec![0u8; COUNT];
        let marks = [0, 1 << 30, (1 << 31) - 1, 1 << 31, COUNT - 1];
        marks.iter().zip(1..).for_each(|(&at, value)| data[at] = value << (3 * comm.rank()));
        comm.reduce_in_place(&mut data, ReduceOp::Sum, 0).unwrap();
        if comm.rank() == 0 {
            assert_eq!(marks.map(|at| data[at]), [9, 18, 27, 36, 45]);
            assert_eq!(data.iter().filter(|&&value| value != 0).count(), marks.len());
        }
    })
    .unwrap();
}

#[test]
fn a_scope_moves_sends_and_receives_together_and_in_order() {
    with_threads(5, |comm| {
        let (rank, lengths) = (comm.rank(), [300_000, 0, 7, 20_000]);
        let message =
            |from: usize, to: usize, index: usize| input::<f32>(from * 100 + to * 10 + index, lengths[index]);
        let pairs: Vec<(usize, usize)> =
            (0..5).flat_map(|peer| (0..4).map(move |index| (peer, index))).collect();
        let sent: Vec<Vec<f32>> = pairs.iter().map(|&(to, index)| message(rank, to, index)).collect();
        let mut received: Vec<Vec<f32>> = pairs.iter().map(|&(_, index)| vec![0.0; lengths[index]]).collect();
        let mut total = [rank as u32];
        comm.scope(|scope| {
            pairs.iter().zip(&sent).try_for_each(|(&(to, _), data)| scope.send(data, to).map(drop))?;
            let sum = scope.all_reduce_in_place(&mut total, ReduceOp::Sum)?;
            pairs
                .iter()
                .zip(&mut received)
                .try_for_each(|(&(from, _), data)| scope.recv(data, from).map(drop))?;
            while !sum.test()? {
                std::thread::yield_now();
            }
            assert_eq!(sum.wait()?, [10]);
            Ok(())
        })
        .unwrap();
        pairs
            .iter()
            .zip(&received)
            .for_each(|(&(from, index), data)| same(data, &message(from, rank, index)));
    })
    .unwrap();
}

/// Each call has a late rank, and ranks that block meet ranks that have two calls pending. The communicators
/// reuse each other's shared memory.
#[test]
fn short_calls_of_a_full_node_mix_with_late_and_non_blocking_ranks() {
    const RANKS: usize = 12;
    with_threads(RANKS, |world| {
        for (turn, count) in [1, 8, 9, 300, 9000, 49_000].into_iter().enumerate() {
            let (rank, [first, second]) =
                (world.rank(), [(); 2].map(|()| world.split(Some(0), 0).unwrap().unwrap()));
            let expected = reduced::<f32>(RANKS, count, ReduceOp::Sum);
            for late in [turn, turn + 6, RANKS] {
                if rank == late {
                    std::thread::sleep(std::time::Duration::from_millis(20));
                }
                let [mut a, mut b] = [(); 2].map(|()| input::<f32>(rank, count));
                if (rank + late).is_multiple_of(2) {
                    first.all_reduce_in_place(&mut a, ReduceOp::Sum).unwrap();
                    second.all_reduce_in_place(&mut b, ReduceOp::Sum).unwrap();
                } else {
                    let both = second.scope(|scope| {
                        scope.all_reduce_in_place(&mut b, ReduceOp::Sum).map(drop)?;
                        first.all_reduce_in_place(&mut a, ReduceOp::Sum)
                    });
                    both.unwrap();
                }
                same(&a, &expected);
                same(&b, &expected);
            }
            even::<bf16>(&first, count.min(2000), ReduceOp::Average, turn);
        }
    })
    .unwrap();
}

#[test]
fn an_all_to_all_of_many_long_blocks_arrives_whole() {
    everything::<f32>(9, 33_000, 0, 3);
}

/// The kernel does not let `process_vm_readv` read a device's memory. It also refuses a mapping that is only
/// writable, although the CPU can read that.
#[test]
fn a_send_buffer_that_cannot_be_attached_is_copied() {
    const BLOCK: usize = 128 << 10;
    with_threads(8, |comm| {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: the mapping is new, has this length, and is never unmapped.
        let sent = unsafe {
            let start = libc::mmap(std::ptr::null_mut(), 8 * BLOCK, libc::PROT_WRITE, flags, -1, 0);
            assert_ne!(start, libc::MAP_FAILED);
            std::slice::from_raw_parts_mut(start.cast::<u8>(), 8 * BLOCK)
        };
        sent.fill(comm.rank() as u8);
        let mut received = vec![9; 8 * BLOCK];
        comm.all_to_all(sent, &mut received).unwrap();
        assert!(received.iter().enumerate().all(|(at, &byte)| usize::from(byte) == at / BLOCK));
    })
    .unwrap();
}

#[test]
fn one_thread_drives_several_ranks() {
    let comms = with_threads(3, |comm| comm).unwrap();
    let [mut a, mut b, mut c] = [0, 1, 2].map(|rank| input::<f32>(rank, 500_000));
    let sum = ReduceOp::Sum;
    comms[0]
        .scope(|first| {
            first.all_reduce_in_place(&mut a, sum)?;
            comms[1].scope(|second| {
                second.all_reduce_in_place(&mut b, sum).and(comms[2].all_reduce_in_place(&mut c, sum))
            })
        })
        .unwrap();
    [a, b, c].iter().for_each(|data| same(data, &reduced(3, 500_000, sum)));
}

#[test]
fn split_orders_by_key_and_its_parts_work_at_once() {
    let members = with_threads(7, |comm| {
        let colour = (comm.rank() != 3).then_some(comm.rank() as u32 % 2);
        let part = comm.split(colour, -(comm.rank() as i64 / 4)).unwrap()?;
        let mut members = vec![0; part.size()];
        part.all_gather(&[comm.rank() as u8], &mut members).unwrap();
        Some(members)
    });
    let (even, odd) = (Some(vec![4, 6, 0, 2]), Some(vec![5, 1]));
    assert_eq!(members.unwrap(), [&even, &odd, &even, &None, &even, &odd, &even].map(Clone::clone));
}

#[test]
fn a_caller_s_all_gather_forms_a_communicator() {
    with_threads(3, |outer| {
        let inner =
            Communicator::from_all_gather(outer.rank(), 3, |mine, all| outer.all_gather(mine, all)).unwrap();
        even::<f32>(&inner, 10, ReduceOp::Sum, 1);
    })
    .unwrap();
}

#[test]
fn bad_arguments_are_named_and_leave_the_communicator_usable() {
    let comm = Communicator::join(&UniqueId::new().unwrap(), 0, 1).unwrap();
    let refusals = [
        (comm.all_reduce(&[1.0f32; 3], &mut [0.0; 2], ReduceOp::Sum), "has 2 elements, but needs 3"),
        (comm.all_reduce_in_place(&mut [1.0f32], ReduceOp::Xor), "xor is not defined for f32"),
        (comm.broadcast(&mut [1u8], 1), "no rank 1"),
        (comm.all_gather_v(&[1u8], &mut [0; 2], &[1, 1]), "2 counts for 1 ranks"),
        (comm.all_gather_v(&[1u8], &mut [0; 2], &[2]), "sends itself 1 elements, but expects 2"),
    ];
    for (result, words) in refusals {
        let error = result.unwrap_err();
        assert!(error.kind() == ErrorKind::InvalidArgument && error.to_string().contains(words), "{error}");
    }
    even::<u64>(&comm, 5, ReduceOp::Max, 0);
}
