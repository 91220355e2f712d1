//! Each algorithm, forced, on running ranks that pretend to be on several nodes.

use allfold_coll::plan::{self, Algorithm, LinkModel, Locality, Problem, RankLayout};
use allfold_coll::{raw, with_threads};
use allfold_core::reduce::reference;
use allfold_core::{DataType, ReduceOp};
use allfold_engine::{CollArgs, Operation, Signature};
use allfold_testkit::{have_ucx, jobs, stdout_of};

fn verify(nodes: &[u32], operation: Operation, data_type: DataType, count: usize) {
    // Rings keep no order, so they get the one type for which that does not matter.
    let (size, layout) = (
        nodes.len(),
        RankLayout::new(nodes.to_vec(), LinkModel::MEMORY, LinkModel::TCP, data_type.is_integer()),
    );
    // Pairs of ranks share a cache.
    let layout = layout.with_localities(
        &(0..size as u16).map(|rank| Locality([None, None, Some(rank / 2)])).collect::<Vec<_>>(),
    );
    let is_one_node = nodes.iter().all(|&node| node == 0);
    let layout = if is_one_node { layout.with_multicast() } else { layout };
    let (signature, block) = (
        Signature { operation, count, data_type, op: ReduceOp::Average, root: size - 2 },
        count * data_type.size(),
    );
    let input = |rank: usize| {
        let mut input = vec![0; block * if operation == Operation::ReduceScatter { size } else { 1 }];
        reference::fill(data_type, rank as u64 + 1, &mut input);
        input
    };
    let inputs: Vec<Vec<u8>> = (0..size).map(input).collect();
    let reduced = reference::reduce(
        data_type,
        signature.op,
        &inputs.iter().map(|input| &input[..]).collect::<Vec<_>>(),
    );
    let problem = Problem::even(signature, false);
    let algorithms = plan::candidates(&layout, &problem);
    assert_eq!(
        algorithms.contains(&Algorithm::Ring),
        operation == Operation::Broadcast
            || (data_type.is_integer() && operation != Operation::ReduceScatter)
    );
    for algorithm in algorithms {
        with_threads(size, |comm| {
            let (rank, mut output) = (comm.rank(), vec![0; block]);
            let args = CollArgs {
                counts_id: None,
                signature,
                input: inputs[rank].as_ptr(),
                output: output.as_mut_ptr(),
            };
            // SAFETY: the buffers have the lengths that the operation needs.
            unsafe { raw::engine(&comm).run(&args, || plan::schedule(&layout, rank, &problem, algorithm)) }
                .unwrap();
            let expected = match operation {
                Operation::Reduce if rank != signature.root => return,
                Operation::Broadcast => &inputs[signature.root],
                Operation::ReduceScatter => &reduced[rank * block..][..block],
                _ => &reduced,
            };
            assert_eq!(
                reference::differences(data_type, &output, expected),
                0,
                "{algorithm:?} for {signature} on {nodes:?}"
            );
        })
        .unwrap();
    }
}

fn verify_all(nodes: &[u32]) {
    for operation in [Operation::AllReduce, Operation::Reduce, Operation::Broadcast, Operation::ReduceScatter]
    {
        verify(nodes, operation, DataType::BF16, 70_001);
        verify(nodes, operation, DataType::I32, 5);
        verify(nodes, operation, DataType::F32, 2000);
        verify(nodes, operation, DataType::I64, 100_003);
    }
}

#[test]
fn every_algorithm_gives_the_same_bits_on_any_placement() {
    for nodes in [&[0, 1, 1, 2, 2, 2][..], &[0, 0, 0, 0, 1, 1, 1, 1, 2], &[0, 1, 0, 1, 0], &[0; 5]] {
        verify_all(nodes);
    }
}

/// The ranks are threads of one process, so they also compete for the workers.
#[test]
fn and_with_worker_threads() {
    if jobs::role().is_none() {
        stdout_of(jobs::copy("ranks").env("ALLFOLD_TEST_CORES", "4").env_remove("OMP_NUM_THREADS"));
        return;
    }
    for operation in [Operation::AllReduce, Operation::Reduce, Operation::Broadcast, Operation::ReduceScatter]
    {
        verify(&[0, 0, 1], operation, DataType::BF16, 700_001);
    }
    let workers = || {
        let names = std::fs::read_dir("/proc/self/task")
            .unwrap()
            .map(|task| std::fs::read_to_string(task.unwrap().path().join("comm")));
        names.filter(|name| name.as_ref().is_ok_and(|name| name.trim() == "allfold-reduce")).count()
    };
    let becomes = |count: usize| {
        (0..10_000).any(|_| {
            workers() == count || {
                std::thread::sleep(std::time::Duration::from_millis(1));
                false
            }
        })
    };
    with_threads(2, |comm| {
        comm.all_reduce_in_place(&mut [1.0f32; 1000], ReduceOp::Sum).unwrap();
        assert!(becomes(0), "a short call needs none");
        comm.barrier().unwrap();
        let mut data = vec![1.0f32; 1 << 20];
        comm.all_reduce_in_place(&mut data, ReduceOp::Sum).unwrap();
        assert!(data.iter().all(|&sum| sum == 2.0));
        assert!(!cfg!(debug_assertions) || becomes(3));
    })
    .unwrap();
}

#[test]
fn and_over_ucx() {
    if jobs::role().is_some() {
        verify_all(&[0, 1, 2, 3, 4]);
    } else if have_ucx() {
        stdout_of(jobs::copy("ranks").env("ALLFOLD_TRANSPORT", "ucx"));
    }
}
